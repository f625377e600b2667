"""Helm installs, upgrades, adopts and uninstalls on one API server, which is cleaned after each test."""

import json
from contextlib import closing

import pytest

from tests.deploy.cluster import (
    CHART,
    IMAGE,
    REGISTRY_DEPLOYMENT_PATH,
    REGISTRY_PVC_PATH,
    RELEASE_ARGS,
    Cluster,
    get_sidecar_container,
    get_sidecar_environment,
)
from tests.deploy.registry_process import start_registry
from tests.support.apiserver import get_injection_version
from tests.support.builders import INJECT_LABELS, WORKER_LABELS, build_pod_from_template, build_restricted_pod
from tests.support.environment import ProcessEnvironment
from tests.support.processes import wait_until
from tests.support.releases import build_release_environment, get_release_directory

PREVIOUS_IMAGE = "capacity-agent:0.2.0"
CHART_ARGS = *RELEASE_ARGS, CHART, f"--set=image={IMAGE},injection.apiVersion={get_injection_version()}"
CLUSTER_SCOPED_RESOURCES = (
    "clusterroles,clusterrolebindings,mutatingadmissionpolicies,mutatingadmissionpolicybindings,"
    "validatingadmissionpolicies,validatingadmissionpolicybindings"
)


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """An API server with a namespace that is labelled for injection."""
    with closing(Cluster(tmp_path_factory.mktemp("lifecycle"))) as server:
        server.injection_namespace = server.create_unique_namespace(INJECT_LABELS)
        yield server


@pytest.fixture
def cluster(shared_cluster):
    """The module's API server without an installation."""
    yield shared_cluster
    shared_cluster.run_helm("uninstall", *RELEASE_ARGS, "--ignore-not-found")
    shared_cluster.run_kubectl(
        "--namespace=capacity-agent", "delete", "secrets,pvc", "--all", "--wait=false", check=True
    )
    # No controller runs here to remove the finalizer.
    shared_cluster.request(
        "PATCH", REGISTRY_PVC_PATH, {"metadata": {"finalizers": None}}, content_type="application/merge-patch+json"
    )
    wait_for_sidecar_image(shared_cluster, None)


@pytest.fixture
def environment(cluster, tmp_path):
    """A ProcessEnvironment on `cluster`."""
    process_environment = ProcessEnvironment(tmp_path, cluster)
    with process_environment.exit_stack:
        yield process_environment


def wait_for_sidecar_image(cluster, image):
    """Wait until a new pod gets a sidecar with `image`, or no sidecar if `image` is None. Return the admitted pod."""

    def submit_pod():
        response = cluster.create_dry_run(cluster.injection_namespace, build_restricted_pod())
        if response.status != 201:
            return None
        admitted_pod = response.json()
        actual_image = admitted_pod["spec"].get("initContainers", [{}])[0].get("image")
        return admitted_pod if actual_image == image else None

    return wait_until(submit_pod, f"a pod with the sidecar image {image}")


def install_previous_release(cluster):
    cluster.run_script("install.sh", PREVIOUS_IMAGE, "--no-wait", repo=get_release_directory())
    wait_for_sidecar_image(cluster, PREVIOUS_IMAGE)


def adopt_installation(cluster):
    # With server-side apply, kubectl would remain the manager of the old fields, and no upgrade could remove them.
    cluster.run_helm("install", *CHART_ARGS, "--take-ownership", "--server-side=false")


def get_cluster_scoped_specs(cluster):
    """Return the spec or rules of each cluster-scoped object of the chart, by kind and name."""
    selector = "--selector=app.kubernetes.io/name=capacity-agent"
    result = cluster.run_kubectl("get", CLUSTER_SCOPED_RESOURCES, selector, "--output=json", check=True)
    items = json.loads(result.stdout)["items"]
    return {(item["kind"], item["metadata"]["name"]): item.get("spec") or item.get("rules") for item in items}


def get_registry_spec(cluster):
    """Return the registry's Deployment spec with its named lists sorted, since adoption can reorder them."""
    spec = cluster.call("GET", REGISTRY_DEPLOYMENT_PATH)["spec"]
    pod_spec = spec["template"]["spec"]
    (container_spec,) = pod_spec["containers"]
    for items in pod_spec["volumes"], container_spec["env"], container_spec["volumeMounts"]:
        items.sort(key=lambda item: item["name"])
    return spec


def get_registry_image(cluster):
    return get_registry_spec(cluster)["template"]["spec"]["containers"][0]["image"]


def get_pvc_metadata(cluster):
    return cluster.call("GET", REGISTRY_PVC_PATH)["metadata"]


def test_unserved_injection_version_is_reported(cluster):
    served_version = get_injection_version()
    unserved_version = "v1beta1" if served_version == "v1" else "v1"
    result = cluster.run_helm(
        "install", *CHART_ARGS, f"--set=injection.apiVersion={unserved_version}", expected_exit_code=1
    )
    assert f"add --set injection.apiVersion={served_version}" in result.stderr


