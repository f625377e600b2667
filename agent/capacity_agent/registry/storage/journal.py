"""Changes made in memory that are not yet on disk.

Changing memory first lets each call see every earlier one with no lock. Nothing is acknowledged before its
change is committed, and a failed commit undoes that change and every later one.
"""

from collections.abc import Callable

from msgspec import Struct


class Change(Struct, frozen=True):
    """A write to one row, and the callback that reverts it in memory."""

    table: str
    key: str
    value: Struct | None  # None deletes
    undo: Callable[[], None]


class Journal:
    """The uncommitted changes, oldest first."""

    def __init__(self) -> None:
        self.pending: list[Change] = []

    def take_pending(self) -> list[Change]:
        """Remove and return all pending changes."""
        changes = self.pending
        self.pending = []
        return changes

    def roll_back(self, keep: int = 0) -> None:
        """Undo all but the first `keep` pending changes, newest first."""
        while len(self.pending) > keep:
            self.pending.pop().undo()

    def roll_back_batch(self, changes: list[Change]) -> None:
        """Undo the pending changes and then `changes`, whose commit failed."""
        self.pending[:0] = changes
        self.roll_back()
