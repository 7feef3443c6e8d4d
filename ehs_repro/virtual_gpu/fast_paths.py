"""The variable EHS_REPRO_SLOW, which turns off optimizations ("fast paths").

A fast path must never change a result.
"""

import functools
import os

FAST_PATHS_VARIABLE = "EHS_REPRO_SLOW"


@functools.cache
def uses_fast_path(name: str) -> bool:
    """Return True if the optimization `name`, such as "triton-lockstep", is on.

    Setting EHS_REPRO_SLOW to `1` turns off all of ehs-repro's optional optimizations. Setting it to
    a comma-separated list of names turns off only the named ones.
    """
    return {"1", name}.isdisjoint(os.environ.get(FAST_PATHS_VARIABLE, "").split(","))
