"""Separates unit tests from integration tests.

Each helper that provides a server, a fetched binary, a capacity-agent process or a seeded simulation of the registry
calls `reject_unit_test`. A test is an integration test if its code or its fixtures refer to that function, directly or
through other helpers under `tests/`. All other tests are unit tests.
"""

import inspect
from contextvars import ContextVar
from functools import cache

is_unit_test_running = ContextVar("is_unit_test_running", default=False)


def reject_unit_test(dependency):
    """Fail if the running test is a unit test. `dependency` names what the test requested."""
    assert not is_unit_test_running.get(), (
        f"a unit test requested {dependency}: remove that dependency, or add @pytest.mark.integration"
    )


def has_integration_dependency(functions):
    """Return whether any of `functions` refers to `reject_unit_test`, directly or through other test helpers."""
    pending = [inspect.unwrap(function) for function in functions]
    visited = set()
    while pending:
        definition = pending.pop()
        if definition is reject_unit_test:
            return True
        if definition not in visited:
            visited.add(definition)
            pending += _find_references(definition)
    return False


@cache
def _find_references(definition):
    """Return the functions and classes under `tests/` to which the function or class `definition` refers."""
    if inspect.isclass(definition):
        return _select_test_definitions([*definition.__bases__, *vars(definition).values()])
    if not inspect.isfunction(definition):
        return []
    names = _collect_names(definition.__code__)
    values = [definition.__globals__.get(name) for name in names]
    modules = [value for value in values if inspect.ismodule(value)]
    values += [vars(module).get(name) for module in modules for name in names]
    return _select_test_definitions(values)


def _collect_names(code):
    """Return the global and attribute names in `code` and in its nested functions."""
    names = set(code.co_names)
    for nested_code in filter(inspect.iscode, code.co_consts):
        names |= _collect_names(nested_code)
    return names


def _select_test_definitions(values):
    definitions = [inspect.unwrap(value) for value in values if inspect.isroutine(value) or inspect.isclass(value)]
    return [value for value in definitions if str(getattr(value, "__module__", "")).startswith("tests.")]
