"""A watch of the API server on a background thread, for synchronous tests."""

import asyncio
import threading
from contextlib import contextmanager

from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.reflector import Reflector


@contextmanager
def run_background_watch(kubeconfig, list_watch, handler, *, timeout_seconds):
    """Run a `Reflector` until the block ends. Each watch request lasts `timeout_seconds`."""

    async def run_reflector():
        async with KubeClient(str(kubeconfig)) as api:
            await Reflector(api=api, list_watch=list_watch, handler=handler, timeout_seconds=timeout_seconds).run()

    loop = asyncio.new_event_loop()
    task = loop.create_task(run_reflector())
    thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])], daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()
