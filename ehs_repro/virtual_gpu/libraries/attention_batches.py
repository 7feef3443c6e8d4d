"""Attention over a batch of sequences, as FlashInfer's attention kernels compute it.

The kernels differ in how they describe a batch. Each turns its description into `Sequence` objects
when it runs, so that a CUDA graph reads the current lengths at every replay.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import IllegalAddressError, NoStandInError
from ..kernels.attention import Scoring, attend, paged_rows
from ..kernels.cache import to_fp8

_QUERIES_AT_ONCE = 512
LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Sequence:
    """Where one sequence's queries and keys are."""

    rows: range
    """Its rows of the queries and of the output."""
    key_count: int
    keys_at: Tensor | int
    """Its row of the block table if the keys are paged, and otherwise its first key's row."""
    visible: Tensor | None = None
    """A [queries, keys] mask of the keys that each query may attend to."""

    def read(self, cache: Tensor, start: int) -> Tensor:
        """Return this sequence's keys or values in `cache`, from position `start` on."""
        if isinstance(self.keys_at, int):
            return cache[self.keys_at :][start : self.key_count]
        return paged_rows(cache, self.keys_at, start, self.key_count)


def query_rows(starts: Tensor | None, count: int, length: int) -> list[range]:
    """Return the query rows of `count` sequences.

    `starts` holds the cumulative query lengths. If it is None, each sequence has `length` queries.
    """
    bounds = range(0, (count + 1) * length, length) if starts is None else starts.tolist()
    return list(itertools.starmap(range, itertools.pairwise(bounds[: count + 1])))


def paged_sequences(rows: list[range], key_counts: Tensor, table: Tensor) -> Iterator[Sequence]:
    """Yield a sequence for each entry of `rows`, given the key counts and the block table."""
    if len(rows) > min(len(key_counts), len(table)):
        raise IllegalAddressError(
            f"attention over {len(rows)} sequences reads out of bounds: there are "
            f"{len(key_counts)} sequence lengths, and the block table has {len(table)} rows"
        )
    return map(Sequence, rows, key_counts.flatten().tolist(), table)


def attend_batch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    sequences: Iterable[Sequence],
    scoring: Scoring,
    out_scale: float = 1.0,
    sinks: Tensor | None = None,
) -> None:
    """Compute attention for `sequences`, and write it to their rows of `out` and `lse`.

    `q` and `out` are [tokens, heads, head size], and `lse` is [tokens, heads], in base 2. Paged
    keys and values are [blocks, block size, heads, head size]. The output is multiplied by
    `out_scale`. Rows that belong to no sequence are left unwritten.
    """
    for sequence in sequences:
        rows = sequence.rows
        if not rows:
            continue
        first = sequence.key_count - len(rows)
        # Skip blocks before the sliding window. vLLM frees them, so they may hold anything.
        oldest = max(first - scoring.left, 0) if scoring.left >= 0 else 0
        if sequence.visible is not None:
            oldest = max(oldest, int(sequence.visible.any(0).int().argmax()))
        keys, values = sequence.read(k, oldest), sequence.read(v, oldest)
        for done in range(0, len(rows), _QUERIES_AT_ONCE):
            part = slice(rows[done], min(rows[done] + _QUERIES_AT_ONCE, rows.stop))
            bias = None
            if sequence.visible is not None:
                visible = sequence.visible[done : done + _QUERIES_AT_ONCE, oldest:]
                bias = torch.where(visible, 0.0, -torch.inf)
            result, natural_lse = attend(
                q[part], keys, values, first + done - oldest, scoring, None, sinks, bias
            )
            result = result * out_scale
            out[part] = to_fp8(result, out.dtype) if out.itemsize == 1 else result
            if lse is not None:
                lse[part] = natural_lse.T * LOG2_E


def keys_and_values(cache: Tensor | tuple[Tensor, Tensor], layout: str) -> tuple[Tensor, Tensor]:
    """Return views of a paged KV cache's keys and values as [blocks, block size, heads, size].

    `layout` is "HND" if a block's heads come before its tokens, and otherwise "NHD".
    """
    k, v = cache if isinstance(cache, tuple) else (cache[:, 0], cache[:, -1])
    if k.dtype == torch.uint8:
        raise NoStandInError.naming("FlashInfer's attention with an NVFP4 KV cache")
    return (k.transpose(1, 2), v.transpose(1, 2)) if layout == "HND" else (k, v)


def reject_arguments(function: str, **arguments: Any) -> None:
    """Raise NoStandInError if any of the optional `arguments` of `function` is in use."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NoStandInError.naming(f"{function} with the argument {name}")


def checked_buffer(
    given: Tensor | None, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Return the output buffer `given`, or a new one on the device of `like` if it is None.

    Raise ValueError, as FlashInfer does, if the buffer has a different shape or dtype.
    """
    if given is None:
        return like.new_empty(shape, dtype=dtype)
    if given.shape != shape or given.dtype != dtype:
        raise ValueError(
            f"FlashInfer expects an output buffer of shape {tuple(shape)} and type {dtype}, but "
            f"got {tuple(given.shape)} and {given.dtype}"
        )
    return given


def lse_buffer(given: Tensor | None, is_returned: bool, q: Tensor) -> Tensor | None:
    """Return the [tokens, heads] buffer for the log-sum-exp, or None if the caller wants none."""
    if given is None and not is_returned:
        return None
    return checked_buffer(given, q, q.shape[:2], torch.float32)
