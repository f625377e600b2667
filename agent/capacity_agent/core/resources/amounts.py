"""CPU and memory amounts: arithmetic and formatting."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import NamedTuple


class Resource(IntEnum):
    """A resource type, which is also its index in a ResourcePair."""

    CPU = 0
    MEMORY = 1


CPU = Resource.CPU
MEMORY = Resource.MEMORY
RESOURCES = (CPU, MEMORY)


class ResourcePair[T](NamedTuple):
    """One value for each resource. Amounts are millicores and bytes."""

    cpu: T
    memory: T

    def with_value(self, resource: Resource, value: T) -> ResourcePair[T]:
        """Return a copy in which `resource` has `value`."""
        return ResourcePair(value, self.memory) if resource is CPU else ResourcePair(self.cpu, value)


RESOURCE_NAMES = ResourcePair("cpu", "memory")
RESOURCE_LABELS = ResourcePair("CPU", "memory")
RESOURCE_UNITS = ResourcePair("millicores", "bytes")
ZERO = ResourcePair(0, 0)
NO_RESOURCES = ResourcePair(False, False)
UNSET: ResourcePair[int | None] = ResourcePair(None, None)
_BINARY_UNITS = [(1 << 10 * power, f"{letter}i") for power, letter in enumerate("KMGTPE", 1)][::-1]


def map_resources[T](function: Callable[[Resource], T]) -> ResourcePair[T]:
    """Return the results of calling `function` for CPU and for memory."""
    return ResourcePair(function(CPU), function(MEMORY))


def sum_resources(pairs: Iterable[tuple[int, int]]) -> ResourcePair[int]:
    """Return the sum of `pairs` for each resource."""
    cpu = memory = 0
    for pair in pairs:
        cpu += pair[0]
        memory += pair[1]
    return ResourcePair(cpu, memory)


def min_resources(first: ResourcePair[int], second: ResourcePair[int]) -> ResourcePair[int]:
    """Return the minimum of `first` and `second` for each resource."""
    return ResourcePair(min(first[0], second[0]), min(first[1], second[1]))


def subtract_resources(first: ResourcePair[int], second: ResourcePair[int]) -> ResourcePair[int]:
    """Return `first` minus `second` for each resource. The result may be negative."""
    return ResourcePair(first[0] - second[0], first[1] - second[1])


def fits_within(amount: ResourcePair[int], capacity: ResourcePair[int]) -> bool:
    """Return whether `amount` is at most `capacity` in both resources."""
    return amount[0] <= capacity[0] and amount[1] <= capacity[1]


def min_optional(*values: int | None) -> int | None:
    """Return the minimum of the `values` that are not None, or None if there are none."""
    return min((value for value in values if value is not None), default=None)


def format_quantity(resource: Resource, amount: int) -> str:
    """Return `amount` for display, such as "938m" or "3.45Gi". Memory is rounded to two decimals."""
    if resource is CPU:
        return f"{amount}m"
    for size, unit in _BINARY_UNITS:
        if amount >= size:
            return f"{amount / size:.2f}".rstrip("0").rstrip(".") + unit
    return str(amount)


def format_resources(amounts: ResourcePair[int]) -> str:
    """Return `amounts` for display, such as "938m CPU and 3.45Gi memory"."""
    return f"{format_quantity(CPU, amounts.cpu)} CPU and {format_quantity(MEMORY, amounts.memory)} memory"
