"""A seeded simulation of the real registry and sidecar logic, with a simulated network and database."""

import random
from contextlib import nullcontext, suppress

import msgspec
from msgspec.structs import replace

from capacity_agent.core.errors import CapacityError, UnavailableError
from capacity_agent.core.model.decision import CgroupLimit, ObservedResources, OnUnlimited, Outcome, Policy
from capacity_agent.core.model.identity import Identity
from capacity_agent.core.model.node_view import Source
from capacity_agent.core.model.nodes import Node
from capacity_agent.core.resources.amounts import ResourcePair
from capacity_agent.registry.rpc.node_view_stream import NodeViewStream
from capacity_agent.registry.state import registration_operations
from capacity_agent.registry.state.cluster_cache import ClusterCache
from capacity_agent.registry.state.registration import Registration, Stream
from capacity_agent.registry.storage.journal import Journal
from capacity_agent.sidecar.session import Mode, Session
from capacity_agent.wire import registration_requests
from capacity_agent.wire.decisions import encode_amounts
from capacity_agent.wire.v1.registry_pb2 import RegisterResponse, WatchNodeResponse
from tests.core.decision_helpers import read_pod
from tests.support import builders
from tests.support.cluster_cache import populate_cluster_cache

NODES = ("node-a", "node-b")
POLICIES = [Policy()] * 4 + [
    Policy(workers_per_node=3),
    Policy(workers_per_node=2, fixed=True),
    Policy(ResourcePair(OnUnlimited.REQUEST, OnUnlimited.DIVIDE)),
    Policy(ResourcePair(OnUnlimited.REFUSE, OnUnlimited.REFUSE)),
]


class PodSpec(msgspec.Struct, frozen=True):
    """A pod's CPU request and limit in millicores, which the checks read instead of the code under test."""

    name: str
    node: str
    worker: bool
    request: int
    limit: int
    terminating: bool = False

    def build_pod(self):
        item = builders.build_pod(
            self.name,
            self.node,
            worker=self.worker,
            requests={"cpu": f"{self.request}m"},
            limits={"cpu": f"{self.limit}m"},
        )
        item["metadata"] |= {"uid": self.name, "deletionTimestamp": "soon" if self.terminating else None}
        return read_pod(item)


class Sidecar:
    """A sidecar's session, and its stream while it is connected."""

    def __init__(self, pod_spec, policy, saved_decision=None):
        identity = Identity(node=pod_spec.node, name=pod_spec.name, namespace="default", uid=pod_spec.name)
        self.policy = policy
        self.session = Session(identity, ObservedResources(), Mode(policy), saved_decision=saved_decision)
        self.stream = None
        self.view_stream = None


