"""Builds vLLM's recurrent layers (mixers), whose location differs between releases."""

import inspect
from typing import Any

from .registry import model_class

_WITH_GDN, _WITH_MAMBA2 = "Qwen3NextForCausalLM", "NemotronHForCausalLM"


def build(kind: str, vllm_config: Any, prefix: str) -> Any:
    """Return a new mixer of the given kind: "GDN_ATTN", "SHORT_CONV", or otherwise Mamba2."""
    config = vllm_config.model_config.hf_config
    shared = {
        "model_config": vllm_config.model_config,
        "cache_config": vllm_config.cache_config,
        "prefix": f"{prefix}.mixer",
    }
    # The GDN class and its arguments often change between releases. The decoder layer that contains
    # it is stable, so build that layer and take its mixer.
    if kind == "GDN_ATTN":
        layer = model_class(_WITH_GDN, "Qwen3NextDecoderLayer")
        return layer(vllm_config, "linear_attention", prefix).linear_attn
    if kind == "SHORT_CONV":
        from vllm.model_executor.layers.mamba.short_conv import ShortConv

        return ShortConv(config, config.hidden_size, 0, **shared)
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    return MambaMixer2(
        config.hidden_size,
        config.ssm_state_size,
        config.conv_kernel,
        config.mamba_num_heads * config.mamba_head_dim,
        use_conv_bias=False,
        use_bias=False,
        n_groups=config.n_groups,
        num_heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        rms_norm_eps=config.rms_norm_eps,
        **shared,
    )


def writes_output(mixer: Any) -> bool:
    """Return True if the mixer writes to an `output` argument instead of returning a tensor."""
    return "output" in inspect.signature(getattr(mixer, "forward_cuda", mixer.forward)).parameters


def largest_state(vllm_config: Any) -> Any:
    """Return the vLLM model class from which to take the recurrent state's shape and dtype.

    That is Qwen3-Next if the config has a GDN layer, whose state is the largest, and otherwise
    Nemotron-H, which has Mamba2 layers.
    """
    has_gdn = "GDN_ATTN" in vllm_config.model_config.hf_config.ehs_mixers
    return model_class(_WITH_GDN if has_gdn else _WITH_MAMBA2)


def state_copiers(kind: str = "") -> tuple[Any, ...]:
    """Return vLLM's functions for copying a recurrent layer's convolution and temporal states.

    A "SHORT_CONV" layer has only the convolution state.
    """
    from vllm.model_executor.layers.mamba import mamba_utils

    both = (mamba_utils.get_conv_copy_spec, mamba_utils.get_temporal_copy_spec)
    return both[:1] if kind == "SHORT_CONV" else both
