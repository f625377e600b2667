"""`registry`: builds and runs the server."""

import os
import re
from fractions import Fraction
from pathlib import Path

from capacity_agent.bookings.ledger import BookingRules
from capacity_agent.bookings.model import Size, parse_size
from capacity_agent.bookings.quota.quota import Quota
from capacity_agent.cli.flags.options import RegistryOptions
from capacity_agent.cli.process_lifecycle import ProcessLifecycle
from capacity_agent.cli.terminal import open_log
from capacity_agent.core.errors import InputError, UsageError, quote_value
from capacity_agent.core.resources.amounts import CPU, MEMORY, RESOURCE_NAMES, Resource, ResourcePair
from capacity_agent.registry.settings import ClusterSettings, Settings
lazy from capacity_agent.wire.transport import is_loopback

_PERCENT_PATTERN = r"([0-9]{1,3}(?:\.[0-9]{1,9})?)%?"


def run_registry(options: RegistryOptions, lifecycle: ProcessLifecycle) -> int:
    """Serve the registry until a signal ends the process."""
    lifecycle.set_signal_exit_code(0)  # Every acknowledged write is on disk, so no shutdown step is needed.
    settings = _build_settings(options)
    rules = _build_booking_rules(options)

    # These are not lazy imports, because `tune_process` must find them loaded to hide them from the collector.
    import uvloop
    from opentelemetry.trace import NoOpTracer

    from capacity_agent.bookings.service import create_bookings_plugin
    from capacity_agent.registry.process_tuning import tune_process
    from capacity_agent.registry.server import Registry
    from capacity_agent.registry.storage.database import Database
    from capacity_agent.telemetry.metrics import create_metric_registry
    from capacity_agent.telemetry.tracing import Tracing

    tune_process()
    log = open_log("registry", options.log_format)
    tracing = Tracing("capacity-registry", os.environ)
    if tracing.exports_logs:
        log.export_record = tracing.export_log_record
    meters = create_metric_registry(tracing.resource, options.metrics_listen or "", os.environ)
    lifecycle.at_exit.append(lambda: tracing.flush(meters.flush))
    server = Registry(
        settings=settings,
        store=Database(options.database or _get_default_database_url(options.listen), options.lease),
        log=log,
        tracer=tracing.tracer if tracing.exports_spans else NoOpTracer(),
        meters=meters,
        plugin=create_bookings_plugin(rules, meters),
    )
    uvloop.run(server.serve())
    return 0


def _build_settings(options: RegistryOptions) -> Settings:
    kubeconfig = options.kubeconfig or os.environ.get("KUBECONFIG") or None
    in_cluster = not options.no_cluster and bool(kubeconfig or os.environ.get("KUBERNETES_SERVICE_HOST"))
    has_file_credentials = bool(options.worker_token_file or options.operator_token_file or options.client_ca)
    if in_cluster and has_file_credentials:
        raise UsageError("in a cluster, callers use service-account tokens; drop the token files, or add --no-cluster")
    if not in_cluster and (options.context or options.publish_ca):
        raise UsageError("--context and --publish-ca need a cluster; add --kubeconfig")
    if not is_loopback(options.listen) and not (options.tls_cert and (in_cluster or has_file_credentials)):
        credentials = "" if in_cluster else ", and --worker-token-file or --client-ca"
        raise UsageError(
            f"to listen on {options.listen}, which is not loopback, give --tls-cert and --tls-key{credentials}"
        )
    if not 3 <= options.tls_lifetime <= 3650 * 86400:
        raise UsageError("--tls-lifetime must be from 3s to 3650d")
    watch_seconds = max(1, round(options.watch_timeout))
    cluster = ClusterSettings(
        kubeconfig=kubeconfig,
        context=options.context or None,
        selectors=options.selector,
        watch_seconds=watch_seconds,
        audience=options.audience,
        publish_ca=options.publish_ca,
        tls_secret=options.tls_secret or "",
        tls_lifetime=options.tls_lifetime,
        replace=not options.no_replace,
    )
    return Settings(
        listen=options.listen,
        health_listen=options.health_listen or "",
        cluster=cluster if in_cluster else None,
        tls_cert=options.tls_cert,
        tls_key=options.tls_key,
        client_ca=options.client_ca,
        worker_token_file=options.worker_token_file,
        operator_token_file=options.operator_token_file,
        operator_names=options.operator_name,
        grace_seconds=options.grace_period,
    )


def _build_booking_rules(options: RegistryOptions) -> BookingRules:
    quotas = dict(_parse_quota(text, max(1, round(options.quota_window * 1000))) for text in options.quota)
    default_sizes = ResourcePair(
        _parse_default_size(options.default_cpu, CPU), _parse_default_size(options.default_memory, MEMORY)
    )
    return BookingRules(default_sizes, options.max_bookings, quotas)


def _parse_default_size(text: str, resource: Resource) -> Size | None:
    try:
        size = parse_size(text, resource) if text else None
    except InputError as error:
        raise UsageError(f"--default-{RESOURCE_NAMES[resource]}: {error}") from None
    if size and not size.minimum:
        raise UsageError(f"--default-{RESOURCE_NAMES[resource]} must be above zero, or unsized work would be free")
    return size


def _parse_quota(text: str, window_ms: int) -> tuple[str, Quota]:
    match = re.fullmatch(f"(.+)={_PERCENT_PATTERN}, *{_PERCENT_PATTERN}", text)
    fractions = [Fraction(percent) / 100 for percent in match.groups()[1:]] if match else []
    if not match or max(fractions) > 1:
        raise UsageError(f"--quota: {quote_value(text)} is not a tenant with two percentages, like batch=75,25")
    return match[1], Quota(fractions[0], fractions[1], window_ms)


def _get_default_database_url(listen: str) -> str:
    state_directory = os.environ.get("XDG_STATE_HOME") or Path(os.path.expanduser("~"), ".local", "state")
    return f"sqlite:///{state_directory}/capacity-agent/registry-{listen.rpartition(':')[2]}.db"
