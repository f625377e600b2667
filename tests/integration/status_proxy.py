"""A proxy that adds to pods the status fields that an API server older than Kubernetes 1.36 drops.

The stand-in kubelet also stores those fields in an annotation, from which the proxy restores them.
"""

import ssl
from contextlib import asynccontextmanager, suppress

import aiohttp
import msgspec
from aiohttp import web

from tests.support.processes import reserve_port

STATUS_ANNOTATION = "example.com/pod-level-status"
_REQUEST_HEADERS = "Authorization", "Content-Type", "Accept", "User-Agent"
_RESPONSE_HEADERS = "Content-Type", "Retry-After", "Warning"


def restore_status(document):
    """Copy the annotation's fields into the status of each pod in `document`: a pod, a list or a watch event."""
    for item in document.get("items") or [document.get("object", document)]:
        annotations = item.get("metadata", {}).get("annotations", {})
        if STATUS_ANNOTATION in annotations:
            item["status"] |= msgspec.json.decode(annotations[STATUS_ANNOTATION])
    return document


@asynccontextmanager
async def serve_status_proxy(cluster):
    """Serve the proxy for `cluster` on loopback, with a certificate from the cluster's CA, and yield its URL."""
    server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server_context.load_cert_chain(*cluster.authority.issue_certificate("status-proxy"))
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=cluster.authority.cert), limit=0)
    timeout = aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(cluster.url, connector=connector, timeout=timeout) as session:
        runner = web.ServerRunner(
            web.Server(lambda request: _forward_request(session, request), handler_cancellation=True),
            shutdown_timeout=0.1,
        )
        await runner.setup()
        port = reserve_port()
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=server_context).start()
        try:
            yield f"https://127.0.0.1:{port}"
        finally:
            await runner.cleanup()


async def _forward_request(session, request):
    headers = _select_headers(request.headers, _REQUEST_HEADERS) | {"Accept-Encoding": "identity"}
    body = await request.read()
    async with session.request(request.method, request.rel_url, headers=headers, data=body or None) as upstream:
        response = web.StreamResponse(
            status=upstream.status, headers=_select_headers(upstream.headers, _RESPONSE_HEADERS)
        )
        with suppress(ConnectionError, aiohttp.ClientError):
            await response.prepare(request)
            await _copy_body(upstream, response)
        return response


async def _copy_body(upstream, response):
    """Copy the body of `upstream`, in which each line is one JSON document, to `response`."""
    partial_line = b""
    async for chunk in upstream.content.iter_any():
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        await response.write(b"".join(_rewrite_line(line) + b"\n" for line in lines))
    await response.write_eof(_rewrite_line(partial_line))


def _rewrite_line(line):
    if STATUS_ANNOTATION.encode() not in line:
        return line
    return msgspec.json.encode(restore_status(msgspec.json.decode(line)))


def _select_headers(headers, names):
    return {name: headers[name] for name in names if name in headers}
