"""The chart's release in the cluster under test."""

import pytest

from tests.e2e.kubectl import Kubectl
from tests.support.binaries import require_binary
from tests.support.commands import run_command
from tests.support.processes import REPO

_RELEASE_ARGS = "capacity-agent", "--namespace=capacity-agent"
_CLUSTER_KINDS = "validatingadmissionpolicies,validatingadmissionpolicybindings,clusterroles,clusterrolebindings"
_INJECTION_KINDS = "mutatingadmissionpolicies,mutatingadmissionpolicybindings"


class HelmRelease:
    """`injection_version` is the cluster's API version of MutatingAdmissionPolicy, or None if it has none."""

    def __init__(self, registry_image, sidecar_image):
        self.is_installed = False
        self._image_values = f"image={registry_image},sidecar.image={sidecar_image}"
        rows = [line.split() for line in Kubectl().run("api-resources").splitlines()]
        api_versions = [row[-3] for row in rows if row[-1] == "MutatingAdmissionPolicy"]
        self.injection_version = api_versions[0].rpartition("/")[2] if api_versions else None

    def install(self, *flags):
        """Run `helm install` with `flags`, and wait for the registry."""
        injection_value = "injection.enabled=false"
        if self.injection_version:
            injection_value = f"injection.apiVersion={self.injection_version}"
        values = f"--set={self._image_values},{injection_value}"
        chart = REPO / "deploy/chart"
        run_command(require_binary("helm"), "install", *_RELEASE_ARGS, chart, "--create-namespace", values, *flags)
        self.is_installed = True
        Kubectl("capacity-agent").wait_for_rollout("registry")

    def uninstall(self):
        """Run `helm uninstall`."""
        run_command(require_binary("helm"), "uninstall", *_RELEASE_ARGS, "--ignore-not-found")
        self.is_installed = False

    def purge(self):
        """Uninstall, and delete what an uninstall keeps and what a failed upgrade left of the earlier release."""
        self.uninstall()
        kinds = f"{_INJECTION_KINDS},{_CLUSTER_KINDS}" if self.injection_version else _CLUSTER_KINDS
        Kubectl().run("delete", kinds, "--selector=app.kubernetes.io/name=capacity-agent")
        Kubectl().run("delete", "namespace", "capacity-agent", "--ignore-not-found")

    def require_injection(self):
        """Skip the test if the cluster does not support injection."""
        if not self.injection_version:
            pytest.skip("this cluster has no MutatingAdmissionPolicy")

    def enable_injection(self, kubectl):
        """Label the namespace of `kubectl` for injection."""
        self.require_injection()
        kubectl.run("label", "namespace", kubectl.namespace, "capacity-agent/inject=true")
