"""Applies the patches of a case, or of `exec`."""

import runpy
import traceback
from pathlib import Path

from . import blame
from .compat.releases import UnsupportedError


def apply_patches(paths: list[str]) -> None:
    for path in paths:
        blame.patch_files.add(path)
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
            raise blame.PatchError(message + where) from error
