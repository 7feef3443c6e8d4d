"""The interface of a test model, used to build the engine and to check the engine's output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...cases import MAX_MODEL_LEN, Case, Request
from ...cases.engine import is_quantized_cache
from ...final_state import FinalState
from ...results import Reference
from .drafter import Drafter
from .sampling import SamplingRules
from .tokenizer import make_tokenizer
from .tokens import VOCAB_SIZE, make_prompts

_OUTPUT_CHANGING_KEYS = (
    "hf_overrides",
    "hf_config_path",
    "quantization",
    "runner",
    "convert",
    "generation_config",
    "override_generation_config",
    "logits_processors",
)
"""The engine arguments that change what a model computes or generates."""


class Stamp(NamedTuple):
    """The origin of a hidden-state vector, which the `stamped` test model encodes in its values.

    `context` is a hash of all the tokens up to and including this position.
    """

    token: int
    position: int = 0
    layer: int = 0
    context: int = 0


class ExtraInputs(NamedTuple):
    """The inputs other than tokens that change what a real architecture computes."""

    adapter: str | None = None
    """The seed of a LoRA adapter's weights."""
    image: int | None = None
    """The seed of the prompt's last image. If None, the prompt's first token is the seed."""

    @classmethod
    def of(cls, request: Request) -> "ExtraInputs":
        return cls(request.adapter.weights if request.adapter else None, request.image_number)


def model_for_request(model: "Model", request: Request) -> "Model":
    """Return the model as this request sees it, with its adapter and its image.

    This is not a method, because `model` may be a proxy for a model in another process.
    """
    extra = ExtraInputs.of(request)
    return model if extra == ExtraInputs() else model.with_inputs(extra)


