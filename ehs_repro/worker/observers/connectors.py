"""Logs a KV connector's loads of blocks, its file writes and the exceptions of its threads."""

import threading
from typing import Any

from ...formats.events import FileSaved, Reached
from ...virtual_gpu import around
from .. import blame
from ..compat import offloading, storage
from ..process.event_log import emit


def watch_loads() -> None:
    """Emit the conditions of each request whose prefix a connector loads into the GPU's cache."""

    @offloading.when_blocks_are_loaded
    def report(name: str) -> None:
        emit(Reached(condition="offload-restored", request=name))
        emit(Reached(condition="prefix-hit", request=name))


def watch_saves() -> None:
    """Emit an event for each file that vLLM's extraction connector writes."""

    @storage.around_save
    def report(save: Any, tensors: Any, filename: Any, *others: Any, **options: Any) -> None:
        emit(FileSaved(name=str(filename)))
        save(tensors, filename, *others, **options)


def watch_threads() -> None:
    """Log an exception that ends a thread, such as a connector's copy thread.

    Python only prints such an exception. The engine then waits forever for the thread's work, and
    the hang would be blamed on vLLM even if the virtual GPU or a patch had raised.
    """

    @around(threading, "excepthook")
    def report(show: Any, ending: Any) -> None:
        show(ending)
        if isinstance(ending.exc_value, Exception):
            emit(blame.describe(ending.exc_value))
