"""Plain PyTorch versions of EAGLE-3, DFlash and DSpark, which compute what their trainers do."""

import copy
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from ...cases.drafters import body_of, named_ids
from ..models.architectures.scaling_down import Fields
from .config import is_speculators_format

# Scale attention's output up and the MLP's down, so that one wrong KV-cache entry visibly changes
# the logits.
_GAINS = {"o_proj": 2.0, "down_proj": 0.5}


class Trained:
    """Base class for a plain PyTorch drafter that computes what the drafter's training code does.

    A weight that is missing from `weights` is generated from a seed on first use, so one forward
    pass produces a whole checkpoint. `_SWITCHES` lists the boolean config options that vLLM might
    misread.
    """

    _SWITCHES: tuple[str, ...] = ()

    def __init__(self, config: Fields, dtype: torch.dtype, weights: dict[str, Tensor]) -> None:
        self.weights, self._dtype, self._config = weights, dtype, config
        self._body = body = AutoConfig.for_model(**body_of(config))
        self._rotary = LlamaRotaryEmbedding(body)
        self._misread: dict[str, bool] = {}
        self.columns = len(named_ids(config) or range(3))
        self.window: int | None = body_of(config).get("sliding_window")
        """The sliding window's size. Logits are not compared for longer sequences.

        Trainers and vLLM place the window's edge differently, by a few keys in thousands.
        """

    def logits(self, states: Tensor, tokens: list[int], drafts: list[int]) -> Tensor:
        """Return the logits of each draft, with the shape [drafts, target vocabulary].

        `states` has a row of the target model's hidden states for every token but the last.
        """
        raise NotImplementedError

    def misreadings(self) -> Iterator[tuple[str, "Trained"]]:
        """Yield copies of this model, each with one boolean config option forced to true or false.

        Each item is (description, copy), with a description such as "norm_output = false". A copy
        whose logits match vLLM's shows which option vLLM misread.
        """
        for name in self._SWITCHES:
            for value in (False, True):
                other = copy.copy(self)
                other.weights, other._misread = dict(self.weights), {name: value}
                yield f"{name} = {str(value).lower()}", other

    def _option(self, name: str, default: object = None) -> object:
        """Return a config option from the top level, the decoder config or a nested config.

        The nested `eagle_config` and `dflash_config` take precedence. A value that `misreadings`
        forced overrides them all.
        """
        nested = (self._config.get("eagle_config") or {}) | (
            self._config.get("dflash_config") or {}
        )
        return (body_of(self._config) | self._config | nested | self._misread).get(name, default)

    def _weight(self, name: str, *shape: int, centre: float = 0, spread: float = 1) -> Tensor:
        """Return the named weight in float32.

        A missing weight is drawn from a normal distribution with mean `centre` and standard
        deviation `spread`, seeded by its name.
        """
        if name not in self.weights:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            values = centre + spread * torch.randn(shape, generator=generator)
            self.weights[name] = values.to(self._dtype)
        return self.weights[name].float()

    def _linear(self, name: str, rows: Tensor, width: int, has_bias: bool = False) -> Tensor:
        spread = _GAINS.get(name.rpartition(".")[2], 1) / rows.shape[-1] ** 0.5
        weight = self._weight(f"{name}.weight", width, rows.shape[-1], spread=spread)
        bias = self._weight(f"{name}.bias", width, spread=0.1) if has_bias else None
        return functional.linear(rows, weight, bias)

    def _norm(self, name: str, rows: Tensor) -> Tensor:
        weight = self._weight(f"{name}.weight", rows.shape[-1], centre=1, spread=0.3)
        return functional.rms_norm(rows, weight.shape, weight, self._body.rms_norm_eps)

    def _embedded(self, tokens: list[int]) -> Tensor:
        body = self._body
        return self._weight("embed_tokens.weight", body.vocab_size, body.hidden_size)[tokens]

    def _rotated(self, heads: Tensor, first: int) -> Tensor:
        """Apply rotary embeddings to queries or keys, given as [heads, tokens, head size].

        The first token is at position `first`.
        """
        positions = torch.arange(first, first + heads.shape[1])[None]
        cos, sin = (each[0].chunk(2, -1)[0] for each in self._rotary(heads, positions))
        if self._option("is_neox_style", True):
            one, other = heads.chunk(2, -1)
        else:
            one, other = heads[..., ::2], heads[..., 1::2]
        # This may reorder the dimensions, but queries and keys are reordered in the same way, so
        # their dot product is unchanged.
        return torch.cat([one * cos - other * sin, other * cos + one * sin], -1)

    def _attention(self, layer: str, rows: Tensor, queries: int, is_causal: bool) -> Tensor:
        """Return the attention output of decoder layer `layer` for the last `queries` of `rows`.

        `rows` holds the attention's input vectors, and row i is at position i.
        """
        body, name = self._body, f"{layer}.self_attn"
        has_bias = getattr(body, "attention_bias", False)

        def heads(part: str, of: Tensor, count: int) -> Tensor:
            split = self._linear(f"{name}.{part}_proj", of, count * body.head_dim, has_bias)
            split = split.unflatten(-1, (count, -1)).transpose(0, 1)
            if part != "v" and body.model_type != "llama":
                split = self._norm(f"{name}.{part}_norm", split)
            return split if part == "v" else self._rotated(split, len(rows) - len(of))

        query = heads("q", rows[-queries:], body.num_attention_heads)
        key, value = (heads(part, rows, body.num_key_value_heads) for part in "kv")
        mask = torch.ones(queries, len(rows), dtype=torch.bool)
        mask = mask.tril(len(rows) - queries) if is_causal else mask
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        mixed = mixed.transpose(0, 1).flatten(1)
        return self._linear(f"{name}.o_proj", mixed, body.hidden_size, has_bias)

    def _with_mlp(self, layer: str, rows: Tensor) -> Tensor:
        """Return `rows` plus the output of the layer's MLP."""
        normed = self._norm(f"{layer}.post_attention_layernorm", rows)
        gate, up = (
            self._linear(f"{layer}.mlp.{part}_proj", normed, self._body.intermediate_size)
            for part in ("gate", "up")
        )
        gated = functional.silu(gate) * up
        return rows + self._linear(f"{layer}.mlp.down_proj", gated, rows.shape[-1])

    def _head(self, normed: Tensor) -> Tensor:
        """Return the logits of the draft vocabulary, which may be smaller than the target's."""
        size = self._config.get("draft_vocab_size") or self._body.vocab_size
        return self._linear("lm_head", normed, size)

    def _in_target_vocabulary(self, logits: Tensor) -> Tensor:
        vocab_size, size = self._body.vocab_size, logits.shape[-1]
        if size == vocab_size:
            return logits
        if "d2t" not in self.weights:
            kept = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(0))[
                :size
            ].sort()[0]
            self.weights["d2t"] = kept - torch.arange(size)
            self.weights["t2d"] = torch.zeros(vocab_size, dtype=torch.bool).index_fill(
                0, kept, True
            )
        mapped = torch.full((len(logits), vocab_size), -torch.inf)
        return mapped.index_copy(1, torch.arange(size) + self.weights["d2t"], logits)


