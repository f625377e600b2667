"""Converts a sidecar's requests to and from protobuf. Decoding raises InputError for an invalid field."""

from capacity_agent.core.errors import InputError
from capacity_agent.core.model.decision import OnUnlimited, Outcome, Policy
from capacity_agent.core.model.identity import (
    MAX_NAME_LENGTH,
    MAX_WORKERS_PER_NODE,
    Host,
    Identity,
    RegistrationRequest,
    SidecarInstance,
)
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.wire.decisions import (
    ProtoEnumMap,
    decode_amounts,
    decode_decision,
    encode_amounts,
    encode_decision,
    get_optional_field,
)
from capacity_agent.wire.v1 import registry_pb2 as pb
from capacity_agent.wire.views import decode_cgroups, encode_cgroups

_POLICIES = ProtoEnumMap(OnUnlimited, pb.OnUnlimited, "ON_UNLIMITED_")
# Far above any machine, yet small enough that the sums for a node stay within int64.
_MAX_AMOUNT = 2**52
_MAX_CGROUP_DEPTH = 32


def check_name(field: str, text: str, required: bool = True) -> str:
    """Return `text`. Raise InputError if it is too long, not printable, or empty although `required`."""
    if len(text) > MAX_NAME_LENGTH or not text.isprintable() or (required and not text):
        raise InputError(f"{field} must be {int(required)} to {MAX_NAME_LENGTH} printable characters")
    return text


def encode_identity(identity: Identity) -> pb.Identity:
    """Convert `identity` to an Identity message."""
    return pb.Identity(
        node=identity.node,
        name=identity.name,
        namespace=identity.namespace,
        uid=identity.uid,
        container=identity.container,
        host=_encode_host(identity.host) if identity.host else None,
    )


def _encode_host(host: Host) -> pb.Host:
    return pb.Host(
        allocatable=encode_amounts(host.allocatable),
        cpu_limit_milli=host.limit.cpu,
        memory_limit_bytes=host.limit.memory,
        cpu_group=host.cgroup_id.cpu,
        memory_group=host.cgroup_id.memory,
        cpuset=host.cpuset,
        cpu_outer=encode_cgroups(host.parent_cgroups.cpu),
        memory_outer=encode_cgroups(host.parent_cgroups.memory),
    )


def decode_identity(message: pb.Identity) -> Identity:
    """Validate `message`, and return the identity of a pod or, if `host` is set, of a process on a host."""
    node = check_name("identity.node", message.node)
    name = check_name("identity.name", message.name)
    if not message.HasField("host"):
        return Identity(
            node=node,
            name=name,
            namespace=check_name("identity.namespace", message.namespace),
            uid=check_name("identity.uid", message.uid),
            container=check_name("identity.container", message.container, required=False),
        )
    if "/" in node:
        raise InputError("identity.node must not contain a slash")
    return Identity(node=node, name=name, host=_decode_host(message.host))


def _decode_host(message: pb.Host) -> Host:
    allocatable = decode_amounts(message.allocatable)
    limits = ResourcePair(
        get_optional_field(message, "cpu_limit_milli"), get_optional_field(message, "memory_limit_bytes")
    )
    is_allocatable_valid = all(0 < amount < _MAX_AMOUNT for amount in allocatable)
    are_limits_valid = all(limit is None or limit > 0 for limit in limits)
    if not (is_allocatable_valid and are_limits_valid):
        raise InputError("the amounts in identity.host must be positive")
    for name in (message.cpu_group, message.memory_group, message.cpuset):
        check_name("identity.host", name, required=False)
    parent_cgroups = ResourcePair(decode_cgroups(message.cpu_outer), decode_cgroups(message.memory_outer))
    for cgroups in parent_cgroups:
        if len(cgroups) > _MAX_CGROUP_DEPTH or any(limit < 1 for _, limit in cgroups):
            raise InputError(
                f"identity.host may name at most {_MAX_CGROUP_DEPTH} outer cgroups, each with a positive limit"
            )
        for cgroup_id, _ in cgroups:
            check_name("identity.host", cgroup_id)
    return Host(
        allocatable=allocatable,
        limit=limits,
        cgroup_id=ResourcePair(message.cpu_group, message.memory_group),
        cpuset=message.cpuset,
        parent_cgroups=parent_cgroups,
    )


def encode_instance(instance: SidecarInstance) -> pb.Run:
    """Convert `instance` to a Run message."""
    return pb.Run(id=instance.id, epoch=instance.epoch)


def decode_instance(message: pb.Run) -> SidecarInstance:
    """Validate `message`, and return the sidecar instance."""
    if not 0 <= message.epoch < _MAX_AMOUNT:
        raise InputError("run.epoch must be one that the registry issued")
    return SidecarInstance(check_name("run.id", message.id), get_optional_field(message, "epoch"))


def encode_policy(policy: Policy) -> pb.Policy:
    """Convert `policy` to a Policy message."""
    return pb.Policy(
        cpu=_POLICIES.numbers[policy.on_unlimited.cpu],
        memory=_POLICIES.numbers[policy.on_unlimited.memory],
        workers_per_node=policy.workers_per_node,
        minimum=encode_amounts(policy.minimum),
        fixed=policy.fixed,
        exports=policy.exports,
        set_cpu_limit=policy.set_limits.cpu,
        set_memory_limit=policy.set_limits.memory,
    )


def decode_policy(message: pb.Policy) -> Policy:
    """Validate `message`, and return the policy. An unknown OnUnlimited value becomes DIVIDE."""
    if not 0 <= message.workers_per_node <= MAX_WORKERS_PER_NODE:
        raise InputError(f"policy.workers_per_node must be at most {MAX_WORKERS_PER_NODE}")
    on_unlimited = ResourcePair(
        *(_POLICIES.get_member(number) or OnUnlimited.DIVIDE for number in (message.cpu, message.memory))
    )
    return Policy(
        on_unlimited=on_unlimited,
        workers_per_node=message.workers_per_node,
        minimum=decode_amounts(message.minimum),
        fixed=message.fixed,
        exports=message.exports,
        set_limits=ResourcePair(message.set_cpu_limit, message.set_memory_limit),
    )


def encode_registration_request(request: RegistrationRequest) -> pb.RegisterRequest:
    """Convert `request` to a RegisterRequest message."""
    return pb.RegisterRequest(
        identity=encode_identity(request.identity),
        run=encode_instance(request.instance),
        sequence=request.sequence,
        policy=encode_policy(request.policy),
        decision=encode_decision(request.decision),
        view_version=request.view_version,
        observing=request.observing,
        once=request.once,
        version=request.version,
        running=request.running,
    )


def decode_registration_request(message: pb.RegisterRequest) -> RegistrationRequest:
    """Validate `message`, and return the registration request."""
    decision = decode_decision(message.decision)
    if decision.outcome is Outcome.REGISTER and (decision.resources is None or min(decision.capacity) < 0):
        raise InputError("a decision to register needs a cpu and a memory value of zero or more")
    return RegistrationRequest(
        identity=decode_identity(message.identity),
        instance=decode_instance(message.run),
        sequence=message.sequence,
        policy=decode_policy(message.policy),
        decision=decision,
        view_version=get_optional_field(message, "view_version"),
        observing=message.observing,
        once=message.once,
        version=check_name("version", message.version, required=False),
        running=message.running,
    )
