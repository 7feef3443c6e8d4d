"""`canary` on servers that have a recorded bug or a planted fault, beyond those of the tests."""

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

_USUAL = "--enforce-eager --max-model-len 300 --kv-cache-memory-bytes 32000000 --max-num-seqs 16"
_CHUNKED = "--enable-chunked-prefill --max-num-batched-tokens 20"
_GRAPHS = """--no-enforce-eager --compilation-config '{"cudagraph_capture_sizes": [8, 48]}'"""
_GLM, _TWO_RANKS = "GlmMoeDsaForCausalLM", "--tensor-parallel-size 2"
_V41 = "DeepseekV41ForCausalLM"
_FULL_DISK = SCRIPTS / "disk_fills_up.py"
_FOUR_BLOCKS = "--max-model-len 49 --num-gpu-blocks-override 5"
_HYBRID = "Qwen3NextForCausalLM"
_DOCLING = "GraniteDoclingForConditionalGeneration"
_FOR_V41 = "--block-size 64 --language-model-only --attention-backend FLASHMLA_SPARSE_DSV41"


@dataclass(frozen=True)
class Trial:
    fault: str
    scenario: str
    release: str = ""
    """The newest, if empty."""
    model: str = "LlamaForCausalLM"
    ids: str = "1,2,4"
    flags: str = ""
    patches: tuple[str | Path, ...] = ()
    card: str = "l40s"


_TRIALS = [
    Trial("sparse-partial-sum", "columns", model=_GLM, ids="1,2,3", flags=_TWO_RANKS, card="h100"),
    Trial("sparse-embedding-overwritten", "columns", model=_GLM, ids="0,2", card="h100"),
    Trial("kimi-embedding-overwritten", "columns", model="KimiLinearForCausalLM", ids="0,2"),
    Trial("v41-rows-skipped", "crowd", model=_V41, ids="1,3,4", flags=_FOR_V41, card="h100"),
    Trial(
        "embeddings-move",
        "lengths",
        model=_DOCLING,
        ids="1,2,3",
        flags=f"--language-model-only {_GRAPHS}",
    ),
    Trial("uncomputed-rows-saved", "early-disconnect", flags=_CHUNKED),
    Trial("unwritten-file-named", "crowd", patches=(_FULL_DISK,)),
    Trial("keep-lock-on-error", "crowd", patches=(_FULL_DISK, "keep-lock-on-error")),
    Trial("leave-empty-file", "crowd", patches=(_FULL_DISK, "leave-empty-file")),
    Trial("own-shard-twice", "lengths", flags=_TWO_RANKS, patches=("own-shard-twice",)),
    Trial("padding-write", "lengths", "0.22.0", flags=f"{_GRAPHS} {_FOUR_BLOCKS}"),
    Trial("hash-block-alone", "repeated-block", patches=("hash-block-alone",)),
    Trial("lose-all-reduce", "columns", flags=_TWO_RANKS, patches=("lose-all-reduce",)),
    Trial(
        "stale-dummy-slots",
        "replicas",
        model="Qwen3MoeForCausalLM",  # Only with experts do idle ranks run dummy batches.
        flags=f"--data-parallel-size 2 --no-async-scheduling {_GRAPHS}",
        patches=("stale-dummy-slots",),
    ),
    Trial("deepseek-final-state-missing", "columns", "0.22.0", "DeepseekV3ForCausalLM", "1,4"),
    Trial("unchecked-layer-ids", "crowd", "0.22.0", ids="2,25"),
    Trial("embeddings-kill-v1", "prompt-embeds", "0.22.0", flags="--enable-prompt-embeds"),
    Trial("last-chunk-unsaved", "crowd", "0.19.1", flags=_CHUNKED),
    Trial("draft-shape", "streaming", "0.19.1", flags="--no-async-scheduling"),
    Trial(
        "engine-block-size",
        "lengths",
        "0.24.0",
        _HYBRID,
        flags="--distributed-executor-backend mp --no-enable-prefix-caching",
    ),
    Trial("one-token-state", "lengths", "0.24.0", _HYBRID, flags="--no-enable-prefix-caching"),
    Trial("abort-before-schedule", "early-disconnect", "0.26.0", flags=_CHUNKED),
    Trial(
        "last-row-unwritten",
        "length-limit",
        "0.26.0",
        flags="--max-model-len 50 --no-async-scheduling",
    ),
    Trial("hybrid-state-index", "prefix-hit", "0.31.0", _HYBRID, flags="--enable-prefix-caching"),
]


def _save_config_alone(folder: Path) -> list[object]:
    """Transformers cannot write this model's weights, so vLLM draws them."""
    from ehs_repro.worker.models.architectures.checkpoint import Checkpoint
    from ehs_repro.worker.models.architectures.model_spec import model_spec_for

    folder.mkdir(parents=True)
    Checkpoint(model_spec_for(_V41, None, False)).save(folder)
    save_tokenizer_of_bytes(folder)
    return [folder, "--dtype", "bfloat16", "--load-format", "dummy", "--tokenizer-mode", "hf"]


def _row(trial: Trial, scratch: Path) -> list[str]:
    folder = scratch / "model"
    model = _save_config_alone(folder) if trial.model == _V41 else save_model(trial.model, folder)
    if trial.model == _DOCLING:  # With a tokenizer, vLLM builds its whole processor.
        processor = {"image_processor_type": "GraniteDoclingImageProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    options = ["--card", trial.card, *(["--vllm", trial.release] if trial.release else [])]
    options += [word for patch in trial.patches for word in ("--patch", patch)]
    whole = "--no-enable-chunked-prefill" if trial.release == OLD else ""
    flags, ids = shlex.split(f"{_USUAL} {whole} {trial.flags}"), [*map(int, trial.ids.split(","))]
    weights = ["--weights", model[0], "--layers", trial.ids] * (trial.scenario == "columns")
    with serving(scratch, ids, *model, *flags, options=options) as served:
        only = ("--only", trial.scenario, "--risky", "--timeout", 60)
        ran = report("canary", served.url, *only, *weights, status=(0, 1, 3))
    (result,) = ran["results"]
    named = sorted({each["bug"] for each in result["findings"] if each["bug"]})
    said = result["reason"] or " ".join(result["notes"])
    return [ran["release"], trial.scenario, result["verdict"], ", ".join(named), said]


def measure(scratch: Path) -> Rows:
    """FAULTS in the environment chooses some of them, by name."""
    yield ["Fault", "vLLM", "Scenario", "Verdict", "Named", "Reason"]
    chosen = os.environ.get("FAULTS", "").split()
    for trial in _TRIALS:
        if trial.fault in chosen or not chosen:
            yield [trial.fault, *_row(trial, scratch / trial.fault)]
