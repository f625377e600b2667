"""The audit's section for one pool of uncorrected workers: its overcommit, its worst nodes and its remedy."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from capacity_agent.audit.audit_row import AuditRow
from capacity_agent.audit.protection import Protection
from capacity_agent.audit.resource_recommendation import (
    format_manifest_quantity,
    get_recommended_capacity,
    recommend_resources,
)
from capacity_agent.cli.commands.audit.system_pod_advice import add_system_pod_advice
from capacity_agent.cli.terminal import BOLD, TextBuffer
from capacity_agent.core.formatting import format_count
from capacity_agent.core.model.owners import describe_resources_location
from capacity_agent.core.model.system_pods import is_system_pod
from capacity_agent.core.resources.amounts import (
    MEMORY,
    RESOURCE_NAMES,
    RESOURCES,
    ResourcePair,
    format_quantity,
    sum_resources,
)

_MAX_NODES = 5
_MAX_LISTED_VALUES = 4


class OvercommitSummary:
    """The total that the downward API reports to `workers`, compared with the allocatable of their nodes."""

    def __init__(self, workers: list[AuditRow]) -> None:
        self.workers = workers
        self.reported = sum_resources([(cpu.reported, memory.reported) for _, _, (cpu, memory), _ in workers])
        allocatable_by_node = {worker.pod.node: worker.evaluation.view.allocatable for worker in workers}
        self.node_count = len(allocatable_by_node)
        self.allocatable = sum_resources(allocatable_by_node.values())
        self.ratio = max(self.reported[resource] / self.allocatable[resource] for resource in RESOURCES)

    def __str__(self) -> str:
        subject = f"{format_count(len(self.workers), 'worker')} claim{'s' if len(self.workers) == 1 else ''}"
        cpu = f"{_format_cpus(self.reported.cpu)} CPUs of {_format_cpus(self.allocatable.cpu)}"
        memory = " of ".join(format_quantity(MEMORY, total.memory) for total in (self.reported, self.allocatable))
        return f"{subject} {cpu} and {memory} memory, on {format_count(self.node_count, 'node')}."


def sort_by_overcommit(
    workers: Iterable[AuditRow], key: Callable[[AuditRow], str]
) -> list[tuple[str, OvercommitSummary]]:
    """Group `workers` by `key`, and return the groups in descending order of overcommit ratio."""
    groups = defaultdict(list)
    for worker in workers:
        groups[key(worker)].append(worker)
    summaries = [(name, OvercommitSummary(members)) for name, members in groups.items()]
    return sorted(summaries, key=lambda entry: (-entry[1].ratio, -len(entry[1].workers), entry[0]))


def format_distinct_values(texts: Iterable[str]) -> str:
    """Join the first four distinct, non-empty `texts`, followed by the number of the others."""
    distinct = list(dict.fromkeys(filter(None, texts)))
    text = ", ".join(distinct[:_MAX_LISTED_VALUES])
    if len(distinct) > _MAX_LISTED_VALUES:
        text += f" and {len(distinct) - _MAX_LISTED_VALUES:,} more"
    return text


def describe_owners(workers: list[AuditRow]) -> str:
    """Return where to set the resources of those `workers` that have an owner, or "" if none has."""
    return format_distinct_values(describe_resources_location(worker.owner) for worker in workers if worker.owner)


def get_common_slot_count(workers: list[AuditRow]) -> str:
    """Return the most common description of the workers' slot count, which can differ between nodes."""
    descriptions = Counter(
        filter(None, (cpu.count_origin or memory.count_origin for _, _, (cpu, memory), _ in workers))
    )
    if not descriptions:
        return ""
    description, _ = descriptions.most_common(1)[0]
    return f"{description} (it varies by node)" if len(descriptions) > 1 else description


def write_pool_report(
    buffer: TextBuffer, name: str, summary: OvercommitSummary, *, minimum: ResourcePair[int], wide: bool
) -> None:
    """Append the section of pool `name` to `buffer`. `minimum` is the smallest limit that it may recommend."""
    buffer.add_section(f"Pool {name}", BOLD)
    buffer.add_paragraph(str(summary), indent="  ")
    decisions = (worker.evaluation.decision for worker in summary.workers)
    containers = format_distinct_values(f"{decision.container} ({decision.container_reason})" for decision in decisions)
    buffer.add_paragraph(f"Container: {containers}.", indent="  ")
    if references := format_distinct_values(
        location for worker in summary.workers for location in worker.evaluation.limit_references
    ):
        buffer.add_paragraph(f"The pods read the node's allocatable through {references}.", indent="  ")
    pods = [worker.pod for worker in summary.workers]
    if all(map(is_system_pod, pods)):
        add_system_pod_advice(buffer, pods)
        return
    if descriptions := get_common_slot_count(summary.workers):
        buffer.add_paragraph(f"Slot count: {descriptions}.", indent="  ")
    buffer.add_line()
    _add_node_table(buffer, summary, wide)
    buffer.add_line()
    _add_remedy(buffer, summary, minimum)


