"""The table that `status` prints. A change to one worker renders only its node again."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from capacity_agent.cli.commands.status.status_problems import (
    PROBLEM_CATEGORIES,
    WORKER_SORT_KEY,
    render_category,
    render_oversold_nodes,
    render_unschedulable_pods,
)
from capacity_agent.cli.commands.status.status_schema import (
    ListedNode,
    ListedWorker,
    UnschedulablePods,
    decode_node,
    decode_unschedulable_pods,
    decode_worker,
)
from capacity_agent.cli.terminal import BOLD, YELLOW, TextBuffer
from capacity_agent.core.formatting import format_count
from capacity_agent.core.model.decision import Delivery
from capacity_agent.core.model.worker_status import NodeExcess, WorkerState
from capacity_agent.core.resources.amounts import (
    CPU,
    MEMORY,
    RESOURCE_LABELS,
    RESOURCES,
    format_quantity,
    sum_resources,
)
from capacity_agent.wire.v1 import admission_pb2 as pb

_BAR_WIDTH = 16
_MAX_DETAILED_NODES = 50


class StatusTable:
    """The registry's workers by node, with cached output lines."""

    def __init__(self, wide: bool) -> None:
        self._wide = wide
        self.workers: dict[str, ListedWorker] = {}
        self._workers_by_node: dict[str, dict[str, ListedWorker]] = defaultdict(dict)
        self._nodes: dict[str, ListedNode] = defaultdict(ListedNode)
        self._excesses: dict[str, NodeExcess] = {}  # of the oversold nodes
        self._oversold_lines: list[str] | None = None
        self._unschedulable = UnschedulablePods()
        self._booking_count = 0
        self._counts: Counter[WorkerState | Delivery | None] = Counter()
        self._versions: Counter[str] = Counter()
        self._workers_by_category: list[dict[str, ListedWorker]] = [{} for _ in PROBLEM_CATEGORIES]
        self._node_lines: dict[str, dict[tuple[bool, bool], list[str]]] = {}  # by node, and by `_render_node`'s flags
        self._category_lines: dict[int, list[str]] = {}

    def update(self, workers: Iterable[pb.Worker], nodes: Iterable[pb.Node], removed_keys: Iterable[str] = ()) -> bool:
        """Apply one list page or watch response, and return whether anything changed."""
        changed = set()
        for message in nodes:
            node = decode_node(message)
            if self._nodes.get(message.name) != node:
                self._nodes[message.name] = node
                changed.add(message.name)
        for worker in map(decode_worker, workers):
            previous = self.workers.get(worker.key)
            if previous == worker:
                continue
            if previous:
                changed.add(self._update_indexes(previous, -1))
            changed.add(self._update_indexes(worker, 1))
        changed.update(self._update_indexes(self.workers[key], -1) for key in removed_keys if key in self.workers)
        for name in changed:
            self._node_lines.pop(name, None)
            self._update_excess(name)
            if not self._workers_by_node[name]:
                del self._workers_by_node[name]
                self._nodes.pop(name, None)
        return bool(changed)

    def set_unschedulable_pods(self, message: pb.UnschedulablePods) -> bool:
        """Replace the unschedulable pods, and return whether they changed."""
        previous = self._unschedulable
        self._unschedulable = decode_unschedulable_pods(message)
        return self._unschedulable != previous

    def to_json(self) -> dict[str, object]:
        """Return the workers, nodes and unschedulable pods for -o json."""
        nodes = [
            {
                "name": name,
                "allocatable": self._nodes[name].allocatable._asdict(),
                "oversold": name in self._excesses,
                "oversold_by": self._nodes[name].excess.amount._asdict(),
                "overcommit": self._nodes[name].excess.is_overcommit,
            }
            for name in sorted(self._workers_by_node)
        ]
        workers = sorted(self.workers.values(), key=WORKER_SORT_KEY)
        return {"workers": workers, "nodes": nodes, "unschedulable": self._unschedulable}

    def render_lines(self) -> Iterator[str]:
        """Yield the table's lines. A node is rendered only when the iterator reaches it."""
        yield from self._render_summary()
        for index, workers in enumerate(self._workers_by_category):
            if workers and index not in self._category_lines:
                self._category_lines[index] = render_category(
                    PROBLEM_CATEGORIES[index], workers.values(), wide=self._wide
                )
            yield from self._category_lines.get(index, ())
        yield from render_unschedulable_pods(self._unschedulable, wide=self._wide)
        if self._oversold_lines is None:
            self._oversold_lines = render_oversold_nodes(self._excesses, wide=self._wide)
        yield from self._oversold_lines
        detailed = self._wide or len(self._workers_by_node) <= _MAX_DETAILED_NODES
        with_bookings = self._booking_count > 0
        for name in sorted(self._workers_by_node):
            if (detailed, with_bookings) not in self._node_lines.get(name, ()):
                lines = self._render_node(name, detailed=detailed, with_bookings=with_bookings)
                self._node_lines[name] = {(detailed, with_bookings): lines}
            yield from self._node_lines[name][detailed, with_bookings]
        if with_bookings:
            yield from ("", "# booked   = registered   . unregistered")
        if not detailed:
            yield from ("", "To list each worker, add --node NAME or -o wide.")

    def _update_indexes(self, worker: ListedWorker, delta: int) -> str:
        """Add `worker` if `delta` is 1, or remove it if `delta` is -1. Return its node's name."""
        self._counts[worker.state] += delta
        self._counts[worker.delivery if worker.cpu.source else None] += delta
        self._versions[worker.version] += delta
        self._booking_count += delta * worker.bookings
        groups = [self.workers, self._workers_by_node[worker.node]]
        for index, category in enumerate(PROBLEM_CATEGORIES):
            if category.applies(worker):
                groups.append(self._workers_by_category[index])
                self._category_lines.pop(index, None)
        for group in groups:
            if delta > 0:
                group[worker.key] = worker
            else:
                del group[worker.key]
        return worker.node

    def _update_excess(self, node_name: str) -> None:
        previous = self._excesses.pop(node_name, None)
        if any(worker.oversold for worker in self._workers_by_node[node_name].values()):
            self._excesses[node_name] = self._nodes[node_name].excess
        if self._excesses.get(node_name) != previous:
            self._oversold_lines = None

    def _render_summary(self) -> list[str]:
        buffer = TextBuffer()
        counts = self._counts
        states = ", ".join(f"{counts[state]:,} {state}" for state in WorkerState if counts[state]) or "none yet"
        worker_count = format_count(len(self.workers), "worker")
        buffer.add_paragraph(
            f"{worker_count} on {format_count(len(self._workers_by_node), 'node')}: {states}.",
            BOLD,
        )
        if pod_count := self._unschedulable.pod_count:
            verb = "is" if pod_count == 1 else "are"
            buffer.add_paragraph(f"{format_count(pod_count, 'pod')} {verb} unschedulable for lack of a slot.", BOLD)
        versions = [f"{name} ({count:,})" for name, count in (+self._versions).most_common(11) if name][:10]
        if versions:
            buffer.add_paragraph("Sidecar versions: " + ", ".join(versions))
        if deliveries := ", ".join(f"{kind} ({counts[kind]:,})" for kind in reversed(Delivery) if counts[kind]):
            buffer.add_paragraph(f"Delivery: {deliveries}")
        if counts[Delivery.NONE]:
            buffer.add_paragraph(
                "Workers with the delivery none are registered, but have no limits or capacity files.", YELLOW
            )
        return buffer.lines

    def _render_node(self, name: str, *, detailed: bool, with_bookings: bool) -> list[str]:
        buffer = TextBuffer()
        workers = self._workers_by_node[name].values()
        allocatable = self._nodes[name].allocatable
        buffer.add_line()
        buffer.add_line(
            f"{name}: {format_count(len(workers), 'worker')}{', oversold' if name in self._excesses else ''}", BOLD
        )
        registered = sum_resources([(worker.cpu.value, worker.memory.value) for worker in workers])
        booked = sum_resources([(worker.cpu.booked, worker.memory.booked) for worker in workers])
        for resource in RESOURCES:
            bar_lengths = [
                min(_BAR_WIDTH, -(-amount[resource] * _BAR_WIDTH // max(1, allocatable[resource])))
                for amount in (booked, registered)
            ]
            bar = ("#" * bar_lengths[0]).ljust(bar_lengths[1], "=").ljust(_BAR_WIDTH, ".")
            amounts = (
                f"{format_quantity(resource, registered[resource])} registered "
                f"of {format_quantity(resource, allocatable[resource])}"
            )
            if with_bookings:
                amounts = f"{format_quantity(resource, booked[resource])} booked, {amounts}"
            buffer.add_line(f"  {RESOURCE_LABELS[resource]:6} [{bar}] {amounts}")
        if detailed:
            heading = ("WORKER", "STATE", "CPU", "MEMORY", "SOURCE", "DELIVERY", "BOOKED")
            rows = [heading, *map(_build_row, sorted(workers, key=WORKER_SORT_KEY))]
            alignments = "<<>><<<" if with_bookings else "<<>><<"
            buffer.add_table(alignments, [row[: len(alignments)] for row in rows], "  ")
        return buffer.lines


def _build_row(worker: ListedWorker) -> tuple[object, ...]:
    sources = "/".join(dict.fromkeys(str(amount.source or "-") for amount in (worker.cpu, worker.memory)))
    sizes = ("-", "-")
    delivery = "-"
    if worker.cpu.source:
        sizes = (format_quantity(CPU, worker.cpu.value), format_quantity(MEMORY, worker.memory.value))
        delivery = worker.delivery or "-"
    if worker.unprotected:
        delivery = "unprotected"
    booked = f"{format_quantity(CPU, worker.cpu.booked)} {format_quantity(MEMORY, worker.memory.booked)}"
    return worker.name, worker.state, *sizes, sources, delivery, booked if worker.bookings else "-"
