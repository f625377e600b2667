"""The checkpoint of the last capacity, which keeps the worker ready if the sidecar restarts during an outage."""

import os
from contextlib import suppress

import msgspec

from capacity_agent.core.messages.log_record import has_significant_change
from capacity_agent.core.model.decision import Decision, Outcome, Policy
from capacity_agent.sidecar.output.atomic_directory import AtomicDirectory
from capacity_agent.system.files import read_text

_FILE_NAME = "state.json"


class _CheckpointData(msgspec.Struct, frozen=True):
    key: str
    policy: Policy  # Informational only: a running worker keeps its share even if the policy changes.
    decision: Decision


class Checkpoint:
    """Saves and loads the last registered decision, in state.json under `directory`."""

    def __init__(self, directory: str, policy: Policy) -> None:
        self.directory = AtomicDirectory(directory, "--state-dir")
        self._path = f"{directory}/{_FILE_NAME}"
        self._policy = policy
        self._saved_decision: Decision | None = None

    def load(self, key: str) -> Decision | None:
        """Return the saved decision, or None if the file is missing, invalid, or not of the worker `key`."""
        try:
            checkpoint = msgspec.json.decode(read_text(self._path), type=_CheckpointData)
        except OSError, msgspec.DecodeError, RecursionError:
            return None
        decision = checkpoint.decision
        if checkpoint.key != key or decision.outcome is not Outcome.REGISTER or not decision.resources:
            return None
        return decision

    def save(self, key: str, decision: Decision) -> None:
        """Write `decision` if it changed significantly. Otherwise, only restore a modified or deleted file."""
        if self._saved_decision is None or has_significant_change(self._saved_decision, decision):
            self._saved_decision = decision
        checkpoint = _CheckpointData(key=key, policy=self._policy, decision=self._saved_decision)
        self.directory.write({_FILE_NAME: msgspec.json.encode(checkpoint)})

    def clear(self) -> None:
        """Delete the file, ignoring errors."""
        with suppress(OSError):
            os.unlink(self._path)
