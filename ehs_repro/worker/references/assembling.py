"""Builds a real architecture's scaled-down checkpoint, and the source of its expected outputs."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ...cases import Case
from ...cases.engine import is_quantized_cache
from ...errors import InputError
from ..drafters.checkpoint import DrafterCheckpoint
from ..drafters.config import DEPTH_FOR_IDS
from ..errors import CannotBuildError, NoConfigError
from ..models.architectures.checkpoint import Checkpoint
from ..models.architectures.model import Architecture
from ..models.architectures.model_spec import model_spec_for, wrap_transformers_errors
from ..models.architectures.transformers_model import TransformersCheckpoint, TransformersReference
from ..models.drafter import Drafter
from ..process import subprocesses as processes

# These exceptions keep their type when they are raised in a reference's subprocess.
EXPECTED_ERRORS = (InputError, CannotBuildError, OSError, MemoryError)
# vLLM leaves the first two and the last two layers of a TurboQuant cache unquantized.
_DEPTH_FOR_TURBOQUANT = 6


def _build_parts(case: Case) -> Any:
    """Build the scaled-down model, and return a namespace of `checkpoint`, `reference`, `drafter`.

    `reference` computes the expected outputs with Transformers, and is None if Transformers has no
    class for the model. `drafter` is the drafter's checkpoint, or None if the case has no drafter.
    """
    is_lossy = is_quantized_cache(case.engine.get("kv_cache_dtype"))
    is_lossy |= case.engine.get("quantization") == "fp8"
    drafts = case.drafts
    depth = case.depth or (DEPTH_FOR_IDS if drafts and drafts.is_fed_layers else None)
    if str(case.engine.get("kv_cache_dtype")).startswith("turboquant"):
        depth = max(depth or 0, _DEPTH_FOR_TURBOQUANT)
    parts = SimpleNamespace(reference=None, drafter=None)
    with wrap_transformers_errors():
        spec = model_spec_for(case.model, depth, is_lossy, case.dtype)
        if spec.dtype == torch.float32 and not case.dtype and any(r.adapter for r in case.requests):
            # vLLM's LoRA kernels take only 16-bit values.
            spec = model_spec_for(case.model, depth, is_lossy, "float16")
        if spec.class_name is None:
            parts.checkpoint = Checkpoint(spec)
        else:
            most_images = max(len(each.image_starts) * each.image for each in case.requests)
            parts.checkpoint = TransformersCheckpoint(spec, most_images)
            parts.reference = TransformersReference(parts.checkpoint)
        if drafts:
            parts.drafter = DrafterCheckpoint(drafts, spec, parts.checkpoint.shareable())
    return parts


def build_in_process(case: Case) -> Architecture:
    """Build the case's scaled-down model in this process, with Transformers as its reference.

    The reference computes the expected outputs. Raise NoConfigError if Transformers has no class
    for the architecture.
    """
    parts = _build_parts(case)
    if parts.reference is None:
        raise NoConfigError("Transformers has no model class for this architecture")
    return Architecture(case, parts.checkpoint, parts.reference)


def build_in_subprocess(case: Case, is_compared: bool) -> Architecture:
    """Build the case's scaled-down model and drafter, hosting their weights in subprocesses.

    The expected outputs are computed there too. Call this before applying patches: if a second vLLM
    engine computes those outputs, it runs in a fork of this process and would inherit the patches.
    """
    parts = processes.in_clean_subprocess(_build_parts, case, expected=EXPECTED_ERRORS)
    model = _with_reference(case, parts, is_compared)
    if case.drafts:
        model.drafter = Drafter(case.drafts, parts.part("drafter"), model.name)
    return model


def _with_reference(case: Case, parts: Any, is_compared: bool) -> Architecture:
    """Return the model, with its expected outputs from Transformers or from a second vLLM engine.

    vLLM is used if the case asks for that, or if Transformers has no class for the model. `parts`
    is a proxy for the result of `_build_parts` in a subprocess. If `is_compared`, vLLM's outputs
    must first prove fit to be the expected values.
    """
    from ..compat import hardware, own_parameters
    from .vllm_model import VllmReference

    checkpoint: Any = parts.part("checkpoint")
    spec = checkpoint.spec
    hardware.require_for_architecture(spec.name)
    transformers_reference: Any = parts.part("reference") if spec.class_name else None
    if transformers_reference and case.reference != "vllm":
        return Architecture(case, checkpoint, transformers_reference)
    if case.reference == "transformers":
        raise NoConfigError(
            "Transformers was chosen to compute the expected outputs, but it has no model class "
            "for this architecture whose checkpoint vLLM can load. Use vllm as the reference"
        )
    if any(request.image or request.adapter for request in case.requests):
        raise CannotBuildError(
            "the case has images or LoRA adapters, but the expected outputs would come from a "
            "second vLLM engine, which ehs-repro supports only for plain text"
        )
    if not transformers_reference:
        own_parameters.prepare(spec, Path("parameters.safetensors").absolute())
    checkpoint.save(folder := Path("reference").absolute())
    arguments = {"model": str(folder), "load_format": checkpoint.load_format}
    arguments |= checkpoint.engine_defaults()
    vllm_reference: Any = processes.in_a_fork(
        "reference.log", VllmReference, case, spec, arguments, expected=EXPECTED_ERRORS
    )
    model = Architecture(case, checkpoint, vllm_reference)
    if is_compared:
        model.require_distinct_states()
    if is_compared and transformers_reference:
        model.require_agreement_with(transformers_reference)
    return model
