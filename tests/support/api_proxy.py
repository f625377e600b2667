"""An HTTP proxy on loopback to a real API server, with which a test can override some responses."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, chunks = self.server.get_response(self, body)
        self.send_response(status)
        for name, value in (headers | {"Transfer-Encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in filter(None, chunks):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def do_GET(self):
        self.relay_request()

    def do_POST(self):
        self.relay_request()

    def do_PATCH(self):
        self.relay_request()

    def do_DELETE(self):
        self.relay_request()

    def handle(self):
        with suppress(OSError, urllib3.exceptions.HTTPError):
            super().handle()

    def log_message(self, *args):
        pass


class ApiProxy:
    """A proxy to the API server of a `ProcessEnvironment`.

    `response_hook(method, path)` returns a status, headers and a body, or None to forward the request.
    """

    def __init__(self, environment):
        self.response_hook = lambda method, path: None
        self.requests = []  # (time, method, path)
        self._upstream_url = environment.api.url
        self._upstream = urllib3.PoolManager(ca_certs=str(environment.api.authority.cert), retries=False, maxsize=16)
        server = ThreadingHTTPServer(("127.0.0.1", 0), _RequestHandler)
        server.get_response = self._get_response
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        environment.exit_stack.callback(server.server_close)
        environment.exit_stack.callback(server.shutdown)
        self.url = f"http://127.0.0.1:{server.server_port}"
        self.kubeconfig = environment.api.write_kubeconfig(environment.directory / "api-proxy-kubeconfig", self.url)

    def get_request_times(self, *substrings):
        """Return the monotonic times of the requests whose path contains all of `substrings`."""
        return [
            request_time
            for request_time, _, path in self.requests
            if all(substring in path for substring in substrings)
        ]

    def _get_response(self, request, body):
        """Return the status, headers and body chunks from `response_hook`, or else from the API server."""
        self.requests.append((time.monotonic(), request.command, request.path))
        if override := self.response_hook(request.command, request.path):
            status, headers, content = override
            text = content if isinstance(content, str) else json.dumps(content) + "\n"
            return status, headers, [text.encode()]
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type") if request.headers[name]}
        response = self._upstream.urlopen(
            request.command, self._upstream_url + request.path, body=body, headers=headers, preload_content=False
        )
        return response.status, {}, response.stream()
