"""The permissions of the registry's service account and of the roles for its callers."""

import json

import pytest

from tests.support.processes import wait_until

REGISTRY_ACCOUNT = "system:serviceaccount:capacity-agent:registry"
CA_CONFIG_MAP = "capacity-agent-ca"


def build_config_map_json(name, text="one"):
    return json.dumps({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"ca.crt": text}})


def test_registry_can_write_only_ca_config_map(cluster, namespace):
    def run_kubectl_as_registry(*args, **options):
        return cluster.run_kubectl("--as", REGISTRY_ACCOUNT, "-n", namespace, *args, **options)

    apply_args = ("apply", "--server-side", "--force-conflicts", "--validate=false", "-f", "-")
    for text in "created", "changed":
        assert run_kubectl_as_registry(*apply_args, input=build_config_map_json(CA_CONFIG_MAP, text)).stderr == ""
        assert cluster.call("GET", f"/api/v1/namespaces/{namespace}/configmaps/{CA_CONFIG_MAP}")["data"] == {
            "ca.crt": text
        }
    assert "Forbidden" in run_kubectl_as_registry(*apply_args, input=build_config_map_json("other")).stderr
    assert "forbidden" in run_kubectl_as_registry("create", "configmap", "other").stderr


@pytest.mark.parametrize(
    ("access_request", "expected"),
    [
        (("watch", "pods"), True),
        (("list", "nodes"), True),
        *(((verb, "namespaces"), True) for verb in ("list", "watch", "patch")),
        *(((verb, "namespaces"), False) for verb in ("create", "update", "delete")),
        (("create", "events"), True),
        (("create", "tokenreviews", "authentication.k8s.io"), True),
        (("create", "subjectaccessreviews", "authorization.k8s.io"), True),
        (("list", "workers", "capacity-agent"), True),
        (("create", "bookings", "capacity-agent"), False),
        (("get", "secrets"), False),
        (("get", "secrets", "", "capacity-agent", "registry-tls"), True),
        (("get", "secrets", "", "capacity-agent", "registry-database"), False),
        (("get", "secrets", "", "default", "registry-tls"), False),
        (("create", "secrets", "", "capacity-agent"), False),
        (("use", "securitycontextconstraints", "security.openshift.io", "capacity-agent", "nonroot-v2"), True),
        (("use", "securitycontextconstraints", "security.openshift.io", "capacity-agent", "anyuid"), False),
        (("list", "configmaps"), False),
        (("patch", "pods"), False),
        (("deletecollection", "pods"), False),
        *((("get", kind, "apps"), True) for kind in ("deployments", "replicasets", "statefulsets", "daemonsets")),
        (("get", "jobs", "batch"), True),
        (("list", "deployments", "apps"), False),
        (("patch", "deployments", "apps"), False),
    ],
    ids=str,
)
def test_registry_permissions(cluster, access_request, expected):
    verb, resource, *scope = access_request
    scope_fields = dict(zip(("group", "namespace", "name"), scope, strict=False))
    assert cluster.is_allowed(REGISTRY_ACCOUNT, verb, resource, **scope_fields) is expected


@pytest.mark.parametrize(("role", "can_book"), [("viewer", False), ("scheduler", True)])
def test_viewer_and_scheduler_roles(cluster, role, can_book):
    cluster.run_kubectl("create", "clusterrolebinding", role, f"--clusterrole=capacity-agent-{role}", f"--user={role}")
    wait_until(
        lambda: cluster.is_allowed(user=role, verb="watch", resource="workers", group="capacity-agent"), "the binding"
    )
    assert [
        cluster.is_allowed(user=role, verb=verb, resource="bookings", group="capacity-agent")
        for verb in ("create", "delete")
    ] == [can_book] * 2
