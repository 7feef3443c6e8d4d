"""Turns the names and paths on the command line into validated cases and patch files."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..cases import BugRecord, Case, is_architecture_name, is_own_model
from ..cases.drafters import RECIPES
from ..errors import InputError, did_you_mean
from . import architectures, drafters, records, shipped
from .parsing import read_fields, read_text
from .validation import validate


@dataclass(frozen=True)
class CaseFile:
    """A loaded case, with its name, its origin and the resolved paths of its patches."""

    name: str
    path: Path
    case: Case
    patches: list[Path]
    every_id: bool = False
    """Whether to test every layer id of the architecture, rather than the case's `layers`."""
    is_swept: bool = False
    """Whether `ehs-repro models` chose this model while testing all of them. False if it was named.
    """
    is_drafter: bool = False
    notes: tuple[str, ...] = ()
    """Notes for the result, which say how the case differs from the user's config."""

    @property
    def is_open(self) -> bool:
        return shipped.is_open(self.path)

    @property
    def is_shipped(self) -> bool:
        return self.path.is_relative_to(shipped.CASES)

    def bugs_on(self, release: str) -> list[BugRecord]:
        """Return the known bugs that this case is expected to trigger on this vLLM release."""
        return [bug for bug in records.bugs_of(self.case) if bug.affects(release)]

    def with_engine(self, settings: dict[str, Any]) -> "CaseFile":
        """Return a copy with the `--set` engine settings applied.

        They also override the case's variants, which are its fallback settings for other releases.
        """
        fields = self.case.model_dump()
        for table in (fields, *fields["variants"]):
            table["engine"] |= settings
        return replace(self, case=validate(fields, f"{self.name}, with --set"))


def _name_or_config(given: str) -> str:
    """Resolve an argument to an architecture name or to the absolute path of a config.json."""
    path = Path(given)
    if is_architecture_name(given) and not os.path.exists(path / "config.json"):
        return given
    if os.path.exists(path):
        return str(architectures.config_path(path))
    raise InputError(
        f"{given!r:.200} is neither an architecture, such as Qwen3ForCausalLM, "
        "nor the path of a config.json or its folder."
    )


def load_architecture(name_or_path: str, target: str | None = None) -> CaseFile:
    """Build the case that tests an architecture or a drafter, given by name or by config path.

    The model is treated as a drafter if a target model is given, or if its name or config is that
    of a drafter.
    """
    name = model = _name_or_config(name_or_path)
    path, target = Path(model), target and _name_or_config(target)
    if name in RECIPES:
        case = drafters.case_for(name, drafters.drafts_named(name, target))
        return CaseFile(name, path, case, [], is_drafter=True)
    if path.is_absolute():
        name = (config := architectures.read_config(path))["architectures"][0]
        if target or drafters.is_drafter_config(config):
            config, changes = drafters.read_as_exported(path)
            fields, notes = drafters.case_fields_from_config(config, path, target, tokens=3)
            case = drafters.case_for(name, fields)
            return CaseFile(name_or_path, path, case, [], is_drafter=True, notes=(*changes, *notes))
    elif target:
        raise InputError(
            f"{name} is not a drafter that ehs-repro can build.{did_you_mean(name, RECIPES)} "
            "`ehs-repro models --drafters` tests all the supported drafters."
        )
    return CaseFile(name, path, architectures.case_for(model, name), [], every_id=True)


def _is_a_model(name: str) -> bool:
    return (
        is_architecture_name(name)
        or name.endswith(".json")
        or os.path.exists(f"{name}/config.json")
    )


def load_case(name_or_path: str) -> CaseFile:
    """Load a test case, given the name of one that comes with ehs-repro or the path of a TOML file.

    Given an architecture name or a config.json instead, build a case that tests that model.
    """
    known = shipped.case_files()
    path = known.get(name_or_path, Path(name_or_path))
    if name_or_path not in known and path.suffix.lower() != ".toml":
        if _is_a_model(name_or_path):
            return load_architecture(name_or_path)
        raise InputError(
            f"There is no case named {name_or_path!r}.{did_you_mean(name_or_path, known)} "
            "`ehs-repro list` shows them; a file of your own must end in .toml."
        )
    fields = read_fields(path)
    model = fields.get("model")
    if isinstance(model, str) and not is_own_model(model) and os.path.exists(path.parent / model):
        fields["model"] = str(architectures.config_path(path.parent / model))
    elif isinstance(model, str) and model.startswith("/"):
        raise InputError(f"{path}: model is {model!r:.200}, which does not exist.")
    case = validate(fields, str(path))
    try:
        records.bugs_of(case)  # This raises if the case names a bug that has no record.
        patches = [find_patch(patch, path.parent) for patch in case.patches]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return CaseFile(path.stem, path, case, patches)


def load_cases(names: Iterable[str], load: Callable[[str], CaseFile] = load_case) -> list[CaseFile]:
    """Load each case once. Raise InputError if two different files have the same name."""
    by_name: dict[str, CaseFile] = {}
    for file in map(load, names):
        other = by_name.setdefault(file.name, file)
        if other.path.resolve() != file.path.resolve():
            raise InputError(f"{other.path} and {file.path} have the same name; rename one.")
    return list(by_name.values())


def shipped_cases() -> list[CaseFile]:
    return load_cases(shipped.case_files())


def select_cases(
    names: list[str] | None, include_open: bool, include_slow: bool = False
) -> tuple[list[CaseFile], dict[str, list[str]]]:
    """Return the cases to run, and the cases that were left out.

    With `names`, exactly those run. Otherwise all of ehs-repro's cases do, except those that the
    newest vLLM still fails (unless `include_open`) and slow ones (unless `include_slow`). The
    second value maps "--open" and "--slow" to the names that each flag would add.
    """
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
    """Return the path of a patch, given the name of one that comes with ehs-repro or a .py path.

    A relative path starts from `folder`. Raise InputError if there is no such patch, or if the file
    is not valid Python.
    """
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
        compile(read_text(path), str(path), "exec")
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path}: not valid Python: {error}.") from error
    return path.absolute()
