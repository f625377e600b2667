"""Standard output: tables, paragraphs, JSON and the log."""

import os
import sys
from collections.abc import Iterable, Sequence

import msgspec

from capacity_agent.cli.flags.options import LogFormat
from capacity_agent.telemetry.text import escape_control_characters, wrap_text
lazy from capacity_agent.telemetry.log import Log

BOLD = "1"
RED = "31"
GREEN = "32"
YELLOW = "33"


def has_color() -> bool:
    """Return whether standard output is a terminal with color enabled."""
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def open_log(component: str, log_format: LogFormat) -> Log:
    """Return the log of `component`, and route the libraries' log records to it."""
    use_text = log_format == "text" or (log_format == "auto" and sys.stdout.isatty())
    log = Log(component, use_text, has_color())
    log.capture_libraries()
    return log


def print_json(value: object) -> None:
    """Print `value` as JSON: indented on a terminal, and otherwise on one line."""
    data = msgspec.json.encode(value)
    sys.stdout.buffer.write(msgspec.json.format(data) if sys.stdout.isatty() else data)
    sys.stdout.buffer.write(b"\n")


class TextBuffer:
    """Collects lines. All text is escaped here, since names and causes may come from untrusted workers."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._use_color = has_color()

    def add_line(self, text: str = "", style: str = "") -> None:
        """Append `text` as one line. `style` is an ANSI SGR code."""
        text = escape_control_characters(text).rstrip()
        self.lines.append(f"\x1b[{style}m{text}\x1b[0m" if style and self._use_color else text)

    def add_paragraph(self, text: str, style: str = "", indent: str = "") -> None:
        """Append `text`, wrapped, with `indent` before each line."""
        for line in wrap_text(escape_control_characters(text), indent):
            self.add_line(line, style)

    def add_section(self, text: str, style: str = "") -> None:
        """Append a paragraph, after an empty line unless the buffer is empty."""
        if self.lines:
            self.add_line()
        self.add_paragraph(text, style)

    def add_table(self, align: str, rows: Iterable[Sequence[object]], indent: str = "") -> None:
        """Append `rows` in aligned columns. `align` has < or > for each column."""
        cells = [[str(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        row_format = indent + "  ".join(f"{{:{side}{width}}}" for side, width in zip(align, widths, strict=True))
        for row in cells:
            self.add_line(row_format.format(*row))

    def print_lines(self) -> None:
        """Write all lines to standard output."""
        text = "".join(line + "\n" for line in self.lines)
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
