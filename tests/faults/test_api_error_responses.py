"""The API server is reachable, but it or a proxy returns errors or malformed responses."""

import asyncio
from email.utils import formatdate

import pytest

from capacity_agent.kube.client import api_client
from capacity_agent.kube.client.errors import ExpiredError, FailedError, build_api_error
from tests.registry.grpc_client import GrpcClient, get_call_status
from tests.support.api_proxy import ApiProxy
from tests.support.processes import run_cli, wait_until
from tests.support.simulated_sidecar import build_pod_identity

THROTTLED_RESPONSE = 429, {"Retry-After": "1"}, "Too many requests, please try again later.\n"
WATCH_FAILURES = {
    "closes at once": (200, {}, ""),
    "410": (200, {}, {"type": "ERROR", "object": {"code": 410, "reason": "Expired"}}),
    "a proxy's page": (200, {}, "<html>\n"),
    "forbidden": (403, {}, {"message": "no watching"}),
}


@pytest.fixture
def proxy(k8s):
    return ApiProxy(k8s)


def deny_public_keys(get_response):
    """Return a hook that denies the JWKS, so that each token needs a review, and otherwise calls `get_response`."""

    def response_hook(method, path):
        if "/jwks" in path:
            return 403, {}, {"message": "no keys"}
        return get_response(path)

    return response_hook


@pytest.mark.parametrize("failure", WATCH_FAILURES)
def test_failing_watch_backs_off_and_stays_unhealthy(k8s, proxy, failure):
    registry = k8s.start_registry("--kubeconfig", proxy.kubeconfig, "--watch-timeout", "1s")
    proxy.response_hook = lambda method, path: WATCH_FAILURES[failure] if "/pods?watch" in path else None
    registry.wait_for_record("registry.unsynced")
    initial_watch_count = len(proxy.get_request_times("/pods?watch"))
    wait_until(lambda: len(proxy.get_request_times("/pods?watch")) >= initial_watch_count + 3)
    previous_time, last_time = proxy.get_request_times("/pods?watch")[-2:]
    assert last_time - previous_time > 0.2
    assert registry.check_health() == "NOT_SERVING"
    assert len(registry.get_records("registry.synced")) == 1
    if failure in ("closes at once", "forbidden"):
        # The pods were listed only once: every other list request asked for a further page.
        page_count = len(proxy.get_request_times("/pods?", "limit=500"))
        continuation_count = len(proxy.get_request_times("/pods?", "continue="))
        assert page_count == continuation_count + 1

    missed_pod = k8s.add_pod()
    proxy.response_hook = lambda method, path: None
    assert build_pod_identity(missed_pod).namespaced_name in registry.wait_until_ready().list_workers(node=k8s.node)


def test_all_request_kinds_honor_retry_after(k8s, proxy):
    kinds = ["/nodes?fieldSelector", "/pods?fieldSelector", "/pods?watch", "/tokenreviews", "/events"]

    def throttle_first_request(path):
        is_first = any(kind in path and len(proxy.get_request_times(kind)) == 1 for kind in kinds)
        return THROTTLED_RESPONSE if is_first else None

    proxy.response_hook = deny_public_keys(throttle_first_request)
    pod = k8s.add_pod()
    registry = k8s.start_registry("--kubeconfig", proxy.kubeconfig, tls=True)
    k8s.start_sidecar(registry, pod=pod).wait_for_capacity(7510)
    for kind in kinds:
        wait_until(lambda kind=kind: len(proxy.get_request_times(kind)) >= 2, kind)
        first, second = proxy.get_request_times(kind)[:2]
        assert second - first >= 0.99, kind


def test_audit_retries_after_429(k8s, proxy):
    k8s.add_pod()
    proxy.response_hook = lambda method, path: THROTTLED_RESPONSE if len(proxy.requests) == 1 else None
    result = run_cli("audit", "--kubeconfig", proxy.kubeconfig, "-n", k8s.namespace)
    assert result.returncode == 1
    assert "waiting 1 s, because the API server answered 429" in result.stderr


def test_persistent_429_fails_after_max_retries(k8s, proxy):
    proxy.response_hook = lambda method, path: THROTTLED_RESPONSE

    async def send_request():
        async with api_client.KubeClient(str(proxy.kubeconfig)) as api:
            await api.send(
                "DELETE", "/api/v1/namespaces/default/pods/none", {"preconditions": {"uid": "u"}}, max_retries=1
            )

    with pytest.raises(FailedError, match="429: Too Many Requests"):
        asyncio.run(send_request())
    assert len(proxy.requests) == 2


