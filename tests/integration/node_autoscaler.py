"""A stand-in for the Kubernetes cluster autoscaler, with one node group. It knows nothing of slots.

It follows these parts of the cluster-autoscaler source:

- `estimator/binpacking_estimator.go`: unschedulable pods that fit on no present node are packed, first fit, onto
  copies of a template node, and that many nodes are added.
- `simulator/cluster.go`: a node is unneeded if the scheduler's filters admit all of its pods on the other nodes.
- `simulator/drainability`: a pod without a controller, or with a volume on the node's disk, keeps its node.

Of the scheduler's filters, it has resource requests and hard topology spread constraints over hostnames.
"""

import time

from capacity_agent.core.resources.amounts import ResourcePair, fits_within, sum_resources
from tests.integration.slots import is_unschedulable, list_pod_manifests
from tests.support.builders import parse_resources
from tests.support.kubelet import NODE_ALLOCATABLE

_UTILIZATION_THRESHOLD = 0.5  # the default of --scale-down-utilization-threshold
_UNNEEDED_SECONDS = 1.5  # --scale-down-unneeded-time, whose default is 10 minutes
_DELETION_TAINT = {"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}


class NodeAutoscaler:
    """Adds and removes the nodes of `scenario`. `node_names` has the present ones."""

    def __init__(self, scenario):
        self.node_names = [node.name for node in scenario.nodes]
        self._scenario = scenario
        self._draining_name = None
        self._unneeded_times = {}

    def run_once(self):
        """Run one iteration of the autoscaler's loop. Return whether it has nothing to do, now or after a delay."""
        pods = list_pod_manifests(self._scenario)
        if self._draining_name:
            self._drain_node(pods)
            return False
        active_pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        placement = {name: _filter_by_node(active_pods, name) for name in self.node_names}
        pending_pods = [pod for pod in active_pods if is_unschedulable(pod) and not _place_pod(pod, placement)]
        if pending_pods:
            self._scale_up(pending_pods, placement)
            return False
        self._scale_down(placement)
        return not self._unneeded_times

    def _scale_up(self, pending_pods, placement):
        for index, pod in enumerate(pending_pods):
            if not _place_pod(pod, placement):
                placement[f"template-{index}"] = []
                assert _place_pod(pod, placement), f"{pod['metadata']['name']} does not fit on a new node"
        new_nodes = self._scenario.add_nodes(len(placement) - len(self.node_names))
        self.node_names += [node.name for node in new_nodes]
        self._unneeded_times = {}

    def _scale_down(self, placement):
        now = time.monotonic()
        unneeded_names = [name for name in placement if _is_unneeded(name, placement)]
        self._unneeded_times = {name: self._unneeded_times.get(name, now) for name in unneeded_names}
        expired_names = [name for name in unneeded_names if now > self._unneeded_times[name] + _UNNEEDED_SECONDS]
        if not expired_names:
            return
        self._draining_name = min(expired_names, key=lambda name: len(placement[name]))
        patch = {"spec": {"taints": [_DELETION_TAINT]}}
        self._scenario.cluster.call("PATCH", f"/api/v1/nodes/{self._draining_name}", patch)

    def _drain_node(self, pods):
        node_pods = _filter_by_node(pods, self._draining_name)
        for pod in node_pods:
            self._scenario.evict_pod(pod["metadata"]["name"])
        if node_pods:
            return
        self._scenario.cluster.call("DELETE", f"/api/v1/nodes/{self._draining_name}")
        self.node_names.remove(self._draining_name)
        self._draining_name = None


def _filter_by_node(pods, node_name):
    return [pod for pod in pods if pod["spec"].get("nodeName") == node_name]


def _is_unneeded(node_name, placement):
    pods = placement[node_name]
    requests = _sum_requests(pods)
    utilization = max(requests.cpu / NODE_ALLOCATABLE.cpu, requests.memory / NODE_ALLOCATABLE.memory)
    if utilization >= _UTILIZATION_THRESHOLD or any(map(_blocks_drain, pods)):
        return False
    remaining_placement = {name: list(other_pods) for name, other_pods in placement.items() if name != node_name}
    return all(_place_pod(pod, remaining_placement) for pod in pods)


def _blocks_drain(pod):
    directories = [volume["emptyDir"] for volume in pod["spec"].get("volumes", ()) if "emptyDir" in volume]
    has_local_storage = any(directory.get("medium") != "Memory" for directory in directories)
    return has_local_storage or not pod["metadata"].get("ownerReferences")


def _place_pod(pod, placement):
    """Add `pod` to the first node of `placement` that admits it. Return whether there was one."""
    for node_name, node_pods in placement.items():
        constraints = pod["spec"].get("topologySpreadConstraints", ())
        is_spread = all(_satisfies_constraint(constraint, node_name, placement) for constraint in constraints)
        if is_spread and fits_within(_sum_requests([*node_pods, pod]), NODE_ALLOCATABLE):
            node_pods.append(pod)
            return True
    return False


def _sum_requests(pods):
    """Every init container here is a native sidecar, so its requests add to those of the containers."""
    containers = [container for pod in pods for container in pod["spec"]["containers"] + pod["spec"]["initContainers"]]
    requests = (container["resources"].get("requests", {}) for container in containers)
    return sum_resources(ResourcePair(*parse_resources(request)) for request in requests)


def _satisfies_constraint(constraint, node_name, placement):
    if constraint["whenUnsatisfiable"] != "DoNotSchedule":
        return True
    assert constraint["topologyKey"] == "kubernetes.io/hostname"
    selector = constraint["labelSelector"]
    counts = {name: sum(_matches_selector(pod, selector) for pod in pods) for name, pods in placement.items()}
    global_minimum = min(counts.values()) if len(counts) >= constraint.get("minDomains", 1) else 0
    return counts[node_name] + 1 - global_minimum <= constraint["maxSkew"]


def _matches_selector(pod, selector):
    labels = pod["metadata"]["labels"]
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        (labels.get(expression["key"]) in expression["values"]) == (expression["operator"] == "In")
        for expression in selector.get("matchExpressions", ())
    )
