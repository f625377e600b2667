"""The fields of a pod that allocation depends on, and the selection of the worker's container."""

from enum import Enum, auto

from msgspec import Struct

from capacity_agent.core.errors import InputError, quote_value
from capacity_agent.core.model.container_conventions import is_istio_default, select_by_convention
from capacity_agent.core.model.decision import Policy
from capacity_agent.core.model.nodes import SchedulingConstraints
from capacity_agent.core.model.pod_resources import Container, PodResources
from capacity_agent.core.model.runtime_class import is_gvisor
from capacity_agent.core.model.slot_settings import NO_SLOT_SETTINGS, SlotSettings
from capacity_agent.core.resources.amounts import NO_RESOURCES, UNSET, ResourcePair

CONTAINER_ANNOTATION = "capacity-agent/container"
# Injection selects the same container, and writes one of these keys in the annotation capacity-agent/container-reason.
SELECTION_MESSAGES = {
    "annotation": f"the annotation {CONTAINER_ANNOTATION} names it",
    "primary": "the annotation primary_container_name names it",
    "namespace": f"the namespace's annotation {CONTAINER_ANNOTATION} names it",
    "flag": "--container names it",
    "default": "it is kubectl's default container",
    "only": "it is the only container",
    "substrate": "it is Agent Substrate's worker",
    "airflow": "it is Airflow's task container",
    "ray": "it is KubeRay's Ray container",
    "spark": "it is Spark's container",
    "unlimited": "it is the only container that lacks a limit, apart from helpers",
    "first": "it is the first container, apart from helpers",
}


class Workload(Struct, frozen=True, gc=False):
    """The controller that creates a pod. A Deployment represents all of its ReplicaSets."""

    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"

    @property
    def kind_and_name(self) -> str:
        """KIND/NAME, as kubectl takes it."""
        return f"{self.kind.lower()}/{self.name}"


class SidecarConfig(Struct, frozen=True, gc=False):
    """The sidecar's configuration in a pod's spec."""

    policy: Policy = Policy()
    once: bool = False
    observing: bool = False
    exported_paths: frozenset[str] = frozenset()  # the files and directories of --export-files
    missing_files: tuple[str, ...] = ()  # container paths for which the export volume has no file
    registry: str = ""  # the value of --registry
    has_explicit_minimum: ResourcePair[bool] = NO_RESOURCES  # whether --min-cpu and --min-memory are set


class ContainerHints(Struct, frozen=True, gc=False):
    """The annotations and labels that identify the worker's container."""

    annotated_name: str = ""
    reason: str = ""
    primary_name: str = ""
    default_name: str = ""
    framework: str = ""  # a key of FRAMEWORKS

    @property
    def is_substrate_worker(self) -> bool:
        """Whether the pod belongs to a WorkerPool of Agent Substrate."""
        return self.framework == "substrate"


class ResizeState(Enum):
    """The reason why the kubelet has not applied a pod's latest resize."""

    UNOBSERVED = auto()  # status.observedGeneration is behind metadata.generation
    DEFERRED = auto()  # the kubelet will retry
    INFEASIBLE = auto()  # the kubelet will not retry


class PendingResize(Struct, frozen=True, gc=False):
    """A resize that the kubelet has not applied. `reason` and `message` are from the PodResizePending condition."""

    state: ResizeState
    reason: str | None = None
    message: str | None = None

    def format_message(self) -> str:
        """Return the clause that describes the resize in a decision's cause."""
        if self.state is ResizeState.UNOBSERVED:
            return "the kubelet has not observed them yet"
        return f"the kubelet reports the resize as {self.reason}: {self.message or 'no message'}"


class SchedulingState(Enum):
    """The reason why the scheduler has not placed a pod."""

    GATED = auto()  # the pod has a scheduling gate
    NO_SLOT = auto()  # the pod's cap on slots excludes at least one node, and no other node fits
    SPREAD = auto()  # like NO_SLOT, but the cause may instead be a hard topology spread constraint of the pod's own
    UNSCHEDULABLE = auto()  # no node fits, for another reason


