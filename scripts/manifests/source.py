"""Reads deploy/source/sidecar.yaml, and provides the helpers that every generated manifest uses."""

from pathlib import Path

import yaml

REPO = Path(__file__).parents[2]
WORKER_LABEL = {"capacity-agent/worker": "true"}


class _ManifestDumper(yaml.SafeDumper):
    """Writes no aliases, and writes multiline strings as literal blocks."""

    def ignore_aliases(self, data):
        return True

    def represent_str(self, data):
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)


_ManifestDumper.add_representer(str, _ManifestDumper.represent_str)


def dump_yaml(document):
    """Return `document` as YAML, with its keys in their original order."""
    return yaml.dump(document, Dumper=_ManifestDumper, sort_keys=False, default_flow_style=None, width=120)


def render_component(**fields):
    """Return the kustomization.yaml of a component that has `fields`."""
    return dump_yaml({"apiVersion": "kustomize.config.k8s.io/v1alpha1", "kind": "Component", **fields})


def load_source():
    """Return sidecar.yaml, with an environment variable in the base container for each annotation that names one."""
    source = yaml.safe_load((REPO / "deploy/source/sidecar.yaml").read_text())
    variables = source["base"]["container"]["env"]
    for name, annotation in source["annotations"].items():
        if "variable" in annotation:
            field_reference = {"fieldPath": f"metadata.annotations['capacity-agent/{name}']"}
            variables.append({"name": annotation["variable"], "valueFrom": {"fieldRef": field_reference}})
    return source


def build_pod_spec(*parts):
    """Merge `parts` of sidecar.yaml into a pod spec. Lists are concatenated, and a later scalar or map wins."""
    container = {"name": "capacity-agent"}
    volumes = []
    for part in parts:
        volumes += part.get("volumes", [])
        for key, value in part["container"].items():
            container[key] = container.get(key, []) + value if isinstance(value, list) else value
    return {"initContainers": [container], "volumes": volumes}


def substitute_placeholders(value, **replacements):
    """Return `value` with each placeholder like $worker replaced. One that is not in `replacements` is kept."""
    if isinstance(value, dict):
        return {key: substitute_placeholders(item, **replacements) for key, item in value.items()}
    if isinstance(value, list):
        return [substitute_placeholders(item, **replacements) for item in value]
    if isinstance(value, str) and value.startswith("$"):
        return replacements.get(value[1:], value)
    return value
