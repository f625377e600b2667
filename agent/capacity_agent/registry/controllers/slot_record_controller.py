"""Records slot counts as annotations of their namespace, where injection reads them."""

from capacity_agent.core.errors import CapacityError
from capacity_agent.core.messages.slot_messages import format_invalid_record, format_slots_per_node
from capacity_agent.core.model.slot_settings import RECORD_PREFIX, SlotRecords
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.errors import ApiError, DeniedError
from capacity_agent.kube.client.slot_records import write_slot_records
from capacity_agent.registry.controllers.denials import is_transient_denial
from capacity_agent.registry.controllers.work_queue import WorkQueue
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.slots.namespace_state import NamespaceState
from capacity_agent.telemetry.log import Log

MAX_CONCURRENT_WRITES = 4
_WATCH_DELAY_SECONDS = 0.2  # The time for a write to come back through the watch.
_PERMISSION_RETRY_SECONDS = 60


class SlotRecordController:
    """Writes a missing record, or raises one to workers-per-node. The queue's keys are namespaces."""

    def __init__(self, api: KubeClient, cluster_cache: ClusterCache, log: Log) -> None:
        self._api = api
        self._slots = cluster_cache.slots
        self._log = log
        self._queue: WorkQueue[str] = WorkQueue(
            name="the slot recorder", reconcile=self._reconcile_namespace, worker_count=MAX_CONCURRENT_WRITES, log=log
        )
        self._slots.subscribe(self._handle_evaluation)

    async def run(self) -> None:
        """Write records until cancelled."""
        await self._queue.run()

    def _handle_evaluation(self, state: NamespaceState) -> None:
        self._log_invalid_records(state.name, state.records)
        # Without a resourceVersion, the registry cannot see the namespace, and could overwrite a record.
        if state.slots and state.records.resource_version and state.slots.record_updates:
            self._queue.add(state.name)

    def _log_invalid_records(self, namespace: str, records: SlotRecords) -> None:
        for key, value in records.invalid_values.items():
            if self._log.should_log((namespace, key, value), 3600):
                message = format_invalid_record(namespace, key, value)
                self._log.write_event("WARNING", "registry.slots", message, namespace=namespace)

    async def _reconcile_namespace(self, namespace: str) -> float | None:
        state = self._slots.active_namespaces.get(namespace)
        if state is None or state.slots is None or not state.slots.record_updates:
            return None
        slots = state.slots
        counts = {key: group.slot_count for key, group in slots.record_updates.items()}
        try:
            await write_slot_records(
                self._api, namespace, counts=counts, resource_version=slots.records.resource_version
            )
        except CapacityError as error:
            return self._handle_failure(namespace, error)
        for key, group in slots.record_updates.items():
            message = f"recorded {format_slots_per_node(group.slot_count)} in the annotation {RECORD_PREFIX}{key}"
            if derivation := state.get_derivation(group):
                message += f": {derivation}"
            self._log.write_event("INFO", "registry.slots", message, namespace=namespace)
        return _WATCH_DELAY_SECONDS

    def _handle_failure(self, namespace: str, error: CapacityError) -> float:
        """Return the seconds until the next attempt, or raise `error` for the queue to back off."""
        if isinstance(error, ApiError) and error.status == 409:
            return _WATCH_DELAY_SECONDS
        if isinstance(error, DeniedError) and error.status == 403 and not is_transient_denial(error):
            if self._log.should_log("patch namespaces", 3600):
                message = f"without `patch` on namespaces, the scheduler enforces only counts that you record: {error}"
                self._log.write_event("WARNING", "registry.permission", message)
            return _PERMISSION_RETRY_SECONDS
        if self._log.should_log("registry.slots", 60):
            message = f"the slot counts of namespace {namespace} were not recorded: {error}"
            self._log.write_event("WARNING", "registry.slots", message, namespace=namespace)
        raise error
