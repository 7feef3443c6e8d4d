"""A patch that appends each line of vLLM's guarded files to lines.txt, when it first runs.

Each process writes at once, because vLLM's processes are forked and killed.
"""

import os
import sys
import threading
from types import FrameType
from typing import Any

_FILES = tuple(os.environ["GUARDED_FILES"].split())
_OUTPUT = os.open("lines.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
_seen: set[tuple[str, int]] = set()


def _on_line(frame: FrameType, event: str, argument: object) -> Any:
    if (place := (frame.f_code.co_filename, frame.f_lineno)) not in _seen:
        _seen.add(place)
        os.write(_OUTPUT, f"{place[0].rpartition('/vllm/')[2]} {place[1]}\n".encode())
    return _on_line


def _on_call(frame: FrameType, event: str, argument: object) -> Any:
    return _on_line if frame.f_code.co_filename.endswith(_FILES) else None


sys.settrace(_on_call)
threading.settrace(_on_call)
