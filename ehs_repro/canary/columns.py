"""Checks each saved layer (column) against states recomputed from the model's weights (--weights).

This catches a column that is wrong in every file, which comparing the server's files with each
other cannot.
"""

from typing import Any

import numpy as np

from ..errors import InputError, NoVerdictError
from ..policy import outcome
from ..recompute import recompute
from ..results import Finding, Result
from . import judge
from .attempt import Attempt
from .verdicts import result_of

COLUMNS, LAST_COLUMN = "columns", "last-column"
_TOKENS = 48
_TOLERANCE = 0.2
_EMBEDDING_TOLERANCE = 0.02
_LOGPROB_TOLERANCE = 0.2


def _recompute(weights: str, **arguments: Any) -> dict[str, Any]:
    """Measure each layer that the server saved against the model `weights`, in a subprocess.

    The result has two measures for each saved layer. `errors` is its relative distance from the
    embedding and from each of the first few layers, recomputed from the weights. `nats` is how far
    the logprobs that the LM head computes from it are from the server's logprobs. See
    `recompute.first_layers.measure` for `arguments` and the other keys.

    Raises InputError if --weights or --layers cannot be what the server uses, and NoVerdictError if
    the model cannot be run.
    """
    measured, *_ = recompute("first_layers", may_use_gpu=False, weights=weights, **arguments)
    if error := measured.get("error"):
        raise NoVerdictError(f"The model's first layers could not be run: {error:.300}")
    if problem := measured.get("bad_input"):
        raise InputError(f"--weights {weights}: {problem}.")
    return measured


class _ColumnVerdicts:
    """Decides whether each saved layer (column) of a file is the right layer of the model.

    It uses the column's distance from recomputed layers, and its logprob error through the LM head.
    `measured` is the result of `recompute.first_layers.measure`, and `layers` comes from --layers.
    A right column gets an entry in `notes`, and a wrong one in `findings`.
    """

    def __init__(self, measured: dict[str, Any], layers: list[int] | None) -> None:
        self._measured, self._layers = measured, layers
        self._logprob_tolerance = min(_LOGPROB_TOLERANCE, measured["nats_of_a_shift"] / 4)
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.checked: list[int] = []
        """The indices of the saved layers that were shown to be right or wrong."""
        for column, errors in enumerate(measured["errors"]):
            self._compare_with_first_layers(column, errors)
        self._compare_with_lm_head(len(measured["errors"]) - 1)

    def _note(self, column: int, is_right: bool, text: str, **finding: Any) -> None:
        self.checked.append(column)
        if is_right:
            self.notes.append(f"Column {column} {text}.")
        else:
            self.findings.append(Finding(message=f"column {column} {text}.", request=0, **finding))

    def _compare_with_first_layers(self, column: int, errors: list[float]) -> None:
        """Add a note if saved layer number `column` is the expected layer, or else a finding.

        `errors` holds the column's relative error against each recomputed layer id. The expected
        layer must be the nearest one, and within a tolerance. A column whose expected layer was not
        recomputed is left unchecked. Without --layers the expected id is unknown, so a mismatch is
        not a finding.
        """
        nearest = int(np.argmin(errors))
        if (layer := self._layers[column] if self._layers else nearest) >= len(errors):
            return
        expected = f"layer id {layer}" if layer else "the embedding"
        recomputed = f"{expected}, recomputed from the weights (relative error {errors[layer]:.2g})"
        detail = "embedding-only" if layer == 0 else None
        if layer == nearest and errors[layer] <= (_TOLERANCE if layer else _EMBEDDING_TOLERANCE):
            self._note(column, True, f"matches {expected} (relative error {errors[layer]:.2g})")
        elif not self._layers:
            return
        elif nearest != layer and errors[nearest] <= _TOLERANCE:
            text = f"holds layer id {nearest} instead of {recomputed}"
            self._note(column, False, text, kind="other-layer", detail=detail)
        elif (
            self._measured["nats"]
            and min(self._measured["nats"][column].values()) <= self._logprob_tolerance
        ):
            text = f"holds the last layer's output instead of {recomputed}"
            self._note(column, False, text, kind="other-layer", detail=detail)
        else:
            kind = "wrong-values" if layer else "other-layer"
            self._note(column, False, f"does not match {recomputed}", kind=kind, detail=detail)

    def _compare_with_lm_head(self, column: int) -> None:
        """Check that saved layer number `column` is the last layer's output.

        Passed through the LM head, it must reproduce the server's prompt logprobs within a
        tolerance. A match adds a note. A mismatch adds a finding only if --layers was given.
        Nothing is checked if --layers does not end with the last layer's id.
        """
        depth = self._measured["depth"]
        if self._layers and self._layers[-1] != depth:
            return
        if not self._measured["nats"]:
            return self.notes.append(
                "The last layer's output was not checked against the server's logprobs, because "
                "this model's LM head reads a mix of several residual streams."
            )
        nats = self._measured["nats"][column]
        side = min(nats, key=nats.get)
        if nats[side] <= self._logprob_tolerance:
            text = f"matches layer id {depth}, {side} the final norm: it reproduces the server's"
            self._note(column, True, f"{text} logprobs within {nats[side]:.2g} nats")
        elif self._layers:
            text = (
                f"does not hold layer id {depth}, the last layer's output: logprobs computed "
                f"from the column differ from the server's by {nats[side]:.2g} nats"
            )
            self._note(column, False, text, kind="other-layer", detail="final-only")


