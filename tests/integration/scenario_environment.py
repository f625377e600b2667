"""One scenario's part of the cluster: a namespace with injection enabled, and nodes that only its pods use.

    def test_rollout_keeps_even_shares(scenario):
        scenario.add_nodes(2)
        scenario.create_workload(build_worker_deployment(4))
        assert_even_shares(scenario.wait_for_replicas(4), 2)
        assert_even_shares(scenario.run_rollout(4), 2)

Methods return pods as PodWorker objects, and nodes as SimulatedNode objects. `name` is a workload's name.
workloads.py builds the workloads, assertions.py checks the shares, and slots.py reads records and unscheduled pods.
"""

import json
import secrets
import signal
import time

from tests.deploy.cluster import get_collection_path
from tests.integration.control_plane import get_request_resource
from tests.integration.kubelet import KubeletBehavior, SimulatedNode
from tests.integration.workloads import DEFAULT_NAME, NO_INJECT_LABELS
from tests.support.builders import INJECT_LABELS, build_node, build_restricted_pod
from tests.support.kubelet import NODE_ALLOCATABLE
from tests.support.processes import run_cli, wait_until

_DEFAULT_GROUP = "all"
_GROUP_LABEL = "example.com/node-group"
_ROLLOUT_ANNOTATION = "example.com/rollout"
_STALL_TIMEOUT_SECONDS = 75
_TIMEOUT_SECONDS = 400
_MAX_DESCRIBED_PODS = 60


