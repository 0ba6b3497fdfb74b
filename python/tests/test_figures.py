"""The manual's figures are those of the results file."""

import json

import pytest

import page
import tables

RESULTS = json.loads(page.RESULTS.read_bytes())


@pytest.mark.parametrize("path", page.PAGES, ids=lambda path: path.name)
def test_a_page_is_current(path):
    text = path.read_text(encoding="utf-8")
    assert tables.headline(RESULTS) in text
    assert page.filled(text, RESULTS) == text, "run bench/page.py"


def test_no_case_is_left_off_the_page():
    text = page.PAGES[1].read_text(encoding="utf-8")
    assert [name for name in RESULTS if f"| `{name}` |" not in text and name.replace("-", " ") not in text] == []
