"""Overlapping faults among real processes. CHAOS_FAULTS=100 selects the long run, and CHAOS_SEED another sequence."""

import os
import random
from collections import Counter

import grpc

from capacity_agent.wire.v1 import admission_pb2, admission_pb2_grpc
from tests.support.builders import NODE_CPU, NODE_MEMORY
from tests.support.processes import wait_until

FAULT_COUNT = int(os.environ.get("CHAOS_FAULTS", "14"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
MAX_WORKER_COUNT = 6
DAEMON_CPU = 1510


class ChaosScenario:
    """A registry and its sidecars. Each fault method takes its target, and returns a recovery function or None."""

    def __init__(self, environment, database, postgres):
        self.environment = environment
        self.random = random.Random(SEED)
        self.postgres = postgres
        self.api_proxy, flags = environment.start_api_proxy()
        self.registry = environment.start_registry(*flags, "--database", database, "--lease", "2s", tls=True)
        self.registry_proxy = environment.start_proxy(self.registry.port)
        self.token = environment.create_operator_token(("workers", "list"))
        self.sidecars = []
        self.started_sidecars = set()  # those that have been ready at any time
        self.daemons = []
        self.active_faults = {}  # the recovery function of each target
        self.checked_list_count = 0
        for _ in range(3):
            self.add_worker()
        for sidecar in self.sidecars:
            sidecar.wait_until_ready()

    def kill_registry(self, _):
        self.registry.kill()
        return self.registry.start

    def freeze_registry(self, _):
        self.registry.freeze()
        return self.registry.resume

    def partition_registry(self, _):
        return self._partition_proxy(self.registry_proxy)

    def partition_api_server(self, _):
        return self._partition_proxy(self.api_proxy)

    def _partition_proxy(self, proxy):
        inject_fault = self.random.choice([proxy.disconnect, proxy.stall])
        inject_fault()
        return proxy.restore_connection

    def kill_api_server(self, _):
        self.environment.api.process.kill()
        return self.environment.api.start

    def disconnect_database(self, _):
        self.postgres.execute("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'")

    def kill_sidecar(self, sidecar):
        sidecar.kill()
        return lambda: self.restart_sidecar(sidecar)

    def terminate_sidecar(self, sidecar):
        wait_until(sidecar.check_health)
        assert sidecar.terminate() == 0
        return lambda: self.restart_sidecar(sidecar)

    def freeze_sidecar(self, sidecar):
        sidecar.freeze()
        return sidecar.resume

    def restart_sidecar(self, sidecar):
        sidecar.start()
        if sidecar in self.started_sidecars:
            sidecar.wait_until_ready()  # regardless of other active faults

    def add_worker(self):
        flags = ["--registry", self.registry_proxy.address, "--keepalive", "1s"]
        self.sidecars.append(self.environment.start_sidecar(self.registry, *flags, pod=self.environment.add_pod()))

    def list_unaffected_sidecars(self):
        return [sidecar for sidecar in self.sidecars if sidecar not in self.active_faults]

    def change_pods(self):
        """Add or remove one daemon or one worker."""
        unaffected_sidecars = self.list_unaffected_sidecars()
        if self.random.random() < 0.3:
            self.toggle_daemon()
        elif len(self.sidecars) < self.random.randint(3, MAX_WORKER_COUNT):
            self.add_worker()
        elif unaffected_sidecars:
            sidecar = self.random.choice(unaffected_sidecars)
            self.sidecars.remove(sidecar)
            sidecar.kill()
            self.environment.api.delete(sidecar.pod)

    def toggle_daemon(self):
        if self.daemons:
            self.environment.api.delete(self.daemons.pop())
        else:
            self.daemons.append(self.environment.add_pod(worker=False, requests={"cpu": f"{DAEMON_CPU}m"}))

    def generate_faults(self):
        """Yield fault methods and their targets indefinitely, with every kind of fault once in each round."""
        kinds = [
            (self.kill_registry, "registry"),
            (self.freeze_registry, "registry"),
            (self.partition_registry, "network"),
            (self.partition_api_server, "api network"),
            (self.kill_sidecar, None),
            (self.terminate_sidecar, None),
            (self.freeze_sidecar, None),
        ]
        if self.postgres:
            kinds.append((self.disconnect_database, "database"))
        if FAULT_COUNT >= 100:  # The API server takes seconds to restart.
            kinds.append((self.kill_api_server, "api"))
        while True:
            for inject_fault, target in self.random.sample(kinds, len(kinds)):
                yield inject_fault, target or self.random.choice(self.sidecars)

    def recover_targets(self, *targets):
        for target in targets:
            if recover := self.active_faults.pop(target, None):
                recover()

    def list_workers(self):
        """Return the `ListWorkersResponse` for the node, or None if the call fails."""
        request = admission_pb2.ListWorkersRequest(node=self.environment.node, detail=True)
        metadata = [("authorization", f"Bearer {self.token}")]
        with self.registry.open_channel() as channel:
            try:
                return admission_pb2_grpc.AdmissionServiceStub(channel).ListWorkers(request, 0.5, metadata)
            except grpc.RpcError:
                return None

    def check_invariants(self):
        """Assert that no started worker is unready or unregistered, and that the node is not oversold."""
        for sidecar in self.list_unaffected_sidecars():
            assert sidecar.popen.poll() is None, sidecar.get_output()
            if sidecar.check_health() == "SERVING":
                self.started_sidecars.add(sidecar)
            else:
                assert sidecar not in self.started_sidecars, f"a started worker is unready:\n{sidecar.get_output()}"
        response = self.list_workers()
        if not response or not response.nodes:
            return
        self.checked_list_count += 1
        available_cpu = NODE_CPU - response.nodes[0].view.others.cpu_milli
        assert sum(worker.capacity.cpu_milli for worker in response.workers) <= available_cpu
        assert sum(worker.capacity.memory_bytes for worker in response.workers) <= NODE_MEMORY
        registered_names = {worker.name for worker in response.workers if worker.HasField("decision")}
        started_names = {sidecar.name for sidecar in self.sidecars if sidecar in self.started_sidecars}
        assert started_names <= registered_names, "a registration is lost"

    def has_converged(self):
        """Return whether every worker is bookable, and has an equal share in the registry and in its files."""
        worker_count = len(self.sidecars)
        share = (NODE_CPU - DAEMON_CPU * len(self.daemons)) // worker_count, NODE_MEMORY // worker_count
        response = self.list_workers()
        if not response:
            return False
        capacities = [(worker.capacity.cpu_milli, worker.capacity.memory_bytes) for worker in response.workers]
        return (
            capacities == [share] * worker_count
            and all(worker.bookable for worker in response.workers)
            and all(sidecar.read_exported_capacity() == share for sidecar in self.sidecars)
        )

    def wait_for_convergence(self):
        wait_until(self.has_converged, lambda: f"equal shares:\n{self.list_workers()}\n{self.registry.get_output()}")


def test_invariants_hold_under_overlapping_faults(k8s, database, request):
    postgres = request.getfixturevalue("postgres") if database.startswith("postgresql") else None
    scenario = ChaosScenario(k8s, database, postgres)
    fault_counts = Counter()
    faults = scenario.generate_faults()
    try:
        while fault_counts.total() < FAULT_COUNT:
            inject_fault, target = next(faults)
            scenario.recover_targets(target)
            scenario.active_faults[target] = inject_fault(target)
            fault_counts[inject_fault.__name__] += 1
            if "api" not in scenario.active_faults:
                scenario.change_pods()
            scenario.check_invariants()
            scenario.recover_targets(*[target for target in scenario.active_faults if scenario.random.random() < 0.4])
            if fault_counts.total() % 7 == 0:
                scenario.recover_targets(*scenario.active_faults)
                scenario.wait_for_convergence()
            scenario.check_invariants()
    finally:
        scenario.recover_targets(*scenario.active_faults)
    scenario.wait_for_convergence()
    scenario.check_invariants()
    assert set(scenario.sidecars) <= scenario.started_sidecars
    assert all("Traceback" not in log.read_text() for log in k8s.directory.glob("*/*.err"))
    print(f"{fault_counts.total()} faults: {dict(fault_counts)}")
    print(f"{len(scenario.started_sidecars)} workers started; {scenario.checked_list_count} lists checked")
