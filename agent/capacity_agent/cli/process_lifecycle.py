"""A service's job runs on a thread, so that a signal ends the process promptly whatever the job is doing."""

import io
import os
import signal
import sys
import threading
from collections.abc import Callable

from capacity_agent.telemetry.nonblocking_writer import STDERR, STDOUT

_JOB_ENDED = b"\0"  # written to the wake-up pipe, where a signal writes its own number
EXIT_CRASHED = 70
# Seconds to wait at exit for a blocked reader of the log. A signal must end the process within two seconds.
LOG_DRAIN_TIMEOUT_SECONDS = 3.0
_SIGNAL_LOG_DRAIN_TIMEOUT_SECONDS = 0.25


class ProcessLifecycle:
    """Handles SIGTERM and SIGINT for a service, and runs its `on_signal` and `at_exit` callbacks."""

    def __init__(self) -> None:
        self.on_signal: list[Callable[[], None]] = []
        self.at_exit: list[Callable[[], None]] = []
        self._signal_exit_code = 0
        self._job_exit_code = EXIT_CRASHED
        self._wakeup_read_fd, self._wakeup_write_fd = os.pipe()
        os.set_blocking(self._wakeup_write_fd, False)
        signal.set_wakeup_fd(self._wakeup_write_fd)
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: None)
        self._has_signal_exit_code = threading.Event()
        sys.stderr = io.TextIOWrapper(io.BufferedWriter(STDERR), "utf-8", "backslashreplace", line_buffering=True)

    def set_signal_exit_code(self, code: int) -> None:
        """Set the exit code to use after a signal. A signal is deferred until this is called."""
        self._signal_exit_code = code
        self._has_signal_exit_code.set()

    def run(self, job: Callable[[], int]) -> int:
        """Run `job` on a thread until it returns or a signal arrives, and return the process's exit code."""

        def run_job() -> None:
            self._job_exit_code = job()
            self._notify_job_ended()

        def handle_thread_exception(failure: threading.ExceptHookArgs) -> None:
            # Without the failed thread, the process would appear healthy but make no progress.
            sys.excepthook(failure.exc_type, failure.exc_value or failure.exc_type(), failure.exc_traceback)
            self._notify_job_ended()

        threading.excepthook = handle_thread_exception
        threading.Thread(target=run_job, daemon=True).start()
        signalled = os.read(self._wakeup_read_fd, 1) != _JOB_ENDED
        self._has_signal_exit_code.wait()
        for callback in (self.on_signal if signalled else []) + self.at_exit:
            callback()
        for writer in (STDOUT, STDERR):
            writer.drain(_SIGNAL_LOG_DRAIN_TIMEOUT_SECONDS if signalled else LOG_DRAIN_TIMEOUT_SECONDS)
        return self._signal_exit_code if signalled else self._job_exit_code

    def _notify_job_ended(self) -> None:
        self.set_signal_exit_code(self._job_exit_code)
        os.write(self._wakeup_write_fd, _JOB_ENDED)
