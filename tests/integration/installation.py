"""A control plane with the shipped manifests, the registry as those manifests configure it, and a kubelet."""

from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import grpc

from tests.integration.control_plane import REGISTRY_USER, ControlPlane
from tests.integration.kubelet import Kubelet
from tests.integration.sidecar_process import SidecarRuntime
from tests.support.builders import build_pod_from_template
from tests.support.environment import DIRECT_CHANNEL_OPTIONS, RestartableProcess
from tests.support.kubelet import mount_volumes
from tests.support.metrics import scrape_metrics, sum_samples
from tests.support.processes import reserve_port, run_cli, wait_until
from tests.support.releases import build_release_environment

_BINDINGS_PATH = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings"
# For each optional group of permissions, one request that it allows.
_SAMPLE_REQUESTS = {
    "workloads": {"verb": "get", "resource": "deployments", "group": "apps"},
    "replace": {"verb": "delete", "resource": "pods"},
    "resize": {"verb": "patch", "resource": "pods/resize"},
    "slot-records": {"verb": "patch", "resource": "namespaces"},
}


class Installation(ExitStack):
    """Starts `cluster`, `kubelet` and `registry`, and stops them when its `with` block ends.

    `client_kubeconfig` is an administrator's, through the status proxy if `use_status_proxy` is set.
    `registry_kubeconfig` has the registry's service account.
    """

    def __init__(self, directory, *, default_rate_limits=False, registry_env=None, use_status_proxy=False):
        super().__init__()
        self.directory = directory
        self.has_default_registry = True  # False after a restart with flags, or as an earlier release
        self.registry_address = f"127.0.0.1:{reserve_port()}"
        self._metrics_address = f"127.0.0.1:{reserve_port()}"
        with ExitStack() as cleanup:
            self.cluster = ControlPlane(directory, default_rate_limits=default_rate_limits)
            cleanup.callback(self.cluster.close)
            self.cluster.install()
            self.cluster.wait_for_policies()
            sidecar_runtime = SidecarRuntime(directory / "pods", self.registry_address)
            self.kubelet = Kubelet(self.cluster, sidecar_runtime, use_status_proxy=use_status_proxy)
            cleanup.callback(self.kubelet.close)
            self.kubelet.wait_until_connected()
            self.client_kubeconfig = self.cluster.write_kubeconfig(
                directory / "client-kubeconfig", self.kubelet.client_url
            )
            self.registry = self._start_registry(directory / "registry", registry_env or {})
            # `kill` is looked up late, because a restart replaces the process.
            cleanup.callback(lambda: self.registry.kill())
            self.registry.wait_until_ready()
            self.push(cleanup.pop_all())

    def restart_registry(self, *flags, lose_database=False, release=None):
        """Kill the registry, start it with additional `flags`, and wait until it is ready.

        With `release`, the new process runs the code of that earlier version.
        """
        self.registry.kill()
        self.has_default_registry = not flags and not release
        if lose_database:
            database_files = list(self.registry.directory.rglob("registry.db*"))
            assert database_files
            for file in database_files:
                file.unlink()
        release_environment = build_release_environment(release) if release else {}
        with mock.patch.dict(self.registry.env, release_environment):
            self.registry.start(*flags)
        self.registry.wait_until_ready()

    @contextmanager
    def revoke_permissions(self, *groups):
        """Restart the registry without `groups` (keys of _SAMPLE_REQUESTS), and grant them again after the block."""
        names = [f"capacity-agent-registry-{group}" for group in groups]
        bindings = {name: self.cluster.call("GET", f"{_BINDINGS_PATH}/{name}") for name in names}
        for name in names:
            self.cluster.call("DELETE", f"{_BINDINGS_PATH}/{name}")
        try:
            self._wait_for_permissions(groups, allowed=False)
            self.restart_registry()
            yield
        finally:
            for name, binding in bindings.items():
                self.cluster.create(_BINDINGS_PATH, binding | {"metadata": {"name": name}})
            self._wait_for_permissions(groups, allowed=True)

    def run_in_registry_pod(self, *args):
        """Act as `kubectl exec deploy/registry -- capacity-agent ARGS`, and return the CompletedProcess."""
        return run_cli(*args, env=self._registry_environment)

    def open_channel(self):
        """Return a gRPC channel to the registry, with a token that may list workers and book."""
        ca = Path(self._registry_environment["CAPACITY_AGENT_TLS_CA"]).read_bytes()
        namespace = self.cluster.create_unique_namespace()
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "capacity-agent-scheduler"}
        subject = {"kind": "ServiceAccount", "namespace": namespace, "name": "default"}
        self.cluster.create(_BINDINGS_PATH, {"metadata": {"name": namespace}, "roleRef": role, "subjects": [subject]})
        user = f"system:serviceaccount:{namespace}:default"
        wait_until(lambda: self.cluster.is_allowed(user, "create", "bookings", group="capacity-agent"), "the binding")
        token_credentials = grpc.access_token_call_credentials(self.cluster.create_token(namespace))
        credentials = grpc.composite_channel_credentials(grpc.ssl_channel_credentials(ca), token_credentials)
        options = [*DIRECT_CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", "registry.capacity-agent.svc")]
        return grpc.secure_channel(self.registry_address, credentials, options)

    def get_registry_metric(self, name, **labels):
        """Return the sum of the registry's samples called `name` that have `labels`."""
        return sum_samples(scrape_metrics(self._metrics_address), name, **labels)

    def _start_registry(self, root, extra_env):
        """Use the arguments, environment, volumes and service account of the Deployment, but listen on loopback."""
        cluster = self.cluster
        deployment = cluster.call("GET", "/apis/apps/v1/namespaces/capacity-agent/deployments/registry")
        pod = cluster.create("/api/v1/namespaces/capacity-agent/pods", build_pod_from_template(deployment))
        (container,) = pod["spec"]["containers"]
        self._registry_environment = mount_volumes(cluster, pod, container, root=root) | {
            "CAPACITY_AGENT_LISTEN": self.registry_address,
            "CAPACITY_AGENT_REGISTRY": self.registry_address,
            "CAPACITY_AGENT_METRICS_LISTEN": self._metrics_address,
        }
        token = cluster.create_token("capacity-agent", pod["spec"]["serviceAccountName"], audience=None)
        self.registry_kubeconfig = cluster.write_kubeconfig(root / "kubeconfig", self.kubelet.client_url, token=token)
        argv = [*container["args"], "--kubeconfig", self.registry_kubeconfig]
        return RestartableProcess(root, argv, env=self._registry_environment | extra_env, options={})

    def _wait_for_permissions(self, groups, *, allowed):
        def has_expected_permissions():
            return all(self.cluster.is_allowed(REGISTRY_USER, **_SAMPLE_REQUESTS[group]) is allowed for group in groups)

        wait_until(has_expected_permissions, f"the ClusterRoleBindings of {groups}")
