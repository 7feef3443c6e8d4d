"""What each write does to the hidden-state cache."""

import contextlib
from collections.abc import Iterator

import torch

from ...formats.events import CacheWritten
from ...virtual_gpu.cuda.races import unseen
from ..compat.hooks import Worker
from ..event_log import emit
from .write_tracker import WriteTracker


class CacheObserver:
    def __init__(self, worker: Worker, trace: bool) -> None:
        self._worker, self._trace = worker, trace
        self._cache = worker.state_cache()
        self._tracker = WriteTracker(self._cache)
        # As bits, so that NaN equals itself.
        self._bits = self._cache.view(torch.int32)
        self._shadow = self._bits[:0].clone()
        """The blocks up to the highest that was ever aimed at, as the last write left them."""
        worker.around_cache_write(self._observing)

    @contextlib.contextmanager
    def _observing(self, mapping: torch.Tensor) -> Iterator[None]:
        with unseen():
            slots, size = mapping.tolist(), self._cache.shape[1]
            blocks = max(slots, default=0) // size + 1
            if blocks > len(self._shadow):
                self._shadow = torch.cat([self._shadow, self._bits[len(self._shadow) : blocks]])
            before = self._last_slot_sum()
        with self._tracker:
            yield
        with unseen():
            self._report(slots, before)

    def _report(self, slots: list[int], before: float) -> None:
        now = self._bits[: len(self._shadow)]
        changed = (now != self._shadow).flatten(2).any(2).flatten().nonzero().flatten().tolist()
        self._shadow.copy_(now)
        stored, sources = self._tracker.take()
        aimed = [slot for slot in slots if slot >= 0]
        emit(
            CacheWritten(
                batch=self._worker.batch,
                is_dummy=self._worker.is_idling,
                slots=slots,
                stored=stored,
                sources=sources,
                changed=changed,
                left_blank=not stored and not self._shadow.flatten(0, 1)[aimed].any(),
                last_slot_sums=(before, self._last_slot_sum()),
            )
        )

    def _last_slot_sum(self) -> float:
        return float(self._cache[-1, -1].double().sum()) if self._trace else 0.0
