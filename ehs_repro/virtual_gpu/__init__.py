"""A virtual NVIDIA GPU in host memory, which runs torch's and vLLM's CUDA code on the CPU.

Turn it on with `pytest --virtual-gpu` or `python -m ehs_repro.virtual_gpu script.py`, or start a
process with the result of `environment_variables()`. The names in `__all__` are the whole API, and
docs/virtual-gpu-api.md describes them. Importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .build_products import is_build_product
from .diagnosis import is_virtual_gpu_error, missing_implementation, missing_name
from .environment import (
    GPU_MODEL_VARIABLE,
    GPU_MODELS,
    environment_variables,
    gpu_model,
    has_kernel_libraries,
)
from .errors import (
    CaptureError,
    CudaError,
    HostPointerError,
    IllegalAddressError,
    NoStandInError,
    RenamedError,
)
from .fast_paths import FAST_PATHS_VARIABLE, uses_fast_path
from .installing import install, install_on_import, is_active
from .origins import Origin, Role, declare_role, only_relays, origin_of, package_root, roles_of
from .paths_taken import code_paths
from .replacing import around, is_wrapper_call, module_exists, replace, returning, when_imported

if TYPE_CHECKING:
    from .torch_api import (
        Race,
        RaceChecker,
        cpu_kernel,
        hidden_from_race_checker,
        hide_triton_from_tracers,
        host_view,
        launch_on_host,
        prepare_compiler_passes,
        prepare_triton_kernels,
    )

__all__ = [
    "FAST_PATHS_VARIABLE",
    "GPU_MODELS",
    "GPU_MODEL_VARIABLE",
    "CaptureError",
    "CudaError",
    "HostPointerError",
    "IllegalAddressError",
    "NoStandInError",
    "Origin",
    "Race",
    "RaceChecker",
    "RenamedError",
    "Role",
    "around",
    "code_paths",
    "cpu_kernel",
    "declare_role",
    "environment_variables",
    "gpu_model",
    "has_kernel_libraries",
    "hidden_from_race_checker",
    "hide_triton_from_tracers",
    "host_view",
    "install",
    "install_on_import",
    "is_active",
    "is_build_product",
    "is_virtual_gpu_error",
    "is_wrapper_call",
    "launch_on_host",
    "missing_implementation",
    "missing_name",
    "module_exists",
    "only_relays",
    "origin_of",
    "package_root",
    "prepare_compiler_passes",
    "prepare_triton_kernels",
    "replace",
    "returning",
    "roles_of",
    "uses_fast_path",
    "when_imported",
]


def __getattr__(name: str) -> Any:
    """Import the exported names that need torch on first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".torch_api", __name__), name)
