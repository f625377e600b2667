"""ListWorkers and WatchWorkers."""

import asyncio

import grpc
import pytest

from capacity_agent.registry.rpc import worker_list
from capacity_agent.registry.rpc.operator_service import MAX_WATCHES
from capacity_agent.wire.v1 import admission_pb2 as pb
from tests.bookings.client import build_sidecars, run_registry_with_workers
from tests.bookings.ledger_fixture import ClusterLedgerFixture, LedgerFixture
from tests.support.processes import wait_until
from tests.support.simulated_sidecar import run_simulated_sidecars


def build_ledger(node_count, workers_per_node):
    """Return a ledger whose workers were registered in reverse order of their names."""
    fixture = LedgerFixture()
    for node_index in reversed(range(node_count)):
        names = [f"w{node_index:03}-{index}" for index in reversed(range(workers_per_node))]
        fixture.add_workers(f"node-{node_index:03}", *names)
    return fixture


def list_page(fixture, **fields):
    return asyncio.run(
        worker_list.list_workers(fixture.cluster_cache, fixture.booking_service, pb.ListWorkersRequest(**fields))
    )


def test_pagination_lists_each_worker_once_under_churn():
    fixture = build_ledger(4, 3)
    first_page = list_page(fixture, page_size=4)
    assert [worker.name for worker in first_page.workers] == ["w000-0", "w000-1", "w000-2", "w001-0"]
    assert [node.name for node in first_page.nodes] == ["node-000", "node-001"]
    for name in ("w000-0", "w001-1", "w002-0", "w002-1", "w002-2"):
        fixture.remove_worker(name)
    fixture.add_workers("node-000", "w000-9")
    second_page = list_page(fixture, page_size=4, page_token=first_page.next_page_token)
    assert [worker.name for worker in second_page.workers] == ["w001-2", "w003-0", "w003-1", "w003-2"]
    assert not second_page.next_page_token


def test_page_size_has_default_and_maximum(monkeypatch):
    monkeypatch.setattr(worker_list, "MAX_PAGE_SIZE", 502)
    fixture = build_ledger(101, 5)
    requests = [{}, {"page_size": 2**31 - 1}, {"page_size": 100, "detail": True}]
    assert [len(list_page(fixture, **fields).workers) for fields in requests] == [500, 502, 10]


def test_pagination_and_filters_over_grpc(scheduler):
    assert [[worker.name for worker in response.workers] for response in scheduler.list_pages(page_size=1)] == [
        ["w0-0"],
        ["w0-1"],
    ]
    filters = [{"node": "node-0"}, {"node": "other"}, {"worker": "w0-1"}, {"worker": "node-0/w0-0"}]
    assert [[worker.name for worker in scheduler.list_workers(**fields)] for fields in filters] == [
        ["w0-0", "w0-1"],
        [],
        ["w0-1"],
        ["w0-0"],
    ]
    plain, detailed = (next(scheduler.list_pages(detail=detail)) for detail in (False, True))
    for response, expected in ((plain, False), (detailed, True)):
        assert response.workers[0].HasField("decision") == expected
        assert response.nodes[0].HasField("view") == expected


@pytest.mark.parametrize(
    "fields", [{"page_size": 0}, {"page_size": -1}, *({"page_token": token} for token in ("x", "é", "WzFd", "AAAA"))]
)
def test_invalid_page_is_invalid_argument(scheduler, fields):
    with pytest.raises(grpc.RpcError) as caught:
        scheduler.list_workers(**fields)
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert next(iter(fields)) in caught.value.details()


def test_watch_sends_snapshot_then_coalesced_changes():
    async def run_watch():
        fixture = build_ledger(101, 5)
        subscription = worker_list.Subscription(fixture.cluster_cache, fixture.booking_service)
        fixture.cluster_cache.subscribe(subscription.on_node_changed)
        initial_responses = [await subscription.get_next_response() for _ in range(2)]
        assert [(len(response.workers), response.synced) for response in initial_responses] == [(500, False), (5, True)]
        for cpu in range(1, 100):
            fixture.book("job", cpu, worker="w007-1")
        fixture.get_refusal("refused", 8000, worker="w008-1")
        update = await subscription.get_next_response()
        assert [(worker.name, worker.booked.cpu_milli) for worker in update.workers] == [("w007-1", 99)]

    asyncio.run(run_watch())


def test_node_watch_sends_allocatable_only_on_change():
    async def run_watch():
        fixture = ClusterLedgerFixture().add_workers("mine", "a").add_workers("other", "b")
        subscription = worker_list.Subscription(fixture.cluster_cache, fixture.booking_service, "mine")
        fixture.cluster_cache.subscribe(subscription.on_node_changed)

        async def receive_update():
            message = await subscription.get_next_response()
            worker_keys = [worker.key for worker in message.workers]
            return worker_keys, [(node.name, node.allocatable.cpu_milli) for node in message.nodes]

        assert await receive_update() == (["a"], [("mine", 8000)])
        fixture.book("there", 1, worker="b")
        fixture.book("here", 1, worker="a")
        assert await receive_update() == (["a"], [])
        fixture.delete_node("mine")
        assert (await receive_update())[1] == [("mine", 0)]

    asyncio.run(run_watch())


def test_watch_converges_to_list(host):
    with run_registry_with_workers(host, "--grace-period", "100ms", node_count=0) as scheduler:
        stream = scheduler.stub.WatchWorkers(pb.WatchWorkersRequest(), 60)
        workers_by_key = {}

        def apply_updates_until(condition):
            while not condition():
                message = next(stream)
                workers_by_key.update({worker.key: worker for worker in message.workers})
                for key in message.removed_keys:
                    del workers_by_key[key]

        assert next(stream) == pb.WatchWorkersResponse(synced=True)
        with run_simulated_sidecars(build_sidecars(scheduler.registry.address, node_count=2, workers_per_node=2)):
            apply_updates_until(
                lambda: (
                    [(worker.bookable, worker.capacity.cpu_milli) for worker in workers_by_key.values()]
                    == [(True, 4000)] * 4
                )
            )
            scheduler.book("job", worker="w1-0")
            apply_updates_until(lambda: workers_by_key["node-1/w1-0"].booking_count)
            assert workers_by_key == {worker.key: worker for worker in scheduler.list_workers()}
        apply_updates_until(lambda: not workers_by_key)
        assert scheduler.list_workers() == []


def test_watch_limit_counts_open_streams(scheduler):
    def open_watch():
        stream = scheduler.stub.WatchWorkers(pb.WatchWorkersRequest(), 60)
        try:
            next(stream)
        except grpc.RpcError as error:
            return error.code()
        streams.append(stream)
        return grpc.StatusCode.OK

    streams = []
    codes = [open_watch() for _ in range(MAX_WATCHES + 1)]
    assert codes == [grpc.StatusCode.OK] * MAX_WATCHES + [grpc.StatusCode.RESOURCE_EXHAUSTED]
    streams.pop().cancel()
    wait_until(lambda: open_watch() is grpc.StatusCode.OK)
