"""Writes the findings for wrong rows: what each row holds, and which cache write caused it.

Case files written for earlier releases match on parts of these messages, so keep the phrases
"column 0 holds layer 4", "its own positions" and "computed as".
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ...formats.events import Captured
from ...results import Detail, Finding, Kind, counted, describe_rows
from ..models.base import Model, Stamp
from ..models.tokens import PADDING_TOKEN
from .records import Damage, RequestRecord

_ROWS_TO_IDENTIFY_A_LAYER = 64
_MAX_ROWS_EXPLAINED = 1024
"""The limit per run. After it, only the first wrong row of each request is analyzed."""


@dataclass(frozen=True)
class Content:
    """A diagnosis of one wrong row of hidden states, such as zeros or another request's data.

    Adjacent rows with an equal diagnosis form one finding.
    """

    kind: Kind
    text: str
    """The message text. If `offset` is set, it contains a `{positions}` placeholder."""
    offset: int | None = None
    """The position that the row's data belongs to, minus the row's index."""
    detail: Detail | None = None


@dataclass(frozen=True)
class Origin:
    """A request's token sequence, in which to look for the true source of a misplaced row.

    `label` names the request in messages. `record` is None if the request belongs to an earlier
    workload that ran on the same engine.
    """

    label: str
    tokens: list[int]
    record: RequestRecord | None
    model: Model
    """The model with the request's adapter and image."""


