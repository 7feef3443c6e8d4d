"""Has a sample recomputed, and turns the comparison into findings."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

from ..errors import InputError
from ..formats.audit_results import Comparison, Finding, Scanned, Unjudged
from ..layer_ids import Convention, to_vllm
from ..system import lifeline

_FILES_TO_DOUBT_THE_MODEL = 3


class ModelError(InputError):
    """The model says nothing about the files."""


def choose_sample(scanned: list[Scanned], size: int) -> list[Scanned]:
    hopeless = {"missing-key", "bad-shape", "bad-token-ids"}
    usable = [
        f
        for f in scanned
        if f.row_shape and not (f.unjudged or hopeless & {x.kind for x in f.findings})
    ]
    usable = [f for f in usable if not any(each.detail.startswith("0 rows") for each in f.findings)]
    return sorted(Random(0).sample(usable, min(size, len(usable))), key=lambda file: file.path)


def _recomputed(request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """If the process dies, the last answer says so, and names no file."""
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
            json.dump(request, process.stdin)
        yield from (json.loads(line) for line in process.stdout if line.startswith('{"'))
        if (status := process.wait()) == -signal.SIGKILL:
            yield {"error": "the process was killed, as when memory runs out; try --max-memory"}
        elif status:
            log.seek(0)
            yield {"error": f"the process ended with status {status}: {log.read()[-300:]}"}


def compare_with_model(
    model: str,
    files: list[Scanned],
    layers: list[int] | None,
    gigabytes: float | None,
    on_file: Callable[[], None],
) -> Comparison:
    layers, paths = layers and sorted(layers), [file.path for file in files]
    stream = _recomputed({"model": model, "paths": paths, "layers": layers, "gigabytes": gigabytes})
    if "error" in (loaded := next(stream)):
        raise ModelError(
            f"--model {model} cannot be used: {' '.join(loaded['error'].split())[:400]}"
        )
    comparison = Comparison(loaded["num_layers"])
    with_final = layers and to_vllm(layers, Convention.vllm, comparison.num_layers)
    given = {}
    for answer in stream:
        given[answer.get("path")] = answer
        on_file()
    answers = [given.get(path) or given[None] | {"path": path} for path in paths]
    compared = _sorted_out(model, answers, comparison)
    named = [tuple(a["held"]) for a in compared if None not in a["held"]]
    for usual, _ in Counter(named or [tuple(a["held"]) for a in compared]).most_common(1):
        comparison.columns = list(usual)
    may_be_normed = {file.path for file in files if file.layout != "safetensors"}
    for answer in compared:
        # speculators' users name the inner layers, and its launcher adds the final state.
        asked = with_final if len(with_final or []) == len(answer["held"]) else layers
        normed = comparison.num_layers + 1
        if (
            asked
            and asked[-1] + 1 == normed
            and answer["path"] in may_be_normed
            and normed in comparison.columns
        ):
            asked = [*asked[:-1], normed]
        comparison.findings += _judge(comparison, answer, asked)
    return comparison


def _sorted_out(
    model: str, answers: list[dict[str, Any]], comparison: Comparison
) -> list[dict[str, Any]]:
    """Those that were compared. The others go into `comparison`."""
    compared = [answer for answer in answers if "held" in answer]
    misfits = [answer for answer in answers if "misfit" in answer]
    if misfits and not compared:
        raise ModelError(
            f"{misfits[0]['path']} does not fit --model {model}: {misfits[0]['misfit']}."
        )
    if len(compared) >= _FILES_TO_DOUBT_THE_MODEL and all({*a["held"]} == {None} for a in compared):
        raise ModelError(
            f"No row of {len(compared)} files is a state of {model}, so another model made them."
        )
    comparison.files = len(compared)
    comparison.findings += [Finding(a["path"], "wrong-rows", detail=a["misfit"]) for a in misfits]
    for answer in answers:
        if "error" in answer:
            comparison.unjudged.append(
                Unjudged(answer["path"], " ".join(answer["error"].split())[:400])
            )
        elif "image_at" in answer:
            reason = (
                f"rows from {answer['image_at']} follow an image, which token ids cannot recompute"
            )
            comparison.unjudged.append(Unjudged(answer["path"], reason))
    return compared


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
                if state + 1 == wanted == last:
                    detail += ": the final state is one layer early"
                yield Finding(path, "wrong-layer", detail=detail)
    if answer["wrong_rows"]:
        yield Finding(path, "wrong-rows", answer["wrong_rows"])
