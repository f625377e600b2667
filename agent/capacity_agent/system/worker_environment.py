"""Reads the worker's identity and resources, in a pod or on a host outside Kubernetes."""

from msgspec.structs import replace

from capacity_agent.core.errors import InputError
from capacity_agent.core.model.decision import CgroupLimit, ObservedResources
from capacity_agent.core.model.identity import MAX_NAME_LENGTH, Host, Identity
from capacity_agent.core.model.node_view import CgroupLimits, WorkerPodInfo
from capacity_agent.core.resources.amounts import (
    RESOURCE_NAMES,
    ZERO,
    Resource,
    ResourcePair,
    map_resources,
    min_optional,
)
from capacity_agent.system import cgroup_discovery
from capacity_agent.system.cgroup import list_limit_files, parse_cpuset_millicores, read_cpuset, read_limit
from capacity_agent.system.cgroup_discovery import CgroupChains, CgroupNotFoundError
from capacity_agent.system.downward_api import PodInfo, read_podinfo
from capacity_agent.system.files import read_file_prefix
from capacity_agent.system.machine_info import read_affinity, read_host_allocatable, read_machine_capacity

# Each poll reads the downward API and the worker's own limits. The machine's capacity, the ancestor cgroups and a
# missing cgroup rarely change independently, so they are read only after a change, or at this interval.
_READS_PER_FULL_READ = 15


class PodEnvironment:
    """Reads a pod's downward API volume, and the cgroup of its worker container."""

    def __init__(self, root: str, *, node: str, container: str, host_cgroup: str) -> None:
        self._root = root
        self._node = node
        self._container = container
        self._host_cgroup = host_cgroup
        self._chains_by_container_id: dict[str, CgroupChains] = {}
        self._downward_info: PodInfo | None = None
        self._read_count = 0
        self._limit_files: list[str] = []  # Empty until the worker's cgroup is found.
        self._cache_key: object = None
        self._cached_result: tuple[Identity, ObservedResources] | None = None

    @property
    def requests(self) -> ResourcePair[int]:
        """The requests last read from the downward API. The allocation rule uses those in the pod object instead."""
        return self._downward_info.requests if self._downward_info else ZERO

    def read(self, pod_info: WorkerPodInfo | None = None) -> tuple[Identity, ObservedResources]:
        """Return the worker's identity and resources. Raise InputError if the downward API volume is invalid.

        `pod_info` comes from the registry, and identifies the container whose cgroup is read.
        """
        info = read_podinfo(self._root, self._downward_info)
        self._downward_info = info
        if not self._node:
            raise InputError("NODE_NAME is not set; set it from the field spec.nodeName")
        self._read_count += 1
        file_prefixes = {path: read_file_prefix(path) for path in self._limit_files}
        cache_key = (info, pod_info, file_prefixes, self._read_count // _READS_PER_FULL_READ)
        if self._cached_result and info.generation and self._cache_key == cache_key:
            return self._cached_result
        identity = Identity(
            node=self._node, name=info.name, namespace=info.namespace, uid=info.uid, container=self._container
        )
        cgroup_limits = self._read_container_limits(info.uid, pod_info)
        observed = ObservedResources(ResourcePair(*info.limits), cgroup_limits, read_machine_capacity(self._root))
        self._cache_key = cache_key
        self._cached_result = identity, observed
        return self._cached_result

    def _read_container_limits(self, uid: str, pod_info: WorkerPodInfo | None) -> ResourcePair[CgroupLimit]:
        self._limit_files = []
        if pod_info is None or not pod_info.container_id:
            return _build_unknown_limits("the worker's container has not started")
        container_id = pod_info.container_id
        try:
            chains = self._chains_by_container_id.get(container_id) or self._find_cgroup(uid, container_id)
        except CgroupNotFoundError as error:
            return _build_unknown_limits(str(error))
        cgroup_limits, _ = _read_limits(chains, _read_cpu_list(chains))
        # The process through which the cgroup was found may have exited, so a failed read repeats the search.
        self._chains_by_container_id = {}
        if any(cgroup_limit.limit for cgroup_limit in cgroup_limits):
            self._chains_by_container_id = {container_id: chains}
            self._limit_files = [path for name, chain in chains.items() for path in list_limit_files(chain, name)]
        return cgroup_limits

    def _find_cgroup(self, uid: str, container_id: str) -> CgroupChains:
        if self._host_cgroup:
            mount = f"{self._root}/{self._host_cgroup.strip('/')}"
            return cgroup_discovery.find_cgroup_in_host_mount(mount, uid, container_id)
        return cgroup_discovery.find_cgroup_by_process(self._root, uid, container_id)


class HostEnvironment:
    """Reads the machine's capacity and this process's own cgroup, outside Kubernetes."""

    def __init__(self, root: str, node: str, name: str) -> None:
        self._root = root
        self._node = node
        self._name = name

    def read(self, pod_info: WorkerPodInfo | None = None) -> tuple[Identity, ObservedResources]:
        """Return the worker's identity and resources. `pod_info` is ignored."""
        unknown_reason = ""
        try:
            chains = cgroup_discovery.find_own_cgroup(self._root)
        except CgroupNotFoundError as error:
            chains = {}
            unknown_reason = str(error)
        allocatable = read_host_allocatable(self._root)
        cpu_lists = (_read_cpu_list(chains), read_affinity(self._root))
        cpuset = min(cpu_lists, key=lambda cpus: parse_cpuset_millicores(cpus) or allocatable.cpu)
        cgroup_limits, parent_cgroups = _read_limits(chains, cpuset, unknown_reason)
        host = Host(
            allocatable=allocatable,
            limit=map_resources(lambda resource: _get_numeric_limit(cgroup_limits[resource])),
            cgroup_id=map_resources(lambda resource: cgroup_limits[resource].cgroup_id),
            cpuset=cpuset[:MAX_NAME_LENGTH],
            parent_cgroups=parent_cgroups,
        )
        return Identity(self._node, self._name, host=host), ObservedResources(cgroup=cgroup_limits)


WorkerEnvironment = PodEnvironment | HostEnvironment


def _get_numeric_limit(cgroup_limit: CgroupLimit) -> int | None:
    return cgroup_limit.limit if isinstance(cgroup_limit.limit, int) else None


def _read_cpu_list(chains: CgroupChains) -> str:
    return read_cpuset(chains["cpuset"]) if "cpuset" in chains else ""


def _read_limits(
    chains: CgroupChains, cpuset: str, unknown_reason: str = ""
) -> tuple[ResourcePair[CgroupLimit], ResourcePair[CgroupLimits]]:
    """Return each resource's limit and its limited ancestor cgroups. `cpuset` lowers the shared CPU limit."""

    def read_resource_limit(resource: Resource) -> tuple[CgroupLimit, CgroupLimits]:
        if chain := chains.get(RESOURCE_NAMES[resource]):
            return read_limit(chain, resource)
        return CgroupLimit(unknown_reason=unknown_reason or f"no {RESOURCE_NAMES[resource]} cgroup is mounted"), ()

    (cpu, cpu_parents), (memory, memory_parents) = map_resources(read_resource_limit)
    cpu = replace(cpu, shared_limit=min_optional(cpu.shared_limit, parse_cpuset_millicores(cpuset)))
    return ResourcePair(cpu, memory), ResourcePair(cpu_parents, memory_parents)


def _build_unknown_limits(reason: str) -> ResourcePair[CgroupLimit]:
    return ResourcePair(CgroupLimit(unknown_reason=reason), CgroupLimit(unknown_reason=reason))
