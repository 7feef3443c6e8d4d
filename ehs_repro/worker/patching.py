"""Applies the patches of a case, or of `exec`."""

import runpy
from pathlib import Path

from .blame import PatchError
from .compat.releases import UnsupportedError


def apply_patches(paths: list[str]) -> None:
    for path in paths:
        try:
            runpy.run_path(path, run_name=f"ehs_repro_patch_{Path(path).stem}")
        except UnsupportedError:
            raise
        except Exception as error:
            message = f"The patch {Path(path).name} raised {type(error).__name__}: {error}"
            raise PatchError(message) from error
