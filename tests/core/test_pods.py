"""Pod requests, the selection of the worker's container, and label selectors."""

import json

import pytest

from capacity_agent.core.errors import InputError
from capacity_agent.core.model.decision import Reason
from capacity_agent.core.model.selector import parse_selector
from tests.core.decision_helpers import compute_pod_decision, read_pod
from tests.support.builders import build_container, build_pod
from tests.support.processes import REPO


def test_pod_request_matches_scheduler():
    for row in map(json.loads, (REPO / "tests/testdata/pod-requests.jsonl").read_text().splitlines()):
        assert read_pod(row["pod"]).resources.pod_request == (row["cpu_milli"], row["memory_bytes"]), row


def build_two_container_pod(container_annotation=None):
    containers = [build_container("a", limits={"cpu": "1"}), build_container("b", limits={"cpu": "2"})]
    annotations = {"capacity-agent/container": container_annotation} if container_annotation else None
    return build_pod("w", containers=containers, annotations=annotations)


def test_container_annotation_overrides_flag():
    assert compute_pod_decision(build_two_container_pod("a"), container="b").capacity.cpu == 1000
    assert compute_pod_decision(build_two_container_pod(), container="b").capacity.cpu == 2000


@pytest.mark.parametrize(
    ("annotation", "flag", "expected_message"),
    [(None, "c", "set --container to one of: a, b"), ("c", "a", "the annotation")],
)
def test_unknown_container_name_rejected(annotation, flag, expected_message):
    decision = compute_pod_decision(build_two_container_pod(annotation), container=flag)
    assert decision.reason is Reason.UNUSABLE_INPUT
    assert expected_message in decision.cause


def test_invalid_pod_blocks_only_node_shares():
    invalid_pod = build_pod("broken", worker=False, requests={"cpu": "1Xi"})
    unlimited_decision = compute_pod_decision(build_pod("w"), invalid_pod)
    limited_decision = compute_pod_decision(build_pod("w", limits={"cpu": "1", "memory": "1Gi"}), invalid_pod)
    assert "pod default/broken: spec.containers[worker].resources.requests.cpu: '1Xi'" in unlimited_decision.cause
    assert limited_decision.capacity == (1000, 2**30)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("app=w", True),
        ("app==w, tier", True),
        ("app!=w", False),
        ("gone!=w", True),
        ("!app", False),
        ("app in (v, w)", True),
        ("app notin (w)", False),
        ("tier=", True),
    ],
)
def test_selector_matches_as_in_kubectl(text, expected):
    assert parse_selector(text).matches({"app": "w", "tier": ""}) is expected


@pytest.mark.parametrize("text", ["", "app=w,", "=w", "app in ()", "app w", "app=w;x"])
def test_invalid_selector_rejected(text):
    with pytest.raises(InputError, match="not a label selector"):
        parse_selector(text)
