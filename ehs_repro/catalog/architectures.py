"""A model that is not one of the harness's own: its config file, and the case that tries it."""

import json
from pathlib import Path
from typing import Any

from ..cases import Case, Request, Variant, is_architecture_name, needs_an_h100
from ..errors import InputError
from ..results import Card
from . import records

MAX_CONFIG_BYTES = 16 << 20  # Quantized models list their modules in it.
TEXT_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_DEPTHS = ("num_hidden_layers", "n_layer", "num_layers")


def config_path(given: Path) -> Path:
    """Of a config.json or its folder, once it is known to name an architecture."""
    path = given / "config.json" if given.is_dir() else given
    read_config(path)
    return path.absolute()


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_CONFIG_BYTES} bytes.")
        config = json.loads(data)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}.") from error
    match config:
        case {"architectures": [str(name), *_]} if is_architecture_name(name):
            return config
    raise InputError(
        f'{path} names no architecture, as "architectures": ["Qwen3ForCausalLM"] does.'
    )


def depth_in(config: dict[str, Any]) -> int | None:
    for name in TEXT_CONFIGS:
        if isinstance(config.get(name), dict):
            return depth_in(config[name])
    depths = [config[name] for name in _DEPTHS if isinstance(config.get(name), int)]
    return next(iter(depths), None) or len(config.get("layers_block_type") or ()) or None


def card_for(case: Case) -> Card:
    """The one that the case names, or else the oldest that can run its model."""
    is_config = Path(case.model).is_absolute()
    name = read_config(Path(case.model))["architectures"][0] if is_config else case.model
    return case.card or ("h100" if needs_an_h100(name) else "l40s")


def trial_of(model: str, architecture: str) -> Case:
    """A batch, a chunked prompt and decode steps. The runner fills in the ids."""
    whole_prompts: dict[str, Any] = {"enable_chunked_prefill": False, "max_num_batched_tokens": 96}
    return Case(
        summary=f"Each id of {architecture} holds its own layer: eager, in graphs and on two ranks",
        model=model,
        bugs=records.bugs_in(architecture),
        needs=["chunked-prefill", "past-windows"],
        engine={
            "max_model_len": 64,
            "max_num_batched_tokens": 32,
            "max_num_seqs": 3,
            "enable_chunked_prefill": True,
            "enable_prefix_caching": False,
            "async_scheduling": False,
            "enforce_eager": True,
        },
        requests=[
            Request(prompt_len=5, max_tokens=4, include_output_tokens=True),
            Request(prompt_len=40, max_tokens=2, include_output_tokens=True),
        ],
        variants=[Variant(when="chunked-prefill", engine=whole_prompts, needs=["past-windows"])],
    )


def reaching_past(window: int, case: Case) -> Case:
    """The case with its longest prompts stretched, where kernels allow no shorter window."""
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
