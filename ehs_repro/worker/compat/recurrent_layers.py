"""vLLM model classes for the hybrid test models, which run vLLM's real recurrent layers.

The layers' weights are set so that each outputs the number of tokens it has consumed. A stale or
misplaced recurrent state then shows as a wrong count.
"""

from typing import Any

import torch
from torch import nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationConfig
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op

from ..models.recurrent import BLOCK_INDICES, COUNTERS, Probe
from . import mixers
from .weightless_layers import Body, WeightlessLlama

_STATE_INDICES = (
    "state_indices_tensor_d",
    "spec_state_indices_tensor",
    "non_spec_state_indices_tensor",
)
"""The fields of Mamba's and Gated DeltaNet's metadata that locate the states of a decode batch."""


def _report(tokens: torch.Tensor, positions: torch.Tensor, counts: torch.Tensor, name: str) -> None:
    """Copy a recurrent layer's inputs, output and batch metadata to buffers for later checking.

    `name` is the layer's name. `counts` is the layer's output: for each row, the number of tokens
    that its recurrent state has consumed.
    """
    context = get_forward_context()
    if (batch := (context.attn_metadata or {}).get(name)) is None:
        return
    probe = context.no_compile_layers[name].probe
    probe.show(tokens=tokens, positions=positions, consumed=counts)
    if getattr(batch, "spec_sequence_masks", None) is not None:
        probe.show(groups=batch.spec_query_start_loc.diff())
    candidates = (getattr(batch, name, None) for name in _STATE_INDICES)
    indices = next((each for each in candidates if each is not None), None)
    if indices is not None and not batch.num_prefills:
        probe.show(indices=indices[:, 0] if indices.dim() > 1 else indices)
        probe.show(**{field: getattr(batch, field, None) for field in BLOCK_INDICES})


# The op is opaque to the compiler and is a graph split point, like attention, so it sees the same
# metadata as the mixer. It declares that it mutates `positions`, so that the compiler does not
# remove it as dead code.
direct_register_custom_op("ehs_report", _report, ["positions"], lambda *args, **kwargs: None)
CompilationConfig._attention_ops.append("vllm::ehs_report")


class CountingLayer(nn.Module):
    """A recurrent layer whose weights make it output the number of tokens in its state."""

    def __init__(self, vllm_config: Any, kind: str, layer: int) -> None:
        super().__init__()
        self.mixer = mixers.build(kind, vllm_config, f"model.layers.{layer}")
        self.writes_output = mixers.writes_output(self.mixer)
        self.counter, self.name = COUNTERS[kind], self.mixer.prefix
        self.width, self.unit = vllm_config.model_config.hf_config.hidden_size, self.counter.unit
        self.mixer.probe = Probe(kind, vllm_config.scheduler_config.max_num_batched_tokens + 1)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> None:
        ones = tokens.new_ones((tokens.shape[0], self.width), dtype=torch.bfloat16)
        if self.writes_output:
            self.mixer(ones, output := torch.zeros_like(ones))
        else:
            output = self.mixer(ones)
        counts = (output[:, 0].float() / self.unit).nan_to_num(0, 0, 0).round()
        torch.ops.vllm.ehs_report(tokens, positions, counts, self.name)


@support_torch_compile(dynamic_arg_dims=Body.dynamic_arguments)
class RecurrentBody(Body):
    """The test model's decoder, plus recurrent layers that output their count of tokens so far.

    There is one such layer for each layer type in the model config's `ehs_mixers` list.
    """

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        kinds = enumerate(self.config.ehs_mixers, 1)
        self.mixers = nn.ModuleList(CountingLayer(vllm_config, kind, at) for at, kind in kinds)

    def mix(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        positions = positions.clone()
        for mixer in self.mixers:
            mixer(input_ids, positions)
        return positions


class WeightlessHybrid(WeightlessLlama):
    """A test model with recurrent layers, which vLLM treats as a hybrid model.

    Its hidden states come from a formula, and not from trained weights.
    """

    body = RecurrentBody
    has_inner_state = True
    # Without this flag the model runner does not track how many drafts were accepted.
    is_hybrid = True

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> Any:
        return mixers.largest_state(vllm_config).get_mamba_state_shape_from_config(vllm_config)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> Any:
        return mixers.largest_state(vllm_config).get_mamba_state_dtype_from_config(vllm_config)

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        return mixers.state_copiers()

    @classmethod
    def get_mamba_state_copy_funcs(cls, kinds: Any) -> Any:
        return {kind: mixers.state_copiers(kind.name) for kind in kinds}

    def load_weights(self, weights: Any) -> Any:
        list(weights)
        for layer in self.model.mixers:
            layer.counter.fill(layer.mixer)


class WeightlessMamba(WeightlessHybrid):
    """The hybrid test model without Gated DeltaNet layers, so it can use Mamba prefix caching."""

    # The base class omits this flag, or vLLM would choose a cache mode that GDN does not support.
    supports_mamba_prefix_caching = True
