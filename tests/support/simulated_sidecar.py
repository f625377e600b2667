"""Many sidecars in one process. Each has the real session and the real client, on its own connection."""

import asyncio
import threading
import time
from contextlib import contextmanager

import grpc

from capacity_agent.core.backoff import compute_backoff_delay
from capacity_agent.core.errors import CapacityError, StaleViewError
from capacity_agent.core.model.decision import ObservedResources
from capacity_agent.core.model.identity import Host, Identity
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.sidecar.reconciler import prepare_watch
from capacity_agent.sidecar.registration.client import Client
from capacity_agent.sidecar.session import Mode, Session
from capacity_agent.wire.transport import Endpoint
from tests.support.builders import NODE_CPU, NODE_MEMORY


def build_host_identity(node, name, *, cpu=NODE_CPU, memory=NODE_MEMORY):
    """Return the identity of a worker outside Kubernetes, on a machine with `cpu` and `memory`."""
    return Identity(node, name, host=Host(ResourcePair(cpu, memory)))


def build_pod_identity(pod):
    """Return the identity of the worker in `pod`."""
    metadata = pod["metadata"]
    return Identity(
        node=pod["spec"]["nodeName"], name=metadata["name"], namespace=metadata["namespace"], uid=metadata["uid"]
    )


class SimulatedSidecar:
    """A sidecar without files or a process, which registers with the registry at `addresses`."""

    def __init__(self, identity, *addresses, ca=None, token=None, mode=None):
        get_credentials = (lambda: grpc.ssl_channel_credentials(ca)) if ca else None
        get_token = (lambda: token) if token else None
        self.endpoint = Endpoint(addresses, get_credentials, get_token)
        self.session = Session(identity, ObservedResources(), mode or Mode())
        self.is_synced = False  # its stream is open, and the registry has its newest decision
        self.synced_at = 0.0
        self.registered_at = 0.0
        self.failed_call_count = 0

    @property
    def capacity(self):
        """The capacity in the current decision, or None."""
        decision = self.session.current_decision
        return decision.capacity if decision else None

    def decode_response(self, response):
        """Return the `WatchNodeResponse` to apply. A subclass may override this to decode or inspect `response`."""
        return response

    def handle_synced(self):
        """Return the seconds after which to decide again even without a new response, or None."""

    async def run(self):
        """Watch the node and register, until cancelled."""
        client = Client(self.endpoint)
        await asyncio.gather(client.keep_watching(lambda: prepare_watch(self.session)), self.process_responses(client))

    async def process_responses(self, client):
        """Decide and register after each response on the stream of `client`."""
        session = self.session
        timeout = None
        while True:
            stream_state = await client.wait(timeout)
            timeout = None
            self.is_synced = False
            if isinstance(stream_state.last_result, CapacityError):
                continue
            response = self.decode_response(stream_state.last_result)
            if not response.HasField("view"):
                continue
            session.apply_node_view(response, stream_state.attempt)
            try:
                if request := session.build_request():
                    session.apply_response(request, await client.register(request, ()))
                    self.registered_at = time.monotonic()
                self.is_synced = True
                self.synced_at = time.monotonic()
                timeout = self.handle_synced()
            except StaleViewError:
                continue
            except CapacityError:
                self.failed_call_count += 1
                timeout = compute_backoff_delay(self.failed_call_count)


@contextmanager
def run_simulated_sidecars(sidecars):
    """Run `sidecars` on a thread until the block ends."""
    stop_event = threading.Event()

    async def run_sidecars():
        tasks = [asyncio.create_task(sidecar.run()) for sidecar in sidecars]
        await asyncio.to_thread(stop_event.wait)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    thread = threading.Thread(target=asyncio.run, args=(run_sidecars(),), daemon=True)
    thread.start()
    try:
        yield sidecars
    finally:
        stop_event.set()
        thread.join(30)
