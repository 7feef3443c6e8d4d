"""Computes a model's expected hidden states and logits with a second vLLM engine.

That engine runs on one rank, in eager mode, with no extraction and no patches.
"""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from ...cases import Case
from ...final_state import FinalState
from .. import blame
from ..compat import engine
from ..compat.boundaries import Boundaries
from ..errors import CannotBuildError, ReferenceRunError
from ..models.architectures.model_spec import ModelSpec
from ..models.base import ExtraInputs

# The case's other engine settings are under test, so the reference engine does not use them.
_MODEL_SETTINGS = ("model_impl", "kv_cache_dtype", "quantization")


def model_settings(case: Case) -> dict[str, Any]:
    """Return the case's `model_impl`, `kv_cache_dtype` and `quantization` settings, where set.

    They define the model, so the engine that computes the expected outputs must use them too.
    """
    return {key: case.engine[key] for key in _MODEL_SETTINGS if key in case.engine}


@contextlib.contextmanager
def as_reference_failure() -> Iterator[None]:
    """Re-raise an exception from the engine that computes expected outputs as ReferenceRunError.

    The run then has no verdict, instead of counting as a failure of the engine under test.
    """
    try:
        yield
    except CannotBuildError:
        raise
    except Exception as error:
        traceback.print_exception(error)
        raise ReferenceRunError(blame.describe(error)) from None


class VllmReference:
    """Computes expected hidden states by running vLLM's model and copying each layer's output."""

    name = "vllm"

    def __init__(self, case: Case, spec: ModelSpec, arguments: dict[str, Any]) -> None:
        arguments = arguments | model_settings(case)
        arguments["dtype"] = str(spec.dtype).removeprefix("torch.")
        with as_reference_failure():
            self._boundaries = Boundaries(engine.build_reference(case, arguments), spec.depth)

    def compute(self, tokens: list[int], extra: ExtraInputs) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the hidden states, [tokens, depth + 1, hidden], and the logits for a prompt."""
        assert extra == ExtraInputs(), "this reference takes only tokens"
        with as_reference_failure():
            return self._boundaries.states_and_logits(tokens)

    def final_state(self, tokens: list[int]) -> FinalState:
        with as_reference_failure():
            return self._boundaries.final_state(tokens)

    def embeddings(self, tokens: list[int]) -> torch.Tensor:
        with as_reference_failure():
            return self._boundaries.embeddings(tokens)
