"""The slot counts that a namespace records, and what a pod's metadata says about its slot."""

from collections.abc import Mapping

from msgspec import Struct

lazy from capacity_agent.core.model.rebalance_state import RebalanceState

RECORD_PREFIX = "slots.capacity-agent/"
# The key of pods that select no particular nodes. No workload's name contains an underscore.
ALL_NODES_KEY = "nodes_all"


class SlotRecords(Struct, frozen=True):
    """The `slots.capacity-agent/KEY` annotations of one namespace, by KEY."""

    counts: Mapping[str, int] = {}
    invalid_values: Mapping[str, str] = {}  # Not a whole number from 1 to MAX_WORKERS_PER_NODE.
    resource_version: str = ""  # Empty: the namespace was not read.
    edited_keys: frozenset[str] = frozenset()  # The records that another client wrote last.
    rebalance: "RebalanceState | None" = None  # noqa: UP037 - msgspec would resolve the lazy import.
    rebalance_lease: str = ""  # Changes while a rebalance is running.


NO_SLOT_RECORDS = SlotRecords()


class SlotSettings(Struct, frozen=True, gc=False):
    """How one pod is related to the records, and to the scheduler's cap on slots."""

    workload_key: str = ""  # The record of its workload. Empty for a pod without a controller.
    node_group_key: str = ""  # The record of pods with the same node selection. Empty for a pinned pod.
    cap: int = 0  # The count that the scheduler enforces for this pod. 0: no cap.
    accepts_cap: bool = False  # Injection would give a replacement pod the recorded cap.
    has_other_hard_spread: bool = False  # It has a DoNotSchedule constraint on another key than the hostname.
    overcommits: bool = False  # The annotation capacity-agent/on-full is "overcommit".
    is_opted_out: bool = False  # The label capacity-agent/inject is "false".
    is_pinned: bool = False  # Its spec names its node, so a replacement would return there.
    is_leader_worker_set_member: bool = False  # Deleting it would restart its whole group.


NO_SLOT_SETTINGS = SlotSettings()
