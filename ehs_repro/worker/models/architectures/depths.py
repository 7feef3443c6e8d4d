"""How deep an architecture is once shrunk, which only the target's Transformers can say."""

from ....formats.protocol import Surveyed
from .blueprint import CannotBuildError, blueprint_for
from .model import in_transformers


class Depths:
    def surveyed(self, model: str, least: int | None) -> Surveyed:
        try:
            with in_transformers():
                return Surveyed(depth=blueprint_for(model, least).depth)
        except CannotBuildError as error:
            return Surveyed(problem=f"There is no reference: {error}.")
