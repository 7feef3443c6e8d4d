"""Cache writes are judged by their effect, and each wrong row is traced to the write behind it."""

import pytest

from .helpers import SMALL_CASE

REPLACE_WRITE = """
import torch
from vllm.model_executor.models import extract_hidden_states as extraction
from ehs_repro.worker.releases import by_slot

write = extraction.basic_cache
prefills = []

def patched(rows, cache, slots):
    if len(rows) == 20:
        prefills.append(slots.clone())
    decoding = prefills and len(rows) <= 2
    {}

extraction.basic_cache = patched
"""
TWO_REQUESTS = SMALL_CASE + "\n[[requests]]\nprompt_len = 20\n"
DECODING = SMALL_CASE + "max_tokens = 3\n"


@pytest.fixture
def cache_write_patch(write):
    """A function that writes a patch which replaces vLLM's cache write with the given code."""
    return lambda body: write("patch.py", REPLACE_WRITE.format(body))


def test_clamping_padding_slots_also_fixes_the_old_release(old, cache_write_patch):
    assert (
        old.run(
            "graph-current", cache_write_patch("write(rows, cache, slots.clamp_min(0))")
        ).verdict
        == "pass"
    )


def test_padding_write_fails_even_if_the_correct_row_is_written_last(old, cache_write_patch):
    result = old.run(
        "graph-current", cache_write_patch("write(rows.flip(0), cache, slots.flip(0))")
    )
    assert (result.verdict, result.max_abs_diff) == ("fail", None)
    assert result.requests[0].max_abs_diff == 0
    (finding,) = result.findings
    assert (finding.kind, finding.cause, finding.slots) == ("cache-damage", "padding-write", [79])


@pytest.mark.parametrize(
    ("case", "body", "kind", "cause", "text"),
    [
        (
            SMALL_CASE,
            "write(rows[:-2], cache, slots[:-2])",
            "zeros",
            "never-written",
            "rows 18-19: the saved hidden states are all zeros. "
            "Nothing was ever written to cache slots 34-35.",
        ),
        (
            SMALL_CASE,
            "write(rows, cache, slots); write(rows[5:6], cache, slots[3:4])",
            "shifted",
            "double-write",
            "row 3: the saved hidden states are misplaced within the request: they belong to its "
            "own position 5, shifted by -2. Step 0 stored 2 rows instead of one in cache slot 19",
        ),
        (
            DECODING,
            "write(rows, cache, slots); decoding and write(rows[:1] * 0, cache, prefills[0][4:5])",
            "zeros",
            "overwritten",
            "row 4: the saved hidden states are all zeros. "
            "Step 1 overwrote this row in cache slot 20, at vllm/",
        ),
        (
            DECODING,
            "write(rows, cache, slots); decoding and by_slot(cache)[1, 4].mul_(3)",
            "wrong-values",
            "overwritten",
            "row 4: the saved hidden states match nothing that this model computes for any token. "
            "Step 1 overwrote this row in cache slot 20.",
        ),
        (
            TWO_REQUESTS,
            "write(rows.roll(20, 0), cache, slots)",
            "other-request",
            None,
            "request 0, rows 0-19: the saved hidden states belong to positions 0-19 of request 1.",
        ),
        (
            SMALL_CASE,
            "write(rows.flip(1), cache, slots)",
            "other-layer",
            None,
            "rows 0-19: saved column 0 holds layer 10, but should hold layer 2.",
        ),
    ],
    ids=["never-written", "double-write", "overwritten", "scaled", "other-request", "other-layer"],
)
def test_wrong_rows_are_explained(newest, write, cache_write_patch, case, body, kind, cause, text):
    finding = newest.run(write("case.toml", case), cache_write_patch(body)).findings[0]
    assert (finding.kind, finding.cause) == (kind, cause)
    assert text in finding.message
