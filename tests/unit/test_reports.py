"""Terminal, JSON, JUnit and Markdown reports, and their compatibility with released versions."""

import io
import json
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from rich.console import Console

from ehs_repro.reports import documents, terminal, words
from ehs_repro.results import Finding, Result, describe_rows

from ..helpers import OLD, RELEASED


def result(verdict, *findings, name="graph-current"):
    diff = 0 if verdict == "pass" else None
    return Result(
        case=name, verdict=verdict, reason="why", max_abs_diff=diff, findings=list(findings)
    )


@pytest.mark.parametrize("diff", [None, 1.0, float("nan")])
def test_a_pass_cannot_carry_a_difference(diff):
    with pytest.raises(ValidationError):
        Result(case="x", verdict="pass", max_abs_diff=diff)


def test_rows_are_described_as_ranges():
    assert [describe_rows(rows) for rows in ([7], [3, 4, 5, 9])] == ["row 7", "rows 3-5, 9"]


@given(st.text(min_size=1))
def test_any_text_gives_well_formed_reports(text):
    results = [result("fail", Finding(kind="crash", message=text), name=text)]
    assert json.loads(documents.as_json(OLD, results))["results"][0]["case"] == text
    assert ElementTree.fromstring(documents.as_junit(OLD, results)).find(".//failure") is not None
    row = documents.as_markdown(OLD, results).split("\n")[4]
    assert row.replace("\\\\", "").replace("\\|", "").count("|") == 7


def test_markup_in_messages_is_escaped():
    text = "[/red] <b>&amp; *a* | `b` \x1b[2J"
    results = [result("fail", Finding(kind="crash", message=text), name="[bold]x")]
    screen = io.StringIO()
    terminal.print_summary(Console(file=screen), results)
    shown = text.replace("\x1b", "\\x1b")
    assert shown in screen.getvalue()
    assert "[bold]x" in screen.getvalue()
    junit = ElementTree.fromstring(documents.as_junit(OLD, results))
    assert junit.find(".//failure").get("message") == shown
    assert r"\[/red\] \<b\>\&amp; \*a\* \| \`b\`" in documents.as_markdown(OLD, results)


def test_the_released_json_keys_are_all_there():
    from ehs_repro.results import RequestResult

    case_keys = """case verdict reason seconds max_abs_diff mismatch_requests requests findings
    enforce_eager mask_padding prompt_lengths block_size num_gpu_blocks_override
    total_prompt_tokens torch cuda_runtime device tolerance raw_abs_diff"""
    request_keys = """request_index prompt_len token_ids_match hidden_states_shape max_abs_diff
    mismatch_rows last_row_sum last_row_mean hidden_states_path"""
    assert set(case_keys.split()) <= set(Result.model_fields)
    assert set(request_keys.split()) <= set(RequestResult.model_fields)


def without_added_keys(value, released):
    if isinstance(released, dict):
        return {key: without_added_keys(value[key], released[key]) for key in released}
    if isinstance(released, list):
        return [without_added_keys(*pair) for pair in zip(value, released, strict=True)]
    return value


@pytest.mark.parametrize(
    "path", ["011f34f/report", "b516b2b/report", "1b3be2e/report", "1b3be2e/canary"]
)
def test_released_report_round_trips_without_loss(path):
    released = json.loads((RELEASED / f"{path}.json").read_text())
    results = [Result(**fields) for fields in released["results"]]
    again = json.loads(documents.as_json(released["vllm"], results))
    assert (again["schema"], again["vllm"]) == (released["schema"], released["vllm"])
    for before, after in zip(released["results"], again["results"], strict=True):
        assert without_added_keys(after, before) == before


def test_a_summary_shows_each_kind_before_any_repeat():
    kinds = ["zeros"] * 5 + ["nan", "shifted", "stray-file"]
    lines = words.explanations(result("fail", *(Finding(kind=k, message=k) for k in kinds)))
    assert lines[:-1] == ["zeros", "nan", "shifted", "stray-file"]
    assert lines[-1].startswith("And 4 more")


def test_long_case_name_does_not_truncate_other_columns():
    screen = io.StringIO()
    terminal.print_summary(Console(file=screen, width=80), [result("pass", name="long" * 40)])
    heading, _, first, *_ = lines = screen.getvalue().splitlines()
    assert (heading.split(), first.split()[1:]) == ([*words.COLUMNS[:-1]], ["pass", "0.0", "-"])
    assert "".join(line.split()[0] for line in lines[2:]) == "long" * 40
