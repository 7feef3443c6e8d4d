"""Chooses an architecture's checkpoint and its reference, and puts each in its process."""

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
from ..models.architectures.model_spec import blueprint_for, in_transformers
from ..models.architectures.transformers_model import TransformersCheckpoint, TransformersReference
from ..models.drafter import Drafter
from ..process import subprocesses as processes

EXPECTED = (InputError, CannotBuildError, OSError, MemoryError)


def _parts(case: Case) -> Any:
    """The checkpoint, and Transformers' reference if there is one."""
    is_lossy = str(case.engine.get("kv_cache_dtype")).startswith("fp8")
    is_lossy |= case.engine.get("quantization") == "fp8"
    drafts = case.drafts
    depth = case.depth or (DEPTH_FOR_IDS if drafts and drafts.is_fed_layers else None)
    parts = SimpleNamespace(reference=None, drafter=None)
    with in_transformers():
        blueprint = blueprint_for(case.model, depth, is_lossy)
        if blueprint.class_name is None:
            parts.checkpoint = Checkpoint(blueprint)
        else:
            has_images = any(each.image for each in case.requests)
            parts.checkpoint = TransformersCheckpoint(blueprint, has_images)
            parts.reference = TransformersReference(parts.checkpoint)
        if drafts:
            parts.drafter = DrafterCheckpoint(drafts, blueprint, parts.checkpoint.shareable())
    return parts


def here(case: Case) -> Architecture:
    parts = _parts(case)
    if parts.reference is None:
        raise NoConfigError("Transformers has no model of that name")
    return Architecture(case, parts.checkpoint, parts.reference)


def apart(case: Case) -> Architecture:
    """Call it before any patch, which vLLM's own reference would inherit."""
    parts = processes.in_the_keeper(_parts, case, expected=EXPECTED)
    model = _with_its_reference(case, parts)
    if case.drafts:
        model.drafter = Drafter(case.drafts, parts.part("drafter"), model.name)
    return model


def _with_its_reference(case: Case, parts: Any) -> Architecture:
    from ..compat import hardware, own_parameters
    from .vllm_model import VllmReference

    checkpoint: Any = parts.part("checkpoint")
    blueprint = checkpoint.blueprint
    hardware.require_for_architecture(blueprint.name)
    of_transformers: Any = parts.part("reference") if blueprint.class_name else None
    if of_transformers and case.reference != "vllm":
        return Architecture(case, checkpoint, of_transformers)
    if case.reference == "transformers":
        raise NoConfigError("Transformers has no model of that name that vLLM can load")
    if any(request.image for request in case.requests):
        raise CannotBuildError("vLLM's own model is a reference for text alone")
    if not of_transformers:
        own_parameters.prepare(blueprint, Path("parameters.safetensors").absolute())
    checkpoint.save(folder := Path("reference").absolute())
    arguments = {"model": str(folder), "load_format": checkpoint.load_format}
    arguments |= checkpoint.engine_defaults()
    of_vllm: Any = processes.in_a_fork(
        "reference.log", VllmReference, case, blueprint, arguments, expected=EXPECTED
    )
    model = Architecture(case, checkpoint, of_vllm)
    model.require_distinct_states()
    if of_transformers:
        model.require_agreement_with(of_transformers)
    return model
