"""The gauges that have a series for each workload."""

from collections.abc import Callable, Iterator
from functools import partial
from heapq import nsmallest

from opentelemetry.metrics import Observation

from capacity_agent.core.model.workload_status import WorkloadStatus
from capacity_agent.telemetry.metric_registry import MetricRegistry

MAX_WORKLOADS = 1000

_GAUGES: tuple[tuple[str, str, str, Callable[[WorkloadStatus], float]], ...] = (
    ("capacity.workload.slots_per_node", "", "The slot count", lambda status: status.slot_count),
    ("capacity.workload.share.cpu_cores", "", "The median fixed share of CPU", lambda status: status.share.cpu / 1000),
    ("capacity.workload.share.memory", "By", "The median fixed share of memory", lambda status: status.share.memory),
    ("capacity.workload.free_slots", "", "Free slots on the usable nodes", lambda status: status.free_slot_count),
    (
        "capacity.workload.unschedulable_pods",
        "",
        "Pods that are unschedulable because no node has a free slot",
        lambda status: len(status.unschedulable_pods),
    ),
)


def add_workload_gauges(meters: MetricRegistry, list_workloads: Callable[[], list[WorkloadStatus]]) -> None:
    """Register the gauges. Each reports at most MAX_WORKLOADS: those with unschedulable pods, then the largest."""

    def observe_workloads(get_value: Callable[[WorkloadStatus], float]) -> Iterator[Observation]:
        for status in nsmallest(MAX_WORKLOADS, list_workloads(), key=_get_priority):
            # Prometheus's target labels usually include `namespace`.
            labels = {"workload_namespace": status.namespace, "workload_kind": status.kind, "workload": status.name}
            yield Observation(get_value(status), labels)

    for name, unit, description, get_value in _GAUGES:
        meters.add_gauge(name=name, unit=unit, description=description, observe=partial(observe_workloads, get_value))


def _get_priority(status: WorkloadStatus) -> tuple[bool, int, str, str, str]:
    return not status.unschedulable_pods, -status.pod_count, status.namespace, status.name, status.kind
