"""vLLM's own model as the reference: on one rank, eager, with no extraction and no patch."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from ...cases import Case
from .. import blame
from ..compat import engine
from ..compat.boundaries import Boundaries
from ..errors import CannotBuildError, FailedAloneError
from ..models.architectures.model_spec import Blueprint

# These are a part of the model, where the case's other settings are what is under test.
_OF_THE_MODEL = ("model_impl", "kv_cache_dtype", "quantization")


def of_the_model(case: Case) -> dict[str, Any]:
    return {key: case.engine[key] for key in _OF_THE_MODEL if key in case.engine}


@contextlib.contextmanager
def in_vllm() -> Iterator[None]:
    try:
        yield
    except CannotBuildError:
        raise
    except Exception as error:
        traceback.print_exception(error)
        raise FailedAloneError(blame.describe(error)) from None


class VllmReference:
    name = "vllm"

    def __init__(self, case: Case, blueprint: Blueprint, arguments: dict[str, Any]) -> None:
        arguments = arguments | of_the_model(case)
        arguments["dtype"] = str(blueprint.dtype).removeprefix("torch.")
        with in_vllm():
            self._boundaries = Boundaries(engine.build_alone(case, arguments), blueprint.depth)

    def compute(self, tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        with in_vllm():
            return self._boundaries.states_and_logits(tokens)

    def embeddings(self, tokens: list[int]) -> torch.Tensor:
        with in_vllm():
            return self._boundaries.embeddings(tokens)
