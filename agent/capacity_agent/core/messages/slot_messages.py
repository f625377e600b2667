"""The messages that explain a slot count, and what to do when no slot is free."""

from functools import lru_cache

from capacity_agent.core.errors import quote_value
from capacity_agent.core.formatting import format_count
from capacity_agent.core.model.identity import MAX_WORKERS_PER_NODE
from capacity_agent.core.model.pods import Workload
from capacity_agent.core.model.slot_settings import RECORD_PREFIX
from capacity_agent.core.model.workload_spec import REPLACEABLE_KINDS


def format_slots_per_node(slot_count: int) -> str:
    """Return a phrase such as "8 slots per node"."""
    return f"{format_count(slot_count, 'slot')} per node"


def format_derivation(pod_count: int, surge: int, node_count: int) -> str:
    """Return what a count was derived from, such as "2 pods and 1 surge slot on 1 node"."""
    surge_text = f" and {format_count(surge, 'surge slot')}" if surge else ""
    return f"{format_count(pod_count, 'pod')}{surge_text} on {format_count(node_count, 'node')}"


@lru_cache(maxsize=1024)
def format_full_remedy(namespace: str, workload: Workload | None) -> str:
    """Return the ways to start a pod of `workload` for which no node has a free slot."""
    target = ""
    if workload and workload.kind in REPLACEABLE_KINDS:
        target = f" {workload.kind.lower()}/{workload.name}"
    return (
        f"add a node; or run `capacity-agent rebalance -n {namespace}{target}`, which evicts a few pods at a time to "
        "make the slots smaller; or set the annotation capacity-agent/on-full: overcommit, which lets shares exceed "
        "the node. The annotation capacity-agent/workers-per-node sets a minimum slot count"
    )


def format_unschedulable(namespace: str, workload: Workload | None, slot_count: int) -> str:
    """Return the cause and the remedy for a pod of `workload` that its cap of `slot_count` makes unschedulable."""
    cause = f"no node on which the pod can run has a free slot ({format_slots_per_node(slot_count)})"
    return f"{cause}. Fix: {format_full_remedy(namespace, workload)}"


def format_invalid_record(namespace: str, key: str, value: str) -> str:
    """Return the warning for a record whose `value` is no valid slot count."""
    return (
        f"invalid value {quote_value(value)} in the annotation {RECORD_PREFIX}{key} of namespace {namespace}: expected "
        f"a whole number from 1 to {MAX_WORKERS_PER_NODE}. The annotation is ignored until it is corrected or removed"
    )
