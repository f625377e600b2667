"""Parses the sidecar's settings from the arguments and variables of its container in a pod's spec."""

from functools import lru_cache
from itertools import pairwise

import msgspec

from capacity_agent.core.errors import CapacityError
from capacity_agent.core.model.export_files import get_parent_directories, parse_export_files
from capacity_agent.core.model.pods import SidecarConfig
from capacity_agent.core.model.sidecar_settings import VARIABLE_PREFIX, PolicySettings, parse_settings
from capacity_agent.core.resources.amounts import NO_RESOURCES, RESOURCE_NAMES, ResourcePair, map_resources
from capacity_agent.kube.objects.pod_spec import EnvVar
from capacity_agent.kube.objects.raw_lists import decode_list
from capacity_agent.kube.objects.schema import Annotations


@lru_cache(maxsize=1024)
def parse_sidecar_config(args: bytes, env: bytes, annotations: Annotations) -> tuple[SidecarConfig, ResourcePair[bool]]:
    """Return the sidecar's settings, and which limits the worker had when the pod was created."""
    texts = _read_variables(env, annotations) | _read_arguments(args)
    values = parse_settings(texts)
    initial_limits = values.pop("limited", NO_RESOURCES)
    observing = values.pop("observe", False)
    settings = PolicySettings(**values)
    config = SidecarConfig(
        policy=settings.build_policy(in_pod=True),
        once=settings.once,
        observing=observing,
        registry=texts.get("registry", "").strip(),
        exported_paths=_parse_exported_paths(texts.get("export_files", "").strip()),
        has_explicit_minimum=map_resources(lambda resource: _is_set(texts, f"min_{RESOURCE_NAMES[resource]}")),
    )
    return config, initial_limits


def _is_set(texts: dict[str, str], name: str) -> bool:
    return bool(texts.get(name, "").strip())


def _read_variables(env: bytes, annotations: Annotations) -> dict[str, str]:
    """Return the text of each CAPACITY_AGENT_ variable by setting name. A fieldRef resolves to its annotation."""
    annotation_values = msgspec.structs.asdict(annotations)
    texts = {}
    for variable in decode_list(EnvVar, env):
        if not variable.name.startswith(VARIABLE_PREFIX):
            continue
        name = variable.name.removeprefix(VARIABLE_PREFIX).lower()
        is_field_ref = variable.value_from and variable.value_from.field_ref
        texts[name] = annotation_values.get(name, "") if is_field_ref else variable.value or ""
    return texts


def _read_arguments(args: bytes) -> dict[str, str]:
    """Return the text of each long flag by setting name. A flag without a value is "true"."""
    texts = {}
    for argument, next_argument in pairwise([*decode_list(str, args), "--"]):
        if not argument.startswith("--"):
            continue
        name, separator, text = argument.removeprefix("--").partition("=")
        if not separator:
            text = "true" if next_argument.startswith("--") else next_argument
        texts[name.replace("-", "_")] = text
    return texts


def _parse_exported_paths(export_files: str) -> frozenset[str]:
    try:
        paths = {file.path for file in parse_export_files(export_files)}
    except CapacityError:  # The flag is unset, or the sidecar reports the error and writes no file.
        return frozenset()
    return frozenset(paths.union(*map(get_parent_directories, paths)))
