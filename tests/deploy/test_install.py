"""deploy/install.sh. `plain_cluster` has no MutatingAdmissionPolicy, and `cluster` has."""

import json

import pytest
import yaml

from tests.deploy.cluster import CHART, IMAGE, REGISTRY_DEPLOYMENT_PATH, Cluster, find_by_name, get_warning
from tests.support.apiserver import get_injection_version
from tests.support.binaries import require_binary
from tests.support.builders import (
    INJECT_LABELS,
    WORKER_LABELS,
    build_pod_from_template,
    build_restricted_pod,
    build_workload,
)
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def plain_cluster(tmp_path_factory):
    """An API server without MutatingAdmissionPolicy, on which install.sh has run once."""
    server = Cluster(tmp_path_factory.mktemp("plain"), injection=False)
    try:
        server.first_install = server.install()
        wait_until(
            lambda: get_warning(server.create_dry_run("default", build_restricted_pod(WORKER_LABELS))),
            "the limits policy",
        )
        yield server
    finally:
        server.close()


def parse_rendered_objects(result):
    """Return by kind the registry's objects and the policies that options change, from the output of --render."""
    selected_names = ("registry", "capacity-agent-inject", "capacity-agent-limits")
    return {
        item["kind"]: item for item in yaml.safe_load_all(result.stdout) if item["metadata"]["name"] in selected_names
    }


def test_registry_pod_is_restricted(plain_cluster):
    assert plain_cluster.first_install.stderr == ""
    labels = plain_cluster.call("GET", "/api/v1/namespaces/capacity-agent")["metadata"]["labels"]
    assert labels["pod-security.kubernetes.io/enforce"] == "restricted"
    spec = plain_cluster.admit(
        "capacity-agent", build_pod_from_template(plain_cluster.call("GET", REGISTRY_DEPLOYMENT_PATH))
    )["spec"]
    assert spec["containers"][0]["image"] == IMAGE


def test_inject_label_without_injection_gets_warning(plain_cluster):
    assert "without injection" in plain_cluster.first_install.stdout
    for item in build_restricted_pod(INJECT_LABELS), build_workload("Deployment", build_restricted_pod(INJECT_LABELS)):
        assert "injection is not installed" in get_warning(plain_cluster.create_dry_run("default", item))


def test_install_is_idempotent(plain_cluster):
    before = plain_cluster.call("GET", REGISTRY_DEPLOYMENT_PATH)
    plain_cluster.install()
    assert plain_cluster.call("GET", REGISTRY_DEPLOYMENT_PATH) == before


def test_chart_without_injection_api_suggests_flag(plain_cluster):
    assert (
        "injection.enabled=false"
        in plain_cluster.run_helm("install", "x", CHART, f"--set=image={IMAGE}", expected_exit_code=1).stderr
    )


def test_deny_persists_until_warn(plain_cluster):
    plain_cluster.install("--deny")
    wait_until(
        lambda: plain_cluster.create_dry_run("default", build_restricted_pod(WORKER_LABELS)).status == 403, "the denial"
    )
    assert (
        "no cpu or memory limit"
        in plain_cluster.create_dry_run("default", build_workload("Job", build_restricted_pod(WORKER_LABELS))).json()[
            "message"
        ]
    )
    plain_cluster.admit("default", build_restricted_pod())
    assert (
        "Deny"
        in parse_rendered_objects(plain_cluster.install("--render"))["ValidatingAdmissionPolicyBinding"]["spec"][
            "validationActions"
        ]
    )
    plain_cluster.install("--warn")
    wait_until(
        lambda: get_warning(plain_cluster.create_dry_run("default", build_restricted_pod(WORKER_LABELS))), "the warning"
    )


