"""A namespace in memory, with controllers, a scheduler and kubelets that act in a random order."""

import itertools
from collections import Counter
from fractions import Fraction
from functools import cache, partial

from msgspec.structs import replace

from capacity_agent.core.model.node_view import SlotCount
from capacity_agent.core.model.pods import SchedulingState, Workload
from capacity_agent.core.model.slot_settings import ALL_NODES_KEY, SlotRecords
from capacity_agent.core.model.snapshot import Snapshot
from capacity_agent.core.model.workload_spec import WorkloadSpec
from capacity_agent.core.resources.amounts import UNSET
from capacity_agent.core.slots.namespace_slots import NamespaceSlots
from capacity_agent.core.slots.node_pool import ClusterState
from capacity_agent.core.slots.slot_group import SlotPod, get_group_key
from capacity_agent.core.slots.successor_priority import SuccessorPriority
from capacity_agent.rebalance.model import Observation, RebalanceRequest
from capacity_agent.rebalance.planner import build_plan
from capacity_agent.rebalance.steps import plan_step
from tests.cli.pod_builders import EXPORT, build_pool_pod
from tests.core.decision_helpers import read_node, read_pod
from tests.support.builders import build_node

NAMESPACE = "default"
_MAX_IDLE_STEPS = 30


@cache
def _build_template():
    return read_pod(build_pool_pod("template", "", EXPORT, started=False))


