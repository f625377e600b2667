"""Checks received spans against the pinned opentelemetry-semantic-conventions."""

import pkgutil
from importlib import import_module

import grpc
from opentelemetry.semconv import attributes
from opentelemetry.semconv.attributes import error_attributes, rpc_attributes, server_attributes

from capacity_agent.wire.v1 import admission_pb2, registry_pb2

_MODULES = [import_module(f"{attributes.__name__}.{info.name}") for info in pkgutil.iter_modules(attributes.__path__)]
# Deprecated and incubating names are in another package.
STABLE_NAMES = {value for module in _MODULES for name, value in vars(module).items() if name.isupper()}
_METHODS = {
    f"{service.full_name}/{method.name}"
    for module in (admission_pb2, registry_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def assert_follows_conventions(spans):
    """Check that each attribute outside `capacity.` is stable, and that errors and calls have the required ones."""
    for span in spans:
        names = {name for name in span.attributes | span.resource if not name.startswith("capacity.")}
        assert names <= STABLE_NAMES, span
        assert (error_attributes.ERROR_TYPE in span.attributes) == (span.error is not None), span
        if span.name.startswith("capacity.v1."):
            _assert_follows_rpc_conventions(span)


def _assert_follows_rpc_conventions(span):
    assert span.name in _METHODS
    assert span.attributes[rpc_attributes.RPC_METHOD] == span.name
    assert span.attributes[rpc_attributes.RPC_SYSTEM_NAME] == rpc_attributes.RpcSystemNameValues.GRPC.value
    assert span.attributes[rpc_attributes.RPC_STATUS_CODE] in grpc.StatusCode.__members__
    if span.is_client:
        assert span.attributes[server_attributes.SERVER_ADDRESS]
        assert isinstance(span.attributes[server_attributes.SERVER_PORT], int)
