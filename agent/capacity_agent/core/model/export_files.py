"""The value of --export-files: extra files that show the share in the format of a downward API limit file."""

import re
from typing import NamedTuple

from capacity_agent.core.errors import UsageError, quote_value
from capacity_agent.core.resources.amounts import RESOURCE_NAMES, RESOURCES, Resource
from capacity_agent.core.resources.quantity import parse_quantity

STANDARD_FILE_NAMES = ("cpu_milli", "memory_bytes", "capacity.env", "capacity.json")
# Injection moves each volume mount that it replaces to this directory, followed by the replacement's subPath.
ORIGINALS_DIRECTORY = "/capacity-agent-originals"


class ExportFile(NamedTuple):
    """A file under the export directory. `divisor` is in millicores or bytes."""

    path: str
    resource: Resource
    divisor: int


def parse_export_files(text: str) -> tuple[ExportFile, ...]:
    """Parse comma-separated PATH=RESOURCE:DIVISOR entries. Raise a CapacityError if one is invalid or two conflict."""
    files = tuple(_parse_entry(entry.strip()) for entry in text.split(","))
    directories = {directory for file in files for directory in get_parent_directories(file.path)}
    used_paths = set(STANDARD_FILE_NAMES)
    for file in files:
        first_segment = file.path.partition("/")[0]
        if file.path in used_paths or file.path in directories or first_segment in STANDARD_FILE_NAMES:
            raise UsageError(f"the path {quote_value(file.path)} conflicts with another exported file")
        used_paths.add(file.path)
    return files


def get_parent_directories(path: str) -> list[str]:
    """Return the directories that contain the relative `path`: ["a", "a/b"] for "a/b/c"."""
    return [path[:index] for index, character in enumerate(path) if character == "/"]


def _parse_entry(entry: str) -> ExportFile:
    match = re.fullmatch(r"([^=]+)=(cpu|memory):(.+)", entry)
    if not match:
        raise UsageError(
            f"invalid entry {quote_value(entry)}: expected PATH=RESOURCE:DIVISOR, such as limits/cpu=cpu:1m"
        )
    path = re.sub("%([2-7][0-9A-F])", lambda escape: chr(int(escape[1], 16)), match[1])
    if {"", ".", ".."} & set(path.split("/")):
        raise UsageError(
            f"invalid path {quote_value(path)}: expected a relative path with no empty, '.' or '..' segment"
        )
    resource = RESOURCES[RESOURCE_NAMES.index(match[2])]
    divisor = parse_quantity(match[3], resource)
    if divisor == 0:
        raise UsageError(f"invalid divisor in {quote_value(entry)}: expected a quantity greater than 0")
    return ExportFile(path=path, resource=resource, divisor=divisor)
