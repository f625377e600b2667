"""Classifies the API server's denials. Authorization and every admission plugin answer 403, with different messages."""

import re

from capacity_agent.kube.client.errors import ApiError

_TRANSIENT_MESSAGE = re.compile(
    r"not yet ready to handle request"  # Any admission plugin, until its informers have synced.
    r'|is forbidden: (node "[^"]+" not found|failed to get node ")'  # PodResizeValidator and NodeDeclaredFeatures.
    r"|there was an error enforcing limit ranges"  # LimitRanger cannot list the LimitRanges.
    r"|status unknown for quota"  # The ResourceQuota's usage has not been computed yet.
    r"|not yet synced to use for admission"  # An admission policy's parameters are not cached yet.
)
_NODE_MESSAGE = re.compile(
    r"pod resize is only supported on linux nodes"
    r"|node didn't have enough allocatable resources"
    r"|which are not available on node"
)


def is_transient_denial(error: ApiError) -> bool:
    """Return whether a retry may succeed unchanged: the token has expired, or admission lacked data to decide."""
    return error.status == 401 or bool(_TRANSIENT_MESSAGE.search(error.message))


def is_node_denial(error: ApiError) -> bool:
    """Return whether admission denied a resize because the pod's node cannot apply it."""
    return bool(_NODE_MESSAGE.search(error.message))
