"""The time from exec to registration, also under the CPU request and limit that the manifests give the sidecar."""

import subprocess
import time
from contextlib import closing, nullcontext

import yaml

from benchmarks.cpu_cgroup import create_cpu_cgroup
from benchmarks.measurements import add_ratio
from capacity_agent.core.resources.amounts import CPU
from capacity_agent.core.resources.quantity import parse_quantity
from tests.support import builders
from tests.support.processes import COMMAND, REPO, build_clean_environment

STARTED_STATUS = {"containerStatuses": [{"name": "worker", "containerID": "containerd://abc"}]}
_START_COUNT = 7
_WORKER_MILLICORES = 250


class TimedProcess:
    """Starts a process and waits until it prints "registered". `start_milliseconds` is the time until then."""

    def __init__(self, argv, env):
        start_time = self._start_process(argv, env)
        assert any("registered" in line.lower() for line in self.popen.stdout), f"{argv} exited without registering"
        self.start_milliseconds = 1000 * (time.monotonic() - start_time)

    def close(self):
        """Kill the process."""
        self.popen.kill()
        self.popen.communicate()

    def _start_process(self, argv, env, **options):
        """Set `popen`, and return the time of the start."""
        start_time = time.monotonic()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.popen = subprocess.Popen(list(map(str, argv)), env=build_clean_environment(**env), **pipes, **options)
        return start_time


class _CgroupProcess(TimedProcess):
    """Moving a process into `cgroup` takes milliseconds, so a shell is moved first, and timing starts at its exec."""

    def __init__(self, argv, env, cgroup):
        self._cgroup = cgroup
        super().__init__(argv, env)

    def _start_process(self, argv, env, **options):
        shell_argv = ["sh", "-c", 'echo; read -r line && exec "$@"', "sh", *argv]
        super()._start_process(shell_argv, env, stdin=subprocess.PIPE, **options)
        self.popen.stdout.readline()
        if self._cgroup:
            try:
                (self._cgroup / "cgroup.procs").write_text(str(self.popen.pid))
            except OSError:
                self.close()
                raise
        start_time = time.monotonic()
        print(file=self.popen.stdin, flush=True)
        return start_time


def prepare_sidecar(environment, registry, pod, *, cpu_limit=None):
    """Write the files that the sidecar of `pod` reads, and return its command line. `cpu_limit` is the worker's."""
    cpu_quota = cpu_limit * 100 if cpu_limit else "max"
    cgroup_files = {"cpu.max": f"{cpu_quota} 100000", "memory.max": "max", "cpuset.cpus.effective": "0-7"}
    files = builders.build_machine_files()
    files["token"] = environment.api.create_token(environment.namespace, pod=pod)
    files["/proc/9/cgroup"] = "0::/../abc"
    files |= {f"/proc/9/root/sys/fs/cgroup/{name}": text for name, text in cgroup_files.items()}
    root = builders.write_files(environment.directory / pod["metadata"]["name"], files)
    builders.mount_podinfo(root, builders.build_podinfo_files(pod, cpu_limit or builders.NODE_CPU), 1)
    flags = ["--root", root, "--token-file", root / "token", "--state-dir", root / "state", *registry.client_flags]
    flags += ["--export", root / "export", "--worker-rereads", "--status-file", root / "status"]
    if cpu_limit:
        flags += ["--limited", "cpu"]
    return [COMMAND, "run", *flags]


def measure_shipped_resources(environment, registry, env):
    """Return the start times with and without the shipped CPU resources, on an otherwise idle machine."""
    settings = yaml.safe_load((REPO / "deploy/source/sidecar.yaml").read_text())
    request = parse_quantity(str(settings["requests"]["cpu"]), CPU)
    limit = parse_quantity(str(settings["limits"]["cpu"]), CPU)
    results = {}
    for worker, worker_limit, sidecar_limit in (("no limits", None, None), ("a CPU limit", _WORKER_MILLICORES, limit)):
        resources = f"request {request}m, limit {sidecar_limit}m" if sidecar_limit else f"request {request}m"
        cgroup_name = f"worker with {worker}, start with {resources} (ms)"
        baseline_name = f"worker with {worker}, start with no cgroup (ms)"
        samples = {cgroup_name: [], baseline_name: []}
        node_name = f"{environment.node}-{worker_limit or 0}"
        environment.add_node(node_name)
        limits = {"cpu": f"{worker_limit}m"} if worker_limit else None
        pods = [
            environment.add_pod(node=node_name, status=STARTED_STATUS, limits=limits) for _ in range(2 * _START_COUNT)
        ]
        try:
            for name, pod in zip([cgroup_name, baseline_name] * _START_COUNT, pods, strict=True):
                argv = prepare_sidecar(environment, registry, pod, cpu_limit=worker_limit)
                context = create_cpu_cgroup(request, sidecar_limit) if name == cgroup_name else nullcontext()
                with (
                    context as cgroup,
                    closing(_CgroupProcess(argv, env | {"NODE_NAME": node_name}, cgroup)) as process,
                ):
                    samples[name].append(process.start_milliseconds)
        except OSError as error:
            print(f"Not measured: the start with {resources}, since this machine permits no child cgroup: {error}")
            continue
        results |= samples
        ratio_name = f"worker with {worker}, start with shipped resources (x no cgroup)"
        add_ratio(results, ratio_name, numerator=cgroup_name, denominator=baseline_name)
    return results
