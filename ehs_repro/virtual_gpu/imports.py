"""Speeds up `import vllm` by skipping slow work that the virtual GPU does not need."""

import inspect
import sys
from types import FrameType, ModuleType
from typing import Any

from .fast_paths import uses_fast_path
from .replacing import around, when_imported


def _hide_ml_dtypes(_: ModuleType) -> None:
    """Make `import ml_dtypes` raise ImportError, unless the package is already imported."""
    sys.modules.setdefault("ml_dtypes", None)  # type: ignore[arg-type]


def _show_ml_dtypes(_: ModuleType) -> None:
    """Let `import ml_dtypes` work again, after `_hide_ml_dtypes` has blocked it."""
    if not sys.modules.get("ml_dtypes"):
        sys.modules.pop("ml_dtypes", None)


def _module_of(original: Any, value: object, *args: Any, **kwargs: Any) -> Any:
    """Wrap `inspect.getmodule`, so that a frame's module is found directly from its globals."""
    if isinstance(value, FrameType):
        module = sys.modules.get(value.f_globals.get("__name__", ""))
        if getattr(module, "__dict__", None) is value.f_globals:
            return module
    return original(value, *args, **kwargs)


def install() -> None:
    # tvm_ffi imports ml_dtypes, which takes a second to register its types. TVM needs those types
    # only for compiled kernels, so ml_dtypes is hidden while tvm_ffi is imported.
    if uses_fast_path("ml-dtypes") and "tvm_ffi" not in sys.modules:
        when_imported("tvm_ffi.libinfo", optional=True)(_hide_ml_dtypes)
        when_imported("tvm_ffi", optional=True)(_show_ml_dtypes)
    # Torch calls inspect.getmodule on the frame that registers each fake operator. The standard
    # implementation resolves the path of every imported module, which is slow.
    if uses_fast_path("getmodule"):
        around(inspect, "getmodule")(_module_of)
