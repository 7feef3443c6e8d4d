"""vLLM model classes for the test models that have no weights and compute states by formula."""

from typing import Any

import torch
from torch import nn
from vllm.compilation.decorators import support_torch_compile
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

# Import from the module, because the registry may map this name to the Transformers backend.
from vllm.model_executor.models.llama import LlamaForCausalLM

from ..models import stamps
from . import releases, stamp_kernels


def _attention(vllm_config: Any, layer: int) -> nn.Module:
    """Return an attention layer.

    Even if the layer is never called, it makes vLLM allocate a KV cache and build attention
    metadata.
    """
    heads = vllm_config.model_config.hf_config.ehs_heads
    name = f"model.layers.{layer}.self_attn.attn"
    return Attention(
        heads, stamps.FEATURES, 1.0, cache_config=vllm_config.cache_config, prefix=name
    )


class Body(nn.Module, *releases.eagle_mixin()):  # type: ignore[misc]
    """A replacement for vLLM's LlamaModel that computes hidden states by formula, not weights."""

    aux_hidden_state_layers: tuple[int, ...] = ()
    make_empty_intermediate_tensors = None
    dynamic_arguments = {"input_ids": 0, "positions": 0, "inputs_embeds": 0}

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.start_layer, self.end_layer = 0, config.num_hidden_layers
        self.is_constant, self.has_context = config.ehs_constant, config.ehs_context
        self.heads, self.is_narrow = config.ehs_heads, config.ehs_narrow
        self.first_token = config.ehs_first_token
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList([_attention(vllm_config, 0)] if self.heads else [])

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return stamp_kernels.final_rows(input_ids, input_ids, self.embed_tokens(input_ids))

    def mix(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Run the model's recurrent layers (mixers), and return `positions` with the same values.

        This class has no such layers. The hybrid test model's `RecurrentBody` overrides the method.
        """
        return positions

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> Any:
        if inputs_embeds is None:
            inputs_embeds = self.embed_tokens(input_ids)
        else:
            input_ids = stamps.tokens_in(inputs_embeds)
        if self.first_token:
            input_ids = input_ids - self.first_token * (input_ids > self.first_token)
        positions = self.mix(input_ids, positions)
        # Like a real model, return the requested layers in ascending order, once each, and ignore
        # ids that are out of range.
        asked = [i for i in range(self.end_layer + 1) if i in self.aux_hidden_state_layers]
        if not asked:
            return stamp_kernels.final_rows(input_ids, positions, inputs_embeds)
        means = self._attended(input_ids, positions) if self.has_context else None
        final, *saved = stamp_kernels.final_and_saved_rows(
            input_ids,
            positions,
            inputs_embeds,
            means,
            asked,
            is_constant=self.is_constant,
            is_narrow=self.is_narrow,
        )
        return final, saved

    def _attended(self, input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Return, for each token, the mean of the attention values of all the tokens up to it.

        Each token's value is a pseudo-random vector of 1s and -1s that depends on its id and
        position. vLLM's attention computes the mean, because all queries and keys are zero. The
        result depends on the KV cache, so a wrong block or a false prefix cache hit changes it.
        """
        values, zeros = stamp_kernels.features(input_ids, positions, self.heads)
        return self.layers[0](zeros, zeros, values)


@support_torch_compile(dynamic_arg_dims=Body.dynamic_arguments)
class CompiledBody(Body):
    """The test model's decoder, `Body`, with vLLM's torch.compile support turned on."""


class WeightlessLlama(LlamaForCausalLM):
    """vLLM's Llama model, changed to compute hidden states and logits by formula, not weights."""

    body: type[Body] = CompiledBody

    def _init_model(self, vllm_config: Any, prefix: str = "", **unused: Any) -> Body:
        return self.body(vllm_config=vllm_config, prefix=prefix)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        logits = stamp_kernels.logits(hidden_states, self.config.ehs_echoes)
        unused = self.config.ehs_first_token
        return nn.functional.pad(logits, (unused, 0)) if unused else logits

    def load_weights(self, weights: Any) -> set[str]:
        return set()


class WeightlessEagle(WeightlessLlama):
    """A weightless EAGLE drafter that predicts tokens with the same formula as its target model.

    EAGLE receives at position p the token of position p + 1, so `forward` adds 1 to the positions.
    """

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        nn.Module.__init__(self)
        self.config = config = vllm_config.model_config.hf_config
        self.model = nn.Module()
        self.model.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.model.attention = _attention(vllm_config, config.num_hidden_layers)

    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor, **unused: Any) -> Any:
        rows = stamp_kernels.final_rows(
            input_ids, positions + 1, self.model.embed_tokens(input_ids)
        )
        return rows, rows
