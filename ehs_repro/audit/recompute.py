"""Recomputes saved files with Transformers. It runs as a subprocess, as it needs torch.

Reads one JSON object, and prints one line of JSON for the model and one for each file.
"""

import json
import sys
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModel

# A row is wrong when its distance from the model's, over the model's length, passes this.
# docs/audit.md has the measurement behind it.
TOLERANCE = 0.2
_CHUNK_TOKENS = 512


def _final_norm(model: Any) -> Any:
    decoder = getattr(model, "language_model", model)
    for name in ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f"):
        if isinstance(norm := getattr(decoder, name, None), torch.nn.Module):
            return norm
    raise ValueError("its final norm is not under any name that is known")


def every_state(model: Any, tokens: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """For each chunk of tokens: vLLM's ids 0 to N, and then the state after the final norm."""
    cache: dict[str, Any] = {}
    before_norm: list[torch.Tensor] = []
    with _final_norm(model).register_forward_pre_hook(lambda _, args: before_norm.append(args[0])):
        for chunk in tokens.to(model.device).split(_CHUNK_TOKENS):
            output = model(chunk[None], use_cache=True, output_hidden_states=True, **cache)
            # Transformers renamed it, and takes it back under the name that it gave it.
            cache = {name: output[name] for name in ("cache", "past_key_values") if name in output}
            states = [*output.hidden_states[:-1], before_norm.pop(), output.last_hidden_state]
            yield [state[0].float() for state in states]


def distances(model: Any, tokens: torch.Tensor, saved: Any) -> torch.Tensor:
    """[rows, columns, states]."""
    pieces, start = [], 0
    for states in every_state(model, tokens):
        columns = saved[start : start + len(states[0])].to(model.device, torch.float32)
        start += len(columns)
        each = [
            (columns - state[:, None]).norm(dim=2) / state.norm(dim=1, keepdim=True).clamp_min(1e-6)
            for state in states
        ]
        pieces.append(torch.stack(each, dim=2).nan_to_num(1e9, 1e9).cpu())
    return torch.cat(pieces)


def compare(model: Any, path: str, layers: list[int] | None) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        tokens, saved = file.get_tensor("token_ids").long(), file.get_slice("hidden_states")
        rows, columns, hidden = saved.get_shape()
        config = model.config.get_text_config()
        if hidden != config.hidden_size:
            raise ValueError(f"its hidden size is {hidden}, and the model's {config.hidden_size}")
        if not 0 <= tokens.min() <= tokens.max() < config.vocab_size:
            raise ValueError("it has token ids outside the model's vocabulary")
        apart = distances(model, tokens[:rows], saved)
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
    return {"held": held, "wrong_rows": (worst > TOLERANCE).nonzero().flatten().tolist()}


def _say(fields: dict[str, Any]) -> None:
    print(f"\n{json.dumps(fields)}", flush=True)


def main() -> None:
    request = json.load(sys.stdin)
    try:
        # On a CPU, float32 is both faster and a better reference than bfloat16.
        on_gpu = torch.cuda.is_available()
        model = AutoModel.from_pretrained(
            request["model"], dtype="auto" if on_gpu else torch.float32
        )
        model = model.to("cuda" if on_gpu else "cpu").eval().requires_grad_(False)
        _final_norm(model)
    except Exception as error:
        return _say({"error": str(error)})
    num_layers = model.config.get_text_config().num_hidden_layers
    _say({"num_layers": num_layers})
    for path in request["paths"]:
        try:
            _say({"path": path, **compare(model, path, request["layers"])})
        except Exception as error:
            _say({"path": path, "error": str(error)})


if __name__ == "__main__":
    main()
