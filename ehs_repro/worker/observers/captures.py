"""Which line of the model takes each hidden state, and whether the state changes afterwards.

Every model has its own capture code, and all that they share is a list that grows. So the
first eager batch is traced, line by line, in the functions that name such a list.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from ... import virtual_gpu
from ...formats.events import Captured
from ...virtual_gpu import hidden_from_race_checker
from ..blame import place
from ..compat.hooks import CAPTURE_LIST, Worker
from ..process.event_log import emit


@functools.cache
def _names_the_list(code: CodeType) -> bool:
    return any(map(CAPTURE_LIST.search, code.co_varnames + code.co_names))


class CaptureObserver:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._taken: dict[int, tuple[torch.Tensor, torch.Tensor, str]] = {}
        self._lines: dict[FrameType, int] = {}
        worker.around_model(self._tracing)
        if virtual_gpu.is_active():
            virtual_gpu.hide_triton_from_tracers()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        if self._worker.batch or self._worker.is_idling:
            yield
            return
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(None)
        taken = self._taken.values()
        with hidden_from_race_checker():
            changed = [not state.nan_to_num().equal(then.nan_to_num()) for state, then, _ in taken]
        emit(Captured(sources=[source for *_, source in taken], were_changed=changed))

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if _names_the_list(frame.f_code):
            self._lines[frame] = frame.f_lineno
            return self._on_line
        return None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        names = {**getattr(frame.f_locals.get("self"), "__dict__", {}), **frame.f_locals}
        for name, states in names.items():
            if CAPTURE_LIST.search(name) and isinstance(states, list):
                for column, state in enumerate(states):
                    if column not in self._taken and isinstance(state, torch.Tensor):
                        source = place(frame.f_code.co_filename, self._lines[frame])
                        self._taken[column] = (state, state.clone(), source)
        self._lines[frame] = frame.f_lineno
        return self._on_line
