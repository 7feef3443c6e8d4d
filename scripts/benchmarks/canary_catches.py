"""Runs `ehs-repro canary` against servers that have a known vLLM bug or an injected fault.

The faults here are in addition to those that the test suite covers.
"""

import json
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from .canary import save_model
from .timing import OLD, ROOT, Rows, report

sys.path.append(str(ROOT))
from tests.helpers import SCRIPTS
from tests.servers import save_tokenizer_of_bytes, serving

_COMMON_FLAGS = (
    "--enforce-eager --max-model-len 300 --kv-cache-memory-bytes 32000000 --max-num-seqs 16"
)
_CHUNKED = "--enable-chunked-prefill --max-num-batched-tokens 20"
_GRAPHS = """--no-enforce-eager --compilation-config '{"cudagraph_capture_sizes": [8, 48]}'"""
_GLM, _TWO_RANKS = "GlmMoeDsaForCausalLM", "--tensor-parallel-size 2"
_V41 = "DeepseekV41ForCausalLM"
_FULL_DISK = SCRIPTS / "disk_fills_up.py"
_FOUR_BLOCKS = "--max-model-len 49 --num-gpu-blocks-override 5"
_HYBRID = "Qwen3NextForCausalLM"
_DOCLING = "GraniteDoclingForConditionalGeneration"
_V41_FLAGS = "--block-size 64 --language-model-only --attention-backend FLASHMLA_SPARSE_DSV41"


@dataclass(frozen=True)
class FaultyServer:
    """A vLLM server configuration that has one fault for `canary` to detect."""

    fault: str
    """The name of the known vLLM bug or of the injected fault."""
    scenario: str
    """The `canary` scenario that should detect the fault."""
    release: str = ""
    """The vLLM release. An empty string means the newest tested release."""
    model: str = "LlamaForCausalLM"
    ids: str = "1,2,4"
    """The layer ids to extract, separated by commas."""
    flags: str = ""
    """Further `vllm serve` arguments."""
    patches: tuple[str | Path, ...] = ()
    gpu_model: str = "l40s"


_SERVERS = [
    FaultyServer(
        "sparse-partial-sum", "columns", model=_GLM, ids="1,2,3", flags=_TWO_RANKS, gpu_model="h100"
    ),
    FaultyServer(
        "sparse-embedding-overwritten", "columns", model=_GLM, ids="0,2", gpu_model="h100"
    ),
    FaultyServer("kimi-embedding-overwritten", "columns", model="KimiLinearForCausalLM", ids="0,2"),
    FaultyServer(
        "v41-rows-skipped", "crowd", model=_V41, ids="1,3,4", flags=_V41_FLAGS, gpu_model="h100"
    ),
    FaultyServer(
        "embeddings-move",
        "lengths",
        model=_DOCLING,
        ids="1,2,3",
        flags=f"--language-model-only {_GRAPHS}",
    ),
    FaultyServer("uncomputed-rows-saved", "early-disconnect", flags=_CHUNKED),
    FaultyServer("unwritten-file-named", "crowd", patches=(_FULL_DISK,)),
    FaultyServer("keep-lock-on-error", "crowd", patches=(_FULL_DISK, "keep-lock-on-error")),
    FaultyServer("leave-empty-file", "crowd", patches=(_FULL_DISK, "leave-empty-file")),
    FaultyServer("own-shard-twice", "lengths", flags=_TWO_RANKS, patches=("own-shard-twice",)),
    FaultyServer("padding-write", "lengths", "0.22.0", flags=f"{_GRAPHS} {_FOUR_BLOCKS}"),
    FaultyServer("hash-block-alone", "repeated-block", patches=("hash-block-alone",)),
    FaultyServer("lose-all-reduce", "columns", flags=_TWO_RANKS, patches=("lose-all-reduce",)),
    FaultyServer(
        "stale-dummy-slots",
        "replicas",
        model="Qwen3MoeForCausalLM",  # Idle ranks run dummy batches only in an MoE model.
        flags=f"--data-parallel-size 2 --no-async-scheduling {_GRAPHS}",
        patches=("stale-dummy-slots",),
    ),
    FaultyServer(
        "deepseek-final-state-missing", "columns", "0.22.0", "DeepseekV3ForCausalLM", "1,4"
    ),
    FaultyServer("unchecked-layer-ids", "crowd", "0.22.0", ids="2,25"),
    FaultyServer("embeddings-kill-v1", "prompt-embeds", "0.22.0", flags="--enable-prompt-embeds"),
    FaultyServer("last-chunk-unsaved", "crowd", "0.19.1", flags=_CHUNKED),
    FaultyServer("draft-shape", "streaming", "0.19.1", flags="--no-async-scheduling"),
    FaultyServer(
        "engine-block-size",
        "lengths",
        "0.24.0",
        _HYBRID,
        flags="--distributed-executor-backend mp --no-enable-prefix-caching",
    ),
    FaultyServer(
        "one-token-state", "lengths", "0.24.0", _HYBRID, flags="--no-enable-prefix-caching"
    ),
    FaultyServer("abort-before-schedule", "early-disconnect", "0.26.0", flags=_CHUNKED),
    FaultyServer(
        "last-row-unwritten",
        "length-limit",
        "0.26.0",
        flags="--max-model-len 50 --no-async-scheduling",
    ),
    FaultyServer(
        "hybrid-state-index", "prefix-hit", "0.31.0", _HYBRID, flags="--enable-prefix-caching"
    ),
]


