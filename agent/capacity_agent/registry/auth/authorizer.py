"""Authenticates and authorizes callers outside Kubernetes."""

import hmac
from collections.abc import Mapping
from typing import Any

import grpc
from msgspec import Struct

from capacity_agent.core.errors import InputError, PermissionDeniedError, UnavailableError
from capacity_agent.core.model.identity import Identity
from capacity_agent.system.files import read_token

Context = grpc.aio.ServicerContext[Any, Any]


class Call(Struct):
    """An incoming gRPC call."""

    context: Context
    metadata: Mapping[str, str]

    @property
    def token(self) -> str:
        """The bearer token, or "" if the call has none."""
        scheme, _, token = self.metadata.get("authorization", "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" else ""


class Authorizer:
    """Denies every call. Subclasses override the checks for the calls that they allow."""

    async def authorize_worker(self, call: Call, identity: Identity) -> str:
        """Authorize the caller as the worker `identity`. Return its certificate's common name, if it has one."""
        raise PermissionDeniedError("this registry accepts no workers")

    async def authorize_operator(self, call: Call, verb: str, resource: str) -> str:
        """Authorize the caller for `verb` on `resource`, and return its user name."""
        raise PermissionDeniedError(f"nobody may {verb} {resource} on this registry")


class LoopbackAuthorizer(Authorizer):
    """Allows every call. Used only by a registry that has no credentials and listens on loopback."""

    async def authorize_worker(self, call: Call, identity: Identity) -> str:
        """Accept the worker: only processes on this machine can connect."""
        return ""

    async def authorize_operator(self, call: Call, verb: str, resource: str) -> str:
        """Accept the operator: only processes on this machine can connect."""
        return "anonymous"


class FileAuthorizer(Authorizer):
    """Authenticates by client certificate, or by token files, which are read on each call to support rotation."""

    def __init__(self, worker_token: str, operator_token: str, operator_names: tuple[str, ...]) -> None:
        self._worker_token_path = worker_token
        self._operator_token_path = operator_token
        self._operator_names = operator_names
        paths_by_flag = {"--worker-token-file": worker_token, "--operator-token-file": operator_token}
        tokens = [read_token(path, flag) for flag, path in paths_by_flag.items() if path]
        if len(set(tokens)) < len(tokens):
            raise InputError("--worker-token-file and --operator-token-file hold the same token; give each its own")

    async def authorize_worker(self, call: Call, identity: Identity) -> str:
        """Check the worker's token or client certificate, and return the credential's name."""
        common_name = _get_common_name(call)
        is_worker = _has_token(call, self._worker_token_path) if self._worker_token_path else bool(common_name)
        if is_worker:
            return common_name
        raise PermissionDeniedError(
            "not a worker's credential; check --token-file or --client-cert", authenticated=False
        )

    async def authorize_operator(self, call: Call, verb: str, resource: str) -> str:
        """Check the operator's token or client certificate, and return the caller's name."""
        common_name = _get_common_name(call)
        if common_name in self._operator_names or _has_token(call, self._operator_token_path):
            return common_name or "operator"
        raise PermissionDeniedError(
            f"to {verb} {resource}, use the registry's --operator-token-file or a certificate named by --operator-name",
            authenticated=bool(common_name) or _has_token(call, self._worker_token_path),
        )


def _has_token(call: Call, token_path: str) -> bool:
    if not token_path:
        return False
    try:
        expected_token = read_token(token_path, "its token files")
    except InputError:
        raise UnavailableError("the registry cannot read its own token file") from None
    return hmac.compare_digest(call.token.encode(), expected_token.encode())


def _get_common_name(call: Call) -> str:
    names = call.context.auth_context().get("x509_common_name", ())
    return next((name.decode(errors="replace") for name in names), "")
