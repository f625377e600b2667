"""A directory whose files are replaced atomically, and restored if they are modified or deleted."""

import errno
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from capacity_agent.core.errors import CapacityError, InputError

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_Fingerprint = tuple[int, int, int]  # The inode, size and modification time.


class DiskFullError(CapacityError):
    """The volume is full. Unlike other write errors this is transient, so the worker waits."""


class SymbolicLink(NamedTuple):
    """An entry that is written as a symbolic link."""

    target: str


class AtomicDirectory:
    """Writes the files of the directory `path` atomically, and detects later changes to them."""

    def __init__(self, path: str, flag: str) -> None:
        """`flag` is the flag that error messages name."""
        self.path = path
        self._flag = flag
        self._written_files: Mapping[str, bytes | SymbolicLink] = {}
        self._fingerprints: dict[str, _Fingerprint] = {}

    def prepare(self) -> None:
        """Create the directory. Raises DiskFullError or InputError if it is not writable."""
        try:
            os.makedirs(self.path, exist_ok=True)
        except OSError as error:
            raise self._convert_error(error) from None
        if not os.access(self.path, os.W_OK | os.X_OK):
            raise self._convert_error(OSError(errno.EACCES, "it is read-only for this user"))

    def write(self, files: Mapping[str, bytes | SymbolicLink]) -> None:
        """Write `files`, keyed by relative path. No file is replaced until all temporary files are written."""
        if files == self._written_files and self.is_intact():
            return
        self.prepare()
        temporary_paths = {name: self._get_temporary_path(name) for name in files}
        try:
            for name, temporary_path in temporary_paths.items():
                self._create_parent_directories(name)
                _create_entry(temporary_path, files[name])
            fingerprints = {
                f"{self.path}/{name}": _get_fingerprint(temporary_path)
                for name, temporary_path in temporary_paths.items()
            }
            for name, temporary_path in temporary_paths.items():
                os.replace(temporary_path, f"{self.path}/{name}")
            for name in self._written_files.keys() - files.keys():
                _remove_if_exists(f"{self.path}/{name}")
        except OSError as error:
            for temporary_path in temporary_paths.values():
                with suppress(OSError):
                    os.unlink(temporary_path)
            raise self._convert_error(error) from None
        self._written_files = files
        self._fingerprints = fingerprints

    def is_intact(self) -> bool:
        """Return whether no other process has modified or deleted a written file."""
        try:
            return all(_get_fingerprint(path) == fingerprint for path, fingerprint in self._fingerprints.items())
        except OSError:
            return False

    def _get_temporary_path(self, name: str) -> str:
        directory, separator, base_name = name.rpartition("/")
        return f"{self.path}/{directory}{separator}.{base_name}.new"

    def _create_parent_directories(self, name: str) -> None:
        path = self.path
        for segment in name.split("/")[:-1]:
            path += f"/{segment}"
            if os.path.islink(path):  # The worker may have write access, so no existing link is followed.
                os.unlink(path)
            with suppress(FileExistsError):
                os.mkdir(path)
                os.chmod(path, 0o755)  # The worker may be another user.

    def _convert_error(self, error: OSError) -> CapacityError:
        message = f"cannot write to {self.path}: {error.strerror}"
        if error.errno in _DISK_FULL_ERRNOS:
            return DiskFullError(message)
        return InputError(f"{message}; give {self._flag} a writable directory")


def _create_entry(path: str, content: bytes | SymbolicLink) -> None:
    _remove_if_exists(path)  # The worker may have write access, so no existing link is followed.
    if isinstance(content, SymbolicLink):
        os.symlink(content.target, path)
        return
    with open(path, "xb") as file:
        os.fchmod(file.fileno(), 0o644)  # The worker may be another user.
        file.write(content)


def _remove_if_exists(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _get_fingerprint(path: str) -> _Fingerprint:
    status = os.lstat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns
