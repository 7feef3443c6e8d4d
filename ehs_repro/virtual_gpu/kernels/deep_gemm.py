"""The indexer's scores, which vLLM takes from DeepGEMM.

A score is the weighted sum, over the heads, of each product that is above zero.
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


def _plain(q: Any) -> Tensor:
    if q[1] is not None:
        raise NoStandInError.naming("DeepGEMM with scaled queries")
    return q[0]


@as_kernel
def fp8_fp4_mqa_logits(
    q: Any, keys: Any, weights: Tensor, starts: Tensor, ends: Tensor, width: int = 0, **unused: Any
) -> Tensor:
    def mqa_logits(out: Tensor, q: Tensor, keys: Tensor, scales: Tensor, *rest: Tensor) -> None:
        for row, (weights, start, end) in enumerate(zip(*rest, strict=False)):
            seen = slice(start, end)
            out[row, slice(end - start) if width else seen] = _scores(
                q[row], keys[seen], scales[seen], weights
            )

    out = weights.new_empty((len(starts), width or len(keys[0])), dtype=torch.float32)
    launch_on_host(mqa_logits, out, _plain(q), *keys, weights, starts, ends, costly=True)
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
    def paged_mqa_logits(out: Tensor, q: Tensor, cache: Tensor, *rest: Tensor) -> None:
        weights, lengths, table = rest
        for row, end in enumerate(lengths.flatten().tolist()):
            blocks = table[row // q.shape[1]]
            keys, scales = (paged_rows(part, blocks, 0, end) for part in indexer_parts(cache))
            out[row, :end] = _scores(
                q.flatten(0, 1)[row], keys, scales.view(torch.float32), weights[row]
            )

    out = weights.new_empty((lengths.numel(), width), dtype=torch.float32)
    launch_on_host(paged_mqa_logits, out, _plain(q), cache, weights, lengths, table, costly=True)
    return out


def get_paged_mqa_logits_metadata(lengths: Tensor, size: int, units: int, **unused: Any) -> Tensor:
    """It only spreads the work."""
    return lengths.new_zeros((units + 1, 2))


def get_num_sms() -> int:
    return device.PROPERTIES.multi_processor_count


FUNCTIONS = {
    "fp8_fp4_mqa_logits": fp8_fp4_mqa_logits,
    "fp8_fp4_paged_mqa_logits": fp8_fp4_paged_mqa_logits,
    "get_paged_mqa_logits_metadata": get_paged_mqa_logits_metadata,
    "get_num_sms": get_num_sms,
}
