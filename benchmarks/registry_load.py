"""The real registry, with TLS, tokens and tracing, under the load of thousands of simulated sidecars."""

import asyncio
import gc
import statistics
import time
from collections import defaultdict
from contextlib import closing
from functools import partial

import grpc
import uvloop

from benchmarks.measurements import (
    PROFILER_ENVIRONMENT,
    add_ratio,
    measure_time,
    read_cpu_seconds,
    read_longest_steps,
    read_memory_usage,
    start_noop_server,
)
from benchmarks.simulated_workers import MAX_CONNECTIONS, SimulatedWorker, run_workers, wait_for_workers, wait_until
from capacity_agent.kube.client.list_watch import build_pod_list_watch
from capacity_agent.wire import KEEPALIVE_SECONDS
from tests.support.background_watch import run_background_watch
from tests.support.environment import ProcessEnvironment
from tests.telemetry.collector import Collector

_IDLE_SECONDS = KEEPALIVE_SECONDS  # Each connection gets one keepalive ping.
_POD_EVENT_COUNT = 100
_ROLLOUT_WORKER_COUNT = 200
_MAX_SMALL_CLUSTER_WORKERS = 5000  # A larger cluster gets one cold start instead of three.
_NOOP_NAME = "the same calls to a no-op server"


def run_benchmark(cluster, directory):
    """Return the results for `cluster`, a LargeCluster, which the benchmark modifies."""
    results = defaultdict(list)
    round_count = 3 if len(cluster.workers) <= _MAX_SMALL_CLUSTER_WORKERS else 1
    for round_index in range(round_count):
        environment = ProcessEnvironment(directory / str(round_index), cluster.api)
        environment.directory.mkdir()
        with closing(Collector(keep=False)) as collector, environment.exit_stack:
            registry_env = collector.build_environment() | {"OTEL_BSP_SCHEDULE_DELAY": 5000}
            benchmark = _LoadBenchmark(cluster, environment, registry_env=registry_env, results=results)
            gc.disable()  # A pause of the load generator would be attributed to the registry.
            # The measurements after the cold start modify the cluster, so only the last round has them.
            uvloop.run(benchmark.run_round(cold_start_only=round_index < round_count - 1))
            gc.enable()
    add_ratio(results, "cold start (x the no-op server)", numerator="cold start (s)", denominator=f"{_NOOP_NAME} (s)")
    add_ratio(
        results,
        "cold start, server CPU (x the no-op server)",
        numerator="cold start (s of server CPU)",
        denominator=f"{_NOOP_NAME} (s of server CPU)",
    )
    return results


class _EventTimeRecorder:
    """An EventHandler that only records the time of each pod's last event."""

    def __init__(self):
        self.event_times = {}
        self.is_synced = False

    async def replace(self, objects):
        self.is_synced = True

    async def update(self, changes):
        self.event_times |= dict.fromkeys((uid for uid, _ in changes), time.monotonic())

    def on_synced(self):
        pass

    def on_watch_error(self, error):
        self.is_synced = False


