"""An API server with a real scheduler and real controllers, and an audit log of the registry's requests."""

import json
import os
from pathlib import Path
from unittest import mock

from tests.deploy.cluster import Cluster
from tests.support.binaries import require_binary
from tests.support.processes import Process

REGISTRY_USER = "system:serviceaccount:capacity-agent:registry"
_CONTROLLERS = "deployment,replicaset,statefulset,daemonset,job,resourcequota,disruption"
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "Request", "users": [REGISTRY_USER], "verbs": ["delete"]},
        {"level": "Metadata", "users": [REGISTRY_USER]},
        {"level": "None"},
    ],
}


class ControlPlane(Cluster):
    """With `default_rate_limits`, the scheduler and the controllers keep Kubernetes' default request rates."""

    @mock.patch.dict(os.environ, GOGC="400")  # Less frequent garbage collection saves these Go programs much CPU time.
    def __init__(self, directory, *, default_rate_limits):
        self._rate_flags = [] if default_rate_limits else ["--kube-api-qps=1000", "--kube-api-burst=1000"]
        directory = Path(directory)
        (directory / "audit-policy.json").write_text(json.dumps(_AUDIT_POLICY))
        self._audit_log = directory / "audit.log"
        super().__init__(
            directory,
            # No controller here removes the not-ready taint from a new node.
            "--disable-admission-plugins=TaintNodesByCondition",
            f"--audit-policy-file={directory}/audit-policy.json",
            f"--audit-log-path={self._audit_log}",
            "--audit-log-maxsize=10000",
        )
        self._components = [
            self._start_component("kube-scheduler"),
            self._start_component("kube-controller-manager", f"--controllers={_CONTROLLERS}"),
        ]

    def close(self):
        """Stop the scheduler, the controllers and the API server."""
        for component in self._components:
            component.kill()
        super().close()

    def list_registry_requests(self, namespace=None):
        """Return the audit log entries of the registry's service account, in `namespace` or in all."""
        lines = self._audit_log.read_text().split("\n")[:-1]
        if namespace:
            lines = [line for line in lines if f'"namespace":"{namespace}"' in line]
        return [entry for entry in map(json.loads, lines) if "objectRef" in entry]

    def _start_component(self, name, *flags):
        common_flags = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        return Process([require_binary(name), *common_flags, *self._rate_flags, *flags], self.directory / name)


def get_request_resource(entry):
    """Return the resource of an audit log entry, such as `pods` or `pods/resize`."""
    reference = entry["objectRef"]
    return "/".join(reference[key] for key in ("resource", "subresource") if reference.get(key))
