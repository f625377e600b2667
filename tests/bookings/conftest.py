import pytest

from tests.bookings.client import run_registry_with_workers
from tests.support.environment import ProcessEnvironment


@pytest.fixture(scope="module")
def shared_scheduler(tmp_path_factory):
    """One registry and its Scheduler for all tests of a module."""
    environment = ProcessEnvironment(tmp_path_factory.mktemp("shared"))
    flags = ["--quota", "batch=75,25", "--max-bookings", "3"]
    with environment.exit_stack, run_registry_with_workers(environment, *flags, workers_per_node=2) as scheduler:
        yield scheduler


@pytest.fixture
def scheduler(shared_scheduler):
    """A Scheduler of a registry with no bookings and the workers w0-0 and w0-1, of 4 CPUs and 4Gi each."""
    yield shared_scheduler
    for booking_id in shared_scheduler.list_bookings():
        shared_scheduler.release(booking_id)
