"""The ValidatingAdmissionPolicy that warns of invalid capacity-agent labels and annotations."""

import json

import pytest

from capacity_agent.cli.flags.definitions import parse_arguments
from scripts.manifests.source import load_source
from tests.deploy.cluster import LIMITS, WORKLOAD_KINDS, get_warning
from tests.support.builders import INJECT_LABELS, build_restricted_container, build_restricted_pod, build_workload

VALID_VALUES = {
    "set-limits": ["cpu", "memory", "cpu,memory", "none"],
    "worker-rereads": ["true", "false"],
    "observe": ["true"],
    "on-unlimited": ["request", "memory=refuse", "cpu=divide, memory=refuse"],
    "workers-per-node": ["1", "1000"],
    "min-cpu": ["250m", "0.5", "2"],
    "min-memory": ["1Gi", "500M", "1.5Gi", "129e6"],
}


def build_limited_pod(labels=None, annotations=None, **fields):
    """Return a pod with limits, which gets no warning from the limits policy."""
    return build_restricted_pod(
        labels, annotations, containers=[build_restricted_container(resources=LIMITS, **fields)]
    )


@pytest.mark.parametrize(
    ("labels", "annotations", "expected"),
    [
        (
            INJECT_LABELS,
            {"capacity-agent/worker-per-node": "8"},
            "unknown annotation capacity-agent/worker-per-node. After",
        ),
        (INJECT_LABELS, {"capacity-agent.io/export": "true"}, "unknown annotation capacity-agent.io/export"),
        ({}, {"capacity-agent/inject": "true"}, "unknown annotation capacity-agent/inject"),
        ({"capacityagent/inject": "true"}, {}, "unknown label capacityagent/inject"),
        ({"capacity-agent/export": "true"}, {}, "its settings are annotations"),
        ({"capacity-agent/inject": "enabled"}, {}, "the label capacity-agent/inject must be"),
        (INJECT_LABELS, {"capacity-agent/export": "True"}, "the annotation capacity-agent/export must be"),
        (INJECT_LABELS, {"capacity-agent/min-memory": "1GB"}, "like 512Mi"),
        (INJECT_LABELS, {"capacity-agent/workers-per-node": "1001"}, "from 1 to 1000"),
        (INJECT_LABELS, {"capacity-agent/set-limits": "true"}, "must be cpu, memory, cpu,memory or none"),
        (INJECT_LABELS, {"capacity-agent/on-full": "evict"}, "must be wait or overcommit"),
        (INJECT_LABELS, {"capacity-agent/otlp-endpoint": "collector:4317"}, "uses TLS unless the scheme is http"),
        (INJECT_LABELS, {"capacity-agent/otlp-endpoint": "http://collector:4318"}, "http/protobuf on port 4318"),
        (INJECT_LABELS, {"capacity-agent/otlp-protocol": "http"}, "must be grpc or http/protobuf"),
        (INJECT_LABELS, {"capacity-agent/sidecar-cpu": "1Gi"}, "capacity-agent/sidecar-cpu must be"),
        (INJECT_LABELS, {"capacity-agent/container": "mian"}, "must be one of: main."),
    ],
)
def test_invalid_setting_is_admitted_with_warning(cluster, namespace, labels, annotations, expected):
    response = cluster.create_dry_run(namespace, build_limited_pod(labels, annotations))
    assert response.status == 201
    assert expected in get_warning(response)


@pytest.mark.parametrize("kind", WORKLOAD_KINDS)
def test_kubectl_apply_warns_of_invalid_template(cluster, namespace, kind):
    item = build_workload(kind, build_limited_pod(INJECT_LABELS))
    item["spec"].get("jobTemplate", item)["spec"]["template"]["metadata"]["annotations"] = {
        "capacity-agent/exprot": "true"
    }
    result = cluster.run_kubectl(
        "-n", namespace, "apply", "--dry-run=server", "--validate=false", "-f-", input=json.dumps(item)
    )
    assert result.returncode == 0
    assert "Warning" in result.stderr
    assert "capacity-agent/exprot" in result.stderr


def test_setting_on_workload_metadata_gets_warning(cluster, namespace):
    item = build_workload("Deployment", build_limited_pod(), labels=INJECT_LABELS)
    item["metadata"]["annotations"] = {"capacity-agent/export": "true"}
    expected = "capacity-agent/export, capacity-agent/inject has no effect on the Deployment itself"
    assert expected in get_warning(cluster.create_dry_run(namespace, item))


def test_invalid_namespace_setting_gets_warning(cluster, namespace):
    result = cluster.run_kubectl("annotate", "namespace", namespace, "capacity-agent/set-limits=all")
    assert "capacity-agent/set-limits must be" in result.stderr


@pytest.mark.parametrize("text", ["", "0", "08", "1001", "eight"])
def test_invalid_slot_record_gets_warning(cluster, namespace, text):
    result = cluster.run_kubectl("annotate", "namespace", namespace, f"slots.capacity-agent/pool={text}")
    assert result.returncode == 0
    assert "slots.capacity-agent/pool must be an integer from 1 to 1000" in result.stderr


def test_conflicting_mount_is_kept_with_warning(cluster, namespace):
    mounts = [{"name": "own", "mountPath": "/run/capacity"}]
    request = build_limited_pod(INJECT_LABELS, {"capacity-agent/export": "true"}, volumeMounts=mounts)
    request["spec"]["volumes"] = [{"name": "own", "emptyDir": {}}]
    response = cluster.create_dry_run(namespace, request)
    assert "delivers no files" in get_warning(response)
    assert response.json()["spec"]["containers"][0]["volumeMounts"] == mounts


def test_accepted_values_parse_in_sidecar(cluster, namespace, monkeypatch):
    annotation_formats = load_source()["annotations"]
    for name, values in VALID_VALUES.items():
        for value in values:
            cluster.admit(namespace, build_limited_pod(INJECT_LABELS, {f"capacity-agent/{name}": value}))
            monkeypatch.setenv(annotation_formats[name]["variable"], value)
            assert parse_arguments(["run"], tolerant=True).usage_error is None
