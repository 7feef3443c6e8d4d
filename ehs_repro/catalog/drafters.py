"""Builds the case that tests a drafter, from its architecture name or from its config.json."""

import copy
import re
from pathlib import Path
from typing import Any

from ..cases import BLOCK_SIZE, Case, Drafts, Request, SharedPrefix
from ..cases.drafters import BODY_KEY, RECIPES, body_of, named_ids, rewrite_ids
from ..errors import InputError
from . import records
from .architectures import depth_in, read_config
from .validation import validate

_SPECULATORS_ARCHITECTURES = {
    ("eagle3", "llama"): "Eagle3LlamaForCausalLM",
    ("eagle3", "qwen3"): "Eagle3Qwen3ForCausalLM",
    ("peagle", "llama"): "Eagle3LlamaForCausalLM",
    ("peagle", "qwen3"): "Eagle3Qwen3ForCausalLM",
    ("dflash", "qwen3"): "DFlashDraftModel",
    ("dspark", "qwen3"): "Qwen3DSparkModel",
}
_LAYER_DEFAULTS = {"hidden_act": "silu", "max_position_embeddings": 32768}
_MIN_DEPTH = 8
_ENOUGH_FOR_THREE_IDS = 5
DRAFT_OUTCOMES = ["drafts-accepted", "drafts-rejected", "drafts-mixed"]


def is_drafter_config(config: dict[str, Any]) -> bool:
    """Return whether a config.json describes a drafter rather than an ordinary model."""
    own_keys = {"speculators_model_type", "draft_vocab_size", "dflash_config", "eagle_config"}
    return config["architectures"][0] in RECIPES or bool(own_keys & config.keys())


def architecture_of(config: dict[str, Any], path: Path) -> str | None:
    """Return the vLLM architecture name, a key of RECIPES, for a drafter's parsed config.json.

    Return None for an ordinary model, which can only draft with the `draft_model` method. Raise
    InputError, naming `path`, for a drafter that ehs-repro cannot build.
    """
    name = config["architectures"][0]
    if (head := config.get("markov_head_type", "vanilla")) != "vanilla":
        raise InputError(
            f"{path}: ehs-repro cannot build a Markov head of the type {head!r:.60}, which vLLM's "
            "Qwen3DSparkModel does not implement either."
        )
    if kind := config.get("speculators_model_type"):
        body = config.get(BODY_KEY)
        layers = body.get("model_type") if isinstance(body, dict) else None
        if known := _SPECULATORS_ARCHITECTURES.get((str(kind), str(layers))):
            return known
        raise InputError(
            f"{path}: ehs-repro cannot build a drafter of type {kind!r:.60} "
            f"with {layers!r:.60} layers."
        )
    if (name, config.get("model_type")) == ("DSparkDraftModel", "qwen3"):
        return "Qwen3DSparkModel"
    # Early EAGLE checkpoints use the target model's architecture name, and have a single layer.
    is_eagle = config.get("num_hidden_layers") == 1
    prefix = "Eagle3" if "draft_vocab_size" in config else "Eagle" if is_eagle else ""
    prefix = "DFlash" if "dflash_config" in config else prefix
    known = next((each for each in (name, prefix + name) if each in RECIPES), None)
    if known is None and is_drafter_config(config):
        raise InputError(f"{path}: ehs-repro cannot build the drafter {name}.")
    return known


def _without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    """Return the table without its null values, which a TOML case file cannot represent."""
    inner = {key: _without_nulls(each) for key, each in table.items() if isinstance(each, dict)}
    return {key: each for key, each in table.items() if each is not None} | inner


