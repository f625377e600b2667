import json

import pytest

from tests.cli.output_parsers import normalize_whitespace
from tests.cli.pod_builders import SET_LIMITS, build_pool_pods
from tests.support.builders import (
    build_machine_files,
    build_node,
    build_pod,
    build_podinfo_files,
    set_deployment_owner,
    write_dump,
    write_files,
)
from tests.support.processes import REPO, run_cli, wait_until


@pytest.mark.parametrize("path", sorted((REPO / "tests/testdata/pods").iterdir()), ids=lambda path: path.stem)
def test_recorded_pods_match_expected_values(tmp_path, path):
    recording = json.loads(path.read_text())
    write_files(tmp_path, recording["files"] | {"cluster.json": json.dumps(recording["cluster"])})
    flags = ["--root", tmp_path, "--cluster", tmp_path / "cluster.json", "-o", "json", *recording["args"]]
    record = json.loads(run_cli("explain", *flags, env=recording["env"]).stdout)
    for name, expected in recording["expected"].items():
        assert {key: record[name][key] for key in expected} == expected


@pytest.fixture
def cluster(tmp_path):
    daemons = [build_pod(f"daemon-{index}", worker=False, requests={"cpu": f"{index}00m"}) for index in range(1, 5)]
    return write_dump(
        tmp_path / "dump.json",
        build_node(),
        build_pod("w"),
        build_pod("v"),
        build_pod("v", namespace="other"),
        *daemons,
    )


def test_report_lists_largest_consumers(cluster):
    lines = run_cli("explain", "default/w", "--cluster", cluster).stdout.splitlines()
    rows = list(map(normalize_whitespace, lines))
    for start in ("- Requests of other pods 1000m", "= Pool 6510m", "/ Workers that share 3", "Capacity 2170m"):
        assert any(line.startswith(start) for line in rows), lines
    assert [line for line in rows if "daemon" in line] == [f"{index}00m default/daemon-{index}" for index in (4, 3, 2)]
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_text"),
    [
        (["w", "--on-unlimited", "refuse"], 78, "resources.limits.cpu"),
        (["w", "--export", "/run/capacity"], 78, "capacity-agent/workers-per-node"),
        (["w", "--container", "nope"], 65, "has no container 'nope'"),
        (["v"], 65, "default/v, other/v"),
        (["default/gone"], 65, "no pending or running pod gone"),
        (["v", "-n", "other"], 0, ""),
        ([], 2, "specify the worker"),
    ],
)
def test_exit_code_matches_run(cluster, arguments, exit_code, expected_text):
    result = run_cli("explain", *arguments, "--cluster", cluster, "-o", "json")
    assert result.returncode == exit_code, result
    assert expected_text in result.stderr, result


@pytest.fixture
def workload_cluster(tmp_path):
    pods = build_pool_pods(2, namespace="pool-a", pool="worker")
    return write_dump(tmp_path / "dump.json", build_node(), *pods, build_pod("worker", namespace="jobs"))


@pytest.mark.parametrize(
    ("arguments", "expected_pod"),
    [
        ("deploy/worker -n pool-a", "pool-a/w0"),
        ("deployment.apps/worker -n pool-a", "pool-a/w0"),
        ("Deployments.v1.apps/worker", "pool-a/w0"),
        ("rs/worker-5d4 -n pool-a", "pool-a/w0"),
        ("pod/w1 -n pool-a", "pool-a/w1"),
        ("pool-a/w1", "pool-a/w1"),
        ("jobs/worker", "jobs/worker"),
    ],
)
def test_kubectl_forms_select_pod(workload_cluster, arguments, expected_pod):
    result = run_cli("explain", *arguments.split(), "--cluster", workload_cluster)
    assert result.stdout.startswith(f"{expected_pod} on node-a"), result


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_text"),
    [
        ("jobs/wroker -n jobs", 65, "no pending or running pod of Job wroker in namespace jobs"),
        ("wrker -n jobs", 65, "did you mean jobs/worker?"),
        ("worker -n pool-a", 65, "did you mean deployment/worker?"),
        ("sts/worker -n pool-a", 65, "did you mean deployment/worker?"),
        ("unrelated -n pool-a", 65, "`kubectl get pods -n pool-a`"),
        ("deploy/", 2, "expected POD, NAMESPACE/POD or KIND/NAME"),
    ],
)
def test_unknown_worker_error_gives_next_step(workload_cluster, arguments, exit_code, expected_text):
    result = run_cli("explain", *arguments.split(), "--cluster", workload_cluster)
    assert result.returncode == exit_code, result
    assert expected_text in result.stderr