class Simulation:
    """Applies random events. `check_call(simulation, request)` is a context manager around each Register call."""

    def __init__(self, seed, check_call=lambda simulation, request: nullcontext()):
        self.random = random.Random(seed)
        self.check_call = check_call
        # The cluster's actual state.
        self.pod_specs = {}
        self.node_cpu = dict.fromkeys(NODES, 8000)
        # The state that the watches have delivered.
        self.watched_pod_specs = {}
        self.watched_node_cpu = {}
        self.database = {}
        self.sidecars = {}
        self.sent_requests = []
        self.pod_count = 0
        self.now = 0
        self.restart_registry()
        self.sync()

    def step(self):
        events = (
            [self.run_sidecar] * 8
            + [self.add_pod] * 3
            + [self.sync] * 4
            + [self.redeliver_request, self.send_forged_request] * 2
        )
        events += [self.change_pod, self.change_pod, self.change_node, self.change_cgroup, self.restart_sidecar]
        events += [self.stop_sidecar, self.break_stream, self.fail_watch, self.restart_registry]
        self.now += self.random.choice([0, 1, 5])
        self.random.choice(events)()

    def choose_value(self, mapping):
        return self.random.choice(list(mapping.values())) if mapping else None

    def choose_request_and_limit(self):
        request = self.random.choice([0, 0, 0, 500, 3000])
        return request, self.random.choice([0, 0, 0, request + 1000, 9000])

    def add_pod(self):
        self.pod_count += 1
        name = f"p{self.pod_count}"
        node = self.random.choice(NODES + NODES[:1] * 3)
        is_worker = self.random.random() < 0.75
        request, limit = self.choose_request_and_limit()
        self.pod_specs[name] = PodSpec(name=name, node=node, worker=is_worker, request=request, limit=limit)
        if is_worker and self.random.random() < 0.9:
            self.sidecars[name] = Sidecar(self.pod_specs[name], self.random.choice(POLICIES))

    def change_pod(self):
        pod_spec = self.choose_value(self.pod_specs)
        if pod_spec is None:
            return
        request, limit = self.choose_request_and_limit()
        changes = [replace(pod_spec, request=request, limit=limit), replace(pod_spec, terminating=True), None]
        self.pod_specs[pod_spec.name] = self.random.choice(changes)
        if self.pod_specs[pod_spec.name] is None:
            del self.pod_specs[pod_spec.name]
            self.disconnect(self.sidecars.pop(pod_spec.name, None))

    def change_node(self):
        self.node_cpu[self.random.choice(NODES)] = self.random.choice([1500, 4000, 8000, 8001])

    def change_cgroup(self):
        if sidecar := self.choose_value(self.sidecars):
            cpu = CgroupLimit(self.random.choice([None, "max", 300, 6000]))
            observed = ObservedResources(cgroup=ResourcePair(cpu, CgroupLimit("max")))
            sidecar.session.update_inputs(sidecar.session.identity, observed)

    def sync(self):
        """Deliver the cluster's state to the registry."""
        self.watched_pod_specs = dict(self.pod_specs)
        self.watched_node_cpu = dict(self.node_cpu)
        self.cluster_cache.end_outage()
        nodes = {name: Node(name, ResourcePair(cpu, 2**34)) for name, cpu in self.node_cpu.items()}
        populate_cluster_cache(
            self.cluster_cache, nodes, {name: pod_spec.build_pod() for name, pod_spec in self.pod_specs.items()}
        )
        if not self.cluster_cache.synced:
            self.cluster_cache.mark_synced()
        self.cluster_cache.remove_departed_workers()
        self.commit()

    def evaluate_namespaces(self):
        """Update the stale slot counts. A worker takes no fixed share until its namespace is evaluated."""
        list(self.cluster_cache.update_slot_counts())

    def fail_watch(self):
        self.cluster_cache.begin_outage("the watch is down")

    def restart_registry(self):
        self.journal = Journal()
        self.cluster_cache = ClusterCache(
            journal=self.journal, in_cluster=True, grace_seconds=0, clock=lambda: self.now
        )
        self.cluster_cache.load_registrations(
            msgspec.json.decode(row, type=Registration) for row in self.database.values()
        )
        for sidecar in self.sidecars.values():
            sidecar.stream = None

    def commit(self, fail_commit=False):
        changes = self.journal.take_pending()
        if fail_commit and changes:
            self.journal.roll_back_batch(changes)
            raise UnavailableError("the disk is full")
        for change in changes:
            self.database.pop(change.key, None)
            if change.value:
                self.database[change.key] = msgspec.json.encode(change.value)

    def disconnect(self, sidecar):
        if sidecar and sidecar.stream:
            self.cluster_cache.remove_stream(sidecar.stream)
            sidecar.stream = None

    def break_stream(self):
        self.disconnect(self.choose_value(self.sidecars))

    def restart_sidecar(self, sidecar=None):
        sidecar = sidecar or self.choose_value(self.sidecars)
        if sidecar is None:
            return
        self.disconnect(sidecar)
        name = sidecar.session.identity.name
        decision = sidecar.session.current_decision
        has_checkpoint = decision and decision.outcome is Outcome.REGISTER and self.random.random() < 0.7
        self.sidecars[name] = Sidecar(self.pod_specs[name], sidecar.policy, decision if has_checkpoint else None)

    def stop_sidecar(self):
        if sidecar := self.choose_value(self.sidecars):
            with suppress(CapacityError):
                registration_operations.deregister_worker(
                    cluster_cache=self.cluster_cache,
                    identity=sidecar.session.identity,
                    instance=sidecar.session.instance,
                    owner="",
                )
            self.commit()
            self.restart_sidecar(sidecar)

    def register(self, request, fail_commit=False):
        with self.check_call(self, request):
            message = registration_requests.encode_registration_request(request)
            decoded_request = registration_requests.decode_registration_request(message)
            _, registration = registration_operations.register_worker(self.cluster_cache, decoded_request, "")
            self.commit(fail_commit)
        status = self.cluster_cache.get_status(request.identity.key)
        return RegisterResponse(epoch=registration.epoch, granted=encode_amounts(status.capacity))

    def connect(self, sidecar):
        session = sidecar.session
        session.discard_undelivered_share()
        watch_request = session.build_watch_request()
        stream = Stream(
            identity=session.identity,
            instance=session.instance,
            owner="",
            notify=lambda: None,
            policy=sidecar.policy,
            running=watch_request.running,
            holds_fixed_share=watch_request.holding,
        )
        registration_operations.open_stream(self.cluster_cache, stream)
        sidecar.stream = stream
        sidecar.view_stream = NodeViewStream(self.cluster_cache, stream)

    def send_request(self, session, request, fault_sample):
        """Register `request`. A `fault_sample` below 0.2 delays the call, loses its response or fails its commit."""
        self.sent_requests.append(request)
        if 0.1 < fault_sample < 0.2:
            raise UnavailableError("the call is sent_requests")
        response = self.register(request, fail_commit=fault_sample < 0.05)
        if fault_sample < 0.1:
            raise UnavailableError("the response was lost")
        session.apply_response(request, response)

    def run_sidecar(self, sidecar=None, faults=True):
        """Run one iteration of a sidecar's loop. Return whether it sent a request or failed."""
        sidecar = sidecar or self.choose_value(self.sidecars)
        if sidecar is None:
            return False
        session = sidecar.session
        request = None
        fault_sample = self.random.random() if faults else 0.5
        try:
            if sidecar.stream is None:
                self.connect(sidecar)
            if fault_sample < 0.7:  # Otherwise the slot counts are stale.
                self.evaluate_namespaces()
            if fault_sample < 0.85:  # Otherwise the sidecar decides on a stale view.
                response = sidecar.view_stream.get_next_response()
                if response is not None:
                    session.apply_node_view(WatchNodeResponse.FromString(response.serialize()), sidecar.view_stream)
            request = session.build_request()
            if request:
                self.send_request(session, request, fault_sample)
        except CapacityError as error:
            if request:
                session.handle_registration_failure(request)
            if not isinstance(error, UnavailableError) and self.is_superseded(session):
                self.restart_sidecar(sidecar)
            return True
        return request is not None

    def run_all_sidecars(self):
        """Run one iteration of each sidecar without faults. Return the names of those that were not idle."""
        return [name for name, sidecar in list(self.sidecars.items()) if self.run_sidecar(sidecar, faults=False)]

    def is_superseded(self, session):
        registration = self.cluster_cache.registrations.get(session.identity.key)
        return registration and registration.request.instance.id != session.instance.id

    def redeliver_request(self):
        if self.sent_requests:
            with suppress(CapacityError):
                self.register(self.random.choice(self.sent_requests))

    def send_forged_request(self):
        """Register arbitrary values, as a worker's own code could with its pod's token."""
        valid_requests = [request for request in self.sent_requests if request.decision.outcome is Outcome.REGISTER]
        if not valid_requests:
            return
        request = self.random.choice(valid_requests)
        is_fixed = self.random.random() < 0.3
        cpu, memory = request.decision.resources
        value = self.random.choice([1, 7999, 10**9])
        cpu = replace(cpu, value=value, source=self.random.choice(list(Source)), fixed=is_fixed)
        instance = replace(request.instance, id=f"forged-{self.random.random()}", epoch=None)
        decision = replace(request.decision, resources=ResourcePair(cpu, memory))
        with suppress(CapacityError):
            self.register(replace(request, instance=instance, decision=decision, view_version=None))
