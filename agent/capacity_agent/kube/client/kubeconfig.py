"""Finds a context in kubeconfig files as kubectl does. The `kubernetes` package lets the last file take precedence."""

import os
from typing import Any

import msgspec
import yaml

from capacity_agent.core.errors import InputError, quote_value
from capacity_agent.kube.yaml_limits import AliasBudget, parse_events

_MAX_BYTES = 16 << 20
_MAX_ALIASED_VALUES = 100_000
_PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
Fields = dict[str, Any]


class Context(msgspec.Struct, frozen=True):
    """A resolved context. `cluster` and `user` hold the kubeconfig's non-empty fields, with absolute paths."""

    name: str
    namespace: str
    cluster: Fields
    user: Fields


class _NamedEntry(msgspec.Struct):
    name: str | int
    cluster: Fields | None = None
    user: Fields | None = None
    context: Fields | None = None


class _Kubeconfig(msgspec.Struct, rename="kebab"):
    current_context: str | int | None = None
    clusters: list[_NamedEntry] | None = None
    users: list[_NamedEntry] | None = None
    contexts: list[_NamedEntry] | None = None


def build_kubeconfig_error(paths: str, cause: object) -> InputError:
    """Build the error for an invalid kubeconfig at `paths`."""
    return InputError(f"cannot use {paths}: {cause}; check --kubeconfig and --context")


def read_context(paths: str, name: str | None) -> Context:
    """Return the context `name`, or the current context if `name` is None.

    `paths` may list several files, as KUBECONFIG does. The first file that defines a name takes precedence.
    """
    expanded_paths = [os.path.expanduser(path) for path in paths.split(os.pathsep)]
    existing_paths = [path for path in expanded_paths if os.path.exists(path)]
    if not existing_paths:
        raise InputError(f"there is no kubeconfig at {paths}; pass --kubeconfig, or a dump with --cluster")

    entries: dict[tuple[str, str], Fields] = {}
    for path in existing_paths:
        kubeconfig = _read_kubeconfig(path)
        name = name or str(kubeconfig.current_context or "")
        directory = os.path.dirname(os.path.abspath(path))
        for kind in ("cluster", "user", "context"):
            for entry in getattr(kubeconfig, f"{kind}s") or ():
                fields = _normalize_fields(getattr(entry, kind) or {}, directory)
                entries.setdefault((kind, str(entry.name)), fields)

    if not name:
        raise build_kubeconfig_error(paths, "it sets no current-context")
    context = entries.get(("context", name))
    if context is None:
        raise build_kubeconfig_error(paths, f"it has no context {quote_value(name)}")
    cluster = entries.get(("cluster", str(context.get("cluster", ""))), {})
    if "server" not in cluster:
        raise build_kubeconfig_error(paths, f"the context {quote_value(name)} names no cluster that has a server")
    user = entries.get(("user", str(context.get("user", ""))), {})
    return Context(name=name, namespace=str(context.get("namespace", "default")), cluster=cluster, user=user)


def _read_kubeconfig(path: str) -> _Kubeconfig:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise build_kubeconfig_error(path, f"it is larger than the limit of {_MAX_BYTES >> 20} MiB")
        _check_aliases(path, content)
        return msgspec.convert(yaml.safe_load(content) or {}, _Kubeconfig)
    except OSError as error:
        raise build_kubeconfig_error(path, error.strerror) from None
    except msgspec.ValidationError as error:
        raise build_kubeconfig_error(path, f"it is not a valid kubeconfig ({error})") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # The parser's message could contain credentials.
        mark = getattr(error, "problem_mark", None)
        location = f" at line {mark.line + 1}" if mark else ""
        raise build_kubeconfig_error(path, f"it is not a valid kubeconfig{location}") from None


def _check_aliases(path: str, content: bytes) -> None:
    try:
        for _ in parse_events(content, AliasBudget(max_values=_MAX_ALIASED_VALUES, max_bytes=_MAX_BYTES)):
            pass
    except InputError as error:
        raise build_kubeconfig_error(path, f"it {error}") from None


def _normalize_fields(fields: Fields, directory: str) -> Fields:
    """Return the non-empty `fields`, with relative paths resolved against `directory`."""
    fields = {name: value for name, value in fields.items() if value}
    for name in _PATH_FIELDS:
        if name in fields:
            fields[name] = os.path.join(directory, str(fields[name]))
    plugin = fields.get("exec")
    if isinstance(plugin, dict) and os.sep in str(plugin.get("command")):
        fields["exec"] = plugin | {"command": os.path.join(directory, str(plugin["command"]))}
    return fields
