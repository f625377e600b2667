"""Faults of the registry's SQLite and PostgreSQL databases."""

import resource
import signal
import sqlite3
from contextlib import closing

import pytest

from capacity_agent.bookings.ledger import BookingRules
from capacity_agent.bookings.quota.tenant_usage import HISTORY_TABLE
from capacity_agent.core.errors import UnavailableError
from capacity_agent.registry.storage.database import Database
from capacity_agent.registry.storage.journal import Change
from capacity_agent.registry.storage.store import LeadershipLostError
from tests.support.postgres import Postgres
from tests.support.processes import reserve_port, run_cli, wait_until


def test_registrations_and_epochs_survive_sigkill(host, database):
    registry = host.start_registry("--database", database)
    sidecar = host.start_sidecar(registry)
    host.start_sidecar(registry).wait_until_ready()
    sidecar.wait_for_capacity(4000)
    sidecar.kill()
    registry.restart().wait_until_ready()
    assert registry.list_workers()[sidecar.name].capacity.cpu_milli == 4000
    sidecar.start().wait_for_capacity(4000)
    (record,) = wait_until(lambda: registry.get_records("capacity.registered"))
    assert record["pod"] == sidecar.name
    assert record["epoch"] == 2


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_standby_takes_over(host, postgres, fault):
    flags = ["--database", postgres.create_database(), "--lease", "2s"]
    active = host.start_registry(*flags)
    standby = host.start_registry(*flags, wait=False)
    standby.wait_for_record("registry.standby")
    wait_until(lambda: (standby.check_health(), standby.check_health("readiness")) == ("NOT_SERVING", "SERVING"))
    sidecar_flags = ["--registry", f"{standby.address},{active.address}", "--keepalive", "1s"]
    first = host.start_sidecar(active, *sidecar_flags)
    first.wait_for_capacity(8000)

    active.send_signal(fault)
    assert standby.wait_until_ready().list_workers()[first.name].capacity.cpu_milli == 8000
    host.start_sidecar(active, *sidecar_flags).wait_for_capacity(4000)
    first.wait_for_capacity(4000)
    if fault == signal.SIGSTOP:
        active.send_signal(signal.SIGCONT)
        active.wait_for_record("registry.deposed")
        active.wait_for_record("registry.standby")
        assert active.run_cli("book", "late", "--cpu", "1", "--memory", "1").returncode == 69


def test_former_leader_cannot_write(postgres):
    url = postgres.create_database()
    former_leader = Database(url, 10)
    successor = Database(url, 10)
    assert former_leader.acquire() is True
    assert successor.acquire() is False
    postgres.execute("SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory'")
    assert successor.acquire()
    for _ in range(2):  # The second attempt uses a new connection.
        with pytest.raises(UnavailableError):
            former_leader.write([Change(table=HISTORY_TABLE, key="late", value=BookingRules(), undo=lambda: None)])
    assert successor.load(HISTORY_TABLE) == {}
    successor.release()


def test_registry_survives_postgresql_restart(host, postgres):
    registry = host.start_registry("--database", postgres.create_database(), "--lease", "2s")
    sidecar = host.start_sidecar(registry).wait_until_ready()
    postgres.stop()
    try:
        registry.wait_for_record("registry.deposed")
    finally:
        postgres.start()
    host.start_sidecar(registry)
    sidecar.wait_for_capacity(4000)


def test_registry_inactive_on_replica_until_promotion(host, postgres):
    url = postgres.create_database()
    active = host.start_registry("--database", url)
    sidecar = host.start_sidecar(active).wait_until_ready()
    standby = Postgres(host.directory, primary=postgres)
    host.exit_stack.callback(standby.stop)
    name = url.rpartition("/")[2]
    read_only_registry = host.start_registry("--database", standby.get_url(name), wait=False)
    multi_host_registry = host.start_registry(
        "--database", standby.get_url(name).replace(f"/{name}", f",{url.partition('@')[2]}"), wait=False
    )
    assert "is a standby or is read-only" in read_only_registry.wait_for_record("registry.standby")["message"]
    assert read_only_registry.check_health("readiness") == "NOT_SERVING"
    assert read_only_registry.get_records("registry.active") == []
    assert "another registry is active" in multi_host_registry.wait_for_record("registry.standby")["message"]
    multi_host_registry.kill()
    standby.execute("SELECT pg_promote()")
    assert sidecar.name in read_only_registry.wait_until_ready().list_workers()


