"""The base class of the project's pydantic models."""

from pydantic import BaseModel
from typing_extensions import Self


class ValidatedModel(BaseModel):
    def changed(self, **fields: object) -> Self:
        """Return a copy with these fields replaced. Unlike `model_copy`, it is validated."""
        return type(self)(**self.__dict__ | fields)
