"""Writes the model folder that vLLM loads for a scaled-down architecture."""

import json
from pathlib import Path
from typing import Any

from ..tokenizer import make_tokenizer
from .model_spec import ModelSpec, change

OWN_PARAMETERS = "ehs_repro_parameters"
"""A vLLM load format that reads no checkpoint, and fills the model with seeded random values."""


class Checkpoint:
    """A model folder with a config but no weights.

    This base class serves the architectures for which only vLLM knows the weights' names and
    shapes.
    """

    load_format = OWN_PARAMETERS

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._save_config(json.loads(json.dumps(self.spec.fields)), folder)

    def _save_config(self, config: dict[str, Any], folder: Path) -> None:
        change(config, self.spec.family.saved | {"architectures": [self.spec.name]})
        (folder / "config.json").write_text(json.dumps(config, indent=1))

    def shareable(self) -> dict[str, Any]:
        """Return the embedding and LM head weights, by name, for a drafter to share.

        This base class knows no weights, and returns an empty dict.
        """
        return {}

    def save_tokenizer(self, folder: Path) -> None:
        make_tokenizer(self.spec.text["vocab_size"], {}).save_pretrained(folder)

    def engine_defaults(self) -> dict[str, Any]:
        """Return the default `vllm.LLM` arguments. A multimodal model runs as text only."""
        has_towers = self.spec.text is not self.spec.fields
        return ({"language_model_only": True} if has_towers else {}) | self.spec.family.engine
