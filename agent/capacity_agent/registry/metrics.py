"""The registry's metrics. Except for the names of nodes and workloads, no label has a value that a caller chooses."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum

from opentelemetry.metrics import Observation

from capacity_agent.core.model.decision import Delivery, Reason
from capacity_agent.core.model.worker_status import WorkerState, WorkerStatus
from capacity_agent.core.model.workload_status import WorkloadStatus
from capacity_agent.core.resources.amounts import RESOURCE_NAMES, RESOURCES
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.node_state import NodeState
from capacity_agent.registry.workload_metrics import add_workload_gauges
from capacity_agent.telemetry.metric_registry import MetricRegistry

_DURATION_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_REFUSAL_REASONS = (
    Reason.NODE_WIDE,
    Reason.NO_REQUEST,
    Reason.BELOW_MINIMUM,
    Reason.FIXED_SHARE,
    Reason.UNUSABLE_INPUT,
    Reason.CANNOT_SET_LIMITS,
)
_WAIT_REASONS = (Reason.COUNTING, Reason.NO_SLOT, Reason.TERMINATING_PODS, Reason.SETTING_LIMITS)
_STUCK_STATES = (WorkerState.REFUSED, WorkerState.WAITING, WorkerState.MISSING, WorkerState.DISCONNECTED)
_UNSCHEDULABLE_STATE = "unschedulable"  # Not a WorkerState, because the pod has no node.


class Metrics:
    """The registry's instruments. Gauges are read on an exporter's thread, from values that are never mutated."""

    def __init__(self, meters: MetricRegistry) -> None:
        meter = meters.meter
        self.active_cache: ClusterCache | None = None
        self.get_watch_ages: Callable[[], dict[str, float]] = dict
        self.get_certificate_expiry: Callable[[], float] | None = None
        self._stuck_since: dict[tuple[str, str, Reason | None], float] = {}
        self.refusals = meter.create_counter("capacity.refusals", description="Workers refused")
        self.observed_refusals = meter.create_counter(
            "capacity.observed_refusals", description="Observed workers that would have been refused"
        )
        self.replacements = meter.create_counter("capacity.replacements", description="Pods deleted for lack of a slot")
        self.resizes = meter.create_counter("capacity.resizes", description="Attempts to write a share as limits")
        self.storage_failures = meter.create_counter("capacity.storage.failures", description="Commits that failed")
        self.call_duration = meter.create_histogram(
            "capacity.rpc.duration",
            "s",
            "Unary gRPC calls",
            explicit_bucket_boundaries_advisory=_DURATION_BUCKETS_SECONDS,
        )
        # A counter that first appears at 1 shows no increase.
        self.storage_failures.add(0)
        self.replacements.add(0)
        for result in ("done", "refused"):
            self.resizes.add(0, {"result": result})
        for reason in _REFUSAL_REASONS:
            self.refusals.add(0, {"reason": reason.value})
            self.observed_refusals.add(0, {"reason": reason.value})
        self._add_gauges(meters)
        add_workload_gauges(meters, self._list_workloads)

    def _add_gauges(self, meters: MetricRegistry) -> None:
        gauges = (
            ("capacity.registry.active", "", "1 on the active registry, 0 on a standby", self._observe_active),
            ("capacity.node.registered_ratio", "", "Registered over allocatable", self._observe_registered_ratio),
            (
                "capacity.node.unprotected_workers",
                "",
                "Running workers that report this whole node as their capacity",
                self._observe_unprotected_by_node,
            ),
            ("capacity.workers", "", "Workers by state and source", self._observe_workers),
            (
                "capacity.workers.unprotected",
                "",
                "Running workers that report their whole node as their capacity",
                self._observe_unprotected,
            ),
            ("capacity.workers.delivered", "", "Workers without limits, by delivery", self._observe_delivered),
            ("capacity.workers.waiting", "", "Waiting workers, by reason", self._observe_waiting),
            (
                "capacity.workers.unschedulable",
                "",
                "Pods for which no node has a free slot",
                self._observe_unschedulable,
            ),
            ("capacity.node.oversold_ratio", "", "The node's excess over allocatable", self._observe_oversold_ratio),
            ("capacity.workers.would_refuse", "", "Observed workers that would be refused", self._observe_would_refuse),
            ("capacity.nodes.oversold", "", "Nodes whose fixed shares and requests do not fit", self._observe_oversold),
            (
                "capacity.stuck.age",
                "s",
                "The longest that a worker has been stuck in its state",
                self._observe_stuck_age,
            ),
            ("capacity.watch.age", "s", "Time since a watch's last response", self._observe_watch_age),
            ("capacity.certificate.expiry", "s", "Time until the server's certificate expires", self._observe_expiry),
        )
        for name, unit, description, observe in gauges:
            meters.add_gauge(name=name, unit=unit, description=description, observe=observe)

    def _list_nodes(self) -> list[NodeState]:
        cluster_cache = self.active_cache
        return list(cluster_cache.nodes.values()) if cluster_cache else []

    def _list_workloads(self) -> list[WorkloadStatus]:
        cluster_cache = self.active_cache
        return cluster_cache.slots.workloads.list_workloads() if cluster_cache else []

    def _list_unschedulable_uids(self) -> list[str]:
        return [pod.uid for status in self._list_workloads() for pod in status.unschedulable_pods]

    def _iterate_statuses(self) -> Iterator[WorkerStatus]:
        return (status for node_state in self._list_nodes() for status in node_state.statuses.values())

    def _count_by_label(
        self, label: str, values: Iterable[StrEnum | None], default_values: Iterable[StrEnum]
    ) -> Iterator[Observation]:
        """Count `values`. Report `default_values` even at zero, so that a query can distinguish zero from no data."""
        counts = Counter(dict.fromkeys(default_values, 0)) if self.active_cache else Counter()
        counts.update(filter(None, values))
        return (Observation(count, {label: value.value}) for value, count in counts.items())

    def _observe_active(self) -> Iterator[Observation]:
        yield Observation(int(self.active_cache is not None))

    def _observe_registered_ratio(self) -> Iterator[Observation]:
        for node_state in self._list_nodes():
            allocatable = node_state.view.allocatable
            if not node_state.statuses or not all(allocatable):
                continue
            for resource in RESOURCES:
                ratio = node_state.total_capacity[resource] / allocatable[resource]
                yield Observation(ratio, {"node": node_state.name, "resource": RESOURCE_NAMES[resource]})

    def _observe_workers(self) -> Iterator[Observation]:
        counts = Counter((status.state, *status.sources) for status in self._iterate_statuses())
        if self.active_cache:
            for state in WorkerState:
                counts[state, None, None] += 0
        for (state, cpu_source, memory_source), count in counts.items():
            sources = {"cpu_source": str(cpu_source or "none"), "memory_source": str(memory_source or "none")}
            yield Observation(count, {"state": state.value} | sources)

    def _observe_unprotected(self) -> Iterator[Observation]:
        states = (status.state for status in self._iterate_statuses() if status.unprotected)
        default_states = (WorkerState.MISSING, WorkerState.OBSERVING, WorkerState.REGISTERED)
        return self._count_by_label("state", states, default_states)

    def _observe_unprotected_by_node(self) -> Iterator[Observation]:
        for node_state in self._list_nodes():
            if count := sum(status.unprotected for status in node_state.statuses.values()):
                yield Observation(count, {"node": node_state.name})

    def _observe_delivered(self) -> Iterator[Observation]:
        admitted = (status for status in self._iterate_statuses() if status.node_wide and any(status.capacity))
        return self._count_by_label("delivery", (status.delivery for status in admitted), Delivery)

    def _observe_waiting(self) -> Iterator[Observation]:
        reasons = (status.reason for status in self._iterate_statuses() if status.state is WorkerState.WAITING)
        return self._count_by_label("reason", reasons, _WAIT_REASONS)

    def _observe_would_refuse(self) -> Iterator[Observation]:
        if self.active_cache:
            yield Observation(sum(status.would_refuse for status in self._iterate_statuses()))

    def _observe_oversold(self) -> Iterator[Observation]:
        if self.active_cache:
            yield Observation(len({status.node for status in self._iterate_statuses() if status.oversold}))

    def _observe_oversold_ratio(self) -> Iterator[Observation]:
        for node_state in self._list_nodes():
            excess = node_state.excess
            allocatable = node_state.view.allocatable
            for resource in RESOURCES:
                if excess.amount[resource] and allocatable[resource]:
                    cause = "overcommit" if excess.is_overcommit else "requests"
                    labels = {"node": node_state.name, "resource": RESOURCE_NAMES[resource], "cause": cause}
                    yield Observation(excess.amount[resource] / allocatable[resource], labels)

    def _observe_unschedulable(self) -> Iterator[Observation]:
        if self.active_cache:
            yield Observation(len(self._list_unschedulable_uids()))

    def _observe_stuck_age(self) -> Iterator[Observation]:
        """Yield the maximum age in each state. Every start passes through these states, so a count would not do."""
        now = time.monotonic()
        max_ages: dict[tuple[str, Reason | None], float] = {(state, None): 0.0 for state in _STUCK_STATES}
        max_ages |= {(WorkerState.WAITING, reason): 0.0 for reason in _WAIT_REASONS}
        max_ages[_UNSCHEDULABLE_STATE, Reason.NO_SLOT] = 0.0
        stuck_keys: list[tuple[str, str, Reason | None]] = [
            (status.key, status.state, status.reason if status.state is WorkerState.WAITING else None)
            for node_state in self._list_nodes()
            for status in _iterate_stuck_workers(node_state)
        ]
        stuck_keys += [(uid, _UNSCHEDULABLE_STATE, Reason.NO_SLOT) for uid in self._list_unschedulable_uids()]
        self._stuck_since = {key: self._stuck_since.get(key, now) for key in stuck_keys}
        if not self.active_cache:
            return
        for (_, state, reason), since in self._stuck_since.items():
            max_ages[state, reason] = max(max_ages.get((state, reason), 0), now - since)
        for (state, reason), age in max_ages.items():
            yield Observation(age, {"state": str(state), "reason": str(reason or "none")})

    def _observe_watch_age(self) -> Iterator[Observation]:
        if self.active_cache:
            for resource, age in self.get_watch_ages().items():
                yield Observation(age, {"resource": resource})

    def _observe_expiry(self) -> Iterator[Observation]:
        if self.get_certificate_expiry:
            yield Observation(self.get_certificate_expiry() - time.time())


def _iterate_stuck_workers(node_state: NodeState) -> Iterator[WorkerStatus]:
    """Yield the workers in _STUCK_STATES, except terminating pods and pods that have started without a sidecar."""
    for status in node_state.statuses.values():
        if status.state not in _STUCK_STATES:
            continue
        pod = node_state.pods.get(status.key)
        if pod and (pod.terminating or (pod.started and status.state is WorkerState.MISSING)):
            continue
        yield status
