"""Every command and flag. docs/reference.md is generated from this."""

import argparse
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from capacity_agent import __version__
from capacity_agent.cli.flags import options, value_parsers
from capacity_agent.cli.flags.flag import Flag, FlagValues, Parser, redact_credentials
from capacity_agent.core.errors import UsageError
from capacity_agent.core.model.identity import MAX_WORKERS_PER_NODE
from capacity_agent.core.model.selector import DEFAULT_SELECTOR, parse_selector
from capacity_agent.core.model.sidecar_settings import VARIABLE_PREFIX
from capacity_agent.wire import KEEPALIVE_SECONDS
lazy from capacity_agent.core.model.export_files import parse_export_files

Group = tuple[str, list[Flag]]


class Command(NamedTuple):
    """A subcommand: its options type, help text, examples, flag groups and positional argument."""

    options_type: type[options.CommandOptions]
    help_text: str
    examples: str
    groups: list[Group]
    argument: tuple[str, str, str] | None = None  # name, metavar, help


_parse_timer = value_parsers.build_seconds_parser("1s", "24d")

# fmt: off
RULE: Group = "The rule", [
    Flag.from_setting("--on-unlimited", "POLICY", "For a resource that no limit bounds: divide, refuse or request, "
         "or one for each, as in cpu=divide,memory=refuse."),
    Flag.from_setting("--workers-per-node", "N", "Divide among at least N workers. A pod's workload may make it more."),
    Flag.from_setting("--min-cpu", "QUANTITY", "Refuse a smaller share."),
    Flag.from_setting("--min-memory", "QUANTITY", "Refuse a smaller share."),
    Flag("--container", "NAME", "The worker's container, unless the pod's annotation names one."),
    Flag.from_setting("--once", "", "Decide once and exit, as an init container."),
    Flag.from_setting("--export", "DIR", "Write the share into files here for the worker. It is then fixed."),
    Flag.from_setting("--worker-rereads", "", "The worker follows the exported files, so its share need not be fixed."),
    Flag.from_setting("--set-limits", "RESOURCES", "Have the registry write the worker's share into its container's "
         "missing limits before it starts: cpu, memory or cpu,memory. The share is fixed."),
]
WORKER_ENVIRONMENT: Group = "Readings", [
    Flag.from_setting("--observe", "", "Register and log, but never hold or refuse the worker, and export the "
         "reported values."),
    Flag("--root", "DIR", "Read /proc, /sys, /etc/podinfo and --host-cgroup under DIR."),
    Flag("--host-cgroup", "DIR", "A read-only mount of the host's /sys/fs/cgroup."),
    Flag("--node-name", "NAME", "If unset: NODE_NAME, and outside Kubernetes then the host's name.",
         convert=value_parsers.parse_name),
    Flag("--worker-name", "NAME", "Outside Kubernetes, the worker's name. If unset, one unique to the process.",
         convert=value_parsers.parse_name),
]
CLIENT: Group = "Reaching the registry", [
    Flag("--registry", "HOST:PORT", "Its address, or several with commas. For status, book and release, "
         "127.0.0.1:7510 if unset.", convert=value_parsers.parse_addresses),
    Flag("--tls-ca", "FILE", "Use TLS, and trust this CA bundle."),
    Flag("--tls-server-name", "NAME", "The name to expect in its certificate, if not the address's."),
    Flag("--token-file", "FILE", "A bearer token. It is sent only over TLS or to loopback."),
    Flag("--client-cert", "FILE", "A client certificate."),
    Flag("--client-key", "FILE", "The private key of --client-cert."),
    Flag("--timeout", "TIME", "Give up after this long. Default: 10s. For run --once, 60s without an answer. "
         "Time in the registry's queue never counts.", convert=value_parsers.parse_seconds),
]
CLUSTER: Group = "The cluster", [
    Flag("--selector", "LABELS", "Pods that match any are workers.", convert=parse_selector, default=DEFAULT_SELECTOR,
         short="-l", repeats=True),
    Flag("--kubeconfig", "FILE", "If unset: KUBECONFIG, then ~/.kube/config (not for registry), then the pod's own "
         "service account."),
    Flag("--context", "NAME", "The kubeconfig's context."),
]
DUMP: Group = "A dump, or part of the cluster", [
    Flag("--cluster", "PATH", "A dump of nodes and pods: a file, directory or archive; - is standard input.",
         repeats=True),
    Flag("--namespace", "NAME", "Evaluate only this namespace's workers. Other namespaces' pods still count.",
         short="-n"),
]
OUTPUT: Group = "Output", [
    Flag("--output", "", "Wide adds every row to the table.", choices=("table", "wide", "json"), default="table",
         short="-o"),
]
LOG: Group = "The log", [
    Flag("--log-format", "", "Auto is text on a terminal, else JSON.", choices=("auto", "json", "text"),
         default="auto"),
]
SIDECAR: Group = "The sidecar", [
    Flag("--local", "", "Start a registry in this process at 127.0.0.1:7510, or join the one there."),
    Flag("--health-listen", "HOST:PORT", "Serve gRPC health here, for the startup probe.",
         convert=value_parsers.parse_address),
    Flag.from_setting("--limited", "RESOURCES", "The resources for which the worker has a limit: cpu, memory or "
         "cpu,memory."),
    Flag("--export-files", "FILES", "More files for --export, in the downward API's format: comma-separated "
         "PATH=RESOURCE:DIVISOR, as in limits/cpu=cpu:1m,limits/memory=memory:1Mi. "
         "PATH may have ASCII escapes like %2C.",
         convert=lambda text: parse_export_files(text)),  # The lambda defers the import until the flag is set.
    Flag("--export-originals", "DIR", "In each directory of --export-files, link to the other entries of the same "
         "directory under DIR."),
    Flag("--status-file", "FILE", "Keep one line here for the startup probe: ready, or why the worker is held."),
    Flag("--state-dir", "DIR", "Keep the capacity here, to stay ready across a restart during an outage."),
    Flag("--termination-log", "FILE", "Where a refusal, or a pod's --once result, is also written. "
         "If unset: /dev/termination-log, if it exists."),
    Flag("--poll-interval", "TIME", "How often the downward API and the worker's cgroup are read. In a pod, the outer "
         "cgroups and the machine's size are read every 15th time.",
         convert=value_parsers.build_seconds_parser("1ms", "24d"), default="2s"),
    Flag("--keepalive", "TIME", "How often a silent connection is checked; at least 1s.", convert=_parse_timer,
         default=f"{KEEPALIVE_SECONDS}s"),
]
SERVER: Group = "The server", [
    Flag("--listen", "HOST:PORT", "Any but a loopback address needs TLS and credentials.",
         convert=value_parsers.parse_address,
         default="127.0.0.1:7510"),
    Flag("--health-listen", "HOST:PORT", "Also serve gRPC health here, in plaintext, for probes.",
         convert=value_parsers.parse_address),
    Flag("--metrics-listen", "HOST:PORT", "Serve Prometheus metrics here.", convert=value_parsers.parse_address),
    Flag("--database", "URL", "sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME. If unset: "
         "registry-PORT.db in $XDG_STATE_HOME/capacity-agent."),
    Flag("--lease", "TIME", "With PostgreSQL, a standby takes over from a registry that is silent this long; "
         "at least 1s.",
         convert=_parse_timer, default="10s"),
    Flag("--no-cluster", "", "Serve workers outside Kubernetes, even from a pod or with KUBECONFIG set."),
    Flag("--no-replace", "", "Let a pod whose node has no free slot wait there, and never delete it."),
    Flag("--grace-period", "TIME", "Outside Kubernetes, a worker counts this long after its stream closed.",
         convert=value_parsers.parse_seconds, default="30s"),
    Flag("--watch-timeout", "TIME", "Each watch is renewed this often, which is how a stall is noticed.",
         convert=value_parsers.build_seconds_parser("1ms", "24d"), default="30s"),
]
TRUST: Group = "Trust", [
    Flag("--tls-cert", "FILE", "Serve TLS. In a cluster, callers then need a service-account token."),
    Flag("--tls-key", "FILE", "The private key of --tls-cert. With --tls-secret, it is neither read nor written."),
    Flag("--audience", "NAME", "The audience of those tokens.", default="capacity-agent"),
    Flag("--publish-ca", "FILE", "Copy this CA bundle into a ConfigMap in each namespace that has a worker."),
    Flag("--tls-secret", "NAMESPACE/NAME", "Keep a CA and a certificate renewed in this Secret, and write the files of "
         "--tls-cert and --publish-ca from it. The key stays in memory.", convert=value_parsers.parse_namespaced_name),
    Flag("--tls-lifetime", "TIME", "How long such a certificate lasts; its CA lasts ten times as long.",
         convert=value_parsers.parse_seconds, default="365d"),
    Flag("--worker-token-file", "FILE", "Outside Kubernetes, the token that workers share."),
    Flag("--operator-token-file", "FILE", "Outside Kubernetes, the token for listing and booking."),
    Flag("--client-ca", "FILE", "Outside Kubernetes, require client certificates from this CA."),
    Flag("--operator-name", "NAME", "A certificate with this common name may list and book.", repeats=True),
]
BOOKING_RULES: Group = "Terms for bookings", [
    Flag("--default-cpu", "SIZE", "For a booking without one. If unset, such a booking is refused."),
    Flag("--default-memory", "SIZE", "Like --default-cpu, for memory."),
    Flag("--max-bookings", "N", "The maximum on one worker.",
         convert=value_parsers.build_count_parser(100_000), default="1000"),
    Flag("--quota", "TENANT=MAX,AVERAGE", "Percentages of all capacity: at any instant, and averaged over a window. "
         "The tenant * stands for each other one.", repeats=True),
    Flag("--quota-window", "TIME", "The window of --quota.", convert=value_parsers.parse_seconds, default="24h"),
]
BOOKING: Group = "The booking", [
    Flag("--cpu", "SIZE", "2 (exactly), 2+ (at least) or 2-4. The minimum is charged."),
    Flag("--memory", "SIZE", "Like --cpu, for memory: 512Mi-1Gi."),
    Flag("--worker", "NAME", "If unset, any worker with free capacity.", convert=value_parsers.parse_name),
    Flag("--tenant", "NAME", "Whose quota it counts against.", convert=value_parsers.parse_name, default="default"),
    Flag("--start", "WHEN", "A time with its zone, like 2030-01-02T15:00:00Z. If unset, now."),
    Flag("--duration", "TIME", "If unset, it lasts until it is released or its worker is gone.",
         convert=value_parsers.parse_seconds),
    Flag("--period", "TIME", "Repeat this often. It must divide a week.", convert=value_parsers.parse_seconds),
]
STATUS: Group = "What to show", [
    Flag("--node", "NAME", "Only this node.", convert=value_parsers.parse_name),
    Flag("--watch", "", "Show it again whenever it changes.", short="-w"),
]
REBALANCE: Group = "The rebalance", [
    Flag("--namespace", "NAME", "If unset, the namespace of the kubeconfig's context.", short="-n"),
    Flag("--workers-per-node", "N", "The new slot count. If unset, the least at which all replicas fit.",
         convert=value_parsers.build_count_parser(MAX_WORKERS_PER_NODE)),
    Flag("--max-unavailable", "N", "How far each workload's running pods may fall below their number at the start. "
         "If unset, the workload's own maxUnavailable, and at least 1.",
         convert=value_parsers.build_count_parser(100_000)),
    Flag("--disable-eviction", "", "Delete pods instead of evicting them, which ignores PodDisruptionBudgets."),
    Flag("--dry-run", "", "Print the plan, and change nothing."),
    Flag("--yes", "", "Do not ask for confirmation. Required without a terminal.", short="-y"),
    Flag("--timeout", "TIME", "Stop after this long. If unset, wait indefinitely.",
         convert=value_parsers.parse_seconds),
]
_BOOKING_ID_ARGUMENT = "id", "ID", "Your own name for the booking."

