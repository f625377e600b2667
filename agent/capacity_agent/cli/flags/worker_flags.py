"""The flags that describe a worker, which `run`, `explain` and `audit` share."""

import os

from capacity_agent.cli.flags.options import ReadingOptions, RuleOptions
from capacity_agent.core.errors import InputError, UsageError
from capacity_agent.core.model.decision import Policy
from capacity_agent.core.resources.amounts import NO_RESOURCES
from capacity_agent.system import downward_api
from capacity_agent.system.worker_environment import HostEnvironment, PodEnvironment, WorkerEnvironment
lazy from capacity_agent.core.model.policy_overrides import PolicyOverrides


def build_policy(rule: RuleOptions, *, for_pod: bool) -> Policy:
    """Return the policy that `rule` describes. Raises UsageError for --set-limits unless `for_pod` is true."""
    if any(rule.set_limits or NO_RESOURCES) and not for_pod:
        raise UsageError("--set-limits resizes a pod; outside Kubernetes, limit the worker's cgroup, or use --export")
    return rule.build_policy(in_pod=for_pod)


def build_policy_overrides(rule: RuleOptions) -> PolicyOverrides:
    """Return the settings in `rule` that a flag or its variable set."""

    def get_if_explicit[T](name: str, value: T) -> T | None:
        return value if name in rule.explicit_flags else None

    return PolicyOverrides(
        on_unlimited=get_if_explicit("on_unlimited", rule.on_unlimited),
        workers_per_node=rule.workers_per_node,
        min_cpu=get_if_explicit("min_cpu", rule.min_cpu),
        min_memory=get_if_explicit("min_memory", rule.min_memory),
        once=get_if_explicit("once", rule.once),
        exports=get_if_explicit("export", bool(rule.export)),
        worker_rereads=get_if_explicit("worker_rereads", rule.worker_rereads),
        set_limits=rule.set_limits,
    )


def get_root(options: ReadingOptions) -> str:
    """Return --root without a trailing slash. Raises InputError if it is not a directory."""
    if options.root and not os.path.isdir(options.root):
        raise InputError(f"{options.root} is not a directory; check --root")
    return options.root.rstrip("/")


def is_in_pod(options: ReadingOptions) -> bool:
    """Return whether the worker is a pod.

    This is true even if the downward API volume is missing, or the sidecar's own cgroup would be registered.
    """
    if "KUBERNETES_SERVICE_HOST" in os.environ and not (options.root or options.worker_name):
        return True
    return os.path.lexists(get_root(options) + downward_api.PODINFO_DIRECTORY)


def get_node_name(options: ReadingOptions) -> str:
    """Return --node-name, else $NODE_NAME, else an empty string."""
    return options.node_name or os.environ.get("NODE_NAME", "").strip()


def build_environment(options: ReadingOptions, container: str) -> WorkerEnvironment:
    """Return the reader of the worker's identity and resources, for a pod or for a host."""
    root = get_root(options)
    node_name = get_node_name(options)
    if not is_in_pod(options):
        worker_name = options.worker_name or f"worker-{os.getpid()}-{os.urandom(3).hex()}"
        return HostEnvironment(root, node_name or os.uname().nodename, worker_name)
    if options.worker_name:
        raise UsageError("--worker-name is for workers outside Kubernetes; in a pod, the worker has the pod's name")
    return PodEnvironment(root=root, node=node_name, container=container, host_cgroup=options.host_cgroup)
