"""Escapes and wraps untrusted text for a terminal."""

lazy import textwrap


def escape_control_characters(text: str) -> str:
    """Return `text` with each non-printable character replaced by its escape sequence."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def wrap_text(text: str, indent: str = "") -> list[str]:
    """Wrap `text` to 79 columns, without breaking long words or at hyphens."""
    return textwrap.wrap(
        text, 79, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
