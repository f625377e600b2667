"""Renews the registry's certificate in a Secret that all replicas share.

Each replica writes the certificate and the CA bundle to files. Private keys stay in memory.
"""

import asyncio
import os
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

import msgspec

from capacity_agent.core.errors import CapacityError, InputError, UnavailableError
from capacity_agent.kube.client.api_client import APPLY, KubeClient
from capacity_agent.kube.client.errors import ApiError, NotFoundError
from capacity_agent.registry.auth.certificate_authority import renew_certificates
from capacity_agent.registry.settings import Settings
from capacity_agent.telemetry.log import Log

_CHECK_INTERVAL_SECONDS = 10
_RETRY_INTERVAL_SECONDS = 1
_WARNING_INTERVAL_SECONDS = 300
_REQUIRED_KEYS = ("tls.crt", "tls.key", "ca.crt")


class _Metadata(msgspec.Struct, rename="camel"):
    resource_version: str = ""


class _Secret(msgspec.Struct):
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    type: str = "kubernetes.io/tls"
    data: dict[str, bytes] = {}


class TlsSecret:
    """Keeps the Secret that --tls-secret names current, and this replica in sync with it."""

    def __init__(self, api: KubeClient, settings: Settings, log: Log) -> None:
        cluster = settings.cluster
        assert cluster is not None
        self._api = api
        self._log = log
        self._description = f"the Secret {cluster.tls_secret}"
        self._namespace, self._name = cluster.tls_secret.split("/")
        self._api_path = f"/api/v1/namespaces/{self._namespace}/secrets/{self._name}"
        self._lifetime = timedelta(seconds=cluster.tls_lifetime)
        self._output_paths = {"tls.crt": settings.tls_cert, "ca.crt": cluster.publish_ca}
        self._loaded_data: Mapping[str, bytes] = {}

    def get_server_key(self) -> bytes:
        """Return the PEM key of the certificate that was written last. Valid after `obtain`."""
        return self._loaded_data["tls.key"]

    async def obtain(self) -> None:
        """Load the first certificate. Retries while the API server is unreachable, and raises InputError otherwise."""
        while not self._loaded_data:
            try:
                await self._sync_secret()
            except CapacityError as error:
                if not self._loaded_data and not isinstance(error, UnavailableError):
                    raise InputError(f"cannot get a certificate from {self._description}: {error}") from None
                self._log_sync_failure(error)
                await asyncio.sleep(_RETRY_INTERVAL_SECONDS)

    async def run(self) -> None:
        """Reload and renew the Secret periodically until cancelled."""
        while True:
            await asyncio.sleep(min(_CHECK_INTERVAL_SECONDS, self._lifetime.total_seconds() / 12))
            try:
                await self._sync_secret()
            except CapacityError as error:
                self._log_sync_failure(error)

    async def _sync_secret(self) -> None:
        try:
            secret = msgspec.json.decode(await self._api.send("GET", self._api_path), type=_Secret)
        except NotFoundError:
            secret = _Secret()
        if secret.data:
            self._load_data(secret.data)
            if not secret.data.get("ca.key"):
                return  # Another issuer, such as cert-manager, renews this Secret.
        data = renew_certificates(
            files=secret.data, namespace=self._namespace, now=datetime.now(UTC), lifetime=self._lifetime
        )
        if data != secret.data and await self._apply_secret(data, secret):
            self._load_data(data)
            renewed_parts = "certificate" if data["ca.key"] == secret.data.get("ca.key") else "CA and certificate"
            self._log.write_event("INFO", "registry.certificate", f"put a new {renewed_parts} in {self._description}")

    async def _apply_secret(self, data: Mapping[str, bytes], previous: _Secret) -> bool:
        """Write `data` to the Secret. Return False if another replica wrote first."""
        metadata: dict[str, object] = {"name": self._name, "labels": {"app.kubernetes.io/name": "capacity-agent"}}
        body = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": previous.type, "data": data}
        if resource_version := previous.metadata.resource_version:
            metadata["resourceVersion"] = resource_version
            query = "fieldManager=capacity-agent&force=true"
        else:
            # RBAC cannot restrict a POST to one name. An apply by a new field manager conflicts if the Secret exists.
            query = f"fieldManager=capacity-agent-{secrets.token_hex(4)}"
        try:
            await self._api.send(method="PATCH", path=f"{self._api_path}?{query}", body=body, content_type=APPLY)
        except ApiError as error:
            if error.status != 409:
                raise
            return False
        return True

    def _load_data(self, data: Mapping[str, bytes]) -> None:
        if data == self._loaded_data:
            return
        missing_keys = [name for name in _REQUIRED_KEYS if not data.get(name)]
        if missing_keys:
            raise InputError(
                f"it has no {' or '.join(missing_keys)}; add that, or delete the Secret to get the registry's own"
            )
        for name, path in self._output_paths.items():
            try:
                with open(f"{path}.new", "wb") as file:
                    os.fchmod(file.fileno(), 0o600)
                    file.write(data[name])
                os.replace(file.name, path)
            except OSError as error:
                raise InputError(
                    f"cannot write {path}: {error.strerror}; --tls-secret needs a writable directory"
                ) from None
        self._loaded_data = data

    def _log_sync_failure(self, error: CapacityError) -> None:
        if self._log.should_log(self._description, _WARNING_INTERVAL_SECONDS):
            self._log.write_event(
                "WARNING", "registry.certificate", f"cannot read or renew {self._description}: {error}"
            )