def test_chart_adopts_previous_release_with_running_worker(cluster, environment, tmp_path):
    install_previous_release(cluster)
    pvc_uid = get_pvc_metadata(cluster)["uid"]
    environment.add_node()
    database_flags = "--database", f"sqlite:///{tmp_path}/registry.db"
    old_registry = start_registry(environment, *database_flags, env=build_release_environment()).wait_until_ready()
    certificates = cluster.read_certificates()
    (tmp_path / "ca.crt").write_bytes(certificates["ca.crt"])
    worker_pod = environment.add_pod()
    (tmp_path / "token").write_text(cluster.create_token(environment.namespace, pod=worker_pod))
    tls_flags = "--tls-ca", tmp_path / "ca.crt", "--token-file", tmp_path / "token"
    sidecar = environment.start_sidecar(old_registry, *tls_flags, pod=worker_pod, env=build_release_environment())
    sidecar.wait_for_capacity(7510)

    adopt_installation(cluster)
    old_registry.kill()
    start_registry(environment, "--listen", old_registry.address, *database_flags).wait_until_ready()
    environment.add_pod()

    sidecar.wait_for_capacity(3755)
    assert cluster.read_certificates()["ca.key"] == certificates["ca.key"]
    assert get_pvc_metadata(cluster)["uid"] == pvc_uid
    wait_for_sidecar_image(cluster, IMAGE)
    registry_pod = build_pod_from_template(cluster.call("GET", REGISTRY_DEPLOYMENT_PATH))
    (registry_container,) = cluster.admit("capacity-agent", registry_pod)["spec"]["containers"]
    assert {"name": "certificates", "mountPath": "/etc/capacity-agent"} in registry_container["volumeMounts"]
    assert "upgrade it with helm" in cluster.install(expected_exit_code=1).stderr


def test_adopted_release_upgrades_and_rolls_back(cluster):
    install_previous_release(cluster)
    adopt_installation(cluster)

    cluster.run_helm("upgrade", *CHART_ARGS, "--set=image=next:3,limitsPolicy.action=deny")
    assert get_registry_image(cluster) == "next:3"
    wait_for_sidecar_image(cluster, "next:3")

    cluster.run_helm("rollback", *RELEASE_ARGS)
    assert get_registry_image(cluster) == IMAGE
    wait_for_sidecar_image(cluster, IMAGE)


def test_reinstall_keeps_data_and_equals_adopted_release(cluster, environment):
    install_previous_release(cluster)
    cluster.install()
    adopt_installation(cluster)
    start_registry(environment).wait_until_ready().kill()  # Creates the TLS Secret.
    certificates = cluster.read_certificates()
    pvc_uid = get_pvc_metadata(cluster)["uid"]
    adopted_specs = get_cluster_scoped_specs(cluster)
    adopted_registry_spec = get_registry_spec(cluster)

    cluster.run_helm("uninstall", *RELEASE_ARGS)
    wait_for_sidecar_image(cluster, None)
    assert get_cluster_scoped_specs(cluster) == {}

    cluster.run_helm("install", *CHART_ARGS)
    assert get_registry_spec(cluster) == adopted_registry_spec
    assert get_cluster_scoped_specs(cluster) == adopted_specs, "an adopted object still has a field of 0.2.0"
    assert cluster.read_certificates() == certificates
    assert get_pvc_metadata(cluster)["uid"] == pvc_uid
    assert "deletionTimestamp" not in get_pvc_metadata(cluster)


def test_upgrade_changes_sidecar_policy_and_permissions(cluster):
    cluster.run_helm("install", *CHART_ARGS, "--create-namespace")
    default_requests = get_sidecar_container(wait_for_sidecar_image(cluster, IMAGE))["resources"]["requests"]
    changes = (
        "sidecar.image=small:2,sidecar.requests.memory=77Mi,otlp.endpoint=http://collector:4318,"
        "otlp.protocol=http/protobuf,otlp.logs=true,"
        "limitsPolicy.action=deny,permissions.replace=false,postgresql.secret=database"
    )
    upgrade_args = "upgrade", *CHART_ARGS, f"--set={changes}"
    cluster.wait_for_database_policy()
    assert "--replicas=0" in cluster.run_helm(*upgrade_args, expected_exit_code=1).stderr

    cluster.run_kubectl("--namespace=capacity-agent", "scale", "deploy/registry", "--replicas=0", check=True)
    cluster.run_helm(*upgrade_args)

    admitted_pod = wait_for_sidecar_image(cluster, "small:2")
    assert get_sidecar_container(admitted_pod)["resources"]["requests"] == default_requests | {"memory": "77Mi"}
    variables = get_sidecar_environment(admitted_pod)
    assert variables["OTEL_EXPORTER_OTLP_ENDPOINT"] == "http://collector:4318"
    assert variables["OTEL_EXPORTER_OTLP_PROTOCOL"] == "http/protobuf"
    assert variables["OTEL_LOGS_EXPORTER"] == "otlp"
    unlimited_pod = build_restricted_pod(WORKER_LABELS)
    wait_until(lambda: cluster.create_dry_run("default", unlimited_pod).status == 403, "the denial")
    assert ("ClusterRole", "capacity-agent-registry-replace") not in get_cluster_scoped_specs(cluster)
    assert get_registry_spec(cluster)["replicas"] == 2
