"""Sends requests through the `kubernetes` package's async client, with retries and credential rotation.

Responses are returned undecoded, because the package's generated models are too slow for thousands of pods.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import aiohttp
import msgspec
from kubernetes.aio.client import ApiClient

from capacity_agent.core.errors import UnavailableError
from capacity_agent.kube.client.client_config import ClientConfig, ClientConfigLoader
from capacity_agent.kube.client.errors import ApiError, MalformedResponseError

JSON = "application/json"
APPLY = "application/apply-patch+yaml"
STRATEGIC_MERGE = "application/strategic-merge-patch+json"
MERGE = "application/merge-patch+json"
_CONNECT_TIMEOUT_SECONDS = 5
_READ_TIMEOUT_SECONDS = 10
DEFAULT_MAX_RETRIES = 10  # The same as client-go.

Request = Callable[[ApiClient], Awaitable[aiohttp.ClientResponse]]


class KubeClient:
    """A client of one API server. Requests are valid inside `async with`, which may be entered repeatedly."""

    def __init__(self, kubeconfig: str | None, context: str | None = None) -> None:
        """`kubeconfig` may list several files, as KUBECONFIG does. With None, the pod's service account is used."""
        self._router = ClientConfigLoader(kubeconfig, context)
        self._route = self._router.read()
        self._is_closed = False
        self.on_wait: Callable[[str], None] = lambda message: None

    @property
    def host(self) -> str:
        """The API server's URL, without any user name or password."""
        return _remove_url_credentials(self._route.host)

    def get_default_namespace(self) -> str:
        """Return the namespace of the kubeconfig's context, or "default"."""
        return self._router.context.namespace if self._router.context else "default"

    async def __aenter__(self) -> KubeClient:
        self._reload_lock = asyncio.Lock()
        if self._is_closed:  # The package's client cannot be reopened.
            self._route = await asyncio.to_thread(self._router.read)
            self._is_closed = False
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        self._is_closed = True
        await self._route.client.close()

    async def call(self, request: Request, *, max_retries: int = DEFAULT_MAX_RETRIES) -> bytes:
        """Run `request` with the current client and return the response body. Retry as Retry-After specifies.

        Raises ApiError for an error status, and UnreachableError if there is no response.
        """
        retry_count = 0
        while True:
            try:
                async with self._open_response(request) as response:
                    return await response.read()
            except ApiError as error:
                if not error.retry_after or retry_count == max_retries:
                    raise
                retry_count += 1
                self.on_wait(f"waiting {error.retry_after:.0f} s, because {error}")
                await asyncio.sleep(error.retry_after)

    async def send(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content_type: str = JSON,
        read_timeout: float = _READ_TIMEOUT_SECONDS,
        max_retries: int = DEFAULT_MAX_RETRIES,
    ) -> bytes:
        """Like `call`, for any `path`, which includes the query. `read_timeout` is in seconds.

        Use this for core/v1 too: importing the package's CoreV1Api takes over 1 s of CPU and 27 MiB of memory.
        """
        request = partial(
            _request_path, method=method, path=path, body=body, content_type=content_type, read_timeout=read_timeout
        )
        return await self.call(request, max_retries=max_retries)

    @asynccontextmanager
    async def open(
        self, method: str, path: str, read_timeout: float = _READ_TIMEOUT_SECONDS
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a streaming response, without retries. `read_timeout` is in seconds."""
        request = partial(
            _request_path, method=method, path=path, body=None, content_type=JSON, read_timeout=read_timeout
        )
        async with self._open_response(request) as response:
            yield response

    def decode_response[T](self, decode: Callable[[Any], T], body: bytes | msgspec.Raw) -> T:
        """Return `decode(body)`. Raises GarbledError if `body` is malformed."""
        try:
            return decode(body)
        except (msgspec.DecodeError, RecursionError) as error:
            raise self.build_malformed_error(error) from None

    def build_malformed_error(self, cause: object) -> MalformedResponseError:
        """Build the error for a malformed response."""
        return MalformedResponseError(f"the response from {self.host} is not a valid Kubernetes API response: {cause}")

    @asynccontextmanager
    async def _open_response(self, request: Request) -> AsyncIterator[aiohttp.ClientResponse]:
        await self._reload_route_if_stale()
        route = self._route
        route.active_request_count += 1
        try:
            async with await request(route.client) as response:
                yield response
        except ApiError as error:
            if error.status == 401:
                route.expires_at = 0
                self._router.plugin_credential = None
            raise
        except (aiohttp.ClientError, OSError) as error:
            route.expires_at = 0  # The CA may have been replaced, so the next request reloads it.
            cause = _remove_url_credentials(str(error)) or "timed out"
            raise UnavailableError(f"no response from the API server at {self.host}: {cause}") from None
        finally:
            route.active_request_count -= 1
            await self._close_route_if_unused(route)

    async def _reload_route_if_stale(self) -> None:
        if not self._is_route_stale():
            return
        async with self._reload_lock:
            if not self._is_route_stale():
                return
            previous_route = self._route
            self._route = await asyncio.to_thread(self._router.reread)
            await self._close_route_if_unused(previous_route)

    def _is_route_stale(self) -> bool:
        credential = self._router.plugin_credential
        if credential and credential.expired:
            return True
        return time.monotonic() >= self._route.expires_at

    async def _close_route_if_unused(self, route: ClientConfig) -> None:
        """Close a replaced route after its last request, so that a reload does not interrupt a watch."""
        if route is not self._route and not route.active_request_count:
            await route.client.close()


async def _request_path(
    client: ApiClient, *, method: str, path: str, body: object, content_type: str, read_timeout: float
) -> aiohttp.ClientResponse:
    serialized_request = await client.param_serialize(
        method=method,
        resource_path=path,
        header_params={"Accept": f"{JSON}, */*", "Content-Type": content_type},
        body=msgspec.to_builtins(body),
        auth_settings=["BearerToken"],
    )
    timeout = aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT_SECONDS, sock_read=read_timeout)
    result = await client.call_api(*serialized_request, _request_timeout=timeout)
    response: aiohttp.ClientResponse = result.response
    return response


def _remove_url_credentials(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)
