"""Builds the checkpoint and the reference for a case whose model is a real architecture."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...cases import Case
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


def _build_parts(case: Case) -> Any:
    """Return a namespace with the case's `checkpoint`, `reference` and `drafter`.

    `reference` is None if Transformers has no class for the model. `drafter` is None if the case
    has no drafter.
    """
    is_lossy = str(case.engine.get("kv_cache_dtype")).startswith("fp8")
    is_lossy |= case.engine.get("quantization") == "fp8"
    drafts = case.drafts
    depth = case.depth or (DEPTH_FOR_IDS if drafts and drafts.is_fed_layers else None)
    parts = SimpleNamespace(reference=None, drafter=None)
    with wrap_transformers_errors():
        spec = model_spec_for(case.model, depth, is_lossy)
        if spec.class_name is None:
            parts.checkpoint = Checkpoint(spec)
        else:
            has_images = any(each.image for each in case.requests)
            parts.checkpoint = TransformersCheckpoint(spec, has_images)
            parts.reference = TransformersReference(parts.checkpoint)
        if drafts:
            parts.drafter = DrafterCheckpoint(drafts, spec, parts.checkpoint.shareable())
    return parts


def build_in_process(case: Case) -> Architecture:
    """Build the model and its Transformers reference in this process."""
    parts = _build_parts(case)
    if parts.reference is None:
        raise NoConfigError("Transformers has no model class for this architecture")
    return Architecture(case, parts.checkpoint, parts.reference)


def build_in_subprocess(case: Case) -> Architecture:
    """Build the model, with its checkpoint and reference in subprocesses.

    Call this before applying patches. When vLLM is the reference, it runs in a fork of this process
    and would inherit them.
    """
    parts = processes.in_clean_subprocess(_build_parts, case, expected=EXPECTED_ERRORS)
    model = _with_reference(case, parts)
    if case.drafts:
        model.drafter = Drafter(case.drafts, parts.part("drafter"), model.name)
    return model


def _with_reference(case: Case, parts: Any) -> Architecture:
    """Return the model with Transformers as its reference, or else with a second vLLM engine.

    vLLM is the reference if the case asks for that, or if Transformers has no class for the model.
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
            "Transformers has no model class for this architecture whose checkpoint vLLM can load"
        )
    if any(request.image for request in case.requests):
        raise CannotBuildError(
            "the case has images, but vLLM can serve as the reference only for text"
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
    model.require_distinct_states()
    if transformers_reference:
        model.require_agreement_with(transformers_reference)
    return model