class Eagle3(Trained):
    """EAGLE-3, which drafts one token per pass and feeds its own state into the next pass."""

    _SWITCHES = ("norm_output", "norm_before_fc", "fc_norm", "norm_before_residual")

    def logits(self, states: Tensor, tokens: list[int], drafts: list[int]) -> Tensor:
        given, read = self._combined(states), []
        for depth in range(len(drafts)):
            last = self._layers(given, [*tokens[1:], *drafts[:depth]])[-1:]
            read.append(self._norm("norm", last))
            given = torch.cat([given, read[-1] if self._option("norm_output") else last])
        return self._in_target_vocabulary(self._head(torch.cat(read)))

    def _combined(self, states: Tensor) -> Tensor:
        """Project the target model's concatenated hidden states to the drafter's hidden size."""
        if self._option("norm_before_fc"):
            states = self._norm("input_norm", states)
        if self._option("fc_norm"):
            columns = enumerate(states.chunk(self.columns, -1))
            states = torch.cat([self._norm(f"fc_norm.{at}", each) for at, each in columns], -1)
        return self._linear("fc", states, self._body.hidden_size)

    def _layers(self, given: Tensor, tokens: list[int]) -> Tensor:
        normed = self._norm("layers.0.hidden_norm", given)
        rows = (
            normed
            if self._option("norm_before_residual", is_speculators_format(self._config))
            else given
        )
        embedded = self._norm("layers.0.input_layernorm", self._embedded(tokens))
        for number in range(self._body.num_hidden_layers):
            layer = f"layers.{number}"
            inputs = (
                self._norm(f"{layer}.input_layernorm", rows)
                if number
                else torch.cat([embedded, normed], -1)
            )
            rows = self._with_mlp(layer, rows + self._attention(layer, inputs, len(rows), True))
        return rows


class DFlash(Trained):
    """DFlash, which drafts all tokens in one pass over a block of mask tokens."""

    _SWITCHES = ("is_causal", "sample_from_anchor", "is_neox_style", "sliding_window_non_causal")
    _SAMPLES_FROM_ANCHOR = False

    def logits(self, states: Tensor, tokens: list[int], drafts: list[int]) -> Tensor:
        return self._in_target_vocabulary(self._block_logits(states, tokens, drafts))

    def _block_logits(self, states: Tensor, tokens: list[int], drafts: list[int]) -> Tensor:
        context = self._norm("hidden_norm", self._linear("fc", states, self._body.hidden_size))
        masks = len(drafts) - bool(self._option("sample_from_anchor", self._SAMPLES_FROM_ANCHOR))
        rows = self._embedded([tokens[-1], *[int(str(self._option("mask_token_id")))] * masks])
        for number in range(self._body.num_hidden_layers):
            layer = f"layers.{number}"
            inputs = torch.cat([context, self._norm(f"{layer}.input_layernorm", rows)])
            mixed = self._attention(layer, inputs, len(rows), self._is_causal(number))
            rows = self._with_mlp(layer, rows + mixed)
        return self._head(self._norm("norm", rows[-len(drafts) :]))

    def _is_causal(self, number: int) -> bool:
        kinds = body_of(self._config).get("layer_types") or []
        slides = bool(kinds) and kinds[number] == "sliding_attention"
        if is_speculators_format(self._config):
            slides = slides and not self._option("sliding_window_non_causal")
        return bool(self._option("is_causal", self._option("causal", slides)))


class DSpark(DFlash):
    """DSpark, which is DFlash plus a Markov head: a bias that depends on the previous token."""

    _SAMPLES_FROM_ANCHOR = True

    def _block_logits(self, states: Tensor, tokens: list[int], drafts: list[int]) -> Tensor:
        logits = super()._block_logits(states, tokens, drafts)
        rank = int(str(self._option("markov_rank")))
        table = self._weight("markov_head.markov_w1.weight", self._body.vocab_size, rank)
        if self._option("enable_confidence_head"):
            # This head does not affect the logits, but a checkpoint has its weights.
            width = self._body.hidden_size + rank * bool(
                self._option("confidence_head_with_markov")
            )
            self._linear("confidence_head.proj", torch.zeros(width), 1, has_bias=True)
        previous = table[[tokens[-1], *drafts[:-1]]]
        return logits + self._linear("markov_head.markov_w2", previous, logits.shape[-1])
