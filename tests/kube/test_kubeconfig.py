"""The client interprets a kubeconfig as kubectl does, or rejects it with the cause."""

import asyncio
import base64
import json
import sys
from contextlib import closing

import pytest
from kubernetes.config import incluster_config

from capacity_agent.core.errors import CapacityError, InputError, PermissionDeniedError
from capacity_agent.kube.client import client_config
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.client_config import ClientConfigLoader
from tests.support.certificates import CertificateAuthority
from tests.support.processes import reserve_port, run_cli

REVIEW_PATH = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
EXEC_API_VERSION = "client.authentication.k8s.io/v1"


def write_kubeconfig(path, cluster, user, *, name="test", current_context=None):
    """Write a kubeconfig whose cluster, user and context are called `name`, and return `path`."""
    config = {
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name if current_context is None else current_context,
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(config))
    return path


def write_plugin(path, code, **fields):
    """Write an exec plugin that runs `code`, and return its kubeconfig user. `code` may call `print_credential`."""
    credential = f"dict(apiVersion='{EXEC_API_VERSION}', kind='ExecCredential', status=status)"
    printer = f"lambda **status: print(json.dumps({credential}))"
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!{sys.executable}\nimport json, os, sys\nprint_credential = {printer}\n{code}\n")
    path.chmod(0o755)
    return {
        "exec": {"apiVersion": EXEC_API_VERSION, "command": str(path), "interactiveMode": "Never", "env": None} | fields
    }


async def review_user(client):
    """Return the user as which the API server authenticates `client`."""
    return json.loads(await client.send("POST", REVIEW_PATH, {}))["status"]["userInfo"]


def get_user_info(paths, request_count=1):
    """Send `request_count` reviews with the kubeconfigs in `paths`, and return the user in the last response."""

    async def send_reviews():
        async with KubeClient(str(paths)) as client:
            return [await review_user(client) for _ in range(request_count)]

    return asyncio.run(send_reviews())[-1]


@pytest.fixture
def cluster(api):
    return {"server": api.url, "certificate-authority": str(api.authority.cert)}


def build_kubeconfig_variants(api, directory):
    """Return the cluster fields and the user of each variant, by name."""
    admin = {"token": api.admin_token}
    service_account_token = api.create_token("default", audience=None)
    (directory / "token").write_text(service_account_token + "\n")
    (directory / "ca.crt").write_bytes(api.authority.cert.read_bytes())
    ca = base64.b64encode(api.authority.cert.read_bytes()).decode()
    info = "spec = json.loads(os.environ['KUBERNETES_EXEC_INFO'])['spec']['cluster']"
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"token": service_account_token}}
    arguments = {
        "command": "./bin/a",
        "args": [service_account_token[:9]],
        "env": [{"name": "REST", "value": service_account_token[9:]}],
    }
    return {
        "as": ({}, admin | {"as": "alice"}),
        "as, in full": (
            {},
            admin | {"as": "al", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"x.io/y": ["1", "2"]}},
        ),
        "relative paths": ({"certificate-authority": "ca.crt"}, {"tokenFile": "token"}),
        "a token and its file": ({}, admin | {"tokenFile": "token"}),
        "inline CA": ({"certificate-authority": None, "certificate-authority-data": ca}, admin),
        "no CA": ({"certificate-authority": "", "insecure-skip-tls-verify": True}, admin),
        "server name": ({"tls-server-name": "localhost", "disable-compression": True}, admin),
        "trailing slash": ({"server": api.url + "/"}, admin),
        "plugin": (
            {},
            write_plugin(directory / "bin/a", "print_credential(token=sys.argv[1] + os.environ['REST'])", **arguments),
        ),
        "plugin that reads the cluster": (
            {"extensions": [extension]},
            write_plugin(
                directory / "bin/b",
                f"{info}\nassert spec['certificate-authority-data'] == '{ca}'\nprint_credential(**spec['config'])",
                provideClusterInfo=True,
            ),
        ),
        "a token before a plugin": ({}, admin | write_plugin(directory / "bin/c", "sys.exit(1)")),
    }


def test_authenticated_user_matches_kubectl(api, cluster, tmp_path):
    for name, (cluster_fields, user) in build_kubeconfig_variants(api, tmp_path).items():
        path = write_kubeconfig(tmp_path / "config", cluster | cluster_fields, user)
        kubectl_result = api.run_kubectl("--kubeconfig", path, "auth", "whoami", "-o", "json")
        assert kubectl_result.returncode == 0, (name, kubectl_result.stderr)
        assert get_user_info(path) == json.loads(kubectl_result.stdout)["status"]["userInfo"], name


