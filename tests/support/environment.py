"""The registry and the sidecar as real processes, and an environment that stops everything that a test started."""

import json
import os
import secrets
import signal
from contextlib import ExitStack

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from capacity_agent.wire.v1 import admission_pb2, admission_pb2_grpc
from tests.support import builders
from tests.support.certificates import CertificateAuthority
from tests.support.processes import COMMAND, Process, reserve_port, run_cli, wait_until
from tests.support.tcp_proxy import TcpProxy

DIRECT_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def check_health(address, service=""):
    """Return the gRPC health status at `address`: "SERVING", "NOT_SERVING", or None if the call fails."""
    with grpc.insecure_channel(address, DIRECT_CHANNEL_OPTIONS) as channel:
        try:
            response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), 5)
        except grpc.RpcError:
            return None
    return health_pb2.HealthCheckResponse.ServingStatus.Name(response.status)


class RestartableProcess:
    """A capacity-agent command that can be restarted. Other attributes are those of its current `Process`."""

    def __init__(self, directory, argv, *, env, options):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.argv = argv
        self.env = env
        self._options = options
        self._start_count = 0
        self.health_address = f"127.0.0.1:{reserve_port()}"
        self.start()

    def start(self, *flags):
        """Start a new process with additional `flags`, and return self."""
        self._start_count += 1
        argv = [COMMAND, *self.argv, "--health-listen", self.health_address, *flags]
        self.process = Process(argv, self.directory / f"run-{self._start_count}", self.env, **self._options)
        return self

    def restart(self, *flags):
        """Kill the process, start a new one with additional `flags`, and return self."""
        self.process.kill()
        return self.start(*flags)

    def freeze(self):
        """Stop the process with SIGSTOP, and wait until it has stopped."""
        self.send_signal(signal.SIGSTOP)
        os.waitpid(self.popen.pid, os.WUNTRACED)

    def resume(self):
        """Undo `freeze`."""
        self.send_signal(signal.SIGCONT)

    def check_health(self, service=""):
        """Return the health status of `service`, or None if the call fails."""
        return check_health(self.health_address, service)

    def wait_until_ready(self):
        """Wait until the health status is SERVING, and return self."""
        wait_until(lambda: self.check_health() == "SERVING", lambda: f"SERVING:\n{self.get_output()}")
        return self

    def __getattr__(self, name):
        return getattr(self.process, name)


class RegistryProcess(RestartableProcess):
    """A registry on loopback, by default with an SQLite database in `directory`."""

    def __init__(self, directory, flags, *, env, options, authority):
        self.port = reserve_port()
        self.authority = authority
        self.address = f"127.0.0.1:{self.port}"
        self.client_flags = ["--registry", self.address]
        if authority:
            self.client_flags += ["--tls-ca", authority.cert]
        argv = ["registry", "--listen", self.address, "--database", f"sqlite:///{directory}/registry.db", *flags]
        super().__init__(directory, argv, env=env, options=options)

    def open_channel(self):
        """Return a new gRPC channel to the registry."""
        if self.authority:
            credentials = grpc.ssl_channel_credentials(self.authority.cert.read_bytes())
            return grpc.secure_channel(self.address, credentials, DIRECT_CHANNEL_OPTIONS)
        return grpc.insecure_channel(self.address, DIRECT_CHANNEL_OPTIONS)

    def list_workers(self, token=None, **filters):
        """Return the workers that match `filters`, keyed by name."""
        request = admission_pb2.ListWorkersRequest(page_size=5000, **filters)
        metadata = [("authorization", f"Bearer {token}")] if token else []
        with self.open_channel() as channel:
            page = admission_pb2_grpc.AdmissionServiceStub(channel).ListWorkers(request, 10, metadata)
        return {worker.name: worker for worker in page.workers}

    def run_cli(self, *args, **options):
        """Run a capacity-agent command against this registry."""
        return run_cli(*args, *self.client_flags, **options)


class SidecarProcess(RestartableProcess):
    """A sidecar whose `directory` is its --root. `pod` is None outside Kubernetes."""

    pod = None

    def read_exported_capacity(self):
        """Return the CPU and memory in capacity.json, or None if the file does not exist."""
        try:
            document = json.loads((self.directory / "export/capacity.json").read_text())
        except FileNotFoundError:
            return None
        return document["cpu"]["value"], document["memory"]["value"]

    def wait_for_capacity(self, cpu, memory=None):
        """Wait until the latest capacity record has `cpu` and, if given, `memory`. Return that record."""

        def find_record():
            records = [record for record in self.get_records() if "cpu" in record]
            if not records:
                return None
            latest = records[-1]
            matches = latest["cpu"]["value"] == cpu and memory in (None, latest["memory"]["value"])
            return latest if matches else None

        return wait_until(find_record, lambda: f"{cpu}m in:\n{self.get_output()}")

    def wait_for_waiting_record(self, cause):
        """Wait for a `capacity.waiting` record that contains `cause`. Transient causes may precede it."""

        def find_records():
            return [
                record for record in self.get_records("capacity.waiting") if cause.lower() in record["cause"].lower()
            ]

        return wait_until(find_records, lambda: f"{cause!r} in:\n{self.get_output()}")[0]

    def get_event_names(self):
        """Return the names of the logged `capacity.*` events, in order."""
        return [record["event"] for record in self.get_records() if record["event"].startswith("capacity.")]


