"""Reports the attention metadata of each of the target model's batches, and of dummy batches."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Literal

import torch

from ...formats.events import MetadataBuilt
from ...virtual_gpu import hidden_from_race_checker
from ..compat import hooks
from ..process.event_log import emit
from .write_tracker import on_host

_Phase = Literal["dummy", "target", "drafting"]


def _values(tensor: torch.Tensor | None) -> list[int]:
    return [] if tensor is None else on_host(tensor).tolist()


class MetadataObserver:
    """Emits `MetadataBuilt` events. Create it before the engine, to include graph capture."""

    def __init__(self) -> None:
        self._phase: _Phase = "dummy"
        hooks.when_attention_metadata_is_built(self._observe)
        hooks.when_worker_is_ready(self._follow)

    def _follow(self, worker: hooks.Worker) -> None:
        worker.around_forward(functools.partial(self._during, "target"))
        worker.around_sampling(functools.partial(self._during, "drafting"))

    @contextlib.contextmanager
    def _during(self, phase: _Phase) -> Iterator[None]:
        self._phase = phase
        try:
            yield
        finally:
            self._phase = "dummy"

    def _observe(self, batch: Any) -> None:
        # A drafter fills in some of its metadata later, on the GPU.
        if self._phase == "drafting":
            return
        with hidden_from_race_checker():
            event = MetadataBuilt(
                is_dummy=self._phase == "dummy",
                query_start_loc=_values(batch.query_start_loc),
                query_start_loc_cpu=batch.query_start_loc_cpu.tolist(),
                seq_lens=_values(batch.seq_lens),
                seq_lens_cpu_upper_bound=_values(getattr(batch, "seq_lens_cpu_upper_bound", None)),
                num_reqs=batch.num_reqs,
                num_actual_tokens=batch.num_actual_tokens,
                max_query_len=batch.max_query_len,
                max_seq_len=batch.max_seq_len,
                slot_mapping=_values(batch.slot_mapping),
                highest_blocks=[max(row) for row in on_host(batch.block_table_tensor).tolist()],
            )
        emit(event)
