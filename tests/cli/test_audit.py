import json

import pytest

from tests.cli.output_parsers import parse_recommended_resources
from tests.support.builders import build_container, build_node, build_pod, write_dump
from tests.support.processes import REPO, run_cli

EXAMPLE = REPO / "examples/cluster.json"


def test_example_report_starts_with_overcommit():
    result = run_cli("audit", "--cluster", EXAMPLE)
    assert result.returncode == 1
    assert result.stdout.startswith("8 workers claim 60 CPUs of 7.5")
    assert "-l app=crawler" in result.stdout
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize("flags", [["--cluster", "-"], []], ids=["explicit", "redirected"])
def test_json_from_standard_input(tmp_path, flags):
    with EXAMPLE.open() as file:
        result = run_cli("audit", *flags, "-o", "json", stdin=file, env={"HOME": tmp_path})
    workers = json.loads(result.stdout)["workers"]
    shares = [(record["cpu"]["value"], record["memory"]["value"]) for record in workers if record["cpu"]["node_wide"]]
    assert shares == [(933, 3635549696)] * 8


@pytest.mark.parametrize(("count", "requests"), [(8, {}), (1, {}), (7, {"memory": "4231609782"})])
def test_recommended_limits_clear_findings(tmp_path, count, requests):
    def run_audit(**resources):
        pods = [build_pod(f"w{index}", **resources) for index in range(count)]
        return run_cli("audit", "--cluster", write_dump(tmp_path / "dump.json", build_node(), *pods), "-o", "wide")

    recommended = parse_recommended_resources(run_audit(requests=requests).stdout)
    limits = recommended["limits"]
    surge = -(-count // 4)
    assert run_audit(**recommended).returncode == 0
    assert 0.95 * 7510 < int(recommended["requests"]["cpu"].removesuffix("m")) * (count + surge) <= 7510
    assert int(limits["cpu"].removesuffix("m")) * count <= 7510
    if requests:
        assert recommended["requests"]["memory"] == int(requests["memory"])
        assert limits["memory"] == int(requests["memory"])
    else:
        assert limits["memory"].endswith("Mi")


def test_recommended_request_fits_surge_pod_containers(tmp_path):
    containers = [build_container(), build_container("proxy", {"cpu": "500m"}, {"cpu": "1", "memory": "1Gi"})]
    pods = [build_pod(f"w{index}", containers=containers) for index in range(3)]
    recommended = parse_recommended_resources(
        run_cli("audit", "--cluster", write_dump(tmp_path / "dump.json", build_node(), *pods)).stdout
    )
    assert recommended["limits"]["cpu"] == f"{7510 // 3 - 500}m"
    assert recommended["requests"]["cpu"] == f"{7510 // 4 - 500}m"


def test_large_cluster_report_bounded_and_sorted(tmp_path):
    pods = [build_pod(f"w{index}", f"node-{index % 500}", f"pool-{index % 20}") for index in range(2000)]
    pods += [build_pod(f"extra{index}", "node-47", "pool-7") for index in range(5)]
    nodes = [build_node(f"node-{index}") for index in range(500)]
    lines = run_cli("audit", "--cluster", write_dump(tmp_path / "dump.json", *nodes, *pods)).stdout.splitlines()
    assert len(lines) < 250
    assert max(map(len, lines[:-1])) <= 80  # the last is a command to paste
    assert next(line for line in lines if line.startswith("Pool")) == "Pool pool-7"
    assert next(line for line in lines if "node-" in line).endswith("node-47")


def test_no_match_error_suggests_selectors():
    result = run_cli("audit", "--cluster", EXAMPLE, "-l", "app=typo")
    assert result.returncode == 65
    assert result.stdout == ""
    assert "app=worker (8 pods)" in result.stderr


def test_malformed_pod_affects_only_own_node(tmp_path):
    invalid = build_pod("invalid", "node-b", containers=[{"name": "c", "resources": "none"}])
    path = write_dump(
        tmp_path / "dump.json", build_node(), build_node("node-b"), build_pod("w"), build_pod("v", "node-b"), invalid
    )
    result = run_cli("audit", "--cluster", path, "-o", "json")
    assert {record["pod"]: record["cpu"]["value"] for record in json.loads(result.stdout)["workers"]} == {
        "w": 7510,
        "v": None,
        "invalid": None,
    }
    assert "pod default/invalid" in result.stderr


def test_control_characters_in_names_escaped(tmp_path):
    path = write_dump(tmp_path / "dump.json", build_node("n\x1b[2J"), build_pod("w\nx", "n\x1b[2J"))
    output = run_cli("audit", "--cluster", path, "-o", "wide").stdout
    assert "\x1b" not in output
    assert "n\\x1b[2J" in output


def test_namespace_filter_counts_pods_of_other_namespaces(k8s):
    k8s.add_pod("w")
    k8s.api.add_object(build_pod("v", k8s.node, f"{k8s.namespace}-other"))
    config = json.loads(k8s.api.kubeconfig.read_text()) | {"current-context": "another"}
    (k8s.directory / "config").write_text(json.dumps(config))
    result = run_cli(
        "audit", "--context", "test", "-n", k8s.namespace, "-o", "json", env={"KUBECONFIG": k8s.directory / "config"}
    )
    assert [(record["pod"], record["cpu"]["value"]) for record in json.loads(result.stdout)["workers"]] == [("w", 3755)]


def test_unreadable_cluster_exit_codes(k8s):
    token = k8s.api.create_token("default", audience=None)
    forbidden_config = k8s.api.write_kubeconfig(k8s.directory / "forbidden", token=token)
    unavailable_url = f"https://{k8s.start_registry(wait=False).health_address}"
    unavailable_config = k8s.api.write_kubeconfig(k8s.directory / "unavailable", url=unavailable_url)
    forbidden = run_cli("audit", "--kubeconfig", forbidden_config)
    assert forbidden.returncode == 77
    assert run_cli("audit", "--kubeconfig", unavailable_config).returncode == 69
    assert run_cli("audit", "--kubeconfig", k8s.directory / "missing").returncode == 65
    assert "cannot list resource" in forbidden.stderr
