"""Replaces the CUDA virtual memory API, with which vLLM grows its KV cache after profiling.

As in CUDA, a reserved range keeps its address, and only its mapped parts count as used memory.
Sharing mapped memory between processes is not supported.
"""

import mmap

import torch

from ..cuda import device, memory
from ..cuda.races.access_log import caller, create_allocation_record
from ..cuda.races.clocks import host_clocks
from ..replacing import replace, returning, unimplemented, when_imported
from ..stubs import Stub

_DLPACK_CUDA = 2


class _Driver(Stub):
    """Replaces vLLM's VmmDriver. Each reserved address range is an anonymous mmap."""

    stands_for = "VmmDriver"
    dlpack_device_type = _DLPACK_CUDA
    granularity = returning(2 << 20)
    unusable_runtime_reason = ensure_context = set_access = release = returning(None)
    # vLLM's CUDA driver also returns None here, and vLLM then creates the tensor through DLPack.
    uint8_tensor = returning(None)
    create = returning(1)
    export_fd = import_fd = unimplemented("sharing mapped device memory between processes")

    def __init__(self) -> None:
        self._reserved: dict[int, tuple[mmap.mmap, torch.Tensor]] = {}

    def reserve(self, size: int) -> int:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        everything = torch.frombuffer(pages, dtype=torch.uint8)
        memory.make_reachable(everything.untyped_storage())
        if host_clocks.is_on:
            create_allocation_record(everything.untyped_storage(), caller())
        self._reserved[everything.data_ptr()] = (pages, everything)
        return everything.data_ptr()

    def free_reserved(self, address: int, size: int) -> None:
        del self._reserved[address]

    def map(self, address: int, size: int, handle: int) -> None:
        device.MAPPED_BYTES[address] = size

    def unmap(self, address: int, size: int) -> None:
        del device.MAPPED_BYTES[address]
        start = max(start for start in self._reserved if start <= address)
        self._reserved[start][0].madvise(mmap.MADV_DONTNEED, address - start, size)


def install() -> None:
    when_imported("vllm.utils.vmm_driver", optional=True)(
        lambda module: replace(module, get_vmm_driver=returning(_Driver()))
    )