class Explainer:
    """Works out which position, request or layer a wrong row of hidden states came from."""

    def __init__(
        self, model: Model, layers: list[int], origins: list[Origin], captured: Captured | None
    ) -> None:
        self._model = model
        self._captured = captured
        self._layers = layers
        self._origins = origins
        self._rows_left = _MAX_ROWS_EXPLAINED
        self._expected_states = functools.lru_cache(1)(
            lambda tokens: model.states(list(tokens), layers)
        )

    def column_layers(self, tokens: list[int], saved: torch.Tensor) -> list[int | None]:
        """Return the layer id whose hidden states each column of a saved file really holds.

        `saved` is [tokens, columns, hidden], with one column per requested layer. A column's entry
        is None unless all of its tokens match the same layer.
        """
        model = self._model
        first = len(tokens) if model.has_real_layers else _ROWS_TO_IDENTIFY_A_LAYER
        every = model.states(tokens[:first], list(range(model.num_layers + 1)))
        found: list[int | None] = []
        for column in saved.float().unbind(1):
            errors = model.distance(column[:first, None], every).amax(dim=0)
            nearest, is_close = int(errors.argmin()), bool(errors.min() <= model.tolerance)
            if is_close and first < len(tokens):
                is_close = not model.differs(column, model.states(tokens, [nearest])[:, 0]).any()
            found.append(nearest if is_close else None)
        return found

    def wrong_rows(
        self, record: RequestRecord, tokens: list[int], saved: torch.Tensor, wrong: torch.Tensor
    ) -> Iterator[Finding]:
        """Yield one finding for each run of adjacent rows that are wrong in the same way.

        `saved` holds the request's saved hidden states, with one row for each of `tokens`. `wrong`
        is a boolean mask of its wrong vectors, with the shape [rows, requested layers].
        """
        columns = self.column_layers(tokens, saved)
        rows = wrong.any(dim=1).nonzero().flatten().tolist()
        contents = [
            self._content(record, tokens, row, saved[row], wrong[row], columns)
            for row in rows[: max(self._rows_left, 1)]
        ]
        self._rows_left -= len(contents)
        not_analyzed = (
            "the saved hidden states are wrong here too, but were not analyzed because the run "
            f"has more than {_MAX_ROWS_EXPLAINED:,} wrong rows"
        )
        more = Content(contents[-1].kind, not_analyzed, None, contents[-1].detail)
        contents += [more] * (len(rows) - len(contents))
        keyed = [
            ((content, row - rank, _damage_key(damage_at(record, row))), row)
            for rank, (row, content) in enumerate(zip(rows, contents, strict=True))
        ]
        for (content, _, _), group in itertools.groupby(keyed, key=lambda pair: pair[0]):
            run_of_rows = [row for _, row in group]
            text = content.text
            if content.offset is not None:
                positions = describe_rows([row + content.offset for row in run_of_rows])
                text = text.format(positions=positions.replace("row", "position"))
            finding = finding_for(record, run_of_rows, content.kind, text)
            yield finding.changed(detail=content.detail)

    def _content(
        self,
        record: RequestRecord,
        tokens: list[int],
        row: int,
        values: torch.Tensor,
        wrong: torch.Tensor,
        columns: list[int | None],
    ) -> Content:
        """Diagnose one wrong row: NaN, zeros, padding, or another layer, position or request.

        A row is one token's saved hidden states, with one column per requested layer. `values` is
        its [columns, hidden] data, and `wrong` marks its wrong columns, of which only the first is
        examined. `columns` gives the layer id that each column of the file really holds, or None.
        """
        column = int(wrong.nonzero()[0])
        vector = values[column].float()
        subject = "the saved hidden states" + ("" if wrong.all() else f" in column {column}")
        if not vector.isfinite().all():
            return Content("nan", f"{subject} contain NaN or infinity")
        if not vector.any():
            return Content("zeros", f"{subject} are all zeros")
        if (layer := columns[column]) is not None:
            return self._other_layer(column, layer)
        if self._model.is_relative:
            return self._content_by_comparison(tokens, row, column, vector, subject)
        stamp = self._model.decode(vector)
        if stamp and stamp.token == PADDING_TOKEN:
            return Content("padding", f"{subject} come from a padding row, not a real token")
        if stamp:
            if self._model.stamp_at(tokens, row) == stamp._replace(layer=0):
                return self._other_layer(column, stamp.layer)
            return self._misplaced(record, tokens, row, stamp, subject)
        text = f"{subject} match nothing that this model computes for any token"
        return Content("wrong-values", text + self._wrong_elements(tokens, row, column, vector))

    def _other_layer(self, column: int, layer: int) -> Content:
        asked = self._layers[column]
        text = f"saved column {column} holds layer {layer}, but should hold layer {asked}"
        if asked == self._model.num_layers == layer + 1:
            text += ". The final hidden state was captured one layer early"
        if layer == self._model.num_layers:
            text += f". Layer {layer} is the model's final hidden state"
        return Content("other-layer", text + self._capture(column))

    def _capture(self, column: int) -> str:
        """Return ". vLLM captured the tensor at <file:line>", to append to a message, or "".

        The tensor is the hidden state of the requested layer at index `column`. The result is empty
        if the source line that captured it is unknown.
        """
        if not (self._captured and len(self._captured.sources) == len(self._layers)):
            return ""
        then = " and then modified it in place" if self._captured.were_changed[column] else ""
        return f". vLLM captured the tensor at {self._captured.sources[column]}{then}"

    def _content_by_comparison(
        self, tokens: list[int], row: int, column: int, vector: torch.Tensor, subject: str
    ) -> Content:
        """Diagnose a wrong saved vector by finding the position, request or layer that it matches.

        This is for real models, whose hidden states do not encode where they came from. The vector
        is compared with their expected states, within the model's tolerance. It was saved for
        position `row` of `tokens`, and for the requested layer at index `column`. `subject` is the
        phrase that starts the message.
        """
        model, layer = self._model, self._layers[column]
        for origin in self._origins:
            rows = origin.model.states(origin.tokens[:-1], [layer])[:, 0]
            same = (~model.differs(vector, rows)).nonzero().flatten().tolist()
            if same and origin.model is model and origin.tokens[: len(tokens)] == tokens:
                offset = min((at - row for at in same), key=abs)
                return _shifted(subject, offset)
            if same:
                return _from_other_request(subject, origin, same[0] - row)
        every = model.states(tokens, list(range(model.num_layers + 1)))[row]
        guesses = {f"layer {at}": state for at, state in enumerate(every)}
        for at in range(1, len(every)):
            guesses[f"layer {at}'s output without the residual"] = every[at] - every[at - 1]
        for name, guess in guesses.items():
            if not model.differs(vector, guess):
                text = f"saved column {column} holds {name}, but should hold layer {layer}"
                return Content("other-layer", text + self._capture(column))
        text = f"saved column {column} should hold layer {layer}, but matches no layer of the model"
        return Content("wrong-values", text + self._capture(column))

    def _wrong_elements(
        self, tokens: list[int], row: int, column: int, vector: torch.Tensor
    ) -> str:
        """Return ". The error is confined to elements A-B of the vector", to append to a message.

        `vector` was saved for position `row` of `tokens`, and for the requested layer at index
        `column`. Return "" if more than 3/4 of its elements are wrong, or if this model's hidden
        states are compared with a tolerance and not exactly.
        """
        wrong = (
            (vector != self._expected_states(tuple(tokens))[row, column])
            .nonzero()
            .flatten()
            .tolist()
        )
        if self._model.tolerance or not 0 < len(wrong) <= len(vector) * 3 // 4:
            return ""
        span = describe_rows([*range(wrong[0], wrong[-1] + 1)])
        return f". The error is confined to {span.replace('row', 'element')} of the vector"

    def _misplaced(
        self, record: RequestRecord, tokens: list[int], row: int, stamp: Stamp, subject: str
    ) -> Content:
        """Diagnose a row that is a valid hidden state, but of another token, position or prefix.

        `stamp` holds the token, position and prefix hash that the test model encoded in the row.
        `subject` is the phrase that starts the message.
        """
        offset = stamp.position - row
        matching = [
            origin
            for origin in self._origins
            if origin.tokens[stamp.position : stamp.position + 1] == [stamp.token]
            and self._model.stamp_at(origin.tokens, stamp.position) == stamp._replace(layer=0)
        ]
        if (stamp.token, offset) == (tokens[row], 0):
            prefix = f"the prefix of {matching[0].label}" if matching else "a different prefix"
            text = f"{subject} are for the right tokens, but were computed after {prefix}"
            return Content("wrong-context", text)
        if any(origin.record is record for origin in matching):
            return _shifted(subject, offset)
        if not matching:
            text = (
                f"{subject} were computed as {{positions}} of a token sequence that matches no "
                "request"
            )
            return Content("wrong-values", text, offset, "stray-draft")
        origin = matching[0]
        if origin.record is None or origin.record.last_step < record.first_step:
            text = f"{subject} are stale data left over from {{positions}} of {origin.label}"
            return Content("leftover", text, offset)
        return _from_other_request(subject, origin, offset)


