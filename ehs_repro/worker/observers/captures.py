"""Finds the line of vLLM's model that captures each hidden state, and whether it changes later.

Each model has its own capture code. All that they have in common is a list to which the states are
appended. The first eager batch is therefore traced line by line, in the functions that mention such
a list.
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
def _mentions_capture_list(code: CodeType) -> bool:
    """Return True if the code uses a name that looks like the list of captured hidden states."""
    return any(map(CAPTURE_LIST.search, code.co_varnames + code.co_names))


class CaptureObserver:
    """Traces the model's first batch to find the source line that captures each hidden state.

    It emits one `Captured` event, which also says whether each state was modified in place
    afterwards.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._taken: dict[int, tuple[torch.Tensor, torch.Tensor, str]] = {}
        """For each column: the captured tensor, a copy made at capture, and the `file:line`."""
        self._lines: dict[FrameType, int] = {}
        worker.around_model(self._tracing)
        if virtual_gpu.is_active():
            virtual_gpu.hide_triton_from_tracers()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        if self._worker.batch or self._worker.is_idling:
            yield
            return
        earlier_tracer = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(earlier_tracer)
        taken = self._taken.values()
        with hidden_from_race_checker():
            changed = [not state.nan_to_num().equal(then.nan_to_num()) for state, then, _ in taken]
        emit(Captured(sources=[source for *_, source in taken], were_changed=changed))

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if _mentions_capture_list(frame.f_code):
            self._lines[frame] = frame.f_lineno
            return self._on_line
        return None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Trace hook: save a copy and the source line of each newly captured hidden state.

        A state counts as captured when it appears in the model's list of hidden states.
        """
        names = {**getattr(frame.f_locals.get("self"), "__dict__", {}), **frame.f_locals}
        for name, states in names.items():
            if CAPTURE_LIST.search(name) and isinstance(states, list):
                for column, state in enumerate(states):
                    if column not in self._taken and isinstance(state, torch.Tensor):
                        source = place(frame.f_code.co_filename, self._lines[frame])
                        self._taken[column] = (state, state.clone(), source)
        self._lines[frame] = frame.f_lineno
        return self._on_line
