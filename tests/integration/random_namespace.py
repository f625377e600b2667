"""A namespace with seeded random nodes, workloads and operations, and the conditions that must hold after each."""

import random
from collections import Counter
from dataclasses import dataclass

from capacity_agent.core.resources.amounts import RESOURCES, ResourcePair
from tests.integration.slots import get_slot_records, is_unschedulable, list_pod_manifests
from tests.integration.workloads import (
    DEFAULT_STRATEGY,
    SET_LIMITS_OPTIONS,
    SUBSTRATE_STRATEGY,
    build_worker_deployment,
    build_worker_job,
    build_worker_stateful_set,
)
from tests.support.kubelet import NODE_ALLOCATABLE

_MAX_NODES = 6
_MAX_REPLICAS = 5
_MAX_OTHER_PODS_PER_NODE = 2
_NODE_SIZES = [NODE_ALLOCATABLE] * 3 + [ResourcePair(NODE_ALLOCATABLE.cpu // 2, NODE_ALLOCATABLE.memory // 2)]
_OTHER_POD_REQUESTS = [{"cpu": "100m"}, {"cpu": "400m", "memory": "256Mi"}, {"cpu": "600m", "memory": "2Gi"}]
_POD_OPTIONS = [{}, SET_LIMITS_OPTIONS, {"resources": {"requests": {"cpu": "100m", "memory": "128Mi"}}}]
_STRATEGIES = [DEFAULT_STRATEGY, SUBSTRATE_STRATEGY, {"maxSurge": 1, "maxUnavailable": 0}]
# Ordinary pods request at most a third of a node, and a successor accepts two thirds of a slot.
_MIN_SHARE_FRACTION = 0.4


@dataclass
class _Workload:
    name: str
    kind: str
    replicas: int
    is_new: object = None  # the predicate of the latest rollout


class RandomNamespace:
    """Creates the initial nodes and workloads of `seed` in `scenario`. `history` describes each operation."""

    def __init__(self, scenario, seed):
        self.scenario = scenario
        self.history = [f"seed {seed}"]
        self._random = random.Random(seed)
        self._workloads = []
        self._other_pods = []
        self._cordoned_names = set()
        self._slot_count = None
        scenario.set_kubelet_behavior(simulate_sidecars=True)
        for _ in range(self._random.randint(2, _MAX_NODES)):
            self._add_node()
        for _ in range(self._random.randint(0, 2)):
            self._add_other_pod()
        for _ in range(self._random.randint(1, 3)):
            self._add_workload()

    def apply_random_operation(self):
        """Apply one operation that is possible in the present state. Does not wait for its effects."""
        operations = [self._scale_workload, self._start_rollout] * 3
        operations += [self._add_workload, self._evict_worker, self._complete_worker, self._add_node]
        operations += [self._drain_node, self._uncordon_node, self._add_other_pod, self._remove_other_pod]
        operation_count = len(self.history)
        while len(self.history) == operation_count:
            self._random.choice(operations)()

    def wait_until_converged(self):
        """Wait until every pod runs, or is unschedulable while no node has a free slot. Then check the shares."""
        scenario = self.scenario
        records = scenario.wait_until(lambda: get_slot_records(scenario), "a slot record")
        self._slot_count = self._slot_count or int(min(records.values()))
        assert set(records.values()) == {str(self._slot_count)}
        scenario.wait_until(self._has_converged, f"every pod to run or to lack one of {self._slot_count} slots")
        for pod in scenario.list_running_pods():
            for resource in RESOURCES:
                even_share = pod.node.allocatable[resource] / self._slot_count
                share = pod.delivered_capacity[resource]
                assert _MIN_SHARE_FRACTION * even_share <= share <= even_share, scenario.format_state()

    def _has_converged(self):
        pods = self.scenario.list_pods()
        if not all(pod.ready for pod in pods):
            return False
        manifests = list_pod_manifests(self.scenario)
        manifests = [manifest for manifest in manifests if "app" in manifest["metadata"]["labels"]]
        unschedulable_pods = [manifest for manifest in manifests if is_unschedulable(manifest)]
        has_deletions = any("deletionTimestamp" in manifest["metadata"] for manifest in manifests)
        if has_deletions or len(manifests) != len(pods) + len(unschedulable_pods):
            return False
        pod_counts = Counter(pod.node.name for pod in pods)
        if unschedulable_pods and any(pod_counts[node.name] < self._slot_count for node in self._list_usable_nodes()):
            return False
        blocked_names = {manifest["metadata"]["labels"]["app"] for manifest in unschedulable_pods}
        return all(workload.name in blocked_names or self._is_complete(workload) for workload in self._workloads)

    def _is_complete(self, workload):
        pods = self.scenario.list_pods(workload.name)
        return len(pods) == workload.replicas and (workload.is_new is None or all(map(workload.is_new, pods)))

    def _list_usable_nodes(self):
        return [node for node in self.scenario.nodes if node.name not in self._cordoned_names]

    # Operations. One that is not possible adds nothing to `history`.

    def _add_node(self):
        if len(self.scenario.nodes) < _MAX_NODES:
            (node,) = self.scenario.add_nodes(1, self._random.choice(_NODE_SIZES))
            self.history.append(f"add {node.name} with {node.allocatable.cpu}m")

    def _drain_node(self):
        nodes = self._list_usable_nodes()
        if len(nodes) < 2:
            return
        node = self._random.choice(nodes)
        self._cordoned_names.add(node.name)
        self.scenario.set_unschedulable(node.name, True)
        for pod in self.scenario.list_pods():
            if pod.node is node:
                self.scenario.evict_pod(pod.name)
        self.history.append(f"drain {node.name}")

    def _uncordon_node(self):
        if self._cordoned_names:
            node_name = self._random.choice(sorted(self._cordoned_names))
            self._cordoned_names.remove(node_name)
            self.scenario.set_unschedulable(node_name, False)
            self.history.append(f"uncordon {node_name}")

    def _add_other_pod(self):
        node = self._random.choice(self.scenario.nodes)
        if sum(pod["spec"]["nodeName"] == node.name for pod in self._other_pods) < _MAX_OTHER_PODS_PER_NODE:
            requests = self._random.choice(_OTHER_POD_REQUESTS)
            self._other_pods.append(self.scenario.add_other_pod(node, {"requests": requests}))
            self.history.append(f"add a pod that requests {requests} to {node.name}")

    def _remove_other_pod(self):
        if self._other_pods:
            pod = self._other_pods.pop(self._random.randrange(len(self._other_pods)))
            self.scenario.cluster.delete(pod)
            self.history.append(f"delete an ordinary pod from {pod['spec']['nodeName']}")

    def _add_workload(self):
        replicas = self._random.randint(1, _MAX_REPLICAS)
        options = self._random.choice(_POD_OPTIONS) | {"name": f"workload-{len(self._workloads)}"}
        strategy = self._random.choice(_STRATEGIES)
        management_policy = self._random.choice(["OrderedReady", "Parallel"])
        deployment = build_worker_deployment(replicas, strategy, **options)
        stateful_set = build_worker_stateful_set(replicas, management_policy, **options)
        job = build_worker_job(parallelism=replicas, completions=1000, **options)
        # Otherwise an evicted pod counts as failed, and the Job backs off for ten seconds.
        job["spec"]["podReplacementPolicy"] = "Failed"
        manifest = self._random.choice([deployment, deployment, stateful_set, job])
        self.scenario.create_workload(manifest)
        self._workloads.append(_Workload(name=options["name"], kind=manifest["kind"], replicas=replicas))
        settings = {key: value for key, value in manifest["spec"].items() if key not in ("template", "selector")}
        self.history.append(f"create a {manifest['kind']} with {settings} and {options}")

    def _scale_workload(self):
        workload = self._random.choice(self._workloads)
        workload.replicas = self._random.randint(0, _MAX_REPLICAS + 2)
        field_name = "parallelism" if workload.kind == "Job" else "replicas"
        self.scenario.patch_workload({field_name: workload.replicas}, workload.name)
        self.history.append(f"scale {workload.name} to {workload.replicas}")

    def _start_rollout(self):
        workload = self._random.choice(self._workloads)
        if workload.kind != "Job":
            workload.is_new = self.scenario.start_rollout(workload.name)
            self.history.append(f"roll out {workload.name}")

    def _evict_worker(self):
        workload = self._random.choice(self._workloads)
        if pods := self.scenario.list_running_pods(workload.name):
            self.scenario.evict_pod(pods[0].name)
            self.history.append(f"evict {pods[0].name}")

    def _complete_worker(self):
        workload = self._random.choice(self._workloads)
        pods = self.scenario.list_running_pods(workload.name)
        if pods and workload.kind == "Job":
            self.scenario.complete_worker(pods[0])
            self.history.append(f"complete {pods[0].name}")
