"""Runs `ehs-repro check` on `vllm serve` commands from other projects' documentation.

The commands and the configs are other people's files, so they are read from checkouts:

- DOCS lists folders, such as checkouts of vllm-project/recipes, speculators and TorchSpec.
  TorchSpec starts vLLM from Python, so its training configs are converted to commands.
- CONFIGS names a folder with files such as `Qwen--Qwen3-8B_config.json`, as in
  ai-dynamo/aiconfigurator. A command whose model has no config there is left out.
- COUNT is the number of commands to draw (default 50), and SEED selects them (default 0).
- OPTIONS holds further options for `check`, and ANSWERS names a JSON file from which to resume.
"""

import itertools
import json
import os
import random
import re
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ehs_repro.catalog.architectures import depth_in, read_config
from ehs_repro.check.command_line import extraction_flags, launcher_default_ids
from ehs_repro.worker.compat.server import command_line

from .timing import Rows, report

_COMMAND = re.compile(
    r"^[ \t]*((?:\w+=\S+[ \t\\\n]+)*(?:vllm serve|python3? scripts/launch_vllm\.py)"
    r"(?:\\\n|[^\n])+)",
    re.MULTILINE,
)
_NEEDS_A_SHELL = re.compile(r"[$<>`]|\.\.\.")
_FOR_AMD = re.compile("ROCM|HIP_|flydsl")
_SPECULATION = re.compile(r"--(speculative[-_]config|spec-)")


def _torchspec_command(config: dict[str, Any]) -> list[str]:
    """Return a command with the engine settings that TorchSpec derives from a training config."""
    own = config["inference"]["vllm"]
    settings = {
        "model": config["model"]["target_model_path"],
        "tensor_parallel_size": own["tp_size"],
        "distributed_executor_backend": "mp",
        "disable_custom_all_reduce": True,
        "enable_prefix_caching": False,
        "max_model_len": config["training"]["max_seq_length"],
        "max_num_seqs": config["inference"]["inference_batch_size"],
        "compilation_config": {"cudagraph_mode": "NONE"},
    }
    return ["vllm", *command_line(settings | own.get("extra_args", {}))]


def _commands(folder: Path) -> Iterator[list[str]]:
    """Yield the words of each command that has no placeholder or shell variable.

    Commands for AMD GPUs are left out, because the virtual GPU is an NVIDIA one.
    """
    files = sorted(folder.rglob("*"))
    for file in (
        each for each in files if each.suffix in (".md", ".sh", ".yaml") and each.is_file()
    ):
        content = file.read_text("utf-8", "replace")
        if file.suffix == ".yaml" and "inference_engine_type: vllm" in content:
            yield _torchspec_command(yaml.safe_load(content))
        for text in _COMMAND.findall(content):
            if not (_NEEDS_A_SHELL.search(text) or _FOR_AMD.search(text)):
                try:
                    yield shlex.split(text.replace("\\\n", " ").rstrip(" &"), comments=True)
                except ValueError:
                    continue


def _with_extraction(words: list[str], configs: Path, scratch: Path) -> list[str] | None:
    """Return the command with a local model and with extraction, or None if it cannot have them."""
    files = [configs / f"{word.replace('/', '--'):.200}_config.json" for word in words]
    at = next((at for at, file in enumerate(files) if file.is_file()), None)
    if at is None or any(map(_SPECULATION.match, words)):
        return None
    (folder := scratch / words[at]).mkdir(parents=True, exist_ok=True)
    config = read_config(shutil.copyfile(files[at], folder / "config.json"))
    local = [*words[:at], str(folder), *words[at + 1 :]]
    has_launcher = any("launch_vllm" in word for word in words)
    ids = launcher_default_ids(depth_in(config) or 4)
    return local if has_launcher else local + extraction_flags(ids, "states")


def _usable(folder: str, scratch: Path) -> list[tuple[str, list[str]]]:
    """Return each distinct command in the folder, as text and as words to run, in random order."""
    commands = {shlex.join(words): words for words in _commands(Path(folder))}
    usable = [
        (text, local)
        for text, words in commands.items()
        if (local := _with_extraction(words, Path(os.environ["CONFIGS"]), scratch))
    ]
    random.Random(os.environ.get("SEED", "0")).shuffle(usable)
    return usable


def measure(scratch: Path) -> Rows:
    """Report the answer and the time of `check` for each command, and then the count of answers."""
    by_folder = [_usable(folder, scratch) for folder in os.environ["DOCS"].split()]
    # Take the folders in turn, so that a small one is represented too.
    usable = [*filter(None, itertools.chain(*itertools.zip_longest(*by_folder)))]
    chosen = usable[: int(os.environ.get("COUNT", "50"))]
    saved = Path(os.environ.get("ANSWERS", scratch / "answers.json"))
    answers = json.loads(saved.read_bytes()) if saved.exists() else {}
    options = (*shlex.split(os.environ.get("OPTIONS", "")), "--out", scratch / "findings")
    yield ["Answer", "Seconds", "Command", "Why"]
    for text, local in chosen:
        if text not in answers:
            started = time.monotonic()
            checked = report("check", *options, "--", *local, status=(0, 1, 2, 3))
            answers[text] = [checked["answer"], f"{time.monotonic() - started:.0f}", checked["why"]]
            saved.write_text(json.dumps(answers, indent=1))
        answer, seconds, why = answers[text]
        yield [answer, seconds, text, why]
    counts = Counter(answers[text][0] for text, _ in chosen)
    yield ["All", "", f"{len(chosen)} of {len(usable)} commands", str(dict(counts))]
