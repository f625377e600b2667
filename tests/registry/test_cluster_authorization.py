"""In a cluster, a worker's token authorizes only its own pod, and each forbidden call gets a specific status code."""

import pytest
from msgspec.structs import replace

from tests.registry.grpc_client import GrpcClient, get_call_status
from tests.support.builders import NODE_MEMORY, build_container
from tests.support.environment import ProcessEnvironment
from tests.support.simulated_sidecar import build_host_identity, build_pod_identity

DENIED = "PERMISSION_DENIED"


@pytest.fixture(scope="module")
def registry(api, tmp_path_factory):
    environment = ProcessEnvironment(tmp_path_factory.mktemp("authorization"), api)
    with environment.exit_stack:
        yield environment.start_registry(tls=True)


@pytest.fixture
def create_client(registry):
    with registry.open_channel() as channel:
        yield lambda token=None: GrpcClient(channel, token)


@pytest.fixture
def create_worker(k8s, create_client):
    """Return a function that creates a pod, and returns its identity and a client with its token."""

    def create_pod(**spec):
        item = k8s.add_pod(**spec)
        identity = build_pod_identity(item)
        client = create_client(k8s.api.create_token(k8s.namespace, pod=item))
        next(message for message in client.watch(identity) if not message.pending)
        return identity, client

    return create_pod


def test_only_current_pod_bound_token_with_audience_is_accepted(k8s, create_client, registry, create_worker):
    item = k8s.add_pod()
    deleted_pod = k8s.add_pod()
    stale_token = k8s.api.create_token(k8s.namespace, pod=deleted_pod)
    k8s.api.delete(deleted_pod)
    create_worker()  # The registry receives pod events in order, so it has now seen the deletion.
    api_server_token = k8s.api.create_token(k8s.namespace, pod=item, audience=None)
    for token in (None, "nonsense", api_server_token, k8s.api.admin_token):
        assert create_client(token).get_worker_status_codes(build_pod_identity(item)) == {"UNAUTHENTICATED"}
    assert get_call_status(create_client(stale_token).register, build_pod_identity(deleted_pod))[0] != "OK"
    assert get_call_status(create_client(stale_token).register, build_pod_identity(item))[0] != "OK"
    assert create_client(k8s.api.create_token(k8s.namespace)).get_worker_status_codes(build_pod_identity(item)) == {
        DENIED
    }
    assert api_server_token not in registry.stdout_path.read_text() + registry.stderr_path.read_text()


def test_worker_cannot_access_other_pod_or_node(k8s, create_worker):
    other_node = f"{k8s.node}-other"
    k8s.add_node(other_node)
    identity, client = create_worker()
    other_identity, _ = create_worker(node=other_node)
    assert client.get_worker_status_codes(other_identity) == {DENIED}
    for forged_identity in (replace(identity, node=other_node), replace(identity, name=other_identity.name)):
        assert get_call_status(client.get_first_response, forged_identity)[0] == DENIED
        assert get_call_status(client.register, forged_identity)[0] == DENIED
    assert client.get_worker_status_codes(build_host_identity(other_node, "host")) == {DENIED}
    assert [listed.name for listed in client.get_first_response(identity).view.workers] == [identity.namespaced_name]


