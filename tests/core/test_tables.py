from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logdens.core.tables import MAX_ROWS, Table, format_rounded


def test_text_separates_column_groups():
    table = Table(["", "a", "b", "c"], [["row", "1", "22", "3"]], "Title", ["Note."], [("two", 2), ("longer", 1)])
    assert table.to_text().splitlines() == [
        "Title",
        "    | two   | longer",
        "    | a   b |      c",
        "row | 1  22 |      3",
        "Note.",
    ]


def test_html_escapes_text():
    text = '<script>&"</td>'
    root = ElementTree.fromstring(Table([text, text], [[text, text]], text, [text], [(text, 1)]).to_html())
    assert list(root.itertext()) == [text] * 7


def test_long_table_is_truncated_in_the_middle():
    lines = Table(["", "x"], [[str(i), "1"] for i in range(5000)]).to_text().splitlines()
    assert len(lines) == MAX_ROWS + 2
    assert lines[31].startswith("(4,940 more)")
    assert lines[-1].startswith("4999")


@pytest.mark.parametrize(
    ("value", "resolution", "text"),
    [(1.23456, 0.02, "1.235"), (-0.0001, 0.5, "0.00"), (1e9 + 0.26, 1, "1000000000.3"), (np.nan, 1, "-"), (2, 0, "2")],
)
def test_numbers_are_rounded_to_their_resolution(value, resolution, text):
    assert format_rounded(value, resolution) == text


@given(st.floats(-1e9, 1e9), st.integers(-200, 200))
def test_rounding_error_is_below_resolution(value, exponent):
    scale = 10.0**exponent
    assert abs(float(format_rounded(value * scale, scale)) - value * scale) <= 0.51 * scale