def test_first_kubeconfig_takes_precedence(api, cluster, tmp_path):
    admin = {"token": api.admin_token}
    unreachable_cluster = {"server": f"https://127.0.0.1:{reserve_port()}"}
    (tmp_path / "empty").write_text("")
    write_kubeconfig(tmp_path / "a", unreachable_cluster, {}, name="unused", current_context="")
    write_kubeconfig(tmp_path / "b", cluster, admin | {"as": "first"})
    write_kubeconfig(tmp_path / "c", unreachable_cluster, admin | {"as": "second"}, current_context="unused")
    paths = ":".join(str(tmp_path / name) for name in ("missing", "empty", "a", "b", "c"))
    assert get_user_info(paths)["username"] == "first"


def test_reload_ignores_context_switch_and_partial_file(api, cluster, tmp_path):
    loader = ClientConfigLoader(str(write_kubeconfig(tmp_path / "config", cluster, {"token": "t"})), None)
    write_kubeconfig(tmp_path / "config", {"server": f"https://127.0.0.1:{reserve_port()}"}, {}, name="another")
    assert loader.reread().host == api.url
    (tmp_path / "config").write_text("{")
    assert loader.reread().host == api.url


@pytest.mark.parametrize(("expiry", "expected_run_count"), [("2999-01-01T00:00:00Z", 1), ("2001-01-01T00:00:00Z", 4)])
def test_plugin_reruns_only_after_expiry(api, cluster, tmp_path, expiry, expected_run_count):
    code = f"open('{tmp_path}/runs', 'a').write('x')\n"
    code += f"print_credential(token='{api.admin_token}', expirationTimestamp='{expiry}')"
    assert (
        get_user_info(
            write_kubeconfig(tmp_path / "config", cluster, write_plugin(tmp_path / "p", code)), request_count=3
        )["username"]
        == "admin"
    )
    assert len((tmp_path / "runs").read_text()) == expected_run_count


def test_plugin_certificate_validated(cluster, tmp_path):
    cert, key = CertificateAuthority(tmp_path).issue_certificate("me")
    code = f"print_credential(clientCertificateData=open('{cert}').read(), clientKeyData=open('{key}').read())"
    assert ClientConfigLoader(
        str(write_kubeconfig(tmp_path / "config", cluster, write_plugin(tmp_path / "p", code))), None
    ).read()
    CertificateAuthority(tmp_path).issue_certificate("other")[1].replace(key)
    with pytest.raises(InputError, match="client key does not match"):
        ClientConfigLoader(str(tmp_path / "config"), None).read()


@pytest.mark.parametrize(
    ("code", "fields", "expected_error"),
    [
        ("sys.exit('your session has expired')", {}, "exited with 1: your session has expired"),
        ("print('secret')", {}, "printed no ExecCredential"),
        ("print_credential()", {}, "neither a token nor a certificate"),
        ("print_credential(token='secret')", {"apiVersion": EXEC_API_VERSION + "beta1"}, "returned apiVersion"),
        ("", {"command": "no-such-plugin", "installHint": "Run\nbrew install it"}, "Run brew install it"),
        ("", {"interactiveMode": "Always"}, "needs a terminal"),
    ],
)
def test_plugin_failure_names_cause(cluster, tmp_path, code, fields, expected_error):
    with pytest.raises(PermissionDeniedError, match=expected_error) as raised:
        get_user_info(write_kubeconfig(tmp_path / "config", cluster, write_plugin(tmp_path / "p", code, **fields)))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("cluster_fields", "user", "expected_error"),
    [
        ({"proxy-url": "socks5://me:secret@127.0.0.1:PORT"}, {}, "behind a 'socks5' proxy"),
        ({"proxy-url": "http://me:secret@127.0.0.1:PORT"}, {}, "no response from the API server"),
        ({"insecure-skip-tls-verify": True}, {}, "sets both"),
        ({"certificate-authority": "missing"}, {}, "missing"),
        ({"server": ""}, {}, "no cluster that has a server"),
        ({"server": ["secret"]}, {}, "not a valid kubeconfig"),
        ({}, {"auth-provider": {"name": "azure"}}, "auth-provider 'azure' returned no token"),
        ({}, {"as": "a\r\nb"}, "Impersonate-User contains a control character"),
        ({}, {"as-groups": "secret"}, "as-groups"),
        ({}, {"token": "secret\nsecret"}, "Authorization contains a control character"),
        ({}, {"tokenFile": "missing"}, "missing"),
        ({}, {"exec": {"args": ["secret"]}}, "command"),
    ],
)
def test_invalid_kubeconfig_error_names_cause(cluster, tmp_path, cluster_fields, user, expected_error):
    cluster_fields = json.loads(json.dumps(cluster_fields).replace("PORT", str(reserve_port())))
    with pytest.raises(CapacityError, match=expected_error) as raised:
        get_user_info(write_kubeconfig(tmp_path / "config", cluster | cluster_fields, user))
    assert "secret" not in str(raised.value)


