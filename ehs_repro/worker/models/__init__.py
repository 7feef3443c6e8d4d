"""Models whose right output is known. Each is one object, and nothing else knows their names."""

from ...cases import Case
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
