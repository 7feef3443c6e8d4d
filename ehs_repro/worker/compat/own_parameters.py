"""Generates seeded random weights for a model that vLLM implements and Transformers does not.

There is no checkpoint for such a model, so the weights are keyed by vLLM's parameter names. The
engine that computes the expected values loads first, on one rank, and saves each parameter
unsharded. Later engines read that file, and vLLM's own weight loaders shard the parameters across
ranks.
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
from ..models.architectures.model_spec import ModelSpec
from ..process import inheritance

# Scale attention's output down and the MLP's up, so that a rank's missing share of the MLP output
# is easy to detect.
_GAINS = {r"o_proj|wo_b|out_proj": 0.5, r"down_proj|w2_weight|\.w2\.": 2.0}
# In a drafter, scale attention's output up, so that one wrong KV-cache entry is easy to detect.
_DRAFTER_GAINS = {r"o_proj|wo_b|out_proj": 2.0}
# These weight loaders must run even on one rank. KDA's also fill the buffers of its fused decode
# kernels.
_LOADERS_THAT_DO_MORE = r"^_make_decode_"
_EXPERTS = 4
_SIZES = ":sizes"


def _seeded(
    name: str, parameter: Tensor, centres: dict[str, float], gains: dict[str, float]
) -> Tensor:
    """Return random values for a parameter, seeded by its name.

    `centres` and `gains` are keyed by regular expressions on parameter names. `centres` gives the
    mean of a vector's values, and `gains` gives a factor for a matrix's standard deviation.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    # NVFP4 stores two 4-bit codes in each byte, and one scale for every 16 values.
    if parameter.itemsize == 1:
        codes = torch.randint(256, parameter.shape, generator=generator)
        scales = (1 + codes / 256) / 64
        return (scales if parameter.is_floating_point() else codes).to(parameter.dtype)
    # These are offsets, so zeros map each token id to itself.
    if name.endswith("draft_id_to_target_id"):
        return torch.zeros_like(parameter, device="cpu")
    if not parameter.is_floating_point():  # This table routes each token id to its experts.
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
    """Return the output sizes of the projections in each fused (merged) linear weight."""
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear

    return {
        f"{name}.weight{_SIZES}": torch.tensor(
            getattr(module, "_checkpoint_output_sizes", module.output_sizes), device="cpu"
        )
        for name, module in model.named_modules()
        if isinstance(module, MergedColumnParallelLinear) or _indexer_shards(module)
    }


def _indexer_shards(layer: Any) -> list[str] | None:
    """Return the shard names of a QKV projection that also holds an indexer's, and else None."""
    names = [*getattr(layer, "shard_ids", ())]
    return names if "index_k" in names else None


def _load(name: str, parameter: Any, unsharded: dict[str, Tensor]) -> None:
    """Load this rank's shard of a parameter from the unsharded weights."""
    whole, sizes = unsharded[name], unsharded.get(name + _SIZES)
    loader = getattr(getattr(parameter, "weight_loader", None), "__qualname__", "")
    if parameter.shape == whole.shape and not re.search(_LOADERS_THAT_DO_MORE, loader):
        parameter.data.copy_(whole)
        return
    takes = inspect.signature(parameter.weight_loader).parameters
    if sizes is not None:
        parts = whole[: sizes.sum()].split(sizes.tolist())
        names = _indexer_shards(getattr(parameter.weight_loader, "__self__", None))
        for shard, part in zip(names or range(len(parts)), parts, strict=True):
            parameter.weight_loader(parameter, part, shard)
    elif name.endswith("conv1d.weight") and "loaded_shard_id" in takes:
        # This convolution weight holds the queries, keys and values, in that order.
        for shard, part in enumerate(whole.chunk(3)):
            parameter.weight_loader(parameter, part, shard)
    elif (kind := re.search(r"\.(w13|w2)_\w+$", name)) and "expert_id" in takes:
        shards: tuple[str, ...] = ("w1", "w3") if kind[1] == "w13" else ("w2",)
        down = unsharded.get(name.replace("w13_weight", "w2_weight"), whole)
        if name.endswith("w13_weight") and whole.shape[1] == down.shape[-1]:
            shards = ("w1",)  # These experts have no gate.
        for expert, weights in enumerate(whole):
            for which, part in zip(shards, weights.chunk(len(shards)), strict=True):
                parameter.weight_loader(parameter, part, name, which, expert)
    else:
        parameter.weight_loader(parameter, whole)


def _register_config(model_type: str) -> None:
    """Register PlainConfig for a model type whose config class exists only as remote code."""
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    if model_type not in _CONFIG_REGISTRY and model_type not in transformers.CONFIG_MAPPING:
        _CONFIG_REGISTRY[model_type] = PlainConfig
        PlainConfig.model_type = model_type


class PlainConfig(transformers.PretrainedConfig):
    """A config that only stores its fields.

    The class is at module level because vLLM pickles configs to send them between processes.
    """


def _norms_that_add_one(model: Any) -> dict[str, float]:
    """Return a mean of 0 for the weight of each GemmaRMSNorm, keyed by name pattern.

    These norms multiply by 1 + weight. Weights near 1 would double the queries and keys, and
    attention would then amplify rounding error.
    """
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm

    names = (name for name, each in model.named_modules() if isinstance(each, GemmaRMSNorm))
    return {re.escape(f"{name}.weight"): 0.0 for name in names}


def _loader(path: Path, centres: dict[str, float] | None, gains: dict[str, float]) -> Any:
    """Return a vLLM loader class that reads weights from `path`, generating that file if missing.

    `centres` and `gains` are keyed by regular expressions on parameter names. `centres` gives the
    mean of a generated vector, and `gains` gives a factor for a generated matrix's standard
    deviation. If `centres` is None, the weights of each GemmaRMSNorm get the mean 0, and not the
    mean 1 that other norms get.
    """
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    class Loader(DummyModelLoader):
        def load_weights(self, model: Any, model_config: Any) -> None:
            parameters = dict(model.named_parameters())
            if not path.exists():
                own = _norms_that_add_one(model) if centres is None else centres
                seeded = {name: _seeded(name, p, own, gains) for name, p in parameters.items()}
                save_file(seeded | _sizes_of_shards(model), path)
            unsharded = load_file(path)
            for name, parameter in parameters.items():
                _load(name, parameter, unsharded)

    return Loader


def prepare(spec: ModelSpec, path: Path) -> None:
    """Register a vLLM load format that gives the target model seeded random weights.

    The weights are stored at `path`. A config class is registered too, if neither vLLM nor
    Transformers has one for the model type.
    """
    inheritance.set_up(_register_config, spec.fields.get("model_type", ""))
    inheritance.set_up(_register_load_format, path, spec.family.centred)


def _register_load_format(path: Path, centres: dict[str, float]) -> None:
    from vllm.model_executor.model_loader import register_model_loader

    register_model_loader(OWN_PARAMETERS)(_loader(path, centres, _GAINS))


def prepare_drafter(path: Path | None) -> None:
    """Make vLLM load seeded random weights for the drafter, stored in the file `path`.

    If `path` is None, vLLM loads the drafter's own checkpoint with its default loader. This wraps
    `load_model`, because some model runners ignore `draft_load_config`.
    """
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader

    kind = _loader(path, None, _DRAFTER_GAINS) if path else DefaultModelLoader

    @around(BaseModelLoader, "load_model")
    def load(load_model: Any, loader: Any, vllm_config: Any, model_config: Any, **more: Any) -> Any:
        loader = kind(LoadConfig()) if model_config.runner_type == "draft" else loader
        return load_model(loader, vllm_config, model_config, **more)
