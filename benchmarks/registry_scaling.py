"""How the registry's CPU time and memory grow with the workloads of one namespace, and the workers of one node.

Each size has its own API server and registry, with TLS and tokens. A measurement begins when the registry is ready,
and ends when every simulated sidecar has registered a capacity.
"""

import asyncio
import gc
import itertools
from collections import defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from typing import NamedTuple

import grpc
import uvloop

from benchmarks.fixed_shares import build_fixed_share_pod
from benchmarks.large_cluster import NAMESPACE, EtcdCluster
from benchmarks.measurements import read_cpu_seconds, read_memory_usage
from benchmarks.simulated_workers import SimulatedWorker, run_workers, wait_for_workers
from capacity_agent.core.model.decision import Policy
from capacity_agent.core.model.slot_settings import ALL_NODES_KEY, RECORD_PREFIX
from capacity_agent.sidecar.session import Mode
from tests.support.builders import build_deployment
from tests.support.environment import ProcessEnvironment

_PODS_PER_NODE = 8
_PODS_PER_SECOND = 100
_CPU_NAME = "registry CPU (s)"
_MEMORY_NAME = "growth of the registry's resident memory (MiB)"


class _Objects(NamedTuple):
    nodes_and_workloads: list[dict]
    pods: list[dict]
    mode: Mode  # of each pod's sidecar


class _Scenario(NamedTuple):
    title: str
    sizes: tuple[int, int]
    build_objects: Callable[[EtcdCluster, int], _Objects]
    # Pods are added at _PODS_PER_SECOND to a namespace whose nodes have a slot count. Otherwise they already exist.
    is_paced: bool = False


def _build_pending_pod(cluster, name, node_name):
    pod = cluster.build_pod(name, node_name, pool_index=0)
    pod["status"] = {"phase": "Pending", "containerStatuses": [{"name": "worker", "state": {"waiting": {}}}]}
    return pod


def _build_deployments(cluster, deployment_count):
    """Return one-replica Deployments whose workers take fixed shares, and fill one node after another."""
    objects = [cluster.build_node(f"node-{index}") for index in range(deployment_count // _PODS_PER_NODE)]
    pods = []
    for index in range(deployment_count):
        name = f"pool-{index}"
        rolling_update = {"maxSurge": 0, "maxUnavailable": 1}
        objects.append(build_deployment(name=name, namespace=NAMESPACE, rolling_update=rolling_update))
        pod = _build_pending_pod(cluster, f"{name}-0", f"node-{index // _PODS_PER_NODE}")
        pods.append(build_fixed_share_pod(pod, name))
    return _Objects(nodes_and_workloads=objects, pods=pods, mode=Mode(Policy(fixed=True, exports=True)))


def _build_dense_node(cluster, worker_count):
    """Return one large node, and workers with adjustable shares."""
    node = cluster.build_node("node-0")
    node["status"]["allocatable"] |= {"cpu": "192", "memory": "768Gi", "pods": "512"}
    pods = [_build_pending_pod(cluster, f"worker-{index}", "node-0") for index in range(worker_count)]
    return _Objects(nodes_and_workloads=[node], pods=pods, mode=Mode())


_SCENARIOS = (
    _Scenario("One-replica Deployments, all at once", (200, 2000), _build_deployments),
    _Scenario(f"One-replica Deployments, {_PODS_PER_SECOND} a second", (200, 2000), _build_deployments, is_paced=True),
    _Scenario("Workers on one node", (110, 500), _build_dense_node),
)


def run_benchmark(create_directory, seed):
    """Yield a title and its results for each scenario. `create_directory` returns a new, empty directory."""
    for scenario in _SCENARIOS:
        small_size, large_size = scenario.sizes
        usages = {size: _measure_size(scenario, size, create_directory(), seed=seed) for size in scenario.sizes}
        results = defaultdict(list)
        for name in (_CPU_NAME, _MEMORY_NAME):
            for size, usage in usages.items():
                results[f"{name}, {size:,}"].append(usage[name])
            ratio_name = f"the ratio, for {large_size / small_size:.3g}x the size: {name}"
            results[ratio_name].append(usages[large_size][name] / usages[small_size][name])
        yield scenario.title, results


def _measure_size(scenario, size, directory, *, seed):
    with closing(EtcdCluster(directory, seed)) as cluster:
        objects = scenario.build_objects(cluster, size)
        cluster.write_to_etcd(objects.nodes_and_workloads)
        if scenario.is_paced:
            annotations = {RECORD_PREFIX + ALL_NODES_KEY: str(_PODS_PER_NODE)}
            cluster.api.call("PATCH", f"/api/v1/namespaces/{NAMESPACE}", {"metadata": {"annotations": annotations}})
        else:
            cluster.write_to_etcd(objects.pods)
            cluster.wait_for_cache(objects.pods[-1])
        environment = ProcessEnvironment(directory, cluster.api)
        with environment.exit_stack:
            registry = environment.start_registry(tls=True, piped=True)
            gc.disable()  # A pause of the load generator would change how the registry's work is batched.
            usage = uvloop.run(_start_workers(cluster, registry, objects, is_paced=scenario.is_paced))
            gc.enable()
    return usage


async def _start_workers(cluster, registry, objects, *, is_paced):
    """Run the sidecars, and create the pods if `is_paced`. Return what the registry used until all had a capacity."""
    credentials = grpc.ssl_channel_credentials(registry.authority.cert.read_bytes())
    workers = [
        SimulatedWorker(
            index,
            pod,
            address=registry.address,
            credentials=credentials,
            token=cluster.create_token(pod),
            mode=objects.mode,
        )
        for index, pod in enumerate(objects.pods)
    ]
    batch_size = _PODS_PER_NODE if is_paced else len(workers)
    initial_memory = read_memory_usage(registry).resident
    initial_cpu = read_cpu_seconds(registry)
    async with AsyncExitStack() as stack:
        for batch in itertools.batched(workers, batch_size, strict=False):
            if is_paced:
                creation = asyncio.to_thread(cluster.write_to_etcd, [worker.pod for worker in batch])
                await asyncio.gather(creation, asyncio.sleep(batch_size / _PODS_PER_SECOND))
            await stack.enter_async_context(run_workers(batch))
        await wait_for_workers(workers, lambda worker: worker.is_synced and worker.capacity and all(worker.capacity))
        return {
            _CPU_NAME: read_cpu_seconds(registry) - initial_cpu,
            _MEMORY_NAME: read_memory_usage(registry).resident - initial_memory,
        }
