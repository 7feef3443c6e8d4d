"""Tells a watcher of each operator that works in place, far more cheaply than a dispatch mode."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

Watcher = Callable[[str, Any], None]
"""It gets the name and the arguments of an operator that has run."""


class _Thread(threading.local):
    watcher: Watcher | None = None


_thread = _Thread()


@contextlib.contextmanager
def watching_in_place_operators(watcher: Watcher | None) -> Iterator[None]:
    before, _thread.watcher = _thread.watcher, watcher
    try:
        yield
    finally:
        _thread.watcher = before


def reporting(full_name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    name = full_name.partition("::")[2].partition(".")[0]

    def run(*args: Any, **kwargs: Any) -> Any:
        if not (watcher := _thread.watcher):
            return kernel(*args, **kwargs)
        with watching_in_place_operators(
            None
        ):  # The operators that it is made of do no further work.
            result = kernel(*args, **kwargs)
            watcher(name, args)
        return result

    return run if name.endswith("_") else kernel
