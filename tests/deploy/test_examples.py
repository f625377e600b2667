"""The examples for Deployments, Jobs, Dask, Ray, Flyte and SkyPilot."""

import shutil

import pytest
import yaml

from tests.deploy.cluster import get_measured_containers, get_sidecar_container, get_sidecar_environment, run_kustomize
from tests.support.builders import build_pod_from_template, build_restricted_container, build_restricted_pod
from tests.support.commands import run_command
from tests.support.processes import REPO

EXAMPLES = REPO / "examples"


def load_example(path):
    return yaml.safe_load((EXAMPLES / path).read_text())


@pytest.mark.parametrize("name", ["deployment", "job", "dask", "ray"])
def test_example_is_restricted_and_exports(cluster, namespace, name):
    *_, admitted_workload = (cluster.admit(namespace, item) for item in run_kustomize(EXAMPLES / name))
    admitted_pod = cluster.admit(namespace, build_pod_from_template(admitted_workload))
    variables = get_sidecar_environment(admitted_pod)
    assert variables["CAPACITY_AGENT_EXPORT"] == "/run/capacity"


def test_flyte_namespace_injects_primary_container(cluster):
    namespace = cluster.create("/api/v1/namespaces", load_example("flyte/namespace.yaml"))["metadata"]["name"]
    annotations = {"primary_container_name": "n0"}
    task_pod = build_restricted_pod(
        annotations=annotations,
        restartPolicy="Never",
        containers=[build_restricted_container(), build_restricted_container("n0")],
    )
    admitted_pod = cluster.admit(cluster.create_namespace(namespace), task_pod)
    variables = get_sidecar_environment(admitted_pod)
    assert get_measured_containers(admitted_pod) == {"n0"}
    assert get_sidecar_container(admitted_pod)["args"] == ["run", "--once"]
    assert variables["CAPACITY_AGENT_EXPORT"] == "/run/capacity"


@pytest.mark.parametrize("name", ["config", "task"])
def test_skypilot_config_produces_valid_pod(cluster, namespace, name):
    document = load_example(f"skypilot/{name}.yaml")
    config = document.get("config", document)["kubernetes"]["pod_config"]
    spec = {"containers": [{}], "restartPolicy": "Never"} | config.get("spec", {})
    requests = {"requests": {"cpu": "2", "memory": "8G"}}
    spec["containers"] = [build_restricted_container("ray-node", resources=requests, **spec["containers"][0])]
    admitted_pod = cluster.admit(namespace, build_restricted_pod(**config["metadata"], **spec))
    variables = get_sidecar_environment(admitted_pod)
    assert get_measured_containers(admitted_pod) == {"ray-node"}
    assert variables["CAPACITY_AGENT_ON_UNLIMITED"] == "request"
    assert variables["CAPACITY_AGENT_EXPORT"] == "/run/capacity"


def test_skypilot_controller_keeps_init_container(cluster, namespace):
    config = load_example("skypilot/config.yaml")["kubernetes"]["pod_config"]
    # SkyPilot updates the controller's spec with that of the config, key by key.
    spec = {
        "initContainers": [build_restricted_container("init-copy-home")],
        "containers": [build_restricted_container("ray-node")],
    } | config.get("spec", {})
    admitted_pod = cluster.admit(namespace, build_restricted_pod(**config["metadata"], **spec))
    assert [item["name"] for item in admitted_pod["spec"]["initContainers"]] == ["capacity-agent", "init-copy-home"]


def start_ray(directory, cpu, memory):
    """Run the recipe's script with a `ray` command that prints its arguments."""
    (directory / "capacity.env").write_text(f"CAPACITY_CPU_MILLI={cpu}\nCAPACITY_MEMORY_BYTES={memory}\n")
    (directory / "ray").symlink_to(shutil.which("echo"))
    variables = {"CAPACITY_DIR": directory, "PATH": directory}
    return run_command("/bin/sh", EXAMPLES / "ray/start-worker.sh", env=variables, expected_exit_code=None)


@pytest.mark.parametrize(
    ("cpu", "memory", "expected_cpus"), [(500, 100 << 20, 0), (1999, 256 << 20, 1), (2000, 8 << 30, 2)]
)
def test_ray_script_rounds_share_down(tmp_path, cpu, memory, expected_cpus):
    actual_cpus, heap_bytes, object_store_bytes = map(int, start_ray(tmp_path, cpu, memory).stdout.split()[3::2])
    assert actual_cpus == expected_cpus
    assert heap_bytes + object_store_bytes == memory
    assert 75 << 20 <= object_store_bytes < memory


def test_ray_script_rejects_share_below_object_store_minimum(tmp_path):
    result = start_ray(tmp_path, 1000, 75 << 20)
    assert result.returncode == 78
    assert result.stdout == ""
    assert "75 MiB" in result.stderr