class SimulatedCluster:
    """Workers get their shares as files, so no pod object shows one. `slot_counts` has the true counts by UID.

    With `is_injected`, pods get the recorded count as their cap, except those that were created before the record.
    """

    def __init__(self, rng, node_count, *, is_injected=True):
        self.nodes = {f"node-{index}": read_node(build_node(f"node-{index}")) for index in range(node_count)}
        self.pods = {}
        self.specs = {}
        self.records = SlotRecords()
        self.slot_counts = {}
        self.ready_uids = set()
        self.evicted_uids = []
        self.lowest_ready_counts = {}
        self._rng = rng
        self._is_injected = is_injected
        self._serial_numbers = itertools.count()

    def set_replicas(self, name, replicas, *, kind="Deployment", **spec_fields):
        """Create or scale a workload, and return it. A scale-down deletes random pods."""
        workload = Workload(kind, NAMESPACE, name)
        self.specs[workload] = WorkloadSpec(replicas, **spec_fields)
        pods = self.list_pods(workload)
        for pod in self._rng.sample(pods, max(0, len(pods) - replicas)):
            del self.pods[pod.uid]
        return workload

    def start_pool(self, slot_count):
        """Place the workloads' pods without a cap, record `slot_count`, and start the pods."""
        self.settle()
        keys = [ALL_NODES_KEY, *(workload.name for workload in self.specs if workload.kind != "Job")]
        self.records = SlotRecords(dict.fromkeys(keys, slot_count))
        self.settle()

    def remove_node(self, name):
        """Delete a node and its pods."""
        del self.nodes[name]
        self.pods = {uid: pod for uid, pod in self.pods.items() if pod.node != name}

    def list_pods(self, workload):
        """Return the pods of `workload` that are not terminating."""
        return [pod for pod in self.pods.values() if pod.workload == workload and not pod.terminating]

    def count_ready_pods(self, workload):
        """Return the number of ready pods of `workload`."""
        return sum(pod.uid in self.ready_uids for pod in self.list_pods(workload))

    def observe(self):
        """Return what `rebalance` reads."""
        snapshot = Snapshot(dict(self.nodes), dict(self.pods), dict(self.specs), {NAMESPACE: self.records})
        return Observation(snapshot, set(self.ready_uids))

    def build_plan(self, **arguments):
        """Return the plan for the RebalanceRequest with `arguments`."""
        return build_plan(RebalanceRequest(NAMESPACE, **arguments), self.observe())

    def run_rebalance(self, *, kill_probability=0.0, **arguments):
        """Run a rebalance, which is restarted before each step with `kill_probability`. Return its last waits."""
        self.lowest_ready_counts = {workload: self.count_ready_pods(workload) for workload in self.specs}
        plan = None
        idle_step_count = 0
        while True:
            if plan is None or self._rng.random() < kill_probability:
                plan = self.build_plan(**arguments)
                self.records = SlotRecords(self.records.counts | plan.records, rebalance=plan.state)
            is_idle = not self._list_events()
            step = plan_step(plan, self.observe(), is_idle=is_idle)
            if not step.waits:
                self.records = replace(self.records, rebalance=None)
                return []
            idle_step_count = 0 if step.evictions else idle_step_count + is_idle
            if idle_step_count > _MAX_IDLE_STEPS:
                return step.waits
            self._apply_step(step)
            self.settle(self._rng.choice([1, 3, 10, 100]))

    def settle(self, max_event_count=100_000):
        """Run random events, until there are none or `max_event_count` have run."""
        for _ in range(max_event_count):
            if not (events := self._list_events()):
                return
            self._rng.choice(events)()

    def _apply_step(self, step):
        assert not any(pod.started for pod in step.recreations + step.relocations)
        self.evicted_uids += [pod.uid for pod in step.evictions]
        for pod in step.evictions + step.recreations + step.relocations:
            self._update_pod(pod, terminating=True)
        for workload, lowest_count in self.lowest_ready_counts.items():
            self.lowest_ready_counts[workload] = min(lowest_count, self.count_ready_pods(workload))

    def _list_events(self):
        events = [partial(self._create_pod, workload) for workload in self.specs if self._lacks_pod(workload)]
        pod_counts = Counter(pod.node for pod in self.pods.values() if not pod.terminating)
        get_slots = cache(self._build_slots)
        for pod in self.pods.values():
            if pod.terminating:
                events.append(partial(self.pods.pop, pod.uid))
            elif not pod.node:
                events += self._list_scheduling_events(pod, pod_counts)
            elif not pod.started:
                events += self._list_start_events(pod, get_slots)
            elif pod.uid not in self.ready_uids:
                events.append(partial(self.ready_uids.add, pod.uid))
        return events

    def _lacks_pod(self, workload):
        """A StatefulSet replaces a pod only when it is gone."""
        pods = [pod for pod in self.pods.values() if pod.workload == workload]
        pod_count = sum(workload.kind == "StatefulSet" or not pod.terminating for pod in pods)
        return pod_count < self.specs[workload].replicas

    def _create_pod(self, workload):
        template = _build_template()
        uid = f"{next(self._serial_numbers):08}"
        cap = self._get_record(workload) if self._is_injected else 0
        settings = replace(template.slot_settings, workload_key=workload.name, cap=cap, accepts_cap=self._is_injected)
        name = f"{workload.name}-{uid}"
        self.pods[uid] = replace(template, uid=uid, name=name, workload=workload, slot_settings=settings)

    def _get_record(self, workload):
        return self.records.counts.get(workload.name) or self.records.counts.get(ALL_NODES_KEY, 0)

    def _list_scheduling_events(self, pod, pod_counts):
        """The scheduler enforces the cap, and prefers the nodes with the fewest pods."""
        cap = pod.slot_settings.cap
        node_names = [name for name, node in self.nodes.items() if not node.taints and not 0 < cap <= pod_counts[name]]
        if not node_names:
            return [] if pod.is_blocked else [partial(self._update_pod, pod, scheduling_state=SchedulingState.NO_SLOT)]
        node_name = min(node_names, key=lambda name: (pod_counts[name], self._rng.random()))
        return [partial(self._update_pod, pod, node=node_name, scheduling_state=None)]

    def _list_start_events(self, pod, get_slots):
        """A pod starts if its fraction of the node is free, and the registry does not defer it."""
        slot_count = self._get_record(pod.workload)
        holders = [other for other in self.pods.values() if other.node == pod.node and other.started]
        held_fraction = sum(Fraction(1, self.slot_counts[holder.uid]) for holder in holders)
        if not slot_count or held_fraction + Fraction(1, slot_count) > 1:
            return []
        slots = get_slots()
        if SuccessorPriority(slots).apply_to(SlotCount(slot_count), slots.groups[get_group_key(pod)], pod.node).pending:
            return []
        return [partial(self._start_pod, pod, slot_count)]

    def _build_slots(self):
        slot_pods = [
            SlotPod(pod, pod.sidecar.policy, bool(pod.started), held_slot_count=self.slot_counts.get(pod.uid, 0))
            for pod in self.pods.values()
        ]
        slots = NamespaceSlots(ClusterState(self.nodes, lambda name: (), lambda pod: UNSET), slot_pods, self.records)
        slots.resolve_counts({})
        return slots

    def _start_pod(self, pod, slot_count):
        self.slot_counts[pod.uid] = slot_count
        self._update_pod(pod, started=True)

    def _update_pod(self, pod, **changes):
        self.pods[pod.uid] = replace(self.pods[pod.uid], **changes)
