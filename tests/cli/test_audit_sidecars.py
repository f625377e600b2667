"""`audit` for pods that have the sidecar, and for pods whose spec reads a node-wide limit."""

import json
import shlex

import pytest
import yaml

from tests.cli.output_parsers import normalize_whitespace
from tests.cli.pod_builders import EXPORT, SET_LIMITS, build_pool_pod, build_pool_pods
from tests.support.builders import build_container, build_deployment, build_node, build_pod, write_dump
from tests.support.processes import check_record, run_cli, wait_until

WRITTEN_LIMITS = {"cpu": "938m", "memory": "3531Mi"}
SURGE_OF_TWO = {"maxSurge": 2, "maxUnavailable": 0}


@pytest.fixture
def run_audit(tmp_path):
    def audit_pods(pods, *flags):
        nodes = [build_node(name) for name in {pod["spec"].get("nodeName") for pod in pods} - {None, ""}]
        return run_cli("audit", "--cluster", write_dump(tmp_path / "dump.json", *nodes, *pods), *flags)

    return audit_pods


@pytest.fixture
def get_records(run_audit):
    def read_records(pods, *flags):
        records = json.loads(run_audit(pods, *flags, "-o", "json").stdout)["workers"]
        for record in records:
            check_record(record)
        return {record["pod"]: record for record in records}

    return read_records


def get_cpu_values(records):
    return [record["cpu"]["value"] for record in records.values()]


@pytest.mark.parametrize(
    ("pod_options", "protection", "delivery", "exit_code", "expected_text"),
    [
        ({}, "none", "none", 1, "Add the sidecar and set the annotation capacity-agent/set-limits"),
        ({"sidecar": {}}, "registered", "none", 1, "Registered, but with no limits or capacity files: 8."),
        ({"sidecar": {}, "reads": True}, "registered", "none", 1, "node's allocatable through $CPUS."),
        ({"sidecar": EXPORT | {"observe": "true"}}, "observed", "none", 1, "Turn off observe mode and replace"),
        ({"sidecar": EXPORT}, "files", "files", 0, "gets 938m CPU and 3.45Gi memory (8 slots per node)."),
        ({"sidecar": EXPORT}, "files", "files", 0, "`status` shows the shares that the workers hold"),
        ({"sidecar": EXPORT, "reads": True}, "files", "files", 0, "$CPUS would still report the node's"),
        ({"sidecar": SET_LIMITS, "limits": WRITTEN_LIMITS}, "limits", "limits", 0, "set their shares as limits"),
        ({"sidecar": SET_LIMITS, "started": False}, "held", None, 1, "registry has not written them yet"),
        ({"sidecar": SET_LIMITS}, "registered", "none", 1, "Replace the pods."),
        ({"sidecar": {"set_limits": "cpu"}, "limits": {"cpu": "938m"}}, "registered", "none", 1, "limits: memory:"),
        ({"sidecar": {"on_unlimited": "refuse"}, "started": False}, "held", None, 1, "blocks their start"),
        ({"sidecar": {}, "limits": WRITTEN_LIMITS}, "bounded", "limits", 0, "memory have limits"),
    ],
)
def test_protection_follows_delivery(
    run_audit, get_records, pod_options, protection, delivery, exit_code, expected_text
):
    pods = build_pool_pods(8, **pod_options)
    assert {(record["protection"], record["delivery"]) for record in get_records(pods).values()} == {
        (protection, delivery)
    }
    result = run_audit(pods, "-o", "wide")
    assert result.returncode == exit_code, result.stdout
    assert expected_text in normalize_whitespace(result.stdout), result.stdout
    assert ("add the sidecar" in result.stdout.lower()) == (protection == "none")


def test_export_flag_fixes_share_without_delivery(get_records):
    records = get_records(
        [*build_pool_pods(3), build_pool_pod("own", sidecar={"min_cpu": "1"}, started=False)], "--export", "x"
    )
    assert {(record["protection"], record["delivery"], record["cpu"]["fixed"]) for record in records.values()} == {
        ("none", "none", True),
        ("registered", "none", True),
    }


def test_pod_evaluated_with_own_settings(get_records):
    takes_request = build_pool_pod(
        "small", sidecar={"on_unlimited": "request"}, requests={"cpu": "510m", "memory": "1Gi"}
    )
    refused = build_pool_pod("refused", sidecar={"on_unlimited": "refuse"}, started=False)
    assert get_cpu_values(get_records([refused, takes_request, *build_pool_pods(2, sidecar={})])) == [
        None,
        510,
        3500,
        3500,
    ]