def test_database_secret_selects_postgres_only_when_scaled_down(plain_cluster):
    def run_kubectl_in_namespace(*args):
        plain_cluster.run_kubectl("-n", "capacity-agent", *args, check=True)

    run_kubectl_in_namespace(
        "create", "secret", "generic", "registry-database", "--from-literal=url=postgresql://db/capacity"
    )
    plain_cluster.wait_for_database_policy()
    assert "--replicas=0" in plain_cluster.install(expected_exit_code=1).stderr
    assert "PersistentVolumeClaim" not in parse_rendered_objects(plain_cluster.install("--render"))
    run_kubectl_in_namespace("scale", "deploy/registry", "--replicas=0")
    assert plain_cluster.install().stderr == ""
    plain_cluster.install()

    registry = plain_cluster.call("GET", REGISTRY_DEPLOYMENT_PATH)
    assert registry["spec"]["replicas"] == 2
    assert registry["spec"]["strategy"]["type"] == "RollingUpdate"
    spec = plain_cluster.admit("capacity-agent", build_pod_from_template(registry))["spec"]
    database = find_by_name(spec["containers"][0]["env"], "CAPACITY_AGENT_DATABASE")
    assert database["valueFrom"] == {"secretKeyRef": {"name": "registry-database", "key": "url"}}
    assert not any("persistentVolumeClaim" in volume for volume in spec["volumes"])

    run_kubectl_in_namespace("delete", "secret", "registry-database")
    run_kubectl_in_namespace("scale", "deploy/registry", "--replicas=0")
    plain_cluster.install()
    assert plain_cluster.call("GET", REGISTRY_DEPLOYMENT_PATH)["spec"]["replicas"] == 1


def test_custom_component_and_sidecar_image_are_rendered(cluster):
    (cluster.directory / "my site").mkdir()
    patch = {
        "target": {"kind": "PersistentVolumeClaim"},
        "patch": "- {op: add, path: /spec/storageClassName, value: fast}",
    }
    (cluster.directory / "my site/kustomization.yaml").write_text(json.dumps({"kind": "Component", "patches": [patch]}))
    items = parse_rendered_objects(
        cluster.install("--render", "--component", "my site", "--sidecar-image", "small@sha256:abc")
    )
    assert items["PersistentVolumeClaim"]["spec"]["storageClassName"] == "fast"
    assert (
        find_by_name(items["MutatingAdmissionPolicy"]["spec"]["variables"], "image")["expression"]
        == "'small@sha256:abc'"
    )
    assert build_pod_from_template(items["Deployment"])["spec"]["containers"][0]["image"] == IMAGE


def test_newest_served_injection_version_is_installed(cluster):
    policy = parse_rendered_objects(cluster.install("--render"))["MutatingAdmissionPolicy"]
    assert policy["apiVersion"] == f"admissionregistration.k8s.io/{get_injection_version()}"


def test_v1_injection_is_preferred(cluster, tmp_path):
    # Kubernetes 1.34 does not serve v1, so this kubectl lists both resources in every discovery response.
    served = json.dumps(["validatingadmissionpolicies", "mutatingadmissionpolicies"])
    (tmp_path / "kubectl").write_text(
        f"""#!/bin/sh\nif [ "$2" = --raw ]; then echo '{served}'; else exec "{require_binary("kubectl")}" "$@"; fi\n"""
    )
    (tmp_path / "kubectl").chmod(0o755)
    policy = parse_rendered_objects(cluster.install("--render", binary_directory=tmp_path))["MutatingAdmissionPolicy"]
    assert policy["apiVersion"] == "admissionregistration.k8s.io/v1"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "name the image"),
        (["a", "b"], "more than one image"),
        (["it's"], "not an image name"),
        (["a", "--denny"], "unknown option --denny"),
        (["a", "--sidecar-image"], "needs an image"),
        (["a", "--component", "missing"], "needs a directory"),
    ],
)
def test_invalid_arguments_are_reported(plain_cluster, args, message):
    assert message in plain_cluster.run_script("install.sh", *args, expected_exit_code=2).stderr
