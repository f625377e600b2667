"""Reads and writes the slot counts in the annotations of a namespace."""

from collections.abc import Mapping
from urllib.parse import quote

import msgspec

from capacity_agent.core.model.rebalance_state import LEASE_ANNOTATION, STATE_ANNOTATION, RebalanceState
from capacity_agent.core.model.slot_settings import RECORD_PREFIX, SlotRecords
from capacity_agent.kube.client.api_client import MERGE, KubeClient
from capacity_agent.kube.objects.namespaces import parse_slot_records
from capacity_agent.kube.objects.schema import decode_object


async def read_slot_records(api: KubeClient, namespace: str) -> SlotRecords:
    """Return the records of `namespace`."""
    response = await api.send("GET", f"/api/v1/namespaces/{quote(namespace, '')}")
    return parse_slot_records(api.decode_response(decode_object, response), response)


async def write_slot_records(
    api: KubeClient, namespace: str, *, counts: Mapping[str, int], resource_version: str
) -> None:
    """Set the record of each key in `counts`. Raise an ApiError with status 409 if `resource_version` is stale."""
    await _patch_namespace(api, namespace, {"resourceVersion": resource_version, "annotations": _encode_counts(counts)})


async def begin_rebalance(
    api: KubeClient,
    namespace: str,
    *,
    counts: Mapping[str, int],
    state: RebalanceState,
    lease: str,
    resource_version: str,
) -> None:
    """Like `write_slot_records`, and store `state` and `lease` in the same patch."""
    annotations = _encode_counts(counts) | {
        STATE_ANNOTATION: msgspec.json.encode(state).decode(),
        LEASE_ANNOTATION: lease,
    }
    await _patch_namespace(api, namespace, {"resourceVersion": resource_version, "annotations": annotations})


async def renew_rebalance_lease(api: KubeClient, namespace: str, *, lease: str, resource_version: str) -> None:
    """Store `lease`. Raise an ApiError with status 409 if `resource_version` is stale."""
    annotations = {LEASE_ANNOTATION: lease}
    await _patch_namespace(api, namespace, {"resourceVersion": resource_version, "annotations": annotations})


async def end_rebalance(api: KubeClient, namespace: str) -> None:
    """Remove the state and the lease that `begin_rebalance` stored."""
    await _patch_namespace(api, namespace, {"annotations": {STATE_ANNOTATION: None, LEASE_ANNOTATION: None}})


def _encode_counts(counts: Mapping[str, int]) -> dict[str, str]:
    return {RECORD_PREFIX + key: str(count) for key, count in counts.items()}


async def _patch_namespace(api: KubeClient, namespace: str, metadata: Mapping[str, object]) -> None:
    path = f"/api/v1/namespaces/{quote(namespace, '')}?fieldManager=capacity-agent"
    await api.send("PATCH", path, body={"metadata": metadata}, content_type=MERGE, max_retries=0)
