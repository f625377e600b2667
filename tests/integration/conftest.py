"""Fixtures for scenarios. All modules of this package share one control plane and one registry.

A test takes one of two fixtures, and gets a ScenarioEnvironment whose invariants are checked after the test:

`scenario`
    The test runs concurrently with the module's other such tests, because scenarios mostly wait. All selected ones
    start in a thread pool with the module's first test, and pytest's call phase only waits for the result. So the
    test may take `parametrize` arguments but no other fixture, must not restart the registry, and must skip with
    `pytest.skip()`, since a skip mark does not prevent its start.
`exclusive_scenario`
    The test is an ordinary one, and runs after the module's concurrent tests. It may restart the registry.
"""

import inspect
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager

import pytest

from tests.integration.installation import Installation
from tests.integration.scenario_environment import ScenarioEnvironment
from tests.support.apiserver import get_minor_version

_MAX_CONCURRENT_SCENARIOS = 6


@pytest.fixture(scope="package")
def installation(tmp_path_factory):
    """The control plane, registry and kubelet."""
    directory = tmp_path_factory.mktemp("integration")
    with Installation(directory, use_status_proxy=get_minor_version() < 36) as installation:
        yield installation


@pytest.fixture(scope="module")
def scenario_futures(request, installation):
    """Start the module's selected concurrent tests, and yield their futures by test ID."""
    items = [item for item in request.session.items if item.path == request.path and _is_concurrent(item)]
    with ThreadPoolExecutor(_MAX_CONCURRENT_SCENARIOS) as executor:
        yield {item.nodeid: executor.submit(_run_concurrent_test, item, installation) for item in items}
        executor.shutdown(cancel_futures=True)


@pytest.fixture
def scenario(request, scenario_futures):
    """The future for `pytest_pyfunc_call`. The test function itself gets a ScenarioEnvironment in its thread."""
    return scenario_futures[request.node.nodeid]


@pytest.fixture
def exclusive_scenario(installation, scenario_futures):
    """A ScenarioEnvironment that shares the registry with no other running test."""
    wait(scenario_futures.values())
    with _open_environment(installation) as environment:
        yield environment
    if not installation.has_default_registry:
        installation.restart_registry()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Report a concurrent test's result instead of calling its function a second time."""
    if not _is_concurrent(pyfuncitem):
        return None
    pyfuncitem.funcargs["scenario"].result()
    return True


def _is_concurrent(item):
    return "scenario" in inspect.signature(item.function).parameters


def _run_concurrent_test(item, installation):
    arguments = item.callspec.params if hasattr(item, "callspec") else {}
    fixture_names = inspect.signature(item.function).parameters.keys() - {"scenario", *arguments}
    assert not fixture_names, f"a test that takes `scenario` cannot take the fixtures {sorted(fixture_names)}"
    with _open_environment(installation) as environment:
        item.function(scenario=environment, **arguments)


@contextmanager
def _open_environment(installation):
    with closing(ScenarioEnvironment(installation)) as environment:
        yield environment
        environment.check_invariants()
