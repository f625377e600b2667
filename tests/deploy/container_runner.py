"""Runs a pod's sidecar container as a local process, with the volumes and variables that a kubelet would give it."""

from pathlib import Path

from tests.deploy.cluster import get_sidecar_container
from tests.support.commands import run_command
from tests.support.kubelet import mount_volumes, rebase_mount_path
from tests.support.processes import COMMAND, Process, wait_until


class SidecarContainerProcess(Process):
    """The capacity-agent container of `pod`. It connects to `address`, never to the address in its spec."""

    def __init__(self, cluster, pod, *, root, address, **volume_options):
        self.root = root
        self._container = get_sidecar_container(pod)
        variables = mount_volumes(cluster, pod, self._container, root=root, **volume_options)
        variables["CAPACITY_AGENT_REGISTRY"] = address
        variables["CAPACITY_AGENT_TLS_SERVER_NAME"] = "registry.capacity-agent.svc"
        self._status_file = Path(variables.get("CAPACITY_AGENT_STATUS_FILE", ""))
        flags = "--root", root, "--termination-log", root / "termination-log"
        super().__init__([COMMAND, *self._container["args"], *flags], root / "log", variables)

    def run_startup_probe(self):
        """Run the container's startup probe once, and return the completed process."""
        command = self._container["startupProbe"]["exec"]["command"]
        argv = [rebase_mount_path(self.root, self._container, argument) for argument in command]
        return run_command(*argv, expected_exit_code=None)

    def wait_until_worker_can_start(self):
        """Wait until the startup probe or the status file shows `ready`, or an init container exits with code 0."""
        if "startupProbe" in self._container:
            wait_until(lambda: self.run_startup_probe().returncode == 0, self.get_output)
        elif "restartPolicy" in self._container:
            wait_until(
                lambda: self._status_file.exists() and self._status_file.read_text() == "ready\n", self.get_output
            )
        else:
            assert self.wait() == 0, self.get_output()
