"""`audit`, `explain` and `rebalance --dry-run` as whole processes, and `json.load` of the same dump for comparison."""

import gzip
import json
import shutil
import subprocess
import sys
from collections import defaultdict
from typing import NamedTuple

import yaml

from benchmarks.fixed_shares import (
    POOL_LABEL,
    build_fixed_share_pod,
    build_one_replica_deployments,
    use_scaled_up_deployments,
)
from benchmarks.large_cluster import NAMESPACE
from benchmarks.measurements import MEBIBYTE, add_ratio, measure_time
from tests.support.processes import COMMAND, REPO, build_clean_environment

_ROUND_COUNT = 3
_MAX_SMALL_CLUSTER_WORKERS = 5000  # A larger cluster gets one round, and no YAML dump.
_NAMESPACE_COUNT = 40
_LOG_LINE = '{"level":"info","time":"2030-01-02T15:04:05Z","message":"handled a request","status":200}\n'
_WORKER = f"{NAMESPACE}/worker-7"


class _GrowthScenario(NamedTuple):
    title: str
    sizes: tuple[int, int]
    pods_per_node: int | None = None  # None: all pods are on one node.
    waiting_fraction: float = 0


_GROWTH_SCENARIOS = (
    _GrowthScenario("on one node", (110, 500)),
    _GrowthScenario("on one node, a quarter waiting", (110, 500), waiting_fraction=0.25),
    _GrowthScenario("10 on each node", (200, 2000), pods_per_node=10),
)


def run_benchmark(cluster, directory):
    """Return the duration of each command on `cluster`, a LargeCluster."""
    is_small_cluster = len(cluster.workers) <= _MAX_SMALL_CLUSTER_WORKERS
    results = _measure_dumps(cluster, directory, is_small_cluster=is_small_cluster)
    results |= _measure_live_commands(cluster, round_count=_ROUND_COUNT if is_small_cluster else 1)
    if is_small_cluster:
        results |= _measure_growth(cluster, directory)
    return results


def _measure_commands(commands, round_count):
    """Return the durations of `commands`, which maps each name to an argument list. The commands alternate."""
    results = defaultdict(list)
    for _ in range(round_count):
        for name, argv in commands.items():
            with measure_time(results, name):
                process = subprocess.run(argv, stdout=subprocess.DEVNULL, env=build_clean_environment())
            has_findings = name.startswith("audit") and "fixed shares" not in name
            assert process.returncode == int(has_findings), f"{name} exited with {process.returncode}"
    return results


def _measure_dumps(cluster, directory, *, is_small_cluster):
    dump = _write_dump(directory / "dump.json", cluster.nodes + cluster.workers + cluster.daemons)
    commands = {
        "json.load": [sys.executable, "-c", "import json, sys; json.load(open(sys.argv[1]))", dump],
        "audit of the dump": [COMMAND, "audit", "--cluster", dump],
        "audit -o json of the dump": [COMMAND, "audit", "--cluster", dump, "-o", "json"],
        "explain from the dump": [COMMAND, "explain", _WORKER, "--cluster", dump],
        "audit of the example's 12 pods": [COMMAND, "audit", "--cluster", REPO / "examples/cluster.json"],
    }
    for description, path in _write_other_formats(cluster, dump).items():
        commands[f"audit of {description}"] = [COMMAND, "audit", "--cluster", path]
    if is_small_cluster:
        (directory / "dump.yaml").write_text(yaml.dump(json.loads(dump.read_text()), Dumper=yaml.CSafeDumper))
        commands["audit of the dump in YAML"] = [COMMAND, "audit", "--cluster", directory / "dump.yaml"]
    results = {"the dump (MiB)": [dump.stat().st_size / MEBIBYTE]}
    results |= _measure_commands(commands, _ROUND_COUNT if is_small_cluster else 1)
    for name in ("audit of the dump", "audit -o json of the dump"):
        add_ratio(results, f"{name} (x json.load)", numerator=f"{name} (s)", denominator="json.load (s)")
    return results


