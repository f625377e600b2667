"""The resource fields and resize conditions of a pod's status, as a Kubernetes 1.36 kubelet writes them.

test_resource_status.py compares them with recordings of a real kubelet.
"""

from collections import Counter

from capacity_agent.core.resources.amounts import RESOURCE_NAMES, RESOURCES
from capacity_agent.core.resources.quantity import parse_quantity

MIN_CPU_SHARES = 2
CPU_QUOTA_STEP = 10  # millicores
PAGE_BYTES = 4096


class ResourceStatus:
    """Tracks the three specs of one pod: observed by the kubelet, allocated on the node, and actuated in cgroups."""

    def __init__(self, pod):
        self.observed = pod
        self.allocated = pod
        self.actuated = pod
        self._outcome = "applied"
        self._previous_phase = "Pending"
        self._previous_resources = {}

    def observe(self, pod, *, outcome):
        """Process the spec of `pod`. `outcome` is applied, unnoticed, deferred, infeasible or below_usage."""
        if outcome == "unnoticed":
            return
        self._outcome = outcome
        self.observed = pod
        if outcome in ("applied", "below_usage"):
            self.allocated = pod
        if outcome == "applied":
            self.actuated = pod

    def build_conditions(self):
        """Return the conditions PodResizePending and PodResizeInProgress that are set."""
        conditions = []
        if get_generation(self.observed) != get_generation(self.allocated):
            message = "Node didn't have enough capacity"
            conditions.append(
                _build_condition(
                    condition_type="PodResizePending", reason=self._outcome.title(), message=message, pod=self.observed
                )
            )
        if get_generation(self.allocated) != get_generation(self.actuated):
            message = self._format_usage_error()
            conditions.append(
                _build_condition(
                    condition_type="PodResizeInProgress", reason="Error", message=message, pod=self.allocated
                )
            )
        return conditions

    def build_container_fields(self, name, *, state):
        """Return a container's `resources` and `allocatedResources`. `state` is waiting, running or terminated."""
        if state == "waiting":
            return {}
        resources = _get_container_resources(self.allocated, name)
        allocated_requests = resources["requests"]
        if state == "running":
            actuated = _get_container_resources(self.actuated, name)
            actuated["limits"] = _get_pod_level_resources(self.actuated, "limits") | actuated["limits"]
            # A value that the runtime does not report, such as a limit that is not applied yet, stays as allocated.
            resources = {kind: amounts | actuated[kind] for kind, amounts in resources.items() if amounts}
        return _format_fields(resources=resources, allocated_requests=allocated_requests)

    def build_pod_fields(self, *, phase):
        """Return the pod's `resources` and `allocatedResources`. Each call depends on the previous result."""
        requests = _sum_pod_resources(self.allocated, "requests")
        resources = {"requests": requests, "limits": _sum_pod_resources(self.allocated, "limits")}
        if self._previous_phase == "Running":
            resources = self._read_pod_cgroup()
        self._previous_phase = phase
        self._previous_resources = resources
        return _format_fields(resources=resources, allocated_requests=requests)

    def _read_pod_cgroup(self):
        """A value that the cgroup lacks keeps its previous value, so a sum of only some containers' limits stays."""
        requests = _get_pod_level_resources(self.allocated, "requests")
        cpu_request = _round_to_cpu_weight(_sum_pod_resources(self.actuated, "requests").get("cpu", 0))
        if max(cpu_request, requests.get("cpu", 0)) > MIN_CPU_SHARES:
            requests["cpu"] = cpu_request
        memory_requests = _sum_pod_resources(self.allocated, "requests") | self._previous_resources["requests"]
        if "memory" in memory_requests:
            requests["memory"] = memory_requests["memory"]

        limits = _get_pod_level_resources(self.allocated, "limits") | self._previous_resources["limits"]
        for name, amount in _sum_pod_resources(self.actuated, "limits").items():
            if _has_pod_cgroup_limit(self.actuated, name):
                limits[name] = _round_to_cgroup_limit(name, amount)
        return {"requests": requests, "limits": limits}

    def _format_usage_error(self):
        limits = {}
        if _has_pod_cgroup_limit(self.actuated, "memory"):
            limits["pod"] = _sum_pod_resources(self.allocated, "limits")["memory"]
        for container in self.allocated["spec"]["containers"]:
            desired = _get_effective_memory_limit(self.allocated, container["name"])
            if desired != _get_effective_memory_limit(self.actuated, container["name"]):
                limits[f'container "{container["name"]}"'] = desired
        errors = ", ".join(
            f"attempting to set {target} memory limit ({limit}) below current usage ({2 * limit})"
            for target, limit in limits.items()
        )
        return f"cannot decrease memory limits: {errors if len(limits) == 1 else f'[{errors}]'}"


