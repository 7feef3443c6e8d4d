"""Has a sample recomputed, and turns the comparison into findings."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

from ..errors import InputError
from ..formats.audit_results import Comparison, Finding, Scanned, Unjudged
from ..formats.row_ranges import RowRanges
from ..layer_ids import Convention, to_vllm
from ..recompute import recompute
from ..results import counted
from .numbering import number_of
from .runs import Files

_FILES_TO_DOUBT_THE_MODEL = 3
_NEIGHBOURS = 32


class ModelError(InputError):
    """The model says nothing about the files."""


def choose_sample(runs: list[Files], in_doubt: set[str], size: int) -> list[Scanned]:
    """Up to half are files that only the model can clear. Every run takes its turn."""
    random = Random(0)
    usable = [[file for file in run if _can_be_recomputed(file)] for run in runs]
    shuffled = (random.sample(run, len(run)) for run in usable)
    in_turn = [file for files in itertools.zip_longest(*shuffled) for file in files if file]
    first = [file for file in in_turn if file.path in in_doubt][: (size + 1) // 2]
    chosen = [*{file.path: file for file in first + in_turn}.values()][:size]
    return sorted(chosen, key=lambda file: file.path)


def _can_be_recomputed(file: Scanned) -> bool:
    hopeless = ("missing-key", "bad-shape", "bad-token-ids")
    return not file.unjudged and not any(
        each.kind in hopeless or each.detail.startswith("0 rows") for each in file.findings
    )


def _write_order(path: str) -> tuple[int, float]:
    with suppress(OSError):
        return number_of(Path(path)) or 0, Path(path).stat().st_mtime
    return 0, 0


def _neighbours(paths: list[str], runs: list[Files]) -> dict[str, list[str]]:
    """For each path, return it and the files that may have shared its batch, nearest first."""
    neighbours = {path: [path] for path in paths}
    for run in runs:
        ordered = sorted((file.path for file in run), key=_write_order)
        for at, path in enumerate(ordered):
            if path in neighbours:
                near = range(max(at - _NEIGHBOURS, 0), min(at + _NEIGHBOURS + 1, len(ordered)))
                by_distance = sorted((abs(other - at), other) for other in near)
                neighbours[path] = [ordered[other] for _, other in by_distance]
    return neighbours


def compare_with_model(
    model: str,
    files: list[Scanned],
    runs: list[Files],
    layers: list[int] | None,
    gigabytes: float | None,
    on_file: Callable[[], None],
) -> Comparison:
    layers, paths = layers and sorted(layers), [file.path for file in files]
    stream = recompute(
        "whole_files",
        may_use_gpu=True,
        model_name=model,
        layers=layers,
        gigabytes=gigabytes,
        neighbours=_neighbours(paths, runs),
    )
    if "error" in (loaded := next(stream)):
        raise ModelError(f"--model {model} cannot be used: {loaded['error']:.400}")
    comparison = Comparison(loaded["num_layers"])
    if layers:
        to_vllm(layers, Convention.vllm, comparison.num_layers)  # It may refuse them.
    given: dict[str | None, dict[str, Any]] = {}
    for answer in stream:
        given.setdefault(answer.get("path"), {}).update(answer)
        if "misplaced" not in answer:
            on_file()
    answers = [given.get(path) or given[None] | {"path": path} for path in paths]
    tried = {answer["path"]: answer for answer in _sorted_out(model, answers, comparison)}
    comparison.columns = _usual_states([*tried.values()])
    for run in runs:
        if sampled := [tried[file.path] for file in run if file.path in tried]:
            _judge_run(comparison, run, sampled, layers)
    return comparison


def _usual_states(answers: list[dict[str, Any]]) -> list[int | None]:
    held = [tuple(answer["held"]) for answer in answers if "held" in answer]
    named = [each for each in held if None not in each]
    return [state for usual, _ in Counter(named or held).most_common(1) for state in usual]


def _sorted_out(
    model: str, answers: list[dict[str, Any]], comparison: Comparison
) -> list[dict[str, Any]]:
    """Those that were compared, or cannot be of this model. The others go into `comparison`."""
    compared = [answer for answer in answers if "held" in answer]
    misfits = [answer for answer in answers if "misfit" in answer]
    if misfits and not compared:
        raise ModelError(
            f"{misfits[0]['path']} does not fit --model {model}: {misfits[0]['misfit']}."
        )
    has_a_state = any({*each["held"]} != {None} or "misplaced" in each for each in compared)
    if len(compared) >= _FILES_TO_DOUBT_THE_MODEL and not has_a_state:
        raise ModelError(
            f"No row of {len(compared)} files is a state of {model}, so another model made them."
        )
    comparison.files = len(compared)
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
    return compared + misfits


def _expected(
    layers: list[int] | None, usual: list[int | None], last: int, may_be_normed: bool
) -> list[int | None]:
    if not layers:  # Trainers take the last column for the final state.
        return [*usual[:-1], last] if usual[-1:] == [last - 1] else usual
    # speculators' users name the inner layers, and its launcher adds the final state.
    with_final = to_vllm(layers, Convention.vllm, last)
    asked: list[int | None] = [*(with_final if len(with_final) == len(usual) else layers)]
    if may_be_normed and asked[-1] == last and last + 1 in usual:
        asked[-1] = last + 1
    return asked


def _wrong_layers(
    comparison: Comparison, held: list[int | None], expected: list[int | None]
) -> Iterator[str]:
    if len(held) != len(expected):
        yield f"it has {len(held)} columns for {len(expected)} ids"
        return
    for column, (state, wanted) in enumerate(zip(held, expected, strict=True)):
        if state is not None and wanted is not None and state != wanted:
            detail = f"column {column} holds {comparison.describe(state)}"
            detail += f", not {comparison.describe(wanted)}"
            if state + 1 == wanted == comparison.num_layers:
                detail += ": the final state is one layer early"
            yield detail


def _judge_run(
    comparison: Comparison, run: Files, sampled: list[dict[str, Any]], layers: list[int] | None
) -> None:
    """Add the findings of one run's sampled files, and a note if the options seem wrong."""
    usual, last = _usual_states(sampled), comparison.num_layers
    expected = _expected(layers, usual, last, run[0].layout != "safetensors")
    compared = [answer for answer in sampled if "held" in answer]
    faults = {a["path"]: [*_wrong_layers(comparison, a["held"], expected)] for a in compared}
    ids_are_in_doubt = all(faults[a["path"]] for a in compared if None not in a["held"])
    model_is_in_doubt = all(
        2 * len(a["wrong_rows"]) > a["rows"] and "misplaced" not in a and not a["is_damaged"]
        for a in compared
    )
    everything = f"all {counted(len(run), 'file')} of the run in {run[0].folder}"
    if model_is_in_doubt:
        comparison.notes.append(
            f"No sampled file is --model's. Either that or {everything} are wrong."
        )
    elif ids_are_in_doubt and None not in usual:
        fitting = ",".join(str(min(state or 0, last)) for state in usual)
        comparison.notes.append(
            f"No sampled file holds the expected layers. The ids that fit are {fitting}. "
            f"If you meant others, {everything} are wrong."
        )
    # EAGLE trains on rows that are shifted against their tokens, and a tool may save them so.
    shifts = {_shift_of(answer) for answer in compared}
    may_be_meant = len(compared) > 1 and shifts in ({1}, {-1})
    for answer in sampled:
        path = answer["path"]
        for detail in faults.get(path, ()):  # Right states of other layers may be another run's.
            finding = Finding(path, "wrong-layer", detail=detail, certain=False)
            comparison.findings.append(finding)
        if answer.get("wrong_rows") or "misfit" in answer:
            comparison.findings.append(_wrong_rows(answer, may_be_meant))
        elif "image_at" not in answer:
            comparison.sound.add(path)


def _shift_of(answer: dict[str, Any]) -> int | None:
    """Return how far the file's rows are from their own tokens, if that is what is wrong."""
    found = answer.get("misplaced")
    return found["position"] - found["row"] if found and found["owner"] == answer["path"] else None


def _wrong_rows(answer: dict[str, Any], may_be_meant: bool) -> Finding:
    """A file in which no row is the model's is in doubt, unless its rows fit other tokens."""
    path, rows = answer["path"], RowRanges.from_rows(answer.get("wrong_rows", ()))
    if found := answer.get("misplaced"):
        owner = "its own tokens" if found["owner"] == path else f"the tokens of {found['owner']}"
        detail = f"row {found['row']} belongs at position {found['position']} of {owner}"
        return Finding(path, "wrong-rows", rows, detail, certain=not may_be_meant)
    is_certain = answer.get("is_damaged", False)
    return Finding(path, "wrong-rows", rows, answer.get("misfit", ""), certain=is_certain)
