"""Parses the TOML of case files and `--set` options, with size limits that keep parsing fast."""

import re
import tomllib
from collections.abc import Iterable, ValuesView
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..system.redaction import remember_settings

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 16
# tomllib takes minutes to parse a dotted key with very many parts, so such keys are rejected before
# parsing. The pattern needs so many parts that an ordinary comment or value does not match it.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MAX_DEPTH * 4}}}", re.MULTILINE)


def read_fields(path: Path) -> dict[str, Any]:
    """Parse a TOML file. Raise InputError, quoting the faulty line, if it is not valid."""
    text = read_text(path)
    try:
        return _parse(text)
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}{_line_of(error, text)}.") from error


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` pairs, each as a line of a case's `[engine]` table."""
    parsed: dict[str, Any] = {}
    for setting in settings:
        try:
            parsed |= _parse(setting)
        except ValueError as error:
            raise InputError(
                f"--set {setting:.200}: write it as in TOML, such as enforce_eager=true ({error})."
            ) from error
    return parsed


def _parse(text: str) -> dict[str, Any]:
    """Parse TOML within the nesting and integer limits, and register its secrets for redaction."""
    too_deep = ValueError(f"keys or lists are nested past the limit of {MAX_DEPTH} levels")
    if _LONG_KEY.search(text):
        raise too_deep
    try:
        fields = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise error if isinstance(error, tomllib.TOMLDecodeError) else _too_large() from None
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH + 1):
        if any(isinstance(each, int) and not -(2**63) <= each < 2**63 for each in level):
            raise _too_large()
        lists = (each.values() if isinstance(each, dict) else each for each in level)
        level = [part for each in lists if isinstance(each, (list, ValuesView)) for part in each]
    if level:
        raise too_deep
    remember_settings(fields)
    return fields


def _too_large() -> ValueError:
    return ValueError("an integer does not fit in 64 bits")


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a file. Raise InputError if it is unreadable or larger than `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if len(data) > limit:
        raise InputError(f"{path} is larger than the limit of {limit} bytes.")
    return data


def read_text(path: Path) -> str:
    """Read a UTF-8 file of limited size, ignoring a byte order mark."""
    try:
        return read_bytes(path, MAX_FILE_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8.") from error


def _line_of(error: Exception, text: str) -> str:
    """Return the line that a TOML error refers to, as a suffix for the error message.

    The line is escaped, so that a no-break space or a stray carriage return is visible.
    """
    number = re.search(r"at line (\d+)", str(error))
    return (
        ": " + ascii(text.split("\n")[int(number[1]) - 1].removesuffix("\r")[:80]) if number else ""
    )
