"""Compares each file's rows with the rows saved for the same tokens when they were sent alone.

The functions here work on arrays only, and never contact the server.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..results import Finding, Kind, counted, describe_rows
from .reading import SavedFile

# Errors are relative to a row's distance from its column's median. On that scale, the row of a
# different token has an error of about 1.
_MIN_TOLERANCE = 0.15
_NOISE_FACTOR, _MIN_NOISE_FACTOR = 6, 3
_MAX_SIGNAL_FRACTION = 0.6
_CERTAIN_ERROR = 3
# These thresholds separate corruption from MoE routing flips. With 1% of routing choices flipped in
# a four-expert model, the largest error among 250,000 rows was 1.05 times `Noise.signal` in one
# column, and 0.71 times in all columns at once. No two consecutive rows exceeded 0.6 times.
_FOREIGN_RUN, _FOREIGN_IN_EVERY_COLUMN = 4, 0.9
_UNCHANGED_NOISE_FACTOR, _MIN_CHANGE, _MAX_UNCHANGED_NORM_FRACTION = 2, 0.02, 0.3
# Wrong rows count as isolated unless 12 of some 16 consecutive rows are wrong.
_WINDOW, _DENSE = 16, 12
_MAX_ROWS_TRACED = 32
_MAX_CANDIDATE_ROWS = 4096


def _norms(vectors: Any) -> Any:
    return np.linalg.norm(vectors, axis=-1)


@dataclass(frozen=True)
class Scale:
    """The median and spread of each saved layer's vectors, which make errors relative."""

    centre: Any
    """Each saved layer's element-wise median vector."""
    spread: Any
    """For each saved layer, the median distance of its vectors from `centre`."""

    def unit_for(self, rows: Any) -> Any:
        """Return the distance that counts as an error of 1, for each vector in `rows`.

        That is the vector's distance from the median vector of its layer (`centre`), but at least
        that layer's median of such distances (`spread`).
        """
        return np.maximum(_norms(rows - self.centre), self.spread)

    def errors(self, saved: SavedFile) -> Any:
        """Return each vector's relative error against the same row of `saved.reference`.

        That is the file of a request with the same leading tokens, sent alone. The result is [rows,
        saved layers]. Only rows with the same tokens in both files are included, and none if the
        files cannot be compared. NaN and rows with a known fault get error 0, since they are
        reported separately.
        """
        other = saved.reference
        if not other or other.rows is None or saved.rows is None or saved.token_ids != saved.tokens:
            return np.zeros((0, len(self.spread)))
        if not saved.rows.shape[1:] == other.rows.shape[1:] == self.centre.shape:
            return np.zeros((0, len(self.spread)))
        shared = min(len(saved.rows) - saved.has_other_last_token, len(other.rows))
        rows, right = saved.rows[:shared], other.rows[:shared]
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(_norms(rows - right) / self.unit_for(right), posinf=0)
        damaged = [row for each in (saved, other) for fault in each.faults for row in fault.rows]
        errors[[row for row in damaged if row < len(errors)]] = 0
        return errors


@dataclass(frozen=True)
class Noise:
    """A server's numerical noise, and the size of a real error to compare it with.

    The noise (`level`) is how much hidden states differ between two requests with the same tokens.
    A real error (`signal`) is how much the states of two different tokens differ.
    """

    scale: Scale
    level: Any
    """For each saved layer, the 75th percentile of the error between rows that should be equal."""
    signal: Any
    """For each saved layer, the 10th percentile of the distance between different tokens' rows."""
    has_routing_flips: bool
    """Whether several rows exceeded the tolerance while the noise was being measured.

    That suggests an MoE model, whose router can pick a different expert on a near tie.
    """

    @property
    def tolerance(self) -> Any:
        """For each saved layer, the largest relative error that is accepted as noise."""
        wanted = np.minimum(_NOISE_FACTOR * self.level, _MAX_SIGNAL_FRACTION * self.signal)
        return np.maximum(wanted, _MIN_TOLERANCE)

    @property
    def too_noisy_columns(self) -> list[int]:
        """The indices of the saved layers that are too noisy for wrong rows to be detected."""
        least = np.maximum(_MIN_NOISE_FACTOR * self.level, _MIN_TOLERANCE)
        return np.flatnonzero(~(least <= _MAX_SIGNAL_FRACTION * self.signal)).tolist()


