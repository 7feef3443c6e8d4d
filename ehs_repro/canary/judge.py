"""Holds rows to those that the same tokens got alone. It is pure, and knows no server."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..results import Finding, Kind, counted, describe_rows
from .reading import Saved

# An error is a share of how far a row lies from its column's centre, so another row is about 1.
_LEAST_TOLERANCE = 0.15
_TIMES_THE_NOISE, _LEAST_TIMES_THE_NOISE = 6, 3
_MOST_OF_THE_SIGNAL = 0.6
_BEYOND_ANY_ROW = 3
# With 1% of routing choices flipped in a four-expert model, the furthest of 250,000 rows was 1.05
# of the signal away in one column and 0.71 in all. No two consecutive rows passed 0.6.
_FOREIGN_RUN, _FOREIGN_IN_EVERY_COLUMN = 4, 0.9
_UNCHANGED_TIMES_THE_NOISE, _LEAST_CHANGE, _MOST_UNCHANGED_OF_LENGTH = 2, 0.02, 0.3
_WINDOW, _DENSE = 16, 12
_MOST_LOOKED_UP = 32
_MOST_CANDIDATES = 4096


def _lengths(vectors: Any) -> Any:
    return np.linalg.norm(vectors, axis=-1)


@dataclass(frozen=True)
class Scale:
    """What is usual in each column."""

    centre: Any
    spread: Any

    def of(self, rows: Any) -> Any:
        return np.maximum(_lengths(rows - self.centre), self.spread)

    def errors(self, saved: Saved) -> Any:
        """[rows, columns], for the rows that it shares with its reference. NaN is no error here."""
        other = saved.reference
        if not other or other.rows is None or saved.rows is None or saved.token_ids != saved.tokens:
            return np.zeros((0, len(self.spread)))
        if not saved.rows.shape[1:] == other.rows.shape[1:] == self.centre.shape:
            return np.zeros((0, len(self.spread)))
        shared = min(len(saved.rows) - saved.has_other_last_token, len(other.rows))
        rows, right = saved.rows[:shared], other.rows[:shared]
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(_lengths(rows - right) / self.of(right), posinf=0)
        damaged = [row for each in (saved, other) for fault in each.faults for row in fault.rows]
        errors[[row for row in damaged if row < len(errors)]] = 0
        return errors


@dataclass(frozen=True)
class Noise:
    scale: Scale
    usual: Any
    """By column: the error that three in four healthy rows stay under."""
    signal: Any
    """By column: the distance that nine in ten pairs of rows of other tokens are past."""
    flips: bool
    """Whether single rows stray past the tolerance, as with a close choice of expert."""

    @property
    def tolerance(self) -> Any:
        wanted = np.minimum(_TIMES_THE_NOISE * self.usual, _MOST_OF_THE_SIGNAL * self.signal)
        return np.maximum(wanted, _LEAST_TOLERANCE)

    @property
    def drowned_columns(self) -> list[int]:
        least = np.maximum(_LEAST_TIMES_THE_NOISE * self.usual, _LEAST_TOLERANCE)
        return np.flatnonzero(~(least <= _MOST_OF_THE_SIGNAL * self.signal)).tolist()


def measure_noise(reference: Saved, prefixes: list[Saved]) -> Noise | None:
    """None if the files are too damaged to tell."""
    if reference.rows is None:
        return None
    rows, tokens = np.nan_to_num(reference.rows, posinf=0, neginf=0), np.array(reference.token_ids)
    centre = np.median(rows, axis=0)
    scale = Scale(centre, np.median(_lengths(rows - centre), axis=0) + 1e-30)
    if not len(errors := np.concatenate([*map(scale.errors, prefixes)])):
        return None
    apart = np.stack([_lengths(rows - row) / scale.of(row) for row in rows])
    if not len(apart := apart[tokens[:, None] != tokens]):
        return None
    usual, signal = np.quantile(errors, 0.75, axis=0), np.quantile(apart, 0.1, axis=0)
    past = errors > Noise(scale, usual, signal, False).tolerance
    return Noise(scale, usual, signal, flips=bool(past[past.any(axis=1)][1:].any()))


class Suspicion(NamedTuple):
    finding: Finding
    is_certain: bool
    """Whether it is beyond any noise. Otherwise it has to come back in the same rows."""
    is_isolated: bool = False


def _source_of(
    saved: Saved, row: int, column: int, everyone: list[Saved], noise: Noise, error: float
) -> tuple[Kind, str] | None:
    """Whose vector it is. One of the same token in the same column may be alike by rights."""
    vector, other = saved.rows[row, column], saved.reference
    assert other
    near = min(noise.tolerance[column], error / 3) * noise.scale.of(saved.rows[row])[column]
    for elsewhere in np.flatnonzero(_lengths(other.rows[row] - vector) <= near):
        return "other-layer", f"column {column} holds column {elsewhere}"
    for number, owner in sorted(enumerate(everyone), key=lambda each: each[1] is not other):
        if owner is saved or owner.rows is None or owner.rows.shape[1:] != saved.rows.shape[1:]:
            continue
        rows = np.r_[: min(len(owner.rows), _MOST_CANDIDATES)]
        is_near = _lengths(owner.rows[rows, column] - vector) <= near
        for at in rows[is_near & (np.array(owner.token_ids)[rows] != saved.tokens[row])]:
            if owner is other:
                return "shifted", f"row {row} holds position {at}"
            return "other-request", f"row {row} holds position {at} of request {number}"
    return None


def _has_run(is_wrong: Any, length: int) -> bool:
    return bool(len(is_wrong) and np.convolve(is_wrong, np.ones(length)).max() >= length)


def _is_far_outside(errors: Any, noise: Noise) -> bool:
    """Return True if rows are as far off as another token's, in a way that no routing flip is."""
    is_far = errors > np.maximum(noise.tolerance, _MOST_OF_THE_SIGNAL * noise.signal)
    is_foreign = (errors > _FOREIGN_IN_EVERY_COLUMN * noise.signal).all(axis=1)
    return bool(
        _has_run(is_far.any(axis=1), _FOREIGN_RUN)
        or (errors.shape[1] > 1 and is_foreign.any())
        or errors.max() > _BEYOND_ANY_ROW
    )


