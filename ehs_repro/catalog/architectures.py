"""Reads a real architecture's config.json, and builds the case that tests an architecture."""

import json
from pathlib import Path
from typing import Any

from ..cases import AUTO, Case, Request, Variant, is_architecture_name, needs_an_h100
from ..errors import InputError
from ..results import Card
from . import records
from .parsing import read_bytes

MAX_CONFIG_BYTES = 16 << 20  # The config of a quantized model may list every module.
TEXT_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_DEPTHS = ("num_hidden_layers", "n_layer", "num_layers")


def config_path(given: Path) -> Path:
    """Return the absolute path of a config.json, given the file or its folder, and validate it."""
    path = given / "config.json" if given.is_dir() else given
    read_config(path)
    return path.absolute()


def read_config(path: Path) -> dict[str, Any]:
    """Parse a config.json. Raise InputError if it is unreadable or names no architecture."""
    try:
        config = json.loads(read_bytes(path, MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}.") from error
    match config:
        case {"architectures": [str(name), *_]} if is_architecture_name(name):
            return config
    raise InputError(
        f"{path} names no architecture. It needs a key such as "
        '"architectures": ["Qwen3ForCausalLM"].'
    )


def depth_in(config: dict[str, Any]) -> int | None:
    """Return the number of decoder layers that a config states, or None if it states none."""
    for name in TEXT_CONFIGS:
        if isinstance(config.get(name), dict):
            return depth_in(config[name])
    depths = [config[name] for name in _DEPTHS if isinstance(config.get(name), int)]
    return next(iter(depths), None) or len(config.get("layers_block_type") or ()) or None


def gpu_model_for(case: Case) -> Card:
    """Return the GPU model to emulate for a case.

    That is the case's `card` key if it is set. Otherwise it is an L40S, or an H100 if vLLM has no
    kernels for the case's architecture on older GPUs.
    """
    is_config = Path(case.model).is_absolute()
    name = read_config(Path(case.model))["architectures"][0] if is_config else case.model
    return case.card or ("h100" if needs_an_h100(name) else "l40s")


def case_for(model: str, architecture: str) -> Case:
    """Build the case that tests an architecture with a batch, a chunked prompt and decode steps.

    `model` is the architecture's name or the path of its config.json, and `architecture` is always
    the name. The layer ids are filled in later, when the case is run. The longer prompt reaches a
    second block at vLLM's default block size of 64.
    """
    whole_prompts: dict[str, Any] = {"enable_chunked_prefill": False, "max_num_batched_tokens": 96}
    return Case(
        summary=(
            f"{architecture} must save the right layer for each layer id: "
            "in eager mode, in CUDA graphs and on two ranks"
        ),
        model=model,
        bugs=records.bugs_in(architecture),
        needs=["chunked-prefill", "past-windows"],
        engine={
            "block_size": AUTO,
            "max_model_len": 80,
            "max_num_batched_tokens": 48,
            "max_num_seqs": 3,
            "enable_chunked_prefill": True,
            "enable_prefix_caching": False,
            "async_scheduling": False,
            "enforce_eager": True,
        },
        requests=[
            Request(prompt_len=5, max_tokens=4, include_output_tokens=True),
            Request(prompt_len=66, max_tokens=2, include_output_tokens=True),
        ],
        variants=[Variant(when="chunked-prefill", engine=whole_prompts, needs=["past-windows"])],
    )


def with_prompts_past_window(window: int, case: Case) -> Case:
    """Return the case, changed if needed so that a prompt exceeds the sliding attention window.

    If no prompt is longer than `window` tokens, the longest prompts grow to `window` + 8 tokens,
    and `max_model_len` and `max_num_batched_tokens` grow by as many tokens as those prompts do.
    This is for models whose kernels do not allow the window to be scaled down.
    """
    if (longest := max(request.prompt_len for request in case.requests)) > window:
        return case
    more = window + 8 - longest
    requests = [
        each.changed(prompt_len=longest + more) if each.prompt_len == longest else each
        for each in case.requests
    ]
    engine: dict[str, Any] = case.engine
    sizes = {key: engine[key] + more for key in ("max_model_len", "max_num_batched_tokens")}
    return case.changed(requests=requests, engine=case.engine | sizes)
