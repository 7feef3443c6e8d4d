"""The weightless models' arithmetic, each part as one kernel.

It is a hundred small operations, which would cost more to trace and launch than vLLM's own step.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from vllm.utils.torch_utils import direct_register_custom_op

from ...virtual_gpu.cuda.launches import launch_on_views
from ..models import stamps
from ..models.tokens import VOCAB_SIZE
from .preload import on_virtual_gpu


@functools.cache
def _on(device: torch.device, *layers: int) -> Tensor:
    """Kept from the first eager batch, as a capture allows no copy from the host."""
    return torch.tensor(layers, device=device)


def _saved(tokens: Tensor, positions: Tensor, means: Tensor, settings: list[int]) -> Tensor:
    is_constant, is_narrow, *layers = settings
    rows = stamps.constant_rows if is_constant else stamps.stamped_rows
    context = stamps.context_from_means(means, positions) if means.dim() == 2 else positions
    numbers = _on(positions.device, *layers)
    return rows(tokens, positions, context, numbers, bool(is_narrow)).transpose(0, 1)


_PARTS: dict[str, Callable[..., Tensor]] = {
    "final": lambda tokens, positions, *_: stamps.final_rows(tokens, positions),
    "features": lambda tokens, positions, _: stamps.features(tokens, positions)[:, None],
    "saved": _saved,
    "logits": lambda rows, settings: stamps.logits(rows, bool(settings[0])),
}


def _stamp(out: Tensor, part: str, inputs: list[Tensor], settings: list[int]) -> None:
    def compute(out: Tensor, *inputs: Tensor) -> None:
        out.copy_(_PARTS[part](*inputs, settings))

    if on_virtual_gpu():
        launch_on_views(compute, out, *inputs)
    else:
        compute(out, *inputs)


direct_register_custom_op("ehs_stamp", _stamp, ["out"], lambda *args, **kwargs: None)


def _computed(
    part: str,
    shape: list[int],
    inputs: list[Tensor],
    *settings: int,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    out = inputs[0].new_empty(shape, dtype=dtype)
    torch.ops.vllm.ehs_stamp(out, part, inputs, [*map(int, settings)])
    return out


def final_rows(tokens: Tensor, positions: Tensor, embeddings: Tensor) -> Tensor:
    """`embeddings` is unused, but keeps in the graph the lookup that refuses a bad token id."""
    shape = [tokens.shape[0], stamps.HIDDEN_SIZE]
    return _computed("final", shape, [tokens, positions, embeddings])


def features(tokens: Tensor, positions: Tensor, heads: int) -> Tensor:
    shape = [tokens.shape[0], heads, stamps.FEATURES]
    return _computed("features", shape, [tokens, positions]).flatten(1)


def saved_rows(
    tokens: Tensor,
    positions: Tensor,
    means: Tensor | None,
    layers: list[int],
    *,
    is_constant: bool,
    is_narrow: bool,
) -> list[Tensor]:
    """One tensor for each layer. `means` is what attention made of the features, if it ran."""
    shape = [len(layers), tokens.shape[0], stamps.HIDDEN_SIZE]
    inputs = [tokens, positions, positions if means is None else means[:, : stamps.FEATURES]]
    saved = _computed("saved", shape, inputs, is_constant, is_narrow, *layers)
    return [layer.clone() for layer in saved.unbind()]


def logits(rows: Tensor, echoes: bool) -> Tensor:
    return _computed("logits", [rows.shape[0], VOCAB_SIZE], [rows], echoes, dtype=torch.float32)
