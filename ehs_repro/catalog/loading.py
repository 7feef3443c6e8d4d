"""Finds and reads case files and patches, and says plainly what is wrong with one."""

import os
import re
import tomllib
import typing
from collections.abc import Callable, Iterable, ValuesView
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ..cases import Case, is_architecture_name, is_own_model
from ..errors import InputError, did_you_mean
from . import architectures, records, shipped

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 16
# tomllib takes minutes over a key of very many parts. No comment or value looks like one.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MAX_DEPTH * 4}}}", re.MULTILINE)


@dataclass(frozen=True)
class CaseFile:
    name: str
    path: Path
    case: Case
    patches: list[Path]
    every_id: bool = False

    @property
    def is_open(self) -> bool:
        return shipped.is_open(self.path)

    @property
    def is_shipped(self) -> bool:
        return self.path.is_relative_to(shipped.CASES)

    def with_engine(self, settings: dict[str, Any]) -> "CaseFile":
        fields = self.case.model_dump()
        for table in (fields, *fields["variants"]):
            table["engine"] |= settings
        return replace(self, case=validate(fields, f"{self.name}, with --set"))


def load_architecture(name_or_path: str) -> CaseFile:
    path = Path(name_or_path)
    if is_architecture_name(name_or_path) and not os.path.exists(path / "config.json"):
        name = model = name_or_path
    elif os.path.exists(path):
        model = str(path := architectures.config_path(path))
        name = architectures.read_config(path)["architectures"][0]
    else:
        raise InputError(
            f"{name_or_path!r:.200} is neither an architecture, such as Qwen3ForCausalLM, "
            "nor the path of a config.json or its folder."
        )
    return CaseFile(name, path, architectures.trial_of(model, name), [], every_id=True)


def _is_a_model(name: str) -> bool:
    return (
        is_architecture_name(name)
        or name.endswith(".json")
        or os.path.exists(f"{name}/config.json")
    )


def load_case(name_or_path: str) -> CaseFile:
    known = shipped.case_files()
    path = known.get(name_or_path, Path(name_or_path))
    if name_or_path not in known and path.suffix.lower() != ".toml":
        if _is_a_model(name_or_path):
            return load_architecture(name_or_path)
        raise InputError(
            f"There is no case named {name_or_path!r}.{did_you_mean(name_or_path, known)} "
            "`ehs-repro list` shows them; a file of your own must end in .toml."
        )
    text = _read_text(path)
    try:
        fields = _parse(text)
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}{_line_of(error, text)}.") from error
    model = fields.get("model")
    if isinstance(model, str) and not is_own_model(model) and os.path.exists(path.parent / model):
        fields["model"] = str(architectures.config_path(path.parent / model))
    elif isinstance(model, str) and model.startswith("/"):
        raise InputError(f"{path}: model is {model!r:.200}, which does not exist.")
    case = validate(fields, str(path))
    try:
        case = records.with_recorded_bugs(case)
        patches = [find_patch(patch, path.parent) for patch in case.patches]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return CaseFile(path.stem, path, case, patches)


def load_cases(names: Iterable[str], load: Callable[[str], CaseFile] = load_case) -> list[CaseFile]:
    by_name: dict[str, CaseFile] = {}
    for file in map(load, names):
        other = by_name.setdefault(file.name, file)
        if other.path.resolve() != file.path.resolve():
            raise InputError(f"{other.path} and {file.path} have one name; rename either.")
    return list(by_name.values())


def shipped_cases() -> list[CaseFile]:
    return load_cases(shipped.case_files())


def select_cases(
    names: list[str] | None, include_open: bool, include_slow: bool = False
) -> tuple[list[CaseFile], dict[str, list[str]]]:
    """The cases to run, and by the option that would add them, those that are left out."""
    if names:
        return load_cases(names), {}
    files = shipped_cases()
    left_out = {
        "--open": [file.name for file in files if file.is_open and not include_open],
        "--slow": [f.name for f in files if f.case.slow and not (f.is_open or include_slow)],
    }
    chosen = [file for file in files if not any(file.name in each for each in left_out.values())]
    return chosen, {option: names for option, names in left_out.items() if names}


def find_patch(name_or_path: str, folder: Path = Path()) -> Path:
    known = shipped.patch_files()
    if name_or_path in known:
        return known[name_or_path]
    if not name_or_path.endswith(".py"):
        raise InputError(
            f"There is no patch named {name_or_path!r}.{did_you_mean(name_or_path, known)} "
            "`ehs-repro list --patches` shows them; a file of your own must end in .py."
        )
    path = folder / name_or_path
    try:
        compile(_read_text(path), str(path), "exec")
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path}: not valid Python: {error}.") from error
    return path.absolute()


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` pairs, each read as a line of a case's [engine] table."""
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
    return fields


def _too_large() -> ValueError:
    return ValueError("an integer does not fit in 64 bits")


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES} bytes.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8.") from error


def _line_of(error: Exception, text: str) -> str:
    """Quoted, so that a no-break space or a stray carriage return can be seen."""
    number = re.search(r"at line (\d+)", str(error))
    return (
        ": " + ascii(text.split("\n")[int(number[1]) - 1].removesuffix("\r")[:80]) if number else ""
    )


def validate(fields: dict[str, Any], where: str) -> Case:
    try:
        return Case.model_validate(fields)
    except ValidationError as error:
        # A misspelt key is also reported as a missing one, which is the less useful half.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(f"{where}: {_describe(first)}") from error


def _describe(problem: Any) -> str:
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
    table: Any = Case
    for part in location:
        if isinstance(part, str):
            table = table.model_fields[part].annotation
            while not (typing.get_origin(table) is None and issubclass(table, BaseModel)):
                table = typing.get_args(table)[0]
    return list(table.model_fields)
