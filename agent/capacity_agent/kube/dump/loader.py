"""Loads cluster dumps: the nodes, pods and workloads that kubectl or a support tool saved."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Raw

from capacity_agent.core.errors import InputError, quote_value
from capacity_agent.core.model.pods import Workload
from capacity_agent.core.model.selector import Selector
from capacity_agent.core.model.snapshot import Snapshot
from capacity_agent.core.model.workload_spec import BUILT_IN_KINDS
from capacity_agent.kube.dump.archive_reader import EXCEEDS_MEMORY, DumpFile, read_dump_files
from capacity_agent.kube.dump.document_parser import NoObjectsError, convert_to_utf8, parse_object_lists
from capacity_agent.kube.objects.inventory import Inventory
from capacity_agent.kube.objects.namespaces import parse_slot_records
from capacity_agent.kube.objects.network_policies import NETWORK_GROUPS, add_network_object
from capacity_agent.kube.objects.nodes import parse_node
from capacity_agent.kube.objects.pods import parse_pod
from capacity_agent.kube.objects.schema import KubeObject, ObjectList, decode_object, decode_object_list
from capacity_agent.kube.objects.workloads import parse_workload_spec
from capacity_agent.kube.yaml_limits import AliasBudget, AliasLimitError

_DUMP_HINT = "save one with: kubectl get nodes,pods -A -o json"
# The kinds that are read, each with its API group.
_GROUPS = {"Node": "", "Pod": ""} | {kind: "batch" if kind == "Job" else "apps" for kind in BUILT_IN_KINDS}
_KINDS_BY_PLURAL = {f"{kind.lower()}s": kind for kind in _GROUPS}
_ALL_GROUPS = _GROUPS | NETWORK_GROUPS
_NETWORK_KINDS_BY_NAME = {
    "networkpolicies": "NetworkPolicy",
    "network-policy": "NetworkPolicy",
    "services": "Service",
    "namespaces": "Namespace",
}
_KIND_NAME_PATTERN = re.compile(r"[A-Z][A-Za-z0-9]*")
_KIND_FIELD_PATTERN = re.compile(rf"""kind["']?\s*:\s*["']?(?:{"|".join(_GROUPS)})(?:List)?\b""".encode())
_NETWORK_KIND_FIELD_PATTERN = re.compile(
    rf"""kind["']?\s*:\s*["']?(?:{"|".join(NETWORK_GROUPS)})(?:List)?\b""".encode()
)
_PodIdentity = tuple[str | None, str | None]  # UID and node name


class _TypeMeta(msgspec.Struct, rename="camel"):
    api_version: object = None
    kind: object = None


def read_dumps(paths: Sequence[str], selectors: Sequence[Selector], inventory: Inventory | None = None) -> Snapshot:
    """Return the snapshot in the dumps at `paths`, where `-` is standard input. The last copy of an object is used.

    If `inventory` is given, network objects and the owners of workloads are added to it.
    """
    loader = _DumpLoader(selectors, inventory)
    has_named_file = False
    for path in paths:
        for file in read_dump_files(path):
            has_named_file |= not file.is_member
            with _translate_errors(file.name, is_compressed=file.is_compressed):
                file = file._replace(data=convert_to_utf8(file.data))
                if inventory and len(paths) == 1 and not file.is_member:
                    inventory.may_have_policies = b"NetworkPolicy" in file.data
                loader.add_file(file)
            del file  # Otherwise its bytes would stay in memory while the next file is read.
    for kind, objects in (("nodes", loader.snapshot.nodes), ("pods", loader.snapshot.pods)):
        if not objects:
            names = " or ".join("standard input" if path == "-" else path for path in paths)
            scope = "" if has_named_file else " (only .json and .yaml files in it are read)"
            raise InputError(f"there are no {kind} in {names}{scope}; add a --cluster file with them, or {_DUMP_HINT}")
    return loader.snapshot


@contextmanager
def _translate_errors(file_name: str, *, is_compressed: bool) -> Iterator[None]:
    """Convert parsing errors to an InputError that names `file_name`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{file_name} {error}; {_DUMP_HINT}") from None
    except UnicodeError:
        raise InputError(f"{file_name} is not text in UTF-8 or UTF-16, or is cut off; {_DUMP_HINT}") from None
    except RecursionError:
        raise InputError(f"{file_name} is nested too deeply to be a cluster dump; {_DUMP_HINT}") from None
    except MemoryError:
        if not is_compressed:
            raise
        raise InputError(f"{file_name} {EXCEEDS_MEMORY}") from None


class _DumpLoader:
    """Accumulates the objects of dump files in `snapshot`, and in an inventory if one is given."""

    def __init__(self, selectors: Sequence[Selector], inventory: Inventory | None) -> None:
        self.snapshot = Snapshot({}, {})
        self._selectors = selectors
        self._inventory = inventory
        self._alias_budget = AliasBudget()

    def add_file(self, file: DumpFile) -> None:
        """Add the objects of `file`. A directory's or archive's member that has no Kubernetes objects is skipped."""
        default_kind = _infer_kind(file.name, _KINDS_BY_PLURAL)
        if file.is_member and not default_kind and not _KIND_FIELD_PATTERN.search(file.data):
            self._add_auxiliary_file(file)
            return
        initial_counts = self._count_objects()
        try:
            for object_list in parse_object_lists(file.data, self._alias_budget):
                self._add_object_list(object_list, default_kind)
        except NoObjectsError:
            if not file.is_member or self._count_objects() != initial_counts:
                raise

    def _count_objects(self) -> tuple[int, int]:
        return len(self.snapshot.nodes), len(self.snapshot.pods)

    def _add_object_list(self, object_list: ObjectList, default_kind: str) -> None:
        identities: dict[str, _PodIdentity] = {}
        for kind, item, raw in _iterate_items(object_list, default_kind):
            if kind == "Pod":
                self._add_pod(_get_unique_pod_key(item, identities), item)
            elif kind == "Node" and _is_built_in(kind, raw):
                self.snapshot.nodes[item.metadata.name] = parse_node(item)
            elif kind in BUILT_IN_KINDS and _is_built_in(kind, raw):
                self._add_workload(kind, item, raw)
            else:
                self._add_auxiliary_object(kind, item, raw)

    def _add_pod(self, key: str, item: KubeObject) -> None:
        pod = parse_pod(item, self._selectors)
        if pod is None:
            self.snapshot.pods.pop(key, None)
            return
        self.snapshot.pods[key] = msgspec.structs.replace(pod, uid=key)
        if self._inventory:
            self._inventory.add_pod(key, pod, item)

    def _add_workload(self, kind: str, item: KubeObject, raw: Raw) -> None:
        workload = Workload(kind, item.metadata.namespace, item.metadata.name)
        with suppress(InputError):  # The spec is then inferred from the workload's pods.
            self.snapshot.workload_specs[workload] = parse_workload_spec(kind, raw)
        if self._inventory:
            self._inventory.add_owner(workload, item)

    def _add_auxiliary_object(self, kind: str, item: KubeObject, raw: Raw) -> None:
        if kind not in NETWORK_GROUPS or not _is_built_in(kind, raw):
            return
        if kind == "Namespace":
            self.snapshot.slot_records[item.metadata.name] = parse_slot_records(item, raw)
        if self._inventory:
            add_network_object(self._inventory.network, kind, item, data=raw)

    def _add_auxiliary_file(self, file: DumpFile) -> None:
        """Add the namespaces and network objects of a member without pods or nodes. An invalid file is skipped."""
        default_kind = _infer_kind(file.name, _NETWORK_KINDS_BY_NAME)
        if not default_kind and not _NETWORK_KIND_FIELD_PATTERN.search(file.data):
            return
        try:
            for object_list in parse_object_lists(file.data, self._alias_budget):
                for kind, item, raw in _iterate_items(object_list, default_kind):
                    self._add_auxiliary_object(kind, item, raw)
        except AliasLimitError:
            raise
        except NoObjectsError:
            return
        except InputError as error:
            if self._inventory:
                self._inventory.network.skipped.append(f"{file.name}, which {error}")


def _infer_kind(path: str, kinds_by_name: dict[str, str]) -> str:
    """Return the kind that a path such as nodes.json or pods/default.json implies. Some bundles omit `kind`."""
    directory, file_name = f"/{path}".split("/")[-2:]
    return kinds_by_name.get(directory) or kinds_by_name.get(file_name.partition(".")[0], "")


def _get_unique_pod_key(item: KubeObject, identities: dict[str, _PodIdentity]) -> str:
    """Return "namespace/name", extended with the UID and node if another pod in `identities` has that name.

    Anonymizers blank UIDs, so the key is the name. They may also blank names, which then repeat within one list.
    """
    key = f"{item.metadata.namespace}/{item.metadata.name}"
    uid = item.metadata.uid
    node_name = item.spec.node_name if item.spec else None
    if identities.setdefault(key, (uid, node_name)) == (uid, node_name):
        return key
    return f"{key}/{uid}/{node_name}"


def _is_built_in(kind: str, raw: Raw) -> bool:
    """Return whether `raw` is in the API group of the built-in `kind`. Longhorn and OpenShift define their own Node."""
    version = msgspec.json.decode(raw, type=_TypeMeta).api_version
    return not version or str(version).rpartition("/")[0] == _ALL_GROUPS[kind]


def _iterate_items(page: ObjectList, default_kind: str) -> Iterator[tuple[str, KubeObject, Raw]]:
    if page.kind and not page.kind.endswith("List"):
        raise InputError(f"is cut off, or holds a {quote_value(page.kind)} where a list should be")
    item_kind = page.kind.removesuffix("List")
    if item_kind and _validate_kind(item_kind) not in _ALL_GROUPS:
        return
    for raw in page.items or ():
        try:
            item = decode_object(raw)
            # `jq --slurp` leaves an array of lists.
            nested_list = decode_object_list(raw) if not page.kind and item.kind.endswith("List") else None
        except msgspec.ValidationError as error:
            error_type = InputError if page.kind or _is_pod_or_node(raw) else NoObjectsError
            raise error_type(f"does not hold Kubernetes objects ({error})") from None
        kind = item.kind or item_kind or (default_kind if item.spec or item.status else "")
        if nested_list:
            yield from _iterate_items(nested_list, default_kind)
        elif not page.kind and not kind:
            raise NoObjectsError("does not hold Kubernetes objects")
        elif not kind or (_validate_kind(kind) in _GROUPS and not item.metadata.name):
            raise InputError("has an item with no kind or no metadata.name")
        elif kind in ("Pod", "Node") and page.metadata and page.metadata.next:
            raise InputError("is only one page of a longer list")
        else:
            yield kind, item, raw


def _is_pod_or_node(raw: Raw) -> bool:
    """Return whether `raw` has the kind Pod or Node. A file with an invalid pod or node must not be skipped."""
    try:
        return msgspec.json.decode(raw, type=_TypeMeta).kind in ("Pod", "Node")
    except msgspec.ValidationError:
        return False


def _validate_kind(kind: str) -> str:
    """Return `kind`, or raise InputError if it is malformed. Skipping a misspelled Pod would inflate other shares."""
    if kind not in _GROUPS and (not _KIND_NAME_PATTERN.fullmatch(kind) or kind.capitalize() in ("Pod", "Node")):
        raise InputError(f"has an item whose kind is {quote_value(kind)}, which is not a valid Kubernetes kind")
    return kind
