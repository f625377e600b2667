"""The early connection: the first WatchNode request, sent before the rest of the sidecar is imported.

The TLS handshake, the registry's token review and the node view then overlap with the imports.
"""

import asyncio
import os

import grpc
from msgspec import Struct

from capacity_agent.core.model.decision import Policy
from capacity_agent.core.model.identity import Identity, SidecarInstance
from capacity_agent.system.worker_environment import PodEnvironment, WorkerEnvironment
from capacity_agent.wire import registration_requests
from capacity_agent.wire.transport import Endpoint
from capacity_agent.wire.v1 import registry_pb2 as pb
from capacity_agent.wire.v1.registry_pb2_grpc import RegistryServiceStub


class EarlyConnection(Struct, frozen=True):
    """A channel that is connecting to the first address, and optionally an open WatchNode stream with its run."""

    channel: grpc.aio.Channel
    stream: grpc.aio.UnaryStreamCall[pb.WatchNodeRequest, pb.WatchNodeResponse] | None = None
    run: SidecarInstance | None = None


async def start_early_watch(
    channel: grpc.aio.Channel,
    *,
    endpoint: Endpoint,
    environment: WorkerEnvironment,
    policy: Policy,
    state_directory: str,
) -> EarlyConnection:
    """Return `channel`, with an open WatchNode stream if this is the first run in a pod.

    A later run must first load its checkpoint. Outside Kubernetes, the request reduces the shares of other workers,
    so it is sent only after all validation.
    """
    has_checkpoint = os.path.isdir(state_directory) and bool(os.listdir(state_directory))
    if has_checkpoint or not isinstance(environment, PodEnvironment):
        return EarlyConnection(channel)
    identity, _ = environment.read()
    run = create_run()
    request = build_watch_request(identity, run, policy)
    stream = RegistryServiceStub(channel).WatchNode(request, metadata=endpoint.get_metadata())
    await asyncio.sleep(0)  # Lets the call's task pass the request to gRPC's threads.
    return EarlyConnection(channel, stream=stream, run=run)


def create_run() -> SidecarInstance:
    """Return a run with a random ID."""
    return SidecarInstance(os.urandom(12).hex())


def build_watch_request(
    identity: Identity, run: SidecarInstance, policy: Policy, *, running: bool = False, holding: bool = False
) -> pb.WatchNodeRequest:
    """Return a WatchNode request. `running`: the worker was admitted. `holding`: it has a fixed share."""
    return pb.WatchNodeRequest(
        identity=registration_requests.encode_identity(identity),
        run=registration_requests.encode_instance(run),
        policy=registration_requests.encode_policy(policy),
        running=running,
        holding=holding,
    )
