"""The incident's pods, and examples/cluster.json, which has them after injection. Run this module to rewrite it."""

import json
import tempfile
from contextlib import closing

from tests.deploy.cluster import Cluster, get_sidecar_container
from tests.support.builders import INJECT_LABELS
from tests.support.processes import REPO

EXAMPLE_PATH = REPO / "examples/cluster.json"
_LIMIT_VARIABLES = [
    {"name": "CPU_MILLI", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1m"}}},
    {"name": "MEMORY_BYTES", "valueFrom": {"resourceFieldRef": {"resource": "limits.memory", "divisor": "1"}}},
]


def build_incident_pod(index):
    """Return a worker that reads its limits from the downward API. Without delivery, those are the whole node."""
    return {
        "metadata": {"name": f"worker-{index}", "labels": {"app": "worker"}},
        "spec": {"containers": [{"name": "worker", "image": "worker", "env": _LIMIT_VARIABLES}]},
    }


def _select_keys(item, *keys):
    return {key: item[key] for key in keys}


def _build_example_pod(admitted_pod):
    metadata = _select_keys(admitted_pod["metadata"], "name", "labels", "annotations")
    metadata |= {"namespace": "pool-a", "ownerReferences": [{"kind": "StatefulSet", "name": "worker"}]}
    spec = {
        "nodeName": "node-a",
        "initContainers": [
            _select_keys(get_sidecar_container(admitted_pod), "name", "args", "restartPolicy", "resources")
        ],
        "containers": [
            _select_keys(container_spec, "name", "env", "resources")
            for container_spec in admitted_pod["spec"]["containers"]
        ],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": {"phase": "Running"}}


def render_example(pods):
    """Return the text of the example with its workers replaced by `pods`. Its other objects are unchanged."""
    workers = {admitted_pod["metadata"]["name"]: _build_example_pod(admitted_pod) for admitted_pod in pods}
    items = [workers.get(item["metadata"]["name"], item) for item in json.loads(EXAMPLE_PATH.read_text())["items"]]
    lines = ",\n".join(f"  {json.dumps(item)}" for item in items)
    return f'{{"apiVersion": "v1", "kind": "List", "items": [\n{lines}\n]}}\n'


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, closing(Cluster(directory)) as cluster:
        cluster.install()
        cluster.wait_for_policies()
        pods = f"/api/v1/namespaces/{cluster.create_unique_namespace(INJECT_LABELS)}/pods"
        EXAMPLE_PATH.write_text(render_example([cluster.create(pods, build_incident_pod(index)) for index in range(8)]))