@pytest.mark.parametrize(
    ("code", "header", "body", "expected_seconds"),
    [
        (429, "8", b"", 8),
        (429, "", b"", 1),
        (429, "-3", b"", 1),
        (429, "soon", b"\xff", 1),
        (429, "9" * 400, b"", 600),
        (429, formatdate(2**32, usegmt=True), b"", 600),
        (0, "", b'{"code": 429, "details": {"retryAfterSeconds": 7}}', 7),
        (503, "2", b"", 2),
        (503, "", b"", 0),
        (409, "2", b"", 0),
    ],
)
def test_retry_after_parsed(code, header, body, expected_seconds):
    assert build_api_error(body, code, header).retry_after == expected_seconds


def test_api_error_has_server_status(k8s):
    pod = k8s.add_pod()
    path = f"/api/v1/namespaces/{k8s.namespace}/pods"

    async def get_api_error(*request, **options):
        async with api_client.KubeClient(str(k8s.api.kubeconfig)) as api:
            with pytest.raises(FailedError) as raised:
                await api.send(*request, **options)
        return raised.value

    conflict = asyncio.run(
        get_api_error("DELETE", f"{path}/{pod['metadata']['name']}", {"preconditions": {"uid": "other"}})
    )
    assert conflict.status == 409
    assert conflict.reason == "Conflict"
    assert "UID" in conflict.message
    change = {"spec": {"nodeName": "other"}}
    for content_type in (api_client.MERGE, api_client.STRATEGIC_MERGE):
        invalid = asyncio.run(
            get_api_error("PATCH", f"{path}/{pod['metadata']['name']}", change, content_type=content_type)
        )
        assert invalid.status == 422
        assert invalid.reason == "Invalid"
        assert isinstance(invalid, ExpiredError) is False


@pytest.mark.parametrize("page", ["<html>Sign in</html>", "{}", '{"items": 3}', '{"items": [3]}'])
def test_malformed_list_not_treated_as_empty(proxy, page):
    proxy.response_hook = lambda method, path: (200, {}, page)
    result = run_cli("audit", "--kubeconfig", proxy.kubeconfig)
    assert result.returncode == 69
    assert "is not a valid Kubernetes API response" in result.stderr


def test_callers_wait_during_auth_webhook_outage(k8s, proxy):
    failed_reviews = {
        "tokenreviews": {"status": {"user": {}, "error": "[invalid bearer token, webhook: connection refused]"}},
        "subjectaccessreviews": {"status": {"allowed": False, "evaluationError": "webhook: connection refused"}},
    }
    proxy.response_hook = deny_public_keys(
        lambda path: next(((201, {}, failed_reviews[kind]) for kind in failed_reviews if kind in path), None)
    )
    pod = k8s.add_pod()
    registry = k8s.start_registry("--kubeconfig", proxy.kubeconfig, tls=True)
    sidecar = k8s.start_sidecar(registry, pod=pod)
    sidecar.wait_for_waiting_record("webhook: connection refused")
    with registry.open_channel() as channel:
        for invalid_token in ("nonsense", k8s.api.create_token(k8s.namespace, pod=pod, audience="another")):
            assert (
                get_call_status(GrpcClient(channel, invalid_token).get_first_response, build_pod_identity(pod))[0]
                == "UNAUTHENTICATED"
            )
        del failed_reviews["tokenreviews"]
        assert (
            GrpcClient(channel, k8s.create_operator_token(("workers", "list"))).get_operator_status_codes()
            == ["UNAVAILABLE"] * 4
        )
    sidecar.wait_for_capacity(7510)


def test_token_review_cached_without_public_keys(k8s, proxy):
    proxy.response_hook = deny_public_keys(lambda path: None)
    pod = k8s.add_pod()
    registry = k8s.start_registry("--kubeconfig", proxy.kubeconfig, tls=True)
    token = k8s.api.create_token(k8s.namespace, pod=pod)
    for _ in range(3):
        with registry.open_channel() as channel:
            GrpcClient(channel, token).register(build_pod_identity(pod))
    assert len(proxy.get_request_times("/tokenreviews")) == 1
