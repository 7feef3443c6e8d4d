"""Whether the engine is getting anywhere, so that a time limit can tell slow from hung."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from ...formats.protocol import ADVANCING
from ...virtual_gpu import Role, roles_of

_BEAT_SECONDS = 0.5
# However long these take, vLLM is not hanging.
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
    """Gives its number."""
    global batches
    batches += 1
    return batches - 1


def _is_at_our_work(thread: int) -> bool:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    files = {frame.f_code.co_filename for frame, _ in frames}
    is_overhead = any(Role.OVERHEAD in roles_of(file) for file in files)
    return is_overhead or any(part in file for file in files for part in _COMPILERS_AND_IMPORTS)


@contextlib.contextmanager
def reported(others_are_busy: Callable[[], bool] = bool) -> Iterator[None]:
    ended, thread = threading.Event(), threading.get_ident()

    def beat() -> None:
        seen = batches
        while not ended.wait(_BEAT_SECONDS):
            if others_are_busy() or seen != batches or _is_at_our_work(thread):
                seen = batches
                os.write(1, f"\n{ADVANCING}\n".encode())

    (beating := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        beating.join()
