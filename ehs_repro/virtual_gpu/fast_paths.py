"""The switch for the code that exists only for speed. No result may depend on it."""

import functools
import os

FAST_PATHS_VARIABLE = "EHS_REPRO_SLOW"


@functools.cache
def uses_fast_path(name: str) -> bool:
    """Return False if EHS_REPRO_SLOW is `1`, or a comma-separated list that holds this name."""
    return {"1", name}.isdisjoint(os.environ.get(FAST_PATHS_VARIABLE, "").split(","))
