"""Allows one rebalance at a time in a namespace. Two runs could each evict --max-unavailable pods at once."""

import asyncio
from contextlib import suppress
from itertools import count
from uuid import uuid4

from capacity_agent.core.errors import RefusedError, UnavailableError
from capacity_agent.core.model.rebalance_state import LEASE_ANNOTATION
from capacity_agent.core.model.slot_settings import SlotRecords
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.slot_records import read_slot_records, renew_rebalance_lease

_RENEW_INTERVAL_SECONDS = 2.0
_EXPIRY_SECONDS = 5.0


class RebalanceLease:
    """LEASE_ANNOTATION has RUN_ID/SEQUENCE. It expires when it stops changing, so no clocks are compared."""

    def __init__(self, api: KubeClient, namespace: str) -> None:
        self._api = api
        self._namespace = namespace
        self._run_id = uuid4().hex
        self._sequence = count()

    def generate_value(self) -> str:
        """Return a new value for LEASE_ANNOTATION, which names this run as the holder."""
        return f"{self._run_id}/{next(self._sequence)}"

    async def wait_until_expired(self) -> SlotRecords:
        """Return the namespace's records once no run holds the lease. Raise RefusedError if another run renews it."""
        records = await read_slot_records(self._api, self._namespace)
        if not records.rebalance_lease:
            return records
        await asyncio.sleep(_EXPIRY_SECONDS)
        current_records = await read_slot_records(self._api, self._namespace)
        if current_records.rebalance_lease not in ("", records.rebalance_lease):
            raise RefusedError(
                f"nothing was changed, because another rebalance is running in namespace {self._namespace}; wait until "
                "it ends, or interrupt it, and run this again"
            )
        return current_records

    def check_holder(self, records: SlotRecords) -> None:
        """Raise RefusedError unless `records` shows that this run holds the lease."""
        if not records.rebalance_lease.startswith(self._run_id):
            raise RefusedError(
                f"stopped, because another rebalance or client changed the annotation {LEASE_ANNOTATION} of namespace "
                f"{self._namespace}"
            )

    async def renew_periodically(self) -> None:
        """Renew the lease until cancelled. Raise RefusedError if another run has acquired it."""
        while True:
            with suppress(UnavailableError):  # This includes status 409, for a stale resourceVersion.
                records = await read_slot_records(self._api, self._namespace)
                self.check_holder(records)
                await renew_rebalance_lease(
                    self._api, self._namespace, lease=self.generate_value(), resource_version=records.resource_version
                )
            await asyncio.sleep(_RENEW_INTERVAL_SECONDS)
