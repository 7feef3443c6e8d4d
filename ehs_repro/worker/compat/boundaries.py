"""Copies the residual stream between the layers of a vLLM model, with none of its capture code."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm import SamplingParams

from ...virtual_gpu import around
from ..errors import CannotBuildError

_LAYER_LISTS = ("layers", "h", "blocks")
# Torch's hooks would miss a model that calls a layer's parts by name.
_ENTRANCES = ("forward", "input_norm")
_PLAIN = SamplingParams(max_tokens=1, temperature=0, detokenize=False)


def _decoder(model: Any, depth: int) -> tuple[list[Any], Any]:
    """Its layers, and its final norm if it has one of the usual name."""
    for module in model.modules():
        for name in _LAYER_LISTS:
            layers = getattr(module, name, None)
            if isinstance(layers, torch.nn.ModuleList) and len(layers) == depth:
                return [*layers], getattr(module, "norm", None)
    raise CannotBuildError(f"no list of {depth} layers was found in {type(model).__name__}")


def _copies(values: Any) -> list[Tensor]:
    """Of the states among them. They are changed in place later."""
    values = values if isinstance(values, (tuple, list)) else [values]
    states = [each for each in values if isinstance(each, Tensor) and each.is_floating_point()]
    return [each.to("cpu", torch.float32, copy=True) for each in states if each.dim() > 1]


def _stream(parts: list[Tensor], is_summed: bool = False) -> Tensor:
    """[tokens, hidden], from what a layer passes on. Of several streams, it is their mean."""
    first, *rest = parts
    if first.dim() == 3:
        return first.mean(1)
    if len(rest) >= 3 and rest[0].dim() == 3:
        streams, gains, mix = rest[:3]
        return (gains.reshape(len(first), -1, 1) * first[:, None] + mix.mT @ streams).mean(1)
    return first if is_summed or not rest else first + rest[0]


class Boundaries:
    def __init__(self, llm: Any, depth: int) -> None:
        self._llm, self._depth = llm, depth
        (self._model,) = llm.apply_model(lambda model: model)
        self._given: dict[object, list[Tensor]] = {}
        self._returned: dict[object, list[Tensor]] = {}
        self._final: Any = None
        layers, norm = _decoder(self._model, depth)
        self._norm = norm
        # Inkling2 calls only its layers' parts. The last of them writes the layer's state.
        self._is_inkling = hasattr(layers[0], "mlp_sconv")
        layers = [getattr(layer, "mlp_sconv", layer) for layer in layers]
        for key, module in [*enumerate(layers), *([("norm", norm)] if norm else [])]:
            for name in dir(type(module)):
                if name.startswith(_ENTRANCES):
                    around(module, name)(functools.partial(self._watch, key))
        around(self._model, "forward")(self._keep_the_output)

    def _watch(self, key: object, call: Any, *args: Any, **kwargs: Any) -> Any:
        """The first call's input counts, and the last call's output."""
        self._given.setdefault(key, _copies([*args, *kwargs.values()]))
        output = call(*args, **kwargs)
        self._returned[key] = _copies(output)
        return output

    def _keep_the_output(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        self._final = output.clone()
        return output

    def _layers_add_the_residual(self) -> bool:
        """Some layers return a residual beside the sum that holds it. The final norm tells."""
        normed, last = self._given.get("norm", []), self._returned[self._depth - 1]
        if len(normed) < 2 or self._norm is None:
            return len(normed) == 1 and torch.equal(normed[0], last[0])
        given_both = self._returned["norm"][0]  # It may take a residual, and add nothing.
        with torch.inference_mode():
            given_one = _copies(self._norm(normed[0].to(self._final)))[0]
        return torch.equal(given_one, given_both)

    def states_and_logits(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        self._given, self._returned = {}, {}
        self._llm.generate({"prompt_token_ids": tokens}, _PLAIN, use_tqdm=False)
        if not (self._given.get(0) and all(map(self._returned.get, range(self._depth)))):
            raise CannotBuildError("its layers pass on their state in a way that is not known")
        is_summed = self._layers_add_the_residual()
        states = [_stream(self._given[0][:1])]
        states += [_stream(self._returned[layer], is_summed) for layer in range(self._depth)]
        if self._is_inkling:  # Its id N is what the head reads, as its own drafter wants.
            states[0], states[-1] = self.embeddings(tokens), _copies(self._final)[0]
        with torch.inference_mode():
            logits = self._model.compute_logits(self._final[: len(tokens)])
        return torch.stack([each[: len(tokens)] for each in states], dim=1), _copies(logits)[0]

    def embeddings(self, tokens: list[int]) -> Tensor:
        with torch.inference_mode():
            return _copies(self._model.embed_input_ids(torch.tensor(tokens, device="cuda")))[0]
