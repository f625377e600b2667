"""Logs by how much `on-full: overcommit` oversells a node. A --once sidecar has exited before it could log that."""

from capacity_agent.core.messages.decision_messages import format_oversold_node
from capacity_agent.core.resources.amounts import ZERO, ResourcePair, fits_within
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.telemetry.log import Log


class OvercommitLogger:
    """Logs a warning whenever the excess of an overcommitted node increases."""

    def __init__(self, cluster_cache: ClusterCache, log: Log) -> None:
        self._nodes = cluster_cache.nodes
        self._log = log
        self._amounts: dict[str, ResourcePair[int]] = {}

    def handle_node_change(self, node_name: str) -> None:
        """Compare the node's excess with that of the previous call."""
        previous_amount = self._amounts.pop(node_name, ZERO)
        node_state = self._nodes.get(node_name)
        if node_state is None or not node_state.excess.is_overcommit:
            return
        excess = node_state.excess
        self._amounts[node_name] = excess.amount
        if not fits_within(excess.amount, previous_amount):
            self._log.write_event(
                "WARNING", "registry.oversold", format_oversold_node(node_name, excess), node=node_name
            )
