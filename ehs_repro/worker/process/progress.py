"""Sends a heartbeat to the command-line process while the engine makes progress.

When a case reaches its time limit, the heartbeat shows whether it was merely slow or had hung.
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
    """Return True if the thread is in a compiler, an import or ehs-repro code that is marked slow.

    Time spent there is not evidence that vLLM hangs.
    """
    frames = traceback.walk_stack(sys._current_frames()[thread])
    files = {frame.f_code.co_filename for frame, _ in frames}
    is_overhead = any(Role.OVERHEAD in roles_of(file) for file in files)
    return is_overhead or any(part in file for file in files for part in _COMPILERS_AND_IMPORTS)


@contextlib.contextmanager
def heartbeat(others_are_busy: Callable[[], bool] = bool) -> Iterator[None]:
    """Print a heartbeat from a background thread while the enclosed code makes progress.

    Progress means that a batch was scheduled, that `others_are_busy` reports work in vLLM's other
    processes, or that the calling thread is in a compiler, an import or slow ehs-repro code.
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
