"""Which architectures can be tried on this target, and how deep each is once shrunk."""

from ...errors import InputError
from ...formats.protocol import Survey, Surveyed, SurveyJob
from ..compat import registry
from ..models.architectures.depths import Depths
from ..process.subprocesses import Apart, in_the_keeper


def _surveyed(depths: Apart, model: str, least: int | None) -> Surveyed:
    try:
        registry.require_known(model)
    except InputError as error:
        return Surveyed(cause="bad-input", reason=str(error))
    return depths.surveyed(model, least)


def survey(job: SurveyJob) -> Survey:
    if job.models is not None:
        generating = dict.fromkeys(job.models, True)
    else:  # One whose class no longer loads would otherwise drop out in silence.
        generating = registry.extracting() | dict.fromkeys(filter(registry.has, job.also), True)
    depths = in_the_keeper(Depths)
    other = Surveyed(cause="not-applicable", reason="It is a drafter, or generates no text.")
    return Survey(
        models={
            model: _surveyed(depths, model, job.depth) if generates else other
            for model, generates in sorted(generating.items())
        },
        drafters=registry.drafters(),
    )
