"""Reports an architecture's depth after scaling down.

This runs in a worker, because it needs the Transformers that is installed with the vLLM under test.
"""

from ....formats.protocol import Surveyed
from ....results import Cause
from ...errors import CannotBuildError, NoConfigError
from .model_spec import model_spec_for, wrap_transformers_errors


class Depths:
    """Reports scaled-down models' layer counts. It is a class so that a subprocess can host it."""

    def surveyed(self, model: str, least: int | None) -> Surveyed:
        """Return the scaled-down model's depth and sliding window, or why it cannot be built.

        `least` is the minimum number of layers to keep, if the model has that many.
        """
        try:
            with wrap_transformers_errors():
                spec = model_spec_for(model, least)
            window = spec.text.get("sliding_window_size") or 0
            return Surveyed(depth=spec.depth, window=window, takes_images=bool(spec.family.image))
        except CannotBuildError as error:
            cause: Cause = "no-config" if isinstance(error, NoConfigError) else "reference"
            reason = f"There is no reference model to compare vLLM's results with: {error}."
            return Surveyed(cause=cause, reason=reason)
