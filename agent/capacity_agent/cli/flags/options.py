"""The typed options of each command. A field has the name of its flag, which `definitions` defines.

An unset flag without a default is False for a switch, empty for text and for a repeatable flag, and otherwise None.
"""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from capacity_agent.core.errors import UsageError
from capacity_agent.core.model.selector import Selector
from capacity_agent.core.model.sidecar_settings import PolicySettings
from capacity_agent.core.resources.amounts import ResourcePair
lazy from capacity_agent.core.model.export_files import ExportFile

OutputFormat = Literal["table", "wide", "json"]
LogFormat = Literal["auto", "json", "text"]


class RuleOptions(PolicySettings, frozen=True, kw_only=True):
    """The flags that configure the allocation rule."""

    container: str
    explicit_flags: frozenset[str]  # The fields that a flag or its variable set, even to the default value.


class ReadingOptions(Struct, frozen=True, kw_only=True):
    """The flags that say where the worker's identity and resources are read."""

    observe: bool
    root: str
    host_cgroup: str
    node_name: str | None
    worker_name: str | None


class ClientOptions(Struct, frozen=True, kw_only=True):
    """The flags for connecting to the registry."""

    registry: tuple[str, ...] | None
    tls_ca: str
    tls_server_name: str
    token_file: str
    client_cert: str
    client_key: str
    timeout: float | None


class ClusterSourceOptions(Struct, frozen=True, kw_only=True):
    """The flags that select a cluster or a dump, and its workers."""

    selector: tuple[Selector, ...]
    kubeconfig: str
    context: str
    cluster: tuple[str, ...]
    namespace: str
    explicit_flags: frozenset[str]


class AuditOptions(Struct, frozen=True, kw_only=True):
    """The options of `audit`."""

    source: ClusterSourceOptions
    rule: RuleOptions
    output: OutputFormat


class ExplainOptions(Struct, frozen=True, kw_only=True):
    """The options of `explain`."""

    pod: str | None
    source: ClusterSourceOptions
    rule: RuleOptions
    readings: ReadingOptions
    client: ClientOptions
    output: OutputFormat


class RebalanceOptions(Struct, frozen=True, kw_only=True):
    """The options of `rebalance`."""

    workload: str | None
    namespace: str
    workers_per_node: int | None
    max_unavailable: int | None
    disable_eviction: bool
    dry_run: bool
    yes: bool
    timeout: float | None
    selector: tuple[Selector, ...]
    kubeconfig: str
    context: str
    output: OutputFormat


class StatusOptions(Struct, frozen=True, kw_only=True):
    """The options of `status`."""

    node: str | None
    watch: bool
    client: ClientOptions
    output: OutputFormat


class RunOptions(Struct, frozen=True, kw_only=True):
    """The options of `run`."""

    local: bool
    health_listen: str | None
    limited: ResourcePair[bool] | None
    export_files: tuple["ExportFile", ...] | None  # noqa: UP037 - msgspec would resolve the lazy import.
    export_originals: str
    status_file: str
    state_dir: str
    termination_log: str
    poll_interval: float
    keepalive: float
    rule: RuleOptions
    readings: ReadingOptions
    client: ClientOptions
    log_format: LogFormat
    usage_error: UsageError | None  # The first error of a tolerant parse. An invalid flag has its default value.


class RegistryOptions(Struct, frozen=True, kw_only=True):
    """The options of `registry`."""

    listen: str
    health_listen: str | None
    metrics_listen: str | None
    database: str
    lease: float
    no_cluster: bool
    no_replace: bool
    grace_period: float
    watch_timeout: float
    selector: tuple[Selector, ...]
    kubeconfig: str
    context: str
    tls_cert: str
    tls_key: str
    audience: str
    publish_ca: str
    tls_secret: str | None
    tls_lifetime: float
    worker_token_file: str
    operator_token_file: str
    client_ca: str
    operator_name: tuple[str, ...]
    default_cpu: str
    default_memory: str
    max_bookings: int
    quota: tuple[str, ...]
    quota_window: float
    log_format: LogFormat


class BookOptions(Struct, frozen=True, kw_only=True):
    """The options of `book`."""

    id: str
    cpu: str
    memory: str
    worker: str | None
    tenant: str
    start: str
    duration: float | None
    period: float | None
    client: ClientOptions
    output: OutputFormat


class ReleaseOptions(Struct, frozen=True, kw_only=True):
    """The options of `release`."""

    id: str
    client: ClientOptions
    output: OutputFormat


class CompletionOptions(Struct, frozen=True, kw_only=True):
    """The options of `completion`."""

    shell: str


type CommandOptions = (
    AuditOptions
    | ExplainOptions
    | RebalanceOptions
    | StatusOptions
    | RunOptions
    | RegistryOptions
    | BookOptions
    | ReleaseOptions
    | CompletionOptions
)

_NESTED_TYPES: dict[str, type[Struct]] = {
    "rule": RuleOptions,
    "readings": ReadingOptions,
    "client": ClientOptions,
    "source": ClusterSourceOptions,
}


def build_options[T: Struct](options_type: type[T], values: Mapping[str, object]) -> T:
    """Build `options_type` and its nested structs from `values`, which is keyed by field name."""
    fields: dict[str, object] = {}
    for name in options_type.__struct_fields__:
        nested_type = _NESTED_TYPES.get(name)
        fields[name] = build_options(nested_type, values) if nested_type else values[name]
    return options_type(**fields)
