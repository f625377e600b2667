"""The fixtures that all tests share, and the hooks that mark each test as `unit` or `integration`."""

import pytest
from hypothesis import HealthCheck, settings

from tests.support.apiserver import ApiServer
from tests.support.environment import ProcessEnvironment
from tests.support.postgres import Postgres
from tests.support.unit_tests import has_integration_dependency, is_unit_test_running

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "unit: needs no server, fetched binary or capacity-agent process (automatic)")
    config.addinivalue_line("markers", "integration: not a unit test (automatic, if the test's helpers show it)")


def pytest_itemcollected(item):
    """Mark `item` as `unit` or `integration`, unless it is already marked `integration`."""
    if item.get_closest_marker("integration"):
        return
    fixtures = [fixture.func for overrides in item._fixtureinfo.name2fixturedefs.values() for fixture in overrides]
    item.add_marker("integration" if has_integration_dependency([item.function, *fixtures]) else "unit")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Enable `reject_unit_test` during the setup, call and teardown of a unit test."""
    with is_unit_test_running.set(item.get_closest_marker("unit") is not None):
        return (yield)


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    """The API server that all tests of this process share. A test that changes cluster-wide rules starts its own."""
    server = ApiServer(tmp_path_factory.mktemp("api"))
    yield server
    server.close()


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    """The PostgreSQL server that all tests of this process share."""
    server = Postgres(tmp_path_factory.mktemp("postgres"))
    yield server
    server.stop()


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.integration)])
def database(request, tmp_path):
    """The URL of an empty database."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/shared.db"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
def host(tmp_path):
    """A `ProcessEnvironment` outside Kubernetes."""
    environment = ProcessEnvironment(tmp_path)
    with environment.exit_stack:
        yield environment


@pytest.fixture
def k8s(tmp_path, api):
    """A `ProcessEnvironment` with an API server and its own node, which has `NODE_CPU` and `NODE_MEMORY`."""
    environment = ProcessEnvironment(tmp_path, api)
    environment.add_node()
    with environment.exit_stack:
        yield environment