@pytest.mark.parametrize("operation", ["write", "renew"])
def test_read_only_database_ends_leadership(postgres, operation):
    store = Database(postgres.create_database(), 10)
    assert store.acquire()
    postgres.execute("ALTER SYSTEM SET default_transaction_read_only = on")
    try:
        postgres.execute("SELECT pg_reload_conf()")
        change = Change(table="history", key="late", value=BookingRules(), undo=lambda: None)
        attempt = {"write": lambda: store.write([change]), "renew": store.renew}[operation]
        with pytest.raises(LeadershipLostError, match="read-only"):
            wait_until(attempt)
        wait_until(lambda: not postgres.execute("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"))
    finally:
        postgres.execute("ALTER SYSTEM RESET default_transaction_read_only")
        postgres.execute("SELECT pg_reload_conf()")
        wait_until(lambda: postgres.execute("SHOW transaction_read_only") == [("off",)])


def test_role_without_create_privilege_uses_existing_tables(postgres):
    url = postgres.create_database()
    owner = Database(url, 10)
    assert owner.acquire()
    owner.release()
    postgres.execute("CREATE ROLE plain LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO plain", url)
    plain = Database(url.replace("postgresql://postgres@", "postgres://plain:secret%2Fb%40c@"), 10)
    wait_until(plain.acquire)
    assert plain.load("history") == {}
    assert "secret" not in plain.description
    plain.release()


def test_full_disk_blocks_registration_without_data_loss(host):
    registry = host.start_registry()
    running = host.start_sidecar(registry).wait_until_ready()
    log_size = (registry.directory / "registry.db-wal").stat().st_size
    resource.prlimit(registry.popen.pid, resource.RLIMIT_FSIZE, (log_size, resource.RLIM_INFINITY))
    new = host.start_sidecar(registry)
    new.wait_for_waiting_record("cannot write to sqlite")
    running.wait_for_capacity(4000)
    assert running.check_health() == "SERVING"
    assert new.check_health() == "NOT_SERVING"
    registry.wait_for_record("registry.storage")
    resource.prlimit(registry.popen.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    new.wait_for_capacity(4000)
    workers = registry.restart().wait_until_ready().list_workers()
    assert [worker.capacity.cpu_milli for worker in workers.values()] == [4000, 4000]


@pytest.mark.parametrize(
    ("statement", "expected_error"),
    [
        ("UPDATE alembic_version SET version_num = '9999'", "a later release"),
        ("INSERT INTO bookings VALUES ('k', '{')", "is damaged"),
    ],
)
def test_unreadable_database_exits_65(host, statement, expected_error):
    registry = host.start_registry()
    registry.terminate()
    with closing(sqlite3.connect(registry.directory / "registry.db")) as connection, connection:
        connection.execute(statement)
    assert registry.start().wait() == 65
    assert expected_error in registry.get_output()


def test_default_database_in_xdg_state_home(host):
    registry = host.start_registry("--database", "", env={"XDG_STATE_HOME": host.directory})
    assert registry.terminate() == 0
    assert (host.directory / f"capacity-agent/registry-{registry.port}.db").exists()


def test_database_password_not_printed():
    result = run_cli(
        "registry", "--database", f"postgresql://user:hunter2@127.0.0.1:{reserve_port()}/db?password=hunter2"
    )
    assert result.returncode == 69
    assert "hunter2" not in result.stdout + result.stderr
