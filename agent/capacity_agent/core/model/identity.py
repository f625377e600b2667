"""A worker's identity and its registration request."""

from msgspec import Struct, field

from capacity_agent.core.model.decision import Decision, Policy
from capacity_agent.core.model.node_view import CgroupLimits, Source, Worker, WorkerResource
from capacity_agent.core.resources.amounts import UNSET, ResourcePair, map_resources

MAX_NAME_LENGTH = 253
MAX_WORKERS_PER_NODE = 1000


class Host(Struct, frozen=True, gc=False):
    """The machine and cgroups that a worker reports outside Kubernetes, where no Pod or Node object exists."""

    allocatable: ResourcePair[int]
    limit: ResourcePair[int | None] = UNSET
    cgroup_id: ResourcePair[str] = field(default=ResourcePair("", ""), name="group")
    cpuset: str = ""
    # the ancestors of `cgroup_id` that have limits
    parent_cgroups: ResourcePair[CgroupLimits] = field(default=ResourcePair[CgroupLimits]((), ()), name="outer")


class Identity(Struct, frozen=True, gc=False):
    """The identity of a worker, in a pod or on a host."""

    node: str
    name: str
    namespace: str = ""
    uid: str = ""
    container: str = ""
    host: Host | None = None  # None in a pod

    @property
    def key(self) -> str:
        """The worker's unique key: the pod's UID, or NODE/NAME on a host."""
        return self.uid or f"{self.node}/{self.name}"

    @property
    def namespaced_name(self) -> str:
        """NAMESPACE/NAME, or only the name on a host."""
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class SidecarInstance(Struct, frozen=True, gc=False):
    """One sidecar process. A restart creates a new instance."""

    id: str
    epoch: int | None = None  # None until the registry has issued one


class RegistrationRequest(Struct, frozen=True, gc=False):
    """A sidecar's request to register a decision. The registry stores it."""

    identity: Identity
    instance: SidecarInstance = field(name="run")
    sequence: int
    policy: Policy
    decision: Decision
    view_version: int | None = None
    observing: bool = False
    once: bool = False
    version: str = ""
    running: bool = False  # the worker has started on an earlier decision


def build_host_worker(identity: Identity, host: Host) -> Worker:
    """Return the node view's entry for a worker outside Kubernetes."""
    resources = map_resources(
        lambda resource: WorkerResource(
            limit=host.limit[resource],
            source=Source.CGROUP,
            cgroup_id=host.cgroup_id[resource],
            parent_cgroups=host.parent_cgroups[resource],
        )
    )
    return Worker(identity.key, identity.name, resources, cpuset=host.cpuset)
