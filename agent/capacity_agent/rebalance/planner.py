"""Derives the new slot counts of a namespace, and finds the pods that do not have them."""

from collections.abc import Mapping
from statistics import median_high

from msgspec.structs import replace

from capacity_agent.audit.evaluator import SnapshotEvaluator
from capacity_agent.core.errors import InputError, RefusedError
from capacity_agent.core.formatting import format_count
from capacity_agent.core.messages.slot_messages import format_derivation, format_slots_per_node
from capacity_agent.core.model.decision import Policy
from capacity_agent.core.model.identity import MAX_WORKERS_PER_NODE
from capacity_agent.core.model.pods import Workload
from capacity_agent.core.model.rebalance_state import RebalanceState, WorkloadState, encode_pod_counts
from capacity_agent.core.model.workload_spec import REPLACEABLE_KINDS, WorkloadSpec
from capacity_agent.core.resources.amounts import RESOURCE_LABELS, RESOURCES, ResourcePair, format_quantity
from capacity_agent.core.slots.slot_count import Demand, build_demand, derive_slot_count
from capacity_agent.core.slots.slot_group import SlotGroup
from capacity_agent.rebalance.held_counts import HeldCounts, SlotSizes, get_injected_cap
from capacity_agent.rebalance.model import Observation, Plan, PoolPlan, RebalanceRequest, WorkloadPlan, parse_workload

_EVICTABLE_KINDS = (*REPLACEABLE_KINDS, "DaemonSet")
_RESUMED_DERIVATION = "the interrupted run"
_MAX_LISTED_WORKLOADS = 10


def build_plan(request: RebalanceRequest, observation: Observation) -> Plan:
    """Return the plan for `request`, which also covers the workloads of an interrupted run.

    Raise InputError if no selected workload takes fixed shares, and RefusedError if the count cannot be used.
    """
    return _Planner(request, observation).build_plan()


