"""Credentials in files, and their rotation with no restart."""

import grpc

from tests.registry.grpc_client import GrpcClient
from tests.support.builders import write_files
from tests.support.certificates import CertificateAuthority
from tests.support.environment import DIRECT_CHANNEL_OPTIONS
from tests.support.processes import wait_until
from tests.support.simulated_sidecar import build_host_identity

WORKER = build_host_identity("machine", "other")


def test_token_files_separate_roles_and_rotate(host):
    tokens = write_files(host.directory, {"worker": "first\n", "operator": "admin"})
    registry = host.start_registry(
        "--worker-token-file", tokens / "worker", "--operator-token-file", tokens / "operator", tls=True
    )
    sidecar = host.start_sidecar(registry, "--token-file", tokens / "worker").wait_until_ready()
    write_files(tokens, {"worker": "second"})
    with registry.open_channel() as channel:
        assert GrpcClient(channel, "first").get_worker_status_codes(WORKER) == {"UNAUTHENTICATED"}
        assert GrpcClient(channel, "admin").get_worker_status_codes(WORKER) == {"UNAUTHENTICATED"}
        assert GrpcClient(channel, "second").get_operator_status_codes() == ["PERMISSION_DENIED"] * 4
        assert GrpcClient(channel, "admin").get_operator_status_codes() == ["OK"] * 4
    host.start_sidecar(registry, "--token-file", tokens / "worker")
    sidecar.wait_for_capacity(4000)
    assert registry.run_cli("status").returncode == 77


def test_client_certificate_owns_registration(host):
    client_authority = CertificateAuthority(host.directory, "client_authority")
    registry = host.start_registry("--client-ca", client_authority.cert, "--operator-name", "admin", tls=True)
    cert, key = client_authority.issue_certificate("alice")
    alice = host.start_sidecar(registry, "--client-cert", cert, "--client-key", key).wait_until_ready()

    def create_client(authority, name):
        cert, key = (path.read_bytes() for path in authority.issue_certificate(name))
        credentials = grpc.ssl_channel_credentials(registry.authority.cert.read_bytes(), key, cert)
        return GrpcClient(
            host.exit_stack.enter_context(grpc.secure_channel(registry.address, credentials, DIRECT_CHANNEL_OPTIONS))
        )

    assert create_client(client_authority, "bob").get_worker_status_codes(
        build_host_identity("machine", alice.name)
    ) == {"PERMISSION_DENIED"}
    assert create_client(client_authority, "bob").get_operator_status_codes() == ["PERMISSION_DENIED"] * 4
    assert create_client(client_authority, "admin").get_operator_status_codes() == ["OK"] * 4
    assert (
        create_client(CertificateAuthority(host.directory, "untrusted"), "admin").get_operator_status_codes()
        == ["UNAVAILABLE"] * 4
    )


def test_server_and_sidecar_reload_rotated_ca(host):
    registry = host.start_registry(tls=True)
    proxy = host.start_proxy(registry.port)
    sidecar = host.start_sidecar(registry, "--registry", proxy.address).wait_until_ready()
    (registry.directory / "server.key").write_text("half written")
    assert "still serving the old" in registry.wait_for_record("registry.certificate")["message"]
    assert registry.run_cli("status").returncode == 0

    CertificateAuthority(registry.directory).issue_certificate("server")
    wait_until(lambda: "now serving the new" in registry.get_output())
    proxy.disconnect()
    proxy.restore_connection()
    host.start_sidecar(registry)
    sidecar.wait_for_capacity(4000)


def test_sidecar_rejects_untrusted_registry(host):
    registry = host.start_registry(tls=True)
    sidecar = host.start_sidecar(registry, "--tls-ca", CertificateAuthority(host.directory, "other").cert)
    sidecar.wait_for_waiting_record("handshake")
    assert not registry.list_workers()
