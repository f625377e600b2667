"""What the name of a pod's RuntimeClass shows about its container runtime."""

_GVISOR_NAMES = ("gvisor", "runsc")
# These runtimes start containers on the node's own kernel.
_HOST_KERNEL_PREFIXES = ("runc", "crun", "youki", "nvidia", "sysbox")


def is_gvisor(runtime_class: str) -> bool:
    """Return whether all of the pod's containers run in one gVisor sandbox, which only the pod's cgroup limits."""
    return any(name in runtime_class for name in _GVISOR_NAMES)


def has_dedicated_machine(runtime_class: str) -> bool:
    """Return whether the machine that the pod sees may be its own VM or sandbox, and not its node's."""
    return bool(runtime_class) and not runtime_class.startswith(_HOST_KERNEL_PREFIXES)
