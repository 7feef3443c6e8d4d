"""An architecture that Transformers has: the checkpoint that it saves, and what it computes."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ....formats.protocol import MODEL_FILE
from ....reference import decoder_parts, states_and_logits
from . import weights
from .checkpoint import Checkpoint
from .images import Images, make_processor
from .model_spec import Blueprint, in_transformers
from .quantizing import quantize


class TransformersCheckpoint(Checkpoint):
    load_format = "auto"

    def __init__(self, blueprint: Blueprint, has_images: bool) -> None:
        super().__init__(blueprint)
        family = blueprint.family
        self.model = weights.seeded(blueprint)
        self._quantized = None
        if blueprint.quantization:
            self._quantized, self.model = quantize(self.model, blueprint)
        self._processor = self.images = None
        if (has_images and family.image) or (family.processor is not None and not family.image):
            self._processor = make_processor(blueprint, self.model.config)
            self.images = Images(self._processor, family.image) if has_images else None

    def save(self, folder: Path) -> None:
        blueprint = self.blueprint
        with in_transformers():
            saved = self._quantized or weights.as_saved(self.model)
            config = json.loads(self.model.config.to_json_string(use_diff=False))
            folder.mkdir(exist_ok=True)
            if blueprint.family.image:  # Some releases read it even with no image.
                with contextlib.suppress(KeyError):  # An older Transformers may have none.
                    make_processor(blueprint, self.model.config).save_pretrained(folder)
            defaults = json.loads(json.dumps(type(self.model.config)().to_dict(), default=str))
        if blueprint.quantization:
            config["quantization_config"] = blueprint.quantization.config
        self._save_config(config, folder)
        save_file(weights.renamed(saved, blueprint.family), folder / "model.safetensors")
        own = {
            k: v for k, v in blueprint.fields.items() if v != defaults.get(k) or k == "model_type"
        }
        (folder.parent / MODEL_FILE).write_text(json.dumps([blueprint.class_name, own]))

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
            defaults["limit_mm_per_prompt"] = {"image": 1, "video": 0, "audio": 0}
        return defaults | self.blueprint.family.engine

    def with_image(self, prompt: list[int]) -> list[int]:
        assert self.images
        return self.images.put_in(prompt)

    def image_length(self) -> int:
        return len(self.images.tokens) if self.images else 0

    def input_with_image(self, prompt: list[int]) -> dict[str, Any]:
        assert self.images
        return self.images.for_vllm(prompt)


class TransformersReference:
    name = "transformers"

    def __init__(self, checkpoint: TransformersCheckpoint) -> None:
        self._model, self._images = checkpoint.model, checkpoint.images

    def compute(self, tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        with in_transformers():
            images = self._images
            inputs = images.for_transformers(tokens) if images and images.is_in(tokens) else {}
            return states_and_logits(self._model, tokens, **inputs)

    def normed(self, final_state: torch.Tensor) -> torch.Tensor:
        with in_transformers():
            return decoder_parts(self._model)[1](final_state)

    def embeddings(self, tokens: list[int]) -> torch.Tensor:
        return self._model.get_input_embeddings()(torch.tensor(tokens))
