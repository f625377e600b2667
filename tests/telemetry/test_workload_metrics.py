"""The series of each workload, and their bound."""

import json

from capacity_agent.core.model.slot_settings import SlotRecords
from capacity_agent.kube.objects.nodes import parse_node
from capacity_agent.kube.objects.pods import parse_pod
from capacity_agent.kube.objects.schema import decode_object
from capacity_agent.registry import workload_metrics
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.storage.journal import Journal
from capacity_agent.telemetry.metric_registry import MetricRegistry
from tests.support import builders
from tests.support.cluster_cache import populate_cluster_cache


class WorkloadGauges:
    """The workload gauges of a real ClusterCache, whose namespace `default` has a count of 3."""

    def __init__(self):
        self._cache = ClusterCache(journal=Journal(), in_cluster=True, grace_seconds=0, clock=lambda: 0)
        self._cache.mark_synced()
        self._cache.slots.update_records([("default", SlotRecords(counts={"nodes_all": 3}))])
        self._meters = MetricRegistry()
        workload_metrics.add_workload_gauges(self._meters, self._cache.slots.workloads.list_workloads)

    def set_objects(self, node_names, manifests):
        nodes = {name: parse_node(decode_manifest(builders.build_node(name))) for name in node_names}
        pods = [parse_pod(decode_manifest(manifest), []) for manifest in manifests]
        populate_cluster_cache(self._cache, nodes, {pod.uid: pod for pod in pods})
        list(self._cache.update_slot_counts())

    def get_values(self, suffix):
        """Return the values of the gauge `capacity.workload.SUFFIX`, by the workload's kind and name."""
        (observe,) = (gauge[-1] for gauge in self._meters.gauges if gauge[0] == f"capacity.workload.{suffix}")
        return {(point.attributes["workload_kind"], point.attributes["workload"]): point.value for point in observe()}


def decode_manifest(manifest):
    return decode_object(json.dumps(manifest).encode())


def build_owned_pod(name, node_name, *, kind, owner_name):
    sidecar = builders.build_sidecar_container(set_limits="cpu,memory")
    pod = builders.build_pod(name, node_name, initContainers=[sidecar])
    pod["metadata"]["ownerReferences"] = [{"kind": kind, "name": owner_name, "controller": True}]
    return pod


def test_workloads_share_free_slots_and_jobs_share_series():
    gauges = WorkloadGauges()
    pods = [build_owned_pod(f"db-{index}", "node-a", kind="StatefulSet", owner_name="db") for index in range(4)]
    pods += [build_owned_pod(name, "node-b", kind="Job", owner_name=name) for name in ("first", "second")]
    gauges.set_objects(["node-a", "node-b"], pods)
    assert gauges.get_values("slots_per_node") == {("StatefulSet", "db"): 3, ("NodeGroup", "nodes_all"): 3}
    assert gauges.get_values("free_slots") == {("StatefulSet", "db"): 1, ("NodeGroup", "nodes_all"): 1}

    gauges.set_objects(["node-a", "node-b", "node-c"], pods)
    assert gauges.get_values("free_slots")["StatefulSet", "db"] == 4

    gauges.set_objects(["node-a"], [])
    assert gauges.get_values("free_slots") == {}


def test_series_are_limited_to_largest_workloads(monkeypatch):
    monkeypatch.setattr(workload_metrics, "MAX_WORKLOADS", 2)
    gauges = WorkloadGauges()
    pods = [
        build_owned_pod(f"{name}-{index}", "node-a", kind="StatefulSet", owner_name=name)
        for name, replicas in {"a": 1, "b": 3, "c": 2}.items()
        for index in range(replicas)
    ]
    gauges.set_objects(["node-a"], pods)
    assert gauges.get_values("unschedulable_pods") == {("StatefulSet", "b"): 0, ("StatefulSet", "c"): 0}
