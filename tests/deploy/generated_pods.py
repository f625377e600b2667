"""Seeded random pods that conflict with the sidecar, and the namespaces to submit them to. Some are invalid."""

from typing import NamedTuple

SIDECAR_VOLUME_NAMES = [
    f"capacity-agent-{name}" for name in ("podinfo", "identity", "state", "export", "cgroup", "state-2")
]
MOUNT_PATHS = [
    "/data",
    "/etc/podinfo",
    "/run",
    "/run/capacity",
    "/run/capacity/cpu_milli",
    "/run/ateom-capacity",
    "/run/worker-capacity",
    "/run/worker-capacity/memory_bytes",
    "/var/run/capacity-agent",
]
LIMIT_ITEM = {"path": "cpu", "resourceFieldRef": {"containerName": "c0", "resource": "limits.cpu"}}
VOLUME_SOURCES = [
    {"emptyDir": {}},
    {"emptyDir": {}},
    {"downwardAPI": {}},
    {"projected": {"sources": [{"configMap": {"name": "settings"}}, {"downwardAPI": {"items": [LIMIT_ITEM]}}]}},
]
AMOUNTS = {"cpu": ["0", "10m", "250m", "0.5", "1", "2"], "memory": ["0", "128Mi", "200M", "512Mi", "1Gi", "2Gi"]}
INVALID_VALUES = ["", " ", "True", "yes", "-1", "0", "1GB", "1e400", "'\"\n$(x)", "é" * 300, "capacity-agent"]
RECORDS = {"slots.capacity-agent/web": "1e400", "slots.capacity-agent/nodes_all": "8"}
SETTINGS = {
    "export": ["true", "false"],
    "once": ["true", "false"],
    "observe": ["true", "false"],
    "spread": ["false"],
    "on-full": ["wait", "overcommit"],
    "workers-per-node": ["4"],
    "worker-rereads": ["true"],
    "set-limits": ["cpu", "cpu,memory"],
    "on-unlimited": ["request", "cpu=divide,memory=refuse"],
    "cgroup": ["process"],
    "container": ["c0", "c1", "i0"],
    "sidecar-cpu": ["1m", "0.2"],
    "sidecar-memory": ["16Mi", "200M"],
    "min-memory": ["1Gi"],
    "misspelt": ["true"],
}


def build_limit_range_spec(**fields):
    """Return a LimitRange spec with one Container item."""
    return {"limits": [{"type": "Container", **fields}]}


class NamespaceSpec(NamedTuple):
    """A namespace's labels, annotations, LimitRange specs, and the resource names in its ResourceQuota."""

    labels: dict
    annotations: dict
    ranges: list
    quota: list


NAMESPACES = {
    "plain": NamespaceSpec({}, RECORDS, [], []),
    "restricted": NamespaceSpec({"pod-security.kubernetes.io/enforce": "restricted"}, {}, [], []),
    "baseline-mesh": NamespaceSpec(
        {"pod-security.kubernetes.io/enforce": "baseline", "istio-injection": "enabled"},
        {"linkerd.io/inject": "enabled", "capacity-agent/export": "true", "capacity-agent/container": "c1"} | RECORDS,
        [],
        [],
    ),
    "openshift": NamespaceSpec({}, {"openshift.io/sa.scc.uid-range": "1000680000/10000"}, [], []),
    "minimum": NamespaceSpec({}, {}, [build_limit_range_spec(min={"cpu": "200m", "memory": "128Mi"})], []),
    "defaults": NamespaceSpec({}, {}, [build_limit_range_spec(default={"cpu": "1", "memory": "512Mi"})], []),
    "narrow": NamespaceSpec(
        {},
        {},
        [
            build_limit_range_spec(min={"memory": "128Mi"}, max={"memory": "2Gi"}),
            build_limit_range_spec(maxLimitRequestRatio={"cpu": "1100m", "memory": "2"}, default={"cpu": "250m"}),
        ],
        [],
    ),
    "quota": NamespaceSpec({}, {}, [], ["requests.cpu", "requests.memory", "limits.cpu", "limits.memory"]),
}


def sample_up_to(rng, items, max_count):
    """Return a random sample of 0 to `max_count` of `items`."""
    return rng.sample(items, rng.randint(0, max_count))


