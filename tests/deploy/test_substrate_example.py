"""The Agent Substrate recipe and its example, on objects shaped like those that Substrate's controller creates."""

import re

import pytest
import yaml

from tests.deploy.cluster import (
    REGISTRY_DEPLOYMENT_PATH,
    find_by_name,
    get_measured_containers,
    get_sidecar_container,
    get_sidecar_environment,
)
from tests.support.builders import build_downward_volume, build_restricted_container, build_restricted_pod
from tests.support.commands import run_command
from tests.support.processes import REPO

EXAMPLE_DIRECTORY = REPO / "examples/substrate"
POOL_LABELS = {"ate.dev/worker-pool": "my-pool"}
CAPACITY_DIRECTORY = "/run/worker-capacity"


def load_example(file_name):
    return yaml.safe_load((EXAMPLE_DIRECTORY / file_name).read_text())


def build_worker_pod(cpu_file_name="cpu_millicores"):
    """Return a worker pod of a WorkerPool that has the example's patch."""
    template = load_example("workerpool-patch.yaml")["spec"]["template"]
    volume = build_downward_volume("worker-capacity", "worker", cpu_path=cpu_file_name, memory_path="memory_bytes")
    mount = {"name": "worker-capacity", "mountPath": CAPACITY_DIRECTORY, "readOnly": True}
    return build_restricted_pod(
        labels=POOL_LABELS | template["labels"],
        annotations=template["annotations"],
        securityContext={"runAsUser": 0, "runAsGroup": 0},
        containers=[build_restricted_container("worker", volumeMounts=[mount])],
        volumes=[volume],
    )


def run_network_policy_step(cluster, namespace):
    """Run the recipe's shell block that applies network-policy.yaml, with `namespace` as pool-a."""
    blocks = re.findall(r"```sh\n(.*?)```", (REPO / "docs/recipes.md").read_text(), re.DOTALL)
    (script,) = (block for block in blocks if "substrate/network-policy.yaml" in block)
    run_command("sh", "-ec", script.replace("pool-a", namespace), cwd=REPO, env=cluster.build_kubectl_environment())


@pytest.fixture
def pool_namespace(cluster):
    """A namespace without Pod Security, since Substrate's workers run as root."""
    return cluster.create_unique_namespace()


def test_patch_configures_sidecar(cluster, pool_namespace):
    admitted_pod = cluster.admit(pool_namespace, build_worker_pod())
    variables = get_sidecar_environment(admitted_pod)
    assert get_measured_containers(admitted_pod) == {"worker"}
    assert variables["CAPACITY_AGENT_SET_LIMITS"] == "cpu,memory"
    assert variables["CAPACITY_AGENT_MIN_CPU"] == "1"
    assert variables["CAPACITY_AGENT_MIN_MEMORY"] == "1100Mi"


@pytest.mark.parametrize("cpu_file_name", ["cpu_milli", "cpu_millicores"])
def test_sidecar_writes_worker_capacity_volume(cluster, pool_namespace, cpu_file_name):
    admitted_pod = cluster.admit(pool_namespace, build_worker_pod(cpu_file_name))
    worker_mounts = find_by_name(admitted_pod["spec"]["containers"], "worker")["volumeMounts"]
    volume_names = {mount["name"] for mount in worker_mounts if mount["mountPath"].startswith(CAPACITY_DIRECTORY)}
    writable_names = {
        mount["name"] for mount in get_sidecar_container(admitted_pod)["volumeMounts"] if not mount.get("readOnly")
    }
    assert volume_names & writable_names


@pytest.mark.parametrize(
    ("policy_types", "is_applied"),
    [(["Ingress"], False), (["Ingress", "Egress"], True)],
    ids=["open-egress", "restricted-egress"],
)
def test_network_policy_applied_only_to_restricted_egress(cluster, pool_namespace, policy_types, is_applied):
    policies_path = f"/apis/networking.k8s.io/v1/namespaces/{pool_namespace}/networkpolicies"
    metadata = {"name": "substrate-my-pool", "labels": POOL_LABELS}
    spec = {"podSelector": {"matchLabels": POOL_LABELS}, "policyTypes": policy_types}
    cluster.create(policies_path, {"metadata": metadata, "spec": spec})

    run_network_policy_step(cluster, pool_namespace)

    policy_names = [policy["metadata"]["name"] for policy in cluster.call("GET", policies_path)["items"]]
    assert (load_example("network-policy.yaml")["metadata"]["name"] in policy_names) is is_applied


def test_network_policy_selects_injected_worker(cluster, pool_namespace):
    selector = load_example("network-policy.yaml")["spec"]["podSelector"]
    labels = cluster.admit(pool_namespace, build_worker_pod())["metadata"]["labels"]
    assert selector["matchLabels"].items() <= labels.items()
    assert selector["matchExpressions"] == [{"key": key, "operator": "Exists"} for key in POOL_LABELS]


def test_network_policy_allows_registry_port(cluster):
    (rule,) = load_example("network-policy.yaml")["spec"]["egress"]
    (peer,) = rule["to"]
    registry = cluster.call("GET", REGISTRY_DEPLOYMENT_PATH)
    template = registry["spec"]["template"]
    grpc_port = find_by_name(find_by_name(template["spec"]["containers"], "registry")["ports"], "grpc")
    assert peer["namespaceSelector"]["matchLabels"] == {
        "kubernetes.io/metadata.name": registry["metadata"]["namespace"]
    }
    assert peer["podSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    assert rule["ports"] == [{"protocol": "TCP", "port": grpc_port["containerPort"]}]
