"""Computes the test models' hidden states and logits in a custom op, as one kernel per call.

These models have no weights. They use the formulas in `models/stamps.py`, which encode each token's
id, position and layer in its hidden state. The formulas consist of about a hundred small
operations. Tracing and launching them separately would take longer than the rest of vLLM's step.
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
def _layer_ids_on(device: torch.device, *layers: int) -> Tensor:
    """Return the layer ids as a tensor on `device`.

    The tensor is cached from the first eager batch, because a host-to-device copy is not allowed
    during graph capture.
    """
    return torch.tensor(layers, device=device)


def _final_and_saved(
    tokens: Tensor, positions: Tensor, embeddings: Tensor, means: Tensor, settings: list[int]
) -> Outputs:
    is_constant, is_narrow, *layers = settings
    rows = stamps.constant_rows if is_constant else stamps.stamped_rows
    context = positions
    if means.dim() == 2:
        context = stamps.context_from_means(means[:, : stamps.FEATURES], positions)
    numbers = _layer_ids_on(positions.device, *layers)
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


def _empty_outputs(
    part: str, inputs: list[Tensor], settings: list[int], count: int, width: int
) -> list[Tensor]:
    """Allocate the custom op's `count` outputs, each of shape [rows of the first input, width].

    This is also the op's fake implementation for tracing, so it takes the same arguments.
    """
    shape = (inputs[0].shape[0], width)
    dtype = torch.float32 if part == "logits" else torch.bfloat16
    return [inputs[0].new_empty(shape, dtype=dtype) for _ in range(count)]


def _stamp(
    part: str, inputs: list[Tensor], settings: list[int], count: int, width: int
) -> list[Tensor]:
    """Implement the custom op: run the function `_PARTS[part]` as a single kernel launch.

    `_PARTS` names the formulas for the test model's hidden states and logits. The chosen function
    receives `inputs` and the integer options in `settings`. It gives `count` outputs, each of shape
    [rows, `width`].
    """

    def compute(*tensors: Tensor) -> None:
        for out, value in zip(tensors, _PARTS[part](*tensors[count:], settings), strict=False):
            out.copy_(value)

    outs = _empty_outputs(part, inputs, settings, count, width)
    if virtual_gpu.is_active():
        virtual_gpu.launch_on_host(compute, *outs, *inputs)
    else:
        compute(*outs, *inputs)
    return outs


direct_register_custom_op("ehs_stamp", _stamp, [], _empty_outputs)


def _call_op(
    part: str, width: int, inputs: list[Tensor], *settings: int, count: int = 1
) -> list[Tensor]:
    """Run one of the test model's formulas, `_PARTS[part]`, through the custom op.

    The formula receives `inputs` and the integer options in `settings`. Return its `count` outputs,
    each of shape [rows, `width`].
    """
    return torch.ops.vllm.ehs_stamp.default(part, inputs, [*map(int, settings)], count, width)


def final_rows(tokens: Tensor, positions: Tensor, embeddings: Tensor) -> Tensor:
    """Return the test model's final hidden states, which encode each token's id and position.

    The values of `embeddings` are unused. Passing it keeps the embedding lookup in the graph, and
    that lookup raises on an invalid token id.
    """
    return _call_op("final", stamps.HIDDEN_SIZE, [tokens, positions, embeddings])[0]


def features(tokens: Tensor, positions: Tensor, heads: int) -> list[Tensor]:
    """Return [V, zeros] for the test model's attention layer, which uses the zeros as Q and K.

    V has a pseudo-random vector of 1s and -1s for each token, which depends on its id and position
    and is repeated for each head. Because Q and K are zero, attention outputs the mean of V over
    all the tokens up to each position.
    """
    return _call_op("features", heads * stamps.FEATURES, [tokens, positions], heads, count=2)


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
    """Return the test model's final hidden states, then the hidden states of each id in `layers`.

    Each vector of those layers encodes its token, position and layer id, and a hash of all the
    tokens up to it. The hash is computed from `means`, the attention layer's output. If `means` is
    None, the position takes the hash's place. With `is_constant`, each vector is filled with its
    layer id instead. With `is_narrow`, the values' exponents are limited, so that they are in range
    for any float type.
    """
    inputs = [tokens, positions, embeddings, positions if means is None else means]
    settings = (is_constant, is_narrow, *layers)
    return _call_op("saved", stamps.HIDDEN_SIZE, inputs, *settings, count=1 + len(layers))


def logits(rows: Tensor, echoes: bool) -> Tensor:
    """Return logits that select the test model's next token, given its final hidden states.

    With `echoes`, the next token is always a repeat of the current one.
    """
    return _call_op("logits", VOCAB_SIZE, [rows], echoes)[0]
