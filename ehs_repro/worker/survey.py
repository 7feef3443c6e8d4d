"""Which architectures can be tried on this target, and how deep each is once shrunk."""

from ..errors import InputError
from ..protocol import Survey, Surveyed, SurveyJob
from .compat import registry
from .models.architectures.blueprint import CannotBuildError, blueprint_for
from .models.architectures.model import in_transformers


def _surveyed(model: str, depth: int | None) -> Surveyed:
    try:
        registry.require_known(model)
        with in_transformers():
            return Surveyed(depth=blueprint_for(model, depth).depth)
    except InputError as error:
        return Surveyed(problem=str(error), is_unknown=True)
    except CannotBuildError as error:
        return Surveyed(problem=f"There is no reference: {error}.")


def survey(job: SurveyJob) -> Survey:
    generating = dict.fromkeys(job.models, True) if job.models else registry.extracting()
    other = Surveyed(problem="It is a drafter, or generates no text.")
    return Survey(
        models={
            model: _surveyed(model, job.depth) if generates else other
            for model, generates in generating.items()
        }
    )
