"""Compares saved files with the whole model, for `audit --model`."""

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

# A row is wrong when its distance from the model's, over the model's length, passes this.
# docs/audit.md has the measurement behind it.
TOLERANCE = 0.2
# Rounding moves single rows of GPT-2 by up to 0.6, and a fine-tuned model moves all rows a little.
# So wrong rows prove damage only if one is further off than that, and the right ones are close.
_BEYOND_ROUNDING, _CLOSE = 0.65, 0.1
_WRONG_IN_A_ROW, _LEAST_RIGHT_ROWS = 8, 2
_MOST_CANDIDATES = 80
_FP8_FLOOR = 2.0**-10  # Of its scale: what is smaller becomes zero.
_PLACEHOLDERS = [
    f"{kind}_token_{name}" for kind in ("image", "video", "audio") for name in ("id", "index")
]


class MisfitError(Exception):
    """This model cannot have made the file."""


def load(name: str, gigabytes: float | None, scratch: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, next(iter(config.architectures or ()), ""), transformers.AutoModel)
    on_gpu, can_offload = torch.cuda.is_available(), importlib.util.find_spec("accelerate")
    # On a CPU, float32 is both faster and a better reference than bfloat16.
    options: dict[str, Any] = {"dtype": "auto" if on_gpu else torch.float32}
    if can_offload:
        limit = gigabytes and {0 if on_gpu else "cpu": int(gigabytes * 1e9)}
        options |= {"device_map": "auto", "offload_folder": scratch, "max_memory": limit}
    elif gigabytes:
        raise ValueError("offloading needs accelerate; install ehs-repro with its `offload` extra")
    model, loading = kind.from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(key for key in loading["missing_keys"] if "lm_head" not in key):
        raise ValueError(f"{len(missing)} of its weights did not load, such as {missing[0]}")
    return (model.cuda() if on_gpu and not can_offload else model).eval()


def distances(model: Any, tokens: list[int], saved: torch.Tensor, floor: Any = 0) -> torch.Tensor:
    """[rows, columns, states]. `floor` is the error that each row's format cannot avoid."""
    each = []

    def measure(number: int, state: torch.Tensor) -> None:
        state = state.float().cpu()
        errors = torch.stack([(column - state).norm(dim=1) for column in saved.unbind(1)], dim=1)
        each.append((errors - floor).clamp_min(0) / state.norm(dim=1, keepdim=True).clamp_min(1e-6))

    visit_states(model, tokens, measure, skip_logits=True)
    return torch.stack(each, dim=2).nan_to_num(1e9, 1e9)


@dataclass
class _Contents:
    """The rows of a file that token ids can recompute, which excludes padding and images."""

    tokens: list[int]
    rows: Any
    """The number in the file of each token's row."""
    may_be_padding: Any
    may_be_zero: Any
    image_at: int | None


def _contents(model: Any, sample: Any) -> _Contents:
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
    """Return [rows, columns, hidden], and the error that each row's format cannot avoid."""
    width = sample.shape[2]
    if width != hidden and not (sample.is_unsplit and width % hidden == 0):
        raise MisfitError(f"its hidden size is {width}, and the model's {hidden}")
    saved, scales = np.concatenate(list(sample.values())), sample.scales()
    floor = np.zeros((len(rows), 1), np.float32) if scales is None else scales[rows, 0]
    by_column = torch.from_numpy(saved.reshape(len(saved), -1, hidden)[rows])
    return by_column, torch.from_numpy(floor) * _FP8_FLOOR * hidden**0.5


def _states_held(apart: torch.Tensor, layers: list[int] | None) -> list[int | None]:
    """For each column, return the model's state that most of its rows are nearest to."""
    # Neighbouring layers can both be within the tolerance, so the nearest one wins.
    nearest, close, columns = apart.argmin(dim=2), apart.amin(dim=2) <= TOLERANCE, apart.shape[1]
    held: list[int | None] = []
    for column in range(columns):
        votes = nearest[close[:, column], column].bincount(minlength=apart.shape[2])
        asked = layers[column] if layers and len(layers) == columns else None
        tied = asked is not None and votes[asked] == votes.max()
        held.append(None if not votes.any() else asked if tied else int(votes.argmax()))
    return held


def _shows_damage(errors: Any) -> bool:
    """Return True if some rows are surely this model's and others surely are not."""
    right = errors[1:][errors[1:] <= TOLERANCE]  # An attention sink's row is alike in many models.
    if len(right) < _LEAST_RIGHT_ROWS or np.median(right) > _CLOSE:
        return False
    in_a_row = np.convolve(errors > TOLERANCE, np.ones(_WRONG_IN_A_ROW)).max()
    return bool(errors.max() > _BEYOND_ROUNDING or in_a_row == _WRONG_IN_A_ROW)


def compare(
    model: Any, path: str, layers: list[int] | None, windows: list[Window]
) -> dict[str, Any]:
    """Compare one file with the model. If that leaves doubt, add its wrong rows to `windows`."""
    with layouts.opened(path) as sample:
        contents = _contents(model, sample)
        hidden = model.config.get_text_config().hidden_size
        saved, floor = _saved_rows(sample, contents.rows, hidden)
    answer: dict[str, Any] = {} if contents.image_at is None else {"image_at": contents.image_at}
    if not contents.tokens:
        return answer
    apart = distances(model, contents.tokens, saved, floor)
    held = _states_held(apart, layers)
    known = [
        apart[:, c, state] if state is not None else apart[:, c].amin(1)
        for c, state in enumerate(held)
    ]
    errors = torch.stack(known).amax(dim=0).numpy()
    is_judged = ~contents.may_be_zero | saved.flatten(1).any(dim=1).numpy()
    wrong = np.flatnonzero((errors > TOLERANCE) & is_judged)
    # Left padding with no mask changes what the recomputed rows attend to.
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
    """Yield, for each file with windows, whose tokens its rows belong to, if anyone's."""
    nearest_first = itertools.zip_longest(*(neighbours[each.path] for each in windows))
    candidates = dict.fromkeys(path for paths in nearest_first for path in paths if path)
    for owner in itertools.islice(candidates, _MOST_CANDIDATES):
        with suppress(Exception):  # The scan reports a file that cannot be read.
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
    """Yield the model's depth, then each file's comparison, then the owners of wrong rows."""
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
