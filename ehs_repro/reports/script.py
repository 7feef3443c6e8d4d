"""A failure as a script that needs only vLLM and a GPU, with a small seeded model."""

import ast
import json
import pprint
from pathlib import Path
from typing import Any

from ..cases import Case
from ..formats.protocol import ENGINE_FILE, MODEL_FILE, PROMPTS_FILE
from ..results import Result

_PARTS = Path(__file__).with_name("script_parts")
_OUR_OWN = ("model", "load_format", "disable_log_stats", "mamba_ssm_cache_dtype")
# In place of a weightless model. Its rows have the same size, so its cache has the same shape.
_LLAMA = {
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
}


def why_no_script(case: Case, result: Result) -> str | None:
    if case.drafts:
        return "it takes a drafter"
    if not case.extracts or case.model == "hybrid" or case.expect_refusal:
        return "it is not a wrong file that a small real model would save too"
    if case.races or case.storage or case.patches:
        return "it takes the race checker, a failing disk or a patch to show it"
    if case.soak or case.used_cache or case.high_token_ids:
        return "it takes a soak, a used cache or a large vocabulary"
    if result.reference == "vllm" or result.quantization:
        return "it takes a checkpoint that Transformers cannot write"
    if any(request.image for request in case.requests):
        return "it takes an image"
    return None


def _requests(case: Case, prompts: list[list[int]]) -> dict[str, dict[str, Any]]:
    requests: dict[str, dict[str, Any]] = {}
    in_the_prompt = {"prompt_len", "shares_prefix", "repeats", "include_output_tokens"}
    for index, (request, prompt) in enumerate(zip(case.requests, prompts, strict=True)):
        if request.with_previous:
            [*requests.values()][-1]["prompts"].append(prompt)
            continue
        fields = request.model_dump(exclude_defaults=True, exclude=in_the_prompt)
        if request.include_output_tokens:
            fields["kv_transfer_params"] = {"include_output_tokens": True}
        requests[f"r{index}"] = fields | (
            {"prompts": [prompt]} if case.uses_server else {"prompt": prompt}
        )
    return requests


def _part(name: str) -> tuple[list[str], str]:
    """Its imports, less those of other parts, and the code below them."""
    source = (_PARTS / f"{name}.py").read_text("utf-8")
    imports = [n for n in ast.parse(source).body if isinstance(n, (ast.Import, ast.ImportFrom))]
    code = "\n".join(source.splitlines()[imports[-1].end_lineno :]).strip()
    return [ast.unparse(node) for node in imports if not getattr(node, "level", 0)], code


def standalone_script(case: Case, folder: Path, steps: int) -> str:
    """`folder` is that of the case's run."""
    engine, prompts = (
        json.loads((folder / name).read_bytes()) for name in (ENGINE_FILE, PROMPTS_FILE)
    )
    engine = {name: value for name, value in engine.items() if name not in _OUR_OWN}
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
    head = "\n".join([*imports, "", *literals])
    return "\n\n\n".join([head, *(code for _, code in parts)]) + "\n"
