"""Implements `audit --model`: recomputes a sample of files and turns differences into findings.

The model runs in a subprocess, `recompute.whole_files`, which sends back an "answer" dictionary for
each file. The keys are described there.
"""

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

_MIN_FILES_TO_REJECT_MODEL = 3
_NEIGHBOURS_EACH_SIDE = 32


class ModelError(InputError):
    """The model cannot be loaded, or is not the model that produced the files."""


def choose_sample(runs: list[Files], in_doubt: set[str], size: int) -> list[Scanned]:
    """Choose up to `size` files to recompute, taking from each of `runs` in turn.

    Each run is the files that one generation job wrote. `in_doubt` holds the paths that the scan
    found suspicious but could not prove damaged. Up to half of the sample is reserved for those
    paths, because only the model can show whether they are damaged.
    """
    random = Random(0)
    usable = [[file for file in run if _can_be_recomputed(file)] for run in runs]
    shuffled = (random.sample(run, len(run)) for run in usable)
    in_turn = [file for files in itertools.zip_longest(*shuffled) for file in files if file]
    first = [file for file in in_turn if file.path in in_doubt][: (size + 1) // 2]
    chosen = [*{file.path: file for file in first + in_turn}.values()][:size]
    return sorted(chosen, key=lambda file: file.path)


def _can_be_recomputed(file: Scanned) -> bool:
    disqualifying = ("missing-key", "bad-shape", "bad-token-ids")
    return not file.unjudged and not any(
        each.kind in disqualifying or each.detail.startswith("0 rows") for each in file.findings
    )


def _write_order(path: str) -> tuple[int, float]:
    """Return a sort key for when a file was written: the number in its name, then its mtime."""
    with suppress(OSError):
        return number_of(Path(path)) or 0, Path(path).stat().st_mtime
    return 0, 0


def _neighbours(paths: list[str], runs: list[Files]) -> dict[str, list[str]]:
    """Map each of `paths` to the files in which to look for the origin of its wrong rows.

    Those are the file itself, the 32 files written before it and the 32 written after it, nearest
    first. Only files of the same generation job (an item of `runs`) count. Their requests may have
    shared a batch with the file's request.
    """
    neighbours = {path: [path] for path in paths}
    for run in runs:
        ordered = sorted((file.path for file in run), key=_write_order)
        for at, path in enumerate(ordered):
            if path in neighbours:
                near = range(
                    max(at - _NEIGHBOURS_EACH_SIDE, 0),
                    min(at + _NEIGHBOURS_EACH_SIDE + 1, len(ordered)),
                )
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
    """Recompute the hidden states of `files` in a subprocess, and compare with the saved states.

    The result has a finding for each file that holds the wrong layers, or rows whose relative error
    exceeds the tolerance. `runs` holds all the scanned files, grouped by the generation job that
    wrote them. `layers` holds the vLLM layer ids that the files should contain, if the user gave
    any. `gigabytes` limits the memory for weights. `on_file` is called to report progress. Raises
    ModelError if the model cannot be loaded or did not produce the files.
    """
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
        # This call only validates the ids: it raises if one is out of range or repeated.
        to_vllm(layers, Convention.vllm, comparison.num_layers)
    answers_by_path: dict[str | None, dict[str, Any]] = {}
    for answer in stream:
        answers_by_path.setdefault(answer.get("path"), {}).update(answer)
        if "misplaced" not in answer:
            on_file()
    # If the subprocess failed, its error has no path, and applies to each file without an answer.
    answers = [
        answers_by_path.get(path) or answers_by_path[None] | {"path": path} for path in paths
    ]
    usable_answers = {
        answer["path"]: answer for answer in _usable_answers(model, answers, comparison)
    }
    comparison.columns = _most_common_layers([*usable_answers.values()])
    for run in runs:
        if sampled := [usable_answers[file.path] for file in run if file.path in usable_answers]:
            _judge_run(comparison, run, sampled, layers)
    return comparison


def _most_common_layers(answers: list[dict[str, Any]]) -> list[int | None]:
    """Return the list of layer ids that most of the recomputed files were found to hold.

    Each answer is one file's result, whose `held` key gives the layer id of each saved column, or
    None if the column matches no layer. Lists with a None count only if there are no others.
    """
    held = [tuple(answer["held"]) for answer in answers if "held" in answer]
    named = [each for each in held if None not in each]
    return [
        state for most_common, _ in Counter(named or held).most_common(1) for state in most_common
    ]


def _usable_answers(
    model: str, answers: list[dict[str, Any]], comparison: Comparison
) -> list[dict[str, Any]]:
    """Return the per-file results that can lead to findings, and drop the failed recomputations.

    A result is kept if the file was compared with the model, or if its hidden size or token ids do
    not fit the model. Files that could not be recomputed, wholly or in part, are added to
    `comparison.unjudged`. Raises ModelError if the results show that the files come from a
    different model.
    """
    compared = [answer for answer in answers if "held" in answer]
    misfits = [answer for answer in answers if "misfit" in answer]
    if misfits and not compared:
        raise ModelError(
            f"{misfits[0]['path']} cannot have come from --model {model}: "
            f"{misfits[0]['misfit']}. Give the model that generated the files."
        )
    matches_any_layer = any({*each["held"]} != {None} or "misplaced" in each for each in compared)
    if len(compared) >= _MIN_FILES_TO_REJECT_MODEL and not matches_any_layer:
        raise ModelError(
            f"No row in the {len(compared)} recomputed files matches a hidden state of {model}, "
            "so they seem to come from a different model. Give --model the one that generated them."
        )
    comparison.files = len(compared)
    for answer in answers:
        if "error" in answer:
            comparison.unjudged.append(
                Unjudged(answer["path"], " ".join(answer["error"].split())[:400])
            )
        elif "image_at" in answer:
            reason = (
                f"its rows from {answer['image_at']} on belong to or follow an image, "
                "and cannot be recomputed from token ids alone"
            )
            comparison.unjudged.append(Unjudged(answer["path"], reason))
    return compared + misfits


def _expected_layers(
    layers: list[int] | None, most_common: list[int | None], last: int, may_be_normed: bool
) -> list[int | None]:
    """Return the layer id that each saved layer (column) of a file should hold.

    `layers` comes from --layers. Without it, the ids that most sampled files hold, `most_common`,
    are expected. `last` is the id of the last layer's output. It is appended to `layers` if the
    files have one more column, and replaces `last - 1` at the end of `most_common`. With
    `may_be_normed`, the last column may instead hold the state after the final norm, which has the
    id `last + 1`.
    """
    # Trainers treat the last column as the final state, so id N-1 there is an error.
    if not layers:
        return [*most_common[:-1], last] if most_common[-1:] == [last - 1] else most_common
    # Users of speculators list only the inner layers, and its launcher adds the final state.
    with_final = to_vllm(layers, Convention.vllm, last)
    asked: list[int | None] = [*(with_final if len(with_final) == len(most_common) else layers)]
    if may_be_normed and asked[-1] == last and last + 1 in most_common:
        asked[-1] = last + 1
    return asked


def _wrong_layers(
    comparison: Comparison, held: list[int | None], expected: list[int | None]
) -> Iterator[str]:
    """Yield a message for each saved layer of a file that is not the expected layer.

    `held` lists the layer ids that the file was found to hold, and `expected` those that it should
    hold. None in either list matches anything. Lists of different lengths give a single message.
    """
    if len(held) != len(expected):
        yield f"it has {len(held)} saved layers, but {len(expected)} layer ids are expected"
        return
    for column, (state, wanted) in enumerate(zip(held, expected, strict=True)):
        if state is not None and wanted is not None and state != wanted:
            detail = f"column {column} holds {comparison.describe(state)}"
            detail += f", not {comparison.describe(wanted)}"
            if state + 1 == wanted == comparison.num_layers:
                detail += ": the last layer's output was captured one layer early"
            yield detail


def _judge_run(
    comparison: Comparison, run: Files, sampled: list[dict[str, Any]], layers: list[int] | None
) -> None:
    """Add `wrong-layer` and `wrong-rows` findings for one generation job's files to `comparison`.

    `run` is all of the job's files, and `sampled` holds the results of those that were recomputed.
    `layers` comes from --layers. Files whose rows all match the model's states are added to
    `comparison.healthy`. If every sampled file is wrong, also add a note that --model or --layers
    may be mistaken.
    """
    most_common, last = _most_common_layers(sampled), comparison.num_layers
    expected = _expected_layers(layers, most_common, last, run[0].layout != "safetensors")
    compared = [answer for answer in sampled if "held" in answer]
    faults = {a["path"]: [*_wrong_layers(comparison, a["held"], expected)] for a in compared}
    ids_are_in_doubt = all(faults[a["path"]] for a in compared if None not in a["held"])
    model_is_in_doubt = all(
        2 * len(a["wrong_rows"]) > a["rows"] and "misplaced" not in a and not a["is_damaged"]
        for a in compared
    )
    whole_run = f"all {counted(len(run), 'file')} of the run in {run[0].folder}"
    if model_is_in_doubt:
        comparison.notes.append(
            "No sampled file matches the model. "
            f"Either --model names the wrong model, or {whole_run} are wrong."
        )
    elif ids_are_in_doubt and None not in most_common:
        fitting = ",".join(str(min(state or 0, last)) for state in most_common)
        comparison.notes.append(
            f"No sampled file holds the expected layers. The files hold ids {fitting}. "
            f"If you meant to save other ids, {whole_run} are wrong."
        )
    # EAGLE trains on rows that are shifted by one against their tokens, so a tool may save every
    # file that way on purpose.
    shifts = {_shift_of(answer) for answer in compared}
    may_be_intentional = len(compared) > 1 and shifts in ({1}, {-1})
    for answer in sampled:
        path = answer["path"]
        # A file with correct states of other layers may be a healthy file from another run.
        for detail in faults.get(path, ()):
            finding = Finding(path, "wrong-layer", detail=detail, certain=False)
            comparison.findings.append(finding)
        if answer.get("wrong_rows") or "misfit" in answer:
            comparison.findings.append(_wrong_rows(answer, may_be_intentional))
        elif "image_at" not in answer:
            comparison.healthy.add(path)


def _shift_of(answer: dict[str, Any]) -> int | None:
    """Return by how many positions a file's rows are shifted against its own tokens.

    `answer` is the file's result from the recomputation with the model. Return None unless its
    wrong rows matched the model's states for other positions of the same file.
    """
    found = answer.get("misplaced")
    return found["position"] - found["row"] if found and found["owner"] == answer["path"] else None


def _wrong_rows(answer: dict[str, Any], may_be_intentional: bool) -> Finding:
    """Build the finding for a file whose rows differ from those that the model computes.

    `answer` is the file's result from the recomputation. The finding counts as proof of damage
    (`certain`) if the file has both clearly correct and clearly wrong rows. It also does if the
    rows match other tokens or positions, unless `may_be_intentional` says that all sampled files
    are shifted by one row, as for EAGLE training. Otherwise the file may be a healthy file from a
    different model.
    """
    path, rows = answer["path"], RowRanges.from_rows(answer.get("wrong_rows", ()))
    if found := answer.get("misplaced"):
        owner = "its own tokens" if found["owner"] == path else f"the tokens of {found['owner']}"
        detail = f"row {found['row']} holds the states for position {found['position']} of {owner}"
        return Finding(path, "wrong-rows", rows, detail, certain=not may_be_intentional)
    is_certain = answer.get("is_damaged", False)
    return Finding(path, "wrong-rows", rows, answer.get("misfit", ""), certain=is_certain)
