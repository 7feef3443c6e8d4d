"""Launches Triton kernels on the virtual GPU.

As in compiled Triton, the grid and the arguments are evaluated on the host at launch time, so a
CUDA graph replays the values that it captured.
"""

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
from . import bounds, cooperative, traced_launches
from .compiled import CompiledKernel
from .direct import calls
from .direct import values as direct_values
from .lockstep import running

_MOST_DIRECT_PROGRAMS = 16  # A launch with more programs than this is faster in lockstep.
_WRAPPERS = (jit.TensorWrapper, interpreter.TensorDescriptor)
_ELEMENTS = {
    getattr(torch, element.memory.dtype.name): element
    for element in direct_values.ELEMENTS.values()
}


@functools.cache
def _parameter_sources(function: Any, count: int, keywords: tuple[str, ...]) -> dict[str, Any]:
    """Map each parameter of `function` to the source of its value in a call.

    The call has `count` positional arguments, and the keyword arguments named in `keywords`. The
    source is an index into the positional arguments, a keyword, or a one-element list that holds
    the default value.
    """
    signature = inspect.signature(function)
    named = {name: name for name in keywords if name in signature.parameters}
    given = signature.bind(*range(count), **named).arguments
    return {name: given.get(name, [each.default]) for name, each in signature.parameters.items()}


