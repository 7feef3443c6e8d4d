"""Captures the hidden states of a Transformers model, numbered by vLLM's layer ids.

This module imports torch, so ehs-repro's command-line process must not import it.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

_LAYER_LISTS = ("layers", "h", "blocks")
_FINAL_NORM_NAMES = "norm|ln_f|hyper_connection_mixer"


def decoder_parts(model: Any) -> tuple[list[Any], Any]:
    """Return the language model's decoder layers and its final norm."""
    embeddings = model.get_input_embeddings()
    for module in reversed([*model.modules()]):
        children = dict(module.named_children())
        layers = next((children[name] for name in _LAYER_LISTS if name in children), None)
        if layers is not None and any(part is embeddings for part in module.modules()):
            norms = [part for name, part in children.items() if re.search(_FINAL_NORM_NAMES, name)]
            if norms:
                return list(layers), children.get("norm", norms[-1])
    raise ValueError(
        f"could not find the decoder layers and the final norm of {type(model).__name__}"
    )


def visit_states(
    model: Any,
    tokens: list[int],
    visit: Callable[[int, Any], object],
    skip_logits: bool = False,
    **inputs: Any,
) -> Any:
    """Run the model on `tokens`, call `visit(layer_id, state)` for each id, and return the output.

    For a model with N layers, id 0 is the embedding and id N is the input of the final norm, which
    Transformers' own `hidden_states` omit. Id N + 1 is the output of the final norm. Each state is
    [tokens, hidden]. If the model has several residual streams, the state is their mean.

    With `skip_logits`, only the last token's logits are computed, if the model supports that.
    `inputs` holds further arguments for the model's `forward`.
    """
    layers, norm = decoder_parts(model)
    if skip_logits and "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = 1
    seen: set[int] = set()
    stream_count = getattr(model.config.get_text_config(), "hc_count", None)

    def visit_once(number: int, batch: torch.Tensor) -> None:
        if number not in seen:
            seen.add(number)
            if stream_count and number <= len(layers):
                batch = batch.unflatten(-1, (stream_count, -1))
            visit(number, batch[0].mean(1) if batch.dim() == 4 else batch[0])

    def before(number: int, module: Any, args: Any, kwargs: Any) -> None:
        visit_once(number, args[0] if args else kwargs["hidden_states"])

    def after_the_layers(module: Any, args: Any, output: Any) -> None:
        if (streams := output[0] if isinstance(output, tuple) else output).dim() == 4:
            visit_once(len(layers), streams)

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for number, module in enumerate((*layers, norm)):
            hook = functools.partial(before, number)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        hooks.enter_context(layers[-1].register_forward_hook(after_the_layers))
        hooks.enter_context(
            norm.register_forward_hook(lambda *call: visit_once(len(layers) + 1, call[2]))
        )
        device = model.device if model.device.type != "meta" else "cpu"
        return model(input_ids=torch.tensor([tokens], device=device), use_cache=False, **inputs)


def states_and_logits(model: Any, tokens: list[int], **inputs: Any) -> tuple[Any, Any]:
    """Run the model on `tokens`, and return its hidden states and its logits.

    For a model with N layers, the states are [tokens, N + 1, hidden]: the embedding and each
    layer's output, without the final norm. The logits are [tokens, vocabulary].
    """
    states: list[torch.Tensor] = []
    output = visit_states(model, tokens, lambda _, state: states.append(state.clone()), **inputs)
    return torch.stack(states[:-1], dim=1), output.logits[0]