class _Planner:
    def __init__(self, request: RebalanceRequest, observation: Observation) -> None:
        self._request = request
        self._observation = observation
        self._specs: Mapping[Workload, WorkloadSpec] = observation.snapshot.workload_specs
        evaluator = SnapshotEvaluator(observation.snapshot, Policy(), "")
        self._slots = evaluator.get_namespace_slots(request.namespace)
        self._previous_state = self._slots.records.rebalance or RebalanceState()
        self._sizes = SlotSizes(evaluator)
        self._held_counts = HeldCounts(self._slots, self._sizes)
        self._workload_states = dict(self._previous_state.workloads)
        self._pod_counts: dict[str, int] = {}

    def build_plan(self) -> Plan:
        recorded_counts = self._slots.records.counts
        pools = []
        records: dict[str, int] = {}
        for groups in self._select_pools():
            slot_count, derivation = self._derive_count(groups)
            workloads = [self._plan_workload(group, slot_count) for group in sorted(groups, key=_format_group_name)]
            pools.append(PoolPlan(slot_count=slot_count, derivation=derivation, workloads=workloads))
            for group in groups:
                # A Job has a record under its own name only if an operator wrote one.
                for key in {*group.record_keys, *recorded_counts.keys() & {group.settings.workload_key}}:
                    records[key] = min(slot_count, records.get(key, slot_count))
        self._add_absent_workloads(pools)
        return Plan(
            namespace=self._request.namespace,
            pools=pools,
            records=records,
            state=RebalanceState(self._workload_states, encode_pod_counts(self._pod_counts)),
            changes_records=not records.items() <= recorded_counts.items(),
            is_resumed=self._slots.records.rebalance is not None,
        )

    def _add_absent_workloads(self, pools: list[PoolPlan]) -> None:
        """Add each workload of an interrupted run that has no pod now, as a StatefulSet just after an eviction."""
        planned_names = {workload.name for pool in pools for workload in pool.workloads}
        for name, state in self._previous_state.workloads.items():
            workload = parse_workload(name, self._request.namespace)
            if workload is None or name in planned_names or (workload, "") in self._slots.groups:
                continue
            pool = next((pool for pool in pools if pool.slot_count == state.slot_count), None)
            if pool is None:
                pool = PoolPlan(slot_count=state.slot_count, derivation=_RESUMED_DERIVATION, workloads=[])
                pools.append(pool)
            max_unavailable = self._request.max_unavailable or 1
            pool.workloads.append(WorkloadPlan(key=(workload, ""), name=name, max_unavailable=max_unavailable))

    def _select_pools(self) -> list[list[SlotGroup]]:
        """Return the sets of groups that share nodes with the target, or with a workload of an interrupted run."""
        namespace = self._request.namespace
        target = self._request.target
        groups = [group for group in self._slots.groups.values() if not group.is_observing]
        if not groups and self._slots.records.rebalance is None:
            raise InputError(f"no pod in namespace {namespace} takes a fixed share, so there are no slots to rebalance")
        if target and not any(group.workload == target or self._get_previous_state(group) for group in groups):
            names = ", ".join(sorted(set(map(_format_group_name, groups)))[:_MAX_LISTED_WORKLOADS]) or "none"
            raise InputError(f"{target} has no pod that takes a fixed share; the workloads that do are: {names}")
        pools = [
            pool
            for pool in self._slots.split_by_nodes(groups)
            if any(target in (None, group.workload) or self._get_previous_state(group) for group in pool)
        ]
        usable_pools = [pool for pool in pools if any(map(self._slots.node_pool.list_allowed_nodes, pool))]
        if pools and not usable_pools:
            raise RefusedError(f"no node accepts the pods of {_format_group_name(pools[0][0])}; add or uncordon a node")
        return usable_pools

    def _get_previous_state(self, group: SlotGroup) -> WorkloadState | None:
        return self._previous_state.workloads.get(_format_group_name(group))

    def _get_spec(self, group: SlotGroup) -> WorkloadSpec | None:
        return self._specs.get(group.workload) if group.workload else None

    def _derive_count(self, groups: list[SlotGroup]) -> tuple[int, str]:
        """Return the new count of `groups`, and what it comes from."""
        demands = {group: self._build_demand(group) for group in groups}
        derivation = derive_slot_count(demands, self._slots.node_pool, all_nodes=True)
        description = format_derivation(derivation.pod_count, derivation.surge, derivation.node_count)
        min_slot_count = max(group.min_slot_count for group in groups)
        lower_bounds = [(derivation.slot_count, description), (min_slot_count, "capacity-agent/workers-per-node")]
        if requested_count := self._request.slot_count:
            required_count, cause = max(lower_bounds)
            if requested_count < required_count:
                raise RefusedError(
                    f"--workers-per-node {requested_count} is too low: at least {required_count} are needed for {cause}"
                )
            return requested_count, "--workers-per-node"
        states = filter(None, map(self._get_previous_state, groups))
        lower_bounds += [(state.slot_count, _RESUMED_DERIVATION) for state in states]
        slot_count, cause = max(lower_bounds, key=lambda bound: bound[0])
        return min(slot_count, MAX_WORKERS_PER_NODE), cause

    def _build_demand(self, group: SlotGroup) -> Demand:
        spec = self._get_spec(group)
        pod_count = group.count_expected_pods(spec)
        if spec is None:
            return Demand(pod_count)
        demand = build_demand(group, spec, pod_count)
        # Like the annotation, an explicit --workers-per-node reserves no surge.
        return Demand(demand.pod_count) if self._request.slot_count else demand

    def _plan_workload(self, group: SlotGroup, slot_count: int) -> WorkloadPlan:
        spec = self._get_spec(group)
        protection = _get_protection(group, spec)
        outdated_pods = []
        previous_counts = set()
        previous_shares = []
        for slot_pod in group.slot_pods:
            pod = slot_pod.pod
            # A protected pod keeps its cap, but takes a slot of the new count when it starts.
            is_unaffected = protection and not slot_pod.holds_slot
            held_count = slot_count if is_unaffected else self._held_counts.infer_count(group, slot_pod, slot_count)
            if held_count != (get_injected_cap(pod) or slot_count):
                self._pod_counts[pod.uid] = held_count
            if held_count != slot_count and not pod.terminating:
                outdated_pods.append(pod)
            if self._observation.is_running(pod):
                previous_counts.add(held_count)
                previous_shares.append(self._sizes.compute_size(slot_pod, pod.node, held_count))
        new_shares = self._compute_new_shares(group, slot_count)
        if outdated_pods or slot_count != group.slot_count:
            _check_minimum(group, new_shares, slot_count)
        if not protection:
            self._workload_states[_format_group_name(group)] = self._build_workload_state(group, slot_count)
        return WorkloadPlan(
            key=group.key,
            name=_format_group_name(group),
            previous_counts=sorted(previous_counts),
            previous_shares=previous_shares,
            new_shares=new_shares,
            running_count=sum(map(self._observation.is_running, group.pods)),
            max_unavailable=self._request.max_unavailable or max(1, spec.max_unavailable if spec else 0),
            protection=protection,
            outdated_pods=outdated_pods,
        )

    def _compute_new_shares(self, group: SlotGroup, slot_count: int) -> list[ResourcePair[int]]:
        """Return the new share on each usable node that has a pod of `group`, or else on the largest usable node."""
        node_pool = self._slots.node_pool
        allowed_nodes = node_pool.list_allowed_nodes(group)
        node_names = [node_name for node_name in group.pod_counts if node_name in allowed_nodes]
        if allowed_nodes and not node_names:
            node_names = [max(allowed_nodes, key=node_pool.get_capacity)]
        return [self._sizes.compute_size(group.newest, node_name, slot_count) for node_name in node_names]

    def _build_workload_state(self, group: SlotGroup, slot_count: int) -> WorkloadState:
        """A resumed run keeps the first run's availability, so that interruptions do not lower the floor."""
        if previous_state := self._get_previous_state(group):
            return replace(previous_state, slot_count=slot_count)
        expected_count = group.count_expected_pods(self._get_spec(group))
        return WorkloadState(
            slot_count=slot_count,
            running_count=min(expected_count, sum(map(self._observation.is_running, group.pods))),
            ready_count=min(expected_count, sum(map(self._observation.is_ready, group.pods))),
        )