def _save_v41_without_weights(folder: Path) -> list[object]:
    """Save a DeepSeek V4.1 config and tokenizer, and return the `vllm serve` arguments for them.

    Transformers cannot write this model's weights, so vLLM initializes them randomly.
    """
    from ehs_repro.worker.models.architectures.checkpoint import Checkpoint
    from ehs_repro.worker.models.architectures.model_spec import model_spec_for

    folder.mkdir(parents=True)
    Checkpoint(model_spec_for(_V41, None, False)).save(folder)
    save_tokenizer_of_bytes(folder)
    return [folder, "--dtype", "bfloat16", "--load-format", "dummy", "--tokenizer-mode", "hf"]


def _run_canary(server: FaultyServer, scratch: Path) -> list[str]:
    """Start the server, run its `canary` scenario, and return the table cells for the result."""
    folder = scratch / "model"
    model = (
        _save_v41_without_weights(folder)
        if server.model == _V41
        else save_model(server.model, folder)
    )
    if server.model == _DOCLING:
        # When the model has a tokenizer, vLLM builds its image processor too, and needs this file.
        processor = {"image_processor_type": "GraniteDoclingImageProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    options = ["--card", server.gpu_model, *(["--vllm", server.release] if server.release else [])]
    options += [word for patch in server.patches for word in ("--patch", patch)]
    no_chunking = "--no-enable-chunked-prefill" if server.release == OLD else ""
    flags, ids = (
        shlex.split(f"{_COMMON_FLAGS} {no_chunking} {server.flags}"),
        [*map(int, server.ids.split(","))],
    )
    weights = ["--weights", model[0], "--layers", server.ids] * (server.scenario == "columns")
    with serving(scratch, ids, *model, *flags, options=options) as served:
        only = ("--only", server.scenario, "--risky", "--timeout", 60)
        summary = report("canary", served.url, *only, *weights, status=(0, 1, 3))
    (result,) = summary["results"]
    bugs = sorted({each["bug"] for each in result["findings"] if each["bug"]})
    reason = result["reason"] or " ".join(result["notes"])
    return [summary["release"], server.scenario, result["verdict"], ", ".join(bugs), reason]


def measure(scratch: Path) -> Rows:
    """Report the verdict of `canary` on each faulty server.

    To run only some faults, list their names in the environment variable FAULTS.
    """
    yield ["Fault", "vLLM", "Scenario", "Verdict", "Bugs identified", "Reason"]
    chosen = os.environ.get("FAULTS", "").split()
    for server in _SERVERS:
        if server.fault in chosen or not chosen:
            yield [server.fault, *_run_canary(server, scratch / server.fault)]