def _add_node_table(buffer: TextBuffer, summary: OvercommitSummary, wide: bool) -> None:
    nodes = sort_by_overcommit(summary.workers, lambda worker: worker.pod.node)
    rows: list[Sequence[object]] = [("WORKERS", "CPUS", "MEMORY", "EACH SHOULD HAVE", "NODE")]
    for node, node_summary in nodes if wide else nodes[:_MAX_NODES]:
        cpus = f"{_format_cpus(node_summary.reported.cpu)}/{_format_cpus(node_summary.allocatable.cpu)}"
        totals = (node_summary.reported, node_summary.allocatable)
        memory = "/".join(format_quantity(MEMORY, total.memory) for total in totals)
        shares = ", ".join(
            format_quantity(
                resource,
                min(get_recommended_capacity(worker.resource_decisions[resource]) for worker in node_summary.workers),
            )
            for resource in RESOURCES
        )
        rows.append((len(node_summary.workers), cpus, memory, shares, node))
    buffer.add_table(">>>><", rows, "  ")
    if len(rows) <= len(nodes):
        buffer.add_line(f"  ... and {format_count(len(nodes) - _MAX_NODES, 'more node')}")


def _add_remedy(buffer: TextBuffer, summary: OvercommitSummary, minimum: ResourcePair[int]) -> None:
    recommendations = {}
    for resource in RESOURCES:
        decisions = [worker.resource_decisions[resource] for worker in summary.workers]
        unlimited = [decision for decision in decisions if decision.node_wide and not decision.written]
        if not unlimited:
            continue
        recommendations[resource] = recommend_resources(resource, unlimited)
        if recommendations[resource].limit < minimum[resource]:
            message = f"No {RESOURCE_NAMES[resource]} limit fits its fullest node; run fewer pods there."
            buffer.add_paragraph(message, indent="  ")
            return
    location = describe_owners(summary.workers) or "on the container"
    buffer.add_paragraph(f"{_format_sidecar_remedy(summary.workers)}. Or set this {location}:", indent="  ")
    buffer.add_line("    resources:")
    buffer.add_line("      limits:")
    for resource, (_, limit) in recommendations.items():
        buffer.add_line(f"        {RESOURCE_NAMES[resource]}: {format_manifest_quantity(resource, limit)}")
    buffer.add_line("      requests:  # If unset, they equal the limits, and a surge pod may not fit.")
    for resource, (request, _) in recommendations.items():
        buffer.add_line(f"        {RESOURCE_NAMES[resource]}: {format_manifest_quantity(resource, request)}")


def _format_sidecar_remedy(workers: list[AuditRow]) -> str:
    steps = []
    configs = [worker.pod.sidecar for worker in workers if worker.pod.sidecar]
    if missing_count := len(workers) - len(configs):
        steps.append(f"add the sidecar to the {missing_count:,} without it" if configs else "add the sidecar")
    if any(config.observing for config in configs):
        steps.append("turn off observe mode")
    if not configs or not all(config.policy.exports or all(config.policy.set_limits) for config in configs):
        steps.append('set the annotation capacity-agent/set-limits: "cpu,memory"')
    # Only a missing limit is ever written, and only before the worker starts.
    if any(decision.node_wide and decision.limit for worker in workers for decision in worker.resource_decisions):
        steps.append("remove the limit that is as large as the node")
    if not steps or any(worker.evaluation.protection is not Protection.NONE for worker in workers):
        steps.append("replace the pods")
    text = ", ".join(steps[:-1]) + (" and " if steps[:-1] else "") + steps[-1]
    return text[0].upper() + text[1:]


def _format_cpus(millicores: int) -> str:
    if millicores < 1000:
        return f"{millicores / 1000:.3f}"
    precision = 0 if millicores >= 20_000 else 1
    return f"{millicores / 1000:,.{precision}f}".removesuffix(".0")
