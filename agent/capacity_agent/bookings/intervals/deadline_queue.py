"""A priority queue of keys, ordered by deadline."""

from bisect import bisect_left, insort
from operator import itemgetter

BLOCK_SIZE = 1000


class DeadlineQueue:
    """A sorted list split into blocks. A heap would need tombstones, and compacting them would block the event loop."""

    def __init__(self) -> None:
        self._deadlines: dict[str, int] = {}
        self._blocks: list[list[tuple[int, str]]] = []

    def __len__(self) -> int:
        return len(self._deadlines)

    def set_deadline(self, key: str, deadline: int | None) -> None:
        """Insert or move `key`. A `deadline` of None removes it."""
        if key in self._deadlines:
            self._remove_key(key)
        if deadline is None:
            return
        self._deadlines[key] = deadline
        entry = (deadline, key)
        if not self._blocks:
            self._blocks.append([entry])
            return
        block_index = self._find_block_index(entry)
        block = self._blocks[block_index]
        insort(block, entry)
        if len(block) == 2 * BLOCK_SIZE:
            self._blocks[block_index : block_index + 1] = block[:BLOCK_SIZE], block[BLOCK_SIZE:]

    def peek_expired_key(self, now: int) -> str | None:
        """Return the key with the earliest deadline if that is at or before `now`, without removing it."""
        if not self._blocks:
            return None
        deadline, key = self._blocks[0][0]
        return key if deadline <= now else None

    def _remove_key(self, key: str) -> None:
        entry = (self._deadlines.pop(key), key)
        block_index = self._find_block_index(entry)
        block = self._blocks[block_index]
        del block[bisect_left(block, entry)]
        if not block:
            del self._blocks[block_index]

    def _find_block_index(self, entry: tuple[int, str]) -> int:
        return bisect_left(self._blocks, entry, hi=len(self._blocks) - 1, key=itemgetter(-1))
