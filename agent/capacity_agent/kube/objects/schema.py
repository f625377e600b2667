"""The fields of Kubernetes' nodes and pods that are decoded. A Raw field is decoded later, and only if needed."""

import msgspec
from msgspec import Raw, field

from capacity_agent.core.errors import InputError
from capacity_agent.core.model.pods import CONTAINER_ANNOTATION
from capacity_agent.core.model.sidecar_settings import ANNOTATED_FLAGS, ANNOTATION_PREFIX
from capacity_agent.core.resources.amounts import RESOURCE_NAMES, UNSET, Resource, ResourcePair, map_resources
from capacity_agent.core.resources.quantity import parse_nanos

JSON_NULL = Raw(b"null")


class Fields(msgspec.Struct, frozen=True, rename="camel", gc=False):
    """The base of all structs that decode Kubernetes' camelCase JSON."""


class Amounts(Fields, frozen=True):
    """The CPU and memory quantities of a ResourceList."""

    cpu: str | int | float | None = None
    memory: str | int | float | None = None


class _NodeAmounts(Amounts, frozen=True):
    pods: str | int | float | None = None


class ResourceFields(Fields, frozen=True):
    """The ResourceRequirements of a container or a pod."""

    requests: Amounts | None = None
    limits: Amounts | None = None


class ContainerFields(Fields, frozen=True):
    """A container in a pod's spec."""

    name: str = ""
    resources: ResourceFields | None = None
    restart_policy: str | None = None
    args: Raw = JSON_NULL
    env: Raw = JSON_NULL
    volume_mounts: Raw = JSON_NULL
    ports: Raw = JSON_NULL


class Volume(Fields, frozen=True):
    """A volume in a pod's spec."""

    name: str = ""
    downward: Raw = field(default=JSON_NULL, name="downwardAPI")
    projected: Raw = JSON_NULL


class _Termination(Fields, frozen=True):
    exit_code: int = 0
    message: str = ""


class _ContainerState(Fields, frozen=True):
    running: Fields | None = None
    terminated: _Termination | None = None


class ContainerStatus(Fields, frozen=True):
    """A container in a pod's status."""

    name: str = ""
    resources: ResourceFields | None = None
    allocated_resources: Amounts | None = None
    container_id: str | None = field(default=None, name="containerID")
    restart_count: int = 0
    state: _ContainerState | None = None
    last_state: _ContainerState | None = None


class _Condition(Fields, frozen=True):
    type: str = ""
    status: str | bool | None = None
    reason: str | None = None
    message: str | None = None


class _Owner(Fields, frozen=True):
    kind: str = ""
    name: str = ""
    api_version: str = ""
    controller: bool | None = None


# One field for each annotated flag, named as its setting is: min_cpu for capacity-agent/min-cpu.
_SettingAnnotations = msgspec.defstruct(
    "_SettingAnnotations",
    [(flag.replace("-", "_"), str, field(default="", name=ANNOTATION_PREFIX + flag)) for flag in ANNOTATED_FLAGS],
    bases=(Fields,),
    frozen=True,
)


class Annotations(_SettingAnnotations, Fields, frozen=True):  # type: ignore[valid-type, misc]
    """The pod annotations that are read."""

    container: str = field(default="", name=CONTAINER_ANNOTATION)
    container_reason: str = field(default="", name="capacity-agent/container-reason")
    primary: str = field(default="", name="primary_container_name")
    default: str = field(default="", name="kubectl.kubernetes.io/default-container")
    provisioned: str = field(default="", name="CapacityProvisioned")
    on_full: str = field(default="", name="capacity-agent/on-full")
    spread: str = field(default="", name="capacity-agent/spread")
    node_group: str = field(default="", name="capacity-agent/node-group")


class _ObjectName(Fields, frozen=True):
    name: str = ""
    namespace: str = "default"
    uid: str | None = None  # An anonymiser may leave null.
    resource_version: str = ""


class Metadata(_ObjectName, frozen=True):
    """The ObjectMeta of a node or a pod."""

    labels: dict[str, str] | None = None
    annotations: Annotations | None = None
    owner_references: tuple[_Owner, ...] | None = None
    deletion_timestamp: str | None = None
    generation: int = 0
    managed_fields: Raw = JSON_NULL


class _Taint(Fields, frozen=True):
    key: str = ""
    effect: str = ""