COMMANDS = {
    "audit": Command(
        options_type=options.AuditOptions,
        help_text="Find the workers that report their whole node as their capacity.",
        examples="audit -l app=worker\naudit -l app=worker -n pool-a -o wide\naudit -l app=worker --cluster dump.json",
        groups=[CLUSTER, DUMP, OUTPUT, RULE]),
    "explain": Command(
        options_type=options.ExplainOptions,
        help_text="Show the inputs, the calculation and the decision for one worker.",
        examples="explain pool-a/worker-3 -l app=worker\nexplain deploy/worker -n pool-a\n"
        "explain pool-a/worker-3 --registry localhost:7510\nexplain",
        groups=[CLUSTER, DUMP, OUTPUT, RULE, WORKER_ENVIRONMENT, CLIENT],
        argument=("pod", "WORKER", "[NAMESPACE/]POD, or KIND/NAME for one of its pods. Default: this pod or machine.")),
    "rebalance": Command(
        options_type=options.RebalanceOptions,
        help_text="Change the slot count, and evict workers a few at a time.",
        examples="rebalance -n pool-a --dry-run\nrebalance -n pool-a deployment/pool\n"
        "rebalance -n pool-a --workers-per-node 10 --timeout 30m --yes",
        groups=[REBALANCE, CLUSTER, OUTPUT],
        argument=("workload", "KIND/NAME", "Only this workload and those that share its nodes.")),
    "status": Command(
        options_type=options.StatusOptions,
        help_text="Show the registry's workers by node.",
        examples="status\nstatus --node node-a --watch",
        groups=[STATUS, OUTPUT, CLIENT]),
    "run": Command(
        options_type=options.RunOptions,
        help_text="Run the sidecar: decide, register and export a capacity.",
        examples="run --local\nrun --registry localhost:7510 --health-listen :7511\n"
        "run --local --once --workers-per-node 4 --export ./capacity",
        groups=[SIDECAR, RULE, WORKER_ENVIRONMENT, CLIENT, LOG]),
    "registry": Command(
        options_type=options.RegistryOptions,
        help_text="Serve node views, registrations and bookings.",
        examples="registry\nregistry --kubeconfig ~/.kube/config -l app=worker\nregistry --quota 'batch=75,25'",
        groups=[SERVER, CLUSTER, TRUST, BOOKING_RULES, LOG]),
    "book": Command(
        options_type=options.BookOptions,
        help_text="Book capacity on a worker, or change a booking.",
        examples="book job-1 --cpu 500m --memory 1Gi\nbook job-2 --cpu 2+ --memory 512Mi-1Gi --duration 1h",
        groups=[BOOKING, OUTPUT, CLIENT],
        argument=_BOOKING_ID_ARGUMENT),
    "release": Command(
        options_type=options.ReleaseOptions,
        help_text="End a booking.",
        examples="release job-1",
        groups=[OUTPUT, CLIENT],
        argument=_BOOKING_ID_ARGUMENT),
    "completion": Command(
        options_type=options.CompletionOptions,
        help_text="Print the completion script for a shell.",
        examples="completion bash >> ~/.bash_completion",
        groups=[],
        argument=("shell", "bash|zsh", "The shell.")),
}
# fmt: on

