"""The hybrid models, as classes that vLLM runs."""

from typing import Any

import torch
from torch import nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.utils.torch_utils import direct_register_custom_op

from ..models.recurrent import BLOCK_INDICES, Probe
from . import releases
from .weightless_layers import Body, WeightlessLlama

# The second state is ballast: as in a real hybrid, it makes vLLM enlarge attention's blocks.
_STATE_SHAPES = ((1, 1, 1), (6000,))
_STATE_DTYPES = (torch.float32, torch.float32)
_TINY = 2.0**-20


class RecurrentLayer(nn.Module, MambaBase):
    def __init__(self, vllm_config: Any, kind: str, layer: int) -> None:
        super().__init__()
        self.kind = kind
        self.prefix = f"model.layers.{layer}.mixer"
        self.kv_cache = (torch.tensor([]), torch.tensor([]))
        rows = vllm_config.scheduler_config.max_num_batched_tokens + 1
        self.probe = Probe(kind, rows)
        vllm_config.compilation_config.static_forward_context[self.prefix] = self

    @property
    def mamba_type(self) -> Any:
        return releases.mamba_types()[self.kind]

    def get_state_shape(self) -> Any:
        return _STATE_SHAPES

    def get_state_dtype(self) -> Any:
        return _STATE_DTYPES

    def observe(self, tokens: torch.Tensor, positions: torch.Tensor) -> None:
        if not (metadata := get_forward_context().attn_metadata):
            return
        if (own := metadata.get(self.prefix)) is None:
            return
        if self.kind == "GDN_ATTN":
            self.probe.show(tokens=tokens, positions=positions, consumed=self._count_tokens(own))
        elif not own.num_prefills:
            indices = own.state_indices_tensor_d
            self.probe.show(indices=indices[:, 0] if indices.dim() > 1 else indices)
            self.probe.show(**{name: getattr(own, name, None) for name in BLOCK_INDICES})

    def _count_tokens(self, metadata: Any) -> torch.Tensor:
        """For each row, how many tokens its state has consumed. That must be position + 1."""
        state = releases.layer_cache(self)[0]
        counts = state.new_zeros(metadata.num_actual_tokens)
        speculative = plain = torch.arange(len(counts), device=state.device)
        if metadata.spec_sequence_masks is not None:
            if metadata.num_prefills or metadata.num_decodes:
                speculative, plain = metadata.spec_token_indx, metadata.non_spec_token_indx
            starts = metadata.spec_query_start_loc[: metadata.num_spec_decodes + 1]
            self.probe.show(groups=starts.diff())
            indices, accepted = metadata.spec_state_indices_tensor, metadata.num_accepted_tokens
            counts[speculative] = _decode(state, len(speculative), starts, indices, accepted)
        starts, indices = metadata.non_spec_query_start_loc, metadata.non_spec_state_indices_tensor
        if metadata.num_prefills:
            prefilled = _prefill(state, starts, indices, metadata.has_initial_state)
            counts[plain[: len(prefilled)]] = prefilled
        elif metadata.num_decodes:
            starts = starts[: metadata.num_decodes + 1]
            counts[plain] = _decode(state, len(plain), starts, indices, None)
        return counts


def _decode(
    state: torch.Tensor,
    rows: int,
    starts: torch.Tensor,
    indices: torch.Tensor,
    accepted: torch.Tensor | None,
) -> torch.Tensor:
    """vLLM's own kernel. With this key and value, h += k * (v - h * k) adds exactly one."""
    ones = state.new_ones(1, rows, 1, 1)
    counts, _ = releases.gated_delta_rule()(
        q=ones,
        k=ones * _TINY,
        v=ones / _TINY,
        g=ones[..., 0] * 0,
        beta=ones[..., 0],
        scale=1.0,
        initial_state=state,
        inplace_final_state=True,
        cu_seqlens=starts,
        ssm_state_indices=indices,
        num_accepted_tokens=accepted,
    )
    return counts.flatten().round()


def _prefill(
    state: torch.Tensor, starts: torch.Tensor, indices: torch.Tensor, resumes: torch.Tensor
) -> torch.Tensor:
    """The chunk kernel addresses no state: its caller gathers before it and scatters after."""
    lengths = starts.diff().long()
    indices = indices[: len(lengths)].long()
    before = torch.where(resumes[: len(lengths)], state[indices].flatten(), 0)
    state[indices] = (before + lengths).view(-1, 1, 1, 1)
    first = (before - starts[:-1]).repeat_interleave(lengths)
    return first + torch.arange(1, len(first) + 1, device=state.device)


def _observe(tokens: torch.Tensor, positions: torch.Tensor, layer: str) -> None:
    get_forward_context().no_compile_layers[layer].observe(tokens, positions)


# Like a real mixer's core, the layer is one opaque op at which vLLM splits the graph.
# It claims to change the positions, so that no compiler drops it as unused.
direct_register_custom_op("ehs_mixer", _observe, ["positions"], lambda *args, **kwargs: None)
CompilationConfig._attention_ops.append("vllm::ehs_mixer")


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0})
class RecurrentBody(Body):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        kinds = [kind for kind in releases.mamba_types() if kind in self.config.ehs_mixers]
        self.mixers = nn.ModuleList(
            RecurrentLayer(vllm_config, kind, layer) for layer, kind in enumerate(kinds, 1)
        )

    def mix(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        positions = positions.clone()
        for mixer in self.mixers:
            torch.ops.vllm.ehs_mixer(input_ids, positions, mixer.prefix)
        return positions


class WeightlessHybrid(WeightlessLlama):
    body = RecurrentBody
    has_inner_state = True
    is_hybrid = True  # Without it the runner never tracks how many drafts were accepted.
    supports_mamba_prefix_caching = True

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> Any:
        return _STATE_SHAPES

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> Any:
        return _STATE_DTYPES

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec

        return (get_temporal_copy_spec,) * len(_STATE_SHAPES)

    @classmethod
    def get_mamba_state_copy_funcs(cls, kinds: Any) -> Any:
        return dict.fromkeys(kinds, cls.get_mamba_state_copy_func())