def _columns_that_ignore_the_last_token(saved: Saved, noise: Noise) -> Any:
    """Return a mask of the columns whose last row is the reference's, despite another token."""
    other, last = saved.reference, len(saved.tokens) - 1
    if not len(noise.scale.errors(saved)) or saved.faults or not other or other.faults:
        return np.zeros(len(noise.usual), bool)
    distance = _lengths(saved.rows[last] - other.rows[last])
    most = np.maximum(_UNCHANGED_TIMES_THE_NOISE * noise.usual, _LEAST_CHANGE)
    # Where the noise is as large as the rows themselves, no two rows can be called the same.
    is_close = distance <= _MOST_UNCHANGED_OF_LENGTH * _lengths(other.rows[last])
    return is_close & (distance <= most * noise.scale.of(other.rows[last]))


def _stale_rows(everyone: list[Saved], noise: Noise) -> Iterator[Suspicion]:
    """Two tokens may have similar states, so a column is stale only if it ignores every change."""
    changed = [number for number, each in enumerate(everyone) if each.has_other_last_token]
    masks = [_columns_that_ignore_the_last_token(everyone[number], noise) for number in changed]
    if masks and (columns := np.flatnonzero(np.all(masks, axis=0)).tolist()):
        row = len(everyone[changed[0]].tokens) - 1
        message = (
            f"request {changed[0]}, row {row}: in {counted(len(columns), 'column')} "
            f"({', '.join(map(str, columns))}), the row stays the same when its token is changed, "
            f"in all {len(changed)} prompts that were tried. The rows are stale or shifted."
        )
        finding = Finding(kind="leftover", message=message, request=changed[0], rows=[row])
        yield Suspicion(finding, is_certain=True)