def measure_noise(reference: SavedFile, prefixes: list[SavedFile]) -> Noise | None:
    """Estimate how much a server's hidden states vary between requests with the same tokens.

    `reference` is a prompt's file, and `prefixes` holds the files of requests for prefixes of that
    prompt. Return None if the files are too damaged to compare.
    """
    if reference.rows is None:
        return None
    rows, tokens = np.nan_to_num(reference.rows, posinf=0, neginf=0), np.array(reference.token_ids)
    centre = np.median(rows, axis=0)
    scale = Scale(centre, np.median(_norms(rows - centre), axis=0) + 1e-30)
    if not len(errors := np.concatenate([*map(scale.errors, prefixes)])):
        return None
    distances = np.stack([_norms(rows - row) / scale.unit_for(row) for row in rows])
    if not len(distances := distances[tokens[:, None] != tokens]):
        return None
    level, signal = np.quantile(errors, 0.75, axis=0), np.quantile(distances, 0.1, axis=0)
    is_outlier = errors > Noise(scale, level, signal, False).tolerance
    return Noise(
        scale, level, signal, has_routing_flips=bool(is_outlier[is_outlier.any(axis=1)][1:].any())
    )


def is_usable(noise: Noise | None) -> bool:
    """Return True if the noise was measured, and is low enough to detect wrong rows."""
    return noise is not None and not noise.too_noisy_columns


class Suspicion(NamedTuple):
    """A fault seen in a saved file, and whether it is certain or could be numerical noise."""

    finding: Finding
    is_certain: bool
    """Whether the difference is too clear to be numerical noise.

    If False, the scenario fails only if the same rows are wrong again when it is repeated.
    """
    is_isolated: bool = False
    """Whether the wrong rows are scattered, as when an MoE router flips on near ties."""


def _source_of(
    saved: SavedFile, row: int, column: int, files: list[SavedFile], noise: Noise, error: float
) -> tuple[Kind, str] | None:
    """Find the layer, position or request that a wrong hidden-state vector really belongs to.

    The vector is that of token `row` and saved layer `column` in `saved`. `files` holds all files
    of the scenario, and `error` is the vector's relative error. Return the finding's kind and
    message, or None if nothing matches. Candidate rows with the same token are ignored, because
    their states can legitimately be similar.
    """
    vector, other = saved.rows[row, column], saved.reference
    assert other
    near = min(noise.tolerance[column], error / 3) * noise.scale.unit_for(saved.rows[row])[column]
    for elsewhere in np.flatnonzero(_norms(other.rows[row] - vector) <= near):
        return (
            "other-layer",
            f"column {column} holds another layer's states, which belong in column {elsewhere}",
        )
    for number, owner in sorted(enumerate(files), key=lambda each: each[1] is not other):
        if owner is saved or owner.rows is None or owner.rows.shape[1:] != saved.rows.shape[1:]:
            continue
        rows = np.r_[: min(len(owner.rows), _MAX_CANDIDATE_ROWS)]
        is_near = _norms(owner.rows[rows, column] - vector) <= near
        for at in rows[is_near & (np.array(owner.token_ids)[rows] != saved.tokens[row])]:
            if owner is other:
                return "shifted", f"row {row} holds the states of position {at}"
            return (
                "other-request",
                f"row {row} holds the states of position {at} of request {number}",
            )
    return None


def _has_run(is_wrong: Any, length: int) -> bool:
    """Return True if the mask has `length` consecutive True values."""
    return bool(len(is_wrong) and np.convolve(is_wrong, np.ones(length)).max() >= length)


