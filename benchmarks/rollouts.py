"""The creation and rollouts of the incident's pools, with a real scheduler and controllers and simulated sidecars."""

from collections import Counter, defaultdict
from typing import NamedTuple

from benchmarks.measurements import PROFILER_ENVIRONMENT, measure_time, read_longest_steps
from tests.integration.control_plane import get_request_resource
from tests.integration.installation import Installation
from tests.integration.scenario_environment import ScenarioEnvironment
from tests.integration.slots import wait_for_slot_record
from tests.integration.workloads import (
    DEFAULT_STRATEGY,
    NO_INJECT_LABELS,
    SET_LIMITS_OPTIONS,
    SUBSTRATE_STRATEGY,
    build_worker_deployment,
)
from tests.support.kubelet import NODE_ALLOCATABLE


class _Pool(NamedTuple):
    name: str
    replicas: int
    node_count: int


_SMALL_POOL = _Pool("pool-320", replicas=320, node_count=40)
_LARGE_POOL = _Pool("pool-2000", replicas=2000, node_count=783)
_STRATEGIES = {"rollout with no surge": SUBSTRATE_STRATEGY, "rollout with a surge of 25%": DEFAULT_STRATEGY}
_TIMEOUT_SECONDS = 3600
# The baseline: no sidecar, and requests with which a node admits as many pods as the small pool has slots.
_BASELINE_OPTIONS = {"labels": NO_INJECT_LABELS, "resources": {"requests": {"cpu": "933m"}}}
# The pools, their pod options, and the rollouts to measure.
CONFIGURATIONS = {
    "320": ([_SMALL_POOL], {}, _STRATEGIES),
    "320-baseline": ([_SMALL_POOL], _BASELINE_OPTIONS, _STRATEGIES),
    "320-limits": ([_SMALL_POOL], SET_LIMITS_OPTIONS, _STRATEGIES),
    "2320": ([_SMALL_POOL, _LARGE_POOL], {}, _STRATEGIES),
    # Limits add one write for each pod at any size, so the largest configuration has no rollouts with them.
    "2320-limits": ([_SMALL_POOL, _LARGE_POOL], SET_LIMITS_OPTIONS, {}),
}


def run_benchmark(configuration_name, directory):
    """Yield a title and its results for the creation and for each rollout of one configuration."""
    pools, pod_options, strategies = CONFIGURATIONS[configuration_name]
    title = f"Pools, {configuration_name}"
    # At higher rates, the simulated kubelet for hundreds of nodes falls behind, and its queue would be measured.
    with Installation(directory, default_rate_limits=True, registry_env=PROFILER_ENVIRONMENT) as installation:
        benchmark = _RolloutBenchmark(installation, pools, has_sidecars=pod_options is not _BASELINE_OPTIONS)
        yield f"{title}, creation", benchmark.measure_creation(pod_options)
        for description, strategy in strategies.items():
            yield f"{title}, {description}", benchmark.measure_rollout(strategy)


class _RolloutBenchmark:
    def __init__(self, installation, pools, *, has_sidecars):
        self._has_sidecars = has_sidecars
        self._registry = installation.registry
        self._pools = pools
        self._reported_request_count = 0
        self._reported_replacement_count = 0
        self._scenario = ScenarioEnvironment(installation, timeout=_TIMEOUT_SECONDS)
        self._scenario.set_kubelet_behavior(simulate_sidecars=True)
        if not has_sidecars:
            self._scenario.set_kubelet_behavior(checked_resources=())  # Each worker reads the whole node.
        for pool in pools:
            self._scenario.add_nodes(pool.node_count, group=pool.name)

    def measure_creation(self, pod_options):
        results = defaultdict(list)
        pods = []
        with measure_time(results, "until every worker is ready", self._registry):
            for pool in self._pools:
                deployment = build_worker_deployment(pool.replicas, name=pool.name, **pod_options)
                self._scenario.create_workload(deployment, group=pool.name)
            for pool in self._pools:
                pods += self._scenario.wait_for_replicas(pool.replicas, pool.name)
        if not self._has_sidecars:
            return results
        last_scheduled_at = max(pod.scheduled_at for pod in pods)
        last_granted_at = max(pod.sidecar.granted_at for pod in pods)
        last_ready_at = max(pod.sidecar.ready_at for pod in pods)
        results["from the last binding until the last pod has its share (s)"] = [last_granted_at - last_scheduled_at]
        results["from the last binding until the last worker may start (s)"] = [last_ready_at - last_scheduled_at]
        return results | self._collect_results()

    def measure_rollout(self, strategy):
        results = defaultdict(list)
        rolling_update = {"maxSurge": None, "maxUnavailable": None} | strategy
        for pool in self._pools:
            self._scenario.patch_workload({"strategy": {"rollingUpdate": rolling_update}}, pool.name)
        with measure_time(results, "until every worker is new and ready", self._registry):
            is_new = {pool: self._scenario.start_rollout(pool.name) for pool in self._pools}
            for pool in self._pools:
                self._scenario.wait_for_replicas(pool.replicas, pool.name, predicate=is_new[pool])
        return results | self._collect_results() if self._has_sidecars else results

    def _collect_results(self):
        """Return the slot counts, the current shares, and the registry's API requests since the previous call."""
        self._scenario.check_invariants()
        results = {}
        for pool in self._pools:
            capacities = [pod.delivered_capacity for pod in self._scenario.list_running_pods(pool.name)]
            slot_count = wait_for_slot_record(self._scenario, pool.name)
            title = f"{pool.replicas:,} on {pool.node_count}"
            results[f"{title}: recorded slots per node"] = [slot_count]
            even_cpu = NODE_ALLOCATABLE.cpu // slot_count
            results[f"{title}: CPU share (m), of an even {even_cpu}"] = [capacity.cpu for capacity in capacities]
            results[f"{title}: memory share (% of an even share)"] = [
                100 * capacity.memory * slot_count / NODE_ALLOCATABLE.memory for capacity in capacities
            ]
        replacement_count = len(self._scenario.get_replaced_uids())
        results["pods replaced"] = [replacement_count - self._reported_replacement_count]
        self._reported_replacement_count = replacement_count
        results |= read_longest_steps(self._registry)

        new_entries = self._scenario.cluster.list_registry_requests()[self._reported_request_count :]
        self._reported_request_count += len(new_entries)
        request_counts = Counter(f"{entry['verb']} {get_request_resource(entry)}" for entry in new_entries)
        return results | {f"requests: {kind}": [count] for kind, count in sorted(request_counts.items())}