def _served_logprobs(entries: list[Any], tokens: list[int]) -> list[float]:
    """Return the server's logprob of each prompt token after the first."""
    try:
        return [entries[at][str(tokens[at])]["logprob"] for at in range(1, len(tokens))]
    except (LookupError, TypeError):
        raise NoVerdictError(
            "The server's reply has no prompt_logprobs, which the check with --weights needs."
        ) from None


def _unchecked_last_column(column: int, depth: int) -> Result:
    """Return a skipped result which says that the last saved layer was not checked.

    `column` is its index, and `depth` is the model's number of layers. Trainers assume that the
    last saved layer is the last layer's output, so a note would be too easy to miss.
    """
    reason = (
        f"The last saved layer (column {column}) was not checked, because it was not recognised as "
        f"the output of the model's last layer. If the server should save that output (layer id "
        f"{depth}), pass the server's layer ids with --layers, so that a mismatch fails."
    )
    return Result(case=LAST_COLUMN, **outcome("not-applicable", reason))


def check_columns(attempt: Attempt, weights: str, layers: list[int] | None) -> list[Result]:
    """Send one prompt, and check that each saved layer (column) is the right layer of the model.

    `weights` is the model's folder or Hub name, and `layers` holds the expected layer ids, if
    given. Return a result named `columns`. It is followed by a skipped result named `last-column`
    if no layer ids were given and the last column was not recognised as the last layer's output.
    """
    request = attempt.new_request(tokens := attempt.prompt(_TOKENS), prompt_logprobs=0)
    request.in_full = True
    attempt.send(request)
    damage = [each.finding for each in judge.suspicions(attempt.saved, None)]
    # If the only damage is two identical columns, continue: the weights show which one is wrong.
    if any(finding.kind != "other-layer" for finding in damage):
        return [result_of(COLUMNS, attempt, None, damage)]
    assert request.reply
    rows = request.saved.rows
    if layers and len(layers) != (columns := rows.shape[1]):
        raise InputError(f"--layers has {len(layers)} ids, but the server saves {columns} layers.")
    logprobs = _served_logprobs(request.reply.prompt_logprobs, tokens)
    measured = _recompute(weights, rows=rows, layers=layers, tokens=tokens, logprobs=logprobs)
    found, fields = _ColumnVerdicts(measured, layers), {"model": measured["architecture"]}
    if not (found.checked or damage):
        reason = (
            "None of the layer ids in --layers could be checked. --weights can check only the "
            "embedding, one of the first few layers and the last layer."
            if layers
            else "No saved layer could be matched to the embedding, one of the first layers or the "
            "last layer. Pass the server's layer ids with --layers."
        )
        fields |= outcome("no-evidence", reason)
    result = result_of(COLUMNS, attempt, None, found.findings or damage, **fields)
    result.notes += found.notes + measured["notes"]
    if rest := [str(n) for n in range(len(measured["errors"])) if n not in found.checked]:
        result.notes.append(
            f"Saved layers (columns) not checked with --weights: {', '.join(rest)}."
        )
    last = len(measured["errors"]) - 1
    if layers or last in found.checked:
        return [result]
    return [result, _unchecked_last_column(last, measured["depth"])]