def _is_far_outside(errors: Any, noise: Noise) -> bool:
    """Return True if the errors are too large for an MoE router's near tie to explain.

    `errors` is [rows, saved layers]: each vector's relative error against the same tokens sent
    alone. Another token's row would have an error of about `noise.signal`. The result is True if
    four consecutive rows exceed both the tolerance and 60% of that error, if one row exceeds 90% of
    it in all of several layers, or if any error exceeds 3.
    """
    is_far = errors > np.maximum(noise.tolerance, _MAX_SIGNAL_FRACTION * noise.signal)
    is_foreign = (errors > _FOREIGN_IN_EVERY_COLUMN * noise.signal).all(axis=1)
    return bool(
        _has_run(is_far.any(axis=1), _FOREIGN_RUN)
        or (errors.shape[1] > 1 and is_foreign.any())
        or errors.max() > _CERTAIN_ERROR
    )


def _columns_that_ignore_the_last_token(saved: SavedFile, noise: Noise) -> Any:
    """Return a mask of the saved layers whose last row wrongly ignores a change of the last token.

    `saved` is the file of a prompt that has the same leading tokens as `saved.reference`, but
    another token at its last position. That row should therefore differ between the two files in
    every layer.
    """
    other, last = saved.reference, len(saved.tokens) - 1
    if not len(noise.scale.errors(saved)) or saved.faults or not other or other.faults:
        return np.zeros(len(noise.level), bool)
    distance = _norms(saved.rows[last] - other.rows[last])
    most = np.maximum(_UNCHANGED_NOISE_FACTOR * noise.level, _MIN_CHANGE)
    # Also bound the distance by the row's norm, so that very high noise cannot make rows "equal".
    is_close = distance <= _MAX_UNCHANGED_NORM_FRACTION * _norms(other.rows[last])
    return is_close & (distance <= most * noise.scale.unit_for(other.rows[last]))


def _stale_rows(files: list[SavedFile], noise: Noise) -> Iterator[Suspicion]:
    """Yield a finding if a saved layer's last row stays the same when the last token is replaced.

    Only the files of prompts with a replaced last token are examined. Two tokens can have similar
    states, so the row must stay the same in all of them.
    """
    changed = [number for number, each in enumerate(files) if each.has_other_last_token]
    masks = [_columns_that_ignore_the_last_token(files[number], noise) for number in changed]
    if masks and (columns := np.flatnonzero(np.all(masks, axis=0)).tolist()):
        row = len(files[changed[0]].tokens) - 1
        message = (
            f"request {changed[0]}, row {row}: in {counted(len(columns), 'column')} "
            f"({', '.join(map(str, columns))}), the saved states did not change when the token at "
            f"that position was changed, in all {len(changed)} prompts tried. The server saves "
            "stale or shifted rows."
        )
        finding = Finding(kind="leftover", message=message, request=changed[0], rows=[row])
        yield Suspicion(finding, is_certain=True)


def are_repeats(first: SavedFile, second: SavedFile) -> bool:
    """Return True if two files of the same prompt hold nearly equal hidden states.

    Errors are scaled by the spread of `first`'s own rows, and not by the spread measured at the
    start of the run, because the server's model may have changed since then.
    """
    return is_usable(measure_noise(first, [replace(second, reference=first)]))


def count_compared(files: list[SavedFile], noise: Noise | None) -> int:
    """Return the number of files in which wrong rows would have been detected.

    Those are the files that were compared with another file of the same tokens, counting both files
    of each pair. The result is 0 if the server's noise is unknown or too high.
    """
    if noise is None or noise.too_noisy_columns:
        return 0
    compared = [saved for saved in files if len(noise.scale.errors(saved))]
    covered = {id(each) for saved in compared for each in (saved, saved.reference)}
    return sum(id(saved) in covered for saved in files)


