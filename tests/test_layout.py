"""The rules of the test suite itself."""

import ast

import pytest

from tests.support import binaries, processes
from tests.support.apiserver import ApiServer
from tests.support.environment import ProcessEnvironment
from tests.support.unit_tests import has_integration_dependency

# Static analysis does not look inside a dictionary, so a test that calls these remains a unit test.
INDIRECT_HELPERS = {"binary": binaries.require_binary, "command": processes.run_cli}


def find_imported_test_modules(source):
    """Return the dotted names that `source` imports from, or as, a `test_*` module."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module or ''}.{alias.name}" for alias in node.names]
    return [name for name in names if ".test_" in f".{name}"]


def test_no_file_imports_test_module():
    paths = sorted((processes.REPO / "tests").rglob("*.py"))
    imports = [f"{path}: {name}" for path in paths for name in find_imported_test_modules(path.read_text())]
    assert imports == [], "move the shared code into a helper module"


@pytest.mark.parametrize(
    "source",
    [
        "import tests.cli.test_a",
        "from tests.cli.test_a import b",
        "from tests.cli import test_a",
        "from . import test_a",
    ],
)
def test_import_of_test_module_detected(source):
    assert len(find_imported_test_modules(source)) == 1


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        pytest.param(lambda: ApiServer("directory"), True, id="class"),
        pytest.param(lambda: ProcessEnvironment("directory"), True, id="base class of a referenced class"),
        pytest.param(lambda: binaries.require_binary("etcd"), True, id="module attribute"),
        pytest.param(lambda: lambda: processes.run_cli(), True, id="nested function"),
        pytest.param(lambda: processes.wait_until(bool), False, id="other helper"),
    ],
)
def test_integration_dependency_detected(function, expected):
    assert has_integration_dependency([function]) is expected


@pytest.mark.parametrize("helper_name", INDIRECT_HELPERS)
def test_unit_test_with_integration_dependency_fails(helper_name):
    with pytest.raises(AssertionError, match="a unit test requested"):
        INDIRECT_HELPERS[helper_name]("--version")
