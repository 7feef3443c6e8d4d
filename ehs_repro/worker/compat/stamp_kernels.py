"""The weightless models' arithmetic, each part as one kernel.

It is a hundred small operations, which would cost more to trace and launch than vLLM's own step.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from vllm.utils.torch_utils import direct_register_custom_op

from ... import virtual_gpu
from ..models import stamps
from ..models.tokens import VOCAB_SIZE

Outputs = Sequence[Tensor]


@functools.cache
def _on(device: torch.device, *layers: int) -> Tensor:
    """Kept from the first eager batch, as a capture allows no copy from the host."""
    return torch.tensor(layers, device=device)


def _final_and_saved(
    tokens: Tensor, positions: Tensor, embeddings: Tensor, means: Tensor, settings: list[int]
) -> Outputs:
    is_constant, is_narrow, *layers = settings
    rows = stamps.constant_rows if is_constant else stamps.stamped_rows
    context = positions
    if means.dim() == 2:
        context = stamps.context_from_means(means[:, : stamps.FEATURES], positions)
    numbers = _on(positions.device, *layers)
    saved = rows(tokens, positions, context, numbers, bool(is_narrow)).unbind(1)
    return [stamps.final_rows(tokens, positions), *saved]


def _features(tokens: Tensor, positions: Tensor, settings: list[int]) -> Outputs:
    features = stamps.features(tokens, positions)
    return [features if settings == [1] else features.repeat(1, *settings), features.new_zeros(())]


_PARTS: dict[str, Callable[..., Outputs]] = {
    "final": lambda *given: [stamps.final_rows(*given[:2])],
    "features": _features,
    "saved": _final_and_saved,
    "logits": lambda rows, settings: [stamps.logits(rows, bool(settings[0]))],
}


def _blank(
    part: str, inputs: list[Tensor], settings: list[int], count: int, width: int
) -> list[Tensor]:
    """`count` tensors, each with a row for each of the first input's."""
    shape = (inputs[0].shape[0], width)
    return [inputs[0].new_empty(shape, dtype=_dtype_of(part)) for _ in range(count)]


def _dtype_of(part: str) -> torch.dtype:
    return torch.float32 if part == "logits" else torch.bfloat16


def _stamp(
    part: str, inputs: list[Tensor], settings: list[int], count: int, width: int
) -> list[Tensor]:
    def compute(*tensors: Tensor) -> None:
        for out, value in zip(tensors, _PARTS[part](*tensors[count:], settings), strict=False):
            out.copy_(value)

    outs = _blank(part, inputs, settings, count, width)
    if virtual_gpu.is_active():
        virtual_gpu.launch_on_host(compute, *outs, *inputs)
    else:
        compute(*outs, *inputs)
    return outs


direct_register_custom_op("ehs_stamp", _stamp, [], _blank)


def _computed(
    part: str, width: int, inputs: list[Tensor], *settings: int, count: int = 1
) -> list[Tensor]:
    return torch.ops.vllm.ehs_stamp.default(part, inputs, [*map(int, settings)], count, width)


def final_rows(tokens: Tensor, positions: Tensor, embeddings: Tensor) -> Tensor:
    """`embeddings` is unused, but keeps in the graph the lookup that refuses a bad token id."""
    return _computed("final", stamps.HIDDEN_SIZE, [tokens, positions, embeddings])[0]


def features(tokens: Tensor, positions: Tensor, heads: int) -> list[Tensor]:
    """Attention's values, and zeros for its queries and keys."""
    return _computed("features", heads * stamps.FEATURES, [tokens, positions], heads, count=2)


def final_and_saved_rows(
    tokens: Tensor,
    positions: Tensor,
    embeddings: Tensor,
    means: Tensor | None,
    layers: list[int],
    *,
    is_constant: bool,
    is_narrow: bool,
) -> list[Tensor]:
    """`final_rows`, then each layer's. `means` is attention's of the features, if it ran."""
    inputs = [tokens, positions, embeddings, positions if means is None else means]
    settings = (is_constant, is_narrow, *layers)
    return _computed("saved", stamps.HIDDEN_SIZE, inputs, *settings, count=1 + len(layers))


def logits(rows: Tensor, echoes: bool) -> Tensor:
    return _computed("logits", VOCAB_SIZE, [rows], echoes)[0]
