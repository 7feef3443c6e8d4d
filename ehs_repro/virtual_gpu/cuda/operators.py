"""Replaces each of torch's CUDA kernels with the operator's CPU kernel, run on the same bytes.

As on a GPU, mixing CPU and CUDA tensors is an error, and the same operators make the host wait for
the device. Unlike on a GPU, rounding is that of the CPU kernel, and an index that is out of range
raises at once instead of triggering a device-side assert.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..errors import NoStandInError, RenamedError
from ..replacing import around
from . import device, memory, output_layouts, transfers
from .launches import (
    allocate,
    as_kernel,
    begin_work,
    device_mismatch_error,
    in_dummy_batch,
    launch,
    track_allocation,
)
from .races import footprints
from .races.access_log import Work, access_log, allocation_record_of
from .races.clocks import host_clocks
from .races.watcher import note_operator
from .streams import current_stream, delayed_stream

_CPU = torch.device("cpu")
_COMPOSITE = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# These operators are not replaced. They either access no data, or return views that their schemas
# do not declare.
_LEFT_TO_TORCH = """_unsafe_view unsafe_split unsafe_split_with_sizes lift set_ is_set_to
is_same_size is_pinned _pin_memory _has_same_storage_numel empty_permuted _lazy_clone
_assert_tensor_metadata resize_as_ sym_size sym_stride sym_numel sym_storage_offset""".split()  # noqa: SIM905
# A composite operator with one of these tags is left for torch to decompose.
_DECOMPOSED_TAGS = frozenset((torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded))
# These operators are replaced as a whole. Torch would decompose them, but first asks the driver
# which kernel suits the GPU.
_NEVER_DECOMPOSED = ("aten::scaled_dot_product_attention",)
_INDEXING = ("index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_")
_PRODUCTS = ("mm", "addmm", "bmm")
_LARGE_PRODUCT = 1 << 27
_MIN_ROWS_FOR_FLOAT32 = 8

_libraries: dict[str, Any] = {}
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


def override(name: str, kernel: Callable[..., Any], key: str = "CUDA") -> None:
    """Register `kernel` for the operator `name` and the dispatch key, replacing any earlier one."""
    space, _, overload = name.partition("::")
    if space not in _libraries:
        _libraries[space] = torch._C._dispatch_library("IMPL", space, "")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns when a kernel is overridden.
        _libraries[space].impl(overload, key, kernel)


def _tensors(value: Any) -> list[torch.Tensor]:
    """Return all tensors in `value`, which may be a nested list or tuple."""
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _mapped(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Return `value` with `change` applied to each tensor, including those in lists and tuples."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(change, item) for item in value])
    return value


def _product_via_float32(op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Run the matmul `op` in float32. `args` holds its operands, followed by the result's dtype.

    This implements the `out_dtype` overloads, which have no CPU kernel.
    """
    *factors, dtype = args
    return op(*(factor.float() for factor in factors), **kwargs).to(dtype)


