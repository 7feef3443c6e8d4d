"""CUDA graphs: record tensor operations, then run them again on the same buffers.

Kept: Python does not run at replay, addresses and scalars are frozen, capture leaves
memory as it was, and capture refuses whatever makes the host wait for the device.
Dropped: memory pools, and telling host tensors from device tensors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .errors import CaptureError
from .stand_in import replace, returning

_SYNCING = {"_local_scalar_dense", "equal", "is_nonzero", "item", "masked_select", "nonzero"}
_SYNCING |= {"_unique2", "bincount", "unique_consecutive", "unique_dim"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

_recorders: list["_Recorder"] = []


def is_capturing() -> bool:
    return bool(_recorders)


def refuse_while_capturing(operation: str) -> None:
    if _recorders:
        raise CaptureError(operation)


def launch(kernel: Callable[[], object]) -> None:
    """Run a kernel that torch cannot see into or, during a capture, only record it."""
    if _recorders:
        _recorders[-1].tape.append(kernel)
    else:
        kernel()


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _waits_for_device(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name in ("index", "index_put", "index_put_"):
        masked = any(index.dtype == torch.bool for index in _tensors(args[1]))
        # One value under a mask becomes masked_fill, which needs no count of the mask.
        return masked and (name == "index" or args[2].numel() > 1)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _SYNCING


def _written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return _tensors(
        [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    )


def _recompute(operation: Callable[[], object], outputs: list[torch.Tensor]) -> None:
    for buffer, value in zip(outputs, _tensors(operation()), strict=True):
        buffer.copy_(value)


class _Recorder(TorchDispatchMode):
    def __init__(self, tape: list[Callable[[], object]]) -> None:
        super().__init__()
        self.tape = tape
        self.overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (key := self._python_kernel(op)) is not None:
            with self:  # CUDA records the kernels that a custom op launches, not its Python.
                return op._op_dk(key, *args, **kwargs)
        name = op.overloadpacket.__name__
        if _waits_for_device(name, args, kwargs):
            raise CaptureError(str(op))
        operation = functools.partial(op, *args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            return operation()
        if written := _written_arguments(op, args, kwargs):
            self.overwritten += [(tensor, tensor.clone()) for tensor in written]
            self.tape.append(operation)
            return operation()
        result = operation()
        outputs = _tensors(result)
        if name in _UNINITIALISED:
            return result.zero_()  # A recorded kernel has not filled it, and it may hold indices.
        # Views are told by address: a schema calls `to` a view even where it copies.
        inputs = {_address(tensor) for tensor in _tensors((args, kwargs))}
        if any(_address(output) not in inputs for output in outputs):
            self.tape.append(functools.partial(_recompute, operation, outputs))
        return result

    @staticmethod
    def _python_kernel(op: Any) -> Any:
        keys = torch._C.DispatchKey
        candidates = [keys.CompositeImplicitAutograd]
        if op.namespace not in ("aten", "prim", "prims", "profiler"):
            candidates = [keys.CPU, keys.CompositeExplicitAutograd, *candidates]
        if op.namespace == "prim":
            return None
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        return next((key for key in candidates if has_kernel(op.name(), key)), None)


@contextlib.contextmanager
def _refusing_host_reads() -> Iterator[None]:
    """These methods read memory without passing through the dispatcher."""
    originals = {name: getattr(torch.Tensor, name) for name in ("tolist", "numpy")}
    for name in originals:
        setattr(torch.Tensor, name, lambda *_, name=name: refuse_while_capturing(f"Tensor.{name}"))
    try:
        yield
    finally:
        replace(torch.Tensor, **originals)


class Graph:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._tape: list[Callable[[], object]] | None = None
        self._capture = contextlib.ExitStack()

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        self._tape = []
        _recorders.append(_Recorder(self._tape))
        self._capture.enter_context(_refusing_host_reads())
        self._capture.enter_context(_recorders[-1])

    def capture_end(self) -> None:
        self._capture.close()
        with torch.inference_mode():
            for tensor, before in reversed(_recorders.pop().overwritten):
                tensor.copy_(before)

    def replay(self) -> None:
        if self._tape is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        with torch.inference_mode():
            for operation in self._tape:
                operation()

    def reset(self) -> None:
        self._tape = None

    def pool(self) -> tuple[int, int]:
        return (0, 0)


@contextlib.contextmanager
def capture(graph: Graph, *args: Any, **kwargs: Any) -> Iterator[None]:
    graph.capture_begin()
    try:
        yield
    except BaseException:
        graph.reset()
        raise
    finally:
        graph.capture_end()


def install() -> None:
    replace(
        torch.cuda,
        CUDAGraph=Graph,
        graph=capture,
        graph_pool_handle=returning((0, 0)),
        is_current_stream_capturing=is_capturing,
    )
