"""Recomputes saved files with Transformers. It runs as a subprocess, as it needs torch.

Reads one JSON object, and prints one line of JSON for the model and one for each file.
"""

import importlib.util
import inspect
import json
import sys
import tempfile
from typing import Any

import numpy as np
import torch
import transformers

from ..reference import decoder_parts, visit_states
from . import layouts

# A row is wrong when its distance from the model's, over the model's length, passes this.
# docs/audit.md has the measurement behind it.
TOLERANCE = 0.2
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

    has_head = "logits_to_keep" in inspect.signature(model.forward).parameters
    visit_states(model, tokens, measure, **({"logits_to_keep": 1} if has_head else {}))
    return torch.stack(each, dim=2).nan_to_num(1e9, 1e9)


def _read(config: Any, path: str) -> tuple[list[int], torch.Tensor, Any]:
    with layouts.opened(path) as sample:
        tokens, scales = sample.token_ids(), sample.scales()
        saved = torch.from_numpy(np.concatenate(list(sample.values())))[: len(tokens)]
    hidden = config.hidden_size
    if saved.shape[2] != hidden and not (sample.is_unsplit and saved.shape[2] % hidden == 0):
        raise MisfitError(f"its hidden size is {saved.shape[2]}, and the model's {hidden}")
    floor = (
        torch.zeros(len(saved), 1) if scales is None else torch.from_numpy(scales[: len(saved), 0])
    )
    return (
        tokens[: len(saved)].tolist(),
        saved.view(len(saved), -1, hidden),
        floor * _FP8_FLOOR * hidden**0.5,
    )


def compare(model: Any, path: str, layers: list[int] | None) -> dict[str, Any]:
    config = model.config.get_text_config()
    tokens, saved, floor = _read(config, path)
    placeholders = {getattr(model.config, name, None) for name in _PLACEHOLDERS}
    rows = next((at for at, token in enumerate(tokens) if token in placeholders), len(tokens))
    unchecked: dict[str, Any] = {"image_at": rows} if rows < len(tokens) else {}
    if not rows:
        return unchecked
    if max(tokens[:rows]) >= config.vocab_size:
        raise MisfitError("it has token ids outside the model's vocabulary")
    apart, columns = distances(model, tokens[:rows], saved[:rows], floor[:rows]), saved.shape[1]
    # Neighbouring layers can both be within the tolerance, so the nearest one wins.
    nearest = apart.argmin(dim=2)
    close = apart.amin(dim=2) <= TOLERANCE
    held: list[int | None] = []
    for column in range(columns):
        votes = nearest[close[:, column], column].bincount(minlength=apart.shape[2])
        asked = layers[column] if layers and len(layers) == columns else None
        tied = asked is not None and votes[asked] == votes.max()
        held.append(None if not votes.any() else asked if tied else int(votes.argmax()))
    known = [
        apart[:, c, state] if state is not None else apart[:, c].amin(1)
        for c, state in enumerate(held)
    ]
    worst = torch.stack(known).amax(dim=0)
    return unchecked | {
        "held": held,
        "rows": rows,
        "wrong_rows": (worst > TOLERANCE).nonzero().flatten().tolist(),
    }


def _say(fields: dict[str, Any]) -> None:
    print(f"\n{json.dumps(fields)}", flush=True)


def main() -> None:
    request = json.load(sys.stdin)
    with tempfile.TemporaryDirectory(prefix="ehs-repro-offload-") as scratch:
        try:
            model = load(request["model"], request["gigabytes"], scratch)
            _say({"num_layers": len(decoder_parts(model)[0])})
        except Exception as error:
            return _say({"error": str(error) or type(error).__name__})
        for path in request["paths"]:
            try:
                _say({"path": path, **compare(model, path, request["layers"])})
            except MisfitError as error:
                _say({"path": path, "misfit": str(error)})
            except Exception as error:
                _say(
                    {
                        "path": path,
                        "error": f"recomputing it raised {type(error).__name__}: {error}",
                    }
                )


if __name__ == "__main__":
    main()
