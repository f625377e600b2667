"""The policy that confines the registry's patch on namespaces to slot records."""

import json

import pytest
import urllib3

from tests.support.apiserver import STRATEGIC_MERGE_PATCH
from tests.support.processes import wait_until

RECORD = "slots.capacity-agent/pool"
NEW_RECORD = "slots.capacity-agent/nodes_all"
INVALID_RECORD = "slots.capacity-agent/typo"


@pytest.fixture(scope="module")
def patch_as_registry(cluster):
    """A function that dry-runs a patch of a namespace's metadata, and returns the denial message or None."""
    namespace = cluster.create_unique_namespace({"team": "a"}, {RECORD: "8", INVALID_RECORD: "eight", "size": "3"})
    token = cluster.create_token("capacity-agent", "registry", audience=None)
    http = urllib3.PoolManager(ca_certs=str(cluster.authority.cert))

    def send_patch(metadata):
        url = f"{cluster.url}/api/v1/namespaces/{namespace}?dryRun=All"
        headers = {"Authorization": f"Bearer {token}", "Content-Type": STRATEGIC_MERGE_PATCH}
        response = http.request("PATCH", url, body=json.dumps({"metadata": metadata}), headers=headers)
        assert response.status in (200, 403), response.data.decode()
        return response.json()["message"] if response.status == 403 else None

    wait_until(lambda: send_patch({"labels": {"team": "b"}}), "the slot record policy")
    return send_patch


@pytest.mark.parametrize(
    "annotations", [{NEW_RECORD: "1"}, {RECORD: "8"}, {RECORD: "10"}, {RECORD: "1000", NEW_RECORD: "3"}], ids=str
)
def test_record_can_be_added_or_raised(patch_as_registry, annotations):
    assert patch_as_registry({"annotations": annotations}) is None


@pytest.mark.parametrize(
    ("annotations", "expected_denial"),
    [
        ({RECORD: "7"}, "may only be raised"),
        ({INVALID_RECORD: "8"}, "may only be raised"),
        *(({NEW_RECORD: text}, "from 1 to 1000") for text in ("", "0", "08", "1001", "8\n")),
        ({RECORD: "many"}, "from 1 to 1000"),
        ({RECORD: None}, "no annotation may be removed"),
        ({"size": None}, "no annotation may be removed"),
        (None, "no annotation may be removed"),
        ({"size": "4"}, "only slots.capacity-agent/"),
        ({NEW_RECORD: "3", "capacity-agent/workers-per-node": "3"}, "only slots.capacity-agent/"),
    ],
    ids=str,
)
def test_other_annotation_changes_are_denied(patch_as_registry, annotations, expected_denial):
    assert expected_denial in patch_as_registry({"annotations": annotations})


@pytest.mark.parametrize(
    "metadata",
    [
        {"labels": {"capacity-agent/inject": "true"}},
        {"labels": {"team": None}},
        {"finalizers": ["example.com/keep"]},
        {"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "node-a", "uid": "1"}]},
        {"generateName": "other-"},
    ],
    ids=str,
)
def test_other_metadata_changes_are_denied(patch_as_registry, metadata):
    assert "only slots.capacity-agent/" in patch_as_registry(metadata | {"annotations": {NEW_RECORD: "3"}})


def test_operator_can_lower_record(cluster):
    namespace = cluster.create_unique_namespace({}, {RECORD: "8"})
    result = cluster.run_kubectl("annotate", "--overwrite", "namespace", namespace, f"{RECORD}=2")
    assert result.returncode == 0
    assert result.stderr == ""
