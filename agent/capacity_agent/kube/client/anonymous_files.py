"""Passes bytes to libraries that accept only a path, without creating a file that could outlive the process."""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def open_pipe_path(content: bytes) -> Iterator[str]:
    """Yield a path from which `content` can be read once. It is a pipe, so `content` never reaches a file system."""
    read_descriptor, write_descriptor = os.pipe()

    def write_content() -> None:
        with open(write_descriptor, "wb") as writer:
            writer.write(content)

    # `content` may exceed the pipe's buffer, so the write must run concurrently with the caller's read.
    threading.Thread(target=write_content, daemon=True).start()
    with open(read_descriptor, "rb") as reader:
        try:
            yield f"/dev/fd/{read_descriptor}"
        finally:
            reader.read()  # Unblocks the writer, which would get SIGPIPE if the pipe were closed first.


@contextmanager
def open_rereadable_path(content: bytes) -> Iterator[str]:
    """Yield a path from which `content` can be read repeatedly. `content` must not be secret.

    On Linux the file has no name. On macOS all readers of /dev/fd/N share one offset, so the file needs a name.
    """
    if sys.platform == "linux":
        with tempfile.TemporaryFile(buffering=0) as unnamed_file:
            unnamed_file.write(content)
            yield f"/dev/fd/{unnamed_file.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as named_file:
            named_file.write(content)
            yield named_file.name
