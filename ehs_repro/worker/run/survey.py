"""Lists the architectures that vLLM can run, with the layer count of each one's test model."""

from ...errors import InputError
from ...formats.protocol import Survey, Surveyed, SurveyJob
from ..compat import registry
from ..models.architectures.depths import Depths
from ..process.subprocesses import SubprocessProxy, in_clean_subprocess


def _surveyed(depths: SubprocessProxy, model: str, least: int | None) -> Surveyed:
    """Return the layer count and sliding window of a scaled-down model, or why it cannot run.

    `depths` is a proxy for the `Depths` object that scales the model down in a subprocess. `least`
    is the minimum number of layers to keep. An unknown architecture name is reported as bad input.
    """
    try:
        registry.require_known(model)
    except InputError as error:
        return Surveyed(cause="bad-input", reason=str(error))
    return depths.surveyed(model, least)


def survey(job: SurveyJob) -> Survey:
    """Return each architecture's scaled-down depth or why it cannot run, and vLLM's drafter list.

    If the job names no architectures, cover all that can return hidden states, plus those in
    `job.also` that vLLM has registered.
    """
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
