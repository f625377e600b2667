"""The real registry and sidecar, configured only by the shipped manifests and loopback addresses."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from distributed import Client, LocalCluster

from capacity_agent.core.resources.amounts import ResourcePair
from tests.deploy.cluster import LIMITS, REGISTRY_DEPLOYMENT_PATH, run_kustomize
from tests.deploy.container_runner import SidecarContainerProcess
from tests.deploy.example_cluster import EXAMPLE_PATH, build_incident_pod, render_example
from tests.support.builders import (
    INJECT_LABELS,
    build_pod_from_template,
    build_restricted_container,
    build_restricted_pod,
)
from tests.support.kubelet import NODE_ALLOCATABLE, mount_volumes
from tests.support.processes import COMMAND, REPO, Process, reserve_port, run_cli, wait_until

SMALL_NODE = ResourcePair(7510, 4 << 30)  # Dask caps its memory limit at that of the machine that it runs on.


@pytest.fixture(scope="module")
def registry_variables(cluster, tmp_path_factory):
    """The environment variables of a running registry's pod."""
    root = tmp_path_factory.mktemp("registry")
    deployment = cluster.call("GET", REGISTRY_DEPLOYMENT_PATH)
    registry_pod = cluster.create(
        "/api/v1/namespaces/capacity-agent/pods",
        build_pod_from_template(deployment) | {"metadata": {"name": "on-host"}},
    )
    (registry_container,) = registry_pod["spec"]["containers"]
    variables = mount_volumes(cluster, registry_pod, registry_container, root=root)
    for name in "LISTEN", "HEALTH_LISTEN", "METRICS_LISTEN":
        variables[f"CAPACITY_AGENT_{name}"] = f"127.0.0.1:{reserve_port()}"
    variables["CAPACITY_AGENT_REGISTRY"] = variables["CAPACITY_AGENT_LISTEN"]
    token = cluster.create_token("capacity-agent", "registry", audience=None)
    kubeconfig = cluster.write_kubeconfig(root / "config", token=token)
    process = Process([COMMAND, *registry_container["args"], "--kubeconfig", kubeconfig], root / "log", variables)
    try:
        wait_until(
            lambda: run_cli("status", env=variables).returncode == 0, lambda: f"the registry:\n{process.get_output()}"
        )
        yield variables
    finally:
        process.kill()


@pytest.fixture
def create_pod(cluster):
    """A function that creates a pod in a labelled namespace, on a dedicated node."""
    namespace = cluster.create_unique_namespace(INJECT_LABELS)

    def create_scheduled_pod(item, allocatable=NODE_ALLOCATABLE):
        status = {"allocatable": {"cpu": f"{allocatable.cpu}m", "memory": str(allocatable.memory)}}
        cluster.request("POST", "/api/v1/nodes", {"metadata": {"name": namespace}, "status": status})
        item["spec"]["nodeName"] = namespace
        return cluster.create(f"/api/v1/namespaces/{namespace}/pods", item)

    return create_scheduled_pod


@pytest.fixture
def start_sidecar(cluster, registry_variables, tmp_path):
    """A function that starts a pod's sidecar. With `registry_down`, nothing listens at the registry's address."""
    with ExitStack() as stack:

        def start_container(admitted_pod, registry_down=False, **volume_options):
            address = f"127.0.0.1:{reserve_port()}" if registry_down else registry_variables["CAPACITY_AGENT_REGISTRY"]
            sidecar = SidecarContainerProcess(
                cluster=cluster,
                pod=admitted_pod,
                root=tmp_path / admitted_pod["metadata"]["name"],
                address=address,
                **volume_options,
            )
            stack.callback(sidecar.kill)
            return sidecar

        yield start_container


def build_annotations(**values):
    return {f"capacity-agent/{name.replace('_', '-')}": value for name, value in values.items()}


def build_job_pod(annotations=None, **spec):
    return build_restricted_pod({}, annotations, restartPolicy="Never", **spec)


def test_injected_pods_get_documented_share(create_pod, start_sidecar):
    pods = [create_pod(build_incident_pod(index)) for index in range(8)]
    # The registry receives pod events in order, so it has all eight pods when it responds to the last sidecar.
    record = start_sidecar(pods[-1]).wait_for_record("capacity.registered")
    cpu = record["cpu"]["value"]
    memory = record["memory"]["value"]
    assert cpu >= 929
    assert memory >= 0.98 * NODE_ALLOCATABLE.memory / 8
    assert f"**{cpu}m, {memory / 2**30:.2f}Gi**" in (REPO / "README.md").read_text()
    assert EXAMPLE_PATH.read_text() == render_example(pods), "run `python -m tests.deploy.example_cluster`"
    explained = json.loads(run_cli("explain", "pool-a/worker-3", "--cluster", EXAMPLE_PATH, "-o", "json").stdout)
    assert explained["cpu"]["value"] == cpu
    assert explained["memory"]["value"] == memory


