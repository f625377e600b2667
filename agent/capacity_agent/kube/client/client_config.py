"""Builds the `kubernetes` package's async client from a kubeconfig or from the pod's service account."""

import base64
import errno
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
import msgspec
from kubernetes import config
from kubernetes.aio.client import ApiClient, Configuration
from kubernetes.client.rest import should_bypass_proxies

from capacity_agent import __version__
from capacity_agent.core.errors import InputError, PermissionDeniedError, quote_value
from capacity_agent.kube.client.anonymous_files import open_pipe_path, open_rereadable_path
from capacity_agent.kube.client.errors import build_api_error
from capacity_agent.kube.client.exec_credential import Credential, run_plugin
from capacity_agent.kube.client.kubeconfig import Context, Fields, build_kubeconfig_error, read_context

_RELOAD_INTERVAL_SECONDS = 30
_READ_BUFFER_BYTES = 1 << 18
_STATIC_CREDENTIAL_FIELDS = ("token", "tokenFile", "username", "client-certificate", "client-certificate-data")
_LOOPBACK_HOSTS = "localhost,127.0.0.0/8,::1"
# The kubeconfig's fields that have an inline `-data` form, each with its attribute of the package's Configuration.
_PEM_ATTRIBUTES = {"certificate-authority": "ssl_ca_cert", "client-certificate": "cert_file", "client-key": "key_file"}
Headers = list[tuple[str, str]]


class ClientConfig(msgspec.Struct):
    """A configured client, and the monotonic time at which its CA and credentials must be reloaded."""

    host: str
    client: ApiClient
    expires_at: float
    active_request_count: int = 0


class _Impersonation(msgspec.Struct, rename="kebab"):
    user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}


class ClientConfigLoader:
    """Loads the client configuration of one context, and caches its exec plugin's credential."""

    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        self._paths = kubeconfig or ""
        self.context = None if kubeconfig is None else read_context(kubeconfig, context)
        self.plugin_credential: Credential | None = None

    def reread(self) -> ClientConfig:
        """Reload the kubeconfig, then `read`. If the file is partly written or was a pipe, use its last valid state."""
        if self.context:
            with suppress(InputError):
                self.context = read_context(self._paths, self.context.name)
        return self.read()

    def read(self) -> ClientConfig:
        """Load the CA and the credentials into a new client. This blocks, and may run an exec plugin."""
        try:
            if self.context:
                return self._load_context(self.context)
            configuration = Configuration()
            config.load_incluster_config(configuration)
            return _build_route(configuration, headers=[("Accept-Encoding", "identity")], inline_pems={})
        except (config.ConfigException, OSError, ValueError, TypeError, AttributeError, LookupError) as error:
            if not self.context:
                remedy = "Mount its token, or pass --kubeconfig"
                raise InputError(f"cannot use the pod's service account: {error} {remedy}") from None
            if isinstance(error, config.ConfigException | OSError | msgspec.ValidationError):
                raise build_kubeconfig_error(self._paths, error) from None
            # The messages of other errors could contain a credential.
            raise build_kubeconfig_error(self._paths, "it is not a valid kubeconfig") from None

    def _load_context(self, context: Context) -> ClientConfig:
        cluster = context.cluster
        server = _get_server_url(cluster, context.user)
        is_loopback = should_bypass_proxies(server, _LOOPBACK_HOSTS)
        uses_tls = server.startswith("https:")
        # Like kubectl, never send credentials over a network in plaintext.
        credentials = self._get_credentials(cluster, context.user) if is_loopback or uses_tls else {}

        configuration = _load_configuration(cluster | {"server": server}, credentials)
        configuration.proxy = _get_proxy_url(cluster, server, is_loopback=is_loopback)
        uses_compression = not is_loopback and "disable-compression" not in cluster
        headers = [("Accept-Encoding", "gzip" if uses_compression else "identity")]
        headers += _build_impersonation_headers(context.user)
        inline_pems = _decode_inline_pems(cluster | credentials) if uses_tls else {}
        return _build_route(configuration, headers=headers, inline_pems=inline_pems)

    def _get_credentials(self, cluster: Fields, user: Fields) -> Fields:
        """Return the fields of `user` that authenticate it. The exec plugin runs only if there are no static ones."""
        credentials = {name: value for name, value in user.items() if name != "exec"}
        if "tokenFile" in user and os.path.exists(user["tokenFile"]):
            credentials.pop("token", None)  # Only the file is rotated.
        if "exec" not in user or any(name in user for name in _STATIC_CREDENTIAL_FIELDS):
            return credentials
        credential = self.plugin_credential
        if credential is None or credential.expired:
            credential = run_plugin(user["exec"], cluster)
            self.plugin_credential = credential
        return credential.as_user()


