"""Compares saved hidden states with those that the whole model computes, for `audit --model`."""

import importlib.util
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ..reference import decoder_parts, visit_states
from ..saved_files import layouts
from ..saved_files.padding import find_padding, masked_out
from . import Answer
from .misplaced import Window, find_windows, windows_of

# A row is wrong if its distance from the recomputed row, divided by the recomputed row's norm,
# exceeds this value. docs/audit.md has the measurement behind it.
TOLERANCE = 0.2

# Rounding moves single rows of GPT-2 by up to 0.6, and fine-tuning moves all rows a little. So
# wrong rows prove damage only if the correct rows are close to the model's, and either one wrong
# row is further off than rounding can explain, or several consecutive rows are wrong.
_BEYOND_ROUNDING, _CLOSE = 0.65, 0.1
_CONSECUTIVE_WRONG_ROWS, _MIN_CORRECT_ROWS = 8, 2
_MAX_CANDIDATES = 80
_FP8_FLOOR = 2.0**-10  # In fp8, a value below this fraction of the row's scale becomes zero.
_PLACEHOLDERS = [
    f"{kind}_token_{name}" for kind in ("image", "video", "audio") for name in ("id", "index")
]


class MisfitError(Exception):
    """The file's hidden size or token ids show that this model cannot have produced it."""


def load(name: str, gigabytes: float | None, scratch: str) -> Any:
    """Load the Transformers model `name`, on a GPU if there is one.

    At most `gigabytes` of weights stay in memory. The rest are offloaded to the folder `scratch`.
    """
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, next(iter(config.architectures or ()), ""), transformers.AutoModel)
    on_gpu, can_offload = torch.cuda.is_available(), importlib.util.find_spec("accelerate")
    # On a CPU, float32 is both faster and a better reference than bfloat16.
    options: dict[str, Any] = {"dtype": "auto" if on_gpu else torch.float32}
    if can_offload:
        limit = gigabytes and {0 if on_gpu else "cpu": int(gigabytes * 1e9)}
        options |= {"device_map": "auto", "offload_folder": scratch, "max_memory": limit}
    elif gigabytes:
        raise ValueError(
            "--max-memory needs accelerate; install ehs-repro with its `offload` extra"
        )
    model, loading = kind.from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(key for key in loading["missing_keys"] if "lm_head" not in key):
        raise ValueError(f"{len(missing)} of its weights did not load, such as {missing[0]}")
    return (model.cuda() if on_gpu and not can_offload else model).eval()


def distances(model: Any, tokens: list[int], saved: torch.Tensor, floor: Any = 0) -> torch.Tensor:
    """Return each saved vector's relative distance from each layer's recomputed state.

    The result is [tokens, saved layers, layer ids 0 to N + 1], for a model with N layers. Id N + 1
    is the state after the final norm. `floor` is each row's unavoidable quantization error. It is
    subtracted from the absolute distance, before dividing by the recomputed state's norm.
    """
    each = []

    def measure(number: int, state: torch.Tensor) -> None:
        state = state.float().cpu()
        errors = torch.stack([(column - state).norm(dim=1) for column in saved.unbind(1)], dim=1)
        each.append((errors - floor).clamp_min(0) / state.norm(dim=1, keepdim=True).clamp_min(1e-6))

    visit_states(model, tokens, measure, skip_logits=True)
    return torch.stack(each, dim=2).nan_to_num(1e9, 1e9)


@dataclass
class _Contents:
    """The rows of a saved file that can be recomputed from its token ids, and those token ids.

    Padding rows are excluded, and so is every row from the first image, video or audio token on.
    """

    tokens: list[int]
    rows: Any
    """For each of `tokens`, the index of its row in the file."""
    may_be_padding: Any
    may_be_zero: Any
    image_at: int | None
    """The row of the first image, video or audio placeholder. Rows from there on are left out."""


