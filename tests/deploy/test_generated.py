"""The manifests that scripts/generate_manifests.py writes."""

import subprocess

from scripts.generate_manifests import HEADER, render_manifests
from tests.deploy.cluster import run_kustomize
from tests.support.processes import REPO


def test_generated_files_are_current():
    on_disk = {
        str(path.relative_to(REPO)): text
        for directory in ("deploy", "examples")
        for path in (REPO / directory).rglob("*.yaml")
        if (text := path.read_text()).startswith(HEADER)
    }
    assert on_disk == render_manifests(), "run `make generate`"


def test_v1beta1_component_differs_only_in_mutating_api_version():
    expected = run_kustomize(REPO / "deploy/injection/v1")
    mutating_objects = [item for item in expected if item["kind"].startswith("Mutating")]
    assert {item["apiVersion"] for item in mutating_objects} == {"admissionregistration.k8s.io/v1"}
    for item in mutating_objects:
        item["apiVersion"] = "admissionregistration.k8s.io/v1beta1"
    actual = run_kustomize(REPO / "deploy/injection/v1beta1")
    assert sorted(actual, key=str) == sorted(expected, key=str)


def test_gitattributes_marks_generated_manifests():
    paths = [path for directory in ("deploy", "examples") for path in (REPO / directory).rglob("*.yaml")]
    generated_paths = {str(path) for path in paths if "Do not edit" in path.read_text().partition("\n")[0]}
    output = subprocess.check_output(["git", "check-attr", "linguist-generated", *paths], cwd=REPO, text=True)
    marked_paths = {line.partition(": ")[0] for line in output.splitlines() if line.endswith(": set")}
    assert marked_paths == generated_paths
