"""Helpers that parse Kubernetes objects and apply the allocation rule to them."""

import json

from capacity_agent.audit.evaluator import SnapshotEvaluator
from capacity_agent.core.model.decision import ObservedResources, Policy
from capacity_agent.core.model.selector import DEFAULT_SELECTOR, parse_selector
from capacity_agent.core.model.snapshot import Snapshot
from capacity_agent.kube.objects.nodes import parse_node
from capacity_agent.kube.objects.pods import parse_pod
from capacity_agent.kube.objects.schema import decode_object
from tests.support import builders

SELECTORS = [parse_selector(DEFAULT_SELECTOR)]


def read_pod(item):
    """Return the Pod for the JSON object `item`, or None if the pod has completed."""
    return parse_pod(decode_object(json.dumps(item).encode()), SELECTORS)


def read_node(item):
    """Return the Node for the JSON object `item`."""
    return parse_node(decode_object(json.dumps(item).encode()))


def build_snapshot(pods, node=None):
    """Return a snapshot of `pods` and `node`, which by default has 8 CPUs and 16Gi."""
    parsed_node = read_node(node or builders.build_node(cpu="8", memory="16Gi"))
    parsed_pods = {pod.uid: pod for pod in map(read_pod, pods) if pod}
    return Snapshot(nodes={parsed_node.name: parsed_node}, pods=parsed_pods)


def compute_pod_decision(*pods, node=None, observed=None, container="", **policy_fields):
    """Return the decision for the first of `pods`."""
    evaluator = SnapshotEvaluator(build_snapshot(pods, node), Policy(**policy_fields), container)
    return evaluator.evaluate_pod(read_pod(pods[0]), observed or ObservedResources()).decision
