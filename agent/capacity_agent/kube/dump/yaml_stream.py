"""Parses YAML into plain values, built from libyaml's events.

PyYAML's loaders are several times slower, overflow the C stack on deep nesting, and infer scalar types. Here every
scalar but null stays a string, so `cpu: 0.1` is never a float and the label `true` is never a boolean.
"""

import io
from collections.abc import Callable, Iterator
from itertools import islice

import msgspec
import yaml

from capacity_agent.core.errors import InputError, quote_value
from capacity_agent.kube.yaml_limits import AliasBudget, parse_events

_NULLS = frozenset(("", "~", "null", "Null", "NULL"))


def parse_yaml_values(data: bytes, get_first_line_number: Callable[[], int], budget: AliasBudget) -> Iterator[object]:
    """Yield each YAML document of `data`. `get_first_line_number` returns the line of `data` in its file."""
    try:
        yield from _build_values(data, budget)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", "")
        location = ""
        if mark:
            line = next(islice(io.BytesIO(data), mark.line, None), b"").decode(errors="replace").strip()
            location = f" at line {mark.line + get_first_line_number()}"
            if line:
                location += f": {quote_value(line, 100)}"
        raise InputError(f"is cut off, or is neither JSON nor YAML ({problem}{location})") from None


def _build_values(data: bytes, budget: AliasBudget) -> Iterator[object]:
    members: list[object] = []
    parents: list[tuple[list[object], str | None]] = []
    anchors: dict[str, object] = {}
    for event in parse_events(data, budget):
        kind = type(event)
        if kind is yaml.ScalarEvent:
            members.append(None if event.value in _NULLS and not event.style else event.value)
            if event.anchor:
                anchors[event.anchor] = members[-1]
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            parents.append((members, event.anchor))
            members = []
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            value = members if kind is yaml.SequenceEndEvent else _build_mapping(members)
            members, anchor = parents.pop()
            # A list's items are encoded as they end, because Python objects take many times the text's size.
            is_item = len(parents) == 2 and parents[1][0][-1:] == ["items"]
            members.append(msgspec.Raw(msgspec.json.encode(value)) if is_item else value)
            if anchor:
                anchors[anchor] = value
        elif kind is yaml.AliasEvent:
            members.append(anchors[event.anchor])
        elif kind is yaml.DocumentEndEvent:
            yield members.pop()


def _build_mapping(members: list[object]) -> dict[str, object]:
    mapping = dict(zip(map(str, members[::2]), members[1::2], strict=True))
    if 2 * len(mapping) < len(members):
        raise InputError("repeats a key in one mapping; put a line of --- between documents")
    merged = mapping.pop("<<", None)
    if merged:
        for source in merged if isinstance(merged, list) else [merged]:
            if isinstance(source, dict):
                mapping |= {key: value for key, value in source.items() if key not in mapping}
    return mapping
