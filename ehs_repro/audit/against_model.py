"""Has a sample recomputed, and turns the comparison into findings."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

from ..audits import Comparison, Finding, Scanned
from ..errors import InputError
from ..layer_ids import Convention, to_vllm
from ..system import lifeline


def choose_sample(scanned: list[Scanned], size: int) -> list[str]:
    hopeless = {"missing-key", "bad-shape"}
    paths = [f.path for f in scanned if f.row_shape and not hopeless & {x.kind for x in f.findings}]
    return sorted(Random(0).sample(sorted(paths), min(size, len(paths))))


def _recomputed(model: str, paths: list[str], layers: list[int] | None) -> Iterator[dict[str, Any]]:
    command = [sys.executable, "-P", "-m", f"{__package__}.recompute"]
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        lifeline.running(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, env=quiet
        ) as process,
    ):
        assert process.stdin and process.stdout
        with process.stdin:
            json.dump({"model": model, "paths": paths, "layers": layers}, process.stdin)
        yield from (json.loads(line) for line in process.stdout if line.startswith('{"'))
        if status := process.wait():
            log.seek(0)
            raise InputError(
                f"Recomputing with {model} ended with status {status}: {log.read()[-300:]}"
            )


def compare_with_model(
    model: str, paths: list[str], layers: list[int] | None, on_file: Callable[[], None]
) -> Comparison:
    layers = layers and sorted(layers)
    answers = _recomputed(model, paths, layers)
    loaded = next(answers)
    if "error" in loaded:
        raise InputError(
            f"--model {model} cannot be used: {' '.join(loaded['error'].split())[:400]}"
        )
    comparison = Comparison(loaded["num_layers"])
    with_final = layers and to_vllm(layers, Convention.vllm, comparison.num_layers)
    compared: list[dict[str, Any]] = []
    refused: list[dict[str, Any]] = []
    for answer in answers:
        (refused if "error" in answer else compared).append(answer)
        on_file()
    if refused and not compared:
        raise InputError(
            f"{refused[0]['path']} does not fit --model {model}: {refused[0]['error']}."
        )
    comparison.files = len(compared)
    comparison.findings += [Finding(a["path"], "wrong-rows", detail=a["error"]) for a in refused]
    named = [tuple(a["held"]) for a in compared if None not in a["held"]]
    for usual, _ in Counter(named or [tuple(a["held"]) for a in compared]).most_common(1):
        comparison.columns = list(usual)
    for answer in compared:
        # speculators' users name the inner layers, and its launcher adds the final state.
        asked = with_final if len(with_final or []) == len(answer["held"]) else layers
        comparison.findings += _judge(comparison, answer, asked)
    return comparison


def _judge(
    comparison: Comparison, answer: dict[str, Any], asked: list[int] | None
) -> Iterator[Finding]:
    path, held, last = answer["path"], answer["held"], comparison.num_layers
    expected: list[int | None] = [*(asked or comparison.columns)]
    if not asked and expected and expected[-1] == last - 1:
        expected[-1] = last  # Trainers take the last column for the final state.
    if asked and len(asked) != len(held):
        yield Finding(
            path, "wrong-layer", detail=f"it has {len(held)} columns for {len(asked)} ids"
        )
    elif len(expected) == len(held):
        for column, (state, wanted) in enumerate(zip(held, expected, strict=True)):
            if None not in (state, wanted) and state != wanted:
                detail = f"column {column} holds {comparison.describe(state)}"
                detail += f", not {comparison.describe(wanted)}"
                detail += ": the final state is one layer early" * (state + 1 == wanted == last)
                yield Finding(path, "wrong-layer", detail=detail)
    if answer["wrong_rows"]:
        yield Finding(path, "wrong-rows", answer["wrong_rows"])
