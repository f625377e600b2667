"""The nodes, pods and workloads of a cluster at one point in time."""

from msgspec import Struct, field
from msgspec.structs import replace

from capacity_agent.core.model.nodes import Node
from capacity_agent.core.model.pods import Pod, Workload, get_limit_references
from capacity_agent.core.model.slot_settings import SlotRecords
from capacity_agent.core.model.system_pods import is_system_pod
from capacity_agent.core.model.workload_spec import WorkloadSpec

_REGISTRY_SELECTOR = "app.kubernetes.io/name=capacity-agent"


class Snapshot(Struct):
    """Nodes by name, pods by UID, and the specs of the workloads that were read."""

    nodes: dict[str, Node]
    pods: dict[str, Pod]
    # The spec of any other workload is inferred from its pods.
    workload_specs: dict[Workload, WorkloadSpec] = field(default_factory=dict)
    slot_records: dict[str, SlotRecords] = field(default_factory=dict)  # of the namespaces that were read

    def select_pods(self, pods: list[Pod]) -> None:
        """Mark `pods` as workers, although no selector matched them."""
        self.pods |= {pod.uid: replace(pod, selected=True) for pod in pods}

    def select_detected_workers(self, namespace: str) -> None:
        """Select every pod that has the sidecar.

        If `namespace` then has no scheduled worker, also select every pod that refers to a missing limit. System
        pods take no share from other workers, so they are selected only if there is still none.
        """
        self.select_pods([pod for pod in self.pods.values() if pod.sidecar and not pod.selected])
        if self._has_scheduled_worker(namespace):
            return
        readers = [pod for pod in self.list_pods("") if get_limit_references(pod)]
        self.select_pods([pod for pod in readers if not is_system_pod(pod)])
        if not self._has_scheduled_worker(namespace):
            self.select_pods([pod for pod in readers if is_system_pod(pod)])

    def _has_scheduled_worker(self, namespace: str) -> bool:
        return any(pod.selected and pod.node for pod in self.list_pods(namespace))

    def list_pods(self, namespace: str) -> list[Pod]:
        """Return the pods of `namespace`, or all pods if it is empty.

        The registry's pods are omitted unless selected: they have no CPU limit, but are not workers.
        """
        pods = self.pods.values()
        return [
            pod
            for pod in pods
            if namespace in ("", pod.namespace) and (pod.selected or pod.suggested_selector != _REGISTRY_SELECTOR)
        ]
