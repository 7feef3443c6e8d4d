"""Sends the controller a heartbeat while the engine makes progress.

The controller's time limit uses the heartbeat to distinguish a slow run from a hang.
"""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from ...formats.protocol import ADVANCING
from ...virtual_gpu import Role, roles_of

_BEAT_SECONDS = 0.5
# Time spent in these files is compilation or importing, and never counts as a hang in vLLM.
_COMPILERS_AND_IMPORTS = (
    "/torch/_dynamo/convert_frame",
    "/triton/compiler/",
    "/torch/utils/cpp_extension",
    "/flashinfer/jit/",
    "/tilelang/",
    "/cutlass/",
    "<frozen importlib",
)

batches = 0


def count_batch() -> int:
    """Record that a batch was scheduled, and return its zero-based index."""
    global batches
    batches += 1
    return batches - 1


def _is_in_overhead(thread: int) -> bool:
    """Return True if the thread is in harness overhead, a compiler or an import."""
    frames = traceback.walk_stack(sys._current_frames()[thread])
    files = {frame.f_code.co_filename for frame, _ in frames}
    is_overhead = any(Role.OVERHEAD in roles_of(file) for file in files)
    return is_overhead or any(part in file for file in files for part in _COMPILERS_AND_IMPORTS)


@contextlib.contextmanager
def heartbeat(others_are_busy: Callable[[], bool] = bool) -> Iterator[None]:
    """Print a heartbeat from a background thread while the enclosed code makes progress.

    Progress means that a batch was scheduled, that the calling thread is in overhead, or that
    `others_are_busy` reports work in vLLM's other processes.
    """
    ended, thread = threading.Event(), threading.get_ident()

    def beat() -> None:
        seen = batches
        while not ended.wait(_BEAT_SECONDS):
            if others_are_busy() or seen != batches or _is_in_overhead(thread):
                seen = batches
                os.write(1, f"\n{ADVANCING}\n".encode())

    (beating := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        beating.join()
