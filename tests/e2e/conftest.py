"""Fixtures for the cluster that KUBECONFIG names."""

import os
import secrets
from contextlib import ExitStack

import pytest

from tests.e2e.cluster_addons import provision_volume, serve_dns
from tests.e2e.helm_release import HelmRelease
from tests.e2e.kubectl import Kubectl
from tests.e2e.workers import TargetNode


@pytest.fixture(scope="session")
def node():
    """The node for the workers, in a cluster that has DNS and storage."""
    if not os.environ.get("KUBECONFIG") or not os.environ.get("E2E_IMAGE"):
        pytest.exit("set KUBECONFIG to a disposable cluster, and E2E_IMAGE to an image that its nodes can run", 2)
    kubectl = Kubectl()
    if kubectl.run("get", "namespace", "capacity-agent", "--ignore-not-found"):
        pytest.exit("capacity-agent is installed in this cluster already, and the suite would remove it", 2)
    name = next(item["metadata"]["name"] for item in kubectl.get("nodes") if not item["spec"].get("taints"))
    registry_image = os.environ["E2E_IMAGE"]
    worker_image = os.environ.get("E2E_BUSYBOX", "busybox:1")
    with ExitStack() as stack:
        dns_fields = {}
        if dns_address := os.environ.get("E2E_DNS_ADDRESS"):
            dns_fields = stack.enter_context(serve_dns(dns_address))
        if not kubectl.get("storageclasses"):
            stack.enter_context(provision_volume(name, worker_image))
        yield TargetNode(
            name=name,
            registry_image=registry_image,
            sidecar_image=os.environ.get("E2E_SIDECAR_IMAGE", registry_image),
            worker_image=worker_image,
            dns_fields=dns_fields,
        )


@pytest.fixture(scope="session")
def release(node):
    """The chart's release, which may not be installed yet."""
    release = HelmRelease(node.registry_image, node.sidecar_image)
    yield release
    release.purge()


@pytest.fixture
def new_namespace(release):
    """A Kubectl for a new namespace under Pod Security `restricted`. Its pods are gone before the next test."""
    kubectl = Kubectl(f"capacity-e2e-{secrets.token_hex(4)}")
    kubectl.run("create", "namespace", kubectl.namespace)
    kubectl.run("label", "namespace", kubectl.namespace, "pod-security.kubernetes.io/enforce=restricted")
    kubectl.wait_until(lambda: kubectl.get("serviceaccounts"), "the default service account")
    yield kubectl
    kubectl.run("delete", "namespace", kubectl.namespace, "--wait=false")
    kubectl.wait_until(lambda: not kubectl.get("pods"), "the deletion of the pods")


@pytest.fixture
def kubectl(release, new_namespace):
    """A Kubectl for a new namespace, with the chart installed."""
    if not release.is_installed:
        release.install()
    return new_namespace


@pytest.fixture
def injection(release, kubectl):
    """Enable injection in the namespace of `kubectl`."""
    release.enable_injection(kubectl)


@pytest.fixture
def registry_kubectl(node):
    """A Kubectl for the registry's namespace."""
    return Kubectl("capacity-agent")


def pytest_collection_modifyitems(items):
    """Run the upgrade first, because it needs a cluster that has never had the chart."""
    items.sort(key=lambda item: item.path.name != "test_upgrade.py")
    for item in items:
        item.add_marker(pytest.mark.timeout(3600))