def _get_server_url(cluster: Fields, user: Fields) -> str:
    """Return the cluster's `server`, with the scheme that kubectl infers if it has none."""
    has_ca = any(name.startswith("certificate-authority") for name in cluster)
    skips_verification = "insecure-skip-tls-verify" in cluster
    if has_ca and skips_verification:
        raise config.ConfigException("it sets both a certificate-authority and insecure-skip-tls-verify")
    server: str = cluster["server"]
    if "://" in server:
        return server
    has_client_certificate = any(name.startswith("client-") for name in user)
    scheme = "https" if has_ca or skips_verification or has_client_certificate else "http"
    return f"{scheme}://{server}"


def _load_configuration(cluster: Fields, credentials: Fields) -> Any:
    """Return the package's Configuration without inline PEM data, which its loader would write to temporary files."""
    kubeconfig = {
        "clusters": [{"name": "selected", "cluster": _remove_inline_pems(cluster)}],
        "users": [{"name": "selected", "user": _remove_inline_pems(credentials)}],
        "contexts": [{"name": "selected", "context": {"cluster": "selected", "user": "selected"}}],
    }
    configuration = Configuration()
    provider = credentials.get("auth-provider", {})
    provider_name = provider.get("name")
    try:
        with _replace_inline_oidc_ca(provider.get("config") or {}):
            config.load_kube_config_from_dict(
                kubeconfig, context="selected", client_configuration=configuration, persist_config=False
            )
    except Exception:  # An auth-provider raises the errors of whichever library it calls.
        if not provider_name:
            raise
    if provider_name and not configuration.api_key:
        raise PermissionDeniedError(
            f"the kubeconfig's auth-provider {quote_value(provider_name)} returned no token; use an exec plugin"
        )
    return configuration


@contextmanager
def _replace_inline_oidc_ca(provider_config: Fields) -> Iterator[None]:
    """Replace the inline CA with a path. The dict is changed in place, since the loader caches tokens in it."""
    encoded_ca = provider_config.pop("idp-certificate-authority-data", None)
    if encoded_ca is None:
        yield
        return
    try:
        with open_rereadable_path(base64.b64decode(encoded_ca)) as path:
            provider_config["idp-certificate-authority"] = path
            yield
    finally:
        provider_config["idp-certificate-authority-data"] = encoded_ca


def _remove_inline_pems(fields: Fields) -> Fields:
    """Return `fields` without inline PEM data, and without the paths that this data overrides."""
    inline_names = [name for name in _PEM_ATTRIBUTES if f"{name}-data" in fields]
    return {name: value for name, value in fields.items() if name.removesuffix("-data") not in inline_names}


def _decode_inline_pems(fields: Fields) -> dict[str, bytes]:
    """Return the inline PEM data in `fields`, keyed by the attribute of Configuration that takes its path."""
    return {
        attribute: base64.b64decode(fields[f"{name}-data"])
        for name, attribute in _PEM_ATTRIBUTES.items()
        if f"{name}-data" in fields
    }