def _bind_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by parameter name, with the defaults filled in."""
    return {
        name: args[at] if type(at) is int else kwargs[at] if type(at) is str else at[0]
        for name, at in _parameter_sources(function, len(args), tuple(kwargs)).items()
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
    """Convert a kernel argument to a NumPy value if possible, or else to the interpreter's form.

    `name` is the parameter's name, and `declared` its annotated Triton type, if any. The storage
    behind each tensor argument is appended to `storages`. Unpinned CPU tensors are rejected, as
    they are on a GPU.
    """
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
            return direct_values.new_pointer((element, address, None))
    elif isinstance(value, tuple):
        parts = [direct_values.to_triton(_converted(name, part, None, storages)) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    elif isinstance(value, (int, float)):
        # Triton's interpreter would ignore a type annotation, and would leave a float as a Python
        # float.
        if declared in jit.type_canonicalisation_dict.values():
            return direct_values.to_numpy(_scalar(value, tl.str_to_ty(declared, None)))
        if isinstance(value, bool):
            return np.bool_(value)
        if isinstance(value, float):
            return direct_values.to_numpy(_scalar(value, tl.float32))
    return interpreter._implicit_cvt(value)


def _direct_version(function: Any, arguments: dict[str, Any], programs: int) -> Any:
    """Return the Triton kernel rewritten to run on NumPy values, or None to use the interpreter.

    `programs` is the number of kernel instances in the launch grid. The interpreter is used if
    there are more than 16, if an argument has no NumPy form, or if the kernel cannot be rewritten.
    """
    if programs > _MOST_DIRECT_PROGRAMS or tl.tensor in map(type, arguments.values()):
        return None
    return calls.rewritten(function.fn)


@np.errstate(all="ignore")  # A GPU does not warn about overflow or division by zero.
def run_grid(
    function: Any,
    arguments: dict[str, Any],
    grid: tuple[int, ...],
    checked_launch: bounds.Launch,
    is_cooperative: bool,
) -> None:
    """Run the Triton kernel `function` for every index in `grid`, on NumPy or in the interpreter.

    `checked_launch` checks the bounds of each access, and reports it to the race checker. If
    `is_cooperative`, the programs are interleaved so that they can wait for each other.
    """
    interpreter.interpreter_builder.set_grid_dim(*grid)
    bounds.running, work = checked_launch, running_work()
    checked_launch.touched = {} if work else None
    # The race checker needs the interpreter, because the direct path does not record its accesses.
    can_run_directly = not (work or is_cooperative)
    if direct := can_run_directly and _direct_version(function, arguments, math.prod(grid)):
        for grid_index in itertools.product(*map(range, grid)):
            interpreter.interpreter_builder.grid_idx = grid_index
            direct(**arguments)
        return
    tensors = {name: direct_values.to_triton(value) for name, value in arguments.items()}
    program = functools.partial(function.rewrite(), **tensors)
    grid_indices = np.indices(grid, np.int32).reshape(3, -1).T
    if is_cooperative:
        cooperative.run_together(program, [*map(tuple, grid_indices.tolist())])
    else:
        running.run(checked_launch.name, program, grid_indices)
    if work:
        checked_launch.note_accesses(work)


@as_kernel
def _run(function: Any, /, *args: Any, grid: Any, **kwargs: Any) -> None:
    """Launch the Triton kernel `function` on the current stream.

    The grid and the arguments are evaluated now, so a CUDA graph replays their captured values.
    """
    for hook in function.pre_run_hooks:
        hook(*args, **kwargs)
    given, declared = _bind_arguments(function.fn, args, kwargs), _declared_types(function.fn)
    # Call the grid function first, because it may modify the arguments. The one for causal_conv1d
    # does.
    sizes = grid(given) if callable(grid) else grid
    sizes = tuple(map(int, (*sizes, 1, 1)[:3]))
    storages: list[Any] = []
    arguments = {
        name: value
        if (kind := declared.get(name)) == "constexpr"
        else _converted(name, value, kind, storages)
        for name, value in given.items()
    }
    checked_launch = bounds.Launch(function.fn.__name__, storages)
    is_cooperative = kwargs.get("launch_cooperative_grid", False)
    run = functools.partial(run_grid, function, arguments, sizes, checked_launch, is_cooperative)
    launch(run, costly=True)


_objects_by_id: dict[int, Any] = {}
"""Kernels and Triton dtypes by `id`. A Dynamo graph cannot hold them, so it holds their ids."""


@torch._dynamo.assume_constant_result
def _register_object(value: Any) -> int:
    """Store a kernel or Triton dtype, which a Dynamo graph cannot hold, and return its key."""
    _objects_by_id[id(value)] = value
    return id(value)


@torch._dynamo.allow_in_graph
def _run_from_a_graph(grid: Any, plain: dict[str, Any], held: dict[str, int], kernel: int) -> None:
    """Launch a Triton kernel from a Dynamo graph, or record it if the graph is being traced again.

    `plain` holds the ordinary arguments by name. A graph cannot hold the kernel or a Triton dtype
    argument, so `kernel` and the values of `held` are their keys in `_objects_by_id`.
    """
    named = plain | {name: _objects_by_id[number] for name, number in held.items()}
    run = functools.partial(_run, _objects_by_id[kernel])
    if any(map(is_fake, plain.values())):
        traced_launches.record(run, grid, named)
    else:
        run(grid=grid, **named)


def _run_or_trace(function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    """Launch a kernel or, while Dynamo is tracing, record the launch as one graph node.

    Dynamo does this itself for a compiled Triton kernel, but not for an interpreted one. With
    `warmup`, nothing is launched. Outside Dynamo, the result is a stub for the compiled kernel.
    """
    if not torch.compiler.is_dynamo_compiling():
        if not warmup:
            _run(function, *args, grid=grid, **kwargs)
        return CompiledKernel(function.fn.__name__, kwargs)
    named = dict(zip(function.arg_names, args, strict=False)) | kwargs
    held = {
        name: _register_object(value)
        for name, value in named.items()
        if isinstance(value, tl.dtype)
    }
    plain = {name: value for name, value in named.items() if name not in held}
    sizes = grid(named) if callable(grid) else grid
    _run_from_a_graph(tuple(sizes), plain, held, _register_object(function))
    return None


def _only_when_compiled(function: Any, name: str) -> None:
    """Raise NoStandInError ("the virtual GPU does not implement this") for the attribute `name`.

    This is the `__getattr__` of an interpreted Triton kernel. It runs when code reads an attribute
    that the kernel does not have, such as one that exists only on a compiled `JITFunction`.
    """
    raise NoStandInError.naming(f"JITFunction.{name}")


def install() -> None:
    replace(interpreter.InterpretedFunction, run=_run_or_trace)
    interpreter.InterpretedFunction.__getattr__ = _only_when_compiled
