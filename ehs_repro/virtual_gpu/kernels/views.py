"""Operators that launch nothing: they give memory another name, or describe the card."""

from torch import Tensor

from ..cuda import device, memory, pinned
from ..replacing import returning
from .registry import binding


@binding("_C::weak_ref_tensor")
def _weak_ref_tensor(tensor: Tensor) -> Tensor:
    """The same address, with no claim on it: a graph's pool may hand it out again."""
    return memory.on_device(memory.host_view(tensor))


@binding("_C::get_cuda_view_from_cpu_tensor")
def _get_cuda_view_from_cpu_tensor(tensor: Tensor) -> Tensor:
    """Pinned memory is shared with the device. Any other is copied, once."""
    return memory.on_device(
        tensor if pinned.is_pinned(tensor) else tensor.contiguous().pin_memory()
    )


binding("_C_cuda_utils::get_max_shared_memory_per_block_device_attribute")(
    returning(device.SHARED_BYTES)
)
