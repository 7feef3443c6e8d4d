"""Operators that launch no kernel: they alias existing memory or report a GPU property."""

from torch import Tensor

from ..cuda import device, memory, pinned
from ..replacing import returning
from .registry import binding


@binding("_C::weak_ref_tensor")
def _weak_ref_tensor(tensor: Tensor) -> Tensor:
    """Return a tensor at the same address that does not keep the allocation reserved.

    A CUDA graph's memory pool may therefore reuse that memory.
    """
    return memory.on_device(memory.host_view(tensor))


@binding("_C::get_cuda_view_from_cpu_tensor")
def _get_cuda_view_from_cpu_tensor(tensor: Tensor) -> Tensor:
    """Return a CUDA tensor that shares a pinned CPU tensor's bytes.

    An unpinned tensor is first copied to pinned memory, so the result does not see later changes.
    """
    return memory.on_device(
        tensor if pinned.is_pinned(tensor) else tensor.contiguous().pin_memory()
    )


binding("_C_cuda_utils::get_max_shared_memory_per_block_device_attribute")(
    returning(device.SHARED_BYTES)
)