class _LoadBenchmark:
    def __init__(self, cluster, environment, *, registry_env, results):
        self._cluster = cluster
        self._api = cluster.api
        self._environment = environment
        self._registry_env = registry_env
        self._results = results
        self._initial_watch_count = self._count_watches()
        with measure_time(results, "the registry starts and lists the cluster"):
            self._registry = environment.start_registry(tls=True, env=registry_env, piped=True)
        self._credentials = grpc.ssl_channel_credentials(self._registry.authority.cert.read_bytes())
        self._workers = [self._build_worker(index, pod) for index, pod in enumerate(cluster.workers)]
        self._connection_count = min(MAX_CONNECTIONS, len(self._workers))

    async def run_round(self, *, cold_start_only):
        results = self._results
        registry = self._registry
        results["connections"].append(self._connection_count)
        initial_memory = read_memory_usage(registry).resident
        async with run_workers(self._workers) as tasks:
            with measure_time(results, "cold start", registry):
                await wait_for_workers(self._workers)
            results["calls that failed in the cold start"].append(
                sum(worker.failed_call_count for worker in self._workers)
            )
            self._record_memory("the registry", registry, initial_memory)
            if not cold_start_only:
                # The cold start's Events take minutes to be sent.
                await self._measure_idle_cpu("idle, while Events are sent (cores)", registry)
                results["watches"].append(self._count_watches() - self._initial_watch_count)
                await self._measure_propagation()
                await self._measure_rollout(tasks)
                await self._measure_restart()
                await self._measure_relist()
                results |= read_longest_steps(registry)
        registry.kill()
        await self._measure_noop_server(cold_start_only=cold_start_only)
        if not cold_start_only:
            await self._measure_connections_before_sync()

    def _build_worker(self, index, pod, *, address=None, fixed_response=None):
        return SimulatedWorker(
            index,
            pod,
            address=address or self._registry.address,
            credentials=self._credentials,
            token=self._cluster.create_token(pod),
            fixed_response=fixed_response,
        )

    def _count_watches(self):
        return sum(self._api.get_metric("apiserver_longrunning_requests", resource=name) for name in ("nodes", "pods"))

    def _list_node_workers(self, node_name):
        return [worker for worker in self._workers if worker.pod["spec"]["nodeName"] == node_name]

    def _record_memory(self, name, server, initial_memory):
        memory = read_memory_usage(server).resident
        kibibytes_per_connection = (memory - initial_memory) * 1024 / self._connection_count
        self._results[f"{name}'s resident memory (MiB)"].append(memory)
        self._results[f"{name}'s memory for each connection (KiB)"].append(kibibytes_per_connection)

    async def _measure_idle_cpu(self, name, server):
        await asyncio.sleep(2)
        start_cpu = read_cpu_seconds(server)
        await asyncio.sleep(_IDLE_SECONDS)
        self._results[name].append((read_cpu_seconds(server) - start_cpu) / _IDLE_SECONDS)

    async def _measure_propagation(self):
        """Measure the delay from a pod event, as a plain watch receives it, until the node's workers register."""
        recorder = _EventTimeRecorder()
        list_watch = build_pod_list_watch((), "metadata.namespace=new-pods")
        resize = {"spec": {"containers": [{"name": "worker", "resources": {"requests": {"cpu": "900m"}}}]}}
        delays = []
        with run_background_watch(self._api.kubeconfig, list_watch, recorder, timeout_seconds=30):
            await wait_until(lambda: recorder.is_synced)
            for index in range(_POD_EVENT_COUNT // 2):
                node_name = f"node-{index}"
                pod = self._cluster.build_pod(f"new-pod-{index}", node_name)
                pod["metadata"]["namespace"] = "new-pods"
                pod["status"] = None
                for request in partial(self._api.add_object, pod), partial(self._api.patch, pod, resize, "/resize"):
                    delays.append(await self._measure_event_delay(request, node_name, recorder))
        self._results["from a pod's binding or resize event until its node has registered (ms)"] = delays
        self._results["the same, p99 (ms)"].append(statistics.quantiles(delays, n=100, method="inclusive")[98])

    async def _measure_event_delay(self, send_request, node_name, recorder):
        start_time = time.monotonic()
        workers = self._list_node_workers(node_name)
        pod = await asyncio.to_thread(send_request)
        uid = pod["metadata"]["uid"]
        await wait_for_workers(workers, lambda worker: worker.registered_at > start_time)
        await wait_until(lambda: uid in recorder.event_times)
        return 1000 * (max(worker.registered_at for worker in workers) - recorder.event_times.pop(uid))

    async def _measure_rollout(self, tasks):
        name = f"a rolling update of {_ROLLOUT_WORKER_COUNT} workers, one at a time"
        with measure_time(self._results, name, self._registry):
            for index in range(len(self._workers))[-_ROLLOUT_WORKER_COUNT:]:
                old_worker = self._workers[index]
                tasks.pop(old_worker).cancel()
                await asyncio.to_thread(self._api.delete, old_worker.pod)
                pod = self._cluster.build_pod(f"replacement-{index}", old_worker.pod["spec"]["nodeName"], 0)
                pod = await asyncio.to_thread(self._api.add_object, pod)
                new_worker = self._build_worker(index, pod)
                self._workers[index] = new_worker
                tasks[new_worker] = asyncio.create_task(new_worker.run())
                await wait_for_workers([new_worker])

    async def _measure_restart(self):
        """After this restart the registry runs with the profiler, which has a small cost."""
        start_time = time.monotonic()
        self._registry.env = self._registry_env | PROFILER_ENVIRONMENT
        self._registry.restart()
        with measure_time(self._results, "kill -9 until every stream has reconnected", self._registry):
            await wait_for_workers(self._workers, lambda worker: worker.is_synced and worker.synced_at > start_time)

    async def _measure_relist(self):
        """Restart the API server, which loses the history that both watches need."""
        cluster = self._cluster
        self._registry.freeze()
        self._api.process.kill()
        node = cluster.nodes[2]
        node["status"]["allocatable"]["cpu"] = "7000m"
        cluster.write_to_etcd([cluster.build_pod("missed-1", "node-1"), node, cluster.build_pod("missed-3", "node-3")])
        await asyncio.to_thread(self._api.start)
        affected_workers = self._list_node_workers("node-1") + self._list_node_workers("node-2")
        with measure_time(self._results, "a relist", self._registry):
            start_time = time.monotonic()
            self._registry.resume()
            await wait_for_workers(affected_workers, lambda worker: worker.registered_at > start_time)
        await wait_for_workers(self._workers)

    async def _measure_noop_server(self, *, cold_start_only):
        server, address = start_noop_server(self._environment, self._registry)
        workers = [
            self._build_worker(index, worker.pod, address=address, fixed_response=worker.last_response)
            for index, worker in enumerate(self._workers)
        ]
        async with workers[0].endpoint.open_async_channel(address) as channel:
            await channel.channel_ready()
        initial_memory = read_memory_usage(server).resident
        async with run_workers(workers):
            with measure_time(self._results, _NOOP_NAME, server):
                await wait_for_workers(workers)
            self._record_memory("the no-op server", server, initial_memory)
            if not cold_start_only and len(workers) > _MAX_SMALL_CLUSTER_WORKERS:
                await self._measure_idle_cpu("the no-op server, idle (cores)", server)
        server.kill()

    async def _measure_connections_before_sync(self):
        """Connect every worker as soon as a new registry listens, while it is still listing the cluster."""
        registry = self._environment.start_registry(tls=True, env=self._registry_env, wait=False, piped=True)
        self._registry = registry
        await wait_until(lambda: registry.get_records("registry.active"))
        registry.freeze()
        self._credentials = grpc.ssl_channel_credentials(registry.authority.cert.read_bytes())
        workers = [self._build_worker(index, worker.pod) for index, worker in enumerate(self._workers)]
        assert not registry.get_records("registry.synced"), "the cluster is too small to connect before it is listed"
        async with run_workers(workers):
            with measure_time(self._results, "a cold start before the cluster is listed", registry):
                await asyncio.sleep(0.1)  # Every worker has started to connect.
                registry.resume()
                await wait_for_workers(workers)
        registry.kill()
        self._results["calls that failed in that cold start"].append(
            sum(worker.failed_call_count for worker in workers)
        )