def _format_group_name(group: SlotGroup) -> str:
    return group.workload.kind_and_name if group.workload else "pods without a controller"


def _get_protection(group: SlotGroup, spec: WorkloadSpec | None) -> str:
    """Return why the pods of `group` must not be evicted, or ""."""
    if group.workload is None:
        return "no controller would recreate them"
    if group.workload.kind == "Job":
        return "a Job would lose their work"
    if group.settings.is_leader_worker_set_member:
        return "a LeaderWorkerSet would restart their whole group"
    if group.workload.kind not in _EVICTABLE_KINDS or spec is None:
        return "their controller is not known to recreate them"
    return ""


def _check_minimum(group: SlotGroup, shares: list[ResourcePair[int]], slot_count: int) -> None:
    """Raise RefusedError if the median of `shares` is below the minimum, for which the sidecar refuses a worker."""
    policy = group.newest.policy
    for resource in RESOURCES:
        if not shares or not policy.has_fixed_share(resource):
            continue
        share = median_high(share[resource] for share in shares)
        if share < policy.minimum[resource]:
            raise RefusedError(
                f"{format_slots_per_node(slot_count)} would give {_format_group_name(group)} "
                f"{format_quantity(resource, share)} {RESOURCE_LABELS[resource]} on {format_count(len(shares), 'node')}"
                f", which is below its minimum of {format_quantity(resource, policy.minimum[resource])}. "
                f"Add nodes, run fewer replicas, or lower capacity-agent/min-{resource.name.lower()}"
            )
