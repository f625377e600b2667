"""The stand-in kubelet against pod statuses that were recorded under kubelet 1.36.4, containerd 1.6 and cgroup v2.

Each line of the recording is one pod after one step of its lifecycle, once its status had stopped changing.
"""

import json
import re

import pytest

from tests.integration.resource_status import ResourceStatus, get_generation, parse_amounts
from tests.support.processes import REPO

RECORDED_STEPS = list(map(json.loads, (REPO / "tests/testdata/kubelet-1.36.jsonl").read_text().splitlines()))
POD_NAMES = sorted({step["pod"]["metadata"]["name"] for step in RECORDED_STEPS})


def parse_resource_fields(status):
    """Return `resources` and `allocatedResources` of a pod's or a container's status, with numbers for quantities."""
    fields = {}
    if "resources" in status:
        fields["resources"] = {kind: parse_amounts(amounts) for kind, amounts in status["resources"].items()}
    if "allocatedResources" in status:
        fields["allocatedResources"] = parse_amounts(status["allocatedResources"])
    return fields


def normalize_condition(condition):
    """Return `condition` without the parts of its message that depend on the node or on the current usage."""
    return condition | {"message": re.sub(r"(?<=below current usage) \(\d+\)|(?<=enough).*", "", condition["message"])}


@pytest.mark.parametrize("pod_name", POD_NAMES)
def test_status_matches_recording(pod_name):
    steps = [step for step in RECORDED_STEPS if step["pod"]["metadata"]["name"] == pod_name]
    resource_status = ResourceStatus(steps[0]["pod"])
    for step in steps:
        recorded = step["pod"]["status"]
        resource_status.observe(step["pod"], outcome=step["outcome"])
        resource_status.build_pod_fields(phase=recorded["phase"])  # The fields follow a new phase one sync later.
        pod_fields = resource_status.build_pod_fields(phase=recorded["phase"])
        assert parse_resource_fields(pod_fields) == parse_resource_fields(recorded), step["step"]
        assert get_generation(resource_status.observed) == recorded["observedGeneration"], step["step"]

        conditions = list(map(normalize_condition, resource_status.build_conditions()))
        assert conditions == list(map(normalize_condition, recorded["conditions"])), step["step"]

        for container in recorded.get("initContainerStatuses", []) + recorded["containerStatuses"]:
            (state,) = container["state"]
            fields = resource_status.build_container_fields(container["name"], state=state)
            assert parse_resource_fields(fields) == parse_resource_fields(container), (step["step"], container["name"])