def _measure_live_commands(cluster, *, round_count):
    """Measure the commands that read the API server. The first `audit` has a preflight for every worker."""
    flags = ["--kubeconfig", cluster.api.kubeconfig]
    commands = {
        "audit, live": [COMMAND, "audit", "--selector", POOL_LABEL, *flags],
        "explain, live": [COMMAND, "explain", _WORKER, *flags],
    }
    results = _measure_commands(commands, round_count)
    commands = {
        "audit of fixed shares, live": [COMMAND, "audit", *flags],
        "rebalance --dry-run": [COMMAND, "rebalance", "--dry-run", "--namespace", NAMESPACE, *flags],
    }
    with use_scaled_up_deployments(cluster):
        results |= _measure_commands(commands, round_count)
    add_ratio(
        results,
        "rebalance --dry-run (x audit of the same cluster)",
        numerator="rebalance --dry-run (s)",
        denominator="audit of fixed shares, live (s)",
    )
    return results


def _measure_growth(cluster, directory):
    """Measure `audit` for two numbers of one-replica Deployments, and the ratio of the durations."""
    results = {}
    for scenario in _GROWTH_SCENARIOS:
        commands = {}
        for size in scenario.sizes:
            items = build_one_replica_deployments(
                cluster, size, pods_per_node=scenario.pods_per_node or size, waiting_fraction=scenario.waiting_fraction
            )
            dump = _write_dump(directory / f"deployments-{size}.json", items)
            commands[f"audit of {size:,} fixed shares, {scenario.title}"] = [COMMAND, "audit", "--cluster", dump]
        results |= _measure_commands(commands, _ROUND_COUNT)
        small_name, large_name = commands
        small_size, large_size = scenario.sizes
        ratio_name = f"the ratio, for {large_size / small_size:.3g}x the workloads, {scenario.title}"
        add_ratio(results, ratio_name, numerator=f"{large_name} (s)", denominator=f"{small_name} (s)")
    return results


def _write_dump(path, items):
    """Write `items` to `path` as kubectl prints them, and return `path`."""
    path.write_text(json.dumps({"apiVersion": "v1", "items": items, "kind": "List"}, indent=4))
    return path


def _write_other_formats(cluster, dump):
    """Write the objects of `dump` in the formats of other tools, and return the paths by description."""
    directory = dump.parent
    bundle = directory / "bundle"
    _write_lists(cluster, bundle)
    with open(dump, "rb") as source, gzip.open(directory / "dump.json.gz", "wb", 6) as target:
        shutil.copyfileobj(source, target)
    fixed_share_pods = [build_fixed_share_pod(worker) for worker in cluster.workers]
    _write_dump(directory / "slots.json", cluster.nodes + fixed_share_pods + cluster.daemons)
    return {
        "Deployments with fixed shares": directory / "slots.json",
        "concatenated lists": directory / "lists.json",
        "a cluster-info stream": directory / "cluster-info.txt",
        "a directory": bundle,
        "the dump in gzip": directory / "dump.json.gz",
        "the directory as tar.gz": shutil.make_archive(bundle, "gztar", bundle),
        "the directory as zip": shutil.make_archive(bundle, "zip", bundle),
    }


def _write_lists(cluster, bundle):
    """Write a list for each namespace in `bundle`, and their concatenation without and with 20 log lines per pod."""
    pods = cluster.workers + cluster.daemons
    files = {"nodes.json": ("Node", cluster.nodes)}
    for index in range(_NAMESPACE_COUNT):
        files[f"namespace-{index}/pods.json"] = ("Pod", pods[index::_NAMESPACE_COUNT])
    with open(bundle.with_name("lists.json"), "w") as lists, open(bundle.with_name("cluster-info.txt"), "w") as stream:
        for name, (kind, items) in files.items():
            text = json.dumps({"kind": f"{kind}List", "apiVersion": "v1", "items": items}, indent=4) + "\n"
            (bundle / name).parent.mkdir(parents=True, exist_ok=True)
            (bundle / name).write_text(text)
            lists.write(text)
            stream.write(text)
            if kind == "Pod":
                stream.writelines(map(_format_pod_log, items))


def _format_pod_log(pod):
    title = f"logs for container worker of pod {NAMESPACE}/{pod['metadata']['name']} ====\n"
    return f"==== START {title}{_LOG_LINE * 20}==== END {title}"
