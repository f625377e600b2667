"""Reads the files of a dump: one file, a directory, or a tar or zip archive, each with or without gzip."""

import io
import math
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, NamedTuple, cast
lazy import gzip
lazy import tarfile
lazy import zipfile

from capacity_agent.core.errors import InputError

MAX_BYTES = 4 << 30
# Below FREE_BYTES any ratio is allowed. Above it, gzip comes near 1,000 only for data that repeats a few bytes.
MAX_EXPANSION = 500
FREE_BYTES = 8 << 20
MAX_TAR_HEADER_BYTES = 1 << 20  # tarfile reads an extended header into memory, whatever its size.
EXCEEDS_MEMORY = "expands to more than fits in memory; if it is a dump, split it into several --cluster files"
_CHUNK_BYTES = 1 << 20
_TAR_BLOCK_BYTES = 512
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK\x03\x04"
_TAR_MAGIC = b"ustar"
_TAR_MAGIC_OFFSET = 257
_UNSUPPORTED_FORMATS = {b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"7z\xbc\xaf": "7-Zip"}
# Names that start with a dot are skipped, because macOS adds a ._pods.json for each pods.json in an archive.
_MEMBER_PATTERN = re.compile(r"(?:^|/)[^./][^/]*\.(?:jsonl?|ya?ml)(?:\.gz)?$", re.IGNORECASE)


class DumpFile(NamedTuple):
    """The name and the uncompressed content of one file in a dump."""

    name: str
    data: bytes
    is_member: bool  # The file is in a directory or an archive, which may contain unrelated files.
    is_compressed: bool = False


class _Entry(NamedTuple):
    """A file whose content can be read from `stream` until the next entry is requested."""

    name: str
    stream: IO[bytes]
    is_member: bool = True


class CorruptArchiveError(InputError):
    """An archive is invalid or exceeds a limit. The message continues a sentence that starts with the file's name."""


def read_dump_files(path: str) -> Iterator[DumpFile]:
    """Yield the files at `path`, or from standard input for `-`, one at a time. Nothing is extracted to disk."""
    name = "standard input" if path == "-" else path
    if path != "-" and os.path.isdir(path):
        yield from _read_directory(path)
        return
    if path == "-" and sys.stdin is None:
        raise InputError("cannot read standard input: it is closed")
    with _translate_errors(name), nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        yield from _unpack_file(name, file if file.seekable() else io.BytesIO(_read_stream(file)))


def _read_directory(path: str) -> Iterator[DumpFile]:
    def raise_error(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    for directory, subdirectories, names in os.walk(path, onerror=raise_error):
        subdirectories.sort()
        for name in (os.path.join(directory, file_name) for file_name in sorted(names)):
            if _MEMBER_PATTERN.search(name) and os.path.isfile(name):
                with _translate_errors(name), open(name, "rb") as file:
                    if name.lower().endswith(".gz"):
                        yield from _read_entries(name, file, _open_gzip_member)
                    else:
                        yield DumpFile(name, _read_plain(file), is_member=True)


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    """Convert read and decompression errors to an InputError that names the file `name`."""
    try:
        yield
    except CorruptArchiveError as error:
        raise InputError(f"{name} {error}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{name} is cut off or damaged ({error})") from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from None


class _ExpansionBudget:
    """The number of bytes that a file of `size` bytes may expand to, including nested archives."""

    def __init__(self, size: int) -> None:
        self._remaining_bytes = max(FREE_BYTES, MAX_EXPANSION * size)

    def charge(self, size: int) -> None:
        self._remaining_bytes -= size
        if self._remaining_bytes < 0:
            raise CorruptArchiveError(
                f"expands to more than {MAX_EXPANSION} times its size; if it is a dump, unpack it first"
            )


class _LimitedReader(io.BytesIO):
    """Reads `source`, and charges each read to `budget`."""

    def __init__(self, source: IO[bytes], budget: _ExpansionBudget) -> None:
        self._source = source
        self._budget = budget
        self.byte_count = 0
        self.header_end = math.inf  # The offset by which the next tar header must have ended.

    def read(self, size: int | None = _CHUNK_BYTES) -> bytes:
        data = self._source.read(size or _CHUNK_BYTES)
        self._budget.charge(len(data))
        self.byte_count += len(data)
        if self.byte_count > self.header_end:
            raise CorruptArchiveError(f"has a tar header larger than {MAX_TAR_HEADER_BYTES >> 20} MiB")
        return data


def _unpack_file(name: str, file: IO[bytes]) -> Iterator[DumpFile]:
    header = _peek_header(file)
    for magic, format_name in _UNSUPPORTED_FORMATS.items():
        if header.startswith(magic):
            raise CorruptArchiveError(f"is packed with {format_name}; unpack it first, or use gzip, tar or zip")
    if header.startswith(_ZIP_MAGIC):
        yield from _read_entries(name, file, _open_zip)
    elif header.startswith(_GZIP_MAGIC):
        yield from _read_entries(name, file, _open_gzip)
    elif header.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):
        yield from _read_entries(name, file, _open_tar)
    else:
        yield DumpFile(name, _read_plain(file), is_member=False)


