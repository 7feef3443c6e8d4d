"""The generated reference pages are current, and their sources describe everything they list."""

import importlib
import re
from typing import get_args

import pytest

from ehs_repro.catalog import shipped
from ehs_repro.results import CONDITIONS, Condition

from ..helpers import ROOT

DOCS = ROOT / "docs"
PAGES = ["bugs.md", "cases.md", "conditions.md"]


@pytest.fixture
def writing(monkeypatch):
    """The package behind scripts/write-docs, with its reference-page generator imported."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    importlib.import_module("writing.reference")
    return importlib.import_module("writing")


def test_every_generated_page_is_tested(writing):
    assert sorted(writing.reference.PAGES) == PAGES


@pytest.mark.parametrize("page", PAGES)
def test_a_generated_page_is_current(writing, page):
    expected = writing.markdown.page_with(page, writing.reference.PAGES[page]())
    assert (DOCS / page).read_text("utf-8") == expected, "run scripts/write-docs"


def test_every_condition_is_described_in_one_sentence():
    assert list(CONDITIONS) == list(get_args(Condition))
    one_sentence = re.compile(r"[^.]+ [^.]+\.")
    assert [name for name, text in CONDITIONS.items() if not one_sentence.fullmatch(text)] == []


def test_every_case_and_patch_has_a_row():
    rows = re.findall(r"^\| \[?`([\w-]+)`", (DOCS / "cases.md").read_text("utf-8"), re.MULTILINE)
    assert {*shipped.case_files(), *shipped.patch_files()} <= set(rows)


def test_every_link_to_an_unreported_bug_has_a_heading():
    linked = re.findall(r"\(bugs\.md#([\w-]+)\)", (DOCS / "cases.md").read_text("utf-8"))
    headings = re.findall(r"^### (.+)", (DOCS / "bugs.md").read_text("utf-8"), re.MULTILINE)
    assert set(linked) == set(headings)
