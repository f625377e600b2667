"""The documented steps for a release with injection.apiVersion=v1beta1, when the cluster stops serving v1beta1.

Both scenarios share one API server and one restart. Helm's state consists of its release Secrets, so the fixtures save
those of each scenario while v1beta1 is served, and each test restores its own.
"""

from contextlib import closing

import pytest

from tests.deploy.cluster import CHART, IMAGE, REGISTRY_PVC_PATH, RELEASE_ARGS, Cluster
from tests.support.apiserver import get_injection_version
from tests.support.builders import INJECT_LABELS, build_restricted_pod
from tests.support.processes import wait_until

BETA_API = "admissionregistration.k8s.io/v1beta1"
SECRETS_PATH = "/api/v1/namespaces/capacity-agent/secrets"
RELEASE_SELECTOR = "owner=helm,name=capacity-agent"
UPGRADE_ARGS = "upgrade", *RELEASE_ARGS, CHART, "--reset-then-reuse-values"


def is_v1_served():
    return get_injection_version() == "v1"


def get_migration_flag():
    """Return the Helm flag that moves a release off v1beta1. Before Kubernetes 1.36, that disables injection."""
    return "--set=injection.apiVersion=v1" if is_v1_served() else "--set=injection.enabled=false"


def install_beta_release(cluster):
    values = f"--set=image={IMAGE},injection.apiVersion=v1beta1"
    cluster.run_helm("install", *RELEASE_ARGS, CHART, "--create-namespace", values)


def disable_beta_api(cluster):
    feature_gates = [] if is_v1_served() else ["--feature-gates=MutatingAdmissionPolicy=false"]
    cluster.restart(f"--runtime-config={BETA_API}=false", *feature_gates)


def list_release_secrets(cluster):
    return cluster.call("GET", f"{SECRETS_PATH}?labelSelector={RELEASE_SELECTOR}")["items"]


def delete_release_secrets(cluster):
    cluster.run_kubectl("--namespace=capacity-agent", "delete", "secrets", f"--selector={RELEASE_SELECTOR}", check=True)


def restore_release_secrets(cluster, secrets):
    delete_release_secrets(cluster)
    for secret in secrets:
        metadata = {key: secret["metadata"][key] for key in ("name", "labels")}
        cluster.create(SECRETS_PATH, secret | {"metadata": metadata})


def assert_injection_matches_release(cluster):
    def is_injected():
        response = cluster.create_dry_run("default", build_restricted_pod(INJECT_LABELS))
        return "initContainers" in response.json().get("spec", {})

    wait_until(lambda: is_injected() == is_v1_served(), "injection to match the release")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """An API server that serves v1beta1 until `release_secrets` restarts it."""
    with closing(Cluster(tmp_path_factory.mktemp("migration"), f"--runtime-config={BETA_API}=true")) as server:
        yield server


@pytest.fixture(scope="module")
def release_secrets(cluster):
    """The Secrets of a "migrated" and of an "unmigrated" release. Afterwards, v1beta1 is no longer served."""
    install_beta_release(cluster)
    cluster.run_helm(*UPGRADE_ARGS, get_migration_flag())
    assert_injection_matches_release(cluster)
    migrated_secrets = list_release_secrets(cluster)
    cluster.run_helm("uninstall", *RELEASE_ARGS)
    install_beta_release(cluster)
    disable_beta_api(cluster)
    return {"migrated": migrated_secrets, "unmigrated": list_release_secrets(cluster)}


def test_release_is_recovered_after_beta_api_removal(cluster, release_secrets, tmp_path):
    restore_release_secrets(cluster, release_secrets["unmigrated"])
    pvc_uid = cluster.call("GET", REGISTRY_PVC_PATH)["metadata"]["uid"]
    result = cluster.run_helm(*UPGRADE_ARGS, expected_exit_code=1)
    assert "docs/operations.md#from-v1beta1-to-v1" in result.stderr
    result = cluster.run_helm(*UPGRADE_ARGS, get_migration_flag(), expected_exit_code=1)
    assert "current release manifest" in result.stderr

    values_path = tmp_path / "values.yaml"
    values_path.write_text(cluster.run_helm("get", "values", *RELEASE_ARGS, "--output=yaml").stdout)
    delete_release_secrets(cluster)
    cluster.run_helm("install", *RELEASE_ARGS, CHART, f"--values={values_path}", get_migration_flag())

    assert_injection_matches_release(cluster)
    assert cluster.call("GET", REGISTRY_PVC_PATH)["metadata"]["uid"] == pvc_uid
    cluster.run_helm(*UPGRADE_ARGS, "--set=image=next:2")


def test_release_migrated_before_beta_api_removal_can_be_upgraded(cluster, release_secrets):
    restore_release_secrets(cluster, release_secrets["migrated"])
    cluster.run_helm(*UPGRADE_ARGS, "--set=image=next:2")
    assert_injection_matches_release(cluster)
