"""One pod on its node, from its binding to its deletion, as a kubelet runs and reports it."""

import asyncio
import json
import os
import time
from functools import partial

from capacity_agent.core.resources.amounts import RESOURCE_NAMES, RESOURCES, ResourcePair, sum_resources
from tests.deploy.cluster import find_by_name
from tests.integration.resource_status import ResourceStatus, get_generation
from tests.integration.status_proxy import STATUS_ANNOTATION
from tests.support.kubelet import build_downward_files, get_effective_limits, resolve_environment

# The worker reads its capacity once, from the same files as Agent Substrate's worker.
CAPACITY_DIRECTORY = "/run/ateom-capacity"
CAPACITY_FILES = ResourcePair("cpu_milli", "memory_bytes")
_RESTART_BACKOFF_SECONDS = 0.5, 1, 2, 4


class PodWorker:
    """Runs one pod's sidecar, simulates its worker container, and updates its status. Tests read the attributes."""

    def __init__(self, manifest, node, *, api, sidecar_runtime):
        self.manifest = manifest  # the newest object from the API server
        self.node = node
        self.name = manifest["metadata"]["name"]
        self.uid = manifest["metadata"]["uid"]
        self.scheduled_at = time.monotonic()
        self.delivered_capacity = None  # the ResourcePair that the worker read when it started
        self.enforced_limits = None  # the limits of the worker's cgroup at that time
        self.running = False  # whether the worker container is running
        self.deleted = False  # whether the object is removed from the API server
        self.sidecar = None  # a ForkedSidecar or an InMemorySidecar, if the pod has the container
        self.sidecar_exit_codes = []

        self._api = api
        self._path = f"/api/v1/namespaces/{manifest['metadata']['namespace']}/pods/{self.name}"
        self._sync_requested = asyncio.Event()
        self._start_allowed = asyncio.Event()
        self._resource_status = ResourceStatus(manifest)
        self._downward_files = {}
        self._downward_generation = None
        self._reported_status = {}
        self._phase = "Pending"
        self._started_at = None
        self._shutdown_deadline = None
        self._sidecar_container = None
        self._sidecar_status = None
        self._sidecar_launched = False
        if "initContainers" in manifest["spec"]:
            self._sidecar_container = find_by_name(manifest["spec"]["initContainers"], "capacity-agent")
            self._sidecar_status = _build_container_status(self._sidecar_container)
            self.sidecar = sidecar_runtime.create_sidecar(
                manifest, self._sidecar_container, simulated=node.behavior.simulate_sidecars
            )

    @property
    def workload_name(self):
        """The name of the pod's workload."""
        return self.manifest["metadata"]["labels"]["app"]

    @property
    def terminating(self):
        """Whether the pod has a deletionTimestamp."""
        return "deletionTimestamp" in self.manifest["metadata"]

    @property
    def completed(self):
        """Whether the worker container has started and exited."""
        return self._started_at is not None and not self.running

    @property
    def ready(self):
        """Whether the worker is running, not terminating, and reported as running by the API server."""
        return self.running and not self.terminating and self.manifest["status"].get("phase") == "Running"

    def get_last_record(self):
        """Return the sidecar's newest decision record, or {} if there is none."""
        records = self.sidecar.get_records() if self.sidecar else []
        return next((record for record in reversed(records) if "cpu" in record), {})

    def update(self, manifest, *, deleted):
        """Process a watch event for the pod."""
        self.manifest = manifest
        self.deleted = deleted
        self.request_sync()

    def request_sync(self):
        """Make `run` read the manifest and the node's behavior again."""
        self._sync_requested.set()

    def complete(self):
        """Make the worker container exit with code 0."""
        self._phase = "Succeeded"
        self.running = False
        self.request_sync()

    async def run(self):
        """Synchronize the pod until it has terminated, and then delete its object."""
        self._write_downward_files()
        async with asyncio.TaskGroup() as task_group:
            sidecar_task = task_group.create_task(self._run_sidecar())
            while not self._has_terminated():
                self._sync_requested.clear()
                await self._sync_pod(sidecar_task)
                await self._sync_requested.wait()
            self.running = False
            sidecar_task.cancel()
        if self.deleted:
            return
        self._phase = "Succeeded" if self.delivered_capacity else "Failed"
        await self._report_status()
        await self._api.call("DELETE", self._path, {"gracePeriodSeconds": 0, "preconditions": {"uid": self.uid}})

    async def _sync_pod(self, sidecar_task):
        behavior = self.node.behavior
        if not behavior.hold_start:
            self._start_allowed.set()
        self._resource_status.observe(self.manifest, outcome=behavior.resize_outcome)
        if not behavior.hold_downward_files and self._downward_generation != get_generation(self.manifest):
            self._write_downward_files()
        is_initialized = self.sidecar is None or self._sidecar_status["ready"]
        if self._phase in ("Succeeded", "Failed"):
            sidecar_task.cancel()
        elif is_initialized and self.delivered_capacity is None:
            self._start_worker()
            await asyncio.sleep(behavior.status_delay_seconds)
        # In a kubelet's first status update, the init container is usually running already.
        if self._sidecar_launched or self.delivered_capacity or behavior.hold_start:
            await self._report_status()

    def _has_terminated(self):
        """A running worker uses its share until the end of its shutdown, which the first call for it starts."""
        if self.deleted:
            return True
        if not self.terminating:
            return False
        if not self.running:
            return True
        behavior = self.node.behavior
        if self._shutdown_deadline is None:
            self._shutdown_deadline = time.monotonic() + behavior.shutdown_seconds
            asyncio.get_running_loop().call_later(behavior.shutdown_seconds + 0.01, self.request_sync)
        return time.monotonic() >= self._shutdown_deadline and not behavior.hold_shutdown

    async def _run_sidecar(self):
        if not self.sidecar:
            return
        container = self._sidecar_container
        for mount in container["volumeMounts"]:
            volume = find_by_name(self.manifest["spec"]["volumes"], mount["name"])
            if "downwardAPI" not in volume:
                self.sidecar.write_volume(volume["name"], await self._api.fetch_volume_files(self.manifest, volume))
        await self._start_allowed.wait()
        is_init_container = container.get("restartPolicy") != "Always"
        last_state = {}
        while True:
            state = {"running": {"startedAt": _format_current_time()}}
            self._set_sidecar_status(state, last_state, ready=False)
            environment = resolve_environment(self.manifest, container, self.node.allocatable)
            on_ready = partial(self._set_sidecar_status, state, last_state, ready=True)
            exit_code = await self.sidecar.run_container(environment, on_ready)
            message = self.sidecar.read_termination_message()
            last_state = {"terminated": {"exitCode": exit_code % 256, "message": message}}
            has_succeeded = is_init_container and exit_code == 0
            self._set_sidecar_status(last_state, {}, ready=has_succeeded)
            self.sidecar_exit_codes.append(exit_code)
            if has_succeeded:
                return
            if is_init_container and self.manifest["spec"]["restartPolicy"] == "Never":
                self._phase = "Failed"
                return
            backoff_index = min(len(self.sidecar_exit_codes), len(_RESTART_BACKOFF_SECONDS)) - 1
            await asyncio.sleep(_RESTART_BACKOFF_SECONDS[backoff_index])

    def _set_sidecar_status(self, state, last_state, *, ready):
        restart_count = len(self.sidecar_exit_codes)
        status = _build_container_status(self._sidecar_container, state, f"{self.uid}-agent-{restart_count}")
        self._sidecar_status = status | {
            "lastState": last_state,
            "restartCount": restart_count,
            "started": ready and "running" in state,
            "ready": ready,
        }
        self._sidecar_launched = True
        self.request_sync()

    def _write_downward_files(self):
        """The files follow the spec, even if the kubelet has rejected its resize."""
        sidecar_mounts = self._sidecar_container["volumeMounts"] if self.sidecar else []
        sidecar_volumes = {mount["name"] for mount in sidecar_mounts}
        self._downward_generation = get_generation(self.manifest)
        for volume in self.manifest["spec"].get("volumes", []):
            files = build_downward_files(self.manifest, volume, self.node.allocatable)
            if not files or files == self._downward_files.get(volume["name"]):
                continue
            self._downward_files[volume["name"]] = files
            if volume["name"] in sidecar_volumes:
                self.sidecar.write_volume(volume["name"], files)

    def _read_mounted_file(self, mount, name):
        path = os.path.join(mount.get("subPath", ""), name)
        if files := self._downward_files.get(mount["name"]):
            return files[path]
        return self.sidecar.read_exported_file(mount["name"], path)

    def _start_worker(self):
        allocated_pod = self._resource_status.allocated
        container = allocated_pod["spec"]["containers"][0]
        (mount,) = (mount for mount in container["volumeMounts"] if mount["mountPath"] == CAPACITY_DIRECTORY)
        self.delivered_capacity = ResourcePair(*(int(self._read_mounted_file(mount, name)) for name in CAPACITY_FILES))
        self.enforced_limits = get_effective_limits(allocated_pod, container)
        self.running = True
        self._phase = "Running"
        self._started_at = _format_current_time()
        self._check_overcommit()

    def _check_overcommit(self):
        node = self.node
        pods = [pod for pod in node.pod_history if pod.running and pod.sidecar]
        total = sum_resources(pod.delivered_capacity for pod in pods)
        for resource in RESOURCES:
            resource_name = RESOURCE_NAMES[resource]
            if resource_name not in node.behavior.checked_resources or total[resource] <= node.allocatable[resource]:
                continue
            capacities = {pod.name: pod.delivered_capacity[resource] for pod in pods}
            node.overcommit_errors.append(
                f"starting {self.name} overcommitted {resource_name} on {node.name}: its workers received "
                f"{total[resource]} of {node.allocatable[resource]} allocatable: {capacities}"
            )

    async def _report_status(self):
        status = self._build_status()
        pod_fields = self._resource_status.build_pod_fields(phase=self._phase)
        status |= pod_fields
        if status == self._reported_status:
            return
        cleared_types = _get_condition_types(self._reported_status) - _get_condition_types(status)
        deletions = [{"type": name, "$patch": "delete"} for name in cleared_types]
        self._reported_status = status
        metadata = {"uid": self.uid, "annotations": {STATUS_ANNOTATION: json.dumps(pod_fields)}}
        patch = {"metadata": metadata, "status": status | {"conditions": status["conditions"] + deletions}}
        await self._api.call("PATCH", f"{self._path}/status", patch)

    def _build_status(self):
        conditions = [
            {"type": "Initialized", "status": str(self.delivered_capacity is not None)},
            {"type": "ContainersReady", "status": str(self.running)},
            {"type": "Ready", "status": str(self.running), "lastTransitionTime": self._started_at},
        ]
        spec = self.manifest["spec"]
        statuses = map(self._build_worker_status, spec["containers"])
        init_statuses = map(self._build_init_status, spec.get("initContainers", []))
        return {
            "phase": self._phase,
            "observedGeneration": get_generation(self._resource_status.observed),
            "conditions": conditions + self._resource_status.build_conditions(),
            "containerStatuses": [self._add_resources(status) for status in statuses],
            "initContainerStatuses": [self._add_resources(status) for status in init_statuses],
        }

    def _add_resources(self, status):
        (state,) = status["state"]
        return status | self._resource_status.build_container_fields(status["name"], state=state)

    def _build_init_status(self, container):
        """An init container other than the sidecar runs to completion at the moment when the worker starts."""
        if container["name"] == "capacity-agent":
            return self._sidecar_status
        if self.delivered_capacity is None or container.get("restartPolicy") == "Always":
            return self._build_worker_status(container)
        return _build_container_status(container, {"terminated": {"exitCode": 0}}, f"{self.uid}-{container['name']}")

    def _build_worker_status(self, container):
        if self.delivered_capacity is None:
            return _build_container_status(container)
        state = {"running": {"startedAt": self._started_at}} if self.running else {"terminated": {"exitCode": 0}}
        status = _build_container_status(container, state, f"{self.uid}-{container['name']}")
        return status | {"ready": self.running, "started": self.running}


def _build_container_status(container, state=None, container_id=None):
    status = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0}
    status |= {"ready": False, "started": False, "state": state or {"waiting": {"reason": "PodInitializing"}}}
    if container_id:
        status["containerID"] = f"containerd://{container_id}"
    return status


def _get_condition_types(status):
    return {condition["type"] for condition in status.get("conditions", ())}


def _format_current_time():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
