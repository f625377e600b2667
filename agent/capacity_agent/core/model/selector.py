"""Label selectors, in kubectl's syntax."""

import re
from collections.abc import Mapping

from msgspec import Struct

from capacity_agent.core.errors import InputError, quote_value

DEFAULT_SELECTOR = "capacity-agent/worker=true"
_KEY = r"[A-Za-z0-9][\w./-]*"
_VALUE = r"[\w.-]*"
_REQUIREMENT = re.compile(
    rf"\s*(?:(?P<absent>!)\s*(?P<absent_key>{_KEY})|(?P<key>{_KEY})"
    rf"(?:\s*(?P<op>==|!=|=)\s*(?P<value>{_VALUE})|\s+(?P<set_op>in|notin)\s*\((?P<values>[\w.,\s-]+)\))?)"
    r"\s*(?:,(?!\s*$)|$)",
    re.ASCII,
)


class Requirement(Struct, frozen=True):
    """One comma-separated term of a selector. `must_match` is false for `!`, `!=` and `notin`."""

    key: str
    values: frozenset[str] | None  # None: any value
    must_match: bool


class Selector(Struct, frozen=True):
    """A label selector's text and its parsed requirements."""

    text: str
    requirements: tuple[Requirement, ...]

    def matches(self, labels: Mapping[str, object]) -> bool:
        """Return whether `labels` satisfy every requirement."""
        return all(
            (
                requirement.key in labels
                and (requirement.values is None or labels[requirement.key] in requirement.values)
            )
            == requirement.must_match
            for requirement in self.requirements
        )


def parse_selector(text: str) -> Selector:
    """Parse a label selector. Raise InputError if `text` is empty or invalid."""
    requirements: list[Requirement] = []
    position = 0
    while position < len(text) or not requirements:
        match = _REQUIREMENT.match(text, position)
        if match is None:
            raise InputError(
                f"{quote_value(text)} is not a label selector; write it like app=worker or 'tier in (a,b)'"
            )
        values_text = match["value"] if match["op"] else match["values"]
        values = None if values_text is None else frozenset(value.strip() for value in values_text.split(","))
        negated = match["absent"] or match["op"] == "!=" or match["set_op"] == "notin"
        requirements.append(Requirement(match["absent_key"] or match["key"], values, not negated))
        position = match.end()
    return Selector(text, tuple(requirements))
