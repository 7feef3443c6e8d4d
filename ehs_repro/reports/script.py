"""Turns a failed case into a standalone script that needs only vLLM and a GPU.

The script is assembled from the files in `script_parts`, and uses a small model with seeded random
weights.
"""

import ast
import json
import pprint
from pathlib import Path
from typing import Any

from ..cases import Case
from ..formats.protocol import ENGINE_FILE, MODEL_FILE, PROMPTS_FILE
from ..results import Result

_PARTS = Path(__file__).with_name("script_parts")
_SCRIPT_DOCSTRING = '''"""Check the hidden states that vLLM saves against Transformers.

Builds a small random model (class REFERENCE, config CONFIG), starts vLLM with the arguments in
ENGINE, sends REQUESTS, and compares the saved LAYERS. Exits 1 if any saved file is wrong.
"""
'''
_HARNESS_ARGUMENTS = ("model", "load_format", "disable_log_stats", "mamba_ssm_cache_dtype")
"""Engine arguments that are specific to the harness's run, and are left out of the script."""
_UNCHECKED_KINDS = ("bad-metadata", "bad-schedule", "leak", "wrong-stop")
# The script uses this Llama config in place of the harness's weightless test models. Its rows have
# the same size, so the cache has the same shape.
_LLAMA = {
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
}


def why_no_script(case: Case, result: Result) -> str | None:
    """Return why no standalone script can reproduce this failure, or None if one can.

    The text completes the sentence "There is no standalone script, because ...".
    """
    obstacles = {
        "the failure needs a drafter model": case.drafts,
        "the case saves no hidden states for a script to check": not case.extracts,
        "the case uses a hybrid test model that only ehs-repro has": case.model == "hybrid",
        "the case tests whether vLLM rejects its settings, not what it saves": case.expect_refusal,
        "the case uses ehs-repro's checker for races between CUDA streams": case.races,
        "the failure is in vLLM's internal state or its stop reasons, which a script ignores": (
            result.findings and all(f.kind in _UNCHECKED_KINDS for f in result.findings)
        ),
        "the case needs ehs-repro to simulate a disk failure": case.storage,
        "the case runs a MultiConnector, which a script does not configure": case.connector,
        "the case has `vllm serve` arguments of its own": case.serve,
        "the case changes vLLM with a patch": case.patches,
        "the case needs a long run in which ehs-repro looks for leaks": case.soak,
        "the case needs ehs-repro to shuffle the cache's free blocks": case.used_cache,
        "the case needs ehs-repro's test model with a large vocabulary": case.high_token_ids,
        "a script takes its expected states from Transformers, but this run took them from vLLM": (
            result.reference == "vllm"
        ),
        "the failure needs quantized weights, which a script cannot build": result.quantization,
        "the failure needs an image input": any(request.image for request in case.requests),
        "the failure needs a LoRA adapter": any(request.adapter for request in case.requests),
        "the failure needs request options that a script does not send": any(
            request.sampling
            or request.id_positions
            or request.cache_salt
            or request.priority
            or request.forbidden_path
            or request.skip_reading_prefix_cache
            for request in case.requests
        ),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _requests(case: Case, prompts: list[list[int]]) -> dict[str, dict[str, Any]]:
    """Return the script's REQUESTS: each request's options and prompt token ids, by name."""
    requests: dict[str, dict[str, Any]] = {}
    handled_separately = {"prompt_len", "shares_prefix", "repeats", "include_output_tokens"}
    for index, (request, prompt) in enumerate(zip(case.requests, prompts, strict=True)):
        if request.with_previous:
            [*requests.values()][-1]["prompts"].append(prompt)
            continue
        fields = request.model_dump(exclude_defaults=True, exclude=handled_separately)
        if request.include_output_tokens:
            fields["kv_transfer_params"] = {"include_output_tokens": True}
        requests[f"r{index}"] = fields | (
            {"prompts": [prompt]} if case.uses_server else {"prompt": prompt}
        )
    return requests


def _part(name: str) -> tuple[list[str], str]:
    """Return the import lines of a file in `script_parts`, and the code below them.

    Relative imports are dropped, because all parts end up in one file.
    """
    source = (_PARTS / f"{name}.py").read_text("utf-8")
    imports = [n for n in ast.parse(source).body if isinstance(n, (ast.Import, ast.ImportFrom))]
    code = "\n".join(source.splitlines()[imports[-1].end_lineno :]).strip()
    return [ast.unparse(node) for node in imports if not getattr(node, "level", 0)], code


def standalone_script(case: Case, folder: Path, steps: int) -> str:
    """Return the source of a script that runs this case without ehs-repro.

    `folder` is the folder of the failed run, which holds its engine arguments and prompts. `steps`
    is the number of engine steps that the run took.
    """
    engine, prompts = (
        json.loads((folder / name).read_bytes()) for name in (ENGINE_FILE, PROMPTS_FILE)
    )
    engine = {name: value for name, value in engine.items() if name not in _HARNESS_ARGUMENTS}
    engine["kv_transfer_config"].pop("kv_connector_extra_config")
    reference, config = "LlamaForCausalLM", _LLAMA | {"num_hidden_layers": case.num_layers}
    if case.has_architecture:
        reference, config = json.loads((folder / MODEL_FILE).read_bytes())
    variables = {"VLLM_USE_V2_MODEL_RUNNER": str(int(case.runner == "v2"))} if case.runner else {}
    if not case.uses_server:
        variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    settings = {
        "REFERENCE": reference,
        "CONFIG": config,
        "ENGINE": engine,
        "VARIABLES": variables,
        "REQUESTS": _requests(case, prompts),
        "LAYERS": case.layers,
        "STEPS": steps + 8,
    }
    literals = [
        f"{name} = {pprint.pformat(value, width=100, compact=True, sort_dicts=False)}"
        for name, value in settings.items()
    ]
    parts = [*map(_part, ("sampling", "server" if case.uses_server else "offline", "main"))]
    imports = sorted({line for lines, _ in parts for line in lines}, key=lambda s: (s[0] == "f", s))
    head = "\n".join([_SCRIPT_DOCSTRING, *imports, "", *literals])
    return "\n\n\n".join([head, *(code for _, code in parts)]) + "\n"