@pytest.mark.parametrize(
    "item",
    [
        build_job_pod(),
        build_job_pod(
            containers=[build_restricted_container(resources={"requests": {"cpu": "1"}, "limits": {"memory": "1Gi"}})]
        ),
        build_restricted_pod(
            containers=[
                build_restricted_container("a", resources=LIMITS),
                build_restricted_container("b", resources=LIMITS),
            ]
        ),
        build_restricted_pod({}, build_annotations(observe="true", min_memory="1GB")),
    ],
    ids=["job without limits", "job with a memory limit", "two limited containers", "observer with a bad setting"],
)
def test_pod_in_labelled_namespace_starts(create_pod, start_sidecar, item):
    start_sidecar(create_pod(item)).wait_until_worker_can_start()


def test_fail_open_pod_starts_without_registry_or_ca(create_pod, start_sidecar):
    items = [
        build_restricted_pod({}, build_annotations(observe="true")),
        build_restricted_pod(containers=[build_restricted_container(resources=LIMITS)]),
        build_job_pod(),
    ]
    for index, item in enumerate(items):
        item["metadata"]["name"] = f"pod-{index}"
    sidecars = [start_sidecar(create_pod(item), registry_down=True, has_ca=False) for item in items]
    for sidecar in sidecars:
        sidecar.wait_until_worker_can_start()


def test_startup_probe_reports_unavailable_registry(create_pod, start_sidecar):
    sidecar = start_sidecar(create_pod(build_restricted_pod()), registry_down=True)
    wait_until(lambda: "registry" in sidecar.run_startup_probe().stdout, sidecar.get_output)
    assert sidecar.run_startup_probe().returncode == 1


def test_refusal_mentions_annotations_not_flags(create_pod, start_sidecar):
    sidecar = start_sidecar(create_pod(build_job_pod(build_annotations(on_unlimited="refuse"))))
    assert sidecar.wait() == 78
    message = (sidecar.root / "termination-log").read_text()
    assert "capacity-agent/on-unlimited" in message
    assert "capacity-agent/inject" in message
    assert "--" not in message


def test_observed_refusal_appears_in_status(create_pod, start_sidecar, registry_variables):
    admitted_pod = create_pod(build_job_pod(build_annotations(observe="true", on_unlimited="refuse")))
    start_sidecar(admitted_pod).wait_until_worker_can_start()
    assert "refuse" in run_cli("status", "--node", admitted_pod["spec"]["nodeName"], env=registry_variables).stdout


def test_debug_copy_starts_on_fully_allocated_node(cluster, create_pod, start_sidecar):
    original_pod = create_pod(
        build_restricted_pod(
            {},
            build_annotations(export="true", workers_per_node="1"),
            containers=[build_restricted_container("a"), build_restricted_container("b")],
        )
    )
    start_sidecar(original_pod).wait_until_worker_can_start()
    namespace = original_pod["metadata"]["namespace"]
    flags = "--copy-to=copy", "--image=busybox", "--profile=general", "--same-node"
    cluster.run_kubectl("-n", namespace, "debug", "test", *flags, check=True)
    start_sidecar(cluster.call("GET", f"/api/v1/namespaces/{namespace}/pods/copy")).wait_until_worker_can_start()


@pytest.fixture
def dask_pod(create_pod):
    item = build_pod_from_template(run_kustomize(REPO / "examples/dask")[-1])
    item["metadata"]["annotations"] |= build_annotations(workers_per_node="2")
    return create_pod(item, SMALL_NODE)


@pytest.fixture
def export_directory(dask_pod, start_sidecar):
    """The export directory of the examples/dask sidecar, which is the only worker on its node."""
    sidecar = start_sidecar(dask_pod, allocatable=SMALL_NODE)
    sidecar.wait_until_worker_can_start()
    return sidecar.root / "run/capacity"


def test_status_and_explain_need_no_flags_in_registry_pod(registry_variables, dask_pod, export_directory):
    namespace = dask_pod["metadata"]["namespace"]
    cpu = int((export_directory / "cpu_milli").read_text())
    assert f"{cpu}m" in run_cli("status", env=registry_variables).stdout
    result = run_cli("explain", f"{namespace}/test", "-o", "json", env=registry_variables)
    assert json.loads(result.stdout)["cpu"]["value"] == cpu


def test_dask_worker_reports_share_to_scheduler(export_directory, tmp_path):
    memory = int((export_directory / "memory_bytes").read_text())
    assert SMALL_NODE.memory * 0.45 < memory < SMALL_NODE.memory / 2
    with ExitStack() as stack:
        scheduler = LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        client = stack.enter_context(Client(stack.enter_context(scheduler)))
        argv = ["sh", REPO / "examples/dask/start-worker.sh", scheduler.scheduler_address, "--no-nanny"]
        argv += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0", "--local-directory", tmp_path]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        process = Process(argv, tmp_path / "dask", {"CAPACITY_DIR": export_directory, "PATH": path})
        stack.callback(process.kill)
        (worker,) = wait_until(lambda: client.scheduler_info()["workers"], process.get_output).values()
    assert worker["nthreads"] == 3
    assert worker["memory_limit"] == memory
