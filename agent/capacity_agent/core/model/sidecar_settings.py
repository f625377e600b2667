"""The sidecar's settings that are read twice: from its own flags, and from a pod's spec by the registry and `audit`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct

from capacity_agent.core.errors import CapacityError, UsageError, quote_value
from capacity_agent.core.model.decision import OnUnlimited, Policy, is_read_once, parse_on_unlimited, parse_resources
from capacity_agent.core.model.identity import MAX_WORKERS_PER_NODE
from capacity_agent.core.resources.amounts import CPU, MEMORY, NO_RESOURCES, ResourcePair
from capacity_agent.core.resources.quantity import parse_quantity

VARIABLE_PREFIX = "CAPACITY_AGENT_"
ANNOTATION_PREFIX = "capacity-agent/"
# The manifests set each of these flags' variables from the pod's annotation of the same name.
ANNOTATED_FLAGS = (
    "observe",
    "on-unlimited",
    "workers-per-node",
    "worker-rereads",
    "min-cpu",
    "min-memory",
    "set-limits",
    "export-files",
)
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def parse_boolean(text: str) -> bool:
    """Parse the value of a switch: true, yes, 1, false, no or 0, ignoring case."""
    if text.lower() not in _BOOLEANS:
        raise UsageError(f"{quote_value(text)} is not one of true, false")
    return _BOOLEANS[text.lower()]


def parse_count(text: str, *, maximum: int) -> int:
    """Parse a decimal integer from 1 to `maximum`."""
    if not (text.isascii() and text.isdigit() and len(text) < 10 and 1 <= int(text) <= maximum):
        raise UsageError(f"{quote_value(text)} is not a whole number from 1 to {maximum}")
    return int(text)


class Setting(Struct, frozen=True):
    """The parser of a flag's value, and the text of its default."""

    parse: Callable[[str], object]
    default: str = ""


# Keyed by the flag's name, with underscores.
SETTINGS = {
    "on_unlimited": Setting(parse_on_unlimited, default="divide"),
    "workers_per_node": Setting(lambda text: parse_count(text, maximum=MAX_WORKERS_PER_NODE)),
    "min_cpu": Setting(lambda text: parse_quantity(text, CPU), default="10m"),
    "min_memory": Setting(lambda text: parse_quantity(text, MEMORY), default="16Mi"),
    "once": Setting(parse_boolean),
    "export": Setting(str),
    "worker_rereads": Setting(parse_boolean),
    "set_limits": Setting(parse_resources),
    "observe": Setting(parse_boolean),
    "limited": Setting(parse_resources),
}


def parse_settings(texts: Mapping[str, str]) -> dict[str, Any]:
    """Parse the entries of `texts` that are in SETTINGS. An empty or invalid one gets its default, or is omitted.

    Errors are ignored, because the sidecar itself reports them.
    """
    values = {}
    for name, setting in SETTINGS.items():
        if setting.default:
            values[name] = setting.parse(setting.default)
        text = texts.get(name, "").strip()
        if text:
            with suppress(CapacityError):
                values[name] = setting.parse(text)
    return values


class PolicySettings(Struct, frozen=True, kw_only=True):
    """The parsed settings that determine a Policy."""

    on_unlimited: ResourcePair[OnUnlimited]
    workers_per_node: int | None = None
    min_cpu: int
    min_memory: int
    once: bool = False
    export: str = ""
    worker_rereads: bool = False
    set_limits: ResourcePair[bool] | None = None

    def build_policy(self, *, in_pod: bool) -> Policy:
        """Return the policy of a sidecar with these settings."""
        exports = bool(self.export)
        return Policy(
            on_unlimited=self.on_unlimited,
            workers_per_node=self.workers_per_node or 0,
            minimum=ResourcePair(self.min_cpu, self.min_memory),
            fixed=is_read_once(once=self.once, exports=exports, rereads=self.worker_rereads, in_pod=in_pod),
            exports=exports,
            set_limits=self.set_limits or NO_RESOURCES,
        )
