"""`status`: the registry's workers, by node."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from itertools import islice
from queue import SimpleQueue

import grpc

from capacity_agent.cli.commands.status.status_table import StatusTable
from capacity_agent.cli.flags.connection import call_registry
from capacity_agent.cli.flags.options import StatusOptions
from capacity_agent.cli.terminal import RED, TextBuffer, print_json
from capacity_agent.core.errors import UnavailableError
from capacity_agent.wire.transport import Metadata
from capacity_agent.wire.v1 import admission_pb2 as pb
from capacity_agent.wire.v1.admission_pb2_grpc import AdmissionServiceStub

_PAGE_SIZE = 5000
_REDRAW_SECONDS = 1.0
_WATCH_DENIED_CODES = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.RESOURCE_EXHAUSTED)


def run_status(options: StatusOptions) -> int:
    """Print the registry's workers once, or after every change with --watch."""
    screen = _Screen(options)
    while True:
        try:
            call_registry(
                options.client, screen.watch_workers if options.watch and screen.may_watch else screen.list_workers
            )
        except UnavailableError as error:
            if screen.displayed is None:
                raise
            screen.show_error(str(error))
        if not options.watch:
            return 0
        time.sleep(_REDRAW_SECONDS)


class _Screen:
    def __init__(self, options: StatusOptions) -> None:
        self._options = options
        self._table = StatusTable(options.output == "wide")
        self._node = options.node or ""
        self.may_watch = True
        self.displayed: StatusTable | str | None = None

    def list_workers(self, channel: grpc.Channel, timeout: float, metadata: Metadata) -> None:
        request = pb.ListWorkersRequest(page_size=_PAGE_SIZE, node=self._node)
        pages: list[pb.ListWorkersResponse] = []
        while not pages or request.page_token:
            pages.append(AdmissionServiceStub(channel).ListWorkers(request, timeout, metadata))
            request.page_token = pages[-1].next_page_token
        self._replace_workers(pages)

    def watch_workers(self, channel: grpc.Channel, timeout: float, metadata: Metadata) -> None:
        """Display each change. Return only if the watch is denied, after which the caller must poll `list_workers`."""
        stub = AdmissionServiceStub(channel)
        responses = SimpleQueue[pb.WatchWorkersResponse | Exception]()
        # A stream has no deadline, so this call detects an unresponsive registry.
        stub.ListWorkers(pb.ListWorkersRequest(page_size=1, node=self._node), timeout, metadata)

        def receive_responses() -> None:
            try:
                for message in stub.WatchWorkers(pb.WatchWorkersRequest(node=self._node), None, metadata):
                    responses.put(message)
                raise UnavailableError("the capacity registry ended the watch")
            except Exception as error:
                responses.put(error)

        threading.Thread(target=receive_responses, daemon=True).start()
        try:
            self._apply_watch_responses(responses)
        except grpc.RpcError as error:
            if error.code() not in _WATCH_DENIED_CODES:
                raise
            self.may_watch = False
            self.list_workers(channel, timeout, metadata)

    def _apply_watch_responses(self, responses: SimpleQueue[pb.WatchWorkersResponse | Exception]) -> None:
        self._table = StatusTable(self._options.output == "wide")
        changed = True
        while True:
            # The queue is drained before each redraw, which limits the redraw rate for a busy cluster.
            for message in [responses.get() for _ in range(max(1, responses.qsize()))]:
                if isinstance(message, Exception):
                    raise message
                changed |= self._table.update(message.workers, message.nodes, message.removed_keys)
                if message.HasField("unschedulable"):
                    changed |= self._table.set_unschedulable_pods(message.unschedulable)
                synced = message.synced
            if changed and synced:
                self._show_table()
                changed = False
                time.sleep(_REDRAW_SECONDS)

    def _replace_workers(self, pages: Sequence[pb.ListWorkersResponse]) -> None:
        removed_keys = set(self._table.workers)
        changed = self.displayed is not self._table
        changed |= self._table.set_unschedulable_pods(pages[0].unschedulable)
        for page in pages:
            changed |= self._table.update(page.workers, page.nodes)
            removed_keys.difference_update(worker.key for worker in page.workers if removed_keys)
        if self._table.update((), (), removed_keys) or changed:
            self._show_table()

    def show_error(self, error: str) -> None:
        if error == self.displayed:
            return
        self.displayed = error
        if self._options.output == "json":
            self._print_json({"error": error})
            return
        buffer = TextBuffer()
        buffer.add_paragraph(error, RED)
        self._print_lines(buffer.lines)

    def _show_table(self) -> None:
        self.displayed = self._table
        if self._options.output == "json":
            self._print_json(self._table.to_json())
        else:
            self._print_lines(self._table.render_lines())

    def _print_json(self, value: object) -> None:
        print_json(value)
        sys.stdout.flush()

    def _print_lines(self, lines: Iterable[str]) -> None:
        buffer = TextBuffer()
        if self._options.watch and sys.stdout.isatty():
            buffer.lines += islice(lines, max(1, os.get_terminal_size().lines - 1))
            sys.stdout.buffer.write(b"\x1b[H\x1b[2J")
        else:
            buffer.lines += [*lines, ""] if self._options.watch else lines
        buffer.print_lines()
        sys.stdout.flush()