def _product(op: Any, *factors: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    """Run the matmul `op`, in float32 if the operands are 16-bit floats with at least 8 rows.

    The result keeps the operands' dtype. A GPU also accumulates 16-bit products in float32, and on
    most CPUs float32 is much faster.
    """
    left = factors[-2]
    is_half = {factor.dtype for factor in factors} in ({torch.float16}, {torch.bfloat16})
    if is_half and left.dim() > 1 and left.shape[-2] >= _MIN_ROWS_FOR_FLOAT32:
        return _product_via_float32(op, *factors, left.dtype, **kwargs)
    return op(*factors, **kwargs)


def _as_result(view: torch.Tensor, work: Work | None) -> torch.Tensor:
    """Return a CUDA tensor that shares the bytes of `view`, the result of a CPU kernel.

    `work` identifies the launch to the race checker, and is None if the checker is not watching. A
    newly allocated result is logged as allocated and written by that launch.
    """
    tensor = memory.on_device(view)
    if work and not allocation_record_of(storage := view.untyped_storage()):
        track_allocation(tensor, work.site)
        access_log.note(work, storage, footprints.of_tensor(view), writes=True)
    return tensor


class _Operator:
    """The virtual GPU's CUDA kernel for one operator overload.

    A call runs the operator's CPU kernel, or `kernel` if one is given, on CPU views of the CUDA
    tensor arguments. It also does the device checks, graph recording and synchronization that CUDA
    would.
    """

    def __init__(self, full_name: str, kernel: Callable[..., Any] | None = None) -> None:
        space, _, rest = full_name.partition("::")
        self._name, _, overload = rest.partition(".")
        self._packet = getattr(getattr(torch.ops, space), self._name)
        self._op = getattr(self._packet, overload or "default")
        self._compute = self._op._op
        self._label, parameters = str(self._op), self._op._schema.arguments
        self._written = [
            (at, p.name)
            for at, p in enumerate(parameters)
            if p.alias_info and p.alias_info.is_write
        ]
        self._tensor_positions = [at for at, p in enumerate(parameters) if str(p.type) == "Tensor"]
        self._takes_generator = any(p.name == "generator" and p.kwarg_only for p in parameters)
        self._waits = bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*self._op.tags}
        )
        self._layout_cache: dict[Any, Any] = {}
        self._is_special = self._name in (*_PRODUCTS, *_INDEXING, "repeat_interleave")
        self._kernel = kernel
        if kernel:
            self._compute, self._tensor_positions, self._is_special = kernel, [], False
        elif self._name in _PRODUCTS and overload == "dtype":
            self._compute = functools.partial(_product_via_float32, self._packet)
        elif self._name in _PRODUCTS and not overload:
            self._compute = functools.partial(_product, self._op)
        elif self._name in ("_softmax", "_log_softmax") and not overload:
            self._compute = lambda x, dim, widen: self._op(x.float() if widen else x, dim, False)
        elif not any(
            _has_kernel(full_name, key) for key in ("CPU", "CompositeImplicitAutograd", *_COMPOSITE)
        ):
            raise NoStandInError.naming(f"the CUDA kernel {full_name}")

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stream = current_stream()
        written: list[torch.Tensor] = []
        for at, name in self._written:
            written += _tensors(args[at] if at < len(args) else kwargs.get(name))
        for tensor in written:
            if not tensor.is_cuda:
                raise device_mismatch_error(self._label)
        if waits := (self._makes_host_wait(args, kwargs) if self._is_special else self._waits):
            stream.make_host_wait(self._label)
        compute = self._compute
        for at in self._tensor_positions:
            # Torch passes a Python number unchanged even for a Tensor parameter. Only the Scalar
            # overload accepts a number, so the overload packet is called to choose one.
            if at < len(args) and not isinstance(args[at], torch.Tensor):
                compute = self._packet
        if (
            stream.capture
            or (stream.is_delayed and not waits)
            or (self._is_special and self._is_discarded_product(args))
        ):
            return self._launch_later(compute, args, kwargs, written)
        originals: dict[int, torch.Tensor] = {}
        views, named = self._to_host_arguments(args, kwargs, originals)
        work = None
        if host_clocks.is_watching():
            note_operator(work := begin_work(), self._op, views, named)
        elif delayed_stream.waiting:
            delayed_stream.catch_up(stream.clock)
        result = compute(*views, **named)

        def to_cuda_tensor(view: torch.Tensor) -> torch.Tensor:
            if (tensor := originals.get(id(view))) is None:
                return _as_result(view, work)
            if tensor.shape != view.shape:  # The kernel has resized an `out` argument.
                tensor.data = memory.on_device(view)
            return tensor

        result = _mapped(to_cuda_tensor, result)
        if waits and work and torch.Tag.data_dependent_output in self._op.tags:
            # The host has read the result, so it has also waited for this launch.
            stream.make_host_wait(self._label)
        return result

    def _makes_host_wait(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return True if this call would synchronize the host with the stream on a real GPU."""
        if self._name in _INDEXING:
            indices = _tensors(args[1])
            masked = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
            # Writing a single value through a mask becomes masked_fill, which does not have to
            # count the mask's true elements on the host.
            counts = masked and ("put" not in self._name or args[2].numel() > 1)
            return counts or any(not index.is_cuda and index.dim() for index in indices)
        if self._name == "repeat_interleave":
            return kwargs.get("output_size") is None
        return self._waits

    def _is_discarded_product(self, args: tuple[Any, ...]) -> bool:
        """Return True for a large matmul in a start-up dummy batch, whose result vLLM discards.

        A matmul is large if it takes more than 2**27 multiplications.
        """
        if self._name not in _PRODUCTS or not in_dummy_batch():
            return False
        left, right = _tensors(args)[-2:]
        return left.numel() * right.shape[-1] > _LARGE_PRODUCT

    def _to_host_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], originals: dict[int, torch.Tensor]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and keyword arguments for the CPU kernel.

        Each CUDA tensor becomes a CPU view of its bytes, and is stored in `originals` under the
        view's id. As on a GPU, a CPU generator is an error, and so is a CPU tensor other than a
        scalar or an index.
        """

        def to_host_view(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_cuda:
                originals[id(view := memory.host_view(tensor))] = tensor
                return view
            is_index = self._name in _INDEXING and any(tensor is index for index in args[1])
            if tensor.dim() and not is_index:
                raise device_mismatch_error(self._label)
            return tensor.clone()  # CUDA copies CPU scalars and indices at launch.

        views = [
            to_host_view(v) if type(v) is torch.Tensor else _mapped(to_host_view, v) for v in args
        ]
        if not (kwargs or self._takes_generator):
            return views, kwargs
        named = {name: _mapped(to_host_view, value) for name, value in kwargs.items()}
        if "device" in named:
            named["device"] = _CPU
        if self._takes_generator:
            generator = named["generator"] = named.get("generator") or device.DEFAULT_GENERATOR
            if not device.is_cuda_generator(generator):
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        return views, named

    def _launch_later(
        self, compute: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Any]
    ) -> Any:
        """Allocate and return the outputs now, and launch `compute` as a kernel that fills them.

        This is for calls that cannot run at once: a graph capture records the launch, a stream that
        the race checker delays queues it, and a dummy batch skips it. `written` holds the argument
        tensors that the operator modifies.
        """
        returns, on_meta = len(self._op._schema.returns), self._op if self._kernel else compute
        result: Any = None
        outputs: list[torch.Tensor] = []
        if returns and returns == len(written):
            if not all(tensor.numel() for tensor in written):
                shaped = _tensors(
                    output_layouts.meta_result(on_meta, args, kwargs, self._layout_cache)
                )
                for tensor, layout in zip(written, shaped, strict=True):
                    tensor.resize_(layout.shape)
            result = tuple(written) if returns > 1 else written[0]
        elif returns:
            shaped = output_layouts.meta_result(on_meta, args, kwargs, self._layout_cache)
            result = _mapped(
                lambda t: allocate(t.shape, t.stride(), t.dtype, is_output=True), shaped
            )
            outputs = [memory.host_view(tensor) for tensor in _tensors(result)]
        views, named = self._to_host_arguments(args, kwargs, {})
        launch(functools.partial(_compute_into, outputs, compute, views, named), costly=True)
        return result


def _compute_into(outputs: list[torch.Tensor], compute: Any, views: Any, named: Any) -> None:
    for output, value in zip(outputs, _tensors(compute(*views, **named)), strict=False):
        output.copy_(value)


def _needs_cpu_equivalent(name: str) -> bool:
    """Return True if the operator `name` should get a CUDA kernel that calls its CPU kernel.

    That applies to the aten and c10d operators that have a CUDA or CompositeExplicitAutograd
    kernel, except views and operators that access no data. A composite operator with no CUDA kernel
    is also left for torch to decompose if it takes a tensor and a device, draws random numbers, or
    changes a tensor's layout in place.
    """
    space, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    if space not in ("aten", "c10d") or base in _LEFT_TO_TORCH:
        return False
    has_cuda_kernel = _has_kernel(name, "CUDA")
    if not (has_cuda_kernel or any(_has_kernel(name, key) for key in _COMPOSITE)):
        return False
    parameters, _, returns = str(torch._C._get_schema(f"{space}::{base}", overload)).rpartition(
        " -> "
    )
    if "(a" in returns and "!" not in returns:  # The operator returns a view.
        return False
    if has_cuda_kernel:
        return True
    # A composite operator is replaced as a whole, because it may call a CUDA kernel without
    # dispatching. The exceptions include those that choose a device or draw random numbers: torch
    # must decompose them, because their parts determine the device and the generator.
    picks_device = "Device?" in parameters and "Tensor" in parameters.partition("(")[2]
    *_, tags = torch._C._get_operation_overload(f"{space}::{base}", overload)
    return not (picks_device or _DECOMPOSED_TAGS.intersection(tags))


def implement_on_cpu(name: str, kernel: Callable[..., Any]) -> None:
    """Register `kernel`, a function of CPU tensors, as the CUDA kernel of an existing operator."""
    try:
        operator = _Operator(name, kernel)
    except AttributeError as error:
        raise RenamedError(f"operator {name}") from error

    override(name, as_kernel(lambda *args, **kwargs: operator(args, kwargs)))


def install() -> None:
    operator = functools.cache(_Operator)

    def cpu_equivalent_of(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: operator(name)(args, kwargs)

    names = [
        *filter(_needs_cpu_equivalent, torch._C._dispatch_get_all_op_names()),
        *_NEVER_DECOMPOSED,
    ]
    for name, kernel in (
        {name: cpu_equivalent_of(name) for name in names} | transfers.OPERATORS
    ).items():
        override(name, as_kernel(kernel))
    around(torch.UntypedStorage, "clone")(transfers.clone_storage)