class Pod(Struct, frozen=True, gc=False):
    """A pending or running pod."""

    uid: str
    namespace: str
    name: str
    node: str
    resources: PodResources
    selected: bool = False
    terminating: bool = False
    pool_name: str = ""  # the name by which `audit` groups pods
    suggested_selector: str = ""  # a label selector that matches the pod
    container_hints: ContainerHints = ContainerHints()
    container_ids: tuple[tuple[str, str], ...] = ()
    error: str = ""  # set if `resources` could not be computed
    started: bool | None = None  # whether an app container has ever run; None until the kubelet reports a status
    sidecar: SidecarConfig | None = None
    workload: Workload | None = None
    revision: str = ""  # identifies the pod template within the workload
    scheduling_constraints: SchedulingConstraints = SchedulingConstraints()
    scheduling_state: SchedulingState | None = None  # None if the pod is placed or has not been tried
    slot_settings: SlotSettings = NO_SLOT_SETTINGS
    # On a virtual node, the capacity of the machine that was provisioned for this pod.
    machine_capacity: ResourcePair[int] | None = None
    # The fixed share that a --once sidecar wrote to its termination message.
    termination_message_share: ResourcePair[int | None] = UNSET
    pending_resize: PendingResize | None = None
    resource_version: str = ""  # stored only while the pod could be replaced
    runtime_class: str = ""

    @property
    def namespaced_name(self) -> str:
        """NAMESPACE/NAME."""
        return f"{self.namespace}/{self.name}"

    @property
    def namespaced_pool_name(self) -> str:
        """NAMESPACE/POOL, or only the namespace if the pod has no pool."""
        return f"{self.namespace}/{self.pool_name}" if self.pool_name else self.namespace

    @property
    def is_blocked(self) -> bool:
        """Whether the pod is known not to get a node for now."""
        return self.scheduling_state is not None

    @property
    def lacks_slot(self) -> bool:
        """Whether the scheduler's message proves that no node has a free slot. See `NamespaceSlots.lacks_slot`."""
        return self.scheduling_state is SchedulingState.NO_SLOT and not self.terminating

    @property
    def may_lack_slot(self) -> bool:
        """Whether the pod is unschedulable, and its cap is a possible cause."""
        return self.scheduling_state in (SchedulingState.NO_SLOT, SchedulingState.SPREAD) and not self.terminating

    @property
    def unenforced_limits(self) -> ResourcePair[bool]:
        """Whether the container runtime would not apply a container's limit of each resource."""
        if not (self.runtime_class and is_gvisor(self.runtime_class)):
            return NO_RESOURCES
        has_cgroup_limit = self.resources.has_cgroup_limit
        return ResourcePair(not has_cgroup_limit.cpu, not has_cgroup_limit.memory)

    @property
    def lacks_limits(self) -> bool:
        """Whether the container that would be the worker lacks a CPU or memory limit."""
        container = infer_worker_container(self, "")
        return container is not None and container.lacks_limits


def select_worker_container(pod: Pod, container_flag: str) -> tuple[Container, str]:
    """Return the worker's container and the reason for selecting it. `container_flag` is the value of --container.

    Raise InputError if the named container does not exist, or if the pod or the container is invalid.
    """
    if pod.error:
        raise InputError(pod.error)
    container, reason = _select_container(pod, container_flag)
    if container.error:
        raise InputError(f"pod {pod.namespaced_name}: {container.error}")
    return container, SELECTION_MESSAGES[reason]


def infer_worker_container(pod: Pod, container_flag: str) -> Container | None:
    """Return the worker's container, or the most likely candidate if the configured name is invalid.

    A misconfigured worker must still be counted in the shares of the other workers.
    """
    try:
        return _select_container(pod, container_flag)[0]
    except InputError:
        return max(_list_candidates(pod), key=lambda container: container.lacks_limits, default=None)


def _list_candidates(pod: Pod) -> list[Container]:
    """Return the containers that can be the worker without the annotation, with native sidecars last."""
    candidates = [container for container in pod.resources.containers if container.is_worker_candidate]
    return sorted(candidates, key=lambda container: container.is_native_sidecar)


def _select_container(pod: Pod, container_flag: str) -> tuple[Container, str]:
    """Return the worker's container and a key of SELECTION_MESSAGES."""
    hints = pod.container_hints
    if hints.annotated_name:
        setting = f"the annotation {CONTAINER_ANNOTATION}"
        container = _find_container(pod, pod.resources.containers, hints.annotated_name, setting=setting)
        reason = hints.reason if hints.reason in SELECTION_MESSAGES else "annotation"
        return container, reason
    # The flag comes from an untrusted sidecar, so it can select only a candidate.
    candidate_list = _list_candidates(pod)
    candidates = {container.name: container for container in candidate_list}
    if hints.primary_name in candidates:
        return candidates[hints.primary_name], "primary"
    if container_flag or not candidates:
        return _find_container(pod, tuple(candidate_list), container_flag, setting="--container"), "flag"
    if hints.default_name in candidates and not is_istio_default(candidate_list, hints.default_name):
        return candidates[hints.default_name], "default"
    return select_by_convention(candidate_list, hints.framework)


def _find_container(pod: Pod, containers: tuple[Container, ...], name: str, *, setting: str) -> Container:
    for container in containers:
        if container.name == name:
            return container
    names = ", ".join(container.name for container in containers)
    raise InputError(
        f"pod {pod.namespaced_name} has no container {quote_value(name)}; set {setting} to one of: {names}"
    )


def get_limit_references(pod: Pod, container_name: str = "") -> tuple[str, ...]:
    """Return the downward API variables and files that refer to a limit that container `container_name` lacks.

    If `container_name` is empty, include every worker candidate.
    """
    references: tuple[str, ...] = ()
    for container in pod.resources.containers:
        is_included = container.name == container_name if container_name else container.is_worker_candidate
        if is_included:
            references += container.limit_references.cpu + container.limit_references.memory
    return references
