"""Access through kubectl to the cluster that KUBECONFIG names."""

import json

from tests.support.commands import run_command
from tests.support.processes import wait_until

_TIMEOUT_SECONDS = 300  # enough for an emulated node


class Kubectl:
    """Runs kubectl in `namespace`."""

    def __init__(self, namespace="default"):
        self.namespace = namespace

    def run(self, *args, **options):
        """Run kubectl, and return its standard output. `options` are those of `run_command`."""
        return run_command("kubectl", "--namespace", self.namespace, *args, **options).stdout

    def get(self, *args):
        """Return the object that `kubectl get` prints, or the items if it prints a list."""
        document = json.loads(self.run("get", *args, "--output=json"))
        return document.get("items", document)

    def apply(self, *items):
        """Apply the objects `items`."""
        self.run("apply", "--filename=-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))

    def run_in_registry(self, *args):
        """Run `capacity-agent ARGS` in the Deployment `registry`, and return its standard output."""
        return self.run("exec", "deploy/registry", "--", "capacity-agent", *args)

    def read_log(self, pod_name, container_name, *flags):
        """Return a container's log, which is empty until the container has started."""
        return self.run("logs", pod_name, "--container", container_name, *flags, expected_exit_code=None)

    def get_records(self, pod_name):
        """Return the log records of a pod's sidecar."""
        lines = self.read_log(pod_name, "capacity-agent").splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]

    def wait_until(self, condition, description):
        """Poll `condition` until it is truthy, and return its value. A timeout reports the pods and their logs."""

        def format_state():
            logs = [self.read_log(pod["metadata"]["name"], "capacity-agent")[-2000:] for pod in self.get("pods")]
            return "\n".join([description, self.run("describe", "pods"), *logs])

        return wait_until(condition, format_state, timeout=_TIMEOUT_SECONDS, interval=3)

    def wait_for_log(self, pod_name, container_name):
        """Wait until a container has logged something, and return its log without surrounding whitespace."""
        log = self.wait_until(lambda: self.read_log(pod_name, container_name), f"the log of {pod_name}")
        return log.strip()

    def wait_for_ready_pods(self, count):
        """Wait until there are exactly `count` pods, all ready, and return their names."""

        def get_ready_names():
            pods = self.get("pods")
            if len(pods) != count or not all(map(is_ready, pods)):
                return None
            return [pod["metadata"]["name"] for pod in pods]

        return self.wait_until(get_ready_names, f"{count} ready pods")

    def wait_for_slot_record(self, workload_name):
        """Wait until the namespace records a slot count for the workload, and return that count."""

        def get_record():
            annotations = self.get("namespace", self.namespace)["metadata"].get("annotations", {})
            return annotations.get(f"slots.capacity-agent/{workload_name}")

        return int(self.wait_until(get_record, f"the slot record of {workload_name}"))

    def wait_for_rollout(self, deployment_name):
        """Wait until a Deployment's rollout is complete."""
        self.run("rollout", "status", f"deployment/{deployment_name}", f"--timeout={2 * _TIMEOUT_SECONDS}s")

    def run_rollout(self, deployment_name, replicas):
        """Restart a Deployment, and return the names of its new pods once they are ready."""
        self.run("rollout", "restart", f"deployment/{deployment_name}")
        self.wait_for_rollout(deployment_name)
        return self.wait_for_ready_pods(replicas)


def get_condition(item, condition_type):
    """Return the status condition of `item` with `condition_type`, or {} if there is none."""
    return next((entry for entry in item["status"].get("conditions", []) if entry["type"] == condition_type), {})


def is_ready(pod):
    """Return whether the Ready condition of `pod` is true."""
    return get_condition(pod, "Ready").get("status") == "True"


def count_restarts(pod):
    """Return the total number of restarts of the containers of `pod`."""
    statuses = pod["status"]["containerStatuses"] + pod["status"].get("initContainerStatuses", [])
    return sum(status["restartCount"] for status in statuses)