@pytest.mark.parametrize(
    "source", ["SOURCE_NODE_SHARE", "SOURCE_CONTAINER_LIMIT", "SOURCE_CGROUP", "SOURCE_REQUEST", 99]
)
@pytest.mark.parametrize("fixed", [False, True])
def test_request_is_clamped_without_shrinking_neighbor(create_worker, source, fixed):
    neighbor, neighbor_client = create_worker()
    identity, client = create_worker()
    neighbor_client.register(neighbor, 3755, NODE_MEMORY // 2)
    granted = client.register(
        identity, 7000, 2**62, source=source, fixed=fixed, policy={"fixed": fixed, "workers_per_node": 1}
    ).granted
    assert granted.cpu_milli == 3755
    assert granted.memory_bytes == NODE_MEMORY // 2
    client.register(identity, 1, 1, sequence=2, policy={"workers_per_node": 1000})
    assert neighbor_client.register(neighbor, 3755, NODE_MEMORY // 2).granted.cpu_milli == 3755


@pytest.mark.parametrize(
    "helper",
    [build_container("setup"), build_container("capacity-agent", restartPolicy="Always")],
    ids=["init", "agent"],
)
def test_helper_container_does_not_bypass_worker_limit(create_worker, helper):
    identity, client = create_worker(limits={"cpu": "1"}, initContainers=[helper])
    assert client.register(replace(identity, container=helper["name"]), 7510).granted.cpu_milli == 1000


def test_earlier_instance_cannot_overwrite_or_deregister_later_instance(create_worker):
    identity, client = create_worker()
    assert [client.register(identity, run={"id": run}).epoch for run in ("a", "a", "b")] == [1, 1, 2]
    for earlier_instance in ({"id": "a", "epoch": 1}, {"id": "a"}):
        assert (
            get_call_status(lambda run=earlier_instance: client.register(identity, run=run))[0] == "FAILED_PRECONDITION"
        )
        assert (
            get_call_status(lambda run=earlier_instance: client.deregister(identity, **run))[0] == "FAILED_PRECONDITION"
        )


def test_listing_and_booking_need_separate_permissions(k8s, create_client, create_worker):
    identity, client = create_worker()
    stream = client.watch(identity)
    next(stream)
    client.register(identity)
    viewer_token = k8s.create_operator_token(("workers", "list"), ("workers", "watch"))
    booker_token = k8s.create_operator_token(("bookings", "create"), ("bookings", "delete"))
    assert create_client().get_operator_status_codes() == ["UNAUTHENTICATED"] * 4
    assert client.get_operator_status_codes() == [DENIED] * 4
    assert create_client(viewer_token).get_operator_status_codes() == ["OK", "OK", DENIED, DENIED]
    assert create_client(booker_token).get_operator_status_codes() == [DENIED, DENIED, "OK", "OK"]


def test_size_stream_and_rate_limits_are_enforced(create_worker):
    identity, client = create_worker()
    assert get_call_status(lambda: client.register(identity, version="x" * 70_000))[0] == "RESOURCE_EXHAUSTED"
    assert get_call_status(lambda: client.register(identity, version="x" * 300))[0] == "INVALID_ARGUMENT"
    assert get_call_status(lambda: client.register(identity, -5))[0] == "INVALID_ARGUMENT"
    streams = [client.watch(identity) for _ in range(6)]
    assert ("RESOURCE_EXHAUSTED", f"{identity.namespaced_name} has 4 streams open, which is the limit") in [
        get_call_status(next, stream) for stream in streams
    ]
    refusals = (get_call_status(client.register, identity) for _ in range(5000))
    assert "20 calls a second" in next(message for code, message in refusals if code == "RESOURCE_EXHAUSTED")


def test_sidecar_with_other_pod_token_exits_77(k8s, registry):
    (k8s.directory / "token").write_text(k8s.api.create_token(k8s.namespace, pod=k8s.add_pod()))
    sidecar = k8s.start_sidecar(registry, "--token-file", k8s.directory / "token", pod=k8s.add_pod())
    assert sidecar.wait() == 77
    assert sidecar.wait_for_record("capacity.refused")["reason"] == "not_allowed"


def test_worker_calls_cause_no_api_server_requests(k8s, registry, create_worker):
    def count_requests():
        token_reviews = k8s.api.get_metric("apiserver_request_total", resource="tokenreviews")
        pod_lists = k8s.api.get_metric("apiserver_request_total", resource="pods", verb="LIST")
        return {"token_reviews": token_reviews, "pod_lists": pod_lists}

    items = [k8s.add_pod() for _ in range(5)]
    create_worker()  # The registry receives pod events in order, so it has now cached `items`.
    before = count_requests()
    for item in items:
        token = k8s.api.create_token(k8s.namespace, pod=item)
        for _ in range(3):
            with registry.open_channel() as channel:
                GrpcClient(channel, token).register(build_pod_identity(item))
    assert count_requests() == before