def test_proxy_selection_and_token_use(tmp_path, monkeypatch):
    """Only the client configuration is loaded. No request is sent."""

    def get_proxy_and_token_use(server, **cluster):
        path = write_kubeconfig(tmp_path / "config", {"server": server} | cluster, {"token": "t"})
        configuration = ClientConfigLoader(str(path), None).read().client.configuration
        return configuration.proxy, "BearerToken" in configuration.api_key

    monkeypatch.setenv("HTTPS_PROXY", "s.invalid:1")
    monkeypatch.setenv("HTTP_PROXY", "http://p.invalid")
    monkeypatch.setenv("NO_PROXY", ".in.invalid")
    assert get_proxy_and_token_use("https://api.invalid") == ("http://s.invalid:1", True)
    assert get_proxy_and_token_use("http://api.invalid") == ("http://p.invalid", False)
    for server in ("https://api.in.invalid", "https://[::1]:1", "localhost:1"):
        assert get_proxy_and_token_use(server) == (None, True), server
    assert get_proxy_and_token_use("https://api.in.invalid", **{"proxy-url": "http://own.invalid"}) == (
        "http://own.invalid",
        True,
    )


def test_audit_reports_authentication_errors(k8s, cluster):
    failing = write_kubeconfig(
        k8s.directory / "a", cluster, write_plugin(k8s.directory / "p", "sys.exit('log in first')")
    )
    unauthorized = write_kubeconfig(k8s.directory / "b", cluster, {"token": k8s.api.admin_token, "as": "alice"})
    for path, expected_error in ((failing, "log in first"), (unauthorized, 'User "alice" cannot list')):
        result = run_cli("audit", "--kubeconfig", path)
        assert expected_error in result.stderr
        assert result.returncode == 77


def test_in_cluster_config_reloads_token(api, tmp_path, monkeypatch):
    token = tmp_path / "token"
    token.write_text(api.create_token("default", audience=None))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(api.authority.cert))
    monkeypatch.setattr(client_config, "_RELOAD_INTERVAL_SECONDS", 0)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.port))
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{reserve_port()}")

    async def send_requests():
        async with KubeClient(None) as client:
            user_before = await review_user(client)
            token.write_text(api.admin_token)
            return user_before, await review_user(client)

    user_before, user_after = asyncio.run(send_requests())
    assert user_before["username"] == "system:serviceaccount:default:default"
    assert user_after["username"] == "admin"
    token.unlink()
    with pytest.raises(InputError, match="Mount its token"):
        KubeClient(None)


def test_http_proxy_receives_only_proxy_credentials(api, cluster, tmp_path):
    proxy_requests = []

    async def copy_stream(source, sink):
        with closing(sink):
            while data := await source.read(1 << 16):
                sink.write(data)

    async def serve_tunnel(client_reader, client_writer):
        proxy_requests.append((await client_reader.readuntil(b"\r\n\r\n")).decode())
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", api.port)
        client_writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy_stream(client_reader, server_writer), copy_stream(server_reader, client_writer))

    async def send_requests():
        port = reserve_port()
        async with await asyncio.start_server(serve_tunnel, "127.0.0.1", port):
            proxied = cluster | {"proxy-url": f"http://me:secret@127.0.0.1:{port}"}
            return await asyncio.to_thread(
                get_user_info, write_kubeconfig(tmp_path / "config", proxied, {"token": api.admin_token})
            )

    assert asyncio.run(send_requests())["username"] == "admin"
    assert proxy_requests[0].startswith(f"CONNECT 127.0.0.1:{api.port} ")
    assert base64.b64encode(b"me:secret").decode() in proxy_requests[0]
    assert api.admin_token not in proxy_requests[0]


@pytest.mark.parametrize(
    ("text", "expected_location"),
    [("users:\n\t- token: secret\n", "at line 2"), ("users:\n- user: {token: secret}\n", "`name` - at `$.users[0]`")],
)
def test_syntax_error_located_without_quoting_content(tmp_path, text, expected_location):
    (tmp_path / "config").write_text(text)
    with pytest.raises(InputError) as raised:
        KubeClient(str(tmp_path / "config"))
    assert expected_location in str(raised.value)
    assert "secret" not in str(raised.value)
