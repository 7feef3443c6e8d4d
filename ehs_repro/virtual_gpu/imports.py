"""Spares the import of vLLM some slow work whose result nothing here needs."""

import inspect
import sys
from types import FrameType, ModuleType
from typing import Any

from .fast_paths import uses_fast_path
from .replacing import around, when_imported


def _hide_ml_dtypes(_: ModuleType) -> None:
    sys.modules.setdefault("ml_dtypes", None)  # type: ignore[arg-type]


def _show_ml_dtypes(_: ModuleType) -> None:
    if not sys.modules.get("ml_dtypes"):
        sys.modules.pop("ml_dtypes", None)


def _module_of(usual: Any, thing: object, *args: Any, **kwargs: Any) -> Any:
    if isinstance(thing, FrameType):
        module = sys.modules.get(thing.f_globals.get("__name__", ""))
        if getattr(module, "__dict__", None) is thing.f_globals:
            return module
    return usual(thing, *args, **kwargs)


def install() -> None:
    # It takes a second to register its types, and TVM has them only for compiled kernels.
    if uses_fast_path("ml-dtypes") and "tvm_ffi" not in sys.modules:
        when_imported("tvm_ffi.libinfo", optional=True)(_hide_ml_dtypes)
        when_imported("tvm_ffi", optional=True)(_show_ml_dtypes)
    # Torch asks it of each fake operator's author, and Python would resolve every module's path.
    if uses_fast_path("getmodule"):
        around(inspect, "getmodule")(_module_of)