def _compare_rows(saved: SavedFile, files: list[SavedFile], noise: Noise) -> Suspicion | None:
    """Compare a file with that of the same tokens sent alone, and describe the rows that differ.

    Return None if every row is within the noise tolerance. Otherwise `files` is searched for the
    wrong vectors, so that the finding can say where they belong.
    """
    errors = noise.scale.errors(saved)
    error_ratio = errors / noise.tolerance
    is_wrong = (error_ratio > 1).any(axis=1)
    if not (rows := np.flatnonzero(is_wrong).tolist()):
        return None
    worst = {row: int(error_ratio[row].argmax()) for row in rows[:_MAX_ROWS_TRACED]}
    sources = [
        source
        for row, column in worst.items()
        if (source := _source_of(saved, row, column, files, noise, errors[row, column]))
    ]
    reference = next(at for at, each in enumerate(files) if each is saved.reference)
    message = (
        f"the states differ from those saved for the same tokens in request {reference} (relative "
        f"error up to {errors.max():.2g}, tolerance "
        f"{noise.tolerance[error_ratio.max(axis=0).argmax()]:.2g})"
    )
    kind: Kind = "wrong-values"
    if sources:
        ((kind, _),) = Counter(kind for kind, _ in sources).most_common(1)
        message = f"{dict(reversed(sources))[kind]}; {message}"
    is_dense = np.convolve(is_wrong, np.ones(_WINDOW)).max() >= _DENSE
    finding = Finding(kind=kind, message=message, rows=rows)
    return Suspicion(finding, bool(sources) or _is_far_outside(errors, noise), not is_dense)


def _file_faults(saved: SavedFile, noise: Noise | None) -> list[Finding]:
    """Return the faults that need no comparison of rows: damage, wrong token ids or shape."""
    faults = [*saved.faults]
    if saved.token_ids is not None and saved.token_ids != saved.tokens and not faults:
        message = (
            f"the {len(saved.token_ids)} token ids in the saved file do not match the "
            f"{len(saved.tokens)} that were sent"
        )
        faults.append(Finding(kind="wrong-token-ids", message=message))
    if noise and saved.shape and saved.shape[1] != len(noise.level):
        message = (
            f"the file has {saved.shape[1]} saved layers, but the server's earlier files had "
            f"{len(noise.level)}"
        )
        faults.append(Finding(kind="wrong-shape", message=message))
    return faults


def suspicions(files: list[SavedFile], noise: Noise | None) -> list[Suspicion]:
    """Return everything that looks wrong in one scenario's files, labelled with request numbers.

    That covers damage within a file, wrong token ids or shapes, rows that differ from those of the
    same tokens sent alone, and rows that ignore a changed token. If `noise` is None, rows are not
    compared.
    """
    found = []
    for number, saved in enumerate(files):
        own = [Suspicion(fault, is_certain=True) for fault in _file_faults(saved, noise)]
        if noise and not noise.too_noisy_columns:
            own += filter(None, [_compare_rows(saved, files, noise)])
        for each in own:
            rows = f", {describe_rows(each.finding.rows)}" if each.finding.rows else ""
            message = f"request {number}{rows}: {each.finding.message}."
            finding = each.finding.changed(request=number, message=message)
            found.append(each._replace(finding=finding))
    return [*found, *(_stale_rows(files, noise) if noise else ())]


def suspect_rows(found: list[Suspicion], files: list[SavedFile]) -> dict[tuple[int, int], int]:
    """Map each (request number, row) in `found` to a hash of its token and the 16 before it.

    `found` holds the suspected faults in `files`. If the same row is wrong when the scenario is
    repeated, the hash shows whether the text was different, which rules out noise that depends on
    the text.
    """
    return {
        (request, row): hash(tuple(files[request].tokens[max(row - _WINDOW, 0) : row + 1]))
        for each in found
        if (request := each.finding.request) is not None
        for row in each.finding.rows
    }
