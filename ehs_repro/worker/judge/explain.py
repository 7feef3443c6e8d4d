"""Says what wrong rows hold, and how they came to."""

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

_ROWS_THAT_TELL_A_LAYER = 64
_MOST_ROWS_EXPLAINED = 1024
"""In a run. After that, only the first of each request is."""


@dataclass(frozen=True)
class Content:
    """What a row holds. Neighbours with equal content form one finding."""

    kind: Kind
    text: str
    offset: int | None = None
    """Added to a row's index, it gives the position that the row really belongs at."""
    detail: Detail | None = None


@dataclass(frozen=True)
class Origin:
    label: str
    tokens: list[int]
    record: RequestRecord | None


class Explainer:
    def __init__(
        self, model: Model, layers: list[int], origins: list[Origin], captured: Captured | None
    ) -> None:
        self._model = model
        self._captured = captured
        self._layers = layers
        self._origins = origins
        self._rows_left = _MOST_ROWS_EXPLAINED
        self._right = functools.lru_cache(1)(lambda tokens: model.states(list(tokens), layers))

    def column_layers(self, tokens: list[int], saved: torch.Tensor) -> list[int | None]:
        """For each column, the layer that it equals in every row."""
        model = self._model
        first = len(tokens) if model.has_real_layers else _ROWS_THAT_TELL_A_LAYER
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
        """`wrong` is a mask of [rows, columns]."""
        columns = self.column_layers(tokens, saved)
        rows = wrong.any(dim=1).nonzero().flatten().tolist()
        contents = [
            self._content(record, tokens, row, saved[row], wrong[row], columns)
            for row in rows[: max(self._rows_left, 1)]
        ]
        self._rows_left -= len(contents)
        more = Content(
            contents[-1].kind, "wrong too, and not looked into", None, contents[-1].detail
        )
        contents += [more] * (len(rows) - len(contents))
        keyed = [
            ((content, row - rank, _how(damage_at(record, row))), row)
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
        column = int(wrong.nonzero()[0])
        vector = values[column].float()
        part = "" if wrong.all() else f" in column {column}"
        if not vector.isfinite().all():
            return Content("nan", f"NaN or infinity{part}")
        if not vector.any():
            return Content("zeros", f"all zeros{part}")
        if (layer := columns[column]) is not None:
            return self._other_layer(column, layer)
        if self._model.is_relative:
            return self._likeliest(tokens, row, column, vector, part)
        stamp = self._model.decode(vector)
        if stamp and stamp.token == PADDING_TOKEN:
            return Content("padding", f"a padding row{part}")
        if stamp:
            if self._model.stamp_at(tokens, row) == stamp._replace(layer=0):
                return self._other_layer(column, stamp.layer)
            return self._misplaced(record, tokens, row, stamp, part)
        part += self._wrong_elements(tokens, row, column, vector)
        return Content("wrong-values", f"values that no row of this model has{part}")

    def _other_layer(self, column: int, layer: int) -> Content:
        asked = self._layers[column]
        text = f"column {column} holds layer {layer}, not layer {asked}"
        if asked == self._model.num_layers == layer + 1:
            text += ", so the final state is one layer early"
        if layer == self._model.num_layers:
            text += ", and that is the final state"
        return Content("other-layer", text + self._capture(column))

    def _capture(self, column: int) -> str:
        if not (self._captured and len(self._captured.sources) == len(self._layers)):
            return ""
        then = ", and it was then changed in place" if self._captured.were_changed[column] else ""
        return f". vLLM captured it at {self._captured.sources[column]}{then}"

    def _likeliest(
        self, tokens: list[int], row: int, column: int, vector: torch.Tensor, part: str
    ) -> Content:
        """A real model's row spells nothing, so it is held against those that it could be."""
        model, layer = self._model, self._layers[column]
        for origin in self._origins:
            rows = model.states(origin.tokens[:-1], [layer])[:, 0]
            same = (~model.differs(vector, rows)).nonzero().flatten().tolist()
            if same and origin.tokens[: len(tokens)] == tokens:
                offset = min((at - row for at in same), key=abs)
                return Content(
                    "shifted", f"its own {{positions}}, shifted by {-offset:+}{part}", offset
                )
            if same:
                return Content(
                    "other-request", f"{origin.label}'s {{positions}}{part}", same[0] - row
                )
        every = model.states(tokens, list(range(model.num_layers + 1)))[row]
        guesses = {f"layer {at}": state for at, state in enumerate(every)}
        for at in range(1, len(every)):
            guesses[f"what layer {at} adds, without the residual"] = every[at] - every[at - 1]
        for name, guess in guesses.items():
            if not model.differs(vector, guess):
                text = f"column {column} holds {name}, not layer {layer}"
                return Content("other-layer", text + self._capture(column))
        text = f"column {column} is neither layer {layer} nor any other"
        return Content("wrong-values", text + self._capture(column))

    def _wrong_elements(
        self, tokens: list[int], row: int, column: int, vector: torch.Tensor
    ) -> str:
        """Where it is wrong, if much of it is right."""
        wrong = (vector != self._right(tuple(tokens))[row, column]).nonzero().flatten().tolist()
        if self._model.tolerance or not 0 < len(wrong) <= len(vector) * 3 // 4:
            return ""
        span = describe_rows([*range(wrong[0], wrong[-1] + 1)])
        return f", at {span.replace('row', 'element')}"

    def _misplaced(
        self, record: RequestRecord, tokens: list[int], row: int, stamp: Stamp, part: str
    ) -> Content:
        offset = stamp.position - row
        matching = [
            origin
            for origin in self._origins
            if origin.tokens[stamp.position : stamp.position + 1] == [stamp.token]
            and self._model.stamp_at(origin.tokens, stamp.position) == stamp._replace(layer=0)
        ]
        if (stamp.token, offset) == (tokens[row], 0):
            whose = f", as in {matching[0].label}" if matching else ""
            return Content("wrong-context", f"its own tokens, but after other ones{whose}{part}")
        if any(origin.record is record for origin in matching):
            return Content(
                "shifted", f"its own {{positions}}, shifted by {-offset:+}{part}", offset
            )
        if not matching:
            text = "computed as {positions}, from tokens that no request has there"
            return Content("wrong-values", text + part, offset, "stray-draft")
        origin = matching[0]
        if origin.record is None or origin.record.last_step < record.first_step:
            return Content("leftover", f"leftovers of {origin.label}, {{positions}}{part}", offset)
        return Content("other-request", f"{origin.label}'s {{positions}}{part}", offset)


def damage_at(record: RequestRecord, row: int) -> Damage | None:
    if row in record.damage:
        return record.damage[row]
    return Damage(record.unwritten[row], "never-written") if row in record.unwritten else None


def _how(damage: Damage | None) -> object:
    return damage and (damage.cause, damage.step, damage.source)


def unseen_damage(record: RequestRecord, rows: list[int]) -> Iterator[Finding]:
    """Findings for damaged slots whose rows were saved right, or were not saved."""
    for _, group in itertools.groupby(rows, key=lambda row: _how(damage_at(record, row))):
        yield finding_for(
            record, list(group), "cache-damage", "damaged in the cache, not in a file"
        )


def finding_for(record: RequestRecord, rows: list[int], kind: Kind, text: str) -> Finding:
    message = f"request {record.index}, {describe_rows(rows)}: {text}."
    finding = Finding(kind=kind, message=message, request=record.index, rows=rows)
    damages = [damage for row in rows if (damage := damage_at(record, row))]
    if not damages:
        return finding
    first, slots = damages[0], [damage.slot for damage in damages]
    where = describe_rows(sorted(slots)).replace("row", "slot")
    it = "it" if len(rows) == 1 else "them"
    count = f"{counted(first.rows, 'padding row')} (slot {first.padding_slot})"
    story = {
        "padding-write": f"Step {first.step} wrote {count} over {it} in {where}",
        "double-write": f"Step {first.step} stored {first.rows + 1} rows in {where}",
        "overwritten": f"Step {first.step} overwrote {it} in {where}",
        "never-written": f"Nothing was ever written to {where}",
    }[first.cause]
    if first.is_dummy:
        story = f"After step {first.step}, a dummy batch wrote over {it} in {where}"
    return finding.changed(
        message=f"{message} {story}{f', at {first.source}' if first.source else ''}.",
        cause=first.cause,
        slots=slots,
        step=first.step,
        padding_rows=first.rows if first.cause == "padding-write" else None,
        source=first.source,
        rank=first.rank,
    )
