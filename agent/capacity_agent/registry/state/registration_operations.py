"""The operations that a sidecar performs on the cluster cache: watch its node, register and deregister."""

from msgspec.structs import replace

from capacity_agent.core.errors import InputError, LimitError, PermissionDeniedError, StaleViewError, UnavailableError
from capacity_agent.core.model.identity import MAX_WORKERS_PER_NODE, Identity, RegistrationRequest, SidecarInstance
from capacity_agent.core.model.node_view import WorkerPodInfo
from capacity_agent.core.resources.amounts import ZERO, fits_within
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.grant import GrantContext, compute_grant, takes_share
from capacity_agent.registry.state.host_node_state import HostNodeState
from capacity_agent.registry.state.node_state import NodeState
from capacity_agent.registry.state.registration import Registration, Stream, build_next_registration, check_caller

MAX_STREAMS_PER_WORKER = 4
MAX_WORKERS = 200_000


def open_stream(cluster_cache: ClusterCache, stream: Stream) -> None:
    """Add `stream` to the cache, after checking its caller and the limits."""
    identity = stream.identity
    _check_mode(cluster_cache, identity)
    _check_worker_limits(cluster_cache, identity)
    _check_stream_caller(cluster_cache, stream)
    if len(cluster_cache.streams.get(identity.key, ())) >= MAX_STREAMS_PER_WORKER:
        raise LimitError(f"{identity.namespaced_name} has {MAX_STREAMS_PER_WORKER} streams open, which is the limit")
    cluster_cache.add_stream(stream)


def get_stream_state(cluster_cache: ClusterCache, stream: Stream) -> tuple[NodeState, WorkerPodInfo]:
    """Return the node and pod data to send on `stream`. Raise UnavailableError if there is none yet."""
    _check_stream_caller(cluster_cache, stream)
    node_state = _find_node_state(cluster_cache, stream.identity)
    return node_state, node_state.get_pod_info(stream)


def register_worker(
    cluster_cache: ClusterCache, request: RegistrationRequest, owner: str, *, traceparent: str = ""
) -> tuple[Registration | None, Registration]:
    """Apply `request`. Return the previous and the new registration, which are one object if nothing changed."""
    identity = request.identity
    _check_mode(cluster_cache, identity)
    _check_worker_limits(cluster_cache, identity)
    previous = cluster_cache.registrations.get(identity.key)
    check_caller(registration=previous, identity=identity, instance=request.instance, owner=owner)
    node_state = _find_node_state(cluster_cache, identity)
    if previous and previous.request.identity.node != identity.node:
        # Only a restored etcd schedules a pod twice. The previous share belongs to the other node.
        cluster_cache.store_registration(previous.request.identity, None)
        previous = None
    if previous and _is_outdated_request(request, previous):
        return previous, previous
    is_recovering = cluster_cache.share_recovery.is_recovering(request, previous)
    context = node_state.build_grant_context(identity, is_recovering=is_recovering)
    registration = build_next_registration(previous, request, owner)
    registration, wait_reason = compute_grant(registration, context, node_state.statuses)
    is_view_stale = request.view_version not in (None, node_state.version)
    if is_view_stale and (wait_reason or registration.granted != request.decision.capacity):
        raise StaleViewError(f"{node_state.name} has changed since that decision")
    previous_grant = previous.granted if previous else ZERO
    if wait_reason or not fits_within(registration.granted, previous_grant):
        blocking_reason = _get_blocking_reason(
            cluster_cache, registration=registration, context=context, node_state=node_state, wait_reason=wait_reason
        )
        if blocking_reason:
            raise UnavailableError(f"no worker is admitted and no share increases while {blocking_reason}")
    if previous is None:
        last_index = max((other.arrival_index for other in node_state.registrations.values()), default=0)
        registration = replace(registration, arrival_index=last_index + 1)
    if previous == registration:
        return previous, previous
    registration = replace(registration, traceparent=traceparent)
    cluster_cache.store_registration(identity, registration)
    if previous and previous.epoch != registration.epoch:
        # A new sidecar instance retries a rejected resize, although no status has changed.
        cluster_cache.notify_node_changed(identity.node)
    return previous, registration


