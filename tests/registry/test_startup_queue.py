"""New workers queue on their streams, so that no Register call exceeds its deadline."""

import asyncio
import threading
from contextlib import asynccontextmanager

import grpc
from opentelemetry.trace import NoOpTracer

from capacity_agent.bookings.ledger import BookingRules
from capacity_agent.bookings.service import create_bookings_plugin
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.model.selector import parse_selector
from capacity_agent.registry.rpc import worker_service
from capacity_agent.registry.server import Registry
from capacity_agent.registry.settings import ClusterSettings, Settings
from capacity_agent.registry.storage.store import Store
from capacity_agent.telemetry.log import SilentLog
from capacity_agent.telemetry.metric_registry import MetricRegistry
from capacity_agent.wire import registration_requests
from capacity_agent.wire.v1.registry_pb2 import WatchNodeRequest
from tests.registry.grpc_client import GrpcClient
from tests.support.api_proxy import ApiProxy
from tests.support.environment import DIRECT_CHANNEL_OPTIONS
from tests.support.processes import reserve_port
from tests.support.simulated_sidecar import build_host_identity, build_pod_identity


@asynccontextmanager
async def serve_with_one_permit(monkeypatch, permit_timeout, **settings):
    monkeypatch.setattr(worker_service, "MAX_CONCURRENT_NEW_WORKERS", 1)
    monkeypatch.setattr(worker_service, "_PERMIT_TIMEOUT_SECONDS", permit_timeout)
    address = f"127.0.0.1:{reserve_port()}"
    plugin = create_bookings_plugin(BookingRules(), MetricRegistry())
    registry = Registry(
        settings=Settings(address, **settings),
        store=Store(),
        log=SilentLog(),
        tracer=NoOpTracer(),
        meters=MetricRegistry(),
        plugin=plugin,
    )
    server_task = asyncio.create_task(registry.serve())
    await registry.listening.wait()
    async with grpc.aio.insecure_channel(address, DIRECT_CHANNEL_OPTIONS) as channel:
        yield GrpcClient(channel)
    server_task.cancel()
    await asyncio.wait([server_task])


def test_new_worker_waits_until_previous_registers_or_disconnects(monkeypatch):
    monkeypatch.setattr(worker_service, "_QUEUED_NOTICE_DELAY_SECONDS", 3600)
    first, second, third = (build_host_identity(f"node-{index}", f"worker-{index}") for index in range(3))

    async def run_scenario():
        async with serve_with_one_permit(monkeypatch, 3600) as client:
            registered_stream = client.watch(third)
            await registered_stream.read()
            epoch = (await client.register(third)).epoch
            first_stream = client.watch(first)
            await first_stream.read()
            second_stream = client.watch(second)
            second_read = asyncio.create_task(second_stream.read())

            run = {"id": "run", "epoch": epoch}
            reconnect_request = WatchNodeRequest(
                identity=registration_requests.encode_identity(third), run=run, running=True
            )
            assert (await client.registry.WatchNode(reconnect_request, timeout=60).read()).admitted, (
                "a running worker skips the queue"
            )
            assert not second_read.done()

            await client.register(first)
            assert (await second_read).view.name == "node-1"
            second_stream.cancel()
            assert (await client.watch(build_host_identity("node-3", "last")).read()).view.name == "node-3"
            assert not registered_stream.done()
            assert not first_stream.done()

    asyncio.run(run_scenario())


def test_idle_or_rejected_worker_releases_permit(monkeypatch):
    monkeypatch.setattr(worker_service, "_QUEUED_NOTICE_DELAY_SECONDS", 3600)

    async def run_scenario():
        async with serve_with_one_permit(monkeypatch, 0.05) as client:
            idle_stream = client.watch(build_host_identity("node", "idle"))
            await idle_stream.read()
            assert (await client.watch(build_host_identity("node", "next")).read()).view.name == "node"
            assert not idle_stream.done()
        async with serve_with_one_permit(monkeypatch, 3600) as client:
            pod = client.watch(Identity(node="node", name="pod", namespace="namespace", uid="uid"))
            assert await pod.code() is grpc.StatusCode.INVALID_ARGUMENT
            assert (await client.watch(build_host_identity("node", "next")).read()).view.name == "node"

    asyncio.run(run_scenario())


def test_long_wait_sends_queued_notice(monkeypatch):
    monkeypatch.setattr(worker_service, "_QUEUED_NOTICE_DELAY_SECONDS", 0.01)
    first = build_host_identity("node-1", "first")
    second = build_host_identity("node-2", "second")

    async def run_scenario():
        async with serve_with_one_permit(monkeypatch, 3600) as client:
            first_stream = client.watch(first)
            assert not (await first_stream.read()).queued
            cancelled_stream = client.watch(build_host_identity("node-3", "cancelled"))
            notice = await cancelled_stream.read()
            assert notice.queued
            assert "in the queue" in notice.pending
            assert not notice.HasField("view")
            second_stream = client.watch(second)
            assert (await second_stream.read()).queued
            cancelled_stream.cancel()
            await client.register(first)
            response = await second_stream.read()
            assert response.view.name == "node-2"
            assert not response.queued
            assert not first_stream.done()

    asyncio.run(run_scenario())


def test_workers_before_initial_sync_are_admitted_in_sequence(k8s, monkeypatch):
    monkeypatch.setattr(worker_service, "_QUEUED_NOTICE_DELAY_SECONDS", 0.01)
    pods = [build_pod_identity(k8s.add_pod()) for _ in range(3)]
    list_allowed = threading.Event()

    def delay_response(method, path):
        list_allowed.wait(60)

    proxy = ApiProxy(k8s)
    proxy.response_hook = delay_response
    cluster = ClusterSettings(
        kubeconfig=str(proxy.kubeconfig),
        context=None,
        selectors=(parse_selector("capacity-agent/worker"),),
        watch_seconds=30,
        audience="",
        publish_ca="",
        tls_secret="",
        tls_lifetime=0,
    )

    async def run_scenario():
        async with serve_with_one_permit(monkeypatch, 3600, cluster=cluster) as client:
            streams = []
            for pod in pods:
                streams.append(client.watch(pod))
                assert (await streams[-1].read()).queued
            list_allowed.set()
            streams_by_pod = dict(zip(pods, streams, strict=True))
            responses = {pod: await stream.read() for pod, stream in streams_by_pod.items()}
            assert sum(response.queued for response in responses.values()) == 2
            assert all(response.HasField("view") != response.queued for response in responses.values())
            permitted_pod = next(pod for pod in pods if not responses[pod].queued)
            reads = {asyncio.ensure_future(streams_by_pod[pod].read()): pod for pod in pods if pod != permitted_pod}
            while reads:
                await client.register(permitted_pod)
                (read,), _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
                permitted_pod = reads.pop(read)
                assert read.result().HasField("view")

    asyncio.run(run_scenario())


def test_worker_is_not_queued_during_outage(k8s):
    proxy = ApiProxy(k8s)
    proxy.response_hook = lambda method, path: (403, {}, {"message": "no listing"})
    registry = k8s.start_registry("--kubeconfig", proxy.kubeconfig, wait=False)
    registry.wait_for_record("registry.unsynced")
    with registry.open_channel() as channel:
        response = GrpcClient(channel).get_first_response(build_pod_identity(k8s.add_pod()))
    assert not response.queued
    assert "no listing" in response.pending
