"""Replaces the CUDA functions that vLLM calls through ctypes, to offload its cache to the CPU."""

import ctypes
import sys
from types import ModuleType
from typing import Any
from unittest import mock

from ..cuda import runtime, streams
from ..cuda.batch_copies import copy_batch
from ..errors import NoStandInError
from ..replacing import around, replace, returning, when_imported
from ..stubs import make_stub

_SUCCESS = 0
_SRC_ACCESS_ORDER_ANY = 3


class _Functions(dict[str, Any]):
    """The table of libcudart's functions in vLLM's CudaRTLibrary."""

    def __missing__(self, name: str) -> Any:
        raise NoStandInError.naming(f"the CUDA runtime's {name}")


def _number(argument: Any) -> int:
    """Return the value of an argument of a C function, which is an int or a ctypes scalar."""
    return getattr(argument, "value", argument) or 0


def _load_runtime(library: Any, so_file: str | None = None) -> None:
    """Replace `CudaRTLibrary.__init__`, which loads libcudart."""
    library.funcs = _Functions(
        cudaHostRegister=lambda *args: int(runtime.host_register(*map(_number, args))),
        cudaHostUnregister=lambda address: int(runtime.host_unregister(_number(address))),
        cudaGetErrorString=lambda status: runtime.error_string(_number(status)).encode(),
        # A failed call leaves no error pending, and a capture restricts only its own streams.
        cudaGetLastError=returning(_SUCCESS),
        cudaThreadExchangeStreamCaptureMode=returning(_SUCCESS),
    )
    library.lib = make_stub("libcudart", **library.funcs)


def _memcpy_batch_async(
    destinations: int,
    sources: int,
    sizes: int,
    count: int,
    attributes: int,
    attribute_indices: object,
    attribute_count: int,
    failed_index: object,
    stream: int,
) -> int:
    """Implement `cuMemcpyBatchAsync`, with the arguments that it has in CUDA 12.8."""
    if attribute_count != 1:
        raise NoStandInError.naming(f"cuMemcpyBatchAsync with {attribute_count} sets of attributes")

    def array_at(address: int) -> list[int]:
        return list((ctypes.c_uint64 * count).from_address(address))

    # srcAccessOrder is the first field of CUmemcpyAttributes.
    in_any_order = ctypes.c_uint.from_address(attributes).value == _SRC_ACCESS_ORDER_ANY
    with streams.stream_with_handle(stream):
        copy_batch(array_at(destinations), array_at(sources), array_at(sizes), in_any_order)
    return _SUCCESS


def _get_proc_address(name: bytes, version: int, flags: int) -> tuple[int, Any, None]:
    if name != b"cuMemcpyBatchAsync":
        raise NoStandInError.naming(f"the CUDA driver's {name.decode()}")
    return _SUCCESS, _memcpy_batch_async, None


def _replace_driver_lookup(module: ModuleType) -> None:
    """Make vLLM find `_memcpy_batch_async` when it asks the driver for `cuMemcpyBatchAsync`."""
    driver = make_stub(
        "cuda.bindings.driver",
        cuGetProcAddress=_get_proc_address,
        CUresult=make_stub("CUresult", CUDA_SUCCESS=_SUCCESS),
    )
    bindings = ModuleType("cuda.bindings")
    vars(bindings)["driver"] = driver
    # The function is called from Python and not through ctypes, which would swallow its exceptions.
    replace(module, _BATCH_MEMCPY_FUNC_TYPE=lambda function: function)

    @around(module, "_resolve_batch_memcpy")
    def resolve(original: Any) -> Any:
        with mock.patch.dict(sys.modules, {"cuda.bindings": bindings}):
            return original()


def install() -> None:
    when_imported("vllm.distributed.device_communicators.cuda_wrapper", optional=True)(
        lambda module: replace(module.CudaRTLibrary, __init__=_load_runtime)
    )
    when_imported("vllm.v1.simple_kv_offload.cuda_mem_ops", optional=True)(_replace_driver_lookup)
