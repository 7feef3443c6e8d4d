"""Checks saved hidden states against a model's first layers and LM head, for `canary --weights`.

Only those weights are loaded, so the check can run on a CPU even for a large model.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from ..reference import decoder_parts, states_and_logits
from . import Answer, checkpoint

_DEFAULT_LAYER_ID = 2
_MAX_LAYERS = 8
_LAYER_WEIGHT = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
_NON_TEXT_WEIGHT = re.compile(r"vis(ion|ual)|audio|projector|(^|\.)mtp\.")
# Models with these config keys have several residual streams. Their LM head reads a mix of the
# streams, but id N holds only the mean, so the logprobs cannot be recomputed from it.
_MULTI_STREAM_KEYS = ("hc_mult", "hc_count", "attn_res_block_size")


class BadInputError(Exception):
    """The given weights or layer ids cannot be the ones that the server uses."""


def _load_config(weights: str, folder: Path) -> Any:
    try:
        with checkpoint.open_file(weights, "config.json") as file:
            (folder / "config.json").write_bytes(file.read())
    except Exception as error:
        raise BadInputError(
            f"its config.json could not be read ({type(error).__name__}). "
            "Give a model folder, or the name of a model on the Hugging Face Hub"
        ) from error
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _truncate_config(config: Any, count: int) -> None:
    """Reduce `config` to its first `count` layers, in place, including its per-layer lists."""
    text = config.get_text_config()
    for name, value in vars(text).items():
        if isinstance(value, list) and len(value) == text.num_hidden_layers and "layer" in name:
            del value[count:]
    text.num_hidden_layers = count


def _load_first_layers(
    weights: str, config: Any, count: int, folder: Path
) -> tuple[Any, list[str]]:
    """Load the model with only its first `count` layers.

    Return the model, and the names of the weights that were missing or had the wrong shape.
    """

    def is_wanted(name: str) -> bool:
        layer = _LAYER_WEIGHT.search(name)
        return not (_NON_TEXT_WEIGHT.search(name) or (layer and int(layer[1]) >= count))

    tensors = checkpoint.read_tensors(weights, is_wanted)
    quantization = vars(config).get("quantization_config") or {}
    checkpoint.dequantize_fp8(tensors, quantization.get("weight_block_size"))
    if quantization.get("quant_method") != "mxfp4":  # Transformers dequantizes mxfp4 itself.
        for holder in (config, config.get_text_config()):
            vars(holder).pop("quantization_config", None)
    save_file(tensors, folder / "model.safetensors")
    del tensors
    _truncate_config(config, count)
    kind = getattr(transformers, config.architectures[0], transformers.AutoModelForCausalLM)
    model, loading = kind.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    unloaded = [*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])]
    return model.eval(), [name for name in unloaded if not _NON_TEXT_WEIGHT.search(name)]


def _logprob_errors(model: Any, tokens: list[int], column: Any, served: Any) -> dict[str, float]:
    """Return how far the logprobs computed from one saved layer are from the server's, in nats.

    `column` holds that layer's states for `tokens`, and `served` holds the server's prompt
    logprobs. The result has two mean absolute differences. For the key "before", the states are
    taken to precede the final norm, so the norm and then the LM head are applied. For "after", they
    are taken to be normalized already, so only the LM head is applied.
    """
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
    """Measure saved hidden states against recomputed states, and against the server's logprobs.

    `saved` is [tokens, columns, hidden], with a column for each saved layer. `request` holds the
    model's name or folder (`weights`), the prompt (`tokens`), the server's prompt `logprobs`, and
    the expected layer ids (`layers`) or None. `folder` is for temporary files.

    In the result, `errors[column][layer_id]` is the column's median relative distance from that
    recomputed layer. Only the embedding and at most eight layers are recomputed. `nats[column]` is
    the result of `_logprob_errors`: how far the server's logprobs are from those that the LM head
    computes from the column. `nats` is empty for a model with several residual streams.
    `nats_of_a_shift` is a baseline for wrong data: the same error after deliberately shifting the
    last column by one token. `depth` is the model's full number of layers.
    """
    config = _load_config(request["weights"], folder)
    text, layers, tokens = config.get_text_config(), request["layers"], request["tokens"]
    depth, notes = text.num_hidden_layers, []
    if saved.shape[2] != text.hidden_size:
        raise BadInputError(
            f"its hidden size is {text.hidden_size}, "
            f"but the server saves vectors of size {saved.shape[2]}. "
            "Give the model that the server runs"
        )
    if layers and layers[-1] > depth:
        raise BadInputError(f"its layer ids are 0 to {depth}, but --layers includes {layers[-1]}")
    lowest = min((each for each in layers or [_DEFAULT_LAYER_ID] if 0 < each < depth), default=1)
    count = lowest if lowest <= _MAX_LAYERS else 1
    model, unloaded = _load_first_layers(request["weights"], config, count, folder)
    if outside := [name for name in unloaded if not _LAYER_WEIGHT.search(name)]:
        raise ValueError(f"the weight {outside[0]} could not be loaded from the checkpoint")
    states = states_and_logits(model, tokens)[0][:, : 1 if unloaded else None]
    if unloaded:
        notes.append(
            f"No decoder layer was recomputed, because the weight {unloaded[0]} could not be "
            "loaded. It may be quantized in a format other than fp8."
        )
    distances = (saved[:, :, None] - states[:, None]).norm(dim=-1) / states.norm(dim=-1)[:, None]
    served = torch.tensor(request["logprobs"])
    has_one_stream = not any(getattr(text, name, None) for name in _MULTI_STREAM_KEYS)
    return {
        "architecture": config.architectures[0],
        "depth": depth,
        "errors": distances.nan_to_num(1e9, 1e9).median(dim=0).values.tolist(),
        "nats": [
            _logprob_errors(model, tokens, each, served)
            for each in saved.unbind(1)
            if has_one_stream
        ],
        "nats_of_a_shift": min(
            _logprob_errors(model, tokens, saved[:, -1].roll(1, 0), served).values()
        ),
        "notes": notes,
    }


def answers(scratch: Path, rows: Any, **request: Any) -> Iterator[Answer]:
    """Compare the saved hidden states, `rows`, with the model, and yield `measure`'s result.

    This is the subprocess's entry point. If the user's --weights or --layers cannot be what the
    server uses, yield {"bad_input": message} instead.
    """
    try:
        yield measure(request, torch.from_numpy(rows), scratch)
    except BadInputError as error:
        yield {"bad_input": str(error)}