class _NodeAssignment(Fields, frozen=True):
    node_name: str | None = None


class Spec(_NodeAssignment, frozen=True):
    """The spec of a node or a pod."""

    containers: tuple[ContainerFields, ...] | None = None
    init_containers: tuple[ContainerFields, ...] | None = None
    resources: ResourceFields | None = None
    overhead: Amounts | None = None
    volumes: tuple[Volume, ...] | None = None
    node_selector: Raw = JSON_NULL
    affinity: Raw = JSON_NULL
    tolerations: Raw = JSON_NULL
    topology_spread_constraints: Raw = JSON_NULL
    runtime_class_name: str | None = None
    host_network: bool | None = None
    dns_policy: str | None = None
    dns_config: Raw = JSON_NULL
    unschedulable: bool = False  # This field and `taints` belong to a node.
    taints: tuple[_Taint, ...] | None = None


class _PodIp(Fields, frozen=True):
    ip: str | None = None


class Status(Fields, frozen=True):
    """The status of a node or a pod."""

    phase: str | None = None
    conditions: tuple[_Condition, ...] | None = None
    container_statuses: tuple[ContainerStatus, ...] | None = None
    init_container_statuses: tuple[ContainerStatus, ...] | None = None
    resources: ResourceFields | None = None
    allocated_resources: Amounts | None = None
    observed_generation: int = 0
    allocatable: _NodeAmounts | None = None
    pod_ip: str | None = field(default=None, name="podIP")
    pod_ips: tuple[_PodIp, ...] | None = field(default=None, name="podIPs")


class KubeObject(Fields, frozen=True):
    """A node or a pod."""

    kind: str = ""
    metadata: Metadata = Metadata()
    spec: Spec | None = None
    status: Status | None = None
    error: str = field(default="", name="capacity-agent.problem")


class _ListMetadata(Fields, frozen=True):
    resource_version: str | None = None
    next: str | None = msgspec.field(default=None, name="continue")


class ObjectList(Fields, frozen=True):
    """A list of objects, or a single object if `items` is None."""

    kind: str = ""
    metadata: _ListMetadata | None = None
    items: list[Raw] | None = None


decode_object_list = msgspec.json.Decoder(ObjectList).decode


class _LooseMetadata(_ObjectName, frozen=True):
    labels: dict[str, object] | None = None


class _PartialObject(Fields, frozen=True):
    kind: str = ""
    metadata: _LooseMetadata = _LooseMetadata()
    spec: _NodeAssignment | None = None


# Not strict, because every scalar of a YAML dump arrives as a string.
_decode_kube_object = msgspec.json.Decoder(KubeObject, strict=False).decode


def decode_object(data: bytes | Raw) -> KubeObject:
    """Decode a node or a pod.

    An object with a field of the wrong type is returned with `error` set. It keeps its name, labels and node, so that
    the error affects no other node.
    """
    try:
        return _decode_kube_object(data)
    except msgspec.ValidationError as error:
        return _decode_invalid_object(data, error=str(error))


def _decode_invalid_object(data: bytes | Raw, *, error: str) -> KubeObject:
    partial = msgspec.json.decode(data, type=_PartialObject)
    metadata = Metadata(
        name=partial.metadata.name,
        namespace=partial.metadata.namespace,
        uid=partial.metadata.uid,
        resource_version=partial.metadata.resource_version,
        labels={key: str(value) for key, value in (partial.metadata.labels or {}).items()},
    )
    spec = Spec(node_name=partial.spec.node_name if partial.spec else None)
    return KubeObject(kind=partial.kind, metadata=metadata, spec=spec, error=error)


def parse_amounts(amounts: Amounts | None, field: str, saturate: bool = False) -> ResourcePair[int | None]:
    """Return `amounts` in nano units. Raise InputError, which names `field`, for an invalid quantity.

    With `saturate`, a quantity that is too large is capped instead of rejected.
    """

    def parse_amount(resource: Resource) -> int | None:
        value = getattr(amounts, RESOURCE_NAMES[resource])
        try:
            return None if value is None else parse_nanos(str(value), resource, saturate)
        except InputError as error:
            raise InputError(f"{field}.{RESOURCE_NAMES[resource]}: {error}") from None

    return UNSET if amounts is None else map_resources(parse_amount)
