"""Reports the attention metadata of each of the target model's batches, and of dummy batches."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Literal

import torch

from ...formats.events import (
    DummyScheduled,
    LogitsPlaced,
    MetadataBuilt,
    PaddingMarked,
    RecurrentMetadataBuilt,
    StateRows,
)
from ...virtual_gpu import hidden_from_race_checker
from ..compat import batch_hooks, hooks
from ..process.event_log import emit
from .write_tracker import on_host

_Phase = Literal["dummy", "target", "drafting"]

_STATE_ROWS = {
    "spec_state_indices_tensor": ("spec_query_start_loc", "", "num_accepted_tokens"),
    "non_spec_state_indices_tensor": ("non_spec_query_start_loc", "has_initial_state", ""),
    "prefill_state_indices": ("prefill_query_start_loc", "prefill_has_initial_state", ""),
    "state_indices_tensor_d": ("query_start_loc_d", "", "num_accepted_tokens"),
    "state_indices_tensor_p": ("query_start_loc_p", "has_initial_states_p", ""),
}
"""For each tensor of state indices in Gated DeltaNet's and Mamba's metadata, the tensors that have
its rows' offsets, initial-state flags and numbers of accepted tokens."""
_REQUEST_COUNTS = ("num_prefills", "num_decodes", "num_spec_decodes")
_TOKEN_COUNTS = ("num_prefill_tokens", "num_decode_tokens", "num_spec_decode_tokens")


def _values(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else on_host(tensor).tolist()


def _highest_block_past(table: torch.Tensor) -> int:
    """Return the highest block id that follows the rows of `table` in their buffer, or 0."""
    buffer = table._base
    if buffer is None or buffer.shape[1:] != table.shape[1:] or table.storage_offset():
        return 0
    return max(on_host(buffer)[len(table) :].flatten().tolist(), default=0)


def _state_rows(metadata: Any) -> Iterator[StateRows]:
    for name, others in _STATE_ROWS.items():
        if indices := _values(getattr(metadata, name, None)):
            starts, initial, accepted = (_values(getattr(metadata, n, None)) for n in others)
            yield StateRows(
                name=name,
                state_indices=[row[0] if isinstance(row, list) else row for row in indices],
                query_start_loc=starts,
                has_initial_state=initial,
                num_accepted_tokens=accepted,
            )


class MetadataObserver:
    """Emits the metadata events. Create it before the engine, to include graph capture."""

    def __init__(self) -> None:
        self._phase: _Phase = "dummy"
        self._real_tokens = 0
        self._logits_indices: torch.Tensor | None = None
        self._worker: hooks.Worker | None = None
        batch_hooks.when_attention_metadata_is_built(self._observe)
        batch_hooks.when_input_batch_is_built(self._observe_logits)
        batch_hooks.when_dummy_batch_is_scheduled(
            lambda lengths: emit(DummyScheduled(query_lens=lengths))
        )
        batch_hooks.when_padding_is_marked(self._observe_padding)
        batch_hooks.when_backend_metadata_is_built(self._observe_recurrent)
        hooks.when_worker_is_ready(self._follow)

    def _follow(self, worker: hooks.Worker) -> None:
        self._worker = worker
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
        upper_bound = getattr(batch, "seq_lens_cpu_upper_bound", None)
        with hidden_from_race_checker():
            event = MetadataBuilt(
                batch=self._worker.batch if self._worker else -1,
                is_dummy=self._phase == "dummy",
                query_start_loc=_values(batch.query_start_loc),
                query_start_loc_cpu=batch.query_start_loc_cpu.tolist(),
                seq_lens=_values(batch.seq_lens),
                seq_lens_cpu_upper_bound=_values(upper_bound) or [],
                num_reqs=batch.num_reqs,
                num_actual_tokens=batch.num_actual_tokens,
                max_query_len=batch.max_query_len,
                max_seq_len=batch.max_seq_len,
                slot_mapping=_values(batch.slot_mapping) or [],
                block_table=_values(batch.block_table_tensor),
                highest_block_past_batch=_highest_block_past(batch.block_table_tensor),
            )
        self._real_tokens = event.query_start_loc_cpu[-1]
        emit(event)

    def _observe_logits(self, batch: Any) -> None:
        # A model may copy the batch, to run its last layers on fewer rows.
        if self._phase == "drafting" or batch.logits_indices is self._logits_indices:
            return
        self._logits_indices = batch.logits_indices
        with hidden_from_race_checker():
            event = LogitsPlaced(
                num_reqs=batch.num_reqs,
                query_start_loc=_values(batch.query_start_loc),
                logits_indices=_values(batch.logits_indices),
                cu_num_logits=_values(batch.cu_num_logits),
                cu_num_logits_np=batch.cu_num_logits_np.tolist(),
            )
        emit(event)

    def _observe_padding(self, mask: torch.Tensor) -> None:
        if self._phase == "target":
            with hidden_from_race_checker():
                event = PaddingMarked(is_padding=_values(mask), real_tokens=self._real_tokens)
            emit(event)

    def _observe_recurrent(self, metadata: Any, arguments: dict[str, Any]) -> None:
        if self._phase != "target" or not any(hasattr(metadata, name) for name in _STATE_ROWS):
            return
        batch, options = arguments["common_attn_metadata"], arguments.get("kwargs", arguments)
        with hidden_from_race_checker():
            event = RecurrentMetadataBuilt(
                query_start_loc=_values(batch.query_start_loc),
                seq_lens=_values(batch.seq_lens),
                block_table=_values(batch.block_table_tensor),
                num_accepted_tokens=_values(options.get("num_accepted_tokens")),
                num_actual_tokens=batch.num_actual_tokens,
                rows=[*_state_rows(metadata)],
                num_requests=sum(getattr(metadata, name, 0) for name in _REQUEST_COUNTS),
                num_tokens=sum(getattr(metadata, name, 0) for name in _TOKEN_COUNTS),
            )
        emit(event)
