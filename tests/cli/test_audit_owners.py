"""The advice names the object in which resources can be set without a controller reverting them."""

import pytest

from tests.cli.output_parsers import normalize_whitespace
from tests.support.builders import build_deployment, build_node, build_pod, write_dump
from tests.support.processes import run_cli

TEMPLATE_LABELS = {"capacity-agent/worker": "true", "pod-template-hash": "abc"}


def build_reference(kind, name):
    api_version = "apps/v1" if kind == "ReplicaSet" else "example.com/v1"
    return {"apiVersion": api_version, "kind": kind, "name": name, "uid": "1", "controller": True}


def build_owned_pod(node_name="node-a", namespace="default", *, owner_kind="ReplicaSet", labels=None):
    worker = build_pod("worker", node_name, namespace)
    worker["metadata"]["labels"] = TEMPLATE_LABELS | (labels or {})
    worker["metadata"]["ownerReferences"] = [build_reference(owner_kind, "web-abc")]
    return worker


def build_owned_deployment(owner_kind, namespace="default"):
    deployment = build_deployment(name="web", namespace=namespace)
    deployment["metadata"]["ownerReferences"] = [build_reference(owner_kind, "main")] if owner_kind else []
    return deployment


@pytest.mark.parametrize(
    ("items", "expected_location"),
    [
        (
            [build_owned_pod(), build_owned_deployment("WorkerPool")],
            "in spec.template.resources of WorkerPool default/main",
        ),
        (
            [build_owned_pod(labels={"ate.dev/worker-pool": "main"})],
            "in spec.template.resources of WorkerPool default/main",
        ),
        ([build_owned_pod(), build_owned_deployment("Database")], "for the container in Database default/main"),
        ([build_owned_pod(owner_kind="RayCluster")], "for the container in RayCluster default/web-abc"),
        ([build_owned_pod(), build_owned_deployment(None)], "on the container"),
        ([build_owned_pod()], "on the container"),
    ],
)
def test_advice_names_owner(tmp_path, items, expected_location):
    result = run_cli("audit", "--cluster", write_dump(tmp_path / "dump.json", build_node(), *items))
    assert f"set this {expected_location}:" in normalize_whitespace(result.stdout)


def test_live_advice_names_owner(k8s):
    k8s.api.add_object(build_owned_pod(k8s.node, k8s.namespace))
    k8s.api.create(
        f"/apis/apps/v1/namespaces/{k8s.namespace}/deployments", build_owned_deployment("WorkerPool", k8s.namespace)
    )
    result = run_cli("audit", "--kubeconfig", k8s.api.kubeconfig, "-n", k8s.namespace)
    assert f"spec.template.resources of WorkerPool {k8s.namespace}/main" in normalize_whitespace(result.stdout)
