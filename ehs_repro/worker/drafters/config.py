"""Builds a scaled-down drafter config that fits a scaled-down target model."""

import copy
from typing import Any

from ...cases import Drafts
from ...cases.drafters import BODY_KEY, RECIPES, body_of, named_ids, rewrite_ids
from ..models.architectures import scaling_down
from ..models.architectures.families import SIZES, merged
from ..models.architectures.model_spec import ModelSpec, model_spec_for
from ..models.architectures.scaling_down import Fields

DEPTH_FOR_IDS = 8
"""The target model's number of layers, when its drafter reads intermediate layers.

At this depth the layer ids in `_IDS` differ from vLLM's default ids, so it shows if vLLM ignores
the ids in the drafter's config.
"""
_IDS = [1, 3, 4]
_DRAFT_VOCABULARY = 256
_WINDOW = 24
_MASK_TOKEN = 1010
_MARKOV_HEAD = {"markov_rank": 16, "enable_confidence_head": True}
_DEFAULT_BODY = {
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": SIZES.limits()["head_dim"],
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "tie_word_embeddings": False,
}


def is_speculators_format(config: Fields) -> bool:
    """Return True if the config is in the format of the speculators library."""
    return "speculators_model_type" in config


def _body_from_target_model(target: ModelSpec) -> Fields:
    """Return a one-layer copy of the target model's text config, with its first layer type."""
    body = copy.deepcopy(target.text)
    for name, value in body.items():
        if name.endswith(("layer_types", "_per_layer", "rope_layers")) and isinstance(value, list):
            body[name] = value[:1]
    return body | {"num_hidden_layers": 1}


def _default_config(drafts: Drafts, target: ModelSpec) -> Fields:
    """Return a small default config for the drafter's architecture.

    If `drafts.config`, the drafter settings that the case gives, is in the speculators library's
    format, the result is too. Otherwise the result is in the plain Transformers format.
    """
    recipe = RECIPES[str(drafts.architecture)]
    kind = recipe.body
    layers = 2 if drafts.drafts_a_block else 1
    body = _DEFAULT_BODY | {"model_type": kind, "num_hidden_layers": layers}
    body = body if kind else _body_from_target_model(target)
    body["vocab_size"] = target.text["vocab_size"]
    own: Fields = {"architectures": [drafts.architecture], **dict(recipe.keys)}
    ids = None if named_ids(drafts.config) else _IDS
    if drafts.method == "eagle3":
        own |= {"eagle_aux_hidden_state_layer_ids": ids} if ids else {}
        own |= {"draft_vocab_size": _DRAFT_VOCABULARY} if kind else {}
        own |= {"ptd_token_id": _MASK_TOKEN} if drafts.is_parallel else {}
    elif drafts.drafts_a_block and is_speculators_format(drafts.config):
        own |= {"mask_token_id": _MASK_TOKEN, "draft_vocab_size": _DRAFT_VOCABULARY}
        own |= {"aux_hidden_state_layer_ids": ids} if ids else {}
    elif drafts.method == "dflash":
        own["dflash_config"] = {"mask_token_id": _MASK_TOKEN}
        own["dflash_config"] |= {"target_layer_ids": [each - 1 for each in ids]} if ids else {}
    elif drafts.method == "dspark":
        own |= {"mask_token_id": _MASK_TOKEN, "sample_from_anchor": True}
        own |= {"target_layer_ids": [each - 1 for each in ids]} if ids else {}
    own |= _MARKOV_HEAD if drafts.method == "dspark" else {}
    return own | {BODY_KEY: body} if is_speculators_format(drafts.config) else body | own


def _scaled_down(given: Fields, target: ModelSpec) -> Fields:
    """Return a copy of the drafter config `given` with fewer layers and smaller sizes.

    The copy has the target model's vocabulary size, and keeps the layer ids that the drafter reads.
    """
    config, ids = copy.deepcopy(given), named_ids(given)
    body = body_of(config)
    has_map = (config.get("draft_vocab_size") or 0) not in (0, body.get("vocab_size"))
    has_window = bool(body.get("sliding_window"))
    # Hide the ids while scaling down. A list with as many entries as there are layers would be
    # mistaken for a per-layer setting.
    rewrite_ids(config, [])
    scaling_down.scale_down(config, 2, is_quantized=False)
    scaling_down.fit_rotary_lists(body)
    rewrite_ids(config, ids or [])
    body["vocab_size"] = target.text["vocab_size"]
    body |= {"sliding_window": _WINDOW} if has_window else {}
    if "draft_vocab_size" in config:
        config["draft_vocab_size"] = _DRAFT_VOCABULARY if has_map else body["vocab_size"]
    return config


def _match_target_model(config: Fields, drafts: Drafts, target: ModelSpec) -> None:
    """Set the drafter's `hidden_size` to the target model's, in place.

    `target_hidden_size` is updated too, if `config` sets it. A config in the speculators format
    also gets a `speculators_config` with the drafting method, the number of draft tokens and the
    target model's architecture.
    """
    width = target.text["hidden_size"]
    body_of(config)["hidden_size"] = width
    config |= {"target_hidden_size": width} if config.get("target_hidden_size") else {}
    if is_speculators_format(config):
        proposal = {"proposal_type": "greedy", "speculative_tokens": drafts.tokens}
        config["speculators_config"] = {
            "algorithm": drafts.method,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": "model", "architectures": [target.name]},
        }


def config_for(drafts: Drafts, target: ModelSpec) -> Fields | None:
    """Return the contents of the drafter's config.json.

    Return None for MTP, which is part of the target model's checkpoint, and for a lookup method,
    which has no weights.
    """
    given: dict[str, Any] = copy.deepcopy(drafts.config)
    if drafts.method == "mtp" or drafts.is_lookup:
        return None
    if "architectures" in given:
        config = _scaled_down(given, target)
    elif drafts.method == "draft_model":
        own = model_spec_for(drafts.drafter, None) if drafts.drafter else target
        config = merged(own.fields | {"architectures": [own.name]}, given)
    else:
        config = merged(_default_config(drafts, target), given)
    if drafts.method != "draft_model":
        _match_target_model(config, drafts, target)
    elif drafts.is_parallel:
        config.setdefault("pard_token", _MASK_TOKEN)
    if drafts.max_model_len:
        scaling_down.text_of(body_of(config))["max_position_embeddings"] = drafts.max_model_len
    return config
