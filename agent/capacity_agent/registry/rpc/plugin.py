"""The registry's extension point, for additional gRPC methods, tables and fields of a listed worker."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from capacity_agent.core.model.worker_status import WorkerStatus
from capacity_agent.registry.auth.authorizer import Call
from capacity_agent.registry.rpc.interceptors import Services
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.storage.journal import Journal

Authorize = Callable[[Call, str, str], Awaitable[str]]  # (call, verb, resource) -> the caller's name
ReadTable = Callable[[str, type[Any]], Awaitable[dict[str, Any]]]  # (table, row type) -> rows by key


class Plugin(Protocol):
    """An extension whose lifetime is one leader term."""

    def build_handlers(self, services: Services, authorize: Authorize) -> Mapping[str, Any]:
        """Return the plugin's AdmissionService handlers, by method name."""

    def get_worker_fields(self, status: WorkerStatus, detail: bool) -> Mapping[str, Any]:
        """Return the plugin's fields of a listed worker. After a change, the plugin calls `notify_node_changed`."""

    def collect_expired(self) -> None:
        """Remove expired entries. Called twice a second, and before workers are listed."""

    def stop(self) -> None:
        """Release the plugin's resources at the end of the leader term."""


StartPlugin = Callable[[ClusterCache, Journal, ReadTable], Awaitable[Plugin]]
