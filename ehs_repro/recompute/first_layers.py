"""Measures saved columns against a model's first layers and its LM head, for `canary`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from ..reference import decoder_parts, states_and_logits
from . import Answer, checkpoint

_USUAL_ID = 2
_MOST_LAYERS = 8
_OF_A_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
_NOT_OF_THE_TEXT = re.compile(r"vis(ion|ual)|audio|projector|(^|\.)mtp\.")
# Their head reads a mix of several streams, of which id N is only the mean.
_OF_SEVERAL_STREAMS = ("hc_mult", "hc_count", "attn_res_block_size")


class BadInputError(Exception):
    """These are not the weights or the ids of the server."""


def _config(weights: str, folder: Path) -> Any:
    try:
        with checkpoint.open_file(weights, "config.json") as file:
            (folder / "config.json").write_bytes(file.read())
    except Exception as error:
        raise BadInputError(f"its config.json cannot be had ({type(error).__name__})") from error
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _cut(config: Any, count: int) -> None:
    text = config.get_text_config()
    for name, value in vars(text).items():
        if isinstance(value, list) and len(value) == text.num_hidden_layers and "layer" in name:
            del value[count:]
    text.num_hidden_layers = count


def _first_layers(weights: str, config: Any, count: int, folder: Path) -> tuple[Any, list[str]]:
    """The model with only that many layers, and the names of the weights that it did not get."""

    def is_wanted(name: str) -> bool:
        layer = _OF_A_LAYER.search(name)
        return not (_NOT_OF_THE_TEXT.search(name) or (layer and int(layer[1]) >= count))

    tensors = checkpoint.read_tensors(weights, is_wanted)
    quantization = vars(config).get("quantization_config") or {}
    checkpoint.dequantize_fp8(tensors, quantization.get("weight_block_size"))
    if quantization.get("quant_method") != "mxfp4":  # That one Transformers undoes by itself.
        for holder in (config, config.get_text_config()):
            vars(holder).pop("quantization_config", None)
    save_file(tensors, folder / "model.safetensors")
    del tensors
    _cut(config, count)
    kind = getattr(transformers, config.architectures[0], transformers.AutoModelForCausalLM)
    model, loading = kind.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    lacking = [*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])]
    return model.eval(), [name for name in lacking if not _NOT_OF_THE_TEXT.search(name)]


def _nats(model: Any, tokens: list[int], column: Any, served: Any) -> dict[str, float]:
    """How far the head's logprobs are from the server's, for each way to read the column."""
    norm = decoder_parts(model)[1]
    nats = {}
    for side, state in {"before": norm(column[None]), "after": column[None]}.items():
        with norm.register_forward_hook(lambda *call, state=state: state):
            logprobs = states_and_logits(model, tokens)[1].log_softmax(-1)
        own = logprobs[range(len(served)), tokens[1:]]
        nats[side] = float((own - served).abs().mean().nan_to_num(1e9, 1e9))
    return nats


@torch.no_grad()
def measure(request: dict[str, Any], saved: torch.Tensor, folder: Path) -> dict[str, Any]:
    config = _config(request["weights"], folder)
    text, layers, tokens = config.get_text_config(), request["layers"], request["tokens"]
    depth, notes = text.num_hidden_layers, []
    if saved.shape[2] != text.hidden_size:
        raise BadInputError(f"its hidden size is {text.hidden_size}, not {saved.shape[2]}")
    if layers and layers[-1] > depth:
        raise BadInputError(f"it has ids 0 to {depth}, and --layers has {layers[-1]}")
    lowest = min((each for each in layers or [_USUAL_ID] if 0 < each < depth), default=1)
    count = lowest if lowest <= _MOST_LAYERS else 1
    model, lacking = _first_layers(request["weights"], config, count, folder)
    if outside := [name for name in lacking if not _OF_A_LAYER.search(name)]:
        raise ValueError(f"the checkpoint has no {outside[0]}")
    states = states_and_logits(model, tokens)[0][:, : 1 if lacking else None]
    if lacking:
        notes.append(f"No layer was recomputed, as {lacking[0]} is not stored as fp8 or plainly.")
    apart = (saved[:, :, None] - states[:, None]).norm(dim=-1) / states.norm(dim=-1)[:, None]
    served = torch.tensor(request["logprobs"])
    has_one_stream = not any(getattr(text, name, None) for name in _OF_SEVERAL_STREAMS)
    return {
        "architecture": config.architectures[0],
        "depth": depth,
        "errors": apart.nan_to_num(1e9, 1e9).median(dim=0).values.tolist(),
        "nats": [_nats(model, tokens, each, served) for each in saved.unbind(1) if has_one_stream],
        "nats_of_a_shift": min(_nats(model, tokens, saved[:, -1].roll(1, 0), served).values()),
        "notes": notes,
    }


def answers(scratch: Path, rows: Any, **request: Any) -> Iterator[Answer]:
    try:
        yield measure(request, torch.from_numpy(rows), scratch)
    except BadInputError as error:
        yield {"bad_input": str(error)}
