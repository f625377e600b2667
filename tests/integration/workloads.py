"""Workloads whose worker reads its capacity once, from a downward API volume.

Each workload builder passes its `pod_options` to `build_worker_pod`.
"""

import os

import yaml

from tests.deploy.cluster import run_kustomize
from tests.integration.pod_worker import CAPACITY_DIRECTORY, CAPACITY_FILES
from tests.support import builders
from tests.support.releases import get_release_directory

DEFAULT_NAME = "pool"
NO_INJECT_LABELS = {"capacity-agent/inject": "false"}
SUBSTRATE_STRATEGY = {"maxSurge": 0, "maxUnavailable": "10%"}
DEFAULT_STRATEGY = {}
# The `pod_options` of an unmodified worker, whose share is delivered as its limits.
SET_LIMITS_OPTIONS = {"substrate": False, "annotations": {"capacity-agent/set-limits": "cpu,memory"}}


def build_worker_pod(
    workload_name, *, substrate=True, labels=None, annotations=None, resources=None, pod_resources=None, **spec
):
    """Return a pod with one container, `worker`, which has `resources`. `spec` has further fields of the pod's spec.

    With `substrate`, the pod has Agent Substrate's label, so injection replaces its volume with exported files.
    Otherwise the worker reads its limits from the downward API.
    """
    volume = builders.build_downward_volume(
        "capacity", "worker", cpu_path=CAPACITY_FILES.cpu, memory_path=CAPACITY_FILES.memory
    )
    mounts = [{"name": volume["name"], "mountPath": CAPACITY_DIRECTORY}]
    container = builders.build_restricted_container("worker", volumeMounts=mounts, resources=resources or {})
    substrate_labels = {"ate.dev/worker-pool": workload_name} if substrate else {}
    labels = (labels or {}) | substrate_labels
    return builders.build_restricted_pod(
        labels, annotations, containers=[container], volumes=[volume], resources=pod_resources, **spec
    )


def build_worker_deployment(replicas, strategy=SUBSTRATE_STRATEGY, *, name=DEFAULT_NAME, **pod_options):
    """Return a Deployment whose `rollingUpdate` is `strategy`."""
    pod = build_worker_pod(name, **pod_options)
    return builders.build_deployment(pod, name=name, replicas=replicas, rolling_update=strategy)


def build_worker_stateful_set(replicas, management_policy="OrderedReady", *, name=DEFAULT_NAME, **pod_options):
    """Return a StatefulSet whose `podManagementPolicy` is `management_policy`."""
    pod = build_worker_pod(name, **pod_options)
    return builders.build_stateful_set(pod, name=name, replicas=replicas, podManagementPolicy=management_policy)


def build_worker_daemon_set(*, name=DEFAULT_NAME, **pod_options):
    """Return a DaemonSet whose pods have the injection label, which they need even in a labelled namespace."""
    pod = build_worker_pod(name, labels=builders.INJECT_LABELS, **pod_options)
    return builders.build_daemon_set(pod, name=name)


def build_worker_job(*, parallelism, completions, name=DEFAULT_NAME, **pod_options):
    """Return a Job whose pods are never restarted."""
    pod = build_worker_pod(name, **pod_options)
    return builders.build_job(pod, name=name, parallelism=parallelism, completions=completions)


def add_previous_release_sidecar(workload, directory):
    """Return `workload` with the kustomize components of 0.2.0, which export to the worker's capacity directory."""
    directory.mkdir()
    workload["metadata"]["labels"] = builders.WORKER_LABELS
    (directory / "pool.yaml").write_text(yaml.safe_dump(workload))
    components_path = os.path.relpath(f"{get_release_directory()}/deploy/components", directory)
    kustomization = {
        "resources": ["pool.yaml"],
        "components": [f"{components_path}/sidecar", f"{components_path}/export"],
        "images": [{"name": "capacity-agent", "newTag": "0.2.0"}],
    }
    (directory / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    (rendered,) = run_kustomize(directory)
    (container,) = rendered["spec"]["template"]["spec"]["containers"]
    container["volumeMounts"] = [{"name": "capacity-agent-export", "mountPath": CAPACITY_DIRECTORY}]
    return rendered
