"""Parsing of booking sizes."""

import pytest

from capacity_agent.bookings.model import Size, parse_size
from capacity_agent.core.errors import InputError
from capacity_agent.core.resources.amounts import CPU, MEMORY
from tests.bookings.ledger_fixture import GI, MI


@pytest.mark.parametrize(
    ("text", "resource", "minimum", "maximum"),
    [
        ("2", CPU, 2000, 2000),
        ("2+", CPU, 2000, None),
        ("2-4", CPU, 2000, 4000),
        ("2-2", CPU, 2000, 2000),
        ("500m-1.5", CPU, 500, 1500),
        ("+2", CPU, 2000, 2000),
        ("1e-3", CPU, 1, 1),
        ("1E-3+", CPU, 1, None),
        ("1e-3-2e-3", CPU, 1, 2),
        ("1e+1+", CPU, 10_000, None),
        ("1n", CPU, 1, 1),
        ("512Mi-1Gi", MEMORY, 512 * MI, GI),
        ("512Mi+", MEMORY, 512 * MI, None),
        ("1G", MEMORY, 10**9, 10**9),
        ("1e3-1Ki", MEMORY, 1000, 1024),
    ],
)
def test_parse_size_accepts_exact_minimum_and_range(text, resource, minimum, maximum):
    assert parse_size(text, resource) == Size(minimum, maximum)


@pytest.mark.parametrize(
    "text",
    ["", "+", "-", "-2", "2-", "2++", "2+4", "2-4+", "2-4-6", "2--4", "2 - 4", " 2", "two", "2GB", "1e", "1e99", "NaN"],
)
def test_parse_size_rejects_invalid_text(text):
    with pytest.raises(InputError, match=r"write it like|must be zero or more|must fit in 64 bits"):
        parse_size(text, CPU)


@pytest.mark.parametrize("text", ["4-2", "1Gi-512Mi"])
def test_parse_size_rejects_inverted_range(text):
    with pytest.raises(InputError, match="the maximum is below the minimum"):
        parse_size(text, MEMORY)