def scaled_down_ids(ids: list[int], real_depth: int | None) -> tuple[list[int], int]:
    """Map layer ids onto a target model with fewer layers, and return the new ids and layer count.

    `real_depth` is the real model's layer count, if known. Id 0 stays the embedding, and id
    `real_depth` stays the last layer's output. EAGLE-3's default ids map to the default ids of the
    smaller model.
    """
    depth = real_depth or max(ids) + 3
    if ids == [2, depth // 2, depth - 3] and depth >= _MIN_DEPTH:
        return [2, 4, 5], _MIN_DEPTH
    inner = sorted(set(ids) - {0, real_depth})
    small = max(_MIN_DEPTH, 2 * len(inner))
    new = {0: 0, real_depth: small} | {old: 2 * rank + 1 for rank, old in enumerate(inner)}
    return [new[each] for each in ids], small


def read_as_exported(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Return a drafter's config as its trainer would export it for serving, and notes on changes.

    A config from which training starts may lack keys that vLLM needs.
    """
    original = read_config(path)
    config = copy.deepcopy(original)
    if isinstance(body := config.get(BODY_KEY), dict):
        config[BODY_KEY] = _LAYER_DEFAULTS | body
    block = config.get("dflash_config")
    if isinstance(block, dict) and block.get("projector_type") == "dspark":
        head = {key: value for key, value in block.items() if re.search("markov|confidence", key)}
        config = head | config | {"architectures": ["Qwen3DSparkModel"]}
    if config.get("model_type") == "dflash":  # TorchSpec's name for Qwen3 layers.
        own = {key: config[key] for key in ("mask_token_id", "target_layer_ids") if key in config}
        config = _LAYER_DEFAULTS | config | {"model_type": "qwen3", "dflash_config": own}
    before, after = (body_of(each) | each | {BODY_KEY: None} for each in (original, config))
    changed = ", ".join(key for key, value in after.items() if value != before.get(key))
    note = f"vLLM cannot load the drafter's config as it is, so the test added or set: {changed}."
    return config, [note] if changed else []


def case_fields_at_full_depth(
    config: dict[str, Any], path: Path, target: str | None, tokens: int
) -> dict[str, Any]:
    """Return the `Case` fields that run a drafter, with the layer ids that its config names.

    `config` was read from `path`. `target` is the target model's architecture or config path, or
    None for the drafter's default. `tokens` is the number of draft tokens per step.
    """
    config = _without_nulls(config)
    architecture = architecture_of(config, path)
    drafts: dict[str, Any] = {"method": "draft_model", "tokens": tokens, "config": config}
    if architecture:
        drafts |= {"method": RECIPES[architecture].method, "drafter": architecture}
    if config.get("speculators_model_type") == "peagle":
        drafts["settings"] = {"parallel_drafting": True}
    match config:
        case {"speculators_config": {"verifier": {"architectures": [str(verifier), *_]}}}:
            target = target or verifier
    if not (target := target or (architecture and RECIPES[architecture].target)):
        raise InputError(
            f"{path} is an ordinary model, not a drafter. "
            "To test it as a draft model, name its target model with --target "
            "(for `check`, in the `vllm serve` arguments)."
        )
    fields: dict[str, Any] = {"model": target, "drafts": drafts}
    validate(fields | {"requests": [{"prompt_len": 1}]}, str(path))
    target_config = _config_of(target)
    if architecture:
        _require_the_same_width(path, config, target_config)
    ids, real_depth = named_ids(config), depth_in(target_config)
    if ids and real_depth and max(ids) > real_depth:
        raise InputError(
            f"{path} names layer id {max(ids)}, but the target model has ids 0 to {real_depth}."
        )
    return fields


def _config_of(target: str) -> dict[str, Any]:
    return read_config(Path(target)) if Path(target).is_absolute() else {}


def case_fields_from_config(
    config: dict[str, Any], path: Path, target: str | None, tokens: int
) -> tuple[dict[str, Any], list[str]]:
    """Return the fields of `case_fields_at_full_depth` for a target model with fewer layers.

    Also return notes that tell the user how the config's layer ids were mapped onto that model.
    """
    fields = case_fields_at_full_depth(config, path, target, tokens)
    if not (ids := named_ids(config := fields["drafts"]["config"])):
        return fields, []
    small, fields["depth"] = scaled_down_ids(ids, depth_in(_config_of(fields["model"])))
    rewrite_ids(config, small)
    return fields, [
        f"The drafter's config names layer ids {ids}, "
        f"which become {small} in the scaled-down target model."
    ]


def target_width_in(config: dict[str, Any]) -> Any:
    """Return the hidden size that a drafter's config expects of the target model, or None."""
    return config.get("target_hidden_size") or body_of(config).get("hidden_size")


def _require_the_same_width(path: Path, config: dict[str, Any], target: dict[str, Any]) -> None:
    """Raise InputError if the drafter and the target model have different hidden sizes.

    This must be checked first, because scaling both models down would hide the mismatch.
    """
    own = target_width_in(config)
    width = (target.get("text_config") or target).get("hidden_size")
    if own and width and own != width:
        raise InputError(f"{path} expects hidden size {own}, but the target model's is {width}.")


def drafts_named(name: str, target: str | None) -> dict[str, Any]:
    """Return the `Case` fields that run the drafter architecture `name` with a generated config.

    `target` is the target model's architecture or config path, or None for the drafter's default.
    """
    recipe = RECIPES[name]
    drafts = Drafts(method=recipe.method, tokens=3, drafter=name)
    depth = _ENOUGH_FOR_THREE_IDS if drafts.is_fed_layers else None
    return {"model": target or recipe.target, "drafts": drafts, "depth": depth}


def requests_for(limit: int, tokens: int, block_size: int = BLOCK_SIZE) -> list[Request]:
    """Return the requests that test a drafter which proposes `tokens` tokens per step.

    `limit` is `max_model_len`. The requests cover accepted, rejected and partly accepted drafts, a
    chunked prompt, a prompt that fills its block, a prefix cache hit and the length limit.
    """
    long = min(max(2 * BLOCK_SIZE, block_size) + 2, limit - 6)
    again = SharedPrefix(request=1, tokens=long)
    some = max(tokens // 2, 1)
    return [
        Request(prompt_len=5, max_tokens=tokens + some + 6, prompt_logprobs=True),
        Request(prompt_len=long, max_tokens=2, right_drafts=[0]),
        # This request repeats the accepted and partly accepted drafts, because a tie in the target
        # model's logits can keep the first request from reaching them.
        Request(
            prompt_len=min(block_size, long),
            max_tokens=tokens + some + 4,
            arrive_step=2,
            right_drafts=[some, tokens],
        ),
        Request(
            prompt_len=limit - 3, max_tokens=3, arrive_step=4, shares_prefix=again, right_drafts=[1]
        ),
    ]


def case_for(name: str, fields: dict[str, Any]) -> Case:
    """Build the case that tests a drafter, from the fields that select it and its target model."""
    engine = {
        "max_model_len": 40,
        "max_num_batched_tokens": 32,
        "max_num_seqs": 4,
        "enable_chunked_prefill": True,
        "compilation_config": {"cudagraph_capture_sizes": [4, 16]},
    }
    case = Case.model_validate(
        fields
        | {
            "summary": (
                f"{name} must not change the target model's output, must draft the same tokens "
                "under load as when run alone, and must compute in vLLM what it computed in "
                "training"
            ),
            "needs": [*DRAFT_OUTCOMES, "chunked-prefill", "graph-replay", "length-limit"],
            "engine": engine,
            "requests": requests_for(40, 3),
        }
    )
    assert case.drafts
    return case.changed(bugs=records.bugs_in_drafter(case.drafts.architecture))
