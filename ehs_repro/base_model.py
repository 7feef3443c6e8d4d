"""The base class of the project's pydantic models."""

from pydantic import BaseModel
from typing_extensions import Self


class ValidatedModel(BaseModel):
    """A pydantic model whose modified copies are validated too."""

    def changed(self, **fields: object) -> Self:
        """Return a copy with these fields replaced. Unlike `model_copy`, validate the copy."""
        return type(self)(**self.__dict__ | fields)