def _read_entries(
    name: str, file: IO[bytes], open_entries: Callable[[str, IO[bytes], _ExpansionBudget], Iterator[_Entry]]
) -> Iterator[DumpFile]:
    """Yield the entries of a compressed file or an archive.

    A first pass discards the content, so input that exceeds a limit is rejected in constant memory.
    """
    start = file.tell()
    size = _get_remaining_size(file)
    try:
        for entry in open_entries(name, file, _ExpansionBudget(size)):
            _check_stream_size(entry.stream)
        file.seek(start)
        for entry in open_entries(name, file, _ExpansionBudget(size)):
            yield DumpFile(entry.name, _read_stream(entry.stream), is_member=entry.is_member, is_compressed=True)
    except (tarfile.TarError, zipfile.BadZipFile, NotImplementedError, ValueError, RecursionError) as error:
        raise CorruptArchiveError(f"is cut off or damaged ({error})") from None
    except MemoryError:
        raise CorruptArchiveError(EXCEEDS_MEMORY) from None


def _open_gzip(name: str, file: IO[bytes], budget: _ExpansionBudget) -> Iterator[_Entry]:
    start = file.tell()
    is_tar = _wrap_gzip(file).read(_TAR_BLOCK_BYTES).startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET)
    file.seek(start)
    if is_tar:
        yield from _open_tar(name, _wrap_gzip(file), budget)
    else:
        yield _Entry(name, _LimitedReader(_wrap_gzip(file), budget), is_member=False)


def _open_gzip_member(name: str, file: IO[bytes], budget: _ExpansionBudget) -> Iterator[_Entry]:
    yield _open_member(name, file, budget)


def _open_tar(name: str, file: IO[bytes], budget: _ExpansionBudget) -> Iterator[_Entry]:
    stream = _LimitedReader(file, budget)
    stream.header_end = MAX_TAR_HEADER_BYTES
    with tarfile.open(fileobj=stream, mode="r|", bufsize=64 << 10) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header.
            stream.header_end = archive.offset + MAX_TAR_HEADER_BYTES
            if member.isfile() and not member.issparse() and _MEMBER_PATTERN.search(member.name):
                yield _open_member(f"{name}/{member.name}", cast(IO[bytes], archive.extractfile(member)), budget)
        stream.header_end = math.inf
        # Only the end has gzip's checksum, and tarfile treats truncation between members as the end.
        while stream.read():
            pass
        if stream.byte_count < archive.offset + _TAR_BLOCK_BYTES:
            raise CorruptArchiveError("is cut off")


def _open_zip(name: str, file: IO[bytes], budget: _ExpansionBudget) -> Iterator[_Entry]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            path = member.filename.replace("\\", "/")  # Windows PowerShell writes backslashes.
            if not _MEMBER_PATTERN.search(path):
                continue
            # With other methods, zipfile expands a whole block at once, however large it turns out to be.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
                raise CorruptArchiveError("is encrypted, or not compressed with deflate; unpack it first")
            with archive.open(member) as member_stream:
                yield _open_member(f"{name}/{path}", _LimitedReader(member_stream, budget), budget)


def _open_member(name: str, file: IO[bytes], budget: _ExpansionBudget) -> _Entry:
    compressed = name.lower().endswith(".gz")
    return _Entry(name, _LimitedReader(_wrap_gzip(file), budget) if compressed else file)


def _wrap_gzip(file: IO[bytes]) -> IO[bytes]:
    return cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb"))


def _peek_header(file: IO[bytes]) -> bytes:
    start = file.tell()
    header = file.read(_TAR_BLOCK_BYTES)
    file.seek(start)
    return header


def _get_remaining_size(file: IO[bytes]) -> int:
    start = file.tell()
    end = file.seek(0, os.SEEK_END)
    file.seek(start)
    return end - start


def _read_plain(file: IO[bytes]) -> bytes:
    size = _get_remaining_size(file)
    _check_size(size)
    return file.read(size)


def _check_stream_size(stream: IO[bytes]) -> None:
    size = 0
    while chunk := stream.read(_CHUNK_BYTES):
        size += len(chunk)
        _check_size(size)


def _read_stream(file: IO[bytes]) -> bytes:
    """Read `file` in chunks, because one read of MAX_BYTES would allocate that much memory."""
    buffer = io.BytesIO()
    while chunk := file.read(_CHUNK_BYTES):
        _check_size(buffer.tell() + len(chunk))
        buffer.write(chunk)
    return buffer.getvalue()


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise CorruptArchiveError(
            f"holds a file larger than {MAX_BYTES >> 30} GiB; split it into several --cluster files"
        )
