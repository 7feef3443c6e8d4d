"""Reads a command as people paste it, and returns the `vllm serve` arguments that it stands for."""

import argparse
import json
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from ..cases.connectors import EXTRACTION_CONNECTOR
from ..errors import InputError, NoVerdictError, WillNotStartError
from .model import find_model

_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)
_CONTINUATION = re.compile(r"\\[ \t]*\r?\n")
_PREFIX_WORDS = ("$", "env", "export", "&&", ";", "nohup", "exec")
_PROGRAM = re.compile(r"vllm|vllm\.entrypoints\.[\w.]+|launch_vllm\.py")
_LAUNCHER_FLAGS = (
    *("--target-layer-ids", "--hidden-states-path", "--hidden-states-backend"),
    *("--include-last-layer", "--no-include-last-layer"),
)
_SPECULATIVE_CONFIG = re.compile(r"(--speculative[-_]config|-sc)(\..*)?")
_MOST_PROGRAM_WORDS = 5
"""The program's name must be among this many words, as in `uv run python -m vllm...`."""


@dataclass(frozen=True)
class CommandLine:
    """The arguments of `vllm serve`, and the environment variables that were set before it."""

    arguments: list[str]
    variables: dict[str, str] = field(default_factory=dict)

    def with_layer_ids(self, ids: list[int]) -> "CommandLine":
        """Return the command with a --speculative-config that extracts these layer ids."""
        kept, words = [], iter(self.arguments)
        for word in words:
            if not _SPECULATIVE_CONFIG.fullmatch(word.partition("=")[0]):
                kept.append(word)
            elif "=" not in word:
                next(words, None)
        return CommandLine([*kept, *_speculation_flag(ids)], self.variables)

    def as_text(self, more: list[str]) -> str:
        """Return the shell command that starts the server with further arguments."""
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*assignments, shlex.join(["vllm", "serve", *self.arguments, *more])])


def split_pasted(words: list[str]) -> list[str]:
    """Split a command that was passed as one string, and drop leftover line continuations."""
    if len(words) == 1 and re.search(r"\s", words[0]) and not Path(words[0]).exists():
        try:
            words = shlex.split(_CONTINUATION.sub(" ", words[0]), comments=True)
        except ValueError as error:
            raise InputError(f"The command cannot be split into words: {error}.") from error
    # On one line, a shell turns `\ --flag` into a word that starts with a space.
    words = [word.lstrip() if word.lstrip().startswith("-") else word for word in words]
    return [word for word in words if not word or word.strip() not in ("", "\\")]


def split_variables(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the environment variables that are set at the start of a command, and the rest."""
    variables: dict[str, str] = {}
    words = [*words]
    while words and ((found := _ASSIGNMENT.fullmatch(words[0])) or words[0] in _PREFIX_WORDS):
        variables |= {found[1]: found[2]} if found else {}
        del words[0]
    return variables, words


def serve_arguments_in(words: list[str]) -> list[str]:
    """Return the arguments that a command, which may name its program, gives `vllm serve`."""
    program = ""
    for at, word in enumerate(words[:_MOST_PROGRAM_WORDS]):
        if word.startswith("--"):
            break
        if _PROGRAM.fullmatch(name := Path(word).name) and _is_program(name, words[at + 1 :]):
            program, words = name, words[at + 1 :]
            break
    has_launcher_flag = any(each.partition("=")[0] in _LAUNCHER_FLAGS for each in words)
    # Only the launcher has a "--", after which come the arguments that it passes on to vLLM.
    if program == "launch_vllm.py" or has_launcher_flag or (not program and "--" in words[1:]):
        return _from_speculators_launcher(words)
    return words[1:] if words[:1] == ["serve"] else words


def _is_program(name: str, rest: list[str]) -> bool:
    """Return False for a word that only looks like the command, such as a folder named vllm."""
    return name != "vllm" or rest[:1] == ["serve"]


class _LauncherParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise WillNotStartError(f"speculators' launcher would refuse its arguments: {message}.")


def _from_speculators_launcher(words: list[str]) -> list[str]:
    """Return the `vllm serve` arguments that speculators' launch_vllm.py would build."""
    parser = _LauncherParser(add_help=False, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--target-layer-ids", type=int, nargs="+")
    parser.add_argument("--include-last-layer", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--hidden-states-path", default="hidden_states")
    parser.add_argument("--hidden-states-backend", default="file")
    parser.add_argument("--provenance-dir")
    for flag in ("--trust-remote-code", "--no-hash-checkpoints", "--dry-run"):
        parser.add_argument(flag, action="store_true")
    words = words[1:] if words[:1] == ["train"] else words
    end = words.index("--") if "--" in words else len(words)
    own, others = parser.parse_known_args(words[:end])
    if own.hidden_states_backend != "file":
        raise NoVerdictError(
            f"Only the launcher knows the connector of the backend {own.hidden_states_backend!r}. "
            "Run the launcher with --dry-run, and check the command that it prints."
        )
    model = find_model({"model": own.model})
    if not (depth := model and model.depth):
        raise NoVerdictError(f"The config.json of {own.model} gives no number of layers.")
    ids = own.target_layer_ids or launcher_default_ids(depth)
    ids += [depth] if own.include_last_layer and depth not in ids else []
    return [own.model, *extraction_flags(ids, own.hidden_states_path), *others, *words[end + 1 :]]


def launcher_default_ids(depth: int) -> list[int]:
    """Return the layer ids that speculators' launcher extracts from a model of `depth` layers."""
    return [2, depth // 2, depth - 3, depth]


def _speculation_flag(ids: list[int]) -> list[str]:
    speculation = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
    draft = {"draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": ids}}}
    return ["--speculative-config", json.dumps(speculation | draft)]


def extraction_flags(ids: list[int], folder: str) -> list[str]:
    """Return the `vllm serve` flags that save the hidden states of these layer ids in `folder`."""
    transfer = {"kv_connector": EXTRACTION_CONNECTOR, "kv_role": "kv_producer"}
    storage = {"kv_connector_extra_config": {"shared_storage_path": folder}}
    return [*_speculation_flag(ids), "--kv-transfer-config", json.dumps(transfer | storage)]
