"""SQLite and PostgreSQL, through their drivers and the same statements."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from capacity_agent.core.errors import InputError, UnavailableError, quote_value
from capacity_agent.registry.storage.database_url import SqliteUrl, parse_database_url
from capacity_agent.registry.storage.journal import Change
from capacity_agent.registry.storage.store import LeadershipLostError, ReadOnlyError, Store

_SCHEMA_VERSION = "0001"
_TABLES = ("registrations", "bookings", "history")
_ADVISORY_LOCK = int.from_bytes(b"capacity")
_READ_ONLY_TRANSACTION = "25006"  # An SQLSTATE.


class _ThreadConnection(threading.local):
    """One leader term's connection. It is thread-local, so a late write of an ended term cannot use the next term's."""

    def __init__(self) -> None:
        self.resources = ExitStack()
        self.cursor: Any = None


class Database(Store):
    """One connection holds the lock and makes every write, so a registry that lost the lock can write nothing."""

    def __init__(self, address: str, lease: float) -> None:
        url = parse_database_url(address)
        self.description = url.description
        self._connection = _ThreadConnection()
        self._file: Path | None = None
        self._driver: Any = sqlite3
        if isinstance(url, SqliteUrl):
            self._file = url.path
            placeholder = "?"
        else:
            import psycopg  # An optional dependency, which `parse_database_url` has checked.

            self._driver = psycopg
            self._conninfo = url.conninfo
            self.lease = lease
            placeholder = "%s"
        self._delete_statement = f"DELETE FROM {{}} WHERE key = {placeholder}"
        self._upsert_statement = (
            f"INSERT INTO {{}} VALUES ({placeholder}, {placeholder}) "
            "ON CONFLICT (key) DO UPDATE SET data = excluded.data"
        )

    def acquire(self) -> bool:
        """Try to acquire the lock, and create the schema if needed. Return whether the lock was acquired."""
        try:
            with ExitStack() as exit_stack:
                cursor = self._lock_file(self._file, exit_stack) if self._file else self._lock_session(exit_stack)
                if cursor is None:
                    return False
                self._migrate(cursor)
                self._connection.cursor = cursor
                self._connection.resources = exit_stack.pop_all()
                return True
        except (self._driver.Error, OSError, UnicodeError) as error:
            error_type = InputError if self._file else UnavailableError
            raise error_type(
                f"cannot open the database {self.description}: {_format_error(error)}; check --database"
            ) from None

    def _lock_file(self, file: Path, exit_stack: ExitStack) -> sqlite3.Cursor | None:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = os.open(f"{file}.lock", os.O_CREAT | os.O_RDWR, 0o660)
        exit_stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        connection = exit_stack.enter_context(closing(sqlite3.connect(file, isolation_level=None)))
        return connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")

    def _lock_session(self, exit_stack: ExitStack) -> Any:
        lease_ms = int((self.lease or 0) * 1000)
        options = {"autocommit": True, "connect_timeout": 5, "tcp_user_timeout": lease_ms}
        cursor = exit_stack.enter_context(closing(self._driver.connect(self._conninfo, **options))).cursor()
        if _is_read_only(cursor):
            try:  # The URL may name other hosts. As the first attempt, this would hide the connection error.
                primary = self._driver.connect(self._conninfo, target_session_attrs="read-write", **options)
            except self._driver.Error:
                raise self._build_read_only_error() from None
            cursor.connection.close()
            cursor = exit_stack.enter_context(closing(primary)).cursor()
        # A frozen registry's kernel still answers TCP keepalives, so the server has to time out the idle session.
        cursor.execute(f"SET idle_session_timeout = {lease_ms}; SET idle_in_transaction_session_timeout = {lease_ms}")
        (is_locked,) = cursor.execute(f"SELECT pg_try_advisory_lock({_ADVISORY_LOCK})").fetchone()
        return cursor if is_locked else None

    def _migrate(self, cursor: Any) -> None:
        """Every release reads the schema's version from alembic_version, so that table keeps its name."""
        in_sqlite = "SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'"
        in_postgresql = "SELECT 1 WHERE to_regclass('alembic_version') IS NOT NULL"
        if not cursor.execute(in_sqlite if self._file else in_postgresql).fetchall():
            cursor.execute("BEGIN")
            for table in _TABLES:
                cursor.execute(f"CREATE TABLE {table} (key TEXT NOT NULL PRIMARY KEY, data TEXT NOT NULL)")
            cursor.execute("CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY)")
            cursor.execute(f"INSERT INTO alembic_version VALUES ('{_SCHEMA_VERSION}')")
            cursor.execute("COMMIT")
        (version,) = cursor.execute("SELECT max(version_num) FROM alembic_version").fetchone()
        if version != _SCHEMA_VERSION:
            raise InputError(
                f"{self.description} has schema {quote_value(version)}, from a later release; run that one"
            )

    def load(self, table: str) -> Mapping[str, str]:
        """Return the JSON rows of `table`, by key."""
        with self._use_cursor() as cursor:
            return dict(cursor.execute(f"SELECT key, data FROM {table}").fetchall())

    def write(self, changes: Sequence[Change]) -> None:
        """Commit the last change of each row in one transaction."""
        latest_values = {(change.table, change.key): change.value for change in changes}
        batches: dict[str, list[tuple[str, ...]]] = {}
        for (table, key), value in latest_values.items():
            if value is None:
                batches.setdefault(self._delete_statement.format(table), []).append((key,))
            else:
                batches.setdefault(self._upsert_statement.format(table), []).append(
                    (key, msgspec.json.encode(value).decode())
                )
        with self._use_cursor() as cursor:
            if len(latest_values) == 1:  # One statement is a transaction of its own, which saves two round trips.
                statement, rows = batches.popitem()
                cursor.execute(statement, rows[0])
                return
            cursor.execute("BEGIN")
            for statement, rows in batches.items():
                cursor.executemany(statement, rows)
            cursor.execute("COMMIT")

    def renew(self) -> None:
        """Reset the session's idle timeout. Raise ReadOnlyError if the server has become read-only."""
        with self._use_cursor() as cursor:
            read_only = not self._file and _is_read_only(cursor)
        if read_only:
            self.release()
            raise self._build_read_only_error()

    def _build_read_only_error(self) -> ReadOnlyError:
        return ReadOnlyError(f"{self.description} is a standby or is read-only; point --database at the primary")

    def release(self) -> None:
        """Close the connection, which releases the lock."""
        self._connection.cursor = None
        self._connection.resources.close()

    @contextmanager
    def _use_cursor(self) -> Iterator[Any]:
        cursor = self._connection.cursor
        driver_error = self._driver.Error
        if cursor is None:
            raise LeadershipLostError("the connection that held the database's lock is lost")
        try:
            yield cursor
        except Exception as error:
            if getattr(error, "sqlstate", None) == _READ_ONLY_TRANSACTION:
                self.release()
                raise self._build_read_only_error() from None
            try:
                cursor.connection.rollback()
            except driver_error:
                self.release()
                raise LeadershipLostError(
                    f"the connection to {self.description} is lost: {_format_error(error)}"
                ) from None
            if isinstance(error, driver_error):
                raise UnavailableError(f"cannot write to {self.description}: {_format_error(error)}") from None
            raise


def _is_read_only(cursor: Any) -> bool:
    return bool(cursor.execute("SHOW transaction_read_only").fetchone()[0] == "on")


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split())
