"""Fault: save a file wherever its client asks, although the server does not allow that.

The case `forbidden-path` detects this fault.
"""

from typing import Any

from ehs_repro.worker.planting import around, connector


@around(connector(), "__init__")
def allow_every_path(initialise: Any, own: Any, *args: Any, **kwargs: Any) -> None:
    initialise(own, *args, **kwargs)
    own.allow_custom_save_path = True
