"""The folder that vLLM is given for an architecture."""

import json
from pathlib import Path
from typing import Any

from ..tokenizer import make_tokenizer
from .model_spec import Blueprint, change

OWN_PARAMETERS = "ehs_repro_parameters"
"""The load format in which weights are seeded under the names of vLLM's own parameters."""


class Checkpoint:
    """A config with no weights, as nothing but vLLM knows their names and shapes."""

    load_format = OWN_PARAMETERS

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._save_config(json.loads(json.dumps(self.blueprint.fields)), folder)

    def _save_config(self, config: dict[str, Any], folder: Path) -> None:
        change(config, self.blueprint.family.saved | {"architectures": [self.blueprint.name]})
        (folder / "config.json").write_text(json.dumps(config, indent=1))

    def shareable(self) -> dict[str, Any]:
        """The weights that a drafter may leave out of its own checkpoint, by their names there."""
        return {}

    def save_tokenizer(self, folder: Path) -> None:
        make_tokenizer(self.blueprint.text["vocab_size"], {}).save_pretrained(folder)

    def engine_defaults(self) -> dict[str, Any]:
        has_towers = self.blueprint.text is not self.blueprint.fields
        return ({"language_model_only": True} if has_towers else {}) | self.blueprint.family.engine