def test_workload_and_mistyped_pod_in_cluster_and_registry(k8s):
    pod = k8s.api.add_object(set_deployment_owner(build_pod("pool-5d4-abcde", k8s.node, k8s.namespace)))
    registry = k8s.start_registry()
    k8s.start_sidecar(registry, pod=pod).wait_until_ready()
    for flags in (["--kubeconfig", k8s.api.kubeconfig], registry.client_flags):
        result = run_cli("explain", "deploy/pool", "-n", k8s.namespace, *flags)
        assert result.stdout.startswith(f"{k8s.namespace}/pool-5d4-abcde on "), result
        result = run_cli("explain", "pod/pool-5d4-abced", "-n", k8s.namespace, *flags)
        assert result.returncode == 65
        assert f"did you mean {k8s.namespace}/pool-5d4-abcde" in result.stderr


def test_host_worker_explained_outside_kubernetes(tmp_path):
    root = write_files(tmp_path, build_machine_files(cpu_max="25000 100000"))
    record = json.loads(run_cli("explain", "--root", root, "-o", "json").stdout)
    assert [(record[resource]["value"], record[resource]["source"]) for resource in ("cpu", "memory")] == [
        (250, "cgroup"),
        (2**34, "node_share"),
    ]


def test_cluster_registry_and_pod_sources_agree(k8s):
    item = k8s.add_pod("w")
    k8s.add_pod("v")
    k8s.add_pod("daemon", worker=False, requests={"cpu": "510m"})
    registry = k8s.start_registry()
    sidecar = k8s.start_sidecar(registry, pod=item)
    logged = sidecar.wait_for_capacity(3500)
    in_pod_flags = ["--root", sidecar.directory, "--node-name", k8s.node]
    for arguments in (
        [
            "w",
            "-n",
            k8s.namespace,
            "--kubeconfig",
            k8s.api.kubeconfig,
            "--root",
            write_files(k8s.directory, build_podinfo_files(item)),
        ],
        [sidecar.name, *registry.client_flags],
        [*in_pod_flags, *registry.client_flags],
    ):
        record = json.loads(run_cli("explain", *arguments, "-o", "json").stdout)
        if arguments[0] == sidecar.name:  # The registry leaves out the note that the worker had not started.
            for name in "cpu", "memory":
                record[name]["notes"].insert(0, "enforcement unknown: the worker's container has not started")
        for key in ("pod", "namespace", "node", "message", "cpu", "memory"):
            assert record[key] == logged[key]
        assert "510m  " + f"{k8s.namespace}/daemon" in run_cli("explain", *arguments).stdout
    unregistered = registry.run_cli("explain", f"{k8s.namespace}/v")
    assert unregistered.returncode == 65
    assert "no sidecar has registered" in unregistered.stderr
    assert len(registry.get_records("capacity.registered")) == 1


@pytest.mark.parametrize(
    ("pod_options", "expected_texts"),
    [
        ({"reads": True}, ["has no sidecar", "Delivery: none.", "allocatable through $CPUS"]),
        ({"sidecar": {}}, ["the container worker: it is the only container.", "still reports all of the node's CPU"]),
        (
            {"sidecar": SET_LIMITS, "limits": {"cpu": "938m", "memory": "3Gi"}},
            ["capacity registry 938m 3Gi", "Delivery: limits.", "Slot count: 8 slots per node."],
        ),
    ],
)
def test_report_shows_delivery_and_slot_count(tmp_path, pod_options, expected_texts):
    text = run_cli(
        "explain",
        "w0",
        "--cluster",
        write_dump(tmp_path / "dump.json", build_node(), *build_pool_pods(8, **pod_options)),
    ).stdout
    for expected_text in expected_texts:
        assert expected_text in normalize_whitespace(text)
    assert ("still reports" in normalize_whitespace(text)) == ("limits" not in pod_options)


def test_registry_report_uses_current_allocation(k8s):
    k8s.add_pod("small", worker=False, requests={"cpu": "510m"})
    registry = k8s.start_registry()
    item = k8s.add_pod("w")
    sidecar = k8s.start_sidecar(registry, "--once", "--workers-per-node", "1", pod=item)
    assert sidecar.wait() == 0
    assert "has not started" in str(sidecar.wait_for_record("capacity.registered")["cpu"]["notes"])
    k8s.add_pod("big", worker=False, requests={"cpu": "2"})

    def get_updated_report():
        report = normalize_whitespace(registry.run_cli("explain", sidecar.name).stdout)
        return report if "big" in report else None

    text = wait_until(get_updated_report, "the big pod")
    for row in ("other pods 2510m", f"2000m {k8s.namespace}/big", "Capacity 7000m", "The node is oversold by 2000m"):
        assert row in text
    as_json = registry.run_cli("explain", "pod/w", "-n", k8s.namespace, "-o", "json").stdout
    assert json.loads(as_json)["cpu"]["value"] == 7000
    assert "has not started" not in text + as_json


def test_refusal_preserves_node_name(tmp_path):
    path = write_dump(tmp_path / "dump.json", build_node("registered"), build_pod("w", "registered"))
    text = normalize_whitespace(run_cli("explain", "w", "--cluster", path, "--min-cpu", "100").stdout)
    assert "refused: " in text, text
    assert text.count("registered") > 1, text
    assert "gets" not in text, text
