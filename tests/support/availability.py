"""Measures workloads' availability from a watch of their pods, independently of the product."""

import json
from collections import Counter
from contextlib import AbstractContextManager

from tests.support.processes import Process, wait_until


class AvailabilityWatch(AbstractContextManager):
    """Records every change of the pods in `namespace`. A workload is the value of its pods' label `app`.

    `kubectl` is the command with its flags. The results are available after the `with` block.
    """

    def __init__(self, kubectl, namespace, log):
        self.initial_counts = Counter()  # The ready pods of each workload at the start.
        self.lowest_counts = Counter()
        self.initial_names = set()  # The pods that were ready at the start.
        self.evicted_names = []  # The pods that the Eviction API removed.
        self.stopped_names = []  # The pods that ceased to be ready, for any reason.
        self._kubectl = kubectl
        self._path = f"/api/v1/namespaces/{namespace}/pods"
        self._log = log

    def __enter__(self):
        pod_list = self._list_pods()
        self._initial_pods = pod_list["items"]
        path = f"{self._path}?watch=1&timeoutSeconds=3600&resourceVersion={pod_list['metadata']['resourceVersion']}"
        self._process = Process([*self._kubectl, "get", "--raw", path], self._log)
        return self

    def __exit__(self, exception_type, *exception_info):
        try:
            if exception_type is None:
                expected_versions = {_get_version(pod) for pod in self._list_pods()["items"]}
                wait_until(lambda: expected_versions <= self._list_observed_versions(), self._process.get_output)
                self._replay_events()
        finally:
            self._process.kill()

    def _list_pods(self):
        process = Process([*self._kubectl, "get", "--raw", self._path], f"{self._log}-list")
        assert process.wait() == 0, process.get_output()
        return json.loads(process.stdout_path.read_text())

    def _read_events(self):
        return [json.loads(line) for line in self._process.stdout_path.read_text().split("\n")[:-1]]

    def _list_observed_versions(self):
        return set(map(_get_version, self._initial_pods + [event["object"] for event in self._read_events()]))

    def _replay_events(self):
        ready_pods = {pod["metadata"]["uid"]: _get_workload(pod) for pod in self._initial_pods if _is_ready(pod)}
        self.initial_counts = Counter(ready_pods.values())
        self.lowest_counts = self.initial_counts.copy()
        self.initial_names = {pod["metadata"]["name"] for pod in self._initial_pods if _is_ready(pod)}
        evicted_names = {}
        for event in self._read_events():
            assert event["type"] != "ERROR", event
            pod = event["object"]
            uid = pod["metadata"]["uid"]
            workload = _get_workload(pod)
            if any(entry.get("reason") == "EvictionByEvictionAPI" for entry in pod["status"].get("conditions", [])):
                evicted_names[uid] = pod["metadata"]["name"]
            if event["type"] != "DELETED" and _is_ready(pod):
                ready_pods[uid] = workload
            elif ready_pods.pop(uid, None):
                self.stopped_names.append(pod["metadata"]["name"])
                ready_count = list(ready_pods.values()).count(workload)
                self.lowest_counts[workload] = min(self.lowest_counts[workload], ready_count)
        self.evicted_names = list(evicted_names.values())


def _get_version(pod):
    return pod["metadata"]["resourceVersion"]


def _get_workload(pod):
    return pod["metadata"]["labels"]["app"]


def _is_ready(pod):
    conditions = {entry["type"]: entry["status"] for entry in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]
