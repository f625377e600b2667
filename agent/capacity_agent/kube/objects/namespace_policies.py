"""The objects of a namespace that restrict or scale its pods, and the pods' resource usage."""

from collections.abc import Mapping

from msgspec import Struct, field

from capacity_agent.core.model.pods import Workload
from capacity_agent.kube.objects.schema import Fields

Quantities = Mapping[str, str]  # by resource name


class NamedMetadata(Fields, frozen=True):
    """The name and the annotations of an object."""

    name: str = ""
    namespace: str = ""
    annotations: Mapping[str, str] = {}


class Namespace(Fields, frozen=True):
    """A Namespace, whose annotations are the defaults of its pods' settings."""

    metadata: NamedMetadata = NamedMetadata()


class LimitRangeItem(Fields, frozen=True):
    """The constraints on each container, or on each pod's totals."""

    type: str = ""
    min: Quantities = field(default_factory=dict)
    max: Quantities = field(default_factory=dict)
    default: Quantities = field(default_factory=dict)
    default_request: Quantities = field(default_factory=dict)
    max_limit_request_ratio: Quantities = field(default_factory=dict)


class _LimitRangeSpec(Fields, frozen=True):
    limits: tuple[LimitRangeItem, ...] | None = None


class LimitRange(Fields, frozen=True):
    """A LimitRange."""

    metadata: NamedMetadata
    spec: _LimitRangeSpec = _LimitRangeSpec()

    def list_items(self, item_type: str) -> list[LimitRangeItem]:
        """Return the items whose type is `item_type`: Container or Pod."""
        return [item for item in self.spec.limits or () if item.type == item_type]


class _ScopeRequirement(Fields, frozen=True):
    scope_name: str
    operator: str = "Exists"
    values: tuple[str, ...] = ()

    def matches(self, scope_values: Mapping[str, str]) -> bool:
        value = scope_values.get(self.scope_name)
        is_match = value in self.values if self.operator in ("In", "NotIn") else value is not None
        return is_match == (self.operator in ("In", "Exists"))


class _ScopeSelector(Fields, frozen=True):
    match_expressions: tuple[_ScopeRequirement, ...] = ()


class _QuotaSpec(Fields, frozen=True):
    hard: Quantities = field(default_factory=dict)
    scopes: tuple[str, ...] = ()
    scope_selector: _ScopeSelector = _ScopeSelector()


class _QuotaStatus(Fields, frozen=True):
    used: Quantities = field(default_factory=dict)


class ResourceQuota(Fields, frozen=True):
    """A ResourceQuota."""

    metadata: NamedMetadata
    spec: _QuotaSpec = _QuotaSpec()
    status: _QuotaStatus = _QuotaStatus()

    def matches(self, scope_values: Mapping[str, str]) -> bool:
        """Return whether the quota applies to a pod that is in the scopes that are the keys of `scope_values`."""
        requirements = [*map(_ScopeRequirement, self.spec.scopes), *self.spec.scope_selector.match_expressions]
        return all(requirement.matches(scope_values) for requirement in requirements)


class _ScaleTarget(Fields, frozen=True):
    kind: str
    name: str


class _AutoscalerSpec(Fields, frozen=True):
    scale_target_ref: _ScaleTarget
    max_replicas: int


class Autoscaler(Fields, frozen=True):
    """A HorizontalPodAutoscaler."""

    metadata: NamedMetadata
    spec: _AutoscalerSpec

    @property
    def target(self) -> Workload:
        """The object that is scaled."""
        reference = self.spec.scale_target_ref
        return Workload(reference.kind, self.metadata.namespace, reference.name)


class _ContainerMetrics(Fields, frozen=True):
    name: str
    usage: Quantities = field(default_factory=dict)


class PodMetrics(Fields, frozen=True):
    """The current usage of a pod's containers, from the API group metrics.k8s.io."""

    metadata: NamedMetadata
    containers: tuple[_ContainerMetrics, ...] | None = None


class NamespacePolicies(Struct):
    """What was read of one namespace."""

    annotations: Mapping[str, str] = {}
    limit_ranges: list[LimitRange] = []
    quotas: list[ResourceQuota] = []
    autoscalers: list[Autoscaler] = []
    pod_metrics: dict[str, PodMetrics] = {}  # by the pod's name
