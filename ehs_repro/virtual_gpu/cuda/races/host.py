"""Reports the host's accesses to pinned memory, through torch or NumPy, to the race checker.

Each pinned tensor, and each view or NumPy array of it, is given a subclass that intercepts its
reads and writes.
"""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .access_log import Work, access_log, caller, create_allocation_record
from .clocks import host_clocks
from .footprints import Strided, of_tensor
from .watcher import AccessWatcher

_READING_METHODS = ("tolist", "item", "copy", "astype", "tobytes", "__bool__", "__int__")
_WRITING_FUNCTIONS = (np.copyto, np.put, np.putmask)


def _host_work() -> Work:
    return Work(caller(), host_clocks.thread.clock)


class _WatchedArray(np.ndarray):
    """A NumPy view of pinned memory that reports its reads and writes to the race checker."""

    storage: Any = None
    """The pinned torch storage that this array views, or None if the array is a copy."""

    def __array_finalize__(self, parent: Any) -> None:
        self.storage = None if self.flags.owndata else getattr(parent, "storage", None)

    def note(self, writes: bool, index: Any = ...) -> None:
        if self.storage is not None and self.size and host_clocks.is_watching():
            strides = [stride // self.itemsize for stride in self.strides]
            indices = index if isinstance(index, tuple) else (index,)
            footprint = Strided(
                self.ctypes.data, self.shape, strides, self.itemsize, _plain(indices)
            )
            access_log.note(_host_work(), self.storage, footprint, writes)

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        if not (
            isinstance(part, _WatchedArray) and np.may_share_memory(_plain(part), _plain(self))
        ):
            self.note(False, index)
            return _plain(part)
        return part

    def __iter__(self) -> Iterator[Any]:
        """Yield the elements, each of which is a read, or the rows, which are watched views."""
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.note(True, index)
        super().__setitem__(index, _read(value))

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        for out in kwargs.get("out", ()):
            if isinstance(out, _WatchedArray):
                out.note(True)
        outs = kwargs.get("out")
        result = getattr(ufunc, method)(*_read(inputs), **{k: _plain(v) for k, v in kwargs.items()})
        return outs[0] if outs and not outs[1:] else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        for written in (kwargs.get("out"), args[0] if function in _WRITING_FUNCTIONS else None):
            if isinstance(written, _WatchedArray):
                written.note(True)
        return function(*_read(args), **{name: _plain(value) for name, value in kwargs.items()})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _read(self).__reduce_ex__(protocol)


def _plain(value: Any) -> Any:
    """Return `value` with each `_WatchedArray` as a plain ndarray view, which reports no access."""
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, _WatchedArray) else value


def _read(value: Any) -> Any:
    """Report a host read of each pinned array (`_WatchedArray`) in `value` to the race checker.

    Return `value` with those arrays replaced by plain ndarray views.
    """
    if type(value) in (tuple, list):
        return type(value)(map(_read, value))
    if isinstance(value, _WatchedArray):
        value.note(False)
    return _plain(value)


class _WatchedTensor(torch.Tensor):
    """A pinned tensor that reports the host's reads and writes to the race checker."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("__get__", "numpy") or not host_clocks.is_watching():
                result = function(*args, **(kwargs or {}))
            else:
                with AccessWatcher(work := _host_work()):
                    result = function(*args, **(kwargs or {}))
                # A `data_ptr` call outside the main thread counts as a read. The thread that saves
                # hidden states passes the address to safetensors, which reads from it.
                is_read_by_address = (
                    name == "data_ptr" and threading.current_thread() is not threading.main_thread()
                )
                if name in ("tolist", "__reduce_ex__") or is_read_by_address:
                    access_log.note(work, args[0].untyped_storage(), of_tensor(args[0]), False)
            if name == "numpy":
                result = result.view(_WatchedArray)
                result.storage = args[0].untyped_storage()
            for each in (
                result if isinstance(result, (tuple, list)) and name != "tolist" else (result,)
            ):
                if (
                    type(each) is torch.Tensor
                    and not each.is_cuda
                    and hasattr(each.untyped_storage(), "pinned")
                ):
                    each.__class__ = _WatchedTensor
        return result


def watch(pinned: torch.Tensor) -> None:
    """Start reporting the host's accesses to a newly pinned tensor to the race checker."""
    create_allocation_record(pinned.untyped_storage(), caller())
    pinned.__class__ = _WatchedTensor


def install() -> None:
    """Make methods such as `tolist` on a NumPy view of pinned memory report to the race checker.

    These methods bypass NumPy's override hooks, through which other reads are reported.
    """

    def reading(name: str) -> Any:
        return lambda array, *args, **kwargs: getattr(_read(array), name)(*args, **kwargs)

    for name in _READING_METHODS:
        setattr(_WatchedArray, name, reading(name))
