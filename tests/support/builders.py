"""Builders of Kubernetes objects as JSON, and of the files that a sidecar reads.

There are two kinds of pod. `build_pod` returns a scheduled pod, for a dump or for a registry to watch.
`build_restricted_pod` returns an unscheduled pod that Pod Security `restricted` admits, for admission and for
workloads. Every workload builder takes either kind as its template. Extra keyword arguments become fields of the
object's `spec` (or of the container), under their Kubernetes names:

    worker = build_restricted_container("worker", resources={"requests": {"cpu": "1"}})
    pod = build_restricted_pod(INJECT_LABELS, containers=[worker])
    deployment = build_deployment(pod, replicas=3, rolling_update={"maxSurge": 0}, minReadySeconds=5)
"""

import copy
import json
import math

# The allocatable resources of the default node, which is the node of the example incident.
NODE_CPU = 7510
NODE_MEMORY_KIBIBYTES = 28927020
NODE_MEMORY = NODE_MEMORY_KIBIBYTES * 1024

WORKER_LABELS = {"capacity-agent/worker": "true"}
INJECT_LABELS = {"capacity-agent/inject": "true"}
RUNNING_STATUS = {"phase": "Running", "containerStatuses": [{"name": "worker", "containerID": "containerd://1"}]}

_API_VERSIONS = {"ReplicationController": "v1", "Job": "batch/v1", "CronJob": "batch/v1"}
_POD_TEMPLATE_HASH = "5d4"


def _drop_empty_fields(fields):
    return {name: value for name, value in fields.items() if value}


def build_node(name="node-a", cpu=f"{NODE_CPU}m", memory=f"{NODE_MEMORY_KIBIBYTES}Ki"):
    """Return a Node whose allocatable resources are the quantities `cpu` and `memory`."""
    allocatable = {"cpu": cpu, "memory": memory}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": {"allocatable": allocatable}}


def build_container(name="worker", requests=None, limits=None, **fields):
    """Return a container with `requests`, `limits` and any other `fields`."""
    resources = {"requests": requests or {}, "limits": limits or {}}
    return {"name": name, "image": "worker", "resources": resources, **fields}


def build_restricted_container(name="main", **fields):
    """Return a container that Pod Security `restricted` admits. It has no `resources` unless `fields` has them."""
    security_context = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    return {"name": name, "image": "busybox", "securityContext": security_context, **fields}


def build_sidecar_container(**settings):
    """Return the capacity-agent init container. The setting `set_limits` becomes `CAPACITY_AGENT_SET_LIMITS`."""
    variables = [{"name": f"CAPACITY_AGENT_{name.upper()}", "value": value} for name, value in settings.items()]
    return build_container("capacity-agent", args=["run"], env=variables, restartPolicy="Always")


def build_downward_volume(name, container_name, *, cpu_path, memory_path):
    """Return a downward API volume with the limits of `container_name`, in millicores and bytes."""

    def build_item(path, resource, divisor):
        field_reference = {"containerName": container_name, "resource": resource, "divisor": divisor}
        return {"path": path, "resourceFieldRef": field_reference}

    items = [build_item(cpu_path, "limits.cpu", "1m"), build_item(memory_path, "limits.memory", "1")]
    return {"name": name, "downwardAPI": {"items": items}}


def build_pod(
    name,
    node="node-a",
    namespace="default",
    *,
    requests=None,
    limits=None,
    worker=True,
    labels=None,
    annotations=None,
    status=None,
    **spec,
):
    """Return a Pod on `node` whose container `worker` has `requests` and `limits`.

    With `worker`, the pod has `WORKER_LABELS` in addition to `labels`.
    """
    worker_labels = WORKER_LABELS if worker else {}
    metadata = {"name": name, "namespace": namespace, "labels": worker_labels | (labels or {})}
    if annotations:
        metadata["annotations"] = dict(annotations)
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": {"nodeName": node, "containers": [build_container(requests=requests, limits=limits)], **spec},
        "status": status or {},
    }