def _contents(model: Any, sample: Any) -> _Contents:
    """Return the rows of an open file that can be recomputed from its token ids.

    Rows that the file marks as padding are excluded, and so is every row from the first image,
    video or audio token on. Raises MisfitError for token ids outside the model's vocabulary.
    """
    tokens = sample.token_ids()
    count, padding = min(len(tokens), sample.shape[0]), find_padding(sample, tokens)
    is_kept = ~masked_out(sample.attention_mask(), sample.shape[0])
    is_kept[np.flatnonzero(~padding.declared)[-1:].sum() + 1 :] = False
    rows = np.flatnonzero(is_kept[:count])
    placeholders = [getattr(model.config, name, None) for name in _PLACEHOLDERS]
    images = rows[np.isin(tokens[rows], [each for each in placeholders if each is not None])]
    image_at = int(images[0]) if images.size else None
    rows = rows if image_at is None else rows[rows < image_at]
    if rows.size and tokens[rows].max() >= model.config.get_text_config().vocab_size:
        raise MisfitError("it has token ids outside the model's vocabulary")
    possible, may_be_zero = padding.possible[rows], (padding.possible | padding.without_loss)[rows]
    return _Contents(tokens[rows].tolist(), rows, possible, may_be_zero, image_at)


def _saved_rows(sample: Any, rows: Any, hidden: int) -> tuple[torch.Tensor, Any]:
    """Return the given rows as [rows, saved layers, hidden], and each row's fp8 underflow error.

    That error is the largest L2 distance by which a vector can have moved because fp8 rounded its
    small values to zero. It is 0 for a file without fp8 scales. Raises MisfitError if the file's
    hidden size is not `hidden`.
    """
    width = sample.shape[2]
    if width != hidden and not (sample.has_unknown_layer_width and width % hidden == 0):
        raise MisfitError(f"its hidden size is {width}, but the model's is {hidden}")
    saved, scales = np.concatenate(list(sample.values())), sample.scales()
    floor = np.zeros((len(rows), 1), np.float32) if scales is None else scales[rows, 0]
    by_column = torch.from_numpy(saved.reshape(len(saved), -1, hidden)[rows])
    return by_column, torch.from_numpy(floor) * _FP8_FLOOR * hidden**0.5


def _layers_held(row_distances: torch.Tensor, layers: list[int] | None) -> list[int | None]:
    """Return, for each layer saved in a file, the id of the model's layer that it really holds.

    `row_distances` is [rows, saved layers, layer ids]: each saved vector's relative distance from
    each recomputed layer. Each row votes for the nearest layer id, if that is within `TOLERANCE`,
    and the id with the most votes wins. The entry is None if no row votes. In a tie, the id that
    the user gave in `layers` for that saved layer is preferred.
    """
    # Neighbouring layers can both be within the tolerance, so the nearest one wins.
    nearest, close, columns = (
        row_distances.argmin(dim=2),
        row_distances.amin(dim=2) <= TOLERANCE,
        row_distances.shape[1],
    )
    held: list[int | None] = []
    for column in range(columns):
        votes = nearest[close[:, column], column].bincount(minlength=row_distances.shape[2])
        asked = layers[column] if layers and len(layers) == columns else None
        tied = asked is not None and votes[asked] == votes.max()
        held.append(None if not votes.any() else asked if tied else int(votes.argmax()))
    return held


def _shows_damage(errors: Any) -> bool:
    """Return True if a file is provably damaged: some rows clearly match the model, others do not.

    `errors` holds each row's relative distance from the recomputed row. Wrong rows alone are no
    proof, because the file may come from a different model. Clearly matching rows rule that out.
    """
    # Row 0 is ignored, because it is an attention sink, which is similar in many models.
    right = errors[1:][errors[1:] <= TOLERANCE]
    if len(right) < _MIN_CORRECT_ROWS or np.median(right) > _CLOSE:
        return False
    consecutive = np.convolve(errors > TOLERANCE, np.ones(_CONSECUTIVE_WRONG_ROWS)).max()
    return bool(errors.max() > _BEYOND_ROUNDING or consecutive == _CONSECUTIVE_WRONG_ROWS)


