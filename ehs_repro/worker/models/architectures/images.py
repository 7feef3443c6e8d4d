"""Small generated images, and the Transformers processor that turns them into model inputs."""

from typing import Any

import numpy as np
from PIL import Image
from transformers.models import auto

from ..tokenizer import make_tokenizer, word
from .model_spec import ModelSpec

_PARTS = {
    "image_processor": "IMAGE_PROCESSOR_MAPPING",
    "video_processor": "VIDEO_PROCESSOR_MAPPING",
    "feature_extractor": "FEATURE_EXTRACTOR_MAPPING",
}


def image_for(seed: int) -> Image.Image:
    """Return a random image. It is not square, so that swapped axes change the result."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 96, 3), np.uint8))


def make_processor(spec: ModelSpec, config: Any) -> Any:
    """Build the architecture's multimodal Transformers processor, with ehs-repro's tokenizer."""
    family = spec.family
    ids = {
        name.rpartition("_")[0]: token
        for name, token in spec.fields.items()
        if name.endswith(("_token_id", "_token_index")) and token
    }
    special = {name: (id_, family.token_text.get(name, f"<{name}>")) for name, id_ in ids.items()}
    kind = auto.PROCESSOR_MAPPING[type(config)]
    parts = {"tokenizer": make_tokenizer(spec.text["vocab_size"], special)}
    for name in set(kind.get_attributes()) - {"tokenizer"}:
        part = getattr(auto, _PARTS[name])[type(config)]
        part = part["torchvision"] if isinstance(part, dict) else part
        parts[name] = part(**(family.processor or {}).get(name, {}))
    return kind(**parts)


class Images:
    """Puts an image into a prompt, and builds the matching inputs for vLLM and for Transformers.

    The harness's prompts contain `tokens`, the image's fully expanded tokens. vLLM is given a
    single placeholder instead, and expands it itself.
    """

    def __init__(self, processor: Any, names: list[str]) -> None:
        self._processor, tokenizer = processor, processor.tokenizer
        self._text = "".join(getattr(tokenizer, name) for name in names)
        self._placeholder: list[int] = tokenizer.encode(self._text)
        self.tokens: list[int] = self._inputs(self._text, 0)["input_ids"][0].tolist()

    def _inputs(self, text: str, seed: int) -> dict[str, Any]:
        return dict(self._processor(text=[text], images=[image_for(seed)], return_tensors="pt"))

    def is_in(self, tokens: list[int]) -> bool:
        """Return True if `tokens` contains the image's placeholder tokens, starting at index 1."""
        return tokens[1 : 1 + len(self.tokens)] == self.tokens

    def put_in(self, prompt: list[int]) -> list[int]:
        """Return a copy of `prompt` with the image's placeholder tokens written from index 1 on.

        They overwrite tokens, so the length stays the same. The token at index 0 is kept, and is
        the default seed of the image's pixels.
        """
        return [prompt[0], *self.tokens, *prompt[1 + len(self.tokens) :]]

    def for_vllm(self, prompt: list[int], seed: int | None) -> dict[str, Any]:
        """Return vLLM's input: the prompt with an unexpanded placeholder, and the image."""
        with_placeholder = [prompt[0], *self._placeholder, *prompt[1 + len(self.tokens) :]]
        return {
            "prompt_token_ids": with_placeholder,
            "multi_modal_data": {"image": image_for(prompt[0] if seed is None else seed)},
        }

    def for_transformers(self, tokens: list[int], seed: int | None) -> dict[str, Any]:
        """Return the processor's outputs for a sequence with an image, except `input_ids`.

        Every token after the image is treated as text, even a special token.
        """
        after = f" {word(1)}" * (len(tokens) - 1 - len(self.tokens))
        inputs = self._inputs(f"{word(1)} {self._text}{after}", tokens[0] if seed is None else seed)
        return {name: value for name, value in inputs.items() if name != "input_ids"}
