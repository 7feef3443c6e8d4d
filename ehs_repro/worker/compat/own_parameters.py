"""Weights for a model that only vLLM has, seeded under the names of its own parameters.

The reference loads first, on one rank, and writes each parameter whole. Every later engine reads
those, and has vLLM's own loaders split them among its ranks.
"""

import inspect
import re
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...virtual_gpu import around
from ..models.architectures.checkpoint import OWN_PARAMETERS
from ..models.architectures.model_spec import Blueprint

# With attention quieter and the MLP louder, a rank's part of the MLP's output is hard to lose.
_GAINS = {r"o_proj|wo_b|out_proj": 0.5, r"down_proj|w2_weight|\.w2\.": 2.0}
# A drafter has loud attention, so that one wrong entry in its cache shows.
_GAINS_OF_A_DRAFTER = {r"o_proj|wo_b|out_proj": 2.0}
_EXPERTS = 4
_SIZES = ":sizes"


def _seeded(
    name: str, parameter: Tensor, centres: dict[str, float], gains: dict[str, float]
) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if parameter.itemsize == 1:  # NVFP4: pairs of codes, and a scale for each 16.
        codes = torch.randint(256, parameter.shape, generator=generator)
        scales = (1 + codes / 256) / 64
        return (scales if parameter.is_floating_point() else codes).to(parameter.dtype)
    if name.endswith("draft_id_to_target_id"):  # Offsets, with which each id stays itself.
        return torch.zeros_like(parameter, device="cpu")
    if not parameter.is_floating_point():  # A table of experts by token.
        shuffled = torch.rand((*parameter.shape[:-1], _EXPERTS), generator=generator).argsort()
        return shuffled[..., : parameter.shape[-1]].to(parameter.dtype).contiguous()
    noise = torch.randn(parameter.shape, generator=generator, dtype=torch.float32)
    if sum(size > 1 for size in parameter.shape) > 1:
        gain = next((gain for names, gain in gains.items() if re.search(names, name)), 1.0)
        spread = 1.0 if "embed" in name else gain / parameter.shape[-1] ** 0.5
        return (spread * noise).to(parameter.dtype)
    centres = centres | {r"norm\w*\.weight|scale|amax": 1.0}
    centre = next((value for names, value in centres.items() if re.search(names, name)), 0.0)
    return (centre + 0.1 * noise).to(parameter.dtype)


def _sizes_of_shards(model: Any) -> dict[str, Tensor]:
    """Of each weight that holds several projections."""
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear

    return {
        f"{name}.weight{_SIZES}": torch.tensor(
            getattr(module, "_checkpoint_output_sizes", module.output_sizes), device="cpu"
        )
        for name, module in model.named_modules()
        if isinstance(module, MergedColumnParallelLinear)
    }


def _load(name: str, parameter: Any, wholes: dict[str, Tensor]) -> None:
    whole, sizes = wholes[name], wholes.get(name + _SIZES)
    if parameter.shape == whole.shape:
        parameter.data.copy_(whole)
        return
    takes = inspect.signature(parameter.weight_loader).parameters
    if sizes is not None:
        for shard, part in enumerate(whole[: sizes.sum()].split(sizes.tolist())):
            parameter.weight_loader(parameter, part, shard)
    elif name.endswith("conv1d.weight") and "loaded_shard_id" in takes:  # Queries, keys, values.
        for shard, part in enumerate(whole.chunk(3)):
            parameter.weight_loader(parameter, part, shard)
    elif (kind := re.search(r"\.(w13|w2)_\w+$", name)) and "expert_id" in takes:
        shards = ("w1", "w3") if kind[1] == "w13" else ("w2",)
        for expert, weights in enumerate(whole):
            for which, part in zip(shards, weights.chunk(len(shards)), strict=True):
                parameter.weight_loader(parameter, part, name, which, expert)
    else:
        parameter.weight_loader(parameter, whole)


def _know_the_config(model_type: str) -> None:
    """One whose class is remote code becomes a plain holder of its fields."""
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    if model_type not in _CONFIG_REGISTRY and model_type not in transformers.CONFIG_MAPPING:
        _CONFIG_REGISTRY[model_type] = PlainConfig
        PlainConfig.model_type = model_type


class PlainConfig(transformers.PretrainedConfig):
    """It is pickled by name between vLLM's processes."""


def _norms_that_add_one(model: Any) -> dict[str, float]:
    """Centred on 1, they would double queries and keys, and attention would magnify rounding."""
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm

    names = (name for name, each in model.named_modules() if isinstance(each, GemmaRMSNorm))
    return {re.escape(f"{name}.weight"): 0.0 for name in names}


def _loader(path: Path, centres: dict[str, float] | None, gains: dict[str, float]) -> Any:
    """With no `centres`, the model's own classes tell them."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    class Loader(DummyModelLoader):
        def load_weights(self, model: Any, model_config: Any) -> None:
            parameters = dict(model.named_parameters())
            if not path.exists():
                own = _norms_that_add_one(model) if centres is None else centres
                seeded = {name: _seeded(name, p, own, gains) for name, p in parameters.items()}
                save_file(seeded | _sizes_of_shards(model), path)
            wholes = load_file(path)
            for name, parameter in parameters.items():
                _load(name, parameter, wholes)

    return Loader


def prepare(blueprint: Blueprint, path: Path) -> None:
    from vllm.model_executor.model_loader import register_model_loader

    _know_the_config(blueprint.fields.get("model_type", ""))
    register_model_loader(OWN_PARAMETERS)(_loader(path, blueprint.family.centred, _GAINS))


def prepare_drafter(path: Path | None) -> None:
    """With no path, it has a checkpoint. Not every runner heeds `draft_load_config`."""
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader

    kind = _loader(path, None, _GAINS_OF_A_DRAFTER) if path else DefaultModelLoader

    @around(BaseModelLoader, "load_model")
    def load(load_model: Any, loader: Any, vllm_config: Any, model_config: Any, **more: Any) -> Any:
        loader = kind(LoadConfig()) if model_config.runner_type == "draft" else loader
        return load_model(loader, vllm_config, model_config, **more)
