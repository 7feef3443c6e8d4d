"""Launches a kernel as compiled Triton does: the grid and arguments are fixed on the host."""

import functools
import inspect
import itertools
import math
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
from .direct import calls
from .direct import values as bare
from .lockstep import running

_MOST_DIRECT_PROGRAMS = 16  # More are faster in lockstep.
_WRAPPERS = (jit.TensorWrapper, interpreter.TensorDescriptor)
_ELEMENTS = {
    getattr(torch, element.memory.dtype.name): element for element in bare.ELEMENTS.values()
}


@functools.cache
def _places(function: Any, count: int, keywords: tuple[str, ...]) -> dict[str, Any]:
    """For each parameter: its place among the arguments, its keyword, or else [its default]."""
    signature = inspect.signature(function)
    named = {name: name for name in keywords if name in signature.parameters}
    given = signature.bind(*range(count), **named).arguments
    return {name: given.get(name, [each.default]) for name, each in signature.parameters.items()}


def _bound(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: args[at] if type(at) is int else kwargs[at] if type(at) is str else at[0]
        for name, at in _places(function, len(args), tuple(kwargs)).items()
    }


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
    """Bare, where it has such a form. `storages` collects the memory that it points into."""
    if value is None:
        return None
    if type(value) is int and not declared and -(2**31) <= value < 2**31:
        return np.int32(value)
    tensor = value.base if isinstance(value, _WRAPPERS) else value
    if isinstance(tensor, torch.Tensor):
        if tensor.is_cuda:
            storages.append(memory.host_storage(tensor))
        elif pinned.is_pinned(tensor):
            storages.append(tensor.untyped_storage())
        elif tensor.data_ptr():
            raise HostPointerError(
                f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)"
            )
        element = _ELEMENTS.get(tensor.dtype) if tensor is value else None
        if element and not (address := tensor.data_ptr()) % element.size:
            return bare.new_pointer((element, address, None))
    elif isinstance(value, tuple):
        parts = [bare.boxed(_converted(name, part, None, storages)) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    elif isinstance(value, (int, float)):
        # The interpreter ignores a declared type, and leaves a float as Python's.
        if declared in jit.type_canonicalisation_dict.values():
            return bare.bare(_scalar(value, tl.str_to_ty(declared, None)))
        if isinstance(value, bool):
            return np.bool_(value)
        if isinstance(value, float):
            return bare.bare(_scalar(value, tl.float32))
    return interpreter._implicit_cvt(value)


def _direct_version(function: Any, arguments: dict[str, Any], programs: int) -> Any:
    """None if the interpreter is to run it."""
    if programs > _MOST_DIRECT_PROGRAMS or tl.tensor in map(type, arguments.values()):
        return None
    return calls.rewritten(function.fn)


@np.errstate(all="ignore")  # A GPU overflows and divides by zero in silence.
def run_grid(
    function: Any,
    arguments: dict[str, Any],
    grid: tuple[int, ...],
    reach: bounds.Launch,
    is_cooperative: bool,
) -> None:
    interpreter.interpreter_builder.set_grid_dim(*grid)
    bounds.running, work = reach, running_work()
    reach.touched = {} if work else None
    is_plain = not (work or is_cooperative)  # The race checker is told by the interpreter.
    if direct := is_plain and _direct_version(function, arguments, math.prod(grid)):
        for place in itertools.product(*map(range, grid)):
            interpreter.interpreter_builder.grid_idx = place
            direct(**arguments)
        return
    tensors = {name: bare.boxed(value) for name, value in arguments.items()}
    program = functools.partial(function.rewrite(), **tensors)
    places = np.indices(grid, np.int32).reshape(3, -1).T
    if is_cooperative:
        cooperative.run_together(program, [*map(tuple, places.tolist())])
    else:
        running.run(reach.name, program, places)
    if work:
        reach.note_accesses(work)


def _run(function: Any, /, *args: Any, grid: Any, **kwargs: Any) -> None:
    for hook in function.pre_run_hooks:
        hook(*args, **kwargs)
    given, declared = _bound(function.fn, args, kwargs), _declared_types(function.fn)
    # A grid function may change the arguments, as that of causal_conv1d does.
    sizes = grid(given) if callable(grid) else grid
    sizes = tuple(map(int, (*sizes, 1, 1)[:3]))
    storages: list[Any] = []
    arguments = {
        name: value
        if (kind := declared.get(name)) == "constexpr"
        else _converted(name, value, kind, storages)
        for name, value in given.items()
    }
    reach = bounds.Launch(function.fn.__name__, storages)
    is_cooperative = kwargs.get("launch_cooperative_grid", False)
    run = functools.partial(run_grid, function, arguments, sizes, reach, is_cooperative)
    launch(run, costly=True)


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