class ScenarioEnvironment:
    """Creates nodes and workloads, acts as an operator, and waits for the results.

    `installation` has the registry, `cluster` is the API server, and `nodes` are the nodes added so far.
    `timeout` is the maximum number of seconds for each wait.
    """

    def __init__(self, installation, timeout=_TIMEOUT_SECONDS):
        self.installation = installation
        self.cluster = installation.cluster
        self.namespace = self.cluster.create_unique_namespace(INJECT_LABELS)
        self.nodes = []
        self._kubelet = installation.kubelet
        self._kubelet_behavior = KubeletBehavior()
        self._workload_paths = {}
        self._timeout = timeout

    # Setup

    def add_nodes(self, count, allocatable=NODE_ALLOCATABLE, *, group=_DEFAULT_GROUP):
        """Add `count` nodes for the workloads of `group`, and return them once the scheduler knows them."""
        for _ in range(count):
            node = SimulatedNode(f"{self.namespace}-{len(self.nodes)}", allocatable, self._kubelet_behavior)
            self._kubelet.nodes[node.name] = node
            self.nodes.append(node)
            manifest = build_node(node.name, cpu=f"{allocatable.cpu}m", memory=str(allocatable.memory))
            manifest["metadata"]["labels"] = {"kubernetes.io/hostname": node.name} | self.get_node_selector(group)
            manifest["status"]["allocatable"]["pods"] = "110"
            manifest["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
            self.cluster.add_object(manifest)
        self._wait_for_scheduler(self.nodes[-1])
        return self.nodes[-count:]

    def get_node_selector(self, group=_DEFAULT_GROUP):
        """Return the nodeSelector for this scenario's nodes of `group`."""
        return {_GROUP_LABEL: f"{self.namespace}-{group}"}

    def add_other_pod(self, node, resources):
        """Bind to `node` a pod that is not a worker, and whose container has `resources`. Return the pod."""
        pod = build_restricted_pod(NO_INJECT_LABELS, name=f"other-{secrets.token_hex(4)}", nodeName=node.name)
        pod["spec"]["containers"][0]["resources"] = resources
        return self.cluster.create(get_collection_path(self.namespace, pod), pod)

    def set_kubelet_behavior(self, **changes):
        """Set fields of the KubeletBehavior of all this scenario's nodes, present and future."""

        def apply_changes():
            for field_name, value in changes.items():
                setattr(self._kubelet_behavior, field_name, value)
            for pod in self.list_pod_history():
                pod.request_sync()

        self._kubelet.call(apply_changes)

    def create_workload(self, workload, *, group=_DEFAULT_GROUP):
        """Create `workload` on the nodes of `group`. Does not wait for its pods."""
        workload["spec"]["template"]["spec"]["nodeSelector"] = self.get_node_selector(group)
        name = workload["metadata"]["name"]
        collection_path = get_collection_path(self.namespace, workload)
        self.cluster.create(collection_path, workload)
        self._workload_paths[name] = f"{collection_path}/{name}"

    # Actions

    def patch_workload(self, spec, name=DEFAULT_NAME):
        """Apply `spec` to the workload's spec as a strategic merge patch. Does not wait."""
        self.cluster.call("PATCH", self._workload_paths[name], {"spec": spec})

    def replace_workload(self, workload):
        """Replace the workload of the same name, and return its new pods once they are ready."""
        old_pods = self.list_pods()
        name = workload["metadata"]["name"]
        workload["spec"]["template"]["spec"]["nodeSelector"] = self.get_node_selector()
        self.cluster.call("PUT", self._workload_paths[name], workload)
        return self.wait_for_replicas(workload["spec"]["replicas"], name, predicate=lambda pod: pod not in old_pods)

    def start_rollout(self, name=DEFAULT_NAME):
        """Act as `kubectl rollout restart`, and return a predicate that is true for pods of the new revision."""
        revision = str(time.monotonic_ns())
        self.patch_workload({"template": {"metadata": {"annotations": {_ROLLOUT_ANNOTATION: revision}}}}, name)
        return lambda pod: pod.manifest["metadata"].get("annotations", {}).get(_ROLLOUT_ANNOTATION) == revision

    def run_rollout(self, replicas, name=DEFAULT_NAME):
        """Start a rollout, and return the `replicas` new pods once they are ready."""
        is_new = self.start_rollout(name)
        return self.wait_for_replicas(replicas, name, predicate=is_new)

    def complete_worker(self, pod):
        """Make the worker container of `pod` exit with code 0."""
        self._kubelet.call(pod.complete)

    def restart_sidecar(self, pod, event="capacity.registered"):
        """Kill the sidecar of `pod`, and return the first `event` record that it logs after its restart."""
        exit_count = len(pod.sidecar_exit_codes)
        self._kubelet.call(pod.sidecar.send_signal, signal.SIGKILL)
        self.wait_until(lambda: len(pod.sidecar_exit_codes) > exit_count, "the sidecar to exit")
        records = self.wait_until(lambda: pod.sidecar.get_records_since_restart(event), f"{event} after the restart")
        return records[0]

    def evict_pod(self, pod_name):
        """Request the eviction of a pod. Return False if a disruption budget forbids it."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod_name}}
        path = f"/api/v1/namespaces/{self.namespace}/pods/{pod_name}/eviction"
        response = self.cluster.request("POST", path, eviction)
        assert response.status in (201, 404, 429), response.data.decode()
        return response.status != 429

    def set_unschedulable(self, node_name, is_unschedulable):
        """Cordon or uncordon a node, and set the taint that the node lifecycle controller would."""
        taints = [{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}] if is_unschedulable else None
        patch = {"spec": {"unschedulable": is_unschedulable, "taints": taints}}
        self.cluster.call("PATCH", f"/api/v1/nodes/{node_name}", patch)

    def run_kubectl(self, *args):
        """Run kubectl in this namespace, check that it succeeds, and return its standard output."""
        result = self.cluster.run_kubectl("--namespace", self.namespace, *args)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def run_json_command(self, *args):
        """Run `capacity-agent ARGS -o json`, and return the parsed output. `args` must name the cluster or registry."""
        result = run_cli(*args, "-o", "json")
        assert result.stdout, result.stderr
        return json.loads(result.stdout)

    def write_dump(self):
        """Write the cluster's nodes and pods to a JSON file, and return its path."""
        path = self.installation.directory / f"{self.namespace}.json"
        kubeconfig = self.installation.client_kubeconfig
        path.write_text(self.run_kubectl("--kubeconfig", kubeconfig, "get", "nodes,pods", "-A", "-o", "json"))
        return path

    def build_cluster_flags(self):
        """Return two lists of flags for `audit` and `explain`: for the live cluster, and for a new dump."""
        return ["--kubeconfig", self.installation.client_kubeconfig], ["--cluster", self.write_dump()]

    # Queries, which do not wait. With `name=None`, they cover every workload.

    def list_pod_history(self):
        """Return every worker pod that was ever bound to this scenario's nodes."""
        return [pod for node in self.nodes for pod in node.pod_history]

    def list_pods(self, name=None):
        """Return the bound pods that are neither deleted nor completed."""
        pods = [pod for pod in self.list_pod_history() if not pod.deleted and not pod.completed]
        return [pod for pod in pods if name in (None, pod.workload_name)]

    def list_running_pods(self, name=None):
        """Return the pods whose worker container is running, including terminating pods."""
        return [pod for pod in self.list_pods(name) if pod.running]

    def list_waiting_pods(self, name=None):
        """Return the pods whose worker container has not started, except terminating pods."""
        return [pod for pod in self.list_pods(name) if not pod.running and not pod.terminating]

    def list_registry_requests(self, verb=None, resource=None):
        """Return the audit log entries of the registry's requests in this namespace, optionally filtered."""
        entries = self.cluster.list_registry_requests(self.namespace)
        entries = [entry for entry in entries if verb in (None, entry["verb"])]
        return [entry for entry in entries if resource in (None, get_request_resource(entry))]

    def get_replaced_uids(self):
        """Return the UIDs of the pods that the registry deleted."""
        entries = self.list_registry_requests("delete", "pods")
        accepted = [entry for entry in entries if entry["responseStatus"]["code"] < 300]
        return {entry["requestObject"]["preconditions"]["uid"] for entry in accepted}

    def format_state(self):
        """Return one line for each pod, with its capacity or its sidecar's last message."""
        pod_count = len(self.list_pod_history())
        replaced_count = len(self.get_replaced_uids())
        lines = [f"{pod_count} pods so far, {replaced_count} replaced, logs in {self.installation.directory}"]
        for pod in self.list_pods()[:_MAX_DESCRIBED_PODS]:
            suffix = " (terminating)" if pod.terminating else ""
            state = pod.delivered_capacity or pod.get_last_record().get("message")
            lines.append(f"{pod.node.name} {pod.name}{suffix}: {state}")
        return "\n".join(lines)

    # Waits

    def wait_until(self, condition, description):
        """Poll `condition` until it is truthy, and return its value.

        Fails at once if a node is overcommitted, and if no pod is bound, started or deleted for 75 seconds. A slow
        machine that makes progress has the whole `timeout`.
        """
        last_state = None
        changed_at = 0

        def check_condition():
            nonlocal last_state, changed_at
            self._check_kubelet_errors()
            state = [(pod.running, pod.deleted) for pod in self.list_pod_history()]
            if state != last_state:
                last_state = state
                changed_at = time.monotonic()
            is_stalled = time.monotonic() - changed_at >= _STALL_TIMEOUT_SECONDS
            assert not is_stalled, f"stalled while waiting for {description}:\n{self.format_state()}"
            return condition()

        return wait_until(
            check_condition, lambda: f"{description}:\n{self.format_state()}", timeout=self._timeout, interval=0.2
        )

    def wait_for_scheduled_pods(self, count):
        """Wait until exactly `count` pods are bound to nodes, and return them."""
        self.wait_until(lambda: len(self.list_pods()) == count, f"{count} scheduled pods")
        return self.list_pods()

    def wait_for_replicas(self, replicas, name=DEFAULT_NAME, *, predicate=lambda pod: True):
        """Wait until the workload has exactly `replicas` pods, all ready and matching `predicate`. Return them."""

        def get_ready_pods():
            pods = self.list_pods(name)
            if len(pods) != replicas or not all(pod.ready and predicate(pod) for pod in pods):
                return None
            # A sidecar logs its registration only after it has let the worker start.
            if not all(pod.sidecar.get_records("capacity.registered") for pod in pods if pod.sidecar):
                return None
            return pods

        return self.wait_until(get_ready_pods, f"{replicas} ready pods of {name}")

    def wait_for_waiting_records(self, count, *reasons):
        """Wait until exactly `count` pods are waiting, each for one of `reasons`. Return their last records."""

        def get_records():
            records = [pod.get_last_record() for pod in self.list_waiting_pods()]
            if len(records) == count and all(record.get("reason") in reasons for record in records):
                return records
            return None

        return self.wait_until(get_records, f"{count} pods waiting for {reasons}")

    def wait_for_event(self, reason):
        """Wait for a Kubernetes Event with `reason` in this namespace, and return the first."""
        path = f"/api/v1/namespaces/{self.namespace}/events?fieldSelector=reason={reason}"
        return self.wait_until(lambda: self.cluster.call("GET", path)["items"], f"an Event {reason}")[0]

    def wait_for_permission_record(self, expected_text):
        """Wait until the registry logs a missing permission in a record that contains `expected_text`."""
        self.wait_until(
            lambda: expected_text in json.dumps(self.installation.registry.get_records("registry.permission")),
            f"a registry.permission record with {expected_text!r}",
        )

    # Teardown, which the fixtures call

    def check_invariants(self):
        """Check that no node was overcommitted, the registry deleted no started pod, and no sidecar crashed."""
        self._check_kubelet_errors()
        replaced_uids = self.get_replaced_uids()
        for pod in self.list_pod_history():
            if pod.delivered_capacity:
                assert pod.uid not in replaced_uids, f"the registry deleted the started pod {pod.name}"
            if pod.sidecar:
                output = pod.sidecar.get_output()
                assert "Traceback" not in output, output

    def close(self):
        """Delete the workloads, their pods and the nodes."""
        self.set_kubelet_behavior(hold_shutdown=False)
        for path in self._workload_paths.values():
            self.cluster.call("DELETE", path)
        self.cluster.call("DELETE", f"/apis/apps/v1/namespaces/{self.namespace}/replicasets")
        self.cluster.call("DELETE", f"/api/v1/namespaces/{self.namespace}/pods?gracePeriodSeconds=0")
        for node in self.nodes:
            self.cluster.request("DELETE", f"/api/v1/nodes/{node.name}")

    def _wait_for_scheduler(self, node):
        """The scheduler watches nodes and pods separately, so only a pod bound to `node` shows that it knows `node`."""
        node_selector = {"kubernetes.io/hostname": node.name}
        probe = build_restricted_pod(NO_INJECT_LABELS, name=f"probe-{len(self.nodes)}", nodeSelector=node_selector)
        collection_path = get_collection_path(self.namespace, probe)
        wait_until(
            lambda: self.cluster.create_dry_run(self.namespace, probe).status == 201,
            "admission to observe the status of a new ResourceQuota",
        )
        probe = self.cluster.create(collection_path, probe)
        path = f"{collection_path}/{probe['metadata']['name']}"
        wait_until(
            lambda: self.cluster.call("GET", path)["spec"].get("nodeName"),
            f"the scheduler to bind a pod to {node.name}",
            timeout=self._timeout,
            interval=0.1,
        )
        self.cluster.delete(probe)

    def _check_kubelet_errors(self):
        errors = self._kubelet.tracebacks + [error for node in self.nodes for error in node.overcommit_errors]
        assert not errors, "\n".join(errors)
