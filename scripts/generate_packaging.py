"""Keeps the chart and the kustomize directories consistent, so that each object has one source.

The chart's templates are the source of the registry and the limits policy, which are rendered into deploy/registry,
deploy/postgres, deploy/policy and deploy/deny. A chart cannot read outside its directory, so deploy/monitoring is
copied into the chart.
"""

import re
import subprocess
from collections import defaultdict
from pathlib import Path

import yaml

from capacity_agent import __version__
from scripts.binaries import find_binary

REPO = Path(__file__).parents[1]
DEPLOY = REPO / "deploy"
HEADER = "# Written by scripts/generate_packaging.py from {}. Do not edit.\n"
FROM_CHART = HEADER.format("deploy/chart")
KUSTOMIZATION = {"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization"}
COMPONENT = {"apiVersion": "kustomize.config.k8s.io/v1alpha1", "kind": "Component"}
BASES = {
    "registry": "The registry, on SQLite.",
    "policy": "Warns of workers that have neither limits nor the sidecar. It needs nothing else of capacity-agent.",
}
COMPONENTS = {
    "postgres": (
        "postgresql.secret=registry-database",
        "Puts ../registry on PostgreSQL, with a standby. The URL comes from the Secret `registry-database`.",
    ),
    "deny": ("limitsPolicy.action=deny", "Makes ../policy refuse what it otherwise warns of."),
}
MERGE_KEYS = {"containers": "name", "env": "name", "volumes": "name", "volumeMounts": "mountPath"}


def render_chart_files():
    """Return the chart's files that come from outside its directory, by path under deploy/."""
    chart = {
        "apiVersion": "v2",
        "name": "capacity-agent",
        "description": "Gives each Kubernetes worker its true capacity, never the whole node.",
        "version": __version__,
        "appVersion": __version__,
    }
    monitoring = subprocess.check_output([DEPLOY / "monitoring/for-operator.sh"], text=True)
    return {
        "chart/Chart.yaml": HEADER.format("the package's version") + dump_yaml(chart),
        "chart/files/monitoring.yaml": HEADER.format("deploy/monitoring") + monitoring,
        "chart/files/dashboard.json": (DEPLOY / "monitoring/dashboard.json").read_text(),
    }


def render_kustomize_files(helm):
    """Return the files of the kustomize bases and components, by path under deploy/."""
    default_files = render_templates(helm)
    files = {path: FROM_CHART + text for path, text in default_files.items()}
    for directory, description in BASES.items():
        resources = sorted(Path(path).name for path in default_files if path.startswith(f"{directory}/"))
        files[f"{directory}/kustomization.yaml"] = f"{FROM_CHART}# {description}\n" + dump_yaml(
            KUSTOMIZATION | {"resources": resources}
        )
    for directory, (setting, description) in COMPONENTS.items():
        changed_files = render_templates(helm, setting)
        added_files = {Path(path).name: text for path, text in changed_files.items() if path not in default_files}
        files |= {f"{directory}/{name}": FROM_CHART + text for name, text in added_files.items()}
        files[f"{directory}/patches.yaml"] = FROM_CHART + "---\n".join(
            map(dump_yaml, iterate_patches(default_files, changed_files))
        )
        component = COMPONENT | {"resources": list(added_files), "patches": [{"path": "patches.yaml"}]}
        files[f"{directory}/kustomization.yaml"] = f"{FROM_CHART}# {description}\n" + dump_yaml(component)
    return files


def render_templates(helm, *settings):
    """Run `helm template` with `settings`, and return the text of each non-empty template by its path."""
    values = ",".join(["image=capacity-agent", "injection.enabled=false", *settings])
    argv = [helm, "template", DEPLOY / "chart", "--kubeconfig=/dev/null", "--namespace=default", "--set", values]
    _, *parts = re.split(
        r"(?m)^---\n# Source: capacity-agent/templates/(.*)\n", subprocess.check_output(argv, text=True)
    )
    documents = defaultdict(list)
    for path, text in zip(parts[::2], parts[1::2], strict=True):
        documents[path].append(text.strip() + "\n")
    return {path: "---\n".join(texts) for path, texts in documents.items()}


def iterate_patches(before, after):
    """Yield the strategic merge patches that turn the objects of rendering `before` into those of `after`."""
    for path, text in before.items():
        if text == after.get(path):
            continue
        new_objects = {item["kind"]: item for item in yaml.safe_load_all(after.get(path, ""))}
        for old in yaml.safe_load_all(text):
            new = new_objects.get(old["kind"])
            patch = compute_patch(old, new) if new else {"$patch": "delete"}
            if not patch:
                continue
            metadata = {key: value for key, value in old["metadata"].items() if key in ("name", "namespace")}
            yield {"apiVersion": old["apiVersion"], "kind": old["kind"], "metadata": metadata} | patch


def compute_patch(old, new, field=""):
    """Return the strategic merge patch from `old` to `new`, which are values of `field`."""
    if isinstance(old, dict) and isinstance(new, dict):
        changed_keys = [key for key in old | new if old.get(key) != new.get(key)]
        return {key: compute_patch(old.get(key), new.get(key), key) for key in changed_keys}
    merge_key = MERGE_KEYS.get(field)
    if not merge_key:
        return new
    old_items = {item[merge_key]: item for item in old}
    new_items = {item[merge_key]: item for item in new}
    item_patches = compute_patch(old_items, new_items)
    return [{merge_key: name} | (patch or {"$patch": "delete"}) for name, patch in item_patches.items()]


def dump_yaml(document):
    """Return `document` as YAML, in its key order."""
    return yaml.safe_dump(document, sort_keys=False, width=120)


def write_files(files):
    """Write `files`, a mapping from a path under deploy/ to its text."""
    for path, text in files.items():
        (DEPLOY / path).write_text(text)


if __name__ == "__main__":
    write_files(render_chart_files())
    rendered = render_kustomize_files(find_binary("helm"))
    for directory in BASES | COMPONENTS:
        for stale_path in (DEPLOY / directory).iterdir():
            stale_path.unlink()
    write_files(rendered)
