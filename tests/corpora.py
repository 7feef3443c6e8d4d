"""Writers for the file layouts in which vLLM and the training tools save hidden states.

Each writer takes (folder, file number, states, token ids) and returns the file's path. `states` has
the shape [tokens, layers, hidden], and its last layer is the model's final hidden state.
"""

import gzip

import torch
from safetensors.torch import save_file


def _plain(folder, number, states, tokens, **extra):
    tensors = {"hidden_states": states.contiguous(), "token_ids": tokens, **extra}
    save_file(tensors, path := folder / f"hs_{number}.safetensors")
    return path


def _fp8(folder, number, states, tokens):
    scales = (states.float().abs().amax(dim=(1, 2), keepdim=True) / 448).clamp_min(1e-12)
    quantized = (states / scales).to(torch.float8_e4m3fn)
    return _plain(folder, number, quantized, tokens, hidden_states_scales=scales)


def _pickled(name, inner_key, final_key, batched=False):
    """Return a writer for a `torch.save` layout with this file name pattern and these keys.

    The inner layers are concatenated under `inner_key`, and the final state goes under `final_key`.
    If `final_key` is None, all the layers go under `inner_key`.
    """

    def write(folder, number, states, tokens):
        states, tokens = (states[None], tokens[None]) if batched else (states, tokens)
        # These are views of one storage, and torch saves the whole storage.
        record = {
            inner_key: states[..., :-1, :].flatten(-2),
            final_key: states[..., -1, :],
            "input_ids": tokens,
        }
        record = record if final_key else {inner_key: states.flatten(-2), "input_ids": tokens}
        record["loss_mask"] = torch.ones_like(tokens, dtype=torch.bool)
        path = folder / name.format(number)
        with (gzip.open if name.endswith(".gz") else open)(path, "wb") as file:
            torch.save(record | {"data_id": "a", "metadata": {"range": range(3)}}, file)
        return path

    return write


def _speculators_list(folder, number, states, tokens):
    record = {"input_ids": tokens, "hidden_states": [each.clone() for each in states.unbind(1)]}
    torch.save(
        record | {"loss_mask": torch.ones_like(tokens)}, path := folder / f"data_{number}.pt"
    )
    return path


LAYOUTS = {
    "plain": _plain,
    "fp8": _fp8,
    "speculators-list": _speculators_list,
    "dspark": _pickled("data_{}.ckpt", "hidden_states", "target_last_hidden_states", batched=True),
    "specforge": _pickled("data_{}.ckpt", "aux_hidden_state", "hidden_state", batched=True),
    "gzip": _pickled("data_{}.ckpt.gz", "aux_hidden_state", "hidden_state", batched=True),
    "modelopt": _pickled("{}.pt", "aux_hidden_states", "hidden_states"),
    "torchspec": _pickled("s{}.pt", "hidden_states", "last_hidden_states"),
}
# DFlash files have no separate final state, so nothing in them gives the width of one layer.
WITH_DFLASH = LAYOUTS | {"dflash": _pickled("data_{}.ckpt", "hidden_states", None, batched=True)}


def save_plain(path, seed):
    """Write a healthy file in vLLM's layout, and return its token ids."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(1000, (20,), generator=generator)
    states = torch.randn((20, 3, 64), generator=generator).bfloat16()
    save_file({"hidden_states": states, "token_ids": tokens}, path)
    return tokens.tolist()
