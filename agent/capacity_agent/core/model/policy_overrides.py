"""The flags of `audit` and `explain` that override the settings of a pod's sidecar."""

from msgspec import Struct

from capacity_agent.core.model.decision import OnUnlimited, Policy, is_read_once
from capacity_agent.core.model.pods import SidecarConfig
from capacity_agent.core.resources.amounts import ResourcePair


class PolicyOverrides(Struct, frozen=True, kw_only=True):
    """A field is None if its flag was not given. Any other value overrides, even if it equals the flag's default."""

    on_unlimited: ResourcePair[OnUnlimited] | None = None
    workers_per_node: int | None = None
    min_cpu: int | None = None
    min_memory: int | None = None
    once: bool | None = None
    exports: bool | None = None
    worker_rereads: bool | None = None
    set_limits: ResourcePair[bool] | None = None

    def apply_to(self, sidecar: SidecarConfig) -> Policy:
        """Return the policy that `sidecar` would have with these flags added to its own settings."""
        policy = sidecar.policy
        if self == NO_OVERRIDES:
            return policy
        exports = _apply_override(policy.exports, self.exports)
        # --once and --worker-rereads are mutually exclusive, so the latter also overrides the sidecar's --once.
        once = _apply_override(sidecar.once, self.once) and not self.worker_rereads
        worker_rereads = _apply_override(policy.exports and not policy.fixed, self.worker_rereads)
        min_cpu = _apply_override(policy.minimum.cpu, self.min_cpu)
        min_memory = _apply_override(policy.minimum.memory, self.min_memory)
        return Policy(
            on_unlimited=_apply_override(policy.on_unlimited, self.on_unlimited),
            workers_per_node=_apply_override(policy.workers_per_node, self.workers_per_node),
            minimum=ResourcePair(min_cpu, min_memory),
            fixed=is_read_once(once=once, exports=exports, rereads=worker_rereads, in_pod=True),
            exports=exports,
            set_limits=_apply_override(policy.set_limits, self.set_limits),
        )


NO_OVERRIDES = PolicyOverrides()


def _apply_override[T](value: T, override: T | None) -> T:
    return value if override is None else override
