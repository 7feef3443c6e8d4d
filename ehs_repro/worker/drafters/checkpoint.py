"""The folder that vLLM is given for a drafter, and what its trainer would compute from it."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...cases import Drafts
from ...cases.drafters import RECIPES, named_ids
from ..models.architectures.model_spec import Blueprint, change, in_transformers
from ..models.architectures.shrinking import Fields
from .config import body_of, config_for, is_of_speculators
from .trained import DFlash, Eagle3, Trained

_ONE_MTP_MODULE = {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1, "num_mtp_modules": 1}


class DrafterCheckpoint:
    def __init__(self, drafts: Drafts, target: Blueprint, of_the_target: dict[str, Tensor]) -> None:
        """`of_the_target` has its embedding and its head, where their values are known."""
        self._drafts, self._config = drafts, config_for(drafts, target)
        self.ids = named_ids(self._config or {})
        self._trained: Trained | None = None
        self._shared: dict[str, Tensor] = {}
        recipe = RECIPES.get(drafts.architecture or "")
        if self._config and recipe and recipe.body:
            self._train(self._config, target, of_the_target)
        self.has_weights = self._trained is not None
        """If not, they are seeded under the names of vLLM's own parameters."""

    def _train(self, config: Fields, target: Blueprint, of_the_target: dict[str, Tensor]) -> None:
        is_dflash, whole = self._drafts.method == "dflash", body_of(config)["vocab_size"]
        shares = {
            "embed_tokens.weight": is_dflash or not is_of_speculators(config),
            "lm_head.weight": is_dflash and (config.get("draft_vocab_size") or whole) == whole,
        }
        self._shared = {name: weight for name, weight in of_the_target.items() if shares[name]}
        self._trained = trained = (DFlash if is_dflash else Eagle3)(
            config, target.dtype, dict(self._shared)
        )
        trained.logits(torch.ones(1, trained.columns * target.text["hidden_size"]), [1, 2], [3])
        if self._drafts.is_parallel and not is_dflash:
            trained.weights["mask_hidden"] = trained.weights["fc.weight"][:1].clone()[None]

    def save(self, target_folder: Path) -> Path | None:
        """Its own folder, if it has one. The target has been saved."""
        if self._drafts.method == "mtp":
            config = json.loads((path := target_folder / "config.json").read_text())
            change(config, {"text": _ONE_MTP_MODULE | self._drafts.config})
            path.write_text(json.dumps(config, indent=1))
        if self._config is None:
            return None
        (folder := target_folder.with_name("drafter")).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self._config, indent=1))
        if self._trained:
            own = {k: v for k, v in self._trained.weights.items() if k not in self._shared}
            save_file(own, folder / "model.safetensors")
        return folder

    def trained_logits(self, states: Tensor, tokens: list[int], drafts: list[int]) -> Tensor | None:
        """None where the harness has no model of the trainer's."""
        trained = self._trained
        if trained is None or (self._drafts.is_parallel and isinstance(trained, Eagle3)):
            return None
        if trained.window and len(tokens) + len(drafts) > trained.window:
            return None
        with in_transformers():
            return trained.logits(states, tokens, drafts)

    def misread_logits(
        self, states: Tensor, tokens: list[int], drafts: list[int]
    ) -> dict[str, Tensor]:
        assert self._trained
        with in_transformers():
            return {
                words: other.logits(states, tokens, drafts)
                for words, other in self._trained.misreadings()
            }
