"""Starts the real `capacity-agent run` by forking a process that has imported it, which saves most of its CPU time.

Each line of standard input is a JSON request to start or signal a child. Each line of standard output reports an exit.
"""

import json
import os
import pkgutil
import select
import signal
import sys
from importlib import import_module

_STDIN = 0
_STDOUT = 1
_PRELOADED_PACKAGES = "capacity_agent.sidecar", "capacity_agent.cli.flags", "capacity_agent.cli.commands.run"


def _preload_modules():
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    import_module("capacity_agent.cli.main")
    import_module("capacity_agent.cli.dispatch")
    for package_name in _PRELOADED_PACKAGES:
        for module in pkgutil.walk_packages(import_module(package_name).__path__, f"{package_name}."):
            import_module(module.name)


def _run_child(request):
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for descriptor, path in enumerate([os.devnull, request["stdout"], request["stderr"]]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), descriptor)
    os.environ.update(request["env"])
    if request["executable"]:
        os.execv(request["executable"], [request["executable"], *request["args"]])
    sys.argv = ["capacity-agent", *request["args"]]
    sys.modules["capacity_agent.cli.main"].main()


def _reap_children(child_ids):
    while child_ids:
        pid, wait_status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        report = [child_ids.pop(pid), os.waitstatus_to_exitcode(wait_status)]
        os.write(_STDOUT, json.dumps(report).encode() + b"\n")


def _handle_request(request, child_ids):
    if "signal" in request:
        for pid, child_id in child_ids.items():
            if child_id == request["child_id"]:
                os.kill(pid, request["signal"])
        return
    pid = os.fork()
    if pid:
        child_ids[pid] = request["child_id"]
        return
    child_ids.clear()  # Otherwise the child would kill its siblings when it exits.
    _run_child(request)


def _serve_requests(child_ids):
    wakeup_reader, wakeup_writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup_writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    partial_line = b""
    while True:
        readable, _, _ = select.select([_STDIN, wakeup_reader], [], [])
        if wakeup_reader in readable:
            os.read(wakeup_reader, 4096)
        _reap_children(child_ids)
        if _STDIN not in readable:
            continue
        chunk = os.read(_STDIN, 1 << 16)
        if not chunk:
            return
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        for line in lines:
            _handle_request(json.loads(line), child_ids)


def main():
    """Serve requests until standard input closes, and then kill the remaining children."""
    _preload_modules()
    child_ids = {}  # by PID
    try:
        _serve_requests(child_ids)
    finally:
        for pid in child_ids:
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
