"""Finds the programs that tests need. A missing one skips the test, or fails it in CI."""

import os

import pytest

from scripts.binaries import BinaryNotFoundError, find_binary
from tests.support.unit_tests import reject_unit_test


def skip_or_fail(reason):
    """Skip the running test, or fail it if $CI is set."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_binary(name):
    """Return the path of program `name`."""
    reject_unit_test(f"the binary {name}")
    try:
        return find_binary(name)
    except BinaryNotFoundError as error:
        return skip_or_fail(str(error))