# Each flag, and the flags that it excludes in any command that has both. They are resolved in this order.
_CONFLICTS = {
    "local": ("registry", "tls_ca", "token_file"),
    "registry": ("cluster", "kubeconfig", "context"),
    "cluster": ("kubeconfig", "context"),
    "no_cluster": ("kubeconfig", "context", "publish_ca", "tls_secret"),
    "once": ("worker_rereads",),
}
# Each flag, and the flags that it requires.
_DEPENDENCIES = {
    "export_files": ("export",),
    "export_originals": ("export_files",),
    "client_cert": ("client_key", "tls_ca"),
    "client_key": ("client_cert",),
    "tls_server_name": ("tls_ca",),
    "tls_cert": ("tls_key",),
    "tls_key": ("tls_cert",),
    "client_ca": ("tls_cert",),
    "operator_name": ("client_ca",),
    "tls_secret": ("tls_cert", "publish_ca"),
}


def build_parser(only: str | None = None, **completers: object) -> Parser:
    """Return the parser of all commands, or of the command `only`. `completers` are shtab's, by metavar."""
    # Querying the terminal's width would add 2 ms to each start.
    formatter_class = partial(argparse.RawDescriptionHelpFormatter, width=79)
    parser = Parser(
        "capacity-agent",
        description="Gives each worker its true capacity, never the whole node.",
        epilog="Start with:\n  capacity-agent audit --selector app=worker\n  capacity-agent COMMAND --help",
        formatter_class=formatter_class,
    )
    parser.add_argument("--version", action="version", version=f"capacity-agent {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True, prog=parser.prog)
    for name, command in COMMANDS.items():
        if only in COMMANDS and name != only:
            continue
        examples = "".join(f"  capacity-agent {line}\n" for line in command.examples.splitlines())
        is_argument_optional = name in ("explain", "rebalance")
        argument = command.argument[1] if command.argument else ""
        if is_argument_optional:
            argument = f"[{argument}]"
        subparser = commands.add_parser(
            name,
            help=command.help_text,
            usage=f"%(prog)s [flags] {argument}",
            description=f"{command.help_text}\n\nExamples:\n{examples}",
            epilog=f"Each flag is also a variable: --min-cpu is {VARIABLE_PREFIX}MIN_CPU." if command.groups else None,
            formatter_class=formatter_class,
            allow_abbrev=False,
        )
        if command.argument:
            dest, metavar, help_text = command.argument
            nargs = "?" if is_argument_optional else None
            choices = metavar.split("|") if "|" in metavar else None
            subparser.add_argument(dest, metavar=metavar, help=help_text, nargs=nargs, choices=choices)
        for title, flags in command.groups:
            group = subparser.add_argument_group(title)
            for flag in flags:
                flag.add_to(group.add_argument, completers)
    return parser


def parse_arguments(argv: list[str], *, tolerant: bool = False) -> options.CommandOptions:
    """Return the options of the command in `argv`.

    Raises the first UsageError, unless `tolerant` is true: then it is stored in the options' `usage_error`.
    """
    namespace, unknown = build_parser(argv[0] if argv else None).parse_known_args(argv)
    arguments = vars(namespace)
    command = COMMANDS[arguments["command"]]
    flag_values = _resolve_flags(command, arguments)
    usage_error = flag_values.errors[0] if flag_values.errors else None
    if unknown:
        help_hint = f"see `capacity-agent {arguments['command']} --help`"
        usage_error = UsageError(f"unrecognized arguments: {redact_credentials(' '.join(unknown))}; {help_hint}")
    if usage_error and not tolerant:
        raise usage_error
    values = arguments | flag_values.values
    values["explicit_flags"] = frozenset(flag_values.explicit_flags)
    values["usage_error"] = usage_error
    return options.build_options(command.options_type, values)


def _resolve_flags(command: Command, arguments: Mapping[str, list[str] | None]) -> FlagValues:
    flags = [flag for _, group_flags in command.groups for flag in group_flags]
    flag_values = FlagValues(flags, arguments)
    for name, excluded_names in _CONFLICTS.items():
        for excluded_name in excluded_names:
            flag_values.resolve_conflict(name, excluded_name)
    for name, required_names in _DEPENDENCIES.items():
        for required_name in required_names:
            flag_values.check_dependency(name, required_name)
    return flag_values
