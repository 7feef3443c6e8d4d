"""Downloads the tests of the installed vLLM release, and runs them under `ehs-repro exec`."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ehs_repro.installations import index
from ehs_repro.system.files import cache_root

FOLDERS = ("tests/v1/worker", "tests/v1/cudagraph", "tests/v1/spec_decode")
# Many tests name these models but read only their configs, so vLLM gets a folder of each name,
# which it prefers to the Hub. Fields that are not given here have Transformers' default values.
_CONFIGS = {
    "facebook/opt-125m": {
        "model_type": "opt",
        "architectures": ["OPTForCausalLM"],
        "dtype": "float16",
    },
    "Qwen/Qwen3-0.6B": {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "dtype": "bfloat16",
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_hidden_layers": 28,
    },
}


def downloaded_tests() -> Path:
    """Return the folder of vLLM's unpacked source distribution, downloading it if necessary.

    Its `vllm` folder is deleted, because the tests would import that instead of the installed
    wheel.
    """
    release = version("vllm")
    root = cache_root() / "upstream" / release
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        finder = index.finder(no_binary=("vllm",))
        found = finder.find_best_match(f"vllm=={release}").best
        if found is None:
            sys.exit(f"error: the package index has no source distribution of vLLM {release}.")
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            source = finder.download_and_unpack(found.link, Path(scratch, "source"))
            shutil.rmtree(source / "vllm")
            source.rename(root)
    for name, config in _CONFIGS.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name / "config.json").write_text(json.dumps(config))
    return root


def run_tests(
    chosen: Sequence[str], *options: object, only: Sequence[str] = ()
) -> list[dict[str, str]]:
    """Run the chosen test files and folders, and return each test's id, outcome and reason.

    `options` are passed to `ehs-repro exec`. If `only` is not empty, only the tests with those ids
    are run.
    """
    root = downloaded_tests()
    if missing := [path for path in chosen if not (root / path).exists()]:
        sys.exit(f"error: vLLM's source distribution has no {missing[0]}.")
    outcomes_path = root / "outcomes.jsonl"
    outcomes_path.write_text("")
    outcomes_path.with_name("only.json").write_text(json.dumps(only))
    with tempfile.TemporaryDirectory() as empty_hf_home:
        offline = ["--env", "HF_HUB_OFFLINE=1", "--env", f"HF_HOME={empty_hf_home}"]
        # Show only one GPU, because some tests would otherwise use two in one process.
        offline += ["--env", "CUDA_VISIBLE_DEVICES=0"]
        script = [Path(__file__).with_name("run_files.py"), outcomes_path, *chosen]
        command = [sys.executable, "-m", "ehs_repro", "exec", *options, *offline, "--", *script]
        subprocess.run([*map(str, command)], cwd=root, check=True)
    lines = outcomes_path.read_text().splitlines()
    return [*{test["id"]: test for test in map(json.loads, lines)}.values()]
