"""The suite's workers, and an independent computation of their expected shares."""

from dataclasses import dataclass

import yaml

from tests.e2e.kubectl import Kubectl
from tests.support import builders
from tests.support.commands import run_command
from tests.support.processes import REPO

MEBIBYTE = 2**20


@dataclass
class TargetNode:
    """The node that runs every worker, and the images that it can pull. Capacities are (millicores, bytes)."""

    name: str
    registry_image: str
    sidecar_image: str
    worker_image: str
    dns_fields: dict

    def build_pod(self, name, container, annotations=None, **spec):
        """Return a pod for this node, whose only container is `container`."""
        pod = builders.build_restricted_pod(annotations=annotations, name=name, containers=[container], **spec)
        self._adapt_pod_spec(pod["spec"])
        return pod

    def build_workload(self, kind, container, annotations=None, *, volumes=(), **spec):
        """Return a workload for this node, named `kind` in lower case. `annotations` and `volumes` are its pods'."""
        pod = self.build_pod("worker", container, annotations, volumes=volumes)
        return builders.build_workload(kind, pod, **spec)

    def render_example(self, name, annotations=None, *, resources=None, **spec):
        """Return the workload of examples/NAME for this node, with `annotations` and the worker's `resources`."""
        workload = yaml.safe_load(run_command("kubectl", "kustomize", REPO / "examples" / name).stdout)
        workload["spec"] |= spec
        template = workload["spec"]["template"]
        template["metadata"]["annotations"] = template["metadata"].get("annotations", {}) | (annotations or {})
        self._adapt_pod_spec(template["spec"])
        template["spec"]["initContainers"][0]["image"] = self.sidecar_image
        template["spec"]["containers"][0]["resources"] = resources or {}
        return workload

    def get_allocatable(self):
        """Return the node's allocatable capacity."""
        return builders.parse_resources(Kubectl().get("node", self.name)["status"]["allocatable"])

    def compute_share(self, worker_count, *, empty_slot_count=0):
        """Return the share of a worker without requests: an equal part of what no container has requested."""
        requests = []
        for pod in Kubectl().get("pods", "--all-namespaces", f"--field-selector=spec.nodeName={self.name}"):
            requests += [container["resources"].get("requests", {}) for container in _list_running_containers(pod)]
        sidecar_settings = yaml.safe_load((REPO / "deploy/source/sidecar.yaml").read_text())
        requests += [sidecar_settings["requests"]] * empty_slot_count
        free_cpu, free_memory = self.get_allocatable()
        for cpu, memory in map(builders.parse_resources, requests):
            free_cpu -= cpu
            free_memory -= memory
        slot_count = worker_count + empty_slot_count
        return free_cpu // slot_count, free_memory // slot_count

    def _adapt_pod_spec(self, spec):
        spec |= self.dns_fields
        spec["nodeSelector"] = {"kubernetes.io/hostname": self.name}
        spec["terminationGracePeriodSeconds"] = 2
        spec["containers"][0]["image"] = self.worker_image


def build_shell_container(name, script, **fields):
    """Return a container that runs the shell `script`."""
    return builders.build_restricted_container(name, command=["sh", "-c", script], **fields)


def wait_for_capacity(kubectl, pod_name, capacity):
    """Wait until `capacity` is the last one that the example's worker has printed."""
    cpu, memory = capacity
    expected_line = f"{cpu}m CPU, {memory} bytes"
    kubectl.wait_until(
        lambda: kubectl.read_log(pod_name, "worker").splitlines()[-1:] == [expected_line],
        f"{pod_name} to print {expected_line}",
    )
    print(f"{pod_name}: {expected_line}")


def wait_for_record(kubectl, pod_name, *, field, capacity):
    """Wait until the sidecar's newest decision record has `capacity` in `field`, and return that record."""

    def get_matching_record():
        records = [record for record in kubectl.get_records(pod_name) if "cpu" in record]
        if records and get_record_field(records[-1], field) == capacity:
            return records[-1]
        return None

    record = kubectl.wait_until(get_matching_record, f"{pod_name} to log {field} {capacity}")
    print(f"{pod_name}: {record['event']}, {field} {capacity}: {record['message']}")
    return record


def get_record_field(record, field):
    """Return `field` of a decision record, for CPU and for memory."""
    return record["cpu"][field], record["memory"][field]


def _list_running_containers(pod):
    if pod["status"]["phase"] in ("Succeeded", "Failed"):
        return []
    init_containers = pod["spec"].get("initContainers", [])
    sidecars = [container for container in init_containers if container.get("restartPolicy") == "Always"]
    return pod["spec"]["containers"] + sidecars
