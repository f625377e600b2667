"""The container `capacity-agent` as a real process, with the arguments and environment of its spec."""

import asyncio
import itertools
import json
import signal
import subprocess
import sys

from tests.integration.simulated_sidecar import InMemorySidecar
from tests.support.kubelet import get_mount_directory, rebase_mount_path, write_volume
from tests.support.processes import COMMAND, REPO, Process, build_clean_environment
from tests.support.releases import COMMITS, build_release_environment


def build_client_flags(address):
    """Return the flags that connect a sidecar to the registry at `address` instead of its Service."""
    return ["--registry", address, "--tls-server-name", "registry.capacity-agent.svc"]


class SidecarRuntime:
    """Creates sidecars for the registry at `registry_address`. As a context manager, it runs the fork server."""

    def __init__(self, directory, registry_address):
        self.registry_address = registry_address
        self._directory = directory
        self._exit_futures = {}
        self._child_ids = itertools.count()

    async def __aenter__(self):
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        argv = sys.executable, "-m", "tests.integration.fork_server"
        self._server = await asyncio.create_subprocess_exec(*argv, cwd=REPO, env=build_clean_environment(), **pipes)
        self._reader_task = asyncio.create_task(self._read_exit_codes())
        return self

    async def __aexit__(self, *_):
        self._server.stdin.close()
        await self._server.wait()
        await self._reader_task

    def create_sidecar(self, pod, container, *, simulated):
        """Return the sidecar for `container` of `pod`, not yet started. Only a native sidecar can be `simulated`."""
        if simulated and container.get("restartPolicy") == "Always":
            return InMemorySidecar(pod, self.registry_address)
        metadata = pod["metadata"]
        root = self._directory / metadata["namespace"] / f"{metadata['name']}-{metadata['uid'][:4]}"
        return ForkedSidecar(self, root, container)

    def start_child(self, **request):
        """Start a process, and return its ID for `signal_child` and the future of its exit code."""
        child_id = next(self._child_ids)
        self._exit_futures[child_id] = asyncio.get_running_loop().create_future()
        self._send_request(child_id=child_id, **request)
        return child_id, self._exit_futures[child_id]

    def signal_child(self, child_id, signal_number):
        """Send a signal to the process, unless it has exited."""
        self._send_request(child_id=child_id, signal=signal_number)

    def _send_request(self, **request):
        self._server.stdin.write(json.dumps(request).encode() + b"\n")

    async def _read_exit_codes(self):
        async for line in self._server.stdout:
            child_id, exit_code = json.loads(line)
            self._exit_futures.pop(child_id).set_result(exit_code)


class ForkedSidecar:
    """A sidecar whose file system is the directory `root`. Each restart appends to the same log.

    An image that is tagged with an earlier release runs that release's code.
    """

    get_records = Process.get_records
    get_output = Process.get_output

    def __init__(self, runtime, root, container):
        self.root = root
        self.stdout_path = root / "log.out"
        self.stderr_path = root / "log.err"
        self._termination_log = root / "termination-log"
        self._runtime = runtime
        self._container = container
        self._directories = {mount["name"]: get_mount_directory(root, mount) for mount in container["volumeMounts"]}
        self._child_id = None
        self.probe_failures = []  # the output of each failed startup probe, for which a kubelet records an Event
        self._previous_record_count = 0
        root.mkdir(parents=True)
        self.stdout_path.touch()
        self.stderr_path.touch()

    def write_volume(self, volume_name, files):
        """Replace the files of a mounted volume."""
        write_volume(self._directories[volume_name], files)

    def read_exported_file(self, volume_name, path):
        """Return the text of a file that the sidecar wrote to a volume."""
        return (self._directories[volume_name] / path).read_text()

    def read_termination_message(self):
        """Return the termination message of the last process."""
        return self._termination_log.read_text()

    def get_records_since_restart(self, event):
        """Return the `event` records of the current process."""
        return [record for record in self.get_records()[self._previous_record_count :] if record["event"] == event]

    def send_signal(self, signal_number):
        """Send a signal to the current process. Call this on the kubelet's thread."""
        self._runtime.signal_child(self._child_id, signal_number)

    async def run_container(self, environment, on_ready):
        """Run one process, and return its exit code. Calls `on_ready` when a native sidecar counts as started."""
        exit_future = self._start_process(environment)
        try:
            if "startupProbe" in self._container:
                await self._wait_for_startup_probe(exit_future)
            if self._container.get("restartPolicy") == "Always" and not exit_future.done():
                on_ready()
            return await asyncio.shield(exit_future)
        finally:
            if not exit_future.done():
                self.send_signal(signal.SIGTERM)
                await asyncio.shield(exit_future)
            self._previous_record_count = self.stdout_path.read_bytes().count(b"\n")

    def _start_process(self, environment):
        container = self._container
        self._termination_log.write_text("")
        args = [rebase_mount_path(self.root, container, arg) for arg in container["args"]]
        args += build_client_flags(self._runtime.registry_address)
        args += ["--root", str(self.root), "--termination-log", str(self._termination_log)]
        env = {name: rebase_mount_path(self.root, container, value) for name, value in environment.items()}
        executable = None
        image_tag = container["image"].rpartition(":")[2]
        if image_tag in COMMITS:
            executable = COMMAND
            env |= build_release_environment(image_tag)
        self._child_id, exit_future = self._runtime.start_child(
            executable=executable, args=args, env=env, stdout=str(self.stdout_path), stderr=str(self.stderr_path)
        )
        return exit_future

    async def _wait_for_startup_probe(self, exit_future):
        """Run the probe's command, one at a time, until it succeeds or the sidecar exits."""
        probe = self._container["startupProbe"]
        argv = [rebase_mount_path(self.root, self._container, argument) for argument in probe["exec"]["command"]]
        while not exit_future.done():
            with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
                try:
                    while process.poll() is None and not exit_future.done():
                        await asyncio.wait([exit_future], timeout=0.05)
                finally:
                    process.kill()
                if process.wait() == 0 or exit_future.done():
                    return
                self.probe_failures.append(process.stdout.read())
            await asyncio.wait([exit_future], timeout=probe["periodSeconds"])
