"""Injection and `audit` select the same container as the worker in each pod of CASES."""

import json

import pytest

from capacity_agent.core.model.pods import SELECTION_MESSAGES
from tests.deploy.cluster import get_measured_containers
from tests.deploy.worker_container_cases import CASES
from tests.support.builders import INJECT_LABELS, build_node, build_pod, write_dump
from tests.support.processes import run_cli


def build_case_pod(name, labels=None):
    """Return the pod of case `name`, on a node of the same name."""
    case = CASES[name]
    return build_pod(
        name,
        node=name,
        labels=(case.labels or {}) | (labels or {}),
        annotations=case.annotations,
        containers=[container for container in case.containers if "restartPolicy" not in container],
        initContainers=[container for container in case.containers if "restartPolicy" in container],
    )


def run_audit(directory, names, *flags):
    """Return the exit code of `audit` on the cases `names`, and its records by case."""
    items = [*map(build_node, names), *map(build_case_pod, names)]
    result = run_cli("audit", "--cluster", write_dump(directory / "dump.json", *items), "-o", "json", *flags)
    return result.returncode, {record["pod"]: record for record in json.loads(result.stdout)["workers"]}


@pytest.fixture(scope="module")
def audit_records(tmp_path_factory):
    return run_audit(tmp_path_factory.mktemp("audit"), CASES)[1]


@pytest.mark.parametrize("name", CASES)
def test_injection_selects_worker_container(cluster, name):
    pod = cluster.admit("default", build_case_pod(name, INJECT_LABELS))
    assert get_measured_containers(pod) == {CASES[name].expected_name}
    assert pod["metadata"]["annotations"]["capacity-agent/container-reason"] == CASES[name].expected_reason


@pytest.mark.parametrize("name", CASES)
def test_audit_selects_worker_container(audit_records, name):
    assert audit_records[name]["container"] == CASES[name].expected_name
    assert audit_records[name]["container_reason"] == SELECTION_MESSAGES[CASES[name].expected_reason]


@pytest.mark.parametrize(
    ("name", "flags", "expected_exit_code"),
    [
        ("airflow-limited", [], 0),
        ("github-native-dind", [], 1),
        ("github-native-dind", ["--container", "dind"], 1),
        ("github-native-dind", ["--container", "runner"], 0),
    ],
)
def test_audit_exit_code(tmp_path, name, flags, expected_exit_code):
    assert run_audit(tmp_path, [name], *flags)[0] == expected_exit_code
