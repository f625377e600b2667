"""The termination message that `kubectl describe pod` shows. It names annotations instead of flags."""

import os
from contextlib import suppress

from capacity_agent.cli.flags.flag import SettingError
from capacity_agent.core.errors import CapacityError
from capacity_agent.core.model.sidecar_settings import ANNOTATED_FLAGS, ANNOTATION_PREFIX
from capacity_agent.telemetry.text import escape_control_characters

_TERMINATION_LOG = "/dev/termination-log"
_MAX_MESSAGE_BYTES = 4096


def format_pod_error(error: Exception) -> str:
    """Return the message for `error`. An invalid setting is reported by the name of its annotation."""
    if isinstance(error, SettingError) and error.from_variable and error.setting in ANNOTATED_FLAGS:
        return (
            f"the annotation {ANNOTATION_PREFIX}{error.setting}: {error.detail}. "
            "Correct it on the pod or its namespace, "
            'or leave the sidecar out with capacity-agent/inject: "false"'
        )
    return str(error) if isinstance(error, CapacityError) else f"the sidecar failed: {error!r}"


def write_termination_log(path: str, message: str) -> None:
    """Write `message` to `path`, or to /dev/termination-log if it exists. The kubelet puts it in the pod's status."""
    if path or os.path.exists(_TERMINATION_LOG):
        with suppress(OSError), open(path or _TERMINATION_LOG, "wb") as file:
            file.write(escape_control_characters(message).encode()[: _MAX_MESSAGE_BYTES - 1] + b"\n")
