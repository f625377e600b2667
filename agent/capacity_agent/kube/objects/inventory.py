"""The objects that only `audit` needs besides a snapshot: network objects and the owners of workloads."""

import msgspec

from capacity_agent.core.model.pods import Pod, Workload, get_limit_references
from capacity_agent.core.network.routes import NetworkInventory, is_route_target
from capacity_agent.kube.objects.network_policies import parse_pod_network
from capacity_agent.kube.objects.schema import KubeObject


class Inventory(msgspec.Struct):
    """The network objects of a cluster, and the controller of each workload."""

    network: NetworkInventory = msgspec.field(default_factory=NetworkInventory)
    owners: dict[Workload, Workload | None] = msgspec.field(default_factory=dict)  # None: it has no controller.
    pod_labels: dict[str, dict[str, str]] = msgspec.field(default_factory=dict)  # by the pod's UID
    may_have_policies: bool = True  # If false, pods' labels and network settings are not needed.
    owner_error: str = ""  # the last failure to read a workload

    def add_pod(self, key: str, pod: Pod, item: KubeObject) -> None:
        """Record the labels of `pod`, and its network settings if it may be a worker, a registry or a DNS server."""
        if not self.may_have_policies:
            return
        labels = item.metadata.labels or {}
        self.pod_labels[key] = labels
        if pod.selected or pod.sidecar or is_route_target(labels) or get_limit_references(pod):
            self.network.pods[key] = parse_pod_network(item)

    def add_owner(self, workload: Workload, item: KubeObject) -> None:
        """Record the controller of `workload`, whose object is `item`."""
        references = [reference for reference in item.metadata.owner_references or () if reference.controller]
        owners = [Workload(reference.kind, workload.namespace, reference.name) for reference in references]
        self.owners[workload] = owners[0] if owners else None
