"""The log: one JSON object a line, or a readable line on a terminal."""

import logging
import time
from collections.abc import Callable, Hashable, Mapping

import msgspec

from capacity_agent.telemetry.nonblocking_writer import STDOUT
from capacity_agent.telemetry.text import escape_control_characters

_COLOURS = {"WARNING": "33", "ERROR": "31"}


def format_timestamp() -> str:
    """Return the current time in RFC 3339 format, in UTC with milliseconds."""
    seconds, nanos = divmod(time.time_ns(), 10**9)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{nanos // 10**6:03d}Z"


def add_standard_fields(record: Mapping[str, object], timestamp: str) -> dict[str, object]:
    """Return `record` with `timestamp`, `trace_id` and `span_id`."""
    return {"timestamp": timestamp, **record, "trace_id": record.get("trace_id"), "span_id": record.get("span_id")}


class Log:
    """Writes records to standard output without blocking: as JSON, or as text if `readable`."""

    def __init__(self, component: str, readable: bool = False, colour: bool = False) -> None:
        self.default_trace_ids: Mapping[str, object] = {}  # for a record that has none
        self.export_record: Callable[[Mapping[str, object], int], None] | None = None  # also takes `time.time_ns()`
        self._component = component
        self._readable = readable
        self._colour = colour
        self._suppressed_until: dict[Hashable, float] = {}

    def should_log(self, topic: Hashable, seconds: float) -> bool:
        """Return True at most once in `seconds` for each `topic`."""
        now = time.monotonic()
        if now < self._suppressed_until.get(topic, 0):
            return False
        self._suppressed_until = {other: until for other, until in self._suppressed_until.items() if until > now}
        self._suppressed_until[topic] = now + seconds
        return True

    def write_event(self, severity: str, event: str, message: str, **fields: object) -> None:
        """Write a record with `severity`, `event`, `message` and `fields`."""
        self.write({"severity": severity, "event": event, "message": message, **fields})

    def write(self, record: Mapping[str, object]) -> None:
        """Write `record` as one line, and pass it to `export_record` if that is set."""
        full_record = self._complete_record(record)
        STDOUT.build_dropped_notice = self._encode_dropped_notice
        STDOUT.write(self._encode_line(full_record))
        if self.export_record:
            self.export_record(full_record, time.time_ns())

    def _complete_record(self, record: Mapping[str, object]) -> dict[str, object]:
        traced_record = record if record.get("trace_id") else {**record, **self.default_trace_ids}
        return add_standard_fields(traced_record, format_timestamp()) | {"component": self._component}

    def _encode_dropped_notice(self, count: int) -> bytes:
        message = f"{count} earlier lines were dropped, because standard output did not take them"
        record = {"severity": "WARNING", "event": "log.dropped", "message": message, "dropped": count}
        return self._encode_line(self._complete_record(record))

    def _encode_line(self, full_record: Mapping[str, object]) -> bytes:
        line = self._format_text(full_record).encode() if self._readable else msgspec.json.encode(full_record)
        return line + b"\n"

    def _format_text(self, record: Mapping[str, object]) -> str:
        severity = str(record["severity"])
        if self._colour and severity in _COLOURS:
            severity = f"\x1b[{_COLOURS[severity]}m{severity}\x1b[0m"
        pod_prefix = f"{record['pod']}: " if record.get("pod") else ""
        trigger = f" (trigger: {record['trigger']})" if "trigger" in record else ""
        text = escape_control_characters(f"{record['event']} {pod_prefix}{record['message']}{trigger}")
        return f"{str(record['timestamp'])[11:19]} {severity} {text}"

    def capture_libraries(self) -> None:
        """Log the warnings of libraries, such as a failing trace exporter, at most once a minute for each logger."""
        logging.getLogger().addHandler(_LibraryHandler(self))


class SilentLog(Log):
    """A log that discards all records."""

    def __init__(self) -> None:
        super().__init__("")

    def write(self, record: Mapping[str, object]) -> None:
        """Discard `record`."""


class _LibraryHandler(logging.Handler):
    def __init__(self, log: Log) -> None:
        super().__init__(logging.WARNING)
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        if self._log.should_log(record.name, 60):
            cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
            self._log.write_event("WARNING", "library.warning", record.getMessage() + cause, library=record.name)