def are_repeats(first: Saved, second: Saved) -> bool:
    """Return True if two files of one prompt agree, by their own scale and not an earlier one."""
    noise = measure_noise(first, [replace(second, reference=first)])
    return noise is not None and not noise.drowned_columns


def count_compared(everyone: list[Saved], noise: Noise | None) -> int:
    """Return how many files would have shown wrong rows: those compared, and their references."""
    if noise is None or noise.drowned_columns:
        return 0
    compared = [saved for saved in everyone if len(noise.scale.errors(saved))]
    files = {id(each) for saved in compared for each in (saved, saved.reference)}
    return sum(id(saved) in files for saved in everyone)


def _in_the_rows(saved: Saved, everyone: list[Saved], noise: Noise) -> Suspicion | None:
    errors = noise.scale.errors(saved)
    past = errors / noise.tolerance
    is_wrong = (past > 1).any(axis=1)
    if not (rows := np.flatnonzero(is_wrong).tolist()):
        return None
    worst = {row: int(past[row].argmax()) for row in rows[:_MOST_LOOKED_UP]}
    sources = [
        source
        for row, column in worst.items()
        if (source := _source_of(saved, row, column, everyone, noise, errors[row, column]))
    ]
    reference = next(at for at, each in enumerate(everyone) if each is saved.reference)
    message = (
        f"up to {errors.max():.2g} away from request {reference}, which had the same tokens; "
        f"the tolerance is {noise.tolerance[past.max(axis=0).argmax()]:.2g}"
    )
    kind: Kind = "wrong-values"
    if sources:
        ((kind, _),) = Counter(kind for kind, _ in sources).most_common(1)
        message = f"{dict(reversed(sources))[kind]}. They are {message}"
    is_dense = np.convolve(is_wrong, np.ones(_WINDOW)).max() >= _DENSE
    finding = Finding(kind=kind, message=message, rows=rows)
    return Suspicion(finding, bool(sources) or _is_far_outside(errors, noise), not is_dense)


def _in_the_file(saved: Saved, noise: Noise | None) -> list[Finding]:
    faults = [*saved.faults]
    if saved.token_ids is not None and saved.token_ids != saved.tokens and not faults:
        message = f"its {len(saved.token_ids)} token ids are not the {len(saved.tokens)} sent"
        faults.append(Finding(kind="wrong-token-ids", message=message))
    if noise and saved.shape and saved.shape[1] != len(noise.usual):
        message = f"it has {saved.shape[1]} columns, and others have {len(noise.usual)}"
        faults.append(Finding(kind="wrong-shape", message=message))
    return faults


def suspicions(everyone: list[Saved], noise: Noise | None) -> list[Suspicion]:
    found = []
    for number, saved in enumerate(everyone):
        own = [Suspicion(fault, is_certain=True) for fault in _in_the_file(saved, noise)]
        if noise and not noise.drowned_columns:
            own += filter(None, [_in_the_rows(saved, everyone, noise)])
        for each in own:
            rows = f", {describe_rows(each.finding.rows)}" if each.finding.rows else ""
            message = f"request {number}{rows}: {each.finding.message}."
            finding = each.finding.changed(request=number, message=message)
            found.append(each._replace(finding=finding))
    return [*found, *(_stale_rows(everyone, noise) if noise else ())]


def places(found: list[Suspicion], everyone: list[Saved]) -> dict[tuple[int, int], int]:
    """Each request and row that is in doubt, with a hash of the tokens that end there."""
    return {
        (request, row): hash(tuple(everyone[request].tokens[max(row - _WINDOW, 0) : row + 1]))
        for each in found
        if (request := each.finding.request) is not None
        for row in each.finding.rows
    }
