"""Lists the architectures that the vLLM under test can run, with their scaled-down depths."""

from ...errors import InputError
from ...formats.protocol import Survey, Surveyed, SurveyJob
from ..compat import registry
from ..models.architectures.depths import Depths
from ..process.subprocesses import SubprocessProxy, in_clean_subprocess


def _surveyed(depths: SubprocessProxy, model: str, least: int | None) -> Surveyed:
    """Return the survey entry for one architecture. An unknown name gives `bad-input`."""
    try:
        registry.require_known(model)
    except InputError as error:
        return Surveyed(cause="bad-input", reason=str(error))
    return depths.surveyed(model, least)


def survey(job: SurveyJob) -> Survey:
    """Survey the job's architectures or, if it names none, all that can return hidden states."""
    if job.models is not None:
        generating = dict.fromkeys(job.models, True)
    else:
        # Add `job.also`, or an architecture whose class no longer loads would be dropped silently.
        generating = registry.extracting() | dict.fromkeys(filter(registry.has, job.also), True)
    depths = in_clean_subprocess(Depths)
    other = Surveyed(
        cause="not-applicable", reason="This architecture is a drafter or does not generate text."
    )
    return Survey(
        models={
            model: _surveyed(depths, model, job.depth) if generates else other
            for model, generates in sorted(generating.items())
        },
        drafters=registry.drafters(),
    )
