"""Checks, after each step, what the recurrent layers saw."""

from typing import Any

from ...results import Finding, Kind
from ..judge.records import RequestRecord
from ..models.recurrent import BLOCK_INDICES, UNSEEN, RecurrentLayer
from .schedule import ScheduleWatcher


class StateWatcher:
    def __init__(self, engine: Any, schedule: ScheduleWatcher) -> None:
        layers = engine.vllm_config.compilation_config.static_forward_context.values()
        self._layers = [layer for layer in layers if isinstance(layer, RecurrentLayer)]
        self._schedule = schedule
        for layer in self._layers:
            self._take(layer)  # Warm-up runs have left their marks.

    @staticmethod
    def _take(layer: RecurrentLayer) -> dict[str, list[int]]:
        seen = {name: [v for v in row.tolist() if v != UNSEEN] for name, row in layer.seen.items()}
        for buffer in layer.seen.values():
            buffer.data.fill_(UNSEEN)
        return seen

    def after_step(self) -> None:
        for layer in self._layers:
            seen = self._take(layer)
            if seen["consumed"]:
                self._check_groups(seen["groups"], len(seen["tokens"]))
                self._check_states(seen)
            if seen["state"]:
                self._check_indices(layer.kind, seen)

    def _report(self, kind: Kind, message: str, played: RequestRecord | None = None) -> None:
        run = self._schedule.run
        request = played.index if played else None
        run.report_once(Finding(kind=kind, message=message, request=request, step=run.step))

    def _check_groups(self, groups: list[int], rows: int) -> None:
        run, whole = self._schedule.run, self._schedule.group_size
        padded = self._schedule.replayed and rows > self._schedule.real_rows
        while groups and groups[-1] == 0:  # Rows of graph padding.
            groups.pop()
        if groups and padded:
            run.reach("padded-replay")
        for size in groups:
            if not 1 <= size <= whole:
                message = f"Step {run.step} gave GDN a group of {size} tokens, not 1 to {whole}."
                self._report("bad-group", message)
            elif size < whole:
                if padded:
                    run.reach("padded-short-group")
                batch = "a padded batch" if padded else "an unpadded batch"
                run.note(
                    f"Step {run.step} gave GDN a short group: {size} of {whole} tokens, in {batch}."
                )

    def _check_states(self, seen: dict[str, list[int]]) -> None:
        rows = list(zip(seen["tokens"], seen["positions"], seen["consumed"], strict=False))
        for token, position, consumed in rows[: self._schedule.real_rows]:
            if consumed != position + 1:
                played = self._owner(token, position)
                who = f"request {played.index}" if played else "a request"
                message = (
                    f"{who}, position {position}: step {self._schedule.run.step} started from "
                    f"a recurrent state that has consumed {consumed - 1} tokens, not {position}."
                )
                self._report("stale-state", message, played)

    def _owner(self, token: int, position: int) -> RequestRecord | None:
        spans = [span for span in self._schedule.spans if span.settled <= position < span.end]
        by_token = [s for s in spans if token in s.played.prompt[position : position + 1]]
        by_token += [s for s in spans if token == s.played.prompt[-1]]
        return next((span.played for span in by_token + spans), None)

    def _check_indices(self, kind: str, seen: dict[str, list[int]]) -> None:
        run = self._schedule.run
        spans = [span for span in self._schedule.spans if span.end > span.start]
        held = {block for span in spans for group in span.blocks for block in group if block}
        real, padding = seen["state"][: len(spans)], seen["state"][len(spans) :]
        where = f"{kind}, step {run.step}"
        if padding and self._schedule.replayed:
            run.reach("padded-replay")
            run.note(f"{kind} replayed {len(real)} decodes with padding state indices {padding}.")
        # With block indices, a row is a whole block table, whose first entry may be long freed.
        if not seen[BLOCK_INDICES[0]] and len(held.intersection(real)) < len(real):
            self._report("stale-index", f"{where}: state indices {real} are not the batch's own.")
        if any(index > 0 for index in padding):
            self._report("stale-index", f"{where}: padding rows keep state indices {padding}.")
        for name in BLOCK_INDICES:
            if any(stale := seen[name][len(spans) :]):
                self._report("stale-index", f"{where}: padding rows keep {name} {stale}.")
