"""Applies the patches and fixes that a case or `ehs-repro exec` asks for."""

import importlib
import runpy
import traceback
from pathlib import Path

from ...cases.fixes import UnrecognisedError, changes, read_fix
from ...virtual_gpu import Role, declare_role
from .. import blame
from ..compat.releases import UnsupportedError
from ..errors import PatchError
from .live_edits import edit_module

# vLLM's files for these platforms cannot be imported in a CUDA build.
_OTHER_PLATFORMS = {"amd", "cpu", "xpu"}


def _apply_fixes(paths: list[str]) -> None:
    """Apply the source edits in these fix files to vLLM's modules, in memory only."""
    fixes = [read_fix(Path(path)) for path in dict.fromkeys(paths)]
    try:
        changed = changes(fixes, Path(importlib.import_module("vllm").__path__[0]))
    except UnrecognisedError as error:
        raise PatchError(str(error)) from error
    for file, (before, after) in changed.items():
        if _OTHER_PLATFORMS.isdisjoint(Path(file).parts):
            name = f"vllm.{file.removesuffix('.py').replace('/', '.')}"
            edit_module(importlib.import_module(name), before, after)


def apply_patches(paths: list[str]) -> None:
    """Apply the fixes (.toml files of source edits), and then run the patches (Python files).

    Patches run in the given order. Fixes go first, so that patches see the same code as if the
    fixes were in vLLM's files. An exception in a patch becomes a PatchError, except for
    UnsupportedError, which skips the case.
    """
    _apply_fixes(fixes := [path for path in paths if path.endswith(".toml")])
    for path in (each for each in paths if each not in fixes):
        declare_role(path, Role.PATCH)
        try:
            runpy.run_path(path, run_name=f"ehs_repro_patch_{Path(path).stem}")
        except UnsupportedError:
            raise
        except Exception as error:
            lines = [
                f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path
            ]
            message = f"The patch {Path(path).name} raised {type(error).__name__}: {error}"
            where = f" (at {blame.place(path, lines[-1])})" if lines else ""
            raise PatchError(message + where) from error
