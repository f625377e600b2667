"""Publishes a capacity to the worker: the exported files, the checkpoint and the startup gate."""

from contextlib import suppress

from capacity_agent.core.errors import CapacityError
from capacity_agent.core.messages.decision_messages import format_decision
from capacity_agent.core.model.decision import Decision, ObservedResources
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.resources.amounts import UNSET, ZERO, ResourcePair, map_resources
from capacity_agent.sidecar.output.atomic_directory import AtomicDirectory, SymbolicLink
from capacity_agent.sidecar.output.checkpoint import Checkpoint
from capacity_agent.sidecar.output.exports import build_export_files
from capacity_agent.sidecar.output.startup_gate import StartupGate
lazy from capacity_agent.sidecar.output.export_layout import ExportLayout


class CapacityPublisher:
    """Writes the exported files and the checkpoint, and controls the startup gate."""

    def __init__(self, gate: StartupGate, export_path: str, *, layout: ExportLayout | None = None) -> None:
        """An empty `export_path` disables the exported files."""
        self.gate = gate
        self.checkpoint: Checkpoint | None = None
        self._export_directory = AtomicDirectory(export_path, "--export") if export_path else None
        self._layout = layout
        self._links: dict[str, SymbolicLink] = {}

    def prepare_directories(self) -> None:
        """Create the output directories before the first registration. Raises DiskFullError or InputError."""
        self.gate.write_status("starting: the capacity registry has not answered yet")
        for directory in self._list_directories():
            directory.prepare()

    def is_intact(self) -> bool:
        """Return whether every file and link is unchanged since it was written."""
        if self._layout and self._layout.find_links() != self._links:
            return False
        return all(directory.is_intact() for directory in self._list_directories())

    def export_capacity(self, decision: Decision) -> None:
        """Write the capacity of `decision`, unless the files are current. Raises DiskFullError or InputError."""
        resource_decisions = decision.resources
        if not resource_decisions:
            return
        sources: ResourcePair[str | None] = map_resources(lambda resource: resource_decisions[resource].source)
        node_wide = map_resources(
            lambda resource: resource_decisions[resource].reported if resource_decisions[resource].node_wide else None
        )
        self._write_files(decision.capacity, sources=sources, node_wide=node_wide)

    def export_reported_values(self, identity: Identity, observed: ObservedResources, source: str = "reported") -> None:
        """Write the values that the worker would read without a sidecar: the downward API's, or the host's."""
        host_capacity = identity.host.allocatable if identity.host else ZERO
        capacity = map_resources(lambda resource: observed.reported[resource] or host_capacity[resource])
        self._write_files(capacity, sources=ResourcePair(source, source))

    def write_blocked_status(self, decision: Decision) -> None:
        """Write to the status file why `decision` blocks the worker. Errors are ignored: the reason is also logged."""
        with suppress(CapacityError):
            self.gate.write_status(format_decision(decision, ""))

    def write_starting_status(self, decision: Decision) -> None:
        """Write the cause of an expected wait after "starting", which makes the startup probe wait and not fail."""
        with suppress(CapacityError):
            self.gate.write_status(f"starting: {decision.cause}")

    def clear_host_checkpoint(self, identity: Identity) -> None:
        """Delete a host worker's checkpoint after its share is released. A pod's share lasts as long as the pod."""
        if self.checkpoint and identity.host:
            self.checkpoint.clear()

    def _list_directories(self) -> list[AtomicDirectory]:
        checkpoint_directory = self.checkpoint.directory if self.checkpoint else None
        directories = self._export_directory, checkpoint_directory, self.gate.directory
        return [directory for directory in directories if directory]

    def _write_files(
        self,
        capacity: ResourcePair[int],
        *,
        sources: ResourcePair[str | None],
        node_wide: ResourcePair[int | None] = UNSET,
    ) -> None:
        if self._export_directory is None:
            return
        files: dict[str, bytes | SymbolicLink] = {**build_export_files(capacity, sources, node_wide)}
        if self._layout:
            self._links = self._layout.find_links()
            files |= self._links
            files |= self._layout.build_limit_files(capacity)
        self._export_directory.write(files)
