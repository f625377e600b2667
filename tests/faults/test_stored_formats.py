"""The current code opens the database and the state.json of every release without loss."""

import json
import sqlite3
from contextlib import closing

import msgspec
import psycopg
import pytest

from capacity_agent.bookings.model import Booking
from capacity_agent.bookings.quota.tenant_usage import UsageHistoryEntry
from capacity_agent.registry.state.registration import Registration
from capacity_agent.sidecar.output.checkpoint import _CheckpointData
from tests.support.processes import REPO

FIXTURE_DIRECTORY = REPO / "tests/testdata/stored"
ROW_TYPES = {"registrations": Registration, "bookings": Booking, "history": UsageHistoryEntry}
# 0.1.0's fixtures are named after the schema version.
FIXTURE_NAMES = ["0001", "0.2.0"]


def read_fixture(file_name):
    return (FIXTURE_DIRECTORY / file_name).read_text()


def restore_database(url, file_name):
    script = read_fixture(file_name)
    if url.startswith("sqlite:"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(script)
        return
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(script)


def flatten_json(value, path="$"):
    """Return a mapping from the path of each leaf to its JSON text. An array's length is also a leaf."""
    if isinstance(value, dict):
        leaves = {}
        children = value.items()
    elif isinstance(value, list):
        leaves = {f"{path}.length": str(len(value))}
        children = enumerate(value)
    else:
        return {path: json.dumps(value)}
    for key, child in children:
        leaves |= flatten_json(child, f"{path}.{key}")
    return leaves


def find_changed_paths(stored_text, struct_type):
    """Return the paths whose values are lost or changed by decoding and encoding. Added keys are ignored."""
    encoded_text = msgspec.json.encode(msgspec.json.decode(stored_text, type=struct_type))
    stored_leaves = flatten_json(json.loads(stored_text))
    encoded_leaves = flatten_json(json.loads(encoded_text))
    return [path for path, value in stored_leaves.items() if encoded_leaves.get(path) != value]


@pytest.mark.parametrize("table", ROW_TYPES)
@pytest.mark.parametrize("fixture_name", FIXTURE_NAMES)
def test_database_rows_round_trip(fixture_name, table):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(read_fixture(f"{fixture_name}.sql"))
        rows = connection.execute(f"SELECT key, data FROM {table}").fetchall()
    assert rows
    for key, stored_text in rows:
        assert find_changed_paths(stored_text, ROW_TYPES[table]) == [], key


@pytest.mark.parametrize("fixture_name", FIXTURE_NAMES)
def test_state_file_round_trips(fixture_name):
    assert find_changed_paths(read_fixture(f"{fixture_name}-state.json"), _CheckpointData) == []


def test_round_trip_detects_renamed_field_and_ignores_added_field():
    class Unsafe(msgspec.Struct):
        fixed_share: int | None = None

    class Safe(msgspec.Struct):
        fixed_share: int | None = msgspec.field(default=None, name="held")
        added: int = 0

    assert find_changed_paths('{"held": 3}', Unsafe) == ["$.held"]
    assert find_changed_paths('{"held": 3}', Safe) == []


def test_registry_opens_database_of_0_1_0(host, database):
    restore_database(database, "0001.sql")
    workers = host.start_registry("--database", database, "--quota", "batch=75,25").list_workers(detail=True)
    cpu_by_worker = {name: worker.capacity.cpu_milli for name, worker in workers.items()}
    assert cpu_by_worker == {"fixed": 2000, "limited": 2000, "refused": 0}
    assert workers["fixed"].decision.cpu.fixed
    (open_ended,) = workers["fixed"].bookings
    assert open_ended.tenant == "batch"
    assert not open_ended.cpu.HasField("maximum")
    assert open_ended.memory.maximum == 2**30
    (nightly,) = workers["limited"].bookings
    assert nightly.id == "nightly"
    assert nightly.period.seconds == 86400


def test_registry_opens_database_of_0_2_0(host, database):
    restore_database(database, "0.2.0.sql")
    worker = host.start_registry("--database", database, "--quota", "batch=75,25").list_workers(detail=True)["fixed"]
    assert worker.capacity.cpu_milli == 2000
    assert worker.capacity.memory_bytes == 2**32
    assert worker.decision.cpu.fixed
    assert worker.decision.cpu.count_origin == "8 replicas on 2 nodes"
    assert worker.version == "0.2.0"
    nightly = {booking.id: booking for booking in worker.bookings}["nightly"]
    assert nightly.tenant == "batch"
    assert nightly.cpu.maximum == 1000
    assert nightly.period.seconds == 86400


@pytest.mark.parametrize("fixture_name", FIXTURE_NAMES)
def test_sidecar_restores_capacity_from_state_file(host, fixture_name):
    registry = host.start_registry(wait=False)
    registry.kill()
    files = {"/state/state.json": read_fixture(f"{fixture_name}-state.json")}
    sidecar = host.start_sidecar(
        registry, "--worker-name", "fixed", "--workers-per-node", "4", export="fixed", files=files
    )
    assert sidecar.wait_until_ready().read_exported_capacity() == (2000, 2**32)
