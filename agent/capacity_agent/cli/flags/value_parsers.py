"""Parses flag values. Each parser raises a CapacityError that gives the expected format."""

import re
from collections.abc import Callable
from functools import partial

from capacity_agent.core.errors import UsageError, quote_value
from capacity_agent.core.model.identity import MAX_NAME_LENGTH
from capacity_agent.core.model.sidecar_settings import parse_count

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PATTERN = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)"


def parse_address(text: str) -> str:
    """Return `text` as HOST:PORT. An empty host becomes [::]."""
    host, _, port = text.strip().rpartition(":")
    if not re.fullmatch(r"\[[\w:.%]+\]|[\w.-]*", host, re.ASCII) or ":" not in text:
        port = ""
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise UsageError(f"{quote_value(text)} is not an address; write it like registry:7510 or [::1]:7510")
    return f"{host or '[::]'}:{port}"


def parse_addresses(text: str) -> tuple[str, ...]:
    """Parse a comma-separated list of addresses."""
    return tuple(map(parse_address, text.split(",")))


def parse_seconds(text: str) -> float:
    """Return a duration such as 1h30m in seconds. A number without a unit is seconds."""
    duration = text + "s" if text[-1:].isdigit() and not re.search("[a-z]", text) else text
    total = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(_DURATION_PATTERN, duration))
    if not re.fullmatch(f"(?:{_DURATION_PATTERN}){{1,5}}", duration) or not 0.001 <= total < 1e9:
        raise UsageError(f"{quote_value(text)} is not a length of time; write it like 500ms, 30s, 5m, 1h30m or 7d")
    return total


def build_seconds_parser(minimum: str, maximum: str) -> Callable[[str], float]:
    """Return a parser of durations from `minimum` to `maximum`.

    gRPC, PostgreSQL and the kernel store timers in 32 bits of milliseconds.
    """

    def parse_bounded_seconds(text: str) -> float:
        value = parse_seconds(text)
        if not parse_seconds(minimum) <= value <= parse_seconds(maximum):
            raise UsageError(f"{quote_value(text)} is not from {minimum} to {maximum}")
        return value

    return parse_bounded_seconds


def build_count_parser(maximum: int) -> Callable[[str], int]:
    """Return a parser of integers from 1 to `maximum`."""
    return partial(parse_count, maximum=maximum)


def parse_name(text: str) -> str:
    """Return `text` if it has at most MAX_NAME_LENGTH characters, all printable."""
    if len(text) > MAX_NAME_LENGTH or not text.isprintable():
        raise UsageError(f"{quote_value(text)} is not a name of up to {MAX_NAME_LENGTH} printable characters")
    return text


def parse_namespaced_name(text: str) -> str:
    """Return `text` if it is a valid NAMESPACE/NAME."""
    if not re.fullmatch(r"[a-z0-9-]{1,63}/[a-z0-9][a-z0-9.-]{0,252}", text):
        raise UsageError(
            f"{quote_value(text)} is not a namespace and a name; write it like capacity-agent/registry-tls"
        )
    return text
