"""Validates a case's fields, and turns pydantic's errors into one readable message."""

import typing
from typing import Any

from pydantic import BaseModel, ValidationError

from ..cases import Case
from ..errors import InputError, did_you_mean


def validate(fields: dict[str, Any], where: str) -> Case:
    """Build a Case, or raise an InputError that starts with `where` and describes one problem."""
    try:
        return Case.model_validate(fields)
    except ValidationError as error:
        # A misspelled key gives two errors, unknown and missing. Prefer the one that has the typo.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(f"{where}: {_describe(first)}") from error


def _describe(problem: Any) -> str:
    """Return a sentence for one pydantic error, starting with the key that is wrong."""
    location = problem["loc"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
    if problem["type"] == "extra_forbidden":
        known = _keys_at(location[:-1])
        hint = did_you_mean(location[-1], known) or f" The keys here are {', '.join(known)}."
        return f"{key:.200} is not a known key.{hint}"
    if problem["type"] == "missing":
        return f"{key} is missing."
    if problem["type"] == "value_error":
        return f"{key} {problem['ctx']['error']}.".lstrip()
    if problem["type"] in ("too_long", "too_short"):
        return f"{key}: {problem['msg']}."
    return f"{key} is {problem['input']!r:.60}, but {problem['msg'].removeprefix('Input ')}."


def _keys_at(location: tuple[int | str, ...]) -> list[str]:
    """Return the keys allowed in the table at a pydantic error location."""
    table: Any = Case
    for part in location:
        if isinstance(part, str):
            table = table.model_fields[part].annotation
            while not (typing.get_origin(table) is None and issubclass(table, BaseModel)):
                table = typing.get_args(table)[0]
    return list(table.model_fields)
