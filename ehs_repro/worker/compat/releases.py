"""Handles differences between vLLM releases, detected by feature and not by version number."""

import dataclasses
import functools
import sys
from typing import Any

import torch

from ...cases import Case
from ...virtual_gpu import RenamedError, module_exists, replace
from ..errors import UnsupportedError
from ..models.base import Model
from ..process import inheritance
from . import storage
from .registry import EXTRACTION_DRAFTER


def require_features(case: Case, model: Model) -> None:
    """Raise UnsupportedError if the case needs a feature that this vLLM does not have."""
    if case.extracts and not _extracts():
        raise UnsupportedError("this vLLM cannot extract hidden states", "extraction")
    if not module_exists("vllm.v1"):
        is_ngram = case.drafts and case.drafts.method == "ngram"
        if not (is_ngram and model.runs_on_v0) or case.soak or case.used_cache:
            text = (
                "this vLLM has only the V0 engine, where ehs-repro runs only cases with ngram "
                'drafts and model = "stamped", and without soak, used_cache or high_token_ids'
            )
            raise UnsupportedError(text, "v1-engine")
        return
    has_runner_v1 = module_exists("vllm.v1.worker.gpu_model_runner")
    if case.runner == "v1" and not has_runner_v1:
        raise UnsupportedError("this vLLM has no model runner V1", "runner-v1")
    if case.invariants and has_runner_v1:
        text = "the case checks invariants of model runner V2, and this vLLM still has V1"
        raise UnsupportedError(text, "invariants")
    if case.runner == "v2" and case.extracts and not _v2_extracts():
        text = "model runner V2 cannot extract hidden states in this vLLM"
        raise UnsupportedError(text, "runner-v2")
    if case.extracts and model.num_layers in case.layers and not eagle_mixin():
        text = "this vLLM cannot save the hidden state after the last layer"
        raise UnsupportedError(text, "final-state")
    if case.engine.get("mamba_cache_mode") == "all" and not _mamba_has_block_indices():
        text = (
            "the case checks the block_idx_* fields of Mamba's attention metadata under "
            "mamba_cache_mode 'all', and this vLLM does not have those fields"
        )
        raise UnsupportedError(text, "mamba-block-indices")
    if "encoder_cache_size" in case.engine and not _has_encoder_cache_size():
        raise UnsupportedError("this vLLM has no encoder_cache_size setting", "encoder-cache-size")
    if "output-rows" in case.needs and not storage.saves_output_rows():
        raise UnsupportedError("this vLLM does not support include_output_tokens", "output-rows")
    has_forbidden_path = any(request.forbidden_path for request in case.requests)
    if has_forbidden_path and not storage.connector_reads("allow_custom_save_path"):
        raise UnsupportedError("this vLLM has no allow_custom_save_path setting", "custom-paths")
    if case.extracts and model.has_cache_groups and not storage.supports_cache_groups():
        text = "this vLLM's hidden-states connector does not support a hybrid model's KV cache"
        raise UnsupportedError(text, "hybrid-extraction")


def _extracts() -> bool:
    from vllm import ModelRegistry

    return EXTRACTION_DRAFTER in ModelRegistry.get_supported_archs()


def _has_encoder_cache_size() -> bool:
    from vllm import EngineArgs

    return hasattr(EngineArgs, "encoder_cache_size")


def _v2_extracts() -> bool:
    return module_exists("vllm.v1.worker.gpu.spec_decode.extract_hidden_states")


def _mamba_has_block_indices() -> bool:
    from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadata

    fields = dataclasses.fields(BaseMambaAttentionMetadata)
    return any(field.name.startswith("block_idx_") for field in fields)


def eagle_mixin() -> tuple[type, ...]:
    """Return vLLM's EagleModelMixin as a tuple of base classes, empty if the release has none."""
    from vllm.model_executor.models import interfaces

    return (interfaces.EagleModelMixin,) if hasattr(interfaces, "EagleModelMixin") else ()


@functools.cache
def _layers_come_before_slots() -> bool:
    """Return True if the hidden-state cache is laid out as [blocks, layers, block size, hidden].

    The layout is found by calling vLLM's cache write on a tiny tensor. The answer is cached, and
    the first call must come before a patch replaces that function. If the write was inlined or
    removed, the newest release's layout is assumed, so that the saved files are still judged.
    """
    try:
        write = getattr(storage.extraction_module(), storage.cache_write_name())
    except RenamedError:
        return True
    with torch.device("cuda"):
        cache = torch.zeros(1, 2, 2, 1)
        write(torch.ones(1, 2, 1), cache, torch.tensor([0]))
    return bool(cache[0, 1, 0, 0])


def learn_cache_layout() -> None:
    """Detect and remember the order of the hidden-state cache's dimensions.

    Call this before applying patches, because it uses vLLM's cache write, which a patch may
    replace.
    """
    # A spawned rank gets the answer, because running a kernel there would initialize CUDA on the
    # first GPU before vLLM has chosen the rank's own.
    inheritance.repeat_when_spawned(_assume_cache_layout, _layers_come_before_slots())


def _assume_cache_layout(layers_come_first: bool) -> None:
    replace(sys.modules[__name__], _layers_come_before_slots=lambda: layers_come_first)


def by_slot(cache: torch.Tensor) -> torch.Tensor:
    """Return a view of the hidden-state cache as [blocks, block size, layers, hidden]."""
    return cache.transpose(1, 2) if _layers_come_before_slots() else cache


def layer_cache(layer: Any) -> Any:
    """Return a layer's KV cache.

    Older releases wrap the cache in a list, with one entry for each virtual engine of the pipeline.
    """
    cache = layer.kv_cache
    nested = isinstance(cache, list) and len(cache) == 1
    return cache[0] if nested else cache


def serve_parser() -> tuple[Any, Any]:
    """Return the argument parsers of the `vllm` command and of its `serve` subcommand."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    return parser, ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
