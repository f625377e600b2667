"""Thousands of simulated sidecars in one process, within its limit on open files."""

import asyncio
import resource
from collections import Counter
from contextlib import asynccontextmanager

from capacity_agent.wire.transport import Endpoint
from tests.support.simulated_sidecar import SimulatedSidecar, build_pod_identity

# The remaining tenth is for connections that are closing.
MAX_CONNECTIONS = resource.getrlimit(resource.RLIMIT_NOFILE)[1] * 9 // 10
_TIMEOUT_SECONDS = 900
_channels = {}
_reference_counts = Counter()


class _PooledEndpoint(Endpoint, frozen=True):
    """Has its own connection, unless there are more workers than MAX_CONNECTIONS."""

    worker_index: int = 0

    def get_channel_options(self):
        """One process makes every TLS handshake, which for 23,200 sidecars exceeds the default connect timeout."""
        options = dict(super().get_channel_options())
        options["grpc.min_reconnect_backoff_ms"] = 120_000
        return list(options.items())

    def open_async_channel(self, address):
        channel_index = self.worker_index % MAX_CONNECTIONS
        if not _reference_counts[channel_index]:
            _channels[channel_index] = super().open_async_channel(address)
        _reference_counts[channel_index] += 1
        return _SharedChannel(channel_index)


class _SharedChannel:
    """A reference to a channel, which is closed with its last reference."""

    def __init__(self, index):
        self._index = index

    def __getattr__(self, name):
        return getattr(_channels[self._index], name)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        _reference_counts[self._index] -= 1
        if not _reference_counts[self._index]:
            await _channels.pop(self._index).close()


class SimulatedWorker(SimulatedSidecar):
    """The sidecar of `pod`. The no-op server sends no node view, so `fixed_response` can replace each response."""

    def __init__(self, index, pod, *, address, credentials, token, fixed_response=None, mode=None):
        super().__init__(build_pod_identity(pod), mode=mode)
        self.endpoint = _PooledEndpoint((address,), lambda: credentials, lambda: token, worker_index=index)
        self.pod = pod
        self.last_response = None
        self.error = None
        self._fixed_response = fixed_response

    async def run(self):
        """Run until cancelled, and store any exception in `error`."""
        try:
            await super().run()
        except Exception as error:
            self.error = error

    def decode_response(self, response):
        """Return the response to decide on, and store it in `last_response`."""
        self.last_response = self._fixed_response or response
        return self.last_response


async def wait_until(condition):
    """Poll `condition` until it is truthy."""
    async with asyncio.timeout(_TIMEOUT_SECONDS):
        while not condition():
            await asyncio.sleep(0.01)


async def wait_for_workers(workers, predicate=lambda worker: worker.is_synced):
    """Wait until `predicate` has been true for each of `workers`, and raise the error of any that fails."""
    for worker in workers:
        await wait_until(lambda worker=worker: worker.error or predicate(worker))
        if worker.error:
            raise worker.error


@asynccontextmanager
async def run_workers(workers):
    """Run `workers` until the block ends, and yield their tasks by worker."""
    tasks = {worker: asyncio.create_task(worker.run()) for worker in workers}
    try:
        yield tasks
    finally:
        for task in tasks.values():
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)
