"""Hybrid test models, whose recurrent layers output the number of tokens that they have consumed.

A stale or misplaced recurrent state therefore shows up as a wrong count. To make a real layer
count, every input is 1 and all channels have the same weights. The state grows by the same tiny
step for each token and never decays. The norm's epsilon is so large that the norm only divides by
the epsilon's square root.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ...virtual_gpu import has_kernel_libraries
from .stamps import FEATURES
from .weightless import Stamped

BLOCK_INDICES = ("block_idx_last_scheduled_token", "block_idx_last_computed_token")
_UNSEEN = -7
# The output of each input projection. It is large enough that SiLU leaves it unchanged.
_LEVEL = 16
_ROOT_OF_EPSILON = 2**30
_STATE, _TAPS = 16, 3
# On an H100 and a B200, vLLM uses FlashInfer's and its own fused GDN kernels only for heads of 128.
_GDN_HEAD = 128 if has_kernel_libraries() else 64


@dataclass(frozen=True)
class Counter:
    """Weight values that make one kind of recurrent layer output its count of tokens so far.

    A wrong count shows that the layer started from the wrong state.
    """

    unit: float
    """The amount that one token adds to the layer's output."""
    sums: dict[str, float]
    """The sum of each weight row, by parameter name. `conv1d` puts it all in its newest tap."""
    most: float = math.inf
    """The highest count that the layer can reach."""

    def fill(self, mixer: Any) -> None:
        """Overwrite the parameters of vLLM's recurrent layer `mixer`, so that it counts tokens."""
        for name, parameter in mixer.named_parameters():
            values, total = parameter.data, self.sums[name.removesuffix(".weight")]
            if name.startswith("conv1d"):
                values.zero_()[..., -1] = total
            else:
                values.fill_(total / (values.shape[-1] if values.dim() > 1 else 1))

    def agrees(self, consumed: int, right: int) -> bool:
        """Return True if a recurrent layer's count of the tokens it has processed is correct.

        `consumed` is the count that the layer output, and `right` is the true count, which is
        capped at `most`. They must be equal up to 50, and within 2% above that, because of bfloat16
        rounding.
        """
        return abs(consumed - min(right, self.most)) < max(right / 50, 1)


_COMMON = {"conv1d": 1.0, "norm": 1.0, "out_proj": 1.0}
COUNTERS = {
    "GDN_ATTN": Counter(
        math.exp(-_LEVEL) * _LEVEL**2 / math.sqrt(_GDN_HEAD) / _ROOT_OF_EPSILON,
        _COMMON | {"in_proj_qkvz": _LEVEL, "in_proj_ba": -_LEVEL, "dt_bias": 0, "A_log": -100},
    ),
    "MAMBA2": Counter(
        math.exp(-8) * _LEVEL**4 * _STATE / _ROOT_OF_EPSILON,
        _COMMON | {"in_proj": _LEVEL, "dt_bias": -_LEVEL - 8, "A": 0, "D": 0},
    ),
    "SHORT_CONV": Counter(1, {"in_proj": 1, "conv": _TAPS, "out_proj": 1}, most=_TAPS),
}
_SIZES = {
    "rms_norm_eps": float(_ROOT_OF_EPSILON**2),
    "layers_block_type": ["attention", "mamba"],
    "ehs_heads": 4,
    # GDN. Its state is large enough that vLLM enlarges the attention blocks, as in a real hybrid.
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": _GDN_HEAD,
    "linear_value_head_dim": _GDN_HEAD,
    "linear_conv_kernel_dim": 4,
    "mlp_only_layers": [1],
    # Mamba 2.
    "mamba_num_heads": 2,
    "mamba_head_dim": 128,
    "ssm_state_size": _STATE,
    "n_groups": 1,
    "conv_kernel": 4,
    "chunk_size": 32,
    # The short convolution.
    "conv_L_cache": _TAPS,
    "conv_bias": False,
}


class Probe:
    """Buffers into which a recurrent layer copies its tokens, positions and state indices.

    ehs-repro reads them after each forward pass. The copies are tensor operations, so a full CUDA
    graph captures them. The buffers then show what the captured tensors hold at replay.
    """

    def __init__(self, kind: str, rows: int) -> None:
        self.kind = kind
        names = ("tokens", "positions", "consumed", "groups", "indices", *BLOCK_INDICES)
        self._seen = {name: torch.full((rows,), _UNSEEN) for name in names}

    def show(self, **tensors: torch.Tensor | None) -> None:
        """Record a recurrent layer's tensors, such as its positions, for `take` to read.

        Each tensor that is not None is copied to the start of the buffer of the same name.
        """
        for name, tensor in tensors.items():
            if tensor is not None:
                self._seen[name][: len(tensor)] = tensor

    def take(self) -> dict[str, Any]:
        """Return the values that `show` recorded since the last call, by name, and clear them."""
        seen = {name: [v for v in row.tolist() if v != _UNSEEN] for name, row in self._seen.items()}
        for buffer in self._seen.values():
            buffer.data.fill_(_UNSEEN)
        return seen


class Hybrid(Stamped):
    """The `stamped` test model plus recurrent layers that output their count of tokens so far.

    It has one such layer for each layer type in `mixers`.
    """

    architecture = "WeightlessHybrid"
    has_cache_groups = True
    runs_on_v0 = False
    load_format = "auto"  # The dummy loader would overwrite the counting weights.
    mixers: tuple[str, ...] = ("GDN_ATTN",)

    def settings(self) -> dict[str, Any]:
        settings = super().settings() | _SIZES | {"ehs_mixers": self.mixers}
        if has_kernel_libraries() and "GDN_ATTN" in self.mixers:
            # The GDN state is four times as large here. With four times as many attention heads,
            # vLLM chooses the same block size as on an L40S.
            settings |= {"ehs_heads": 16, "num_attention_heads": 16, "head_dim": FEATURES}
        return settings

    def save(self, folder: Path) -> None:
        super().save(folder)
        save_file({"unused": torch.zeros(1)}, folder / "model.safetensors")

    def engine_defaults(self) -> dict[str, Any]:
        return {"mamba_ssm_cache_dtype": "float32"}


class Gdn(Hybrid):
    """A hybrid test model with a Gated DeltaNet layer.

    It always generates the token that it was just given, so that an n-gram drafter finds matches.
    """

    echoes = True


class Mamba(Hybrid):
    """A hybrid test model whose recurrent layers are a Mamba 2 layer and a short convolution."""

    architecture = "WeightlessMamba"
    mixers = ("MAMBA2", "SHORT_CONV")
