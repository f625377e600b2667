"""The registry's cost in a large cluster, measured by counts instead of time."""

import asyncio
import itertools
import subprocess
import sys
import threading

from capacity_agent.core.errors import UnavailableError
from capacity_agent.core.model.decision import Policy
from capacity_agent.core.model.identity import Identity, SidecarInstance
from capacity_agent.core.model.selector import parse_selector
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.registry import process_tuning
from capacity_agent.registry.controllers import informers
from capacity_agent.registry.state import cluster_node_state, registration_operations
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.registration import Stream
from capacity_agent.registry.storage.journal import Change, Journal
from capacity_agent.registry.storage.store import Committer, Store
from capacity_agent.runtime import async_utils
from capacity_agent.telemetry.log import SilentLog
from tests.support.api_proxy import ApiProxy
from tests.support.builders import build_node, build_pod

NODE_COUNT = 100
WORKERS_PER_NODE = 3


def test_initial_list_is_batched_and_streams_reuse_views(k8s, monkeypatch):
    lists = {
        "namespaces": [],
        "nodes": [build_node(f"node-{index}") for index in range(NODE_COUNT)],
        "pods": [
            build_pod(f"worker-{index}", f"node-{index % NODE_COUNT}") for index in range(NODE_COUNT * WORKERS_PER_NODE)
        ],
    }
    proxy = ApiProxy(k8s)
    done = threading.Event()
    views = []
    build_node_view = cluster_node_state.build_node_view

    def record_view(**arguments):
        views.append(build_node_view(**arguments))
        return views[-1]

    def build_response(method, path):
        if "watch" not in path:
            return 200, {}, {"metadata": {"resourceVersion": "1"}, "items": lists[path[8:].partition("?")[0]]}
        done.wait(60)
        return 200, {}, ""

    proxy.response_hook = build_response
    k8s.exit_stack.callback(done.set)
    monkeypatch.setattr(async_utils, "SLICE_SECONDS", 0)
    monkeypatch.setattr(cluster_node_state, "build_node_view", record_view)
    cluster_cache = ClusterCache(journal=Journal(), in_cluster=True, grace_seconds=30, clock=lambda: 0)

    async def main():
        """Return the maximum counts of pods added and views built in one event loop iteration."""
        steps = [(0, 0)]
        async with KubeClient(str(proxy.kubeconfig)) as api:
            cache_informers = informers.Informers(
                cluster_cache=cluster_cache,
                selectors=[parse_selector("capacity-agent/worker")],
                log=SilentLog(),
                on_pod=lambda pod: None,
            )
            tasks = [asyncio.ensure_future(run_task()) for run_task in cache_informers.build_tasks(api, 30)]
            while not cluster_cache.synced:
                await asyncio.sleep(0)
                steps.append((len(cluster_cache.pods), len(views)))
            for task in tasks:
                task.cancel()
        return [max(after[column] - before[column] for before, after in itertools.pairwise(steps)) for column in (0, 1)]

    max_pod_count, max_view_count = asyncio.run(main())
    assert max_pod_count == 25
    assert max_view_count == 1
    assert len(views) == NODE_COUNT

    for key, pod in cluster_cache.pods.items():
        identity = Identity(node=pod.node, name=pod.name, namespace=pod.namespace, uid=key)
        registration_operations.open_stream(
            cluster_cache,
            Stream(
                identity=identity,
                instance=SidecarInstance("run"),
                owner="",
                notify=lambda: None,
                policy=Policy(),
                running=False,
            ),
        )
    assert len(views) == NODE_COUNT


def test_allocation_triggers_no_full_collection():
    code = """if True:
        import gc
        from capacity_agent.registry.process_tuning import tune_process
        tune_process()
        before = gc.get_stats()
        kept = [[] for _ in range(2_000_000)]
        print(*(new["collections"] - old["collections"] for old, new in zip(before, gc.get_stats())))
    """
    young, middle, full = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert young > 40
    assert middle > 40
    assert full == 0


def test_replaced_objects_do_not_accumulate_in_young_generations():
    code = """if True:
        import asyncio, gc
        from capacity_agent.registry import process_tuning
        process_tuning.tune_process()
        process_tuning._YOUNG_GC_INTERVAL_SECONDS = 0

        async def main():
            collector = asyncio.create_task(process_tuning.collect_young_generations())
            streams = [[] for _ in range(100_000)]
            max_young_count = 0
            gc.collect()
            for start in range(0, len(streams), 1000):
                for index in range(start, start + 1000):
                    streams[index] = []
                max_young_count = max(max_young_count, len(gc.get_objects(0)) + len(gc.get_objects(1)))
                await asyncio.sleep(0)
            print(max_young_count)

        asyncio.run(main())
    """
    assert int(subprocess.check_output([sys.executable, "-c", code])) < 5000


def test_unexpected_heap_growth_triggers_full_collection(monkeypatch):
    monkeypatch.setattr(process_tuning, "_HEAP_CHECK_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(process_tuning, "_BASE_BLOCKS", 0)
    collections = []
    monkeypatch.setattr(process_tuning.gc, "collect", lambda: collections.append(1))

    async def count_collections(object_count):
        task = asyncio.create_task(process_tuning.collect_on_heap_growth(lambda: object_count))
        for _ in range(10):
            await asyncio.sleep(0)
        task.cancel()
        return len(collections)

    assert asyncio.run(count_collections(10**6)) == 0
    assert asyncio.run(count_collections(0)) == 1


def test_lingering_flushes_share_commit_and_failure():
    commits = []
    rolled_back_keys = []

    class RecordingStore(Store):
        def write(self, changes):
            commits.append([change.key for change in changes])
            if "bad" in commits[-1]:
                raise UnavailableError("the disk is full")

    async def main():
        journal = Journal()
        committer = Committer(RecordingStore(), journal, lambda error: None)

        async def flush_in_order(*calls):
            flushes = []
            for key, linger in calls:
                journal.pending.append(
                    Change(table="table", key=key, value=None, undo=lambda key=key: rolled_back_keys.append(key))
                )
                flushes.append(asyncio.create_task(committer.flush(linger)))
                await asyncio.sleep(0)
            return [bool(error) for error in await asyncio.gather(*flushes, return_exceptions=True)]

        assert await flush_in_order(("a", 3600), ("b", 3600), ("c", 0)) == [False] * 3
        assert await flush_in_order(("d", 3600), ("bad", 0), ("e", 0.01)) == [True] * 3
        assert await flush_in_order(("f", 0.01)) == [False]
        committer.close()

    asyncio.run(main())
    assert commits == [["a", "b", "c"], ["d", "bad"], ["f"]]
    assert rolled_back_keys == ["e", "bad", "d"]
