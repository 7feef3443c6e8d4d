"""Builds the model that a case names. This is the only place that maps names to models."""

from typing import cast

from ...cases import Case
from ..models.base import Model
from ..models.llama import Llama
from ..models.recurrent import Gdn, Hybrid, Mamba
from ..models.weightless import Constant, HighStamped, Stamped
from ..process.subprocesses import in_clean_subprocess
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
    """Build the case's model in this process, including the code for its expected outputs.

    If that code runs Transformers (for `llama` and real architectures), do not call this once vLLM
    is imported, because vLLM patches Transformers. Use `isolated_model` there.
    """
    if case.high_token_ids:
        return HighStamped(case)
    return assembling.build_in_process(case) if case.has_architecture else _MODELS[case.model](case)


def isolated_model(case: Case, tolerance: float | None, is_compared: bool = True) -> Model:
    """Return the case's model. Any forward pass for its expected outputs runs in a subprocess.

    vLLM and patches cannot alter the computation there. Models whose outputs follow a formula stay
    in this process. `tolerance`, if given, is the relative error to allow in saved hidden states.
    `is_compared` is False if no verdict will depend on the expected outputs.
    """
    if case.has_architecture:
        model: Model = assembling.build_in_subprocess(case, is_compared)
    elif _MODELS[case.model].has_real_layers:
        model = cast(
            Model, in_clean_subprocess(model_for, case, expected=assembling.EXPECTED_ERRORS)
        )
    else:
        model = model_for(case)
    if tolerance:
        model.allow_tolerance(tolerance)
    return model
