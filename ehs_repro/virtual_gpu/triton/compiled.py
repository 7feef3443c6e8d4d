"""A stub for the compiled kernel object that a Triton launch or warm-up returns."""

from typing import Any

from ..replacing import unimplemented
from ..stubs import Stub, make_stub

_DEFAULT_WARPS = 4
_MAX_REGISTERS = 255


class CompiledKernel(Stub):
    """A stub for Triton's `CompiledKernel`.

    It claims that the kernel uses 255 registers per thread, the maximum. Where vLLM sizes a grid by
    occupancy, it then launches few programs.
    """

    stands_for = "CompiledKernel"
    n_regs, n_spills = _MAX_REGISTERS, 0
    __getitem__ = unimplemented("CompiledKernel.__getitem__")

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name = name
        self._warps = options.get("num_warps", _DEFAULT_WARPS)

    @property
    def metadata(self) -> Any:
        return make_stub("KernelMetadata", name=self.name, shared=0, num_warps=self._warps)

    def _init_handles(self) -> None:
        """Do nothing, because there is no binary to load."""
