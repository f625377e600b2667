"""Max-min fair allocation under overlapping limits, such as nested cgroups and cpusets.

`node_allocation.allocate_capacity` handles a single limit, with requests and caps, which are not supported here.
"""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush


class SharedLimit:
    """A limit on the total capacity of a set of workers."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.allocated = 0  # to fixed shares, and to workers whose bottleneck is another limit
        self.sharing_worker_count = 0  # the number of workers that share the remainder

    @property
    def shareable_capacity(self) -> int:
        """The part of the limit that is not allocated yet."""
        return max(0, self.limit - self.allocated)

    @property
    def fair_share(self) -> int:
        """The shareable capacity per sharing worker, or 0 if there is none."""
        return self.shareable_capacity // self.sharing_worker_count if self.sharing_worker_count else 0


def allocate_max_min_fair(workers: Sequence[tuple[int | None, Sequence[SharedLimit]]]) -> dict[int, SharedLimit]:
    """Allocate by progressive filling, and return the bottleneck limit of each sharing worker by its index.

    Each entry of `workers` is a fixed share, or None for a sharing worker, and the limits that apply to the worker.
    All shares grow equally until a limit is saturated. That limit and its workers' shares then stay constant.
    """
    worker_indexes = _attach_workers(workers)
    queue = [(limit.fair_share, order, limit) for order, limit in enumerate(worker_indexes)]
    heapify(queue)
    bottlenecks: dict[int, SharedLimit] = {}
    while queue:
        fair_share, order, bottleneck = heappop(queue)
        if bottleneck.sharing_worker_count and bottleneck.fair_share > fair_share:
            # The entry is stale: some of this limit's workers have since reached another bottleneck.
            heappush(queue, (bottleneck.fair_share, order, bottleneck))
            continue
        for index in worker_indexes[bottleneck]:
            if index in bottlenecks:
                continue
            bottlenecks[index] = bottleneck
            for limit in workers[index][1]:
                if limit is not bottleneck:
                    limit.allocated += fair_share
                    limit.sharing_worker_count -= 1
    return bottlenecks


def _attach_workers(workers: Sequence[tuple[int | None, Sequence[SharedLimit]]]) -> dict[SharedLimit, list[int]]:
    """Count each worker in its limits, and return the indexes of the sharing workers of each limit."""
    worker_indexes: dict[SharedLimit, list[int]] = {}
    for index, (fixed_share, limits) in enumerate(workers):
        for limit in limits:
            if fixed_share is None:
                limit.sharing_worker_count += 1
                worker_indexes.setdefault(limit, []).append(index)
            else:
                limit.allocated += fixed_share
    return worker_indexes
