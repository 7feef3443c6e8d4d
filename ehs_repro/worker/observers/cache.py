"""Observes each write to the hidden-state cache, and emits a `CacheWritten` event for it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ... import virtual_gpu
from ...formats.events import CacheWritten
from ...virtual_gpu import hidden_from_race_checker
from ..compat.hooks import Worker
from ..process.event_log import emit
from .write_tracker import WriteTracker, on_host

_WATCHED_SLOTS = 4096


class CacheObserver:
    """Logs which hidden-state cache slots each write stores to, and which slots' values changed.

    To find changes, it compares the cache with a copy made before the write. The copy covers the
    blocks that the write addresses, plus those of recent writes, up to `_WATCHED_SLOTS` slots.
    """

    def __init__(self, worker: Worker, trace: bool) -> None:
        self._worker, self._trace = worker, trace
        self._cache = worker.state_cache()
        self._size = self._cache.shape[1]
        self._tracker = WriteTracker(self._cache)
        # Compare the values as integers, so that NaN equals itself.
        bits = self._cache.view(torch.int32)
        self._bits: Any = virtual_gpu.host_view(bits).numpy() if virtual_gpu.is_active() else bits
        self._watched: list[int] = []
        self._shadow = self._read([])
        """A copy of the blocks in `_watched`, as they were after the last write."""
        worker.around_cache_write(self._observing)

    def _read(self, blocks: list[int]) -> Any:
        bits = self._bits[blocks]
        return bits if virtual_gpu.is_active() else bits.cpu().numpy()

    @contextlib.contextmanager
    def _observing(self, mapping: torch.Tensor) -> Iterator[None]:
        with hidden_from_race_checker():
            slots = on_host(mapping).tolist()
            valid_slots = [slot for slot in slots if 0 <= slot < len(self._bits) * self._size]
            self._watch({slot // self._size for slot in valid_slots})
            before = self._last_slot_sum()
        with self._tracker:
            yield
        with hidden_from_race_checker():
            self._report(slots, valid_slots, before)

    def _watch(self, blocks: set[int]) -> None:
        """Keep a copy of these cache blocks, so that later changes to them can be detected.

        Copies of the oldest other blocks are dropped once the copies hold more than
        `_WATCHED_SLOTS` cache slots.
        """
        oldest = len(self._watched) - _WATCHED_SLOTS // self._size
        kept = [at for at, block in enumerate(self._watched) if at >= oldest or block in blocks]
        new = sorted(blocks.difference(self._watched))
        if new or len(kept) < len(self._watched):
            self._watched = [self._watched[at] for at in kept] + new
            self._shadow = np.concatenate([self._shadow[kept], self._read(new)])

    def _report(self, slots: list[int], valid_slots: list[int], before: float) -> None:
        size, now = self._size, self._read(self._watched)
        changed = np.argwhere((now != self._shadow).any((2, 3))).tolist()
        self._shadow = now
        stored, sources = self._tracker.take()
        places = [slot // size for slot in valid_slots], [slot % size for slot in valid_slots]
        emit(
            CacheWritten(
                batch=self._worker.batch,
                is_dummy=self._worker.is_idling,
                slots=slots,
                stored=stored,
                sources=sources,
                changed_slots=[self._watched[at] * size + offset for at, offset in changed],
                left_blank=not stored and not self._bits[places].any(),
                last_slot_sums=(before, self._last_slot_sum()),
            )
        )

    def _last_slot_sum(self) -> float:
        return float(self._cache[-1, -1].double().sum()) if self._trace else 0.0