def compare(
    model: Any, path: str, layers: list[int] | None, windows: list[Window]
) -> dict[str, Any]:
    """Compare one file's hidden states with recomputed ones, and return the result for `audit`.

    `layers` holds the layer ids from --layers, if any. In the result, `held` is the layer id that
    each saved layer matches, `rows` is the number of rows compared, and `wrong_rows` lists the rows
    whose relative error exceeds `TOLERANCE`. `is_damaged` is True if those rows prove that the file
    is damaged, as opposed to written by a different model. Without such proof, a few groups of
    consecutive wrong rows are appended to `windows`, so that `_locate` can check whether they
    belong to another position or request.
    """
    with layouts.opened(path) as sample:
        contents = _contents(model, sample)
        hidden = model.config.get_text_config().hidden_size
        saved, floor = _saved_rows(sample, contents.rows, hidden)
    answer: dict[str, Any] = {} if contents.image_at is None else {"image_at": contents.image_at}
    if not contents.tokens:
        return answer
    row_distances = distances(model, contents.tokens, saved, floor)
    held = _layers_held(row_distances, layers)
    known = [
        row_distances[:, c, state] if state is not None else row_distances[:, c].amin(1)
        for c, state in enumerate(held)
    ]
    errors = torch.stack(known).amax(dim=0).numpy()
    is_judged = ~contents.may_be_zero | saved.flatten(1).any(dim=1).numpy()
    wrong = np.flatnonzero((errors > TOLERANCE) & is_judged)
    # Unmasked left padding changes what the recomputed rows attend to, so in such a file a
    # difference does not prove damage.
    has_left_padding = contents.may_be_padding[:2].all()
    is_real = is_judged & ~contents.may_be_padding
    is_damaged = not has_left_padding and _shows_damage(errors[is_real])
    if not is_damaged:
        windows += windows_of(path, contents.tokens, saved, wrong.tolist())
    return answer | {
        "held": held,
        "rows": len(errors),
        "wrong_rows": contents.rows[wrong].tolist(),
        "is_damaged": is_damaged,
    }


def _locate(
    model: Any, windows: list[Window], neighbours: dict[str, list[str]]
) -> Iterator[Answer]:
    """Yield a result for each file whose wrong rows belong to another position or request.

    `windows` holds groups of consecutive wrong rows, and `neighbours` maps each file to the files
    that those rows may belong to. The model is run on those files' tokens to find the rows' values.
    A result's `misplaced` entry says that row `row` of the damaged file holds the states of token
    `position` of the file `owner`.
    """
    nearest_first = itertools.zip_longest(*(neighbours[each.path] for each in windows))
    candidates = dict.fromkeys(path for paths in nearest_first for path in paths if path)
    for owner in itertools.islice(candidates, _MAX_CANDIDATES):
        with suppress(Exception):  # The scan has already reported any unreadable file.
            with layouts.opened(owner) as sample:
                tokens = _contents(model, sample).tokens
            for window, position, states in find_windows(model, tokens, windows, TOLERANCE):
                if any(each is window for each in windows):
                    found = {"row": window.first_row, "owner": owner, "position": position}
                    yield {"path": window.path, "misplaced": found, "held": states}
                    windows = [each for each in windows if each.path != window.path]
        if not windows:
            return


def answers(
    scratch: Path,
    model_name: str,
    layers: list[int] | None,
    gigabytes: float | None,
    neighbours: dict[str, list[str]],
) -> Iterator[Answer]:
    """Compare each saved file with the model, and yield the results as dictionaries.

    The keys of `neighbours` are the files to compare. Each value lists the files to search for the
    origin of that file's wrong rows.

    The first dictionary has the model's `num_layers`. Then comes one for each file: the result of
    `compare`, or one with the key `misfit` if this model cannot have produced the file, or `error`
    if the comparison failed. Last come the results of `_locate`, for files whose wrong rows belong
    to another position or request.
    """
    model = load(model_name, gigabytes, str(scratch))
    yield {"num_layers": len(decoder_parts(model)[0])}
    windows: list[Window] = []
    for path in neighbours:
        try:
            answer = compare(model, path, layers, windows)
        except MisfitError as error:
            answer = {"misfit": str(error)}
        except Exception as error:
            answer = {"error": f"recomputing it raised {type(error).__name__}: {error}"}
        yield {"path": path, **answer}
    yield from _locate(model, windows, neighbours)
