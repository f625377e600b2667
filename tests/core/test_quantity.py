"""The parser of Kubernetes quantities."""

import json
import math
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capacity_agent.core.errors import InputError
from capacity_agent.core.resources.amounts import CPU, MEMORY
from capacity_agent.core.resources.quantity import INT64_MAX, parse_quantity
from tests.support.processes import REPO

FACTORS = {"": 1, "m": Fraction(1, 1000), "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


def parse_or_none(text, resource):
    try:
        return parse_quantity(text, resource)
    except InputError:
        return None


def test_quantity_matches_kubernetes():
    """Kubernetes also accepts negative, digitless and overflowing quantities, which this parser rejects."""
    for row in map(json.loads, (REPO / "tests/testdata/quantities.jsonl").read_text().splitlines()):
        text = row["input"]
        if re.search(r"[eE][+-]?[0-9]{10}", text):
            continue  # The exponent overflows in Go.
        exact_value = Fraction(row["exact"] or 0)
        is_digitless = not re.match(r"[+-]?\.?[0-9]", text)
        is_saturated = exact_value == INT64_MAX and text.endswith("i")
        is_rejected = is_digitless or is_saturated or exact_value < 0
        for resource, kubernetes_value in ((CPU, row["milli"]), (MEMORY, row["value"])):
            expected = None if is_rejected else kubernetes_value
            assert parse_or_none(text, resource) == expected, text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.5Gi", 2**29),
        ("1.5Ti", 3 * 2**39),
        ("1Ei", 2**60),
        ("1E", 10**18),
        ("129e6", 129_000_000),
        (".5", 1),
        ("5.", 5),
        ("3060164198400m", 3060164199),
        ("1e-999999999", 1),
    ],
)
def test_quantity_rounded_up(text, expected):
    assert parse_quantity(text, MEMORY) == expected


@pytest.mark.parametrize(
    "text",
    ["inf", "NaN", "1_000", "1K", "1e3Ki", "1Xi", "", "1e400", "1e" + "9" * 200, "9" * 10**5, "Gi", ".", "+", "1\n"],
    ids=lambda text: text[:10],
)
def test_invalid_quantity_rejected(text):
    with pytest.raises(InputError, match=r"not a quantity|too large"):
        parse_quantity(text, MEMORY)


@given(st.integers(0, 10**6), st.text("0123456789", max_size=12), st.sampled_from(sorted(FACTORS)))
def test_quantity_matches_exact_fraction(integer_part, decimals, suffix):
    exact = Fraction(f"{integer_part}.{decimals}0") * FACTORS[suffix]
    text = f"{integer_part}.{decimals}{suffix}"
    assert parse_quantity(text, CPU) == math.ceil(exact * 1000)
    assert parse_quantity(text, MEMORY) == math.ceil(exact)


@given(st.text("0123456789+-.eEKMGimn_ ٣", max_size=12))
def test_arbitrary_text_parses_or_raises_input_error(text):
    assert 0 <= (parse_or_none(text, CPU) or 0) <= INT64_MAX
