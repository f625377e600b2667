"""Parses Kubernetes quantities exactly, with integer arithmetic only."""

import re
from functools import lru_cache

from capacity_agent.core.errors import InputError, quote_value
from capacity_agent.core.resources.amounts import Resource, ResourcePair

INT64_MAX = 2**63 - 1
MAX_LENGTH = 256
# Kubernetes keeps quantities to a billionth, sums them at that precision, and only then rounds up.
_NANOS_PER_UNIT = ResourcePair(10**6, 10**9)
_DECIMAL_EXPONENTS = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_BINARY_EXPONENTS = {"Ki": 10, "Mi": 20, "Gi": 30, "Ti": 40, "Pi": 50, "Ei": 60}
_QUANTITY_PATTERN = re.compile(r"([+-]?)(?=\.?[0-9])([0-9]*)\.?([0-9]*)(?:[eE]([+-]?[0-9]+)|([KMGTPE]i|[numkMGTPE]?))")


@lru_cache(maxsize=4096)
def parse_nanos(text: str, resource: Resource, saturate: bool = False) -> int:
    """Return the quantity `text` in billionths of a CPU or of a byte, rounded up.

    Raise InputError if `text` is invalid or negative, or if it overflows int64 and `saturate` is false.
    """
    match = _QUANTITY_PATTERN.fullmatch(text) if len(text) <= MAX_LENGTH else None
    if match is None:
        raise InputError(f"{quote_value(text)} is not a quantity; write it like 500m, 2, 512Mi or 1G")
    sign, integer_part, fraction, exponent, suffix = match.groups()
    digits = int(integer_part + fraction) << _BINARY_EXPONENTS.get(suffix, 0)
    if digits and sign == "-":
        raise InputError(f"{quote_value(text)} is negative; an amount must be zero or more")
    power = (int(exponent) if exponent else _DECIMAL_EXPONENTS.get(suffix, 0)) + 9 - len(fraction)
    # The result is constant outside this range, so clamping bounds the cost of a huge exponent.
    power = max(-2 * MAX_LENGTH, min(power, 40))
    nanos: int = digits * 10**power if power >= 0 else -(-digits // 10**-power)
    max_nanos = INT64_MAX * _NANOS_PER_UNIT[resource]
    if nanos > max_nanos and not saturate:
        raise InputError(f"{quote_value(text)} is too large; an amount must fit in 64 bits")
    return min(nanos, max_nanos)


def round_up(nanos: int, resource: Resource) -> int:
    """Convert `nanos` to millicores or bytes, rounding up."""
    return -(-nanos // _NANOS_PER_UNIT[resource])


def parse_quantity(text: str, resource: Resource) -> int:
    """Return the quantity `text` in millicores or bytes, rounded up as in Kubernetes."""
    return round_up(parse_nanos(text, resource), resource)
