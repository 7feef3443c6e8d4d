"""A Transformers model's states, numbered as vLLM numbers them. It imports torch."""

import contextlib
import re
from typing import Any

import torch

_LAYER_LISTS = ("layers", "h", "blocks")


def decoder_parts(model: Any) -> tuple[list[Any], Any]:
    """The language model's layers, and its final norm."""
    embeddings = model.get_input_embeddings()
    for module in reversed([*model.modules()]):
        children = dict(module.named_children())
        layers = next((children[name] for name in _LAYER_LISTS if name in children), None)
        if layers is not None and any(part is embeddings for part in module.modules()):
            norms = [part for name, part in children.items() if re.search("norm|ln_f", name)]
            return list(layers), children.get("norm", norms[-1] if norms else None)
    raise ValueError(f"no list of decoder layers was found in {type(model).__name__}")


def states_and_logits(model: Any, tokens: list[int], **inputs: Any) -> tuple[Any, Any]:
    """[tokens, ids 0 to N, hidden] and [tokens, vocabulary].

    Id N is the final norm's input, which Transformers' own `hidden_states` leave out. Of a
    residual with several streams, each id is their mean.
    """
    layers, norm = decoder_parts(model)
    seen: list[torch.Tensor] = []
    last: list[torch.Tensor] = []

    def keep(module: Any, args: Any, kwargs: Any) -> None:
        seen.append((args[0] if args else kwargs["hidden_states"])[0].clone())

    def keep_streams(module: Any, args: Any, output: Any) -> None:
        last.append(output[0] if isinstance(output, tuple) else output)

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for module in (*layers, norm):
            hooks.enter_context(module.register_forward_pre_hook(keep, with_kwargs=True))
        hooks.enter_context(layers[-1].register_forward_hook(keep_streams))
        logits = model(input_ids=torch.tensor([tokens]), use_cache=False, **inputs).logits[0]
    if seen[0].dim() == 3:
        seen = [streams.mean(1) for streams in (*seen[: len(layers)], last[0][0])]
    return torch.stack(seen, dim=1), logits
