"""Inline certificates and keys authenticate the client without being written to a file."""

import asyncio
import base64
import json
import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from ssl import CERT_OPTIONAL, Purpose, create_default_context

import jwt
import pytest

from capacity_agent.kube.client import client_config
from capacity_agent.kube.client.anonymous_files import open_pipe_path
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.errors import FailedError
from tests.support.certificates import CertificateAuthority
from tests.support.processes import COMMAND, build_clean_environment


class RecordingHandler(BaseHTTPRequestHandler):
    """Serves OIDC discovery and token refresh, and records the credentials of all other requests."""

    def do_GET(self):
        if self.path == "/.well-known/openid-configuration":
            self.send_json({"token_endpoint": f"{self.server.url}/token"})
        elif self.path == "/redirect":
            self.send_response(302)
            self.send_header("Location", "/target")
            self.end_headers()
        else:
            certificate = self.connection.getpeercert()
            common_name = certificate["subject"][0][0][1] if certificate else None
            self.server.credentials.append(common_name or self.headers["Authorization"])
            self.server.on_request()
            self.send_json({})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_json({"access_token": "a", "token_type": "Bearer", "id_token": "refreshed", "refresh_token": "r"})

    def send_json(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path):
    with HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        server.authority = CertificateAuthority(tmp_path)
        context = create_default_context(Purpose.CLIENT_AUTH, cafile=server.authority.cert)
        context.verify_mode = CERT_OPTIONAL
        context.load_cert_chain(*server.authority.issue_certificate("server"))
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"https://127.0.0.1:{server.server_port}"
        server.credentials = []
        server.on_request = lambda: None
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def encode_file(path):
    return base64.b64encode(path.read_bytes()).decode()


def build_inline_user(server):
    certificate, key = server.authority.issue_certificate("alice")
    return {"client-certificate-data": encode_file(certificate), "client-key-data": encode_file(key)}


def build_exec_user(server):
    certificate, key = server.authority.issue_certificate("alice")
    api_version = "client.authentication.k8s.io/v1"
    status = {"clientCertificateData": certificate.read_text(), "clientKeyData": key.read_text()}
    output = json.dumps({"apiVersion": api_version, "status": status})
    return {"exec": {"apiVersion": api_version, "command": "printf", "args": ["%s", output]}}


def build_oidc_user(server):
    provider_config = {
        "id-token": jwt.encode({"exp": int(time.time()) - 60}, key=None, algorithm="none"),
        "refresh-token": "r",
        "client-id": "client",
        "client-secret": "secret",
        "idp-issuer-url": server.url,
        "idp-certificate-authority-data": encode_file(server.authority.cert),
    }
    return {"auth-provider": {"name": "oidc", "config": provider_config}}


def write_kubeconfig(directory, server, user):
    cluster = {"server": server.url, "certificate-authority-data": encode_file(server.authority.cert)}
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    path = directory / "kubeconfig"
    path.write_text(json.dumps(kubeconfig))
    return str(path)


@contextmanager
def assert_no_descriptor_leak():
    descriptors = set(os.listdir("/dev/fd"))
    yield
    assert set(os.listdir("/dev/fd")) <= descriptors


@pytest.mark.parametrize(
    ("build_user", "expected_credential"),
    [(build_inline_user, "alice"), (build_exec_user, "alice"), (build_oidc_user, "Bearer refreshed")],
)
def test_audit_killed_during_request_leaves_no_temporary_file(server, tmp_path, build_user, expected_credential):
    kubeconfig = write_kubeconfig(tmp_path, server, build_user(server))
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    server.on_request = lambda: process.kill()
    process = subprocess.Popen(
        [COMMAND, "audit", "--kubeconfig", kubeconfig],
        env=build_clean_environment(TMPDIR=temporary_directory),
    )

    assert process.wait() == -signal.SIGKILL
    assert server.credentials == [expected_credential]
    assert list(temporary_directory.iterdir()) == []


def test_reload_closes_replaced_clients(server, tmp_path, monkeypatch):
    monkeypatch.setattr(client_config, "_RELOAD_INTERVAL_SECONDS", 0)
    api = KubeClient(write_kubeconfig(tmp_path, server, build_inline_user(server)))
    sessions = []

    async def send_request(client):
        result = await client.call_api("GET", f"{server.url}/version")
        sessions.append(client.rest_client.pool_manager)
        return result.response

    async def send_requests():
        async with api:
            await asyncio.gather(api.call(send_request), api.call(send_request))
            await api.call(send_request)

    asyncio.run(send_requests())
    asyncio.run(send_requests())

    assert server.credentials == ["alice"] * 6
    assert [session.closed for session in sessions] == [True] * 6


def test_redirect_is_not_followed(server, tmp_path):
    async def send_request():
        async with KubeClient(write_kubeconfig(tmp_path, server, {"token": "secret"})) as api:
            await api.send("GET", "/redirect")

    with pytest.raises(FailedError, match="302"):
        asyncio.run(send_request())
    assert server.credentials == []


@pytest.mark.parametrize("read_size", [0, 10, 1 << 20])
def test_pipe_larger_than_its_buffer_is_readable_and_closed(read_size):
    content = os.urandom(1 << 20)
    with assert_no_descriptor_leak(), open_pipe_path(content) as path, open(path, "rb") as file:
        assert file.read(read_size) == content[:read_size]
