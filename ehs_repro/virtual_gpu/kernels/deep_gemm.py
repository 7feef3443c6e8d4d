"""CPU implementations of the DeepGEMM functions that score keys for a sparse-attention indexer.

The indexer is the part of DeepSeek's sparse attention that chooses which keys a query attends to. A
key's score is the weighted sum over the heads of `relu(query @ key)`.
"""

from typing import Any

import torch
from torch import Tensor

from ..cuda import device
from ..cuda.launches import as_kernel, launch_on_host
from ..errors import NoStandInError
from .attention import paged_rows
from .sparse import indexer_parts


def _scores(q: Tensor, keys: Tensor, scales: Tensor, weights: Tensor) -> Tensor:
    return weights.float() @ (q.float() @ keys.view(q.dtype).float().T).relu() * scales.flatten()


def _unscaled_queries(q: Any) -> Tensor:
    """Return the query values from `q`, a `(values, scales)` pair.

    Raise NoStandInError unless `scales` is None, because scaled queries are not implemented.
    """
    if q[1] is not None:
        raise NoStandInError.naming("DeepGEMM with scaled queries")
    return q[0]


@as_kernel
def fp8_fp4_mqa_logits(
    q: Any, keys: Any, weights: Tensor, starts: Tensor, ends: Tensor, width: int = 0, **unused: Any
) -> Tensor:
    """Return the sparse-attention indexer's score for each query and each key in the query's range.

    Query i scores the keys from `starts[i]` to `ends[i]`. `q` and `keys` are (values, scales)
    pairs, and `weights` weights each query's heads. If `width` is set, the result has that many
    columns, and each row's scores begin at column 0 instead of `starts[i]`.
    """

    def mqa_logits(out: Tensor, q: Tensor, keys: Tensor, scales: Tensor, *rest: Tensor) -> None:
        for row, (weights, start, end) in enumerate(zip(*rest, strict=False)):
            seen = slice(start, end)
            out[row, slice(end - start) if width else seen] = _scores(
                q[row], keys[seen], scales[seen], weights
            )

    out = weights.new_empty((len(starts), width or len(keys[0])), dtype=torch.float32)
    launch_on_host(mqa_logits, out, _unscaled_queries(q), *keys, weights, starts, ends, costly=True)
    return out


@as_kernel
def fp8_fp4_paged_mqa_logits(
    q: Any,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    plan: Tensor,
    width: int,
    **unused: Any,
) -> Tensor:
    """Return the sparse-attention indexer's scores, [queries, width], for keys in a paged cache.

    Each query scores the first `lengths` keys of its sequence, which the block table `table`
    locates. `weights` weights each query's heads. `plan`, the GPU's work schedule, is ignored.
    """

    def paged_mqa_logits(out: Tensor, q: Tensor, cache: Tensor, *rest: Tensor) -> None:
        weights, lengths, table = rest
        for row, end in enumerate(lengths.flatten().tolist()):
            blocks = table[row // q.shape[1]]
            keys, scales = (paged_rows(part, blocks, 0, end) for part in indexer_parts(cache))
            out[row, :end] = _scores(
                q.flatten(0, 1)[row], keys, scales.view(torch.float32), weights[row]
            )

    out = weights.new_empty((lengths.numel(), width), dtype=torch.float32)
    launch_on_host(
        paged_mqa_logits, out, _unscaled_queries(q), cache, weights, lengths, table, costly=True
    )
    return out


def get_paged_mqa_logits_metadata(lengths: Tensor, size: int, units: int, **unused: Any) -> Tensor:
    """Return zeros. The real metadata only schedules the GPU's work, and affects no result."""
    return lengths.new_zeros((units + 1, 2))


def get_num_sms() -> int:
    return device.PROPERTIES.multi_processor_count


FUNCTIONS = {
    "fp8_fp4_mqa_logits": fp8_fp4_mqa_logits,
    "fp8_fp4_paged_mqa_logits": fp8_fp4_paged_mqa_logits,
    "get_paged_mqa_logits_metadata": get_paged_mqa_logits_metadata,
    "get_num_sms": get_num_sms,
}
"""The functions that the stub `deep_gemm` module provides."""
