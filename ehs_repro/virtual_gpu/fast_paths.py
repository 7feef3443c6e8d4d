"""The switch that turns off the optimizations ("fast paths"), which must never change a result."""

import functools
import os

FAST_PATHS_VARIABLE = "EHS_REPRO_SLOW"


@functools.cache
def uses_fast_path(name: str) -> bool:
    """Return True unless EHS_REPRO_SLOW is `1` or a comma-separated list that includes `name`."""
    return {"1", name}.isdisjoint(os.environ.get(FAST_PATHS_VARIABLE, "").split(","))
