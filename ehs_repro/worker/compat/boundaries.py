"""Copies the residual stream between the layers of a vLLM model.

The copies are the expected values that extracted hidden states are compared with, so none of vLLM's
own hidden-state capture code is used.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from ...final_state import FinalState, FinalStateKind
from ...virtual_gpu import around
from ..errors import CannotBuildError
from ..models.architectures.head import AMPLIFICATION, measure_final_state

_LAYER_LISTS = ("layers", "h", "blocks")
# Layer methods with these prefixes are wrapped. PyTorch's forward hooks would miss a model that
# calls a layer's methods directly.
_LAYER_METHODS = ("forward", "input_norm")
_ONE_GREEDY_TOKEN = SamplingParams(max_tokens=1, temperature=0, detokenize=False)


def _decoder(model: Any, depth: int) -> tuple[list[Any], Any]:
    """Return the model's decoder layers, and its final norm if that is named `norm`."""
    for module in model.modules():
        for name in _LAYER_LISTS:
            layers = getattr(module, name, None)
            if isinstance(layers, torch.nn.ModuleList) and len(layers) == depth:
                return [*layers], getattr(module, "norm", None)
    raise CannotBuildError(
        f"ehs-repro cannot find the list of {depth} decoder layers in vLLM's {type(model).__name__}"
    )


def _copies(values: Any) -> list[Tensor]:
    """Return float32 CPU copies of the floating-point tensors in `values` that are at least 2-D.

    Those are the hidden states among a layer's arguments or results. Copies are needed because vLLM
    later modifies these tensors in place.
    """
    values = values if isinstance(values, (tuple, list)) else [values]
    states = [each for each in values if isinstance(each, Tensor) and each.is_floating_point()]
    return [each.to("cpu", torch.float32, copy=True) for each in states if each.dim() > 1]


def _stream(parts: list[Tensor], is_summed: bool = False) -> Tensor:
    """Return the residual stream, [tokens, hidden], from a decoder layer's inputs or outputs.

    `parts` is usually (hidden_states, residual), and the two are added unless `is_summed` says that
    the first already includes the residual. For a model with hyper-connections, which has several
    residual streams, return their mean.
    """
    first, *rest = parts
    if first.dim() == 3:
        return first.mean(1)
    if len(rest) >= 3 and rest[0].dim() == 3:
        streams, gains, mix = rest[:3]
        return (gains.reshape(len(first), -1, 1) * first[:, None] + mix.mT @ streams).mean(1)
    return first if is_summed or not rest else first + rest[0]


class Boundaries:
    """Records the inputs and outputs of each decoder layer in a single-rank vLLM engine."""

    def __init__(self, llm: Any, depth: int) -> None:
        self._llm, self._depth = llm, depth
        (self._model,) = llm.apply_model(lambda model: model)
        self._inputs: dict[object, list[Tensor]] = {}
        self._outputs: dict[object, list[Tensor]] = {}
        self._final: Any = None
        layers, self._norm = _decoder(self._model, depth)
        # Inkling2 calls each layer's submodules and never the layer itself. The last submodule,
        # `mlp_sconv`, produces the layer's hidden state.
        self._is_inkling = hasattr(layers[0], "mlp_sconv")
        layers = [getattr(layer, "mlp_sconv", layer) for layer in layers]
        for key, module in [*enumerate(layers), *([("norm", self._norm)] if self._norm else [])]:
            for name in dir(type(module)):
                if name.startswith(_LAYER_METHODS):
                    around(module, name)(functools.partial(self._record_call, key))
        around(self._model, "forward")(self._keep_the_output)

    def _record_call(self, key: object, call: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the layer `key`, and copy the layer's inputs and outputs.

        If several of a layer's methods run, the first one's inputs and the last one's outputs are
        kept.
        """
        self._inputs.setdefault(key, _copies([*args, *kwargs.values()]))
        output = call(*args, **kwargs)
        self._outputs[key] = _copies(output)
        return output

    def _keep_the_output(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self._final = output.clone()
        return output

    def _layers_add_the_residual(self) -> bool:
        """Return True if the first tensor that a decoder layer returns includes the residual.

        Most vLLM layers return (output, residual) and leave the addition to the next norm, but some
        return (output + residual, residual). The last recorded call of the final norm shows which
        convention this model uses.
        """
        normed, last = self._inputs.get("norm", []), self._outputs[self._depth - 1]
        if len(normed) < 2 or self._norm is None:
            return len(normed) == 1 and torch.equal(normed[0], last[0])
        # The norm may accept a residual without adding it, so compare its output with and without
        # one.
        with_residual = self._outputs["norm"][0]
        with torch.inference_mode():
            without_residual = _copies(self._norm(normed[0].to(self._final)))[0]
        return torch.equal(without_residual, with_residual)

    def states_and_logits(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        """Run a prompt, and return its hidden states, [tokens, depth + 1, hidden], and logits."""
        self._inputs, self._outputs = {}, {}
        self._llm.generate({"prompt_token_ids": tokens}, _ONE_GREEDY_TOKEN, use_tqdm=False)
        if not (self._inputs.get(0) and all(map(self._outputs.get, range(self._depth)))):
            raise CannotBuildError(
                "ehs-repro does not recognise how this model's layers pass on their hidden states"
            )
        is_summed = self._layers_add_the_residual()
        states = [_stream(self._inputs[0][:1])]
        states += [_stream(self._outputs[layer], is_summed) for layer in range(self._depth)]
        # For Inkling2, the last layer id means the LM head's input, which its drafter expects.
        if self._is_inkling:
            states[0], states[-1] = self.embeddings(tokens), _copies(self._final)[0]
        with torch.inference_mode():
            logits = self._model.compute_logits(self._final[: len(tokens)])
        return torch.stack([each[: len(tokens)] for each in states], dim=1), _copies(logits)[0]

    def final_state(self, tokens: list[int]) -> FinalState:
        """Run a prompt, and measure how the logits follow from the last layer id's states."""
        heads: list[Any] = []
        with contextlib.ExitStack() as hooks:
            for each in self._model.modules():
                if isinstance(each, LogitsProcessor):
                    note = each.register_forward_pre_hook(lambda _, given: heads.append(given[0]))
                    hooks.enter_context(note)
            states, logits = self.states_and_logits(tokens)
        if not heads:
            raise CannotBuildError("ehs-repro cannot find this model's LM head")
        (weight,), last = _copies(heads[-1].weight[: logits.shape[1]]), states[:, -1]
        inputs: dict[FinalStateKind, Tensor] = {"after-norm": last}
        with torch.inference_mode():
            # Some models apply the final norm in compute_logits, so amplify the head's weights.
            original = heads[-1].weight.clone()
            heads[-1].weight.mul_(AMPLIFICATION)
            (amplified,) = _copies(self._model.compute_logits(self._final[: len(tokens)]))
            heads[-1].weight.copy_(original)
            if self._norm:
                inputs["before-norm"] = _copies(self._norm(last.to(self._final)))[0]
        return measure_final_state(inputs, lambda rows: rows @ weight.T, logits, amplified)

    def embeddings(self, tokens: list[int]) -> Tensor:
        with torch.inference_mode():
            return _copies(self._model.embed_input_ids(torch.tensor(tokens, device="cuda")))[0]
