"""Torch's CUDA kernels. Each is replaced by its CPU twin, run on the same bytes.

Kept: the refusal to mix sides, and which operators make the host wait.
Dropped: a GPU's order of rounding. A bad index raises at once, not as a device-side assert.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..errors import NoStandInError, RenamedError
from ..replacing import around
from . import device, forms, memory, transfers
from .launches import allocate, as_kernel, begin, in_dummy_batch, launch, own, wrong_side
from .races import footprints
from .races.access_log import Work, access_log, page_of
from .races.clocks import host_clocks
from .races.watcher import note_operator
from .streams import current_stream, late

_CPU = torch.device("cpu")
_COMPOSITE = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# These touch no data, or make views that their schemas do not declare.
_LEFT_TO_TORCH = """_unsafe_view unsafe_split unsafe_split_with_sizes lift set_ is_set_to
is_same_size is_pinned _pin_memory _has_same_storage_numel empty_permuted _lazy_clone
_assert_tensor_metadata resize_as_ sym_size sym_stride sym_numel sym_storage_offset""".split()  # noqa: SIM905
_BY_PARTS = frozenset((torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded))
# Torch would break these up, but only after asking the driver which kernel suits the card.
_TAKEN_WHOLE = ("aten::scaled_dot_product_attention",)
_INDEXING = ("index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_")
_PRODUCTS = ("mm", "addmm", "bmm")
_LARGE_PRODUCT = 1 << 27
_SEVERAL_ROWS = 8

_libraries: dict[str, Any] = {}
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


def override(name: str, kernel: Callable[..., Any], key: str = "CUDA") -> None:
    space, _, overload = name.partition("::")
    if space not in _libraries:
        _libraries[space] = torch._C._dispatch_library("IMPL", space, "")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch points out that a kernel is being replaced.
        _libraries[space].impl(overload, key, kernel)


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _mapped(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(change, item) for item in value])
    return value


def _with_wider_result(op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A product with `out_dtype`, which the CPU lacks."""
    *factors, dtype = args
    return op(*(factor.float() for factor in factors), **kwargs).to(dtype)


