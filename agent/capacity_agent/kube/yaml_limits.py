"""Limits on the nesting depth and the alias expansion of YAML, checked on the parser's events."""

from collections.abc import Iterator
from typing import Any

import msgspec
lazy import yaml

from capacity_agent.core.errors import InputError

MAX_DEPTH = 200


class AliasLimitError(InputError):
    """Aliases exceed their budget. The message continues a sentence that starts with the file's name."""


class AliasBudget(msgspec.Struct):
    """Limits on what all aliases of one input expand to. Bytes are those of the equivalent JSON."""

    max_values: int = 10_000_000
    max_bytes: int = 128 << 20
    value_count: int = 0
    byte_count: int = 0

    def charge_alias(self, *, value_count: int, byte_count: int, line_number: int) -> None:
        """Add one alias to the totals. Raise AliasLimitError if a total exceeds its limit."""
        self.value_count += value_count
        self.byte_count += byte_count
        if self.value_count > self.max_values or self.byte_count > self.max_bytes:
            raise AliasLimitError(
                f"has an alias that expands too far, at line {line_number}: "
                f"the limit for all aliases is {self.max_values:,} values and {self.max_bytes >> 20} MiB"
            )


class _SizeTracker(msgspec.Struct):
    """Tracks the expanded size of each anchor, as a value count and a byte count."""

    anchor_sizes: dict[str, tuple[int, int]] = msgspec.field(default_factory=dict)
    open_collections: list[tuple[str | None, int, int]] = msgspec.field(default_factory=list)
    open_anchor_count: int = 0
    value_count: int = 0
    byte_count: int = 0

    def add_scalar(self, event: Any) -> None:
        scalar_bytes = len(msgspec.json.encode(event.value)) + 1
        self.value_count += 1
        self.byte_count += scalar_bytes
        if event.anchor:
            self.anchor_sizes[event.anchor] = 1, scalar_bytes

    def start_collection(self, anchor: str | None) -> None:
        if len(self.open_collections) > MAX_DEPTH:
            raise RecursionError
        self.open_collections.append((anchor, self.value_count, self.byte_count))
        if anchor:
            self.open_anchor_count += 1
            self.anchor_sizes.pop(anchor, None)

    def end_collection(self) -> None:
        anchor, start_value_count, start_byte_count = self.open_collections.pop()
        self.value_count += 1
        self.byte_count += len("{},")
        if anchor:
            self.open_anchor_count -= 1
            self.anchor_sizes[anchor] = self.value_count - start_value_count, self.byte_count - start_byte_count

    def add_alias(self, event: Any, budget: AliasBudget) -> None:
        line_number = event.start_mark.line + 1
        if event.anchor not in self.anchor_sizes:
            raise InputError(f"has an undefined or recursive alias at line {line_number}")
        alias_values, alias_bytes = self.anchor_sizes[event.anchor]
        budget.charge_alias(value_count=alias_values, byte_count=alias_bytes, line_number=line_number)
        self.value_count += alias_values
        self.byte_count += alias_bytes


def parse_events(data: bytes, budget: AliasBudget) -> Iterator[Any]:
    """Yield the YAML events of `data`, and charge each alias to `budget` before yielding it.

    Raise InputError for an undefined or recursive alias, and RecursionError for nesting deeper than MAX_DEPTH.
    """
    tracker = _SizeTracker()
    events: Iterator[Any] = iter(yaml.CBaseLoader(data).get_event, None)
    for event in events:
        kind = type(event)
        if kind is yaml.ScalarEvent:
            if tracker.open_anchor_count or event.anchor:
                tracker.add_scalar(event)
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            tracker.start_collection(event.anchor)
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            tracker.end_collection()
        elif kind is yaml.AliasEvent:
            tracker.add_alias(event, budget)
        yield event
