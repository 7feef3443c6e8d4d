"""Reads selected tensors of a checkpoint, from a folder or the Hub, without fetching the others."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from huggingface_hub import HfFileSystem, try_to_load_from_cache
from safetensors.torch import load

from ..saved_files.layouts.header import read_entries

_INDEX = "model.safetensors.index.json"
_SCALES = ("_scale_inv", "_scale")


def open_file(model: str, name: str) -> IO[bytes]:
    """Open one of a model's files from its folder, the local Hub cache, or the Hub."""
    if os.path.isdir(model):  # noqa: PTH112 (Unlike Path.is_dir, it accepts any string.)
        return Path(model, name).open("rb")
    if isinstance(cached := try_to_load_from_cache(model, name), str):
        return Path(cached).open("rb")
    return HfFileSystem().open(f"{model}/{name}", "rb", cache_type="none")


def _tensors_of(file: IO[bytes], is_wanted: Callable[[str], bool]) -> dict[str, torch.Tensor]:
    """Read the wanted tensors from one safetensors file, which may be remote.

    The safetensors library reads only local files or complete byte strings. Each tensor's bytes are
    therefore given a header of their own, and loaded as a one-tensor file.
    """
    entries, data_start = read_entries(file, file.seek(0, os.SEEK_END))
    tensors: dict[str, torch.Tensor] = {}
    for name, entry in entries.items():
        if is_wanted(name):
            start, end = entry["data_offsets"]
            header = json.dumps({name: entry | {"data_offsets": [0, end - start]}}).encode()
            file.seek(data_start + start)
            tensors |= load(len(header).to_bytes(8, "little") + header + file.read(end - start))
    return tensors


def read_tensors(model: str, is_wanted: Callable[[str], bool]) -> dict[str, torch.Tensor]:
    """Read the tensors whose names `is_wanted` accepts, from whichever shards hold them."""
    try:
        with open_file(model, _INDEX) as index:
            shard_of = json.load(index)["weight_map"]
        shards = sorted({shard for name, shard in shard_of.items() if is_wanted(name)})
    except FileNotFoundError:
        shards = ["model.safetensors"]
    tensors: dict[str, torch.Tensor] = {}
    for shard in shards:
        with open_file(model, shard) as file:
            tensors |= _tensors_of(file, is_wanted)
    return tensors


def dequantize_fp8(tensors: dict[str, torch.Tensor], block: Any) -> None:
    """Convert the fp8 weights in `tensors` to bfloat16, in place, and remove their scales.

    `block` is the (rows, columns) size of the blocks that share a scale. It is None if there is one
    scale per row or per matrix.
    """
    for name in [name for name, each in tensors.items() if each.dtype == torch.float8_e4m3fn]:
        weight = tensors[name].float()
        (key,) = (name + ending for ending in _SCALES if name + ending in tensors)
        scales = tensors.pop(key).float()
        if block:
            scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            scales = scales[..., : weight.shape[-2], : weight.shape[-1]]
        tensors[name] = (weight * scales).bfloat16()
