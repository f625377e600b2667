"""Checks of the capacity that workers received. `pods` are PodWorker objects."""

from collections import Counter

from capacity_agent.core.resources.amounts import RESOURCES, ResourcePair


def assert_even_shares(pods, slot_count, resources=RESOURCES):
    """Assert that each worker received between 97% and 100% of its node's allocatable divided by `slot_count`."""
    assert pods
    capacities = [(pod.node.name, *pod.delivered_capacity) for pod in pods]
    for pod in pods:
        for resource in resources:
            even_share = pod.node.allocatable[resource] / slot_count
            delivered = pod.delivered_capacity[resource]
            assert 0.97 * even_share <= delivered <= even_share, f"expected 1/{slot_count} of each node: {capacities}"


def get_record_capacity(record):
    """Return the CPU and memory values of a log record."""
    return ResourcePair(record["cpu"]["value"], record["memory"]["value"])


def count_pods_by_node(pods):
    """Return the number of `pods` on each node that has any, by node name."""
    return Counter(pod.node.name for pod in pods)
