"""Cpusets in the kernel's list format, and as bit masks with one bit for each CPU."""

import re
from functools import lru_cache

_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")  # Linux has at most 8,192 CPUs.


@lru_cache(maxsize=2048)
def parse_cpu_mask(cpu_list: str) -> int:
    """Return the bit mask of a list such as "0-3,8", or 0 if `cpu_list` is invalid."""
    mask = 0
    for cpu_range in cpu_list.split(","):
        match = _RANGE.fullmatch(cpu_range)
        if match is None:
            return 0
        first_cpu = int(match[1])
        last_cpu = int(match[2] or match[1])
        if last_cpu < first_cpu:
            return 0
        mask |= (2 << last_cpu) - (1 << first_cpu)
    return mask


def count_millicores(mask: int) -> int:
    """Return the capacity of the CPUs in `mask`, in millicores."""
    return mask.bit_count() * 1000


@lru_cache(maxsize=64)
def find_enclosing_masks(masks: frozenset[int]) -> dict[int, list[int]]:
    """Map each of `masks` to its supersets: itself, larger masks, and the union of the masks that overlap it."""
    unions: list[int] = []
    for mask in masks:
        merged_mask = mask | sum(union for union in unions if union & mask)
        unions = [union for union in unions if not union & mask] + [merged_mask]
    candidates = sorted(masks.union(unions))
    return {mask: [other for other in candidates if mask & other == mask] for mask in masks}
