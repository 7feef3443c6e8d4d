"""The drafter of a server whose --speculative-config drafts."""

from dataclasses import dataclass
from typing import Any, get_args

from ..cases import Drafts
from ..cases.drafters import RECIPES, Method
from ..catalog.architectures import TEXT_CONFIGS, read_config
from ..catalog.drafters import drafts_from
from ..errors import InputError, WillNotStartError
from .model import UserModel, find_config

_EXTRACTION = "extract_hidden_states"
_KEPT = (
    *("parallel_drafting", "disable_padded_drafter_batch", "enforce_eager"),
    *("prompt_lookup_min", "prompt_lookup_max"),
)
READ = (*_KEPT, "model", "revision", "num_speculative_tokens", "draft_tensor_parallel_size")
_MOST_TOKENS = 8
_MTP_MODULES = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


@dataclass(frozen=True)
class Speculation:
    method: str | None
    """None where vLLM is left to tell it from the drafter."""
    tokens: int
    given: dict[str, Any]

    @property
    def for_the_stamped_model(self) -> Drafts:
        return Drafts(method="ngram" if self.method == "ngram" else "eagle", tokens=self.tokens)


def speculation_in(given: dict[str, Any]) -> Speculation | None:
    """None for a server that extracts, or does not speculate."""
    config = given.get("speculative_config") or {}
    method = config.get("method") or (None if config.get("model") else _EXTRACTION)
    if method == _EXTRACTION:
        return None
    method = "mtp" if str(method).endswith("_mtp") else method
    if method and method not in get_args(Method):
        known = ", ".join([_EXTRACTION, *get_args(Method)])
        raise InputError(f"The speculative method is {method!r:.200}; check tests {known}.")
    tokens = config.get("num_speculative_tokens")
    if tokens is not None and not (type(tokens) is int and tokens > 0):
        raise WillNotStartError(f"num_speculative_tokens is {tokens!r:.200}, not 1 or more.")
    if method not in ("mtp", "ngram") and not config.get("model"):
        raise WillNotStartError(f"The speculative method {method} needs a `model`, its drafter.")
    return Speculation(method, min(tokens or 3, _MOST_TOKENS), config)


def _require_mtp_modules(model: UserModel) -> None:
    config = read_config(model.config)
    for table in (config, *(config.get(name) or {} for name in TEXT_CONFIGS)):
        if none := [key for key in _MTP_MODULES if table.get(key) == 0]:
            raise WillNotStartError(f"The model has no MTP module: its {none[0]} is 0.")


def drafter_fields(
    speculation: Speculation, model: UserModel | None
) -> tuple[dict[str, Any], list[str]]:
    """Those of a case, and what to tell of them. With no model, the drafter's usual target."""
    method, given = speculation.method, speculation.given
    target = str(model.config) if model else None
    fields: dict[str, Any]
    notes: list[str] = []
    if method in ("mtp", "ngram"):
        if model and method == "mtp":
            _require_mtp_modules(model)
        drafts = {"method": method, "tokens": speculation.tokens}
        fields = {"model": target or RECIPES["DeepSeekMTPModel"].target, "drafts": drafts}
    else:
        path = find_config(str(given["model"]), given)
        fields, notes = drafts_from(path, target, speculation.tokens)
        if method not in (None, found := fields["drafts"]["method"]):
            raise InputError(f"The speculative method is {method}, but {path} is for {found}.")
    settings = {key: given[key] for key in _KEPT if given.get(key) is not None}
    if given.get("draft_tensor_parallel_size") == 1:
        settings["draft_tensor_parallel_size"] = 1
    fields["drafts"]["settings"] = fields["drafts"].get("settings", {}) | settings
    return fields, notes
