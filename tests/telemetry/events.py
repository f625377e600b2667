"""Reads a pod's Kubernetes Events."""

from tests.support.processes import wait_until


def wait_for_events(api, pod, min_count=0):
    """Wait for `min_count` Events of `pod`, and return the type, reason and message of all, oldest first."""
    metadata = pod["metadata"]
    path = f"/api/v1/namespaces/{metadata['namespace']}/events?fieldSelector=involvedObject.uid={metadata['uid']}"
    wait_until(lambda: len(api.call("GET", path)["items"]) >= min_count, f"{min_count} Events")
    return [(event["type"], event["reason"], event["message"]) for event in api.call("GET", path)["items"]]