def _product(op: Any, *factors: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    """A GPU sums halves in float32. Most CPUs also multiply several rows far faster so."""
    left = factors[-2]
    is_half = {factor.dtype for factor in factors} in ({torch.float16}, {torch.bfloat16})
    if is_half and left.dim() > 1 and left.shape[-2] >= _SEVERAL_ROWS:
        return _with_wider_result(op, *factors, left.dtype, **kwargs)
    return op(*factors, **kwargs)


def _as_result(view: torch.Tensor, work: Work | None) -> torch.Tensor:
    tensor = memory.on_device(view)
    if work and not page_of(storage := view.untyped_storage()):
        own(tensor, work.site)
        access_log.note(work, storage, footprints.of_tensor(view), writes=True)
    return tensor


class _Operator:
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
        self._tensor_places = [at for at, p in enumerate(parameters) if str(p.type) == "Tensor"]
        self._draws = any(p.name == "generator" and p.kwarg_only for p in parameters)
        self._waits = bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*self._op.tags}
        )
        self._forms: dict[Any, Any] = {}
        self._is_special = self._name in (*_PRODUCTS, *_INDEXING, "repeat_interleave")
        self._kernel = kernel
        if kernel:
            self._compute, self._tensor_places, self._is_special = kernel, [], False
        elif self._name in _PRODUCTS and overload == "dtype":
            self._compute = functools.partial(_with_wider_result, self._packet)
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
                raise wrong_side(self._label)
        if waits := (self._makes_host_wait(args, kwargs) if self._is_special else self._waits):
            stream.make_host_wait(self._label)
        compute = self._compute
        for at in self._tensor_places:
            # Torch hands back a Python number as it came, which only the Scalar overload takes.
            if at < len(args) and not isinstance(args[at], torch.Tensor):
                compute = self._packet
        if (
            stream.capture
            or (stream.is_late and not waits)
            or (self._is_special and self._is_wasted(args))
        ):
            return self._launch_later(compute, args, kwargs, written)
        given: dict[int, torch.Tensor] = {}
        views, named = self._lower(args, kwargs, given)
        work = None
        if host_clocks.is_watching():
            note_operator(work := begin(), self._op, views, named)
        elif late.waiting:
            late.catch_up(stream.clock)
        result = compute(*views, **named)

        def lifted(view: torch.Tensor) -> torch.Tensor:
            if (tensor := given.get(id(view))) is None:
                return _as_result(view, work)
            if tensor.shape != view.shape:  # An `out` that the kernel has resized.
                tensor.data = memory.on_device(view)
            return tensor

        result = _mapped(lifted, result)
        if waits and work and torch.Tag.data_dependent_output in self._op.tags:
            stream.make_host_wait(self._label)  # It has read the value itself.
        return result

    def _makes_host_wait(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self._name in _INDEXING:
            indices = _tensors(args[1])
            masked = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
            # One value under a mask becomes masked_fill, which needs no count of the mask.
            counts = masked and ("put" not in self._name or args[2].numel() > 1)
            return counts or any(not index.is_cuda and index.dim() for index in indices)
        if self._name == "repeat_interleave":
            return kwargs.get("output_size") is None
        return self._waits

    def _is_wasted(self, args: tuple[Any, ...]) -> bool:
        if self._name not in _PRODUCTS or not in_dummy_batch():
            return False
        left, right = _tensors(args)[-2:]
        return left.numel() * right.shape[-1] > _LARGE_PRODUCT

    def _lower(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], given: dict[int, torch.Tensor]
    ) -> tuple[list[Any], dict[str, Any]]:
        def lowered(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_cuda:
                given[id(view := memory.host_view(tensor))] = tensor
                return view
            is_index = self._name in _INDEXING and any(tensor is index for index in args[1])
            if tensor.dim() and not is_index:
                raise wrong_side(self._label)
            return tensor.clone()  # A host scalar is passed by value.

        views = [lowered(v) if type(v) is torch.Tensor else _mapped(lowered, v) for v in args]
        if not (kwargs or self._draws):
            return views, kwargs
        named = {name: _mapped(lowered, value) for name, value in kwargs.items()}
        if "device" in named:
            named["device"] = _CPU
        if self._draws:
            generator = named["generator"] = named.get("generator") or device.DEFAULT_GENERATOR
            if not device.draws_on_device(generator):
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        return views, named

    def _launch_later(
        self, compute: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Any]
    ) -> Any:
        """Give the outputs their place now, without computing anything."""
        returns, on_meta = len(self._op._schema.returns), self._op if self._kernel else compute
        result: Any = None
        outputs: list[torch.Tensor] = []
        if returns and returns == len(written):
            if not all(tensor.numel() for tensor in written):
                shaped = _tensors(forms.of_result(on_meta, args, kwargs, self._forms))
                for tensor, form in zip(written, shaped, strict=True):
                    tensor.resize_(form.shape)
            result = tuple(written) if returns > 1 else written[0]
        elif returns:
            shaped = forms.of_result(on_meta, args, kwargs, self._forms)
            result = _mapped(
                lambda t: allocate(t.shape, t.stride(), t.dtype, is_output=True), shaped
            )
            outputs = [memory.host_view(tensor) for tensor in _tensors(result)]
        views, named = self._lower(args, kwargs, {})
        launch(functools.partial(_compute_into, outputs, compute, views, named), costly=True)
        return result


def _compute_into(outputs: list[torch.Tensor], compute: Any, views: Any, named: Any) -> None:
    for output, value in zip(outputs, _tensors(compute(*views, **named)), strict=False):
        output.copy_(value)


def _is_ours(name: str) -> bool:
    space, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    if space not in ("aten", "c10d") or base in _LEFT_TO_TORCH:
        return False
    own_kernel = _has_kernel(name, "CUDA")
    if not (own_kernel or any(_has_kernel(name, key) for key in _COMPOSITE)):
        return False
    takes, _, gives = str(torch._C._get_schema(f"{space}::{base}", overload)).rpartition(" -> ")
    if "(a" in gives and "!" not in gives:  # A view.
        return False
    if own_kernel:
        return True
    # A composite is taken whole, as it may call a CUDA kernel without dispatching. But not
    # one that picks a device or draws numbers, whose parts say where and from what.
    picks_device = "Device?" in takes and "Tensor" in takes.partition("(")[2]
    *_, tags = torch._C._get_operation_overload(f"{space}::{base}", overload)
    return not (picks_device or _BY_PARTS.intersection(tags))


def implement_on_cpu(name: str, kernel: Callable[..., Any]) -> None:
    """Make a function of host tensors the CUDA kernel of an operator that is already defined."""
    try:
        operator = _Operator(name, kernel)
    except AttributeError as error:
        raise RenamedError(f"operator {name}") from error

    override(name, as_kernel(lambda *args, **kwargs: operator(args, kwargs)))


def install() -> None:
    operator = functools.cache(_Operator)

    def twin_of(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: operator(name)(args, kwargs)

    names = [*filter(_is_ours, torch._C._dispatch_get_all_op_names()), *_TAKEN_WHOLE]
    for name, kernel in ({name: twin_of(name) for name in names} | transfers.OPERATORS).items():
        override(name, as_kernel(kernel))
    around(torch.UntypedStorage, "clone")(transfers.clone_storage)