class Model(ABC):
    """A model that vLLM can load, and whose correct tokens and hidden states can be computed."""

    dtype = torch.bfloat16
    load_format = "dummy"
    tolerance = 0.0
    is_relative = False
    """If True, `tolerance` is a fraction of a vector's norm. If False, it bounds each element."""
    has_logits = False
    """Whether `logits` is implemented."""
    reference: Reference | None = None
    quantization: str | None = None
    not_exercised: list[str] = []
    """The parts of the real model that this scaled-down copy leaves out."""
    echoes = False
    """Whether the model repeats one token forever, so that an n-gram drafter finds matches."""
    first_token = 0
    """The offset that is added to every token id that the model uses."""
    has_cache_groups = False
    """Whether the model has recurrent layers, and so needs several KV cache groups."""
    runs_on_v0 = False
    has_real_layers = False
    """Whether the hidden states come from a real forward pass, and not from a formula."""
    drafter: Drafter | None = None
    has_comparable_drafts = True
    """Whether the drafter's logits should equal those of a single rank, within the tolerance."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.name, self.num_layers = case.model, case.num_layers

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the model to `folder` in a form that vLLM can load."""

    @abstractmethod
    def generate(self, prompt: list[int], count: int, seen: Sequence[int] = ()) -> list[int]:
        """Return the `count` tokens that greedy decoding should generate after `prompt`.

        `seen` holds the tokens that vLLM generated. An implementation may use them only to break
        ties.
        """

    @abstractmethod
    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        """Return the expected hidden states for these layer ids, as [tokens, layers, hidden]."""

    def allow_tolerance(self, tolerance: float) -> None:
        """Raise the model's tolerance to `tolerance` if that is higher, and make it relative.

        This is for a connector that saves hidden states lossily.
        """
        self.tolerance, self.is_relative = max(self.tolerance, tolerance), True

    def prompts(self, requests: list[Request], first_serial: int) -> list[list[int]]:
        """Return a distinct list of prompt tokens for each request.

        The tokens depend on a request's serial number, counted from `first_serial`, so that later
        batches on one engine can get new prompts.
        """
        return make_prompts(requests, first_serial, self.echoes)

    @abstractmethod
    def embeddings(self, tokens: list[int]) -> torch.Tensor:
        """Return the input embeddings of `tokens`, as [tokens, hidden]."""

    def as_input(self, prompt: list[int], request: Request) -> dict[str, Any]:
        """Return a generated prompt as vLLM's engine accepts it: token ids, embeddings or both."""
        if not request.prompt_embeds:
            return {"prompt_token_ids": list(prompt)}
        given: dict[str, Any] = {"prompt_embeds": self.embeddings(prompt)}
        if positions := set(request.id_positions):
            tokens = request.tokens_of(prompt)
            given["prompt_is_token_ids"] = [at in positions for at in range(len(tokens))]
            given["prompt_token_ids"] = [t if at in positions else 0 for at, t in enumerate(tokens)]
        return given

    def with_inputs(self, extra: ExtraInputs) -> "Model":
        """Return a model whose expected values take `extra` into account. Needs an architecture."""
        raise NotImplementedError

    def save_adapter(self, seed: str, folder: Path) -> None:
        """Write the LoRA adapter that `seed` selects to `folder`. Needs an architecture."""
        raise NotImplementedError

    def sampling_rules(self, prompt: list[int], request: Request, limit: int) -> SamplingRules:
        """Return the rules for the request's `sampling` table. Needs an architecture."""
        raise NotImplementedError

    def save_tokenizer(self, folder: Path) -> None:
        make_tokenizer(VOCAB_SIZE, {}).save_pretrained(folder)

    def engine_defaults(self) -> dict[str, Any]:
        """Return the `vllm.LLM` arguments that this model needs by default."""
        return {}

    def prompt_with_output(
        self, prompt: list[int], request: Request, limit: int, seen: Sequence[int] = ()
    ) -> list[int]:
        """Return `prompt` plus the output tokens that the request should generate.

        `limit` is the engine's `max_model_len`. `seen` holds the tokens that vLLM generated, which
        are used only to break ties.
        """
        return prompt + self.generate(prompt, request.output_length(limit), seen)

    def distance(self, saved: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Return the error of each saved vector, to compare with `tolerance`.

        That is the relative L2 error if `is_relative`, and otherwise the largest absolute
        difference.
        """
        error = saved.float() - expected.float()
        if self.is_relative:
            return error.norm(dim=-1) / expected.float().norm(dim=-1)
        return error.abs().amax(dim=-1)

    def differs(self, saved: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Return a mask of the `saved` hidden-state vectors that do not match `expected`.

        A vector does not match if its error, as `distance` measures it, exceeds the tolerance or is
        NaN.
        """
        return ~(self.distance(saved, expected) <= self.tolerance)

    def logits(self, tokens: list[int]) -> torch.Tensor:
        """Return the expected logits, as [tokens, vocabulary]. Requires `has_logits`."""
        raise NotImplementedError

    def normed(self, final_state: torch.Tensor) -> torch.Tensor | None:
        """Return the last layer's output after the final norm, or None if the norm is unknown."""
        return None

    @property
    def final_state(self) -> FinalState | None:
        """How the logits follow from the last layer id's states, or None if that is not known."""
        return None

    def logit_slack(self, logits: torch.Tensor) -> float:
        """Return the error allowed in one position's logits: 4 * `tolerance` * their `std()`."""
        return 4 * self.tolerance * float(logits.std())

    def decode(self, vector: torch.Tensor) -> Stamp | None:
        """Return the token, position and layer encoded in a hidden-state vector, or None.

        Only the weightless test models encode these in their hidden states.
        """
        return None

    def stamp_at(self, tokens: list[int], position: int) -> Stamp:
        """Return what `decode` should read from the layer 0 state at `position` of `tokens`.

        A weightless test model encodes the token, position and prefix hash in each hidden state.
        This base class gives only the token and the position.
        """
        return Stamp(tokens[position], position)

    def output_changing_keys(self, engine: dict[str, Any]) -> list[str]:
        """Return the keys in the engine arguments `engine` that make the expected outputs invalid.

        Those are settings, such as `hf_overrides`, that change what a correct vLLM computes.
        """
        lossy = self.tolerance and is_quantized_cache(engine.get("kv_cache_dtype"))
        return [
            key
            for key in engine
            if key in _OUTPUT_CHANGING_KEYS or (lossy and key == "kv_cache_dtype")
        ]

    def error_in_logits_from(self, final_state: torch.Tensor, tokens: list[int]) -> float | None:
        """Apply the final norm and lm_head to `final_state`, and return the largest logit error.

        The error is the difference from the model's own logits for `tokens`. Return None if this
        model does not support the comparison.
        """
        return None

    def llama_config(self, **fields: Any) -> Any:
        """Return a LlamaConfig with this model's vocabulary size and depth, plus `fields`."""
        from transformers import LlamaConfig

        return LlamaConfig(
            vocab_size=self.first_token + VOCAB_SIZE,
            num_hidden_layers=self.num_layers,
            max_position_embeddings=MAX_MODEL_LEN,
            bos_token_id=None,
            eos_token_id=None,
            **fields,
        )
