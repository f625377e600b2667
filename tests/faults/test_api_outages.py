"""During an API server outage, no worker is admitted or grown, and running workers are unaffected."""

import asyncio
import itertools
import json

import pytest

from capacity_agent.core.errors import PermissionDeniedError
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.list_watch import build_node_list_watch
from tests.support.apiserver import ApiServer
from tests.support.background_watch import run_background_watch
from tests.support.builders import build_node
from tests.support.environment import ProcessEnvironment
from tests.support.processes import wait_until


@pytest.mark.parametrize("fault", ["disconnect", "stall"])
def test_api_outage_fails_health_and_blocks_only_new_workers(k8s, fault):
    proxy, flags = k8s.start_api_proxy()
    first, second, deleted_pod = (k8s.add_pod() for _ in range(3))
    registry = k8s.start_registry(*flags)
    running = k8s.start_sidecar(registry, pod=first)
    running.wait_for_capacity(2503)

    getattr(proxy, fault)()
    wait_until(lambda: registry.check_health() == "NOT_SERVING")
    assert registry.check_health("liveness") == "SERVING"
    k8s.api.delete(deleted_pod)
    new = k8s.start_sidecar(registry, pod=second)
    new.wait_for_waiting_record("no worker is admitted and no share increases while the watch of")
    assert running.restart().wait_until_ready().read_exported_capacity()[0] == 2503

    registry.restart()
    wait_until(lambda: registry.run_cli("status").returncode == 69 and registry.check_health() == "NOT_SERVING")
    assert running.restart().wait_until_ready().read_exported_capacity()[0] == 2503
    assert new.check_health() == "NOT_SERVING"

    proxy.restore_connection()
    running.wait_for_capacity(3755)
    new.wait_for_capacity(3755)


class RecordingHandler:
    """An `EventHandler` that records the nodes, the number of lists and the watch errors."""

    def __init__(self):
        self.nodes = {}
        self.list_count = 0
        self.errors = []

    async def replace(self, nodes):
        self.nodes = nodes
        self.list_count = self.list_count + 1

    async def update(self, changes):
        self.nodes = {name: node for name, node in (self.nodes | dict(changes)).items() if node}

    def on_synced(self):
        pass

    def on_watch_error(self, error):
        cause = str(error)
        self.errors.append(cause)


@pytest.fixture(scope="module")
def dedicated_api(tmp_path_factory):
    server = ApiServer(tmp_path_factory.mktemp("dedicated-api"))
    yield server
    server.close()


def test_reflector_reloads_token_and_relists_after_restart(host, dedicated_api):
    proxy = host.start_proxy(dedicated_api.port)
    token = host.directory / "token"
    handler = RecordingHandler()
    token.write_text("expired")
    config = dedicated_api.write_kubeconfig(host.directory / "config", f"https://{proxy.address}", tokenFile=str(token))
    old = dedicated_api.add_object(build_node("old"))
    host.exit_stack.enter_context(run_background_watch(config, build_node_list_watch(), handler, timeout_seconds=1))
    wait_until(lambda: any("401" in error for error in handler.errors))
    token.write_text(dedicated_api.admin_token)
    wait_until(lambda: list(handler.nodes) == ["old"])
    watch_count = dedicated_api.get_metric("apiserver_request_total", resource="nodes", verb="WATCH")
    wait_until(
        lambda: dedicated_api.get_metric("apiserver_request_total", resource="nodes", verb="WATCH") >= watch_count + 2
    )
    assert handler.list_count == 1  # a watch that the server ends is resumed, not listed again

    proxy.disconnect()
    dedicated_api.delete(old)
    dedicated_api.add_object(build_node("new"))
    dedicated_api.process.kill()  # The watch cache loses the history that the watch needs.
    dedicated_api.start()
    proxy.restore_connection()
    wait_until(lambda: list(handler.nodes) == ["new"])
    assert handler.list_count == 2


def test_registry_resyncs_after_etcd_restore(tmp_path, dedicated_api):
    environment = ProcessEnvironment(tmp_path, dedicated_api)
    with environment.exit_stack:
        environment.add_node()
        pod = environment.add_pod()
        dedicated_api.back_up()
        proxy, flags = environment.start_api_proxy()
        partitioned = environment.start_registry(*flags)
        frozen = environment.start_registry("--watch-timeout", "1s")
        sidecar = environment.start_sidecar(partitioned, pod=pod)
        for index in range(200):
            dedicated_api.patch(pod, {"metadata": {"labels": {"change": str(index)}}})
        lost = environment.add_pod("lost")
        sidecar.wait_for_capacity(3755)
        wait_until(lambda: len(frozen.list_workers()) == 2)

        frozen.freeze()  # This registry never observes the outage.
        proxy.disconnect()
        dedicated_api.restore()
        environment.add_pod("new")
        environment.add_pod("newer")
        frozen.resume()
        expected = {f"{environment.namespace}/{name}" for name in (pod["metadata"]["name"], "new", "newer")}
        wait_until(lambda: set(frozen.list_workers()) == expected and frozen.check_health() == "SERVING")

        # Once resource versions are reused, no request can detect that they denote other changes.
        for index in itertools.count():
            changed = dedicated_api.patch(pod, {"metadata": {"labels": {"again": str(index)}}})
            if int(changed["metadata"]["resourceVersion"]) > int(lost["metadata"]["resourceVersion"]) + 20:
                break
        proxy.restore_connection()
        sidecar.wait_for_capacity(2503)
        assert set(partitioned.wait_until_ready().list_workers()) == expected


def test_unauthorized_write_reloads_credentials(k8s):
    token = k8s.directory / "token"
    token.write_text("expired")
    config = k8s.api.write_kubeconfig(
        k8s.directory / "config", f"https://127.0.0.1:{k8s.api.port}", tokenFile=str(token)
    )
    review = "POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {}

    async def send_reviews():
        async with KubeClient(str(config)) as api:
            with pytest.raises(PermissionDeniedError, match="401"):
                await api.send(*review)
            token.write_text(k8s.api.admin_token)
            return json.loads(await api.send(*review))

    assert "system:authenticated" in asyncio.run(send_reviews())["status"]["userInfo"]["groups"]