def _build_route(configuration: Any, *, headers: Headers, inline_pems: Mapping[str, bytes]) -> ClientConfig:
    configuration.api_key = {name: token.strip() for name, token in configuration.api_key.items()}
    authorization = configuration.api_key.get("BearerToken", "")
    for name, value in [*headers, ("Authorization", authorization)]:
        if not value.isprintable():
            raise config.ConfigException(f"the value of the header {name} contains a control character.")

    configuration.refresh_api_key_hook = None  # It would block the event loop. The loader reloads the token.
    configuration.disable_strict_ssl_verification = True  # kubectl accepts CAs that Python's strict mode rejects.
    configuration.client_session_kwargs = {
        "trust_env": False,  # _get_proxy_url has applied the proxy variables, and ~/.netrc must not be used.
        "read_bufsize": _READ_BUFFER_BYTES,
        "middlewares": [partial(_send_with_headers, headers)],
    }
    client = _create_client(configuration, inline_pems)
    client.user_agent = f"capacity-agent/{__version__}"
    return ClientConfig(host=configuration.host, client=client, expires_at=time.monotonic() + _RELOAD_INTERVAL_SECONDS)


def _create_client(configuration: Any, inline_pems: Mapping[str, bytes]) -> ApiClient:
    """Create the client, which reads each of `inline_pems` once from a pipe into its SSL context."""
    with ExitStack() as pipes:
        for attribute, pem in inline_pems.items():
            path = pipes.enter_context(open_pipe_path(pem))
            setattr(configuration, attribute, path)
        try:
            return ApiClient(configuration)
        except OSError as error:
            # OpenSSL's attempt to seek in a pipe sets errno, which `ssl` then reports instead of the real error.
            if error.errno != errno.ESPIPE:
                raise
            raise config.ConfigException(
                "a certificate or key is not valid PEM, or the client key does not match the client certificate"
            ) from None


async def _send_with_headers(
    headers: Headers, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """An aiohttp middleware that adds `headers`, and raises ApiError for an error status or a redirect.

    The package's client can neither repeat a header, as impersonation requires, nor disable redirects and cookies.
    """
    request.headers.popall("Accept-Encoding", None)
    request.headers.popall("Cookie", None)
    request.headers.extend(headers)
    response = await handler(request)
    if response.status < 300:
        return response
    async with response:
        body = await response.read()
    raise build_api_error(body, code=response.status, retry_after=response.headers.get("Retry-After", ""))


def _get_proxy_url(cluster: Fields, server: str, *, is_loopback: bool) -> str | None:
    """Return the cluster's `proxy-url`, or else the environment's proxy unless `server` is loopback or in NO_PROXY."""
    proxy: str = cluster.get("proxy-url", "")
    if not proxy and not is_loopback and not should_bypass_proxies(server, _get_proxy_variable("no_proxy")):
        proxy = _get_proxy_variable(f"{urlsplit(server).scheme}_proxy")
    if not proxy:
        return None
    scheme, _, address = proxy.rpartition("://")
    if scheme not in ("", "http", "https"):
        raise InputError(
            f"{server} is behind a {quote_value(scheme)} proxy, and only http and https proxies are supported; "
            "use one, "
            "or give --cluster the output of `kubectl get nodes,pods -A -o json`"
        )
    return f"{scheme or 'http'}://{address}"


def _get_proxy_variable(name: str) -> str:
    return os.environ.get(name.upper()) or os.environ.get(name, "")


def _build_impersonation_headers(user: Fields) -> Headers:
    impersonation = msgspec.convert(user, _Impersonation)
    headers = [("Impersonate-User", impersonation.user), ("Impersonate-Uid", impersonation.as_uid)]
    headers += [("Impersonate-Group", group) for group in impersonation.as_groups]
    for key, values in impersonation.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(key, '')}", value) for value in values]
    return [(name, value) for name, value in headers if value]
