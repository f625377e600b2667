"""A real PostgreSQL on loopback."""

import os
import secrets
import signal
from pathlib import Path

import psycopg

from tests.support.binaries import require_binary
from tests.support.commands import run_command
from tests.support.processes import Process, reserve_port, wait_until

# PostgreSQL refuses to run as root. In a user namespace root has another id, and keeps its own files.
NON_ROOT_PREFIX = ["unshare", "--user", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []


class Postgres:
    """A running PostgreSQL server with its data in `directory`. With `primary`, it is a hot standby of that server."""

    def __init__(self, directory, primary=None):
        self.directory = directory
        self.port = reserve_port()
        data_directory = directory / "data"
        if primary:
            pg_basebackup = Path(require_binary("postgres")).with_name("pg_basebackup")
            argv = [pg_basebackup, "-RNc", "fast", "-D", data_directory, "-d", primary.get_url()]
        else:
            argv = [require_binary("initdb"), "--no-sync", "--auth=trust", "--username=postgres", data_directory]
        run_command(*NON_ROOT_PREFIX, *argv)
        self.start()

    def start(self):
        """Start the server, and wait until it accepts queries."""
        flags = ["-D", self.directory / "data", "-h", "127.0.0.1", "-p", self.port, "-k", ""]
        self.process = Process([*NON_ROOT_PREFIX, require_binary("postgres"), *flags], self.directory / "postgres")
        wait_until(self._is_ready, lambda: f"PostgreSQL:\n{self.process.get_output()}")

    def stop(self):
        """Stop the server immediately, without a checkpoint."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def get_url(self, name="postgres"):
        """Return the URL of database `name`."""
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    def execute(self, statement, url=None):
        """Execute `statement` in the database at `url`, by default `postgres`, and return its rows."""
        with psycopg.connect(url or self.get_url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def create_database(self):
        """Create an empty database, and return its URL."""
        name = f"test_{secrets.token_hex(4)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def _is_ready(self):
        try:
            return self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False