def get_generation(pod):
    """Return the generation of the pod's spec."""
    return pod["metadata"]["generation"]


def parse_amounts(quantities):
    """Return the CPU and memory of `quantities` in millicores and bytes, by name."""
    return {
        RESOURCE_NAMES[resource]: parse_quantity(quantities[RESOURCE_NAMES[resource]], resource)
        for resource in RESOURCES
        if RESOURCE_NAMES[resource] in quantities
    }


def _format_amounts(amounts):
    return {name: f"{amount}m" if name == "cpu" else str(amount) for name, amount in amounts.items()}


def _format_fields(*, resources, allocated_requests):
    fields = {"resources": {kind: _format_amounts(amounts) for kind, amounts in resources.items() if amounts}}
    if allocated_requests:
        fields["allocatedResources"] = _format_amounts(allocated_requests)
    return fields


def _build_condition(condition_type, *, reason, message, pod):
    condition = {"type": condition_type, "status": "True", "reason": reason, "message": message}
    return condition | {"observedGeneration": get_generation(pod)}


def _list_containers(pod):
    return pod["spec"].get("initContainers", []) + pod["spec"]["containers"]


def _get_container_resources(pod, name):
    (resources,) = (container["resources"] for container in _list_containers(pod) if container["name"] == name)
    return {kind: parse_amounts(resources.get(kind, {})) for kind in ("requests", "limits")}


def _get_pod_level_resources(pod, kind):
    return parse_amounts(pod["spec"].get("resources", {}).get(kind, {}))


def _get_effective_memory_limit(pod, name):
    limits = _get_pod_level_resources(pod, "limits") | _get_container_resources(pod, name)["limits"]
    return limits.get("memory")


def _has_pod_cgroup_limit(pod, name):
    if name in _get_pod_level_resources(pod, "limits"):
        return True
    return all(name in container["resources"].get("limits", {}) for container in _list_containers(pod))


def _sum_pod_resources(pod, kind):
    """Return the pod's requests or limits: the pod-level value, or else the peak sum over its containers."""
    running = Counter()
    peak = {}
    for container in _list_containers(pod):
        total = running.copy()
        total.update(parse_amounts(container["resources"].get(kind, {})))
        peak = {name: max(peak.get(name, 0), total[name]) for name in peak.keys() | total.keys()}
        if container in pod["spec"]["containers"] or container.get("restartPolicy") == "Always":
            running = total
    return peak | _get_pod_level_resources(pod, kind)


def _round_to_cgroup_limit(name, amount):
    """Return `amount` rounded up to a quota step for CPU, or down to a page for memory."""
    if name == "cpu":
        return amount + -amount % CPU_QUOTA_STEP
    return amount - amount % PAGE_BYTES


def _round_to_cpu_weight(millicores):
    """Return `millicores` after the conversion to a cgroup v2 cpu.weight and back."""
    shares = max(MIN_CPU_SHARES, millicores * 1024 // 1000)
    weight_steps = (shares - MIN_CPU_SHARES) * 9999 // 262142
    shares = weight_steps * 262142 // 9999 + MIN_CPU_SHARES
    return -(-shares * 1000 // 1024)
