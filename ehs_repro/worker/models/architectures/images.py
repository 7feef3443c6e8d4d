"""Small generated images, and the Transformers processor that turns them into model inputs."""

from typing import Any

import numpy as np
from PIL import Image
from transformers.models import auto

from ....cases.requests import image_seeds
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
    """Puts images into a prompt, and builds the matching inputs for vLLM and for Transformers.

    The harness's prompts contain `tokens`, the image's fully expanded tokens. vLLM is given a
    single placeholder instead, and expands it itself.
    """

    def __init__(self, processor: Any, names: list[str]) -> None:
        self._processor, tokenizer = processor, processor.tokenizer
        self._text = "".join(getattr(tokenizer, name) for name in names)
        self._placeholder: list[int] = tokenizer.encode(self._text)
        self.tokens: list[int] = self._inputs(self._text, [image_for(0)])["input_ids"][0].tolist()

    def _inputs(self, text: str, images: list[Image.Image]) -> dict[str, Any]:
        return dict(self._processor(text=[text], images=images, return_tensors="pt"))

    def _text_around(self, tokens: list[int]) -> list[list[int]]:
        """Return the tokens before, between and after the images in a sequence."""
        size = len(self.tokens)
        starts = [at for at in range(len(tokens)) if tokens[at : at + size] == self.tokens]
        ends = [0, *(start + size for start in starts)]
        return [tokens[end:start] for end, start in zip(ends, [*starts, len(tokens)], strict=True)]

    def put_in(self, prompt: list[int], starts: list[int]) -> list[int]:
        """Return a copy of `prompt` with an image's tokens written over it at each of `starts`."""
        prompt = [*prompt]
        for start in starts:
            prompt[start : start + len(self.tokens)] = self.tokens
        return prompt

    def for_vllm(self, prompt: list[int], image_number: int | None) -> dict[str, Any]:
        """Return vLLM's input: the prompt with unexpanded placeholders, and the images."""
        first, *others = self._text_around(prompt)
        later = [token for text in others for token in (*self._placeholder, *text)]
        images = [*map(image_for, image_seeds(prompt, len(others), image_number))]
        return {"prompt_token_ids": first + later, "multi_modal_data": {"image": images}}

    def for_transformers(self, tokens: list[int], image_number: int | None) -> dict[str, Any]:
        """Return the processor's outputs for a sequence, except `input_ids`, or {} without images.

        Every token outside the images is treated as text, even a special token.
        """
        texts = [f" {word(1)} " * len(text) for text in self._text_around(tokens)]
        if len(texts) == 1:
            return {}
        images = [*map(image_for, image_seeds(tokens, len(texts) - 1, image_number))]
        inputs = self._inputs(self._text.join(texts), images)
        return {name: value for name, value in inputs.items() if name != "input_ids"}
