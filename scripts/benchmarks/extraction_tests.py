"""Runs vLLM's own extraction tests under `pytest --virtual-gpu`, to compare them with the gate.

The tests name models on the Hub. Each name is given a folder with a small model of the same
architecture, which vLLM prefers to the Hub.
"""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil
from upstream.running import downloaded_tests

from ehs_repro.installations import Installation
from ehs_repro.worker.models.tokenizer import make_tokenizer

from .timing import ROOT

_FILES = (
    "tests/v1/kv_connector/unit/test_hidden_states_connector.py",
    "tests/v1/spec_decode/test_extract_hidden_states.py",
    "tests/v1/worker/test_gpu_extract_hidden_states_speculator.py",
    "tests/v1/kv_connector/extract_hidden_states_integration/test_extraction.py",
)
_LEFT_OUT = "vision_language_model"  # These download images.
_TIMEOUT = 600
_SMALL: dict[str, Any] = {
    "vocab_size": 256,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "dtype": "bfloat16",
    "eos_token_id": 2,
}
_AS_ASSERTED = {"hidden_size": 1024, "num_hidden_layers": 18}
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "TinyLlama/TinyLlama-1.1B-Chat-v1.0": ("llama", {"hidden_size": 128, "num_hidden_layers": 6}),
    "meta-llama/Llama-3.2-1B-Instruct": ("llama", {"hidden_size": 128, "num_hidden_layers": 2}),
    "Qwen/Qwen3-0.6B": ("qwen3", _AS_ASSERTED),
    "Qwen/Qwen3.5-0.8B": (
        "qwen3_5_text",
        _AS_ASSERTED | {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
    ),
}
_CONFTEST = """
import sys
from upstream.run_files import stay_on_loopback
sys.addaudithook(stay_on_loopback)
"""


def prepare(folder: Path) -> None:
    """Put vLLM's tests, and the models that they name, in `folder`."""
    import transformers

    folder.mkdir()
    (folder / "tests").symlink_to(downloaded_tests() / "tests")
    (folder / "conftest.py").write_text(_CONFTEST)
    for name, (model_type, sizes) in _MODELS.items():
        config = transformers.AutoConfig.for_model(model_type, **_SMALL, **sizes)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        make_tokenizer(config.vocab_size, {}).save_pretrained(folder / name)
    # One test reads this with Llama's tokenizer class, and needs "word" to be a single token.
    pieces = ["<unk>", "<s>", "</s>", *"▁word", "▁w", "▁wo", "▁wor", "▁word"]
    transformers.LlamaTokenizer(
        vocab={piece: token for token, piece in enumerate(pieces)},
        merges=[("▁", "w"), ("▁w", "o"), ("▁wo", "r"), ("▁wor", "d")],
    ).save_pretrained(folder / next(iter(_MODELS)))


def run(vllm: Installation, folder: Path) -> tuple[bool, str]:
    """Run the tests until one fails. Return whether all passed, and the failure or the totals."""
    paths = filter(None, (vllm.overlay, ROOT / "scripts", os.environ.get("PYTHONPATH")))
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    pytest = [sys.executable, "-m", "pytest", "--virtual-gpu", "-x", "-pno:cacheprovider"]
    with subprocess.Popen(
        [*pytest, "-k", f"not {_LEFT_OUT}", *_FILES],
        cwd=folder,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as tests:
        try:
            output, _ = tests.communicate(timeout=_TIMEOUT)
        except subprocess.TimeoutExpired:
            # vLLM's tests put their engines in new process groups, so each is killed by its id.
            for process in [*psutil.Process(tests.pid).children(recursive=True), tests]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return False, "No result in time"
    summary = re.findall(r"(?m)^(?:FAILED|ERROR) \S+|\d+ passed(?!.*failed)", output)
    return tests.returncode == 0, [*summary, "No result"][0]
