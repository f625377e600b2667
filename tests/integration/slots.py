"""Reads a scenario's slot records and unscheduled pods from the API server, and waits for them."""

from tests.integration.assertions import assert_even_shares
from tests.integration.workloads import DEFAULT_NAME, DEFAULT_STRATEGY, build_worker_deployment

RECORD_PREFIX = "slots.capacity-agent/"


def get_slot_records(scenario):
    """Return the values of the namespace's `slots.capacity-agent/KEY` annotations, by KEY."""
    namespace = scenario.cluster.call("GET", f"/api/v1/namespaces/{scenario.namespace}")
    annotations = namespace["metadata"].get("annotations", {})
    return {key.removeprefix(RECORD_PREFIX): annotations[key] for key in annotations if key.startswith(RECORD_PREFIX)}


def set_slot_record(scenario, value, name=DEFAULT_NAME):
    """Set the record of workload `name` to the string `value`, as an operator would."""
    patch = {"metadata": {"annotations": {RECORD_PREFIX + name: value}}}
    scenario.cluster.call("PATCH", f"/api/v1/namespaces/{scenario.namespace}", patch)


def wait_for_slot_record(scenario, name=DEFAULT_NAME):
    """Wait until workload `name` has a record, and return its count."""
    return int(scenario.wait_until(lambda: get_slot_records(scenario).get(name), f"the slot record of {name}"))


def wait_for_slots(scenario, *, replicas, slot_count, name=DEFAULT_NAME):
    """Wait for the workload's ready pods and its record, check both against `slot_count`, and return the pods."""
    pods = scenario.wait_for_replicas(replicas, name)
    assert wait_for_slot_record(scenario, name) == slot_count
    assert_even_shares(pods, slot_count)
    return pods


def start_pool(scenario, *, replicas, node_count, slot_count, strategy=DEFAULT_STRATEGY, **pod_options):
    """Create nodes and a Deployment with simulated sidecars, check that it gets `slot_count`, and return its pods."""
    scenario.set_kubelet_behavior(simulate_sidecars=True)
    scenario.add_nodes(node_count)
    scenario.create_workload(build_worker_deployment(replicas, strategy, **pod_options))
    return wait_for_slots(scenario, replicas=replicas, slot_count=slot_count)


def list_pod_manifests(scenario):
    """Return the namespace's pods that have neither succeeded nor failed, including unscheduled ones."""
    pods = scenario.cluster.call("GET", f"/api/v1/namespaces/{scenario.namespace}/pods")["items"]
    return [pod for pod in pods if pod["status"]["phase"] not in ("Succeeded", "Failed")]


def is_unschedulable(manifest):
    """Return whether the pod has the condition that node autoscalers act on."""
    conditions = manifest["status"].get("conditions", ())
    return any(entry["type"] == "PodScheduled" and entry.get("reason") == "Unschedulable" for entry in conditions)


def wait_for_unschedulable_pods(scenario, count):
    """Wait until exactly `count` pods are unschedulable and no bound pod waits. Return the Event of each."""
    events_path = f"/api/v1/namespaces/{scenario.namespace}/events?fieldSelector=reason=CapacityUnschedulable"

    def get_events():
        if scenario.list_waiting_pods():
            return None
        uids = {pod["metadata"]["uid"] for pod in list_pod_manifests(scenario) if is_unschedulable(pod)}
        if len(uids) != count:
            return None
        events = scenario.cluster.call("GET", events_path)["items"]
        events = [event for event in events if event["involvedObject"]["uid"] in uids]
        return events if {event["involvedObject"]["uid"] for event in events} == uids else None

    return scenario.wait_until(get_events, f"{count} unschedulable pods, each with the Event CapacityUnschedulable")
