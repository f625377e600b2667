"""One audited worker, and the rule that determines whether it makes `audit` fail."""

from typing import NamedTuple

from capacity_agent.audit.node_evaluation import WorkerEvaluation
from capacity_agent.audit.protection import UNCORRECTED, Protection
from capacity_agent.core.model.decision import ResourceDecision
from capacity_agent.core.model.pods import Pod, Workload
from capacity_agent.core.resources.amounts import ResourcePair


class AuditRow(NamedTuple):
    """A worker's pod and its evaluation."""

    pod: Pod
    evaluation: WorkerEvaluation
    resource_decisions: ResourcePair[ResourceDecision]
    owner: Workload | None = None  # the controller in which its resources must be set

    @property
    def missing_files(self) -> tuple[str, ...]:
        """The container paths for which the export volume has no file."""
        return self.pod.sidecar.missing_files if self.pod.sidecar else ()

    @property
    def uncorrected_files(self) -> tuple[str, ...]:
        """The downward API files that still show the whole node. A reference to a variable starts with $."""
        return tuple(location for location in self.evaluation.limit_references if not location.startswith("$"))

    @property
    def needs_fix(self) -> bool:
        """Whether the worker is uncorrected, is blocked from starting, or has a missing or uncorrected file."""
        protection = self.evaluation.protection
        if self.missing_files or self.uncorrected_files:
            return True
        if protection is Protection.UNENFORCED:
            # As without limits, exported files are sufficient.
            return not (self.pod.sidecar and self.pod.sidecar.policy.exports)
        return protection in UNCORRECTED or protection is Protection.HELD
