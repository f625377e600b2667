"""What `rebalance` stores on a namespace while it runs, so that an interrupted run can be resumed."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct

from capacity_agent.core.model.identity import MAX_WORKERS_PER_NODE

STATE_ANNOTATION = "rebalance.capacity-agent/state"
LEASE_ANNOTATION = "rebalance.capacity-agent/lease"
_UID_PREFIX_LENGTH = 8  # Annotations are limited to 256 KiB in total, which then holds over 25,000 pods.
_SlotCount = Annotated[int, Meta(ge=1, le=MAX_WORKERS_PER_NODE)]


class WorkloadState(Struct, frozen=True):
    """A workload's new slot count, and its availability when the rebalance began."""

    slot_count: _SlotCount
    running_count: int
    ready_count: int


class RebalanceState(Struct, frozen=True):
    """The value of STATE_ANNOTATION."""

    workloads: dict[str, WorkloadState] = {}  # By KIND/NAME. Only workloads whose pods may be evicted.
    # For each slot count, the space-separated UID prefixes of the pods that have it but whose cap does not show it.
    pods: dict[_SlotCount, str] = {}

    def index_pod_counts(self) -> dict[str, int]:
        """Return the stored slot count of each pod, by UID prefix."""
        return {prefix: slot_count for slot_count, prefixes in self.pods.items() for prefix in prefixes.split()}


def get_uid_prefix(uid: str) -> str:
    """Return the part of `uid` that RebalanceState stores."""
    return uid[:_UID_PREFIX_LENGTH]


def encode_pod_counts(counts_by_uid: Mapping[str, int]) -> dict[int, str]:
    """Return the value of `RebalanceState.pods` for `counts_by_uid`."""
    prefixes = defaultdict(list)
    for uid, slot_count in counts_by_uid.items():
        prefixes[slot_count].append(get_uid_prefix(uid))
    return {slot_count: " ".join(sorted(values)) for slot_count, values in prefixes.items()}