def generate_annotations(rng):
    """Return up to four capacity-agent annotations. A quarter of the values are invalid."""
    return {
        f"capacity-agent/{name}": rng.choice(SETTINGS[name] if rng.random() < 0.75 else INVALID_VALUES)
        for name in sample_up_to(rng, list(SETTINGS), 4)
    }


def generate_resources(rng, style):
    """Return requests and limits in the `style` "none", "any", "limited" or "guaranteed"."""
    requirements = {"requests": {}, "limits": {}}
    min_index = 0 if style == "any" else 1
    for resource, amounts in AMOUNTS.items():
        request_index, limit_index = sorted(rng.choices(range(min_index, len(amounts)), k=2))
        if style == "guaranteed":
            request_index = limit_index
        for kind, index in ("requests", request_index), ("limits", limit_index):
            if style in ("guaranteed", "limited") or (style == "any" and rng.random() < 0.5):
                requirements[kind][resource] = amounts[index]
    return requirements


def generate_container(rng, name, *, style, volumes):
    """Return a container with random resources, mounts of `volumes` and security context."""
    mounts = [
        {"name": rng.choice(volumes), "mountPath": path, "readOnly": rng.random() < 0.5}
        for path in sample_up_to(rng, MOUNT_PATHS, 3 if volumes else 0)
    ]
    security = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    security |= rng.choice([{}, {}, {}, {"runAsUser": 0}, {"runAsUser": 1234, "runAsGroup": 0}])
    return {
        "name": name,
        "image": "busybox",
        "resources": generate_resources(rng, style),
        "volumeMounts": mounts,
        "ports": [{"containerPort": 7511}] if name == "c0" and rng.random() < 0.3 else [],
        "securityContext": security,
    }


def generate_spec_fragments(rng):
    """Return optional fragments of a pod spec."""
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    return [
        {"hostNetwork": True},
        {"hostPID": True},
        {"hostUsers": False},
        {"shareProcessNamespace": False},
        {"dnsPolicy": "Default"},
        {"os": {"name": "linux"}},
        {"automountServiceAccountToken": False},
        {"topologySpreadConstraints": [spread]},
        {"schedulingGates": [{"name": "later"}]},
        {"resources": generate_resources(rng, "any")},
        {"resources": {"limits": generate_resources(rng, "limited")["limits"]}},
        {"resources": generate_resources(rng, "guaranteed")},
    ]


def generate_pod(rng):
    """Return a random pod."""
    style = rng.choice(["none", "any", "any", "limited", "guaranteed"])
    volumes = sample_up_to(rng, [*SIDECAR_VOLUME_NAMES, "data"], 4)
    names = [f"c{index}" for index in range(rng.choice([1] * 12 + [2] * 5 + [3, 3, 60]))]
    if rng.random() < 0.03:
        names.append("capacity-agent")
    user = rng.choice([{"runAsNonRoot": True, "runAsUser": 1000}] * 3 + [{"runAsUser": 0}, {"fsGroup": 5}])
    spec = {
        "restartPolicy": rng.choice(["Always", "Always", "OnFailure", "Never"]),
        "securityContext": user | {"seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [generate_container(rng=rng, name=name, style=style, volumes=volumes) for name in names],
        "initContainers": [
            generate_container(rng=rng, name=name, style=style, volumes=volumes)
            | rng.choice([{}, {"restartPolicy": "Always"}])
            for name in sample_up_to(rng, ["i0", "i1"], rng.choice([0, 2]))
        ],
        "volumes": [{"name": name} | rng.choice(VOLUME_SOURCES) for name in volumes],
    }
    for fragment in sample_up_to(rng, generate_spec_fragments(rng), 3):
        spec |= fragment
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "uid": "1", "controller": True}
    metadata = {
        "name": "test",
        "labels": dict(sample_up_to(rng, [("ate.dev/worker-pool", "a"), ("pod-template-hash", "x")], 2)),
        "annotations": generate_annotations(rng),
        "ownerReferences": [owner | {"name": name} for name in sample_up_to(rng, ["web-x", "-x", "a." * 120 + "b"], 1)],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
