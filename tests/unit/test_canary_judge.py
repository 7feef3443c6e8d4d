"""How `canary` judges saved files, tested on synthetic rows without a server."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehs_repro.canary import judge
from ehs_repro.canary.attempt import Attempt
from ehs_repro.canary.reading import SavedFile
from ehs_repro.canary.verdicts import judge_scenario

from ..fake_server import rows_of

PROMPT, OTHER_PROMPT = [*range(1, 41)], [*range(101, 141)]


def saved(tokens, reference=None, noise=0.01, seed=0, **fields):
    rows = rows_of(tokens)
    rows += noise * np.random.default_rng([seed, bool(reference)]).standard_normal(rows.shape)
    return SavedFile(tokens, [], rows, [*tokens], [*rows.shape], reference, **fields)


def noise_of(level=0.01):
    reference = saved(PROMPT, noise=level)
    return judge.measure_noise(reference, [saved(PROMPT[:30], reference, level)])


@pytest.fixture
def files():
    """Three files: a reference, a repeat of the reference's prompt, and a different prompt."""
    reference = saved(PROMPT)
    return [reference, saved(PROMPT, reference), saved(OTHER_PROMPT)]


def found(files):
    return [
        (each.finding.request, each.finding.kind, each.finding.rows, each.is_certain)
        for each in judge.suspicions(files, noise_of())
    ]


@given(st.floats(0, 0.08), st.integers(1, 1000), st.integers(1, len(PROMPT)))
def test_noise_alone_is_never_suspected(level, seed, length):
    reference = saved(PROMPT, noise=level, seed=seed)
    files, noise = [reference, saved(PROMPT[:length], reference, level, seed)], noise_of(level)
    assert (judge.suspicions(files, noise), judge.count_compared(files, noise)) == ([], 2)


def test_rows_of_another_request_are_traced_to_it(files):
    files[1].rows[5:7] = files[2].rows[9:11]
    assert found(files) == [(1, "other-request", [5, 6], True)]
    assert "position 9 of request 2" in judge.suspicions(files, noise_of())[0].finding.message


def test_shifted_rows(files):
    files[1].rows[10:13] = files[0].rows[11:14]
    assert found(files) == [(1, "shifted", [10, 11, 12], True)]


def test_swapped_columns(files):
    files[1].rows[3] = files[1].rows[3, ::-1].copy()
    assert found(files) == [(1, "other-layer", [3], True)]


@pytest.mark.parametrize(
    ("rows", "columns", "is_certain"),
    [([7], [0], False), ([7], [0, 1, 2], True), ([7, 8, 9, 10], [0], True)],
    ids=["as a routing flip would", "in every column", "in consecutive rows"],
)
def test_wrong_values_are_certain_only_if_moe_routing_cannot_explain_them(
    files, rows, columns, is_certain
):
    place = np.ix_(rows, columns)
    files[1].rows[place] *= -1
    assert found(files) == [(1, "wrong-values", rows, is_certain)]


def test_wrong_token_ids_are_reported_and_their_rows_are_not_compared(files):
    files[1].token_ids[0] += 1
    assert found(files) == [(1, "wrong-token-ids", [], True)]
    assert judge.count_compared(files, noise_of()) == 0


@pytest.mark.parametrize("stale_files", [0, 1, 2])
def test_a_column_is_stale_only_if_it_ignores_every_changed_token(stale_files):
    reference = saved(PROMPT)
    changed = [saved([*PROMPT[:-1], n], reference, has_other_last_token=True) for n in (77, 78)]
    for file in changed[:stale_files]:
        file.rows[-1, 2] = reference.rows[-1, 2]
    expected = [(1, "leftover", [39], True)] if stale_files == len(changed) else []
    assert found([reference, *changed]) == expected


def test_nothing_is_compared_when_noise_is_as_large_as_the_signal(files):
    noise = noise_of(1.0)
    assert (noise.too_noisy_columns, judge.count_compared(files, noise)) == ([0, 1, 2], 0)


@pytest.mark.parametrize(
    ("requests", "rows", "first_tokens", "verdict"),
    [
        ([1], [0], range(1, 8), "fail"),
        ([1, 2], [0], range(1, 8), "fail"),
        ([1], [0], [1, 2, 1, 3, 4, 4, 5], "fail"),
        ([1], [0], [1], "pass"),
        ([1, 2], [3, 9, 14], range(1, 8), "pass"),
    ],
    ids=[
        "same request",
        "moves in the batch",
        "a text recurs",
        "always BOS",
        "moves with the text",
    ],
)
def test_a_small_error_fails_if_its_row_is_wrong_whatever_the_text(
    requests, rows, first_tokens, verdict
):
    connection = SimpleNamespace(files_compared=0, info=SimpleNamespace(block_size=16))
    repeats = zip(*map(itertools.cycle, (requests, rows, first_tokens)), strict=False)

    def send():
        request, row, first_token = next(repeats)
        reference = saved(tokens := [first_token, *PROMPT[10:]])
        files = [reference, saved(tokens, reference), saved(tokens, reference)]
        files[request].rows[row, 0] *= 1.5
        return Attempt(connection, None, is_light=False, spare_tokens=0, saved=files)

    assert judge_scenario("crowd", send, noise_of(), is_long=False).verdict == verdict
