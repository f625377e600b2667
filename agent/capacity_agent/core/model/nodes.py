"""Nodes, and the constraints that determine where a pod can be scheduled."""

from collections.abc import Mapping

from msgspec import Struct

from capacity_agent.core.model.selector import Selector
from capacity_agent.core.resources.amounts import ZERO, ResourcePair

NAME_FIELD = "metadata.name"
Taint = tuple[str, str]  # key and effect


class Node(Struct, frozen=True, gc=False):
    """The fields of a Node that allocation and slot counts depend on."""

    name: str
    allocatable: ResourcePair[int] = ZERO
    error: str = ""
    labels: Mapping[str, str] = {}  # with the name under NAME_FIELD, which an affinity may match as well
    taints: tuple[Taint, ...] = ()  # only the taints that prevent scheduling
    virtual_node_marker: str = ""  # the label or taint that shows that the node's size is not a machine's

    @property
    def has_placeholder_size(self) -> bool:
        """Whether vCluster created the node with a constant allocatable, for a host that it cannot read."""
        return self.labels.get("vcluster.loft.sh/fake-node") == "true"

    max_pods: int | None = None  # None: unknown, or too large to limit a slot count


class SchedulingConstraints(Struct, frozen=True, gc=False):
    """A pod's node selector, required node affinity and tolerations. The scheduler applies further filters."""

    selectors: tuple[Selector, ...] = ()  # at least one must match
    tolerations: tuple[Taint, ...] = ()  # an empty key or effect matches any value

    def allows_node(self, node: Node) -> bool:
        """Return whether `node` matches a selector and all of its taints are tolerated."""
        if self.selectors and not any(selector.matches(node.labels) for selector in self.selectors):
            return False
        return all(
            any(key in ("", taint_key) and effect in ("", taint_effect) for key, effect in self.tolerations)
            for taint_key, taint_effect in node.taints
        )
