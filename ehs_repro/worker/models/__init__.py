"""Models whose right output is known. Each is one object, and nothing else knows their names."""

from typing import cast

from ...cases import Case
from ...errors import InputError
from ..apart import Apart
from .architectures.blueprint import CannotBuildError
from .architectures.model import Architecture
from .base import Model
from .llama import Llama
from .recurrent import Gdn, Hybrid, Mamba
from .weightless import Constant, Stamped

_MODELS: dict[str, type[Model]] = {
    "constant": Constant,
    "stamped": Stamped,
    "llama": Llama,
    "gdn": Gdn,
    "mamba": Mamba,
    "hybrid": Hybrid,
}


def model_for(case: Case, tolerance: float | None = None) -> Model:
    model = _MODELS.get(case.model, Architecture)(case)
    if tolerance:
        model.allow(tolerance)
    return model


def model_beyond_reach(case: Case, tolerance: float | None) -> Model:
    """The case's model, in a process of its own if Transformers computes it."""
    if not _MODELS.get(case.model, Architecture).uses_transformers:
        return model_for(case, tolerance)
    expected = (InputError, CannotBuildError, OSError, MemoryError)
    return cast(Model, Apart(model_for, case, tolerance, expected=expected))
