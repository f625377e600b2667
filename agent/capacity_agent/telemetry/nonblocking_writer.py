"""Standard output and standard error for a service, which must keep working when nothing reads them."""

import io
import os
import select
import stat
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

# A cold start of a large cluster logs a few thousand records faster than a container runtime reads them.
MAX_BUFFERED_BYTES = 4 << 20
_BATCH_BYTES = 64 << 10
_BATCH_DELAY_SECONDS = 0.02


class NonBlockingWriter(io.RawIOBase):
    """A writer that never blocks or fails. When its buffer is full, it drops the oldest lines."""

    def __init__(self, descriptor: int) -> None:
        self.dropped_line_count = 0
        self.build_dropped_notice: Callable[[int], bytes] = lambda count: (
            b""
        )  # builds the line that reports dropped lines
        self._descriptor = descriptor
        self._changed = threading.Condition()
        self._lines: deque[bytes] = deque()
        self._buffered_bytes = 0
        self._reported_drop_count = 0
        self._busy_since: float | None = None  # when the write in progress began
        self._writer_thread: threading.Thread | None = None

    def writable(self) -> bool:
        """Return True."""
        return True

    def isatty(self) -> bool:
        """Return whether the descriptor is a terminal."""
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        """Buffer `data` as one line, or write it at once to a regular file. Return its length."""
        line = bytes(data)
        with self._changed:
            # A file never waits for a reader, and a line that is written at once survives a kill.
            if stat.S_ISREG(os.fstat(self._descriptor).st_mode):
                self._write_lines([line])
                return len(line)
            self._lines.append(line)
            self._buffered_bytes += len(line)
            while self._buffered_bytes > MAX_BUFFERED_BYTES:
                self._buffered_bytes -= len(self._lines.popleft())
                self.dropped_line_count += 1
            self._busy_since = self._busy_since or time.monotonic()
            self._changed.notify_all()
            if self._writer_thread is None:
                self._writer_thread = threading.Thread(target=self._run_writer, daemon=True)
                self._writer_thread.start()
        return len(line)

    def drain(self, timeout: float) -> None:
        """Wait until the buffer is empty, or until the reader has read nothing for `timeout` seconds."""
        with self._changed:
            while self._busy_since:
                remaining_seconds = self._busy_since + timeout - time.monotonic()
                if remaining_seconds <= 0:
                    return
                self._changed.wait(remaining_seconds)

    def _run_writer(self) -> None:
        while True:
            with self._changed:
                self._busy_since = time.monotonic() if self._lines else None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._lines)
                batch: list[bytes] = []
                bytes_after_batch = self._buffered_bytes - _BATCH_BYTES
                while self._lines and self._buffered_bytes > bytes_after_batch:
                    batch.append(self._lines.popleft())
                    self._buffered_bytes -= len(batch[-1])
            self._write_lines(batch)
            # Lines that arrive this fast are batched, since waking for each costs more than writing it.
            if 0 < self._buffered_bytes < _BATCH_BYTES:
                time.sleep(_BATCH_DELAY_SECONDS)

    def _write_lines(self, lines: list[bytes]) -> None:
        dropped_count = self.dropped_line_count
        data = b"".join(lines)
        if dropped_count > self._reported_drop_count:
            data = self.build_dropped_notice(dropped_count - self._reported_drop_count) + data
        try:
            while data:
                try:
                    written_bytes = os.write(self._descriptor, data)
                    data = data[written_bytes:]
                except BlockingIOError:  # a process that shares the descriptor has made it non-blocking
                    select.select([], [self._descriptor], [])
            self._reported_drop_count = dropped_count
        except OSError:  # the disk is full, or the reader is gone
            with self._changed:
                self.dropped_line_count += len(lines)


STDOUT = NonBlockingWriter(1)
STDERR = NonBlockingWriter(2)
