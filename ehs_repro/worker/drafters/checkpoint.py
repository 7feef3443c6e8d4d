"""Writes a drafter's checkpoint for vLLM, and computes the logits expected from its training."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...cases import Drafts
from ...cases.drafters import RECIPES, body_of, named_ids
from ..models.architectures.model_spec import ModelSpec, change, wrap_transformers_errors
from ..models.architectures.scaling_down import Fields
from .config import config_for, is_speculators_format
from .trained import DFlash, DSpark, Eagle3, Trained

_IMPLEMENTATIONS = {"eagle3": Eagle3, "dflash": DFlash, "dspark": DSpark}
_ONE_MTP_MODULE = {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1, "num_mtp_modules": 1}


class DrafterCheckpoint:
    """A scaled-down drafter's config and weights.

    `target_weights` holds the target model's embedding and LM head, if their values are known. Some
    drafters share these and leave them out of their own checkpoint.
    """

    def __init__(
        self, drafts: Drafts, target: ModelSpec, target_weights: dict[str, Tensor]
    ) -> None:
        self._drafts, self._config = drafts, config_for(drafts, target)
        self.ids = named_ids(self._config or {})
        self._trained: Trained | None = None
        self._shared: dict[str, Tensor] = {}
        recipe = RECIPES.get(drafts.architecture or "")
        if self._config and recipe and recipe.body:
            self._generate_weights(self._config, target, target_weights)
        self.has_weights = self._trained is not None
        """If False, the checkpoint has no weights, and random ones are generated at load time."""

    def _generate_weights(
        self, config: Fields, target: ModelSpec, target_weights: dict[str, Tensor]
    ) -> None:
        """Build the plain PyTorch version of the drafter, and run it once to generate its weights.

        An embedding or LM head that the drafter shares is taken from `target_weights` instead.
        """
        is_dflash, vocab_size = self._drafts.drafts_a_block, body_of(config)["vocab_size"]
        shares = {
            "embed_tokens.weight": is_dflash or not is_speculators_format(config),
            "lm_head.weight": is_dflash
            and (config.get("draft_vocab_size") or vocab_size) == vocab_size,
        }
        self._shared = {name: weight for name, weight in target_weights.items() if shares[name]}
        kind = _IMPLEMENTATIONS[self._drafts.method]
        self._trained = trained = kind(config, target.dtype, dict(self._shared))
        trained.logits(torch.ones(1, trained.columns * target.text["hidden_size"]), [1, 2], [3])
        if self._drafts.is_parallel and not is_dflash:
            trained.weights["mask_hidden"] = trained.weights["fc.weight"][:1].clone()[None]

    def save(self, target_folder: Path) -> Path | None:
        """Write the drafter's folder and return it, or return None if the drafter needs no folder.

        The target model must already be saved in `target_folder`. An MTP drafter is part of the
        target model, so this method edits the config there.
        """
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
        """Return the logits that the drafter's training code would compute for each of `drafts`.

        `tokens` is the sequence so far, and `states` has the target model's hidden states for all
        but its last token. Return None if ehs-repro has no PyTorch version of this drafter (as for
        parallel EAGLE-3), or if `tokens` plus `drafts` exceed the drafter's sliding window.
        """
        trained = self._trained
        if trained is None or (self._drafts.is_parallel and isinstance(trained, Eagle3)):
            return None
        if trained.window and len(tokens) + len(drafts) > trained.window:
            return None
        with wrap_transformers_errors():
            return trained.logits(states, tokens, drafts)

    def misread_logits(
        self, states: Tensor, tokens: list[int], drafts: list[int]
    ) -> dict[str, Tensor]:
        """Return what `trained_logits` gives with each boolean config option forced to each value.

        The keys are texts such as "norm_output = false". If vLLM's logits match an entry, its key
        shows which option vLLM misread.
        """
        assert self._trained
        with wrap_transformers_errors():
            return {
                setting: other.logits(states, tokens, drafts)
                for setting, other in self._trained.misreadings()
            }
