"""Reads a --speculative-config that sets up speculative decoding, not hidden-state extraction."""

from dataclasses import dataclass
from typing import Any, get_args

from ..cases import Drafts
from ..cases.drafters import LOOKUP_METHODS, RECIPES, Method
from ..catalog.architectures import TEXT_CONFIGS, read_config
from ..catalog.drafters import case_fields_from_config
from ..catalog.model_configs import find_config
from ..errors import InputError, WillNotStartError
from .model import UserModel

_EXTRACTION = "extract_hidden_states"
_KEPT = (
    *("parallel_drafting", "disable_padded_drafter_batch", "enforce_eager"),
    *("prompt_lookup_min", "prompt_lookup_max"),
)
_OWN_FLAGS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
"""The keys of --speculative-config that also have flags of their own."""
_MAX_DRAFT_TOKENS = 8
_MTP_MODULES = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


@dataclass(frozen=True)
class Speculation:
    """The speculative decoding settings to test."""

    method: str | None
    """The speculative method, or None if vLLM should infer it from the drafter's config."""
    tokens: int
    """The number of draft tokens per step, capped at 8."""
    given: dict[str, Any]
    """The user's --speculative-config, unchanged."""

    @property
    def stamped_drafts(self) -> Drafts:
        """The drafting settings for the built-in test model, whose only drafter model is EAGLE."""
        method = self.method if self.method in LOOKUP_METHODS else "eagle"
        return Drafts.model_validate({"method": method, "tokens": self.tokens})


def speculation_in(given: dict[str, Any]) -> Speculation | None:
    """Return the speculative decoding settings in the parsed arguments.

    Return None if the server extracts hidden states or has no --speculative-config.
    """
    config = {key: given[name] for name, key in _OWN_FLAGS.items() if name in given}
    config |= given.get("speculative_config") or {}
    method = config.get("method") or (None if config.get("model") else _EXTRACTION)
    if method == _EXTRACTION:
        return None
    method = "mtp" if str(method).endswith("_mtp") else method
    if method and method not in get_args(Method):
        known = ", ".join([_EXTRACTION, *get_args(Method)])
        raise InputError(
            f"check cannot test the speculative method {method!r:.200}; it supports {known}."
        )
    tokens = config.get("num_speculative_tokens")
    if tokens is not None and not (type(tokens) is int and tokens > 0):
        raise WillNotStartError(
            f"num_speculative_tokens is {tokens!r:.200}, but must be a positive integer."
        )
    if method not in ("mtp", *LOOKUP_METHODS) and not config.get("model"):
        raise WillNotStartError(
            f"The method {method} needs a drafter; set `model` in --speculative-config."
        )
    return Speculation(method, min(tokens or 3, _MAX_DRAFT_TOKENS), config)


def _require_mtp_modules(model: UserModel) -> None:
    config = read_config(model.config)
    for table in (config, *(config.get(name) or {} for name in TEXT_CONFIGS)):
        if zero_keys := [key for key in _MTP_MODULES if table.get(key) == 0]:
            raise WillNotStartError(
                f"The model has no MTP module: {zero_keys[0]} is 0 in its config.json."
            )


def drafter_fields(
    speculation: Speculation, model: UserModel | None
) -> tuple[dict[str, Any], list[str]]:
    """Return the `Case` fields that run the user's drafter, and notes for the report.

    If the user named no model, the drafter's default target model is used.
    """
    method, given = speculation.method, speculation.given
    target_model = str(model.config) if model else None
    fields: dict[str, Any]
    notes: list[str] = []
    if method in ("mtp", *LOOKUP_METHODS):
        if model and method == "mtp":
            _require_mtp_modules(model)
        drafts = {"method": method, "tokens": speculation.tokens}
        fields = {"model": target_model or RECIPES["DeepSeekMTPModel"].target, "drafts": drafts}
    else:
        path = find_config(str(given["model"]), given)
        fields, notes = case_fields_from_config(
            read_config(path), path, target_model, speculation.tokens
        )
        if method not in (None, found := fields["drafts"]["method"]):
            raise InputError(
                f"The speculative method is {method}, but {path} is a drafter for {found}."
            )
    settings = {key: given[key] for key in _KEPT if given.get(key) is not None}
    if given.get("draft_tensor_parallel_size") == 1:
        settings["draft_tensor_parallel_size"] = 1
    fields["drafts"]["settings"] = fields["drafts"].get("settings", {}) | settings
    return fields, notes
