"""A raw gRPC client, for calls that a worker's own code could make."""

import grpc

from capacity_agent.wire import registration_requests
from capacity_agent.wire.v1 import admission_pb2, admission_pb2_grpc, decision_pb2, registry_pb2, registry_pb2_grpc


def get_call_status(call, *args):
    """Call `call`, and return the name of its status code and its details."""
    try:
        call(*args)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    return "OK", ""


class GrpcClient:
    """Calls both services on `channel`, with the bearer `token` if set."""

    def __init__(self, channel, token=None):
        self.metadata = [("authorization", f"Bearer {token}")] if token else []
        self.registry = registry_pb2_grpc.RegistryServiceStub(channel)
        self.admission = admission_pb2_grpc.AdmissionServiceStub(channel)

    def watch(self, identity, instance_id="run"):
        request = registry_pb2.WatchNodeRequest(
            identity=registration_requests.encode_identity(identity), run={"id": instance_id}
        )
        return self.registry.WatchNode(request, timeout=60, metadata=self.metadata)

    def get_first_response(self, identity):
        """Return the first response of WatchNode."""
        return next(self.watch(identity))

    def register(self, identity, cpu=1, memory=1, *, source="SOURCE_NODE_SHARE", fixed=False, **fields):
        cpu, memory = ({"value": value, "source": source, "fixed": fixed} for value in (cpu, memory))
        decision = decision_pb2.Decision(outcome="OUTCOME_REGISTER", cpu=cpu, memory=memory)
        fields = {"run": {"id": "run"}, "decision": decision} | fields
        request = registry_pb2.RegisterRequest(identity=registration_requests.encode_identity(identity), **fields)
        return self.registry.Register(request, timeout=60, metadata=self.metadata)

    def deregister(self, identity, **run):
        request = registry_pb2.DeregisterRequest(
            identity=registration_requests.encode_identity(identity), run={"id": "run"} | run
        )
        return self.registry.Deregister(request, timeout=60, metadata=self.metadata)

    def get_worker_status_codes(self, identity):
        """Return the set of status codes of WatchNode, Register and Deregister."""
        return {
            get_call_status(call, identity)[0] for call in (self.get_first_response, self.register, self.deregister)
        }

    def get_operator_status_codes(self):
        """Return the status codes of ListWorkers, WatchWorkers, Book and Release."""
        stub = self.admission
        options = {"timeout": 60, "metadata": self.metadata}
        calls = (
            lambda: stub.ListWorkers(admission_pb2.ListWorkersRequest(), **options),
            lambda: next(stub.WatchWorkers(admission_pb2.WatchWorkersRequest(), **options)),
            lambda: stub.Book(admission_pb2.BookRequest(id="job", cpu="1m", memory="1"), **options),
            lambda: stub.Release(admission_pb2.ReleaseRequest(id="job"), **options),
        )
        return [get_call_status(call)[0] for call in calls]