def build_restricted_pod(labels=None, annotations=None, *, name="test", **spec):
    """Return an unscheduled Pod without limits or a namespace, which Pod Security `restricted` admits."""
    security_context = {
        "runAsNonRoot": True,
        "runAsUser": 1000,
        "runAsGroup": 2000,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    default_spec = {
        "automountServiceAccountToken": False,
        "securityContext": security_context,
        "containers": [build_restricted_container()],
    }
    metadata = _drop_empty_fields({"name": name, "labels": labels, "annotations": annotations})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": default_spec | spec}


def set_deployment_owner(pod, deployment_name="pool"):
    """Give `pod` the labels and the owner reference of a pod of `build_deployment(name=deployment_name)`."""
    metadata = pod["metadata"]
    owner_labels = {"app": deployment_name, "pod-template-hash": _POD_TEMPLATE_HASH}
    metadata["labels"] = metadata.get("labels", {}) | owner_labels
    replica_set_name = f"{deployment_name}-{_POD_TEMPLATE_HASH}"
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": replica_set_name, "uid": "0", "controller": True}
    metadata["ownerReferences"] = [owner]
    return pod


def build_pod_template(pod, labels=None):
    """Return a pod template with a copy of the labels, annotations and spec of `pod`, and additional `labels`."""
    metadata = {
        "labels": pod["metadata"].get("labels", {}) | (labels or {}),
        "annotations": pod["metadata"].get("annotations"),
    }
    return copy.deepcopy({"metadata": _drop_empty_fields(metadata), "spec": pod["spec"]})


def build_pod_from_template(workload, name="test"):
    """Return the Pod that the controller of `workload` would create."""
    template = workload["spec"].get("jobTemplate", workload)["spec"]["template"]
    metadata = template.get("metadata", {}) | {"name": name}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def build_workload(kind, pod=None, *, name=None, namespace=None, labels=None, **spec):
    """Return a workload of any `kind` whose template is `pod`, by default `build_restricted_pod()`.

    `name` defaults to `kind` in lower case, and the selector is `app: NAME`. `labels` are those of the workload
    itself, not of its pods. For a CronJob, `spec` goes into the job template.
    """
    name = name or kind.lower()
    selector = {"app": name}
    template = build_pod_template(pod or build_restricted_pod(), selector)
    default_spec = {"template": template}
    if kind in ("Job", "CronJob"):
        template["spec"].setdefault("restartPolicy", "Never")
    elif kind == "ReplicationController":
        default_spec["selector"] = selector
    else:
        default_spec["selector"] = {"matchLabels": selector}
    spec = default_spec | spec
    if kind == "CronJob":
        spec = {"schedule": "@daily", "jobTemplate": {"spec": spec}}
    metadata = {"name": name, "labels": dict(labels or {})}
    if namespace:
        metadata["namespace"] = namespace
    return {"apiVersion": _API_VERSIONS.get(kind, "apps/v1"), "kind": kind, "metadata": metadata, "spec": spec}


def build_deployment(pod=None, *, replicas=1, rolling_update=None, name="pool", **options):
    """Return a Deployment. `rolling_update` has `maxSurge` and `maxUnavailable`; `options` are `build_workload`'s."""
    options.setdefault("strategy", {"rollingUpdate": dict(rolling_update or {})})
    return build_workload("Deployment", pod, name=name, replicas=replicas, **options)


def build_stateful_set(pod=None, *, replicas=1, name="pool", **options):
    """Return a StatefulSet. `options` are those of `build_workload`, such as `podManagementPolicy`."""
    return build_workload("StatefulSet", pod, name=name, replicas=replicas, **options)


def build_daemon_set(pod=None, *, name="pool", **options):
    """Return a DaemonSet. `options` are those of `build_workload`."""
    return build_workload("DaemonSet", pod, name=name, **options)


def build_job(pod=None, *, name="pool", **options):
    """Return a Job. `options` are those of `build_workload`, such as `parallelism` and `completions`."""
    return build_workload("Job", pod, name=name, **options)


def build_cron_job(pod=None, *, name="pool", **options):
    """Return a daily CronJob. `options` are those of `build_workload`."""
    return build_workload("CronJob", pod, name=name, **options)


def parse_resources(resources):
    """Return the millicores and bytes in a resource list, using the Kubernetes client's parser and not ours."""
    from kubernetes.utils import parse_quantity  # slow to import, and few users of this module need it

    cpu_milli = math.ceil(parse_quantity(resources.get("cpu", 0)) * 1000)
    memory_bytes = int(parse_quantity(resources.get("memory", 0)))
    return cpu_milli, memory_bytes


def write_dump(path, *items):
    """Write `items` to `path` as `kubectl get -o json` prints them, and return `path`."""
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    return path


def write_files(root, files):
    """Write each of `files`, a mapping from absolute path to content, atomically under `root`. Return `root`."""
    for name, content in files.items():
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(".temporary")
        temporary_path.write_text(str(content))
        temporary_path.replace(path)
    return root


def build_podinfo_files(item, cpu=NODE_CPU, memory=NODE_MEMORY):
    """Return the files of the downward API volume of pod `item`, with the limits `cpu` and `memory`."""
    metadata = item["metadata"]
    files = {
        "cpu_limit_milli": cpu,
        "memory_limit_bytes": memory,
        "cpu_request_milli": 0,
        "memory_request_bytes": 0,
        "name": metadata["name"],
        "namespace": metadata["namespace"],
        "uid": metadata.get("uid", "none"),
    }
    return {f"/etc/podinfo/{name}": content for name, content in files.items()}


def mount_podinfo(root, files, version):
    """Write or update the downward API volume under `root` as the kubelet does, by swapping the `..data` symlink."""
    volume = root / "etc/podinfo"
    relative_files = {name.removeprefix("/etc/podinfo"): content for name, content in files.items()}
    write_files(volume / f"..{version}", relative_files)
    (volume / "..data_tmp").symlink_to(f"..{version}")
    (volume / "..data_tmp").replace(volume / "..data")
    for file in (volume / "..data").iterdir():
        if not (volume / file.name).is_symlink():
            (volume / file.name).symlink_to(f"..data/{file.name}")


def build_machine_files(cpus=8, kibibytes=16 << 20, *, cpu_max="max 100000", memory_max="max"):
    """Return the /proc and /sys files of a host outside Kubernetes, with cgroup v2."""
    return {
        "/proc/meminfo": f"MemTotal: {kibibytes} kB\nMemFree: 1 kB\nMemAvailable: 1 kB\n",
        "/sys/devices/system/cpu/online": f"0-{cpus - 1}",
        "/proc/self/cgroup": "0::/",
        "/proc/self/mountinfo": "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
        "/sys/fs/cgroup/cpu.max": cpu_max,
        "/sys/fs/cgroup/memory.max": memory_max,
    }
