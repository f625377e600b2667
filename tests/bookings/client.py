"""A scheduler's gRPC client, and a real registry with simulated sidecars."""

from contextlib import ExitStack, contextmanager

import grpc

from capacity_agent.bookings.messages import extract_refusal
from capacity_agent.wire.v1 import admission_pb2 as pb
from capacity_agent.wire.v1.admission_pb2_grpc import AdmissionServiceStub
from tests.support.processes import wait_until
from tests.support.simulated_sidecar import SimulatedSidecar, build_host_identity, run_simulated_sidecars


class Scheduler:
    """An AdmissionService client of `registry`."""

    def __init__(self, registry, exit_stack):
        self.registry = registry
        self._exit_stack = exit_stack
        self.reconnect()

    def reconnect(self):
        """Open a new channel, which has no reconnection backoff pending."""
        self.stub = AdmissionServiceStub(self._exit_stack.enter_context(self.registry.open_channel()))

    def book(self, booking_id, cpu="500m", memory="1Mi", **options):
        """Call Book and return the booking."""
        return self.stub.Book(pb.BookRequest(id=booking_id, cpu=cpu, memory=memory, **options), 30).booking

    def get_book_error(self, *args, **options):
        """Call Book and return the RpcError, or None on success."""
        try:
            self.book(*args, **options)
        except grpc.RpcError as error:
            return error
        return None

    def get_refusal_reason(self, *args, **options):
        """Call Book and return the refusal reason, such as "NO_ROOM", or None on success."""
        error = self.get_book_error(*args, **options)
        if error is None:
            return None
        return pb.Obstacle.Name(extract_refusal(error).reason).removeprefix("OBSTACLE_")

    def release(self, booking_id):
        """Call Release and return whether the booking existed."""
        return self.stub.Release(pb.ReleaseRequest(id=booking_id), 30).released

    def list_pages(self, **fields):
        """Yield each ListWorkers response."""
        request = pb.ListWorkersRequest(**fields)
        while True:
            page = self.stub.ListWorkers(request, 30)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def list_workers(self, **fields):
        """Return the workers of all pages."""
        return [worker for page in self.list_pages(**fields) for worker in page.workers]

    def list_bookings(self):
        """Return all bookings by ID."""
        return {booking.id: booking for worker in self.list_workers(detail=True) for booking in worker.bookings}

    def wait_for_workers(self, worker_count, cpu=None):
        """Wait until exactly `worker_count` workers are bookable, with `cpu` millicores each if given."""

        def is_ready():
            workers = [worker for worker in self.list_workers() if worker.bookable]
            return sum(cpu in (None, worker.capacity.cpu_milli) for worker in workers) == worker_count

        wait_until(is_ready, f"{worker_count} bookable workers")


def build_sidecars(*addresses, node_count=1, workers_per_node=1):
    """Return sidecars on hosts of 8 CPUs and 8Gi. The second worker of the first host is named w0-1."""
    identities = [
        build_host_identity(node=f"node-{node_index}", name=f"w{node_index}-{worker_index}", cpu=8000, memory=8 << 30)
        for node_index in range(node_count)
        for worker_index in range(workers_per_node)
    ]
    return [SimulatedSidecar(identity, *addresses) for identity in identities]


@contextmanager
def run_registry_with_workers(environment, *flags, node_count=1, workers_per_node=1):
    """Start a registry and sidecars, and yield a Scheduler once all workers are bookable."""
    registry = environment.start_registry(*flags)
    with ExitStack() as stack:
        stack.enter_context(
            run_simulated_sidecars(
                build_sidecars(registry.address, node_count=node_count, workers_per_node=workers_per_node)
            )
        )
        scheduler = Scheduler(registry, stack)
        scheduler.wait_for_workers(node_count * workers_per_node, 8000 // workers_per_node)
        yield scheduler