class ProcessEnvironment:
    """Starts processes and stops them when `exit_stack` closes. Its names are unique, so tests can share `api`."""

    def __init__(self, directory, api=None):
        self.directory = directory
        self.api = api
        self.exit_stack = ExitStack()
        self.namespace = f"test-{secrets.token_hex(4)}"
        self.node = f"node-{self.namespace}"
        self._name_count = 0

    def _generate_name(self, prefix):
        self._name_count += 1
        return f"{prefix}-{self._name_count}"

    def _kill_on_exit(self, component):
        self.exit_stack.callback(lambda: component.process.kill())

    def start_registry(self, *flags, tls=False, env=None, wait=True, **options):
        """Start a registry that watches `api`, if there is one. With `tls` and `api`, callers need tokens."""
        directory = self.directory / self._generate_name("registry")
        directory.mkdir()
        authority = CertificateAuthority(directory) if tls else None
        if authority:
            cert, key = authority.issue_certificate("server")
            flags = ["--tls-cert", cert, "--tls-key", key, *flags]
        if self.api:
            flags = ["--kubeconfig", self.api.kubeconfig, *flags]
        registry = RegistryProcess(directory, flags, env=env, options=options, authority=authority)
        self._kill_on_exit(registry)
        if wait:
            registry.wait_until_ready()
        return registry

    def start_proxy(self, port):
        """Start a `TcpProxy` to `port`."""
        proxy = TcpProxy(port)
        self.exit_stack.callback(proxy.close)
        return proxy

    def start_api_proxy(self):
        """Start a `TcpProxy` to the API server. Return it, and the flags that make a registry use it."""
        proxy = self.start_proxy(self.api.port)
        config = self.api.write_kubeconfig(self.directory / "through-proxy", f"https://{proxy.address}")
        return proxy, ["--kubeconfig", config, "--watch-timeout", "1s"]

    def add_node(self, name=None, **allocatable):
        """Create a node, by default this environment's `node`."""
        return self.api.add_object(builders.build_node(name or self.node, **allocatable))

    def add_pod(self, name=None, node=None, **spec):
        """Create a pod in this environment's namespace. `spec` has the options of `build_pod`."""
        return self.api.add_object(
            builders.build_pod(name or self._generate_name("worker"), node or self.node, self.namespace, **spec)
        )

    def start_sidecar(self, registry, *flags, pod=None, files=None, export=True, env=None, **options):
        """Start a sidecar in `pod`, or else on a machine with 8 CPUs and 16Gi. `files` override those under its root.

        It keeps its state in `state/` and exports to `export/`. `export` is True for a worker that rereads the
        files, "fixed" for a worker that reads them once, or False.
        """
        directory = self.directory / self._generate_name("sidecar")
        default_files = builders.build_podinfo_files(pod) if pod else builders.build_machine_files()
        builders.write_files(directory, default_files | (files or {}))
        argv = ["run", "--root", directory, "--state-dir", directory / "state", "--poll-interval", "200ms"]
        if registry:
            argv += registry.client_flags
        if export:
            argv += ["--export", directory / "export"]
        if export and export != "fixed" and "--once" not in flags:
            argv.append("--worker-rereads")
        if pod and registry and registry.authority:
            (directory / "token").write_text(self.api.create_token(pod["metadata"]["namespace"], pod=pod))
            argv += ["--token-file", directory / "token"]
        if not pod:
            argv += ["--worker-name", directory.name]
        env = {"NODE_NAME": pod["spec"]["nodeName"] if pod else "machine"} | (env or {})
        sidecar = SidecarProcess(directory, [*argv, *flags], env=env, options=options)
        self._kill_on_exit(sidecar)
        sidecar.pod = pod
        sidecar.name = f"{self.namespace}/{pod['metadata']['name']}" if pod else directory.name
        return sidecar

    def create_operator_token(self, *permissions):
        """Return the token of a new service account that has `permissions`, which are (resource, verb) pairs."""
        name = f"{self.namespace}-{self._generate_name('operator')}"
        named_object = {"metadata": {"name": name}}
        self.api.create_namespace(self.namespace)
        self.api.create(f"/api/v1/namespaces/{self.namespace}/serviceaccounts", named_object)
        rbac_path = "/apis/rbac.authorization.k8s.io/v1"
        rules = [
            {"apiGroups": ["capacity-agent"], "resources": [resource], "verbs": [verb]}
            for resource, verb in permissions
        ]
        self.api.create(f"{rbac_path}/clusterroles", named_object | {"rules": rules})
        subject = {"kind": "ServiceAccount", "name": name, "namespace": self.namespace}
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name}
        self.api.create(f"{rbac_path}/clusterrolebindings", named_object | {"subjects": [subject], "roleRef": role})
        user = f"system:serviceaccount:{self.namespace}:{name}"

        def has_permissions():
            return all(
                self.api.is_allowed(user, verb, resource, group="capacity-agent") for resource, verb in permissions
            )

        wait_until(has_permissions, "the role binding")
        return self.api.create_token(self.namespace, name)
