"""Finds the limits that the registry wrote, from a pod's managedFields."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from capacity_agent.core.resources.amounts import RESOURCE_NAMES, ResourcePair
from capacity_agent.kube.objects.raw_lists import decode_list
from capacity_agent.kube.objects.schema import Fields

FIELD_MANAGER = "capacity-agent"
WrittenLimits = tuple[tuple[str, ResourcePair[bool]], ...]  # for each container, the limits that the registry wrote


class _ManagedFieldsEntry(Fields, frozen=True):
    manager: str = ""
    subresource: str = ""
    fields: msgspec.Raw = msgspec.field(default=msgspec.Raw(b"{}"), name="fieldsV1")


def parse_written_limits(managed_fields: bytes) -> WrittenLimits:
    """Return the limits that FIELD_MANAGER owns. A limit that another client changed later belongs to that client."""
    if b'"resize"' not in managed_fields:
        return ()
    written_limits: list[tuple[str, ResourcePair[bool]]] = []
    for entry in decode_list(_ManagedFieldsEntry, managed_fields):
        if entry.manager != FIELD_MANAGER or entry.subresource != "resize":
            continue
        with suppress(LookupError, TypeError, AttributeError, msgspec.DecodeError):
            written_limits.extend(_parse_owned_limits(entry))
    return tuple(written_limits)


def _parse_owned_limits(entry: _ManagedFieldsEntry) -> Iterator[tuple[str, ResourcePair[bool]]]:
    spec_fields = msgspec.json.decode(entry.fields)["f:spec"]
    container_fields = spec_fields.get("f:containers", {}) | spec_fields.get("f:initContainers", {})
    for key, fields in container_fields.items():
        container_name = msgspec.json.decode(key.removeprefix("k:"))["name"]
        limits = fields.get("f:resources", {}).get("f:limits", {})
        yield container_name, ResourcePair(*(f"f:{name}" in limits for name in RESOURCE_NAMES))
