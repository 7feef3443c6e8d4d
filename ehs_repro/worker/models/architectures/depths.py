"""How deep an architecture is once shrunk, which only the target's Transformers can say."""

from ....formats.protocol import Surveyed
from ....results import Cause
from ...errors import CannotBuildError, NoConfigError
from .model_spec import blueprint_for, in_transformers


class Depths:
    def surveyed(self, model: str, least: int | None) -> Surveyed:
        try:
            with in_transformers():
                blueprint = blueprint_for(model, least)
            window = blueprint.text.get("sliding_window_size") or 0
            return Surveyed(depth=blueprint.depth, window=window)
        except CannotBuildError as error:
            cause: Cause = "no-config" if isinstance(error, NoConfigError) else "reference"
            return Surveyed(cause=cause, reason=f"There is no reference: {error}.")