def deregister_worker(
    cluster_cache: ClusterCache, identity: Identity, *, instance: SidecarInstance, owner: str
) -> bool:
    """End the registration of `instance`, and return whether it had one. A pod's record stays until its deletion."""
    registration = cluster_cache.registrations.get(identity.key)
    check_caller(registration=registration, identity=identity, instance=instance, owner=owner)
    if registration is None or registration.request.instance.id != instance.id or registration.ended:
        return False
    ended_registration = replace(registration, ended=True) if cluster_cache.in_cluster else None
    cluster_cache.store_registration(registration.request.identity, ended_registration)
    return True


def _is_outdated_request(request: RegistrationRequest, registration: Registration) -> bool:
    """Return whether the sender of `request` has since deregistered or sent a later request."""
    if registration.request.instance.id != request.instance.id:
        return False
    return registration.ended or request.sequence < registration.request.sequence


def _get_blocking_reason(
    cluster_cache: ClusterCache,
    *,
    registration: Registration,
    context: GrantContext,
    node_state: NodeState,
    wait_reason: str,
) -> str:
    """Return why the grant of `registration` cannot grow now, or "" if it can."""
    if cluster_cache.is_being_replaced(registration.request.identity.key):
        return "its pod is being replaced"
    if cluster_cache.outage_cause is not None:
        return cluster_cache.outage_cause
    if wait_reason:
        return wait_reason
    if not takes_share(registration, context.worker, node_state.view):
        return ""
    if node_state.view.error:
        return node_state.view.error
    if context.is_recovering:
        return ""
    return cluster_cache.share_recovery.get_blocking_reason(registration.request, node_state, cluster_cache.streams)


def _check_stream_caller(cluster_cache: ClusterCache, stream: Stream) -> None:
    registration = cluster_cache.registrations.get(stream.identity.key)
    check_caller(registration=registration, identity=stream.identity, instance=stream.instance, owner=stream.owner)


def _check_mode(cluster_cache: ClusterCache, identity: Identity) -> None:
    if cluster_cache.in_cluster and identity.host:
        raise InputError("this registry serves a cluster's pods; mount the downward API at /etc/podinfo")
    if not cluster_cache.in_cluster and not identity.host:
        raise InputError("this registry watches no cluster, so it cannot see a pod's node; use the cluster's registry")


def _check_worker_limits(cluster_cache: ClusterCache, identity: Identity) -> None:
    if identity.key in cluster_cache.registrations or identity.key in cluster_cache.streams:
        return
    node_state = cluster_cache.nodes.get(identity.node)
    is_node_full = isinstance(node_state, HostNodeState) and len(node_state.statuses) >= MAX_WORKERS_PER_NODE
    worker_count = max(len(cluster_cache.registrations), len(cluster_cache.streams))
    if is_node_full or worker_count >= MAX_WORKERS:
        raise LimitError(f"the limit is {MAX_WORKERS_PER_NODE} workers on a node, and {MAX_WORKERS} in all")


def _find_node_state(cluster_cache: ClusterCache, identity: Identity) -> NodeState:
    """Return the node of `identity`. In a cluster, check `identity` against its pod first."""
    cluster_cache.require_synced()
    if identity.host:
        return cluster_cache.nodes.get(identity.node) or HostNodeState(identity.node)
    pod = cluster_cache.pods.get(identity.key)
    if pod is None or not pod.node:
        message = f"the capacity registry has no pod {identity.namespaced_name} (uid {identity.uid}) on a node"
        raise UnavailableError(cluster_cache.outage_cause or message)
    if pod.node != identity.node or pod.namespaced_name != identity.namespaced_name:
        raise PermissionDeniedError(
            f"that uid is not {identity.namespaced_name} on {identity.node}; check NODE_NAME and /etc/podinfo"
        )
    node_state = cluster_cache.cluster_nodes[pod.node]
    if node_state.node is None or node_state.node.error:
        raise UnavailableError(node_state.view.error)
    return node_state
