"""Builds the model that a case names. Nothing else knows the models by name."""

from typing import cast

from ...cases import Case
from ..models.base import Model
from ..models.llama import Llama
from ..models.recurrent import Gdn, Hybrid, Mamba
from ..models.weightless import Constant, HighStamped, Stamped
from ..process.subprocesses import in_the_keeper
from . import assembling

_MODELS: dict[str, type[Model]] = {
    "constant": Constant,
    "stamped": Stamped,
    "llama": Llama,
    "gdn": Gdn,
    "mamba": Mamba,
    "hybrid": Hybrid,
}


def model_for(case: Case) -> Model:
    """All in this process, which will do only where there is no vLLM."""
    if case.high_token_ids:
        return HighStamped(case)
    return assembling.here(case) if case.has_architecture else _MODELS[case.model](case)


def model_beyond_reach(case: Case, tolerance: float | None) -> Model:
    """The case's model. What computes its right states is in a process of its own."""
    if case.has_architecture:
        model: Model = assembling.apart(case)
    elif _MODELS[case.model].has_real_layers:
        model = cast(Model, in_the_keeper(model_for, case, expected=assembling.EXPECTED))
    else:
        model = model_for(case)
    if tolerance:
        model.allow(tolerance)
    return model
