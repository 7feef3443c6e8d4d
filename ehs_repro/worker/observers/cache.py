"""Watches the hidden-state cache: who owns each slot, and what each write does to it."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from vllm.forward_context import get_forward_context

from ...protocol import TRACE
from ...results import CacheMap, Cause, Holding
from ..compat import releases
from ..judge.records import Damage
from .schedule import ScheduleWatcher, Span
from .write_tracker import StoreWatcher


class Sanitizer:
    def __init__(self, engine: Any, schedule: ScheduleWatcher, trace: bool) -> None:
        layers = engine.vllm_config.compilation_config.static_forward_context
        self._name = next(name for name in layers if "cache_only_layers" in name)
        self._schedule = schedule
        self._trace = trace
        self._group = next(i for i, g in enumerate(schedule.groups) if self._name in g.layer_names)
        self._cache = releases.by_slot(releases.layer_cache(layers[self._name]))
        self._num_blocks, self._block_size = self._cache.shape[:2]
        self._last_slot = self._num_blocks * self._block_size - 1
        self._stores = StoreWatcher(self._cache)
        self._shadow = self._read(np.arange(self._last_slot + 1))
        """What each slot held after its last rightful write."""
        self._strays: dict[int, Damage] = {}
        """By slot, its last write, if that was not its owner's alone."""
        self._owners: list[tuple[Span, np.ndarray]] = []
        self._layout: CacheMap | None = None
        self._watch(layers[self._name])
        schedule.listeners.append(self._after_schedule)

    def _watch(self, layer: Any) -> None:
        """At the layer, which is outside every function that a patch to the write replaces."""
        forward = layer.forward

        def watched(rows: torch.Tensor) -> Any:
            slots = get_forward_context().slot_mapping[self._name].tolist()
            sum_before = self._last_slot_sum()
            with self._stores:
                output = forward(rows)
            self._observe(slots, self._stores.take(), sum_before)
            return output

        layer.forward = watched

    def _read(self, slots: np.ndarray) -> np.ndarray:
        """As bits, so that NaN equals itself."""
        index = torch.from_numpy(slots).to(self._cache.device)
        rows = self._cache[index // self._block_size, index % self._block_size]
        return rows.flatten(1).contiguous().view(torch.int32).cpu().numpy()

    def _last_slot_sum(self) -> float:
        return float(self._cache[-1, -1].float().sum()) if self._trace else 0.0

    def _slots_of(self, span: Span) -> np.ndarray:
        blocks = np.array(span.blocks[self._group], dtype=np.int64)
        return (blocks[:, None] * self._block_size + np.arange(self._block_size)).ravel()

    def _observe(self, slots: list[int], stored: dict[int, int], sum_before: float) -> None:
        run, real_rows = self._schedule.run, self._schedule.real_rows
        real, padding = Counter(slots[:real_rows]), slots[real_rows:]
        owners = self._owners
        # Of the slots open to a request in this step, those that a real row is aimed at.
        claimed = {
            slot
            for span, own in owners
            if span.end > span.start
            for slot in own[span.settled : span.end].tolist()
            if slot in real
        }
        for slot, count in stored.items():
            if extra := count - (slot in claimed):
                by_padding = bool(padding) and count > real[slot]
                cause: Cause = "double-write" if slot in claimed else "overwritten"
                rows = count - real[slot] if by_padding else extra
                cause = "padding-write" if by_padding else cause
                aim = slot if slot in padding else next(iter(padding), None)
                source = self._stores.sources[slot]
                self._strays[slot] = Damage(slot, cause, run.step, rows, source, aim)
            else:
                self._strays.pop(slot, None)
        written = self._accept(claimed, stored)
        for span, own in owners:
            self._check(span, own, claimed, stored)
            for position, slot in enumerate(own[span.settled : span.end].tolist(), span.settled):
                if slot in written:
                    span.played.unwritten.pop(position, None)
        if padding:
            self._note_padding(owners, claimed)
        if self._trace:
            self._print_trace(real, padding, stored, sum_before)

    def _accept(self, claimed: set[int], stored: dict[int, int]) -> set[int]:
        """Update the shadow, and return the claimed slots that a row reached."""
        index = np.fromiter(claimed, np.int64)
        self._shadow[index] = self._read(index)
        # A write made by a kernel shows no stores. The oracle still judges its values.
        return claimed & stored.keys() if stored or not self._shadow[index].any() else claimed

    def _check(
        self, span: Span, own: np.ndarray, claimed: set[int], stored: dict[int, int]
    ) -> None:
        settled = own[: span.settled]
        changed = settled[(self._read(settled) != self._shadow[settled]).any(axis=1)].tolist()
        live = set(own[: span.end].tolist()) & self._strays.keys() & stored.keys()
        hit = {slot for slot in live if slot in claimed or slot in settled}
        for slot in hit.union(changed):
            position = int(np.flatnonzero(own == slot)[0])
            unseen = Damage(slot, "overwritten", self._schedule.run.step)
            if not span.played.damage:
                span.played.cache = self._layout
            span.played.damage.setdefault(position, self._strays.get(slot, unseen))

    def _after_schedule(self) -> None:
        """Not left to the write, because vLLM may skip the write altogether."""
        self._owners = [(span, self._slots_of(span)) for span in self._schedule.spans]
        for span, own in self._owners:
            played = span.played
            if span.is_new:  # What lies before its start is a prefix hit, written by another.
                played.unwritten.clear()
                played.slots_given = span.start
            given = played.slots_given
            played.unwritten.update(enumerate(own[given:].tolist(), given))
            played.slots_given = len(own)
        self._remember_layout(self._owners)

    def _remember_layout(self, owners: list[tuple[Span, np.ndarray]]) -> None:
        run = self._schedule.run
        layout = CacheMap.model_construct(
            step=run.step,
            block_size=self._block_size,
            num_blocks=self._num_blocks,
            holdings=[
                Holding(request=s.played.index, blocks=s.blocks[self._group], tokens=s.end)
                for s, _ in owners
            ],
        )
        if run.cache is None or _tokens_held(layout) > _tokens_held(run.cache):
            run.cache = layout
        self._layout = layout
        for span, _ in owners:
            # The moment that explains a request is its prefill, or else its first damage.
            if span.start < len(span.played.prompt) and not span.played.damage:
                span.played.cache = layout

    def _note_padding(self, owners: list[tuple[Span, np.ndarray]], claimed: set[int]) -> None:
        run = self._schedule.run
        for span, own in owners:
            run.reach("padded-write", span.played)
            if self._last_slot in own[: span.end if self._last_slot in claimed else span.settled]:
                run.reach("padding-while-last-slot-live", span.played)

    def _print_trace(
        self, real: Counter[int], padding: list[int], stored: dict[int, int], sum_before: float
    ) -> None:
        last = self._last_slot
        fields = {
            "step": self._schedule.run.step,
            "real_rows": real.total(),
            "padding_rows": len(padding),
            "last_slot": last,
            "real_rows_aimed": real[last] + real[-1],
            "padding_rows_aimed": padding.count(last) + padding.count(-1),
            "rows_stored": stored.get(last, 0),
            "sum_before": sum_before,
            "sum_after": self._last_slot_sum(),
        }
        print(TRACE + " ".join(f"{name}={value}" for name, value in fields.items()), flush=True)


def _tokens_held(layout: CacheMap) -> int:
    return sum(holding.tokens for holding in layout.holdings)
