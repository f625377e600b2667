"""A rebalance of 320 workers after a scale-up to 400, with a real control plane and simulated sidecars."""

from collections import defaultdict

from benchmarks.measurements import add_ratio, measure_time
from tests.integration.assertions import assert_even_shares
from tests.integration.installation import Installation
from tests.integration.rebalancing import run_rebalance, run_rebalance_cli, watch_availability
from tests.integration.scenario_environment import ScenarioEnvironment
from tests.integration.workloads import DEFAULT_NAME, build_worker_deployment
from tests.support.processes import run_cli

_NODE_COUNT = 40
_INITIAL_REPLICAS = 320
_FINAL_REPLICAS = 400
_DRY_RUN_ROUND_COUNT = 3
_TIMEOUT_SECONDS = 3600


def run_benchmark(directory):
    """Return the lowest availability, the number of evictions, and the durations of a run and of a dry run."""
    results = defaultdict(list)
    with Installation(directory, default_rate_limits=True) as installation:
        scenario = ScenarioEnvironment(installation, timeout=_TIMEOUT_SECONDS)
        _create_full_pool(scenario)
        _measure_dry_run(scenario, results)
        with watch_availability(scenario) as watch, measure_time(results, "until rebalance exits"):
            report = run_rebalance(scenario, timeout=_TIMEOUT_SECONDS)
        assert_even_shares(scenario.wait_for_replicas(_FINAL_REPLICAS), _FINAL_REPLICAS // _NODE_COUNT)
        scenario.check_invariants()
        return results | {
            "ready workers at the start": [watch.initial_counts[DEFAULT_NAME]],
            "ready workers at the lowest": [watch.lowest_counts[DEFAULT_NAME]],
            "maxUnavailable": [report["workloads"][0]["max_unavailable"]],
            "evictions": [len(watch.evicted_names)],
            "never-started pods that rebalance deleted": [report["recreated"]],
            "never-started pods that the registry deleted": [len(scenario.get_replaced_uids())],
        }


def _create_full_pool(scenario):
    scenario.set_kubelet_behavior(simulate_sidecars=True)
    scenario.add_nodes(_NODE_COUNT)
    scenario.create_workload(build_worker_deployment(_INITIAL_REPLICAS))
    scenario.wait_for_replicas(_INITIAL_REPLICAS)
    scenario.patch_workload({"replicas": _FINAL_REPLICAS})
    path = f"/apis/apps/v1/namespaces/{scenario.namespace}/deployments/{DEFAULT_NAME}"
    scenario.wait_until(
        lambda: scenario.cluster.call("GET", path)["status"]["replicas"] == _FINAL_REPLICAS, f"{_FINAL_REPLICAS} pods"
    )


def _measure_dry_run(scenario, results):
    for _ in range(_DRY_RUN_ROUND_COUNT):
        with measure_time(results, "audit, live"):
            assert run_cli("audit", "--kubeconfig", scenario.installation.client_kubeconfig).stdout
        with measure_time(results, "rebalance --dry-run"):
            run_rebalance_cli(scenario, "--dry-run").check_returncode()
    add_ratio(results, "dry run (x audit)", numerator="rebalance --dry-run (s)", denominator="audit, live (s)")
