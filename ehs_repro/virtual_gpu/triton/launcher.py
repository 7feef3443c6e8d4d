"""Launches a kernel as compiled Triton does: the grid and arguments are fixed on the host."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch._subclasses.fake_tensor import is_fake
from triton.runtime import interpreter, jit

from ..cuda import memory, pinned
from ..cuda.launches import as_kernel, launch, running_work
from ..errors import HostPointerError, NoStandInError
from ..replacing import replace
from . import bounds, cooperative
from .compiled import CompiledKernel
from .lockstep import running

_signature = functools.cache(inspect.signature)


@functools.cache
def _declared_types(function: Callable[..., Any]) -> dict[str, str]:
    annotations = inspect.get_annotations(function).items()
    return {name: jit._normalize_ty(annotation) for name, annotation in annotations}


def _scalar(value: Any, dtype: Any) -> Any:
    if dtype.is_floating():
        return tl.full([], value, dtype)
    data = np.array([value], interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def _converted(name: str, value: Any, declared: str | None, storages: list[Any]) -> Any:
    """`storages` collects the memory that the arguments point into."""
    tensor = (
        value.base
        if isinstance(value, (jit.TensorWrapper, interpreter.TensorDescriptor))
        else value
    )
    if isinstance(tensor, torch.Tensor):
        if tensor.is_cuda:
            storages.append(memory.host_storage(tensor))
        elif pinned.is_pinned(tensor):
            storages.append(tensor.untyped_storage())
        elif tensor.data_ptr():
            raise HostPointerError(
                f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)"
            )
    elif isinstance(value, tuple):
        parts = [_converted(name, part, None, storages) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    elif isinstance(value, (int, float)):
        # The interpreter ignores a declared type, and leaves a float as Python's.
        if declared in jit.type_canonicalisation_dict.values():
            return _scalar(value, tl.str_to_ty(declared, None))
        if isinstance(value, (bool, float)):
            return _scalar(value, tl.int1 if isinstance(value, bool) else tl.float32)
    return interpreter._implicit_cvt(value)


def run_grid(
    program: Callable[[], object], grid: tuple[int, ...], reach: Any, is_cooperative: bool
) -> None:
    interpreter.interpreter_builder.set_grid_dim(*grid)
    bounds.running, work = reach, running_work()
    reach.touched = {} if work else None
    places = np.indices(grid, np.int32).reshape(3, -1).T
    if is_cooperative:
        cooperative.run_together(program, [*map(tuple, places.tolist())])
    else:
        with np.errstate(all="ignore"):  # A GPU overflows and divides by zero in silence.
            running.run(reach.name, program, places)
    if work:
        reach.note_accesses(work)


def _run(function: Any, /, *args: Any, grid: Any, **kwargs: Any) -> None:
    for hook in function.pre_run_hooks:
        hook(*args, **kwargs)
    signature, declared = _signature(function.fn), _declared_types(function.fn)
    bound = signature.bind(*args, **{k: v for k, v in kwargs.items() if k in signature.parameters})
    bound.apply_defaults()
    # A grid function may change the arguments, as that of causal_conv1d does.
    sizes = grid(bound.arguments) if callable(grid) else grid
    sizes = tuple(int(size) for size in (*sizes, 1, 1)[:3])
    storages: list[Any] = []
    arguments = {
        name: value
        if declared.get(name) == "constexpr"
        else _converted(name, value, declared.get(name), storages)
        for name, value in bound.arguments.items()
    }
    reach = bounds.Launch(function.fn.__name__, storages)
    program = functools.partial(function.rewrite(), **arguments)
    is_cooperative = kwargs.get("launch_cooperative_grid", False)
    launch(functools.partial(run_grid, program, sizes, reach, is_cooperative), costly=True)


_run_hidden = as_kernel(_run)
_held: dict[int, Any] = {}
"""What a traced graph cannot hold itself: kernels, and Triton's types."""


@torch._dynamo.assume_constant_result
def _number_of(value: Any) -> int:
    _held[id(value)] = value
    return id(value)


@torch._dynamo.allow_in_graph
def _run_from_a_graph(grid: Any, plain: dict[str, Any], held: dict[str, int], kernel: int) -> None:
    if not any(map(is_fake, plain.values())):
        named = plain | {name: _held[number] for name, number in held.items()}
        _run_hidden(_held[kernel], grid=grid, **named)


def _run_or_trace(function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    """Dynamo makes one node of a compiled kernel's launch, but does not know the interpreter's."""
    if not torch.compiler.is_dynamo_compiling():
        if not warmup:
            _run_hidden(function, *args, grid=grid, **kwargs)
        return CompiledKernel(function.fn.__name__, kwargs)
    named = dict(zip(function.arg_names, args, strict=False)) | kwargs
    held = {name: _number_of(value) for name, value in named.items() if isinstance(value, tl.dtype)}
    plain = {name: value for name, value in named.items() if name not in held}
    sizes = grid(named) if callable(grid) else grid
    _run_from_a_graph(tuple(sizes), plain, held, _number_of(function))
    return None


def _only_when_compiled(function: Any, name: str) -> None:
    raise NoStandInError.naming(f"JITFunction.{name}")


def install() -> None:
    replace(interpreter.InterpretedFunction, run=_run_or_trace)
    interpreter.InterpretedFunction.__getattr__ = _only_when_compiled
