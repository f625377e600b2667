"""Parses the slot records of a namespace from Kubernetes' JSON."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from capacity_agent.core.model.identity import MAX_WORKERS_PER_NODE
from capacity_agent.core.model.rebalance_state import LEASE_ANNOTATION, STATE_ANNOTATION, RebalanceState
from capacity_agent.core.model.slot_settings import RECORD_PREFIX, SlotRecords
from capacity_agent.kube.objects.managed_fields import FIELD_MANAGER
from capacity_agent.kube.objects.raw_lists import decode_list
from capacity_agent.kube.objects.schema import Fields, KubeObject

_COUNT_PATTERN = re.compile(r"[1-9][0-9]{0,3}")


class _Metadata(Fields, frozen=True):
    annotations: object = None


class _Namespace(Fields, frozen=True):
    metadata: _Metadata = _Metadata()


def parse_slot_records(item: KubeObject, data: bytes | msgspec.Raw) -> SlotRecords:
    """Parse the `slots.capacity-agent/` annotations of a Namespace. Injection accepts the same values."""
    counts = {}
    invalid_values = {}
    annotations = msgspec.json.decode(data, type=_Namespace).metadata.annotations
    if not isinstance(annotations, dict):
        annotations = {}
    for name, value in annotations.items():
        if not name.startswith(RECORD_PREFIX):
            continue
        key = name.removeprefix(RECORD_PREFIX)
        text = str(value)
        if _COUNT_PATTERN.fullmatch(text) and int(text) <= MAX_WORKERS_PER_NODE:
            counts[key] = int(text)
        else:
            invalid_values[key] = text
    foreign_fields = _list_foreign_annotation_fields(item) if counts else set()
    return SlotRecords(
        counts=counts,
        invalid_values=invalid_values,
        resource_version=item.metadata.resource_version,
        edited_keys=frozenset(key for key in counts if f"f:{RECORD_PREFIX}{key}" in foreign_fields),
        rebalance=_parse_rebalance_state(str(annotations.get(STATE_ANNOTATION, ""))),
        rebalance_lease=str(annotations.get(LEASE_ANNOTATION, "")),
    )


def _list_foreign_annotation_fields(item: KubeObject) -> set[str]:
    """Return the managedFields key of each annotation whose value another client than FIELD_MANAGER has set."""
    own_fields: set[str] = set()
    foreign_fields: set[str] = set()
    for entry in decode_list(dict[str, Any], item.metadata.managed_fields):
        fields = own_fields if entry.get("manager") == FIELD_MANAGER else foreign_fields
        with suppress(LookupError, TypeError):
            fields.update(entry["fieldsV1"]["f:metadata"]["f:annotations"])
    return foreign_fields - own_fields


def _parse_rebalance_state(text: str) -> RebalanceState | None:
    """Return the state in `text`, or None if it is empty or malformed. The next rebalance overwrites it."""
    try:
        return msgspec.json.decode(text, type=RebalanceState)
    except msgspec.DecodeError, RecursionError:
        return None