def _shifted(subject: str, offset: int) -> Content:
    text = (
        f"{subject} are misplaced within the request: they belong to its own {{positions}}, "
        f"shifted by {-offset:+}"
    )
    return Content("shifted", text, offset)


def _from_other_request(subject: str, origin: Origin, offset: int) -> Content:
    return Content("other-request", f"{subject} belong to {{positions}} of {origin.label}", offset)


def damage_at(record: RequestRecord, row: int) -> Damage | None:
    """Return the faulty or missing write to the cache slot of a request's token position `row`.

    Return None if no such fault was logged.
    """
    if row in record.damage:
        return record.damage[row]
    return Damage(record.unwritten[row], "never-written") if row in record.unwritten else None


def _damage_key(damage: Damage | None) -> object:
    """Return a key that is equal for rows that the same write damaged in the same way."""
    return damage and (damage.cause, damage.step, damage.source)


def unseen_damage(record: RequestRecord, rows: list[int]) -> Iterator[Finding]:
    """Yield findings for faulty cache writes that did not show up in the request's saved file.

    `rows` are the token positions whose cache slots had a faulty or missing write, but are not
    already reported as wrong: their saved hidden states are correct, or were never saved.
    """
    text = "the hidden-state cache was written incorrectly, although no saved file shows it"
    for _, group in itertools.groupby(rows, key=lambda row: _damage_key(damage_at(record, row))):
        yield finding_for(record, list(group), "cache-damage", text)


def finding_for(record: RequestRecord, rows: list[int], kind: Kind, text: str) -> Finding:
    """Return a finding of this `kind` for the token positions `rows` of a request.

    `text` says what is wrong with their hidden states. If a faulty or missing write to their cache
    slots was logged, the message also describes that write.
    """
    message = f"request {record.index}, {describe_rows(rows)}: {text}."
    finding = Finding(kind=kind, message=message, request=record.index, rows=rows)
    damages = [damage for row in rows if (damage := damage_at(record, row))]
    if not damages:
        return finding
    first, slots = damages[0], [damage.slot for damage in damages]
    where = describe_rows(sorted(slots)).replace("row", "cache slot")
    these_rows = "this row" if len(rows) == 1 else "these rows"
    count = f"{counted(first.rows, 'padding row')} (slot mapping {first.padding_slot})"
    first_slot = f"cache slot {first.slot} (one of the damaged {where})" if slots[1:] else where
    explanation = {
        "padding-write": f"Step {first.step} wrote {count} over {these_rows} in {where}",
        "double-write": (
            f"Step {first.step} stored {first.rows + 1} rows instead of one in {first_slot}"
        ),
        "overwritten": f"Step {first.step} overwrote {these_rows} in {where}",
        "never-written": f"Nothing was ever written to {where}",
    }[first.cause]
    if first.is_dummy:
        explanation = f"After step {first.step}, a dummy batch overwrote {these_rows} in {where}"
    return finding.changed(
        message=f"{message} {explanation}{f', at {first.source}' if first.source else ''}.",
        cause=first.cause,
        slots=slots,
        step=first.step,
        padding_rows=first.rows if first.cause == "padding-write" else None,
        source=first.source,
        rank=first.rank,
    )
