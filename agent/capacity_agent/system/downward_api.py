"""Reads the pod's identity, requests and limits from the downward API volume."""

import os
import re

from msgspec import Struct

from capacity_agent.core.errors import InputError, quote_value
from capacity_agent.core.messages.decision_messages import LIMIT_FILES
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.core.resources.quantity import INT64_MAX
from capacity_agent.system.files import read_required_file

PODINFO_DIRECTORY = "/etc/podinfo"
_REQUEST_FILES = ("cpu_request_milli", "memory_request_bytes")
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")
_REMEDY = "mount it from a downwardAPI volume, as the sidecar component does"


class PodInfo(Struct, frozen=True):
    """The content of the downward API volume. `generation` is the target of its `..data` link."""

    namespace: str
    name: str
    uid: str
    limits: ResourcePair[int]
    requests: ResourcePair[int]
    generation: str | None


def read_podinfo(root: str, previous: PodInfo | None = None) -> PodInfo:
    """Return a consistent snapshot of the volume, or `previous` if it is unchanged. Raise InputError if invalid.

    The kubelet updates the volume only by pointing the link `..data` at a new directory.
    """
    directory = root + PODINFO_DIRECTORY
    while True:
        generation = _read_generation(directory)
        if previous and generation and previous.generation == generation:
            return previous
        try:
            info = _read_files(directory, generation)
        except InputError:
            if _read_generation(directory) == generation:
                raise
        else:
            if _read_generation(directory) == generation:
                return info


def _read_generation(directory: str) -> str | None:
    try:
        return os.readlink(f"{directory}/..data")
    except OSError:
        return None


def _read_files(directory: str, generation: str | None) -> PodInfo:
    limits = ResourcePair(*(_read_amount(f"{directory}/{name}", minimum=1) for name in LIMIT_FILES))
    requests = ResourcePair(*(_read_amount(f"{directory}/{name}", minimum=0) for name in _REQUEST_FILES))
    namespace, name, uid = (_read_name(f"{directory}/{name}") for name in ("namespace", "name", "uid"))
    return PodInfo(namespace=namespace, name=name, uid=uid, limits=limits, requests=requests, generation=generation)


def _read_amount(path: str, minimum: int) -> int:
    text = read_required_file(path, _REMEDY)
    if not (text.isascii() and text.isdigit() and len(text) < 20 and minimum <= int(text) <= INT64_MAX):
        raise InputError(f"{path} holds {quote_value(text)}, not a whole number of at least {minimum}; {_REMEDY}")
    return int(text)


def _read_name(path: str) -> str:
    text = read_required_file(path, _REMEDY)
    if not _NAME_PATTERN.fullmatch(text):
        raise InputError(
            f"invalid value {quote_value(text)} in {path}: expected a name of at most 253 characters; {_REMEDY}"
        )
    return text
