"""Holds the columns to the model's own weights, which sees what is wrong every time."""

from typing import Any

import numpy as np

from ..errors import InputError, NoVerdictError
from ..policy import outcome
from ..recompute import recompute
from ..results import Finding, Result
from . import judge
from .attempt import Trial
from .verdicts import result_of

COLUMNS, LAST_COLUMN = "columns", "last-column"
_TOKENS = 48
_TOLERANCE = 0.2
_OF_THE_EMBEDDING = 0.02
_NATS = 0.2


def _measured(weights: str, **arguments: Any) -> dict[str, Any]:
    measured, *_ = recompute("first_layers", may_use_gpu=False, weights=weights, **arguments)
    if error := measured.get("error"):
        raise NoVerdictError(f"The model's first layers could not be run: {error:.300}")
    if problem := measured.get("bad_input"):
        raise InputError(f"--weights {weights}: {problem}.")
    return measured


class _Columns:
    """What the measurements say of each column."""

    def __init__(self, measured: dict[str, Any], layers: list[int] | None) -> None:
        self._measured, self._layers = measured, layers
        self._nats = min(_NATS, measured["nats_of_a_shift"] / 4)
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.checked: list[int] = []
        for column, errors in enumerate(measured["errors"]):
            self._against_the_first_layers(column, errors)
        self._against_the_head(len(measured["errors"]) - 1)

    def _note(self, column: int, is_right: bool, text: str, **finding: Any) -> None:
        self.checked.append(column)
        if is_right:
            self.notes.append(f"Column {column} {text}.")
        else:
            self.findings.append(Finding(message=f"column {column} {text}.", request=0, **finding))

    def _against_the_first_layers(self, column: int, errors: list[float]) -> None:
        nearest = int(np.argmin(errors))
        if (layer := self._layers[column] if self._layers else nearest) >= len(errors):
            return
        what = f"id {layer}" if layer else "the embedding"
        apart = f"{errors[layer]:.2g} from {what} as recomputed"
        detail = "embedding-only" if layer == 0 else None
        if layer == nearest and errors[layer] <= (_TOLERANCE if layer else _OF_THE_EMBEDDING):
            self._note(column, True, f"is {what}, to {errors[layer]:.2g}")
        elif not self._layers:
            return
        elif nearest != layer and errors[nearest] <= _TOLERANCE:
            text = f"holds id {nearest}, and is {apart}"
            self._note(column, False, text, kind="other-layer", detail=detail)
        elif self._measured["nats"] and min(self._measured["nats"][column].values()) <= self._nats:
            text = f"holds the final state, and is {apart}"
            self._note(column, False, text, kind="other-layer", detail=detail)
        else:
            kind = "wrong-values" if layer else "other-layer"
            self._note(column, False, f"is {apart}", kind=kind, detail=detail)

    def _against_the_head(self, column: int) -> None:
        depth, is_asked = self._measured["depth"], bool(self._layers)
        if self._layers and self._layers[-1] != depth:
            return
        if not self._measured["nats"]:
            return self.notes.append("In this family, id N is not meant to give the logprobs.")
        nats = self._measured["nats"][column]
        side = min(nats, key=nats.get)
        if nats[side] <= self._nats:
            text = f"is id {depth}, {side} the final norm: it gives the server's logprobs"
            self._note(column, True, f"{text} to {nats[side]:.2g} nats")
        elif is_asked:
            text = f"is not id {depth}: its logprobs are {nats[side]:.2g} nats from the server's"
            self._note(column, False, text, kind="other-layer", detail="final-only")


def _served_logprobs(entries: list[Any], tokens: list[int]) -> list[float]:
    try:
        return [entries[at][str(tokens[at])]["logprob"] for at in range(1, len(tokens))]
    except (LookupError, TypeError):
        raise NoVerdictError("The server's reply has no prompt_logprobs.") from None


def _unchecked_last_column(column: int, depth: int) -> Result:
    """Trainers take the last column for the final state, so that gap gets a result of its own."""
    reason = (
        f"Not checked: column {column}, the last, was not recognised as the final state. If the "
        f"server saves id {depth}, give its ids with --layers, and a wrong column will fail."
    )
    return Result(case=LAST_COLUMN, **outcome("not-applicable", reason))


def check_columns(trial: Trial, weights: str, layers: list[int] | None) -> list[Result]:
    ask = trial.ask(tokens := trial.prompt(_TOKENS), prompt_logprobs=0)
    ask.in_full = True
    trial.send(ask)
    damage = [each.finding for each in judge.suspicions(trial.saved, None)]
    # Of two equal columns, the weights can tell which is wrong.
    if any(finding.kind != "other-layer" for finding in damage):
        return [result_of(COLUMNS, trial, None, damage)]
    assert ask.reply
    if layers and len(layers) != ask.saved.rows.shape[1]:
        columns = ask.saved.rows.shape[1]
        raise InputError(f"--layers has {len(layers)} ids, but the server saves {columns} columns.")
    logprobs = _served_logprobs(ask.reply.prompt_logprobs, tokens)
    rows = ask.saved.rows
    measured = _measured(weights, rows=rows, layers=layers, tokens=tokens, logprobs=logprobs)
    found, fields = _Columns(measured, layers), {"model": measured["architecture"]}
    if not (found.checked or damage):
        reason = "No column is the embedding, one of the first layers or the last; give --layers."
        fields |= outcome("no-evidence", reason)
    result = result_of(COLUMNS, trial, None, found.findings or damage, **fields)
    result.notes += found.notes + measured["notes"]
    if rest := [str(n) for n in range(len(measured["errors"])) if n not in found.checked]:
        result.notes.append(f"Only checked against themselves: columns {', '.join(rest)}.")
    last = len(measured["errors"]) - 1
    if layers or last in found.checked:
        return [result]
    return [result, _unchecked_last_column(last, measured["depth"])]
