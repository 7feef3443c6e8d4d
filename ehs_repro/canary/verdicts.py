"""Turns attempts at a scenario into its result.

Damage beyond any noise fails at once. A smaller deviation fails only if it comes back in the same
rows with other text.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ..policy import outcome
from ..results import Finding, RequestResult, Result
from . import judge
from .attempt import Trial
from .judge import Noise

_TRIES_FOR_THE_SAME_ROWS = 6
_RUN = 4


def result_of(
    name: str, trial: Trial, noise: Noise | None, findings: list[Finding], **fields: Any
) -> Result:
    edges = sorted(trial.conditions)
    findings = [finding.changed(edges=edges) for finding in findings]
    errors = [noise.scale.errors(saved) for saved in trial.saved] if noise else []
    requests = [
        RequestResult(
            request_index=number,
            prompt_len=len(saved.tokens),
            token_ids_match=saved.token_ids == saved.tokens,
            hidden_states_shape=saved.shape,
            mismatch_rows=sorted({row for f in findings if f.request == number for row in f.rows}),
        )
        for number, saved in enumerate(trial.saved)
    ]
    verdict = outcome("vllm", findings[0].message) if findings else outcome(None, "")
    return Result(
        case=name,
        findings=findings,
        requests=requests,
        edges=edges,
        notes=[f"It could not confirm {what}." for what in trial.unconfirmed],
        relative_diff=max((float(each.max()) for each in errors if each.size), default=None),
        tolerance=round(float(noise.tolerance.max()), 3) if noise else None,
        block_size=trial.link.facts.block,
        **verdict | fields,
    )


def _without_a_verdict(reason: str) -> dict[str, Any]:
    return outcome("no-evidence", reason) | {"max_abs_diff": None}


def _why_rows_cannot_be_judged(noise: Noise | None) -> str | None:
    if noise is None:
        return "The server's noise could not be measured, so no row was compared."
    for column in noise.drowned_columns:
        return (
            f"Noise and signal cannot be told apart: in column {column}, the same row differs by "
            f"{noise.usual[column]:.2g}, and other rows by {noise.signal[column]:.2g}."
        )
    return None


def judge_scenario(
    name: str, play: Callable[[], Trial], noise: Noise | None, is_long: bool
) -> Result:
    first = play()
    first.link.files_compared += judge.count_compared(first.saved, noise)
    found = judge.suspicions(first.saved, noise)
    # What even the first request has, alone, is not this scenario's own.
    usual = {each.finding.kind for each in found if each.finding.request == 0}
    found.sort(key=lambda each: (not each.is_certain, each.finding.kind in usual))
    findings = [each.finding for each in found]
    if any(each.is_certain for each in found):
        return result_of(name, first, noise, findings)
    if why := _why_rows_cannot_be_judged(noise):
        return result_of(name, first, noise, [], **_without_a_verdict(why))
    assert noise
    doubted = [each for each in found if not (each.is_isolated and (noise.flips or is_long))]
    # How far a wrong state moves the rows after it depends on their text.
    is_a_run = not noise.flips and any(_has_a_run(each.finding.rows) for each in doubted)
    may_miss = _TRIES_FOR_THE_SAME_ROWS // 2 if is_a_run else 0
    repeats = [first]

    def play_again() -> Trial:
        repeats.append(play())
        return repeats[-1]

    if _stray_in_the_same_rows(judge.places(doubted, first.saved), play_again, noise, may_miss):
        return result_of(name, first, noise, findings)
    for repeat in repeats[1:]:
        if certain := certain_findings(repeat, noise):
            return result_of(name, repeat, noise, certain)
    result = result_of(name, first, noise, [])
    if strays := sum(len(finding.rows) for finding in findings):
        result.notes.append(f"Rows that strayed as with a flipped choice of expert: {strays}.")
    return result


def certain_findings(trial: Trial, noise: Noise | None) -> list[Finding]:
    return [each.finding for each in judge.suspicions(trial.saved, noise) if each.is_certain]


def _has_a_run(rows: list[int]) -> bool:
    return any(
        last - first == _RUN - 1 for first, last in zip(rows, rows[_RUN - 1 :], strict=False)
    )


def _stray_in_the_same_rows(
    places: dict[tuple[int, int], int], play: Callable[[], Trial], noise: Noise, may_miss: int
) -> bool:
    """A flipped choice of expert follows the text. Of a fault's rows, most stay where they are."""
    at_first = Counter(request for request, _ in places)
    for _ in range(_TRIES_FOR_THE_SAME_ROWS):
        if not places:
            return False
        saved = play().saved
        again = judge.places(judge.suspicions(saved, noise), saved)
        back = {at: text for at, text in places.items() if again.get(at, text) != text}
        left = Counter(request for request, _ in back)
        back = {at: text for at, text in back.items() if 2 * left[at[0]] >= at_first[at[0]]}
        if back or not may_miss:
            places = back
        else:
            may_miss -= 1
    return bool(places)
