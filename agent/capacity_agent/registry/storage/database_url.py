"""Parsing of `--database`. No error quotes the URL, because a password can be anywhere in a malformed one."""

import re
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct

from capacity_agent.core.errors import UsageError

_EXPECTED_FORMS = "--database must be sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME"
_ENCODING_HINT = "percent-encode special characters in each part, such as @ (%40), / (%2F), ? (%3F) and % (%25)"
_SQLITE_PREFIX = "sqlite:///"
# The boundaries that libpq uses: the credentials end at the first `@`, unless a `/` precedes it.
_POSTGRESQL_URL = re.compile(r"postgres(?:ql)?://(?P<credentials>[^@/]*@|)(?P<location>[^?]*)")


class SqliteUrl(Struct, frozen=True):
    """A parsed `sqlite:///` URL."""

    path: Path
    description: str


class PostgresqlUrl(Struct, frozen=True):
    """A validated libpq connection URI."""

    conninfo: str  # includes the password
    description: str  # safe to log


def parse_database_url(url: str) -> SqliteUrl | PostgresqlUrl:
    """Parse an SQLite URL or a libpq connection URI. Raise UsageError if `url` is neither."""
    if url.startswith(_SQLITE_PREFIX):
        return _parse_sqlite_url(url)
    match = _POSTGRESQL_URL.match(url)
    if match is None:
        raise UsageError(_EXPECTED_FORMS)
    parameters = _parse_connection_parameters(url)
    if _may_expose_password(match["credentials"], match["location"], parameters):
        raise UsageError(
            f"--database is ambiguous: part of a password could be read as the host, port or name; {_ENCODING_HINT}"
        )
    return PostgresqlUrl(conninfo=url, description=_format_description(parameters))


def _parse_sqlite_url(url: str) -> SqliteUrl:
    path = unquote(url.removeprefix(_SQLITE_PREFIX))
    if path in ("", ":memory:") or "\0" in path:
        raise UsageError(_EXPECTED_FORMS)
    if "?" in url:
        raise UsageError("--database: an SQLite URL takes no query; remove it, or write a ? in the path as %3F")
    return SqliteUrl(path=Path(path).resolve(), description=url)


def _parse_connection_parameters(url: str) -> dict[str, str]:
    try:
        import psycopg
    except ImportError:
        raise UsageError("PostgreSQL needs the `postgres` extra: pip install '.[postgres]'") from None
    try:
        parameters = psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.Error, UnicodeError:  # libpq's message quotes the URL.
        raise UsageError(
            f"--database is not a valid PostgreSQL URL; use only libpq's query parameters, and {_ENCODING_HINT}"
        ) from None
    return {name: str(value) for name, value in parameters.items()}


def _may_expose_password(credentials: str, location: str, parameters: dict[str, str]) -> bool:
    """Return whether a misplaced delimiter may have moved password text into a parameter that errors quote."""
    if "@" in location and ":" in credentials + location:  # user:pass/word@host, user:pass@word@host
        return True
    if re.search(r"\?\w+=", credentials):  # host?password=pass@word
        return True
    if not re.fullmatch(r"[0-9,]*", parameters.get("port", "")):  # user:password/name
        return True
    logged_values = (parameters.get(name, "") for name in ("user", "host", "dbname"))
    return any(re.search("(?i)password=|://", value) for value in logged_values)  # host/name&password=secret


def _format_description(parameters: dict[str, str]) -> str:
    user = f"{parameters['user']}@" if "user" in parameters else ""
    host = parameters.get("host") or parameters.get("hostaddr", "")
    port = f":{parameters['port']}" if "port" in parameters else ""
    return f"postgresql://{user}{host}{port}/{parameters.get('dbname', '')}"
