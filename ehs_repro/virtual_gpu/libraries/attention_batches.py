"""Attention over a batch of sequences, shared by FlashInfer's kernels and FlashAttention 4.

The kernels differ in how they describe a batch. Each turns its description into `Sequence` objects
when it runs, so that a CUDA graph reads the current lengths at every replay.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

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


def selected_sequences(indices: Tensor, counts: list[int]) -> Iterator[Sequence]:
    """Yield a sequence for each query of sparse attention, in a cache with one token per block.

    A query attends to the first `counts[row]` tokens in its row of `indices`, except those of -1.
    """
    for row, count in enumerate(counts):
        chosen = indices[row, : max(count, 0)]
        chosen = chosen[chosen >= 0]
        yield Sequence(range(row, row + 1), len(chosen), chosen)


def attend_batch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    sequences: Iterable[Sequence],
    scoring: Scoring,
    out_scale: Tensor | float = 1.0,
    sinks: Tensor | None = None,
    lse_scale: float = LOG2_E,
) -> None:
    """Compute attention for `sequences`, and write it to their rows of `out` and `lse`.

    `q` and `out` are [tokens, heads, head size], and `lse` is [tokens, heads]. Paged keys and
    values are [blocks, block size, heads, head size]. If the queries are wider than the keys, their
    last elements are multiplied with the values, as MLA requires. The output is multiplied by
    `out_scale`, and the natural log-sum-exp by `lse_scale`, which gives base 2 by default. Rows
    that belong to no sequence are left unwritten.
    """
    for sequence in sequences:
        rows = sequence.rows
        if not rows:
            continue
        first = sequence.key_count - len(rows)
        # Skip blocks before the sliding window. vLLM frees them, so they may hold anything.
        oldest = max(first - scoring.left, 0) if scoring.left >= 0 else 0
        if sequence.visible is not None and sequence.key_count:
            oldest = max(oldest, int(sequence.visible.any(0).int().argmax()))
        keys, values = sequence.read(k, oldest), sequence.read(v, oldest)
        if q.shape[-1] > k.shape[-1]:
            keys = torch.cat([keys, values], dim=-1)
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
                lse[part] = natural_lse.T * lse_scale


def keys_and_values(cache: Tensor | tuple[Tensor, Tensor], layout: str) -> tuple[Tensor, Tensor]:
    """Return views of a paged KV cache's keys and values as [blocks, block size, heads, size].

    `layout` is "HND" if a block's heads come before its tokens, and otherwise "NHD".
    """
    k, v = cache if isinstance(cache, tuple) else (cache[:, 0], cache[:, -1])
    if k.dtype == torch.uint8:
        raise NoStandInError.naming("FlashInfer's attention with an NVFP4 KV cache")
    return (k.transpose(1, 2), v.transpose(1, 2)) if layout == "HND" else (k, v)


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
