"""The model object of a real architecture."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ....cases import Case, Request
from ....errors import InputError
from ....formats.protocol import MODEL_FILE
from ....reference import states_and_logits
from ..base import Model
from ..tokenizer import make_tokenizer
from . import weights
from .blueprint import CannotBuildError, blueprint_for
from .images import Images, make_processor

_TOLERANCES = {torch.float32: 0.002, torch.float16: 0.02, torch.bfloat16: 0.1}
_WITH_AN_FP8_CACHE = 0.2


@contextlib.contextmanager
def in_transformers() -> Iterator[None]:
    try:
        yield
    except (CannotBuildError, InputError, OSError, MemoryError):
        raise
    except Exception as error:
        text = f"Transformers raised {type(error).__name__} on the shrunk model: {error}"
        raise CannotBuildError(text) from error


class Architecture(Model):
    load_format = "auto"
    is_relative = True
    has_logits = True
    uses_transformers = True

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        is_lossy = str(case.engine.get("kv_cache_dtype")).startswith("fp8")
        with in_transformers():
            self._blueprint = blueprint = blueprint_for(case.model, case.depth, is_lossy)
            self._model = weights.seeded(blueprint)
        self.num_layers, self.dtype = blueprint.depth, blueprint.dtype
        self.name, self.card = blueprint.name, blueprint.family.card
        self._check_window(case)
        self._processor = self._images = None
        has_images = any(request.image for request in case.requests)
        if has_images and not blueprint.family.image:
            raise InputError(
                f"A request has an image, but the harness has none for {blueprint.name}."
            )
        if has_images or (blueprint.family.processor is not None and not blueprint.family.image):
            with in_transformers():
                self._processor = make_processor(blueprint, self._model.config)
                self._images = (
                    Images(self._processor, blueprint.family.image) if has_images else None
                )
        self.tolerance = _WITH_AN_FP8_CACHE if is_lossy else _TOLERANCES[self.dtype]
        self._computed = functools.lru_cache(16)(self._compute)
        states, _ = self._compute((1, 2, 3))  # Before vLLM has the chance to be blamed.
        weights.balance_embeddings(self._model, states)

    def _check_window(self, case: Case) -> None:
        """Past it, an indexer in fp8 and one in float32 choose other keys, and both are right."""
        keys = self._blueprint.text.get("index_topk")
        if keys and case.max_model_len > keys:
            raise CannotBuildError(f"its sparse attention is exact only up to {keys} tokens")

    def _compute(self, tokens: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        with in_transformers():
            images, listed = self._images, list(tokens)
            inputs = images.for_transformers(listed) if images and images.is_in(listed) else {}
            return states_and_logits(self._model, listed, **inputs)

    def prompts(self, requests: list[Request], first_serial: int) -> list[list[int]]:
        prompts = super().prompts(requests, first_serial)
        for at, request in enumerate(requests):
            if self._images and request.image:
                if request.prompt_len < (least := len(self._images.tokens) + 2):
                    raise InputError(
                        f"requests[{at}].prompt_len must be {least} or more, to hold its image."
                    )
                prompts[at] = self._images.put_in(prompts[at])
        return prompts

    def as_input(self, prompt: list[int], request: Request) -> dict[str, Any]:
        if self._images and request.image:
            return self._images.for_vllm(prompt)
        return super().as_input(prompt, request)

    def embeddings(self, tokens: list[int]) -> torch.Tensor:
        return self._model.get_input_embeddings()(torch.tensor(tokens)).to(self.dtype)

    def save_tokenizer(self, folder: Path) -> None:
        if self._processor:
            self._processor.save_pretrained(folder)
        else:
            make_tokenizer(self._blueprint.text["vocab_size"], {}).save_pretrained(folder)

    def engine_defaults(self) -> dict[str, Any]:
        defaults: dict[str, Any] = {"skip_tokenizer_init": False} if self._processor else {}
        if self._images:
            defaults["limit_mm_per_prompt"] = {"image": 1, "video": 0, "audio": 0}
        if self._processor:
            defaults["skip_mm_profiling"] = True
        elif self._blueprint.text is not self._blueprint.fields:
            defaults["language_model_only"] = True
        return defaults | self._blueprint.family.engine

    def changed_by(self, engine: dict[str, Any]) -> list[str]:
        allowed = ["kv_cache_dtype"] if self.tolerance >= _WITH_AN_FP8_CACHE else []
        return [key for key in super().changed_by(engine) if key not in allowed]

    def save(self, folder: Path) -> None:
        with in_transformers():
            weights.save(self._model, self._blueprint, folder)
            if self._blueprint.family.image:  # Some releases read it even with no image.
                with contextlib.suppress(KeyError):  # An older Transformers may have none.
                    make_processor(self._blueprint, self._model.config).save_pretrained(folder)
            defaults = json.loads(json.dumps(type(self._model.config)().to_dict(), default=str))
        own = {
            k: v
            for k, v in self._blueprint.fields.items()
            if v != defaults.get(k) or k == "model_type"
        }
        (folder.parent / MODEL_FILE).write_text(json.dumps([type(self._model).__name__, own]))

    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        return self._computed(tuple(tokens))[0][:, layers]

    def logits(self, tokens: list[int]) -> torch.Tensor:
        return self._computed(tuple(tokens))[1]

    def generate(self, prompt: list[int], count: int, seen: Sequence[int] = ()) -> list[int]:
        """A token of `seen` is right if rounding alone could have made it the likeliest."""
        tokens = [*prompt, *seen[:count]]
        for at in range(len(prompt), len(prompt) + count):
            logits = self.logits(tokens[: len(prompt) + count - 1])[at - 1]
            if at == len(tokens) or logits.max() - logits[tokens[at]] > self.logit_slack(logits):
                tokens[at:] = [int(logits.argmax())]
        return tokens[len(prompt) :]
