"""Builds the checkpoint and expected outputs of an architecture that Transformers implements."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ....final_state import FinalState, FinalStateKind
from ....formats.protocol import MODEL_FILE
from ....reference import decoder_parts, states_and_logits
from ..base import ExtraInputs
from . import lora, weights
from .checkpoint import Checkpoint
from .head import AMPLIFICATION, measure_final_state
from .images import Images, make_processor
from .model_spec import ModelSpec, wrap_transformers_errors
from .quantizing import quantize


class TransformersCheckpoint(Checkpoint):
    """A model folder with seeded weights, saved from the architecture's Transformers class."""

    load_format = "auto"

    def __init__(self, spec: ModelSpec, most_images: int) -> None:
        super().__init__(spec)
        family, self._most_images = spec.family, most_images
        self.model = weights.seeded(spec)
        self._quantized = None
        if spec.quantization:
            self._quantized, self.model = quantize(self.model, spec)
        self._processor = self.images = None
        if (most_images and family.image) or (family.processor is not None and not family.image):
            self._processor = make_processor(spec, self.model.config)
            self.images = Images(self._processor, family.image) if most_images else None

    def save(self, folder: Path) -> None:
        """Write the model's config and weights to `folder`, for vLLM to load.

        Also write the JSON file named by `MODEL_FILE` in the parent of `folder`. It holds the
        Transformers class name, and the config fields that differ from that class's defaults.
        """
        spec = self.spec
        with wrap_transformers_errors():
            saved = self._quantized or weights.as_saved(self.model)
            config = json.loads(self.model.config.to_json_string(use_diff=False))
            folder.mkdir(exist_ok=True)
            # Some vLLM releases load the processor even if no request has an image.
            if spec.family.image:
                # An older Transformers may have no processor for this model.
                with contextlib.suppress(KeyError):
                    make_processor(spec, self.model.config).save_pretrained(folder)
            defaults = json.loads(json.dumps(type(self.model.config)().to_dict(), default=str))
        if spec.quantization:
            config["quantization_config"] = spec.quantization.config
        self._save_config(config, folder)
        save_file(weights.renamed(saved, spec.family), folder / "model.safetensors")
        own = {k: v for k, v in spec.fields.items() if v != defaults.get(k) or k == "model_type"}
        (folder.parent / MODEL_FILE).write_text(json.dumps([spec.class_name, own]))

    def has_quantized_attention(self) -> bool:
        """Return True if any quantized weight lies outside the model's MLPs and experts."""
        scales = [name for name in self._quantized or () if name.endswith(".weight_scale")]
        return not all(
            re.search(r"\.((gate|up|gate_up|down)_proj|w[123])\.", name) for name in scales
        )

    def shareable(self) -> dict[str, Any]:
        return {
            "embed_tokens.weight": self.model.get_input_embeddings().weight,
            "lm_head.weight": self.model.get_output_embeddings().weight,
        }

    def save_tokenizer(self, folder: Path) -> None:
        if self._processor:
            self._processor.save_pretrained(folder)
        else:
            super().save_tokenizer(folder)

    def engine_defaults(self) -> dict[str, Any]:
        if not self._processor:
            return super().engine_defaults()
        defaults: dict[str, Any] = {"skip_tokenizer_init": False, "skip_mm_profiling": True}
        if self.images:
            defaults["limit_mm_per_prompt"] = {"image": self._most_images, "video": 0, "audio": 0}
        return defaults | self.spec.family.engine

    def with_images(self, prompt: list[int], starts: list[int]) -> list[int]:
        assert self.images
        return self.images.put_in(prompt, starts)

    def image_length(self) -> int:
        return len(self.images.tokens) if self.images else 0

    def input_with_images(self, prompt: list[int], seed: int | None) -> dict[str, Any]:
        assert self.images
        return self.images.for_vllm(prompt, seed)

    def save_adapter(self, seed: str, folder: Path) -> None:
        lora.save_adapter(self.model, seed, self.spec.dtype, folder)


class TransformersReference:
    """Computes the expected outputs with Transformers, from the checkpoint's weights."""

    name = "transformers"

    def __init__(self, checkpoint: TransformersCheckpoint) -> None:
        self._model, self._images = checkpoint.model, checkpoint.images
        self._dtype = checkpoint.spec.dtype

    def compute(self, tokens: list[int], extra: ExtraInputs) -> tuple[torch.Tensor, torch.Tensor]:
        with wrap_transformers_errors(), lora.merged(self._model, extra.adapter, self._dtype):
            inputs = self._images.for_transformers(tokens, extra.image) if self._images else {}
            return states_and_logits(self._model, tokens, **inputs)

    def normed(self, final_state: torch.Tensor) -> torch.Tensor:
        with wrap_transformers_errors():
            return decoder_parts(self._model)[1](final_state)

    def final_state(self, tokens: list[int]) -> FinalState:
        with wrap_transformers_errors(), torch.no_grad():
            states, logits = states_and_logits(self._model, tokens)
            head, last = self._model.get_output_embeddings(), states[:, -1]
            with head.register_forward_hook(lambda *call: call[2] * AMPLIFICATION):
                amplified = states_and_logits(self._model, tokens)[1]
            inputs: dict[FinalStateKind, torch.Tensor] = {"after-norm": last}
            # The final norm of a model with several residual streams may need all of them.
            with contextlib.suppress(RuntimeError, ValueError):
                inputs["before-norm"] = decoder_parts(self._model)[1](last)
            return measure_final_state(inputs, head, logits, amplified)

    def embeddings(self, tokens: list[int]) -> torch.Tensor:
        return self._model.get_input_embeddings()(torch.tensor(tokens))
