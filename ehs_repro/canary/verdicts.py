"""Runs a scenario, repeats it if the outcome is unclear, and builds its result.

Damage that numerical noise cannot explain fails at once. A smaller difference between two files'
hidden states for the same tokens fails only if it recurs in the same rows with different text.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ..policy import outcome
from ..results import Finding, RequestResult, Result
from . import judge
from .attempt import Attempt
from .judge import Noise

_MAX_REPEATS, _MIN_TEXTS = 6, 4
_RUN = 4


def result_of(
    name: str, attempt: Attempt, noise: Noise | None, findings: list[Finding], **fields: Any
) -> Result:
    """Build the result of one run of the scenario `name`, which fails if there are `findings`.

    `noise` gives the tolerance and the relative errors to report. `fields` sets further fields of
    the result, or overrides its verdict.
    """
    conditions = sorted(attempt.conditions)
    findings = [finding.changed(edges=conditions) for finding in findings]
    errors = [noise.scale.errors(saved) for saved in attempt.saved] if noise else []
    requests = [
        RequestResult(
            request_index=number,
            prompt_len=len(saved.tokens),
            token_ids_match=saved.token_ids == saved.tokens,
            hidden_states_shape=saved.shape,
            mismatch_rows=sorted({row for f in findings if f.request == number for row in f.rows}),
        )
        for number, saved in enumerate(attempt.saved)
    ]
    if "cause" not in fields:
        fields |= outcome("vllm", findings[0].message) if findings else outcome(None, "")
    return Result(
        case=name,
        findings=findings,
        requests=requests,
        edges=conditions,
        notes=[f"Could not confirm {description}." for description in attempt.unconfirmed],
        relative_diff=max((float(each.max()) for each in errors if each.size), default=None),
        tolerance=round(float(noise.tolerance.max()), 3) if noise else None,
        block_size=attempt.connection.info.block_size,
        **fields,
    )


def _why_rows_cannot_be_judged(noise: Noise | None) -> str | None:
    if noise is None:
        return (
            "No hidden states were compared, because the files saved for measuring the server's "
            "numerical noise were missing or damaged."
        )
    for column in noise.too_noisy_columns:
        return (
            "The server is too noisy to detect wrong rows. In one saved layer (column "
            f"{column}), rows that should be equal have a relative error of "
            f"{noise.level[column]:.2g}, and rows of different tokens differ by only "
            f"{noise.signal[column]:.2g}."
        )
    return None


def judge_scenario(
    name: str, send: Callable[[], Attempt], noise: Noise | None, is_long: bool
) -> Result:
    """Run the scenario `name` by calling `send`, and return its result.

    If some rows differ from those of the same tokens sent alone, by an amount that could be
    numerical noise, the scenario is repeated up to six times with new text. It fails if the same
    rows stay wrong. Scattered wrong rows are accepted as noise without repeating if `is_long` marks
    the scenario as costly, or if `noise` suggests an MoE model.
    """
    first = send()
    first.connection.files_compared += judge.count_compared(first.saved, noise)
    found = judge.suspicions(first.saved, noise)
    # Request 0 is sent alone, so a kind of fault that it also has is not specific to this
    # scenario. List those kinds last.
    general_kinds = {each.finding.kind for each in found if each.finding.request == 0}
    found.sort(key=lambda each: (not each.is_certain, each.finding.kind in general_kinds))
    findings = [each.finding for each in found]
    if any(each.is_certain for each in found):
        return result_of(name, first, noise, findings)
    if why := _why_rows_cannot_be_judged(noise):
        return result_of(name, first, noise, [], **outcome("no-evidence", why))
    assert noise
    to_confirm = [
        each for each in found if not (each.is_isolated and (noise.has_routing_flips or is_long))
    ]
    # The effect of a wrong state on later rows depends on their text, so a run of consecutive wrong
    # rows only has to recur in half of the repeats.
    is_a_run = not noise.has_routing_flips and any(
        _has_a_run(each.finding.rows) for each in to_confirm
    )
    misses_allowed = _MAX_REPEATS // 2 if is_a_run else 0
    repeats = [first]

    def send_again() -> Attempt:
        repeats.append(send())
        return repeats[-1]

    if _recurs_in_same_rows(
        judge.suspect_rows(to_confirm, first.saved), send_again, noise, misses_allowed
    ):
        return result_of(name, first, noise, findings)
    for repeat in repeats[1:]:
        if certain := certain_findings(repeat, noise):
            return result_of(name, repeat, noise, certain)
    result = result_of(name, first, noise, [])
    if outliers := sum(len(finding.rows) for finding in findings):
        result.notes.append(
            f"Number of outlier rows accepted as noise, such as MoE routing flips: {outliers}."
        )
    return result


def certain_findings(attempt: Attempt, noise: Noise | None) -> list[Finding]:
    """Return the faults in the attempt's files that the server's numerical noise cannot explain."""
    return [each.finding for each in judge.suspicions(attempt.saved, noise) if each.is_certain]


def _has_a_run(rows: list[int]) -> bool:
    """Return True if the sorted row numbers include four consecutive ones."""
    return any(
        last - first == _RUN - 1 for first, last in zip(rows, rows[_RUN - 1 :], strict=False)
    )


def _recurs_in_same_rows(
    suspect_rows: dict[tuple[int, int], int],
    send: Callable[[], Attempt],
    noise: Noise,
    misses_allowed: int,
) -> bool:
    """Repeat the scenario with new text by calling `send`. Return True if the same rows stay wrong.

    `suspect_rows` maps each (request number, row) that looked wrong to a hash of its text. A near
    tie in an MoE router depends on the text, so it moves to other rows, whereas a real fault mostly
    stays in place. It may move to another request, because timing decides which requests share a
    batch. At least half of a request's suspect rows must be wrong in some request of each repeat,
    except in up to `misses_allowed` repeats.

    A row near the start of a prompt can have the same text again by chance, or always if it is the
    BOS token. So a row only counts once it has been wrong with `_MIN_TEXTS` different texts.
    """
    at_first = Counter(request for request, _ in suspect_rows)
    texts = {at: {text} for at, text in suspect_rows.items()}
    for _ in range(_MAX_REPEATS):
        if not texts:
            return False
        saved = send().saved
        wrong_again = judge.suspect_rows(judge.suspicions(saved, noise), saved)
        text_by_row = {row: text for (_, row), text in wrong_again.items()}
        recurring = [(request, row) for request, row in texts if row in text_by_row]
        left = Counter(request for request, _ in recurring)
        recurring = [at for at in recurring if 2 * left[at[0]] >= at_first[at[0]]]
        if recurring or not misses_allowed:
            texts = {at: texts[at] | {text_by_row[at[1]]} for at in recurring}
        else:
            misses_allowed -= 1
    return any(len(seen) >= _MIN_TEXTS for seen in texts.values())
