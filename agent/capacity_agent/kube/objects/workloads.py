"""Parses the spec of a Deployment, ReplicaSet, StatefulSet, DaemonSet or Job from Kubernetes' JSON."""

from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from capacity_agent.core.errors import InputError
from capacity_agent.core.model.pods import Workload
from capacity_agent.core.model.workload_spec import WorkloadSpec, build_rolling_update_spec, build_unknown_strategy_spec
from capacity_agent.kube.objects.schema import Fields


class _RollingUpdate(Fields, frozen=True):
    max_surge: int | str | None = None
    max_unavailable: int | str | None = None


class _Strategy(Fields, frozen=True):
    type: str = "RollingUpdate"
    rolling_update: _RollingUpdate | None = None


class _Spec(Fields, frozen=True):
    replicas: int = 1
    strategy: _Strategy | None = None
    update_strategy: _Strategy | None = None
    pod_management_policy: str = "OrderedReady"
    parallelism: int = 1
    completions: int | None = None


class _Status(Fields, frozen=True):
    succeeded: int = 0


class _Annotations(Fields, frozen=True):
    # During a canary, each ReplicaSet of an Argo Rollout has only a part of the replicas.
    rollout_replicas: int | None = msgspec.field(default=None, name="rollout.argoproj.io/desired-replicas")


class _Owner(Fields, frozen=True):
    controller: bool | None = None


class _Metadata(Fields, frozen=True):
    annotations: _Annotations | None = None
    owner_references: tuple[_Owner, ...] | None = None


class _WorkloadObject(Fields, frozen=True):
    metadata: _Metadata = _Metadata()
    spec: _Spec = _Spec()
    status: _Status | None = None


_DEPLOYMENT_DEFAULTS = _RollingUpdate("25%", "25%")
_DAEMON_SET_DEFAULTS = _RollingUpdate(0, 1)


def list_spec_sources(workload: Workload, revision: str) -> list[Workload]:
    """Return the objects to try in order for the spec of `workload`, one of whose pods has `revision`.

    Other controllers name their ReplicaSets as a Deployment does, so a missing Deployment falls back to that.
    """
    replica_set = replace(workload, kind="ReplicaSet", name=f"{workload.name}-{revision}")
    match workload.kind:
        case "Deployment":
            return [workload, replica_set]
        case "Rollout":
            return [replica_set]
    return [workload]


def get_workload_path(workload: Workload) -> str:
    """Return the API path of `workload`, which is of a built-in kind."""
    group = "batch" if workload.kind == "Job" else "apps"
    namespace = quote(workload.namespace, "")
    return f"/apis/{group}/v1/namespaces/{namespace}/{workload.kind.lower()}s/{quote(workload.name, '')}"


def parse_workload_spec(kind: str, data: bytes | msgspec.Raw) -> WorkloadSpec:
    """Parse a workload of a built-in `kind`. Raise InputError if it is malformed."""
    try:
        return _build_spec(kind, msgspec.json.decode(data, type=_WorkloadObject, strict=False))
    except ValueError as error:
        raise InputError(f"a {kind} cannot be read: {error}") from None


def _build_spec(kind: str, workload_object: _WorkloadObject) -> WorkloadSpec:
    spec = workload_object.spec
    match kind:
        case "Job" if spec.completions is not None:
            remaining_count = spec.completions - (workload_object.status or _Status()).succeeded
            return WorkloadSpec(min(spec.parallelism, remaining_count))
        case "Job":
            return WorkloadSpec(spec.parallelism)
        case "Deployment":
            return _build_strategy_spec(spec.replicas, spec.strategy, _DEPLOYMENT_DEFAULTS)
        case "DaemonSet":
            return replace(_build_strategy_spec(1, spec.update_strategy, _DAEMON_SET_DEFAULTS), is_per_node=True)
        case "StatefulSet":
            return WorkloadSpec(spec.replicas, ordered=spec.pod_management_policy == "OrderedReady")
    metadata = workload_object.metadata
    if not any(owner.controller for owner in metadata.owner_references or ()):
        return WorkloadSpec(spec.replicas)
    return build_unknown_strategy_spec((metadata.annotations or _Annotations()).rollout_replicas or spec.replicas)


def _build_strategy_spec(replicas: int, strategy: _Strategy | None, defaults: _RollingUpdate) -> WorkloadSpec:
    if strategy and strategy.type != "RollingUpdate":
        return WorkloadSpec(replicas)
    rolling_update = strategy.rolling_update if strategy and strategy.rolling_update else defaults
    max_surge = defaults.max_surge if rolling_update.max_surge is None else rolling_update.max_surge
    max_unavailable = rolling_update.max_unavailable
    if max_unavailable is None:
        max_unavailable = defaults.max_unavailable
    return build_rolling_update_spec(replicas, max_surge or 0, max_unavailable or 0)
