"""The time that the policies of deploy/injection add to the admission of a pod. Run: python -m benchmarks.admission"""

import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import closing

from benchmarks.measurements import read_cpu_seconds
from capacity_agent.core.model.slot_settings import RECORD_PREFIX
from tests.deploy.cluster import Cluster
from tests.support.apiserver import get_injection_version
from tests.support.builders import INJECT_LABELS, build_restricted_pod, set_deployment_owner
from tests.support.processes import REPO, wait_until

ROUND_COUNT = 5
PODS_PER_ROUND = 100
RECORD_COUNTS = (1, 2000)


def measure_admission(cluster, requests):
    """Return each round's (wall, server CPU) seconds by name. `requests` maps a name to a namespace and a pod.

    The requests are sequential dry runs, so etcd does not affect the results.
    """
    results = defaultdict(list)
    for _ in range(ROUND_COUNT):
        for name, (namespace, pod) in requests.items():
            start_time = time.monotonic()
            start_cpu = read_cpu_seconds(cluster.process)
            for _ in range(PODS_PER_ROUND):
                cluster.admit(namespace, pod)
            results[name].append((time.monotonic() - start_time, read_cpu_seconds(cluster.process) - start_cpu))
    return results


def build_capped_requests(cluster):
    """Return a request for a Deployment's pod that gets the cap, for each number of slot records in its namespace."""
    pod = set_deployment_owner(build_restricted_pod(annotations={"capacity-agent/export": "true"}), "pool-0")
    requests = {}
    for record_count in RECORD_COUNTS:
        records = {f"{RECORD_PREFIX}pool-{index}": "8" for index in range(record_count)}
        namespace = cluster.create_unique_namespace(INJECT_LABELS, records)
        requests[f"an injected pod with export and the cap, records: {record_count:,}"] = (namespace, pod)
    return requests


def main():
    """Measure admission before and after the policies are installed, and print the results."""
    pod = build_restricted_pod()
    export_pod = build_restricted_pod(annotations={"capacity-agent/export": "true"})
    limit_range = {"metadata": {"name": "minimum"}, "spec": {"limits": [{"type": "Container", "min": {"cpu": "50m"}}]}}
    with tempfile.TemporaryDirectory() as directory, closing(Cluster(directory)) as cluster:
        injection_namespace = cluster.create_unique_namespace(INJECT_LABELS)
        limit_range_namespace = cluster.create_unique_namespace(INJECT_LABELS)
        cluster.create(f"/api/v1/namespaces/{limit_range_namespace}/limitranges", limit_range)
        results = measure_admission(cluster, {"before the install": ("default", pod)})
        cluster.run_kubectl("apply", "-k", REPO / f"deploy/injection/{get_injection_version()}", check=True)
        wait_until(
            lambda: "initContainers" in cluster.create_dry_run(limit_range_namespace, pod).json().get("spec", {}),
            "injection",
        )
        requests = {
            "a pod that is not injected": ("default", pod),
            "an injected pod": (injection_namespace, pod),
            "an injected pod with export": (injection_namespace, export_pod),
            "an injected pod under a LimitRange": (limit_range_namespace, pod),
        }
        capped_requests = build_capped_requests(cluster)
        for namespace, capped_pod in capped_requests.values():
            assert cluster.admit(namespace, capped_pod)["spec"]["topologySpreadConstraints"]
        results |= measure_admission(cluster, requests | capped_requests)
    print(f"Milliseconds for each pod, as medians of {ROUND_COUNT} rounds.\n   wall  server CPU")
    for name, samples in results.items():
        wall, cpu = (statistics.median(column) * 1000 / PODS_PER_ROUND for column in zip(*samples, strict=True))
        print(f"{wall:7.1f} {cpu:11.1f}  {name}")


if __name__ == "__main__":
    main()
