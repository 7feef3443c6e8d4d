"""The only `vllm serve` arguments and variables that `check` changes, each with its reason.

Every other argument reaches the server as written. docs/check.md has the same table.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..cases import UNSUPPORTED_PARALLELISM
from ..formats.search_results import ChangedArgument
from ..runner.variables import is_set_by_ehs_repro


class Rule(NamedTuple):
    """Why `check` changes the arguments whose names match `pattern`."""

    pattern: str
    reason: str
    is_left_out: bool = True
    """Whether the argument is reset to vLLM's default. Otherwise a run chooses its value."""


_MODEL = "The model is scaled down"
_CAPACITY = "Capacity is scaled down"
_RANKS = "Fewer processes run"
_ADDRESS = "Only loopback is used"
_FILES = "Files go to the log folder"
PARSERS = ("tool_call_parser", "enable_auto_tool_choice", "reasoning_parser")
"""The arguments that need a tokenizer, and so go only to the built-in test model's server."""
RULES = (
    Rule("model_tag|load_format|skip_tokenizer_init|speculative_config|dtype", _MODEL, False),
    Rule(
        "model|hf_config_path|hf_token|.*revision|tokenizer(_mode)?|trust_remote_code|config_format"
        "|model_loader_extra_config|.*generation_config|spec_(method|model|tokens)",
        _MODEL,
    ),
    Rule("hf_overrides", "It is applied before scaling down"),
    Rule("lora_modules|default_mm_loras", "Random adapters are used"),
    Rule("|".join(PARSERS), "Only the test model has a tokenizer", False),
    Rule("max_logprobs|logprobs_mode", "Raw logprobs are compared"),
    Rule(
        "max_model_len|max_num_batched_tokens|max_num_seqs|long_prefill_token_threshold"
        "|kv_cache_memory_bytes|gpu_memory_utilization|kv_offloading_size|compilation_config",
        _CAPACITY,
        False,
    ),
    Rule("num_gpu_blocks_override|max_num_scheduled_tokens|.*cudagraph_capture_sizes?", _CAPACITY),
    Rule("(tensor|data|pipeline)_parallel_size|api_server_count", _RANKS, False),
    Rule(
        "nnodes|node_rank|headless|device_ids|numa_bind.*"
        "|data_parallel_(size_local|rank|start_rank|.*_lb)",
        _RANKS,
    ),
    Rule("host|port|served_model_name", _ADDRESS, False),
    Rule(
        ".*_(port|addr|address|endpoint)|uds|root_path|api_key|ssl_.*|enable_ssl_refresh"
        "|tool_server|collect_detailed_traces|.*_events_config",
        _ADDRESS,
    ),
    Rule("kv_transfer_config", _FILES, False),
    Rule("download_dir|profiler_config|.*_save_path", _FILES),
)
_SCALED_MODEL_NEEDS_IT = "The small model needs it"
_CANNOT_RUN: dict[str, tuple[tuple[object, ...], str]] = {
    **{name: entry for name, entry in UNSUPPORTED_PARALLELISM.items() if name != "nnodes"},
    "grpc": ((False,), "the gRPC server"),
    "ec_transfer_config": ((None,), "an encoder cache connector"),
    "weight_transfer_config": ((None,), "weight transfer"),
}
"""Features that could change the saved states and cannot run, with their values when off."""
_CANNOT_RUN_VARIABLES = {
    "VLLM_USE_RUST_FRONTEND": "the Rust frontend",
    "VLLM_ROCM_.*": "an AMD GPU",
    "VLLM_KIMI_K3_AUX_ATTN_RES_STREAM": "saving Kimi K3's mixed residual stream",
}
_ADDRESS_VARIABLE = re.compile(r".*(_IP|_HOST|_PORT|_ADDR|_ENDPOINT|_IFNAME)|VLLM_API_KEY")


def flag_for(name: str) -> str:
    return "MODEL" if name == "model_tag" else "--" + name.replace("_", "-")


def rule_for(name: str) -> Rule | None:
    return next((rule for rule in RULES if re.fullmatch(rule.pattern, name)), None)


def cannot_run(given: dict[str, Any]) -> dict[str, str]:
    """Return the arguments that turn on a feature which cannot run, each with a phrase for it."""
    return {
        name: f"{feature} ({flag_for(name)} {given[name]})"
        for name, (off, feature) in _CANNOT_RUN.items()
        if given.get(name, off[0]) not in off
    }


def left_out(given: dict[str, Any]) -> list[str]:
    """Return the names of the user's arguments that are reset to vLLM's defaults."""
    reset = [name for name in given if (rule := rule_for(name)) and rule.is_left_out]
    return sorted({*reset, *cannot_run(given)})


def _shown(value: Any) -> str:
    return (
        "not set" if value in (None, {}) else value if isinstance(value, str) else json.dumps(value)
    )


def _differing_parts(name: str, theirs: Any, ours: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield (dotted name, user's value, test's value) for each entry in which two values differ."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in theirs | ours:
            yield from _differing_parts(f"{name}.{key}", theirs.get(key), ours.get(key))
    elif theirs != ours:
        yield name, theirs, ours


def described(differences: dict[str, list[Any]], given: dict[str, Any]) -> list[ChangedArgument]:
    """Add a reason to each [user's value, test's value] pair that the server reported."""
    unable, rows = cannot_run(given), []
    for name, pair in differences.items():
        reason = rule.reason if (rule := rule_for(name)) else _SCALED_MODEL_NEEDS_IT
        reason = "ehs-repro cannot run this" if name in unable else reason
        rows += [
            ChangedArgument(part, _shown(theirs), _shown(ours), reason)
            for part, theirs, ours in _differing_parts(flag_for(name), *pair)
        ]
    return sorted(rows, key=lambda row: row.reason)


@dataclass(frozen=True)
class Variables:
    """The pasted environment variables, split into those that vLLM gets and those left out."""

    passed: dict[str, str]
    changes: list[ChangedArgument]
    not_run: list[str]
    """Phrases for the variables that could change the saved states and are left out."""


def sort_variables(pasted: dict[str, str]) -> Variables:
    """Leave out the variables that select devices, addresses or folders, or that ehs-repro sets."""
    reason = "The test sets its own"
    ours = [n for n in pasted if is_set_by_ehs_repro(n) or _ADDRESS_VARIABLE.fullmatch(n)]
    unable = {
        name: f"{feature} ({name})"
        for name, value in pasted.items()
        for pattern, feature in _CANNOT_RUN_VARIABLES.items()
        if value != "0" and re.fullmatch(pattern, name)
    }
    ours += [name for name in unable if name not in ours]
    return Variables(
        {name: value for name, value in pasted.items() if name not in ours},
        [ChangedArgument(name, pasted[name], "not passed on", reason) for name in ours],
        [*unable.values()],
    )


def without_effect(given: dict[str, Any]) -> list[str]:
    """Return the user's flags that only say where the server listens or keeps its files."""
    rules = {name: rule_for(name) for name in given if name != "kv_transfer_config"}
    return [
        flag_for(name) for name, rule in rules.items() if rule and rule.reason in (_ADDRESS, _FILES)
    ]
