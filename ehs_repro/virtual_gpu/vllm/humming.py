"""Records that vLLM wanted the Humming library, which the virtual GPU does not provide.

On an H100, vLLM prefers Humming to Marlin for quantized weights with 16-bit activations. Without
Humming, it runs the same layers with Marlin.
"""

from types import ModuleType

from ..code_paths import denied
from ..environment import has_kernel_libraries
from ..replacing import replace, when_imported


def _has_humming() -> bool:
    return denied("the Humming kernels for quantized weights")


def _record_requests(import_utils: ModuleType) -> None:
    if hasattr(import_utils, "has_humming"):
        replace(import_utils, has_humming=_has_humming)


def install() -> None:
    if has_kernel_libraries():
        when_imported("vllm.utils.import_utils")(_record_requests)
