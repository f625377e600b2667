"""Splits one file of a dump into JSON documents. Each error continues a sentence that starts with the file's name."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec import Raw

from capacity_agent.core.errors import InputError, quote_value
from capacity_agent.kube.objects.schema import ObjectList
from capacity_agent.kube.yaml_limits import AliasBudget, AliasLimitError
lazy from capacity_agent.kube.dump.yaml_stream import parse_yaml_values

_JSON_START = re.compile(rb"\s*[{\[]")
_NOT_BLANK = re.compile(rb"\S")
_DOCUMENT_START = re.compile(rb"^(?:[{\[]|---|(?:- )?(?:apiVersion|kind|items|metadata|spec|status):)", re.MULTILINE)
_PREAMBLE = re.compile(rb"(?:\s|[#%].*+)*+")
_LOG_START = re.compile(rb"==== START (logs for container \S+ of pod \S+ ====)")
# Matches the longest prefix that consists of JSON tokens, in any order. The last token may be truncated.
_JSON_TOKENS = re.compile(
    rb'(?:[\s{}\[\],:]++|"(?:[^"\\\n]++|\\.)*+(?:"|\\?\s*\Z)|-?\d[\d.eE+-]*+|true|false|null|[a-z-]{1,4}\s*\Z)*+'
)
# decode_lines takes any white space between documents and within them, so it reads indented ones too.
_decode_lists = msgspec.json.Decoder(ObjectList | list[Raw] | None).decode_lines
_decode_raw = msgspec.json.Decoder(Raw).decode_lines


class NoObjectsError(InputError):
    """The text is valid, but has no Kubernetes objects. Such a file is skipped in a directory or an archive."""


def convert_to_utf8(data: bytes) -> bytes:
    """Return `data`, which is in UTF-8, UTF-16 or UTF-32, as UTF-8 without a byte order mark."""
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding).encode()


def parse_object_lists(data: bytes, alias_budget: AliasBudget) -> Iterator[ObjectList]:
    """Yield each document of `data` as a list. A single object or a bare array becomes a list with no kind."""
    if not _NOT_BLANK.search(data):
        raise InputError("is empty")
    # Most files are JSON alone, so the search for logs is skipped.
    with suppress(msgspec.DecodeError, NoObjectsError):
        yield from list(_decode_documents(data))
        return
    for start, end in _find_ranges_between_logs(data):
        if _JSON_START.match(data, start, end):
            yield from _parse_json_range(data, start, end)
        elif _NOT_BLANK.search(data, start, end):
            yield from _parse_yaml_range(data=data, start=start, end=end, alias_budget=alias_budget)


def _find_ranges_between_logs(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) offsets of the text outside the container logs that `kubectl cluster-info dump` prints."""
    start = position = 0
    while (newline_index := data.find(b"\n==== START logs for container ", position)) >= 0:
        position = newline_index + 1
        if header := _LOG_START.match(data, position):
            yield start, position
            footer = b"==== END " + header[1]
            if (end := data.find(footer, position)) < 0:
                raise InputError(f"is cut off, in the log that starts at line {_get_line_number(data, position)}")
            start = position = end + len(footer)
    yield start, len(data)


def _parse_json_range(data: bytes, start: int, end: int) -> Iterator[ObjectList]:
    try:
        yield from _decode_documents(memoryview(data)[start:end])
    except (msgspec.DecodeError, NoObjectsError) as error:
        tokens = _JSON_TOKENS.match(data, start, end)
        if tokens and tokens.end() < end:
            raise _build_unexpected_text_error(data, tokens.end()) from None
        if isinstance(error, NoObjectsError):
            raise
        raise InputError(f"is cut off, or is not valid JSON ({error})") from None


def _parse_yaml_range(data: bytes, start: int, end: int, *, alias_budget: AliasBudget) -> Iterator[ObjectList]:
    try:
        for value in parse_yaml_values(data[start:end], lambda: _get_line_number(data, start), alias_budget):
            # kubectl sorts keys, so a list's kind comes after its items and truncation removes it first.
            if isinstance(value, dict) and "items" in value and not value.get("kind"):
                raise InputError("is cut off: its list has no kind")
            yield from _decode_documents(msgspec.json.encode(value))
    except AliasLimitError:
        raise
    except InputError:
        preamble = _PREAMBLE.match(data, start, end)
        content_start = preamble.end() if preamble else start
        document = _DOCUMENT_START.search(data, start, end)
        if document and document.start() > content_start:
            raise _build_unexpected_text_error(data, content_start) from None
        raise


def _decode_documents(text: bytes | memoryview) -> Iterator[ObjectList]:
    """Yield each JSON document as a list. Items remain undecoded slices of `text`, which limits memory use."""
    try:
        documents = _decode_lists(text)
    except msgspec.ValidationError as error:
        raise NoObjectsError(f"does not hold Kubernetes objects ({error})") from None
    raw_documents: list[Raw] = []
    for index, document in enumerate(documents):
        if isinstance(document, list):
            yield ObjectList(items=document)
        elif document and (document.items is not None or document.kind.endswith("List")):
            yield document
        elif document:
            raw_documents = raw_documents or _decode_raw(text)
            yield ObjectList(items=[raw_documents[index]])


def _build_unexpected_text_error(data: bytes, position: int) -> InputError:
    start = data.rfind(b"\n", 0, position) + 1
    start = start if position - start < 100 else position
    line = data[start : start + 200].partition(b"\n")[0].decode(errors="replace").strip()
    return InputError(
        f"has text that is no part of the dump at line {_get_line_number(data, position)}: {quote_value(line, 100)}"
    )


def _get_line_number(data: bytes, position: int) -> int:
    return data.count(b"\n", 0, position) + 1
