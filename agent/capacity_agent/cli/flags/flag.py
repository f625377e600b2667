"""Flags that are also environment variables."""

import argparse
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

from capacity_agent.core.errors import CapacityError, UsageError, quote_value
from capacity_agent.core.model.sidecar_settings import SETTINGS, VARIABLE_PREFIX, parse_boolean


def redact_credentials(text: str) -> str:
    """Truncate `text` at the first URL or `password=`. A database URL after a mistyped flag can contain a password."""
    return re.sub(r"(?is)(://|password=).*", r"\1...", text)


class Parser(argparse.ArgumentParser):
    """An argument parser that raises UsageError instead of exiting."""

    def error(self, message: str) -> NoReturn:
        """Raise UsageError with `message`, with credentials redacted."""
        raise UsageError(f"{redact_credentials(message)}; see `{self.prog} --help`")


class SettingError(UsageError):
    """A flag or its environment variable has an invalid value."""

    def __init__(self, flag: Flag, from_variable: bool, detail: str) -> None:
        super().__init__(f"{flag.variable if from_variable else flag.name}: {detail}")
        self.setting = flag.name.removeprefix("--")
        self.from_variable = from_variable
        self.detail = detail


class Flag:
    """A flag and its environment variable. With no `metavar` or `choices` it is a boolean switch."""

    def __init__(
        self,
        name: str,
        metavar: str,
        help_text: str,
        *,
        convert: Callable[[str], Any] = str,
        default: str = "",
        short: str = "",
        repeats: bool = False,
        choices: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.metavar = metavar or "|".join(choices)
        self.convert = convert
        self.default = default
        self.short = short
        self.repeats = repeats
        self.choices = choices
        self.help_text = help_text + (" Repeatable." if repeats else "") + (f" Default: {default}." if default else "")
        self.dest = name.removeprefix("--").replace("-", "_")
        self.variable = VARIABLE_PREFIX + self.dest.upper()

    @classmethod
    def from_setting(cls, name: str, metavar: str, help_text: str) -> Self:
        """Return the flag `name`, with the parser and default of its entry in SETTINGS."""
        setting = SETTINGS[name.removeprefix("--").replace("-", "_")]
        return cls(name, metavar, help_text, convert=setting.parse, default=setting.default)

    def add_to(self, add_argument: Callable[..., argparse.Action], completers: Mapping[str, object]) -> None:
        """Add this flag to a parser through `add_argument`. `completers` are shtab's, by metavar."""
        names = filter(None, (self.short, self.name))
        help_text = self.help_text.replace("%", "%%")
        if self.metavar:
            action = add_argument(*names, action="append", metavar=self.metavar, help=help_text)
            action.choices = self.choices or None
            if self.metavar in completers:
                action.complete = completers[self.metavar]  # type: ignore[attr-defined]
        else:
            add_argument(*names, action="append_const", const="true", help=help_text)

    def get_texts(self, arguments: Sequence[str] | None) -> list[str]:
        """Return the non-empty values in `arguments`, or those of the variable if the flag was not passed."""
        texts = arguments
        if not texts:
            variable = os.environ.get(self.variable, "").strip()
            texts = variable.split(";") if self.repeats else [variable]
        if not self.repeats:
            texts = texts[-1:]
        return [text for text in texts if text]

    def parse_value(self, texts: Sequence[str] = ()) -> object:
        """Return the value of `texts`, or the default if there are none. Raises CapacityError for an invalid text."""
        if not texts and self.default:
            texts = [self.default]
        values = tuple(self._parse_text(text) for text in texts)
        if self.repeats:
            return values
        if values:
            return values[0]
        if not self.metavar:
            return False
        return "" if self.convert is str else None

    def _parse_text(self, text: str) -> object:
        if not self.metavar:
            return parse_boolean(text)
        if not self.choices:
            return self.convert(text)
        if text.lower() not in self.choices:
            raise UsageError(f"{quote_value(text)} is not one of {', '.join(self.choices)}")
        return self.convert(text.lower())


class FlagValues:
    """Resolves the flags of one command from its arguments, the environment and the defaults.

    Errors are collected in `errors`, and an invalid flag has its default value.
    """

    def __init__(self, flags: Iterable[Flag], arguments: Mapping[str, Sequence[str] | None]) -> None:
        self.values: dict[str, object] = {}
        self.explicit_flags: set[str] = set()
        self.errors: list[UsageError] = []
        self._flags = {flag.dest: flag for flag in flags}
        self._command_line_flags = {name for name in self._flags if arguments[name]}
        for name, flag in self._flags.items():
            texts = flag.get_texts(arguments[name])
            if texts:
                self.explicit_flags.add(name)
            try:
                self.values[name] = flag.parse_value(texts)
            except CapacityError as error:
                self.errors.append(SettingError(flag, from_variable=not arguments[name], detail=str(error)))
                self._reset(name)

    def resolve_conflict(self, first: str, second: str) -> None:
        """If both flags are set, unset the one that came from a variable. It is an error if both or neither did."""
        if not (self.values.get(first) and self.values.get(second)):
            return
        from_variables = {first, second} - self._command_line_flags
        if len(from_variables) == 1:
            self._reset(from_variables.pop())
        else:
            self.errors.append(
                UsageError(
                    f"{_format_flag_name(first)} and {_format_flag_name(second)} contradict each other; give one"
                )
            )

    def check_dependency(self, name: str, required_name: str) -> None:
        """Record an error if the flag `name` is set and `required_name` is not."""
        if self.values.get(name) and not self.values.get(required_name):
            self.errors.append(UsageError(f"{_format_flag_name(name)} needs {_format_flag_name(required_name)}"))

    def _reset(self, name: str) -> None:
        self.values[name] = self._flags[name].parse_value()
        self.explicit_flags.discard(name)


def _format_flag_name(dest: str) -> str:
    return "--" + dest.replace("_", "-")
