"""Serves the registry's TLS certificate, and reloads it when it changes."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from capacity_agent.core.errors import InputError
from capacity_agent.system.files import read_pem
from capacity_agent.telemetry.log import Log

_RELOAD_INTERVAL_SECONDS = 1
_WARNING_INTERVAL_SECONDS = 3600


class _TlsPems(NamedTuple):
    certificate: bytes
    key: bytes
    client_ca: bytes | None


class CertificateWatcher:
    """`cert`, `key` and `client_ca` are paths. If `get_key` is given, it returns the key, and `key` is not read."""

    def __init__(
        self, *, cert: str, key: str, client_ca: str, log: Log, get_key: Callable[[], bytes] | None = None
    ) -> None:
        self._certificate_path = cert
        self._key_source = "the Secret's tls.key" if get_key else key
        self._get_key = get_key or (lambda: read_pem(key, "--tls-key"))
        self._client_ca_path = client_ca
        self._log = log
        self._load_pems(self._read_pems())

    def build_credentials(self) -> grpc.ServerCredentials:
        """Return server credentials that use the latest certificate for each handshake."""
        served_configuration = self._configuration

        def fetch_configuration() -> grpc.ServerCertificateConfiguration | None:
            """Return None if nothing has changed. gRPC calls this on its own thread."""
            nonlocal served_configuration
            latest_configuration = self._configuration
            if latest_configuration is served_configuration:
                return None
            served_configuration = latest_configuration
            return latest_configuration

        return grpc.dynamic_ssl_server_credentials(
            served_configuration,
            fetch_configuration,  # type: ignore[arg-type]
            require_client_authentication=bool(self._client_ca_path),
        )

    async def run(self) -> None:
        """Reload the certificate periodically until cancelled."""
        while True:
            await asyncio.sleep(_RELOAD_INTERVAL_SECONDS)
            self._reload_pems()

    def _reload_pems(self) -> None:
        """Keep the last valid certificate while the files are invalid or only partly replaced."""
        try:
            pems = self._read_pems()
            if pems != self._pems:
                self._load_pems(pems)
                self._log.write_event("INFO", "registry.certificate", f"now serving the new {self._certificate_path}")
        except InputError as error:
            if self._log.should_log(str(error), _WARNING_INTERVAL_SECONDS):
                self._log.write_event("WARNING", "registry.certificate", f"still serving the old certificate: {error}")

    def _read_pems(self) -> _TlsPems:
        client_ca = read_pem(self._client_ca_path, "--client-ca") if self._client_ca_path else None
        certificate = read_pem(self._certificate_path, "--tls-cert")
        return _TlsPems(certificate=certificate, key=self._get_key(), client_ca=client_ca)

    def _load_pems(self, pems: _TlsPems) -> None:
        try:
            chain = x509.load_pem_x509_certificates(pems.certificate)
            key = load_pem_private_key(pems.key, password=None)
            is_matching_key = chain[0].public_key() == key.public_key()
            if pems.client_ca:
                x509.load_pem_x509_certificates(pems.client_ca)
        except ValueError, TypeError, UnsupportedAlgorithm:
            raise InputError(
                f"{self._certificate_path}, {self._key_source} or --client-ca is damaged, or the key is encrypted"
            ) from None
        if not is_matching_key:
            raise InputError(
                f"{self._key_source} is not the key of {self._certificate_path}; check --tls-cert and --tls-key"
            )
        self.expires_at = min(certificate.not_valid_after_utc for certificate in chain).timestamp()
        self._pems = pems
        self._configuration = grpc.ssl_server_certificate_configuration([(pems.key, pems.certificate)], pems.client_ca)