def test_slot_count_from_pods_or_workload(get_records, tmp_path):
    pods = build_pool_pods(6, ("node-a", "node-b"), sidecar=EXPORT, started=False)
    by_pods = get_records(pods)
    assert set(get_cpu_values(by_pods)) == {7510 // 3}
    assert by_pods["w1"]["cpu"]["count_origin"] == "3 slots per node"
    assert "its workload was not read" in str(by_pods["w1"]["cpu"]["notes"])
    (tmp_path / "more.yaml").write_text(
        yaml.safe_dump(build_deployment(replicas=6, namespace="default", rolling_update=SURGE_OF_TWO))
    )
    by_spec = get_records(pods, "--cluster", tmp_path / "more.yaml")
    assert set(get_cpu_values(by_spec)) == {7510 // 4}
    assert by_spec["w1"]["cpu"]["count_origin"] == "4 slots per node"
    assert "its workload was not read" not in str(by_spec)


def test_free_slot_assigned_once(get_records, tmp_path):
    running = build_pool_pods(7, sidecar=EXPORT) + build_pool_pods(6, ("node-b",), "b", sidecar=EXPORT)
    metadata = {"name": "default", "annotations": {"slots.capacity-agent/pool": "8"}}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
    waiting = build_pool_pods(3, prefix="new", sidecar=EXPORT, started=False)
    records = get_records(running + waiting, "--cluster", write_dump(tmp_path / "namespace.json", namespace))
    assert [(records[f"new{index}"]["cpu"]["value"], records[f"new{index}"].get("reason")) for index in range(3)] == [
        (938, None),
        (None, "no_slot"),
        (None, "no_slot"),
    ]
    assert "only the capacity registry has the share" in str(records["w0"]["cpu"]["notes"])


def test_slot_count_rises_to_running_pod_count(get_records):
    records = get_records(build_pool_pods(10, sidecar=EXPORT) + build_pool_pods(6, ("node-b",), "b", sidecar=EXPORT))
    assert records["w0"]["cpu"]["value"] == 751
    assert records["b0"]["cpu"]["value"] == 751


def test_later_pod_oversells_node(run_audit):
    big = build_pod("big", worker=False, requests={"cpu": "2"}, limits={"cpu": "2", "memory": "1"})
    assert "oversold" not in run_audit(build_pool_pods(8, sidecar=SET_LIMITS, limits=WRITTEN_LIMITS)).stdout
    text = normalize_whitespace(run_audit([*build_pool_pods(8, sidecar=SET_LIMITS, limits=WRITTEN_LIMITS), big]).stdout)
    assert "1 node oversold" in text
    assert "node-a, by 1994m CPU" in text


def test_limit_readers_detected_without_selector(run_audit, get_records):
    readers = build_pool_pods(8, reads=True, worker=False)
    other = build_pool_pod("other", pool="other", worker=False)
    result = run_audit([*readers, other])
    assert result.returncode == 1
    assert result.stdout[:23] == "8 workers claim 60 CPUs"
    assert "gets 938m CPU" in run_cli(*shlex.split(result.stdout.splitlines()[-1])[1:]).stdout
    assert [record["reads"] for record in get_records([*readers, other]).values()] == [["$CPUS"]] * 8
    mixed_pods = [*readers, build_pool_pod("marked", pool="marked", limits=WRITTEN_LIMITS)]
    assert "default/pool (8): $CPUS; add -l app=pool" in normalize_whitespace(run_audit(mixed_pods).stdout)
    assert len(json.loads(run_audit(mixed_pods, "-o", "json").stdout)["unmatched_readers"]) == 8


def test_sidecar_pod_selected_and_registry_excluded(run_audit):
    registry = build_pod("registry", namespace="capacity-agent", worker=False)
    registry["metadata"]["labels"] = {"app.kubernetes.io/name": "capacity-agent"}
    result = run_audit([registry, *build_pool_pods(2, sidecar=EXPORT, worker=False)])
    assert result.returncode == 0
    assert "capacity-agent" not in result.stdout
    assert result.stdout[:10] == "2 workers:"
    assert "app.kubernetes.io" not in run_audit([registry]).stderr


def test_report_names_container_and_reason(run_audit):
    pod = build_pod("w", containers=[build_container("first"), build_container("app")])
    pod["metadata"]["annotations"] = {"kubectl.kubernetes.io/default-container": "app"}
    assert "Container: app (it is kubectl's default container)." in run_audit([pod]).stdout


def test_forbidden_workload_falls_back_to_pod_count(k8s):
    api = k8s.api
    namespace = k8s.namespace
    other = f"{k8s.node}-b"
    api.add_object(build_node(other))
    labels = {"example.com/pool": namespace}  # Otherwise another test's node would offer the surge slot.
    for node_name in (k8s.node, other):
        api.call("PATCH", f"/api/v1/nodes/{node_name}", {"metadata": {"labels": labels}, "spec": {"taints": None}})
    pods = build_pool_pods(
        6, (k8s.node, other), sidecar=EXPORT, started=False, namespace=namespace, nodeSelector=labels
    )
    for pod in pods:
        api.add_object(pod)
    path = f"/apis/apps/v1/namespaces/{namespace}/deployments"
    api.call("POST", path, build_deployment(replicas=6, namespace=namespace, rolling_update=SURGE_OF_TWO))
    for command in (
        ["create", "clusterrole", namespace, "--verb=get,list", "--resource=nodes,pods"],
        [
            "create",
            "clusterrolebinding",
            namespace,
            "--clusterrole",
            namespace,
            f"--serviceaccount={namespace}:default",
        ],
    ):
        assert api.run_kubectl(*command).returncode == 0
    wait_until(lambda: api.is_allowed(f"system:serviceaccount:{namespace}:default", "list", "nodes"), "the binding")
    limited = api.write_kubeconfig(k8s.directory / "limited", token=api.create_token(namespace, audience=None))
    for kubeconfig, slots in ((api.kubeconfig, 4), (limited, 3)):
        flags = ["-n", namespace, "--kubeconfig", kubeconfig, "-o", "json"]
        records = [
            *json.loads(run_cli("audit", *flags).stdout)["workers"],
            json.loads(run_cli("explain", "w1", *flags).stdout),
        ]
        assert [record["cpu"]["value"] for record in records] == [7510 // slots] * 7


def test_limit_files_listed(get_records):
    def build_items(*resources):
        refs = [{"containerName": "worker", "resource": resource} for resource in resources]
        return {"items": [{"path": ref["resource"], "resourceFieldRef": ref} for ref in refs]}

    volumes = [
        {"name": "plain", "downwardAPI": build_items("limits.cpu", "requests.cpu", "limits.memory")},
        {"name": "mixed", "projected": {"sources": [{"configMap": {}}, {"downwardAPI": build_items("limits.cpu")}]}},
        {"name": "unmounted", "downwardAPI": build_items("limits.cpu")},
    ]
    mounts = [{"name": "plain", "mountPath": "/a/"}, {"name": "mixed", "mountPath": "/b", "subPath": "limits.cpu"}]
    reader = build_pod(
        "w", containers=[build_container(limits={"memory": "1Gi"}, volumeMounts=mounts)], volumes=volumes
    )
    assert get_records([reader])["w"]["reads"] == ["/a/limits.cpu", "/b"]


def test_pod_limit_applies_to_variable_not_file(run_audit, get_records):
    def build_bounded_pod(name, **pod_options):
        return build_pool_pod(name, reads=True, resources={"limits": WRITTEN_LIMITS}, **pod_options)

    def build_file_reader_pod(name, **pod_options):
        item = {"path": "cpu", "resourceFieldRef": {"containerName": "worker", "resource": "limits.cpu"}}
        pod = build_bounded_pod(name, volumes=[{"name": "size", "downwardAPI": {"items": [item]}}], **pod_options)
        pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "size", "mountPath": "/size"}]
        return pod

    records = get_records([build_bounded_pod("variable"), build_file_reader_pod("file")])
    assert {name: record["reads"] for name, record in records.items()} == {"variable": [], "file": ["/size/cpu"]}
    for pod, exit_code, expected_text in (
        (build_bounded_pod("w"), 0, "1 worker: both CPU and memory"),
        (build_file_reader_pod("w"), 1, "(1): /size/cpu. Set the limits on the container worker too."),
        (build_file_reader_pod("w", sidecar=EXPORT), 1, "(1): /size/cpu. Set the limits on the container worker too."),
    ):
        result = run_audit([pod])
        assert result.returncode == exit_code, result.stdout
        assert expected_text in normalize_whitespace(result.stdout), result.stdout
        assert ("memory have limits" in result.stdout) == ("/size/cpu" not in result.stdout)
    assert "(1): /size/cpu; add -l app=pool" in normalize_whitespace(
        run_audit([build_bounded_pod("w"), build_file_reader_pod("v", worker=False)]).stdout
    )
