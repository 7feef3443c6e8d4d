"""Lets a vLLM checkout that was never built import its compiled files from the installed wheel."""

import functools
import importlib.abc
import importlib.metadata
import importlib.util
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_BUILD_PRODUCT = re.compile(r"_version\.py|.*\.so|(third_party|vllm_flash_attn)/.*|.*_pb2\w*\.py")


def is_build_product(name: str) -> bool:
    """Return True if building vLLM creates this file. `name` is relative to the `vllm` package."""
    return bool(_BUILD_PRODUCT.fullmatch(name))


def _has_extensions(package: Path) -> bool:
    return any(package.glob("_*.so"))


@functools.cache
def _installed_package() -> Path | None:
    """Return the folder of an installed `vllm` package that has compiled extensions, if any.

    Every distribution named vllm is tried, because an unbuilt checkout may have metadata too.
    """
    found = (
        Path(str(d.locate_file("vllm"))) for d in importlib.metadata.distributions(name="vllm")
    )
    return next(filter(_has_extensions, found), None)


def package_with_extensions() -> Path | None:
    """Return the `vllm` package folder that holds the compiled extensions, or None if none does.

    That is the folder of the vLLM that Python would import, if it was built. Otherwise it is the
    folder of the installed wheel.
    """
    spec = importlib.util.find_spec("vllm")
    if spec and spec.origin and _has_extensions(package := Path(spec.origin).parent):
        return package
    return _installed_package()


@functools.cache
def _fallback_package() -> Path | None:
    """Return the installed wheel's `vllm` folder if the imported vLLM is not built, else None."""
    return None if _has_extensions(Path(sys.modules["vllm"].__path__[0])) else _installed_package()


class _BuildProductFinder(importlib.abc.MetaPathFinder):
    """Finds a `vllm.*` module in the installed wheel if only a build would create it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("vllm.") or not (fallback := _fallback_package()):
            return None
        if (in_checkout := PathFinder.find_spec(name, path)) and in_checkout.origin:
            return None
        spec = PathFinder.find_spec(name, [str(fallback.joinpath(*name.split(".")[1:-1]))])
        places = [spec.origin] if spec and spec.origin else []
        places += [f"{each}/x" for each in (spec and spec.submodule_search_locations) or ()]
        # If a missing module is not a build product, the checkout has deleted it on purpose, so the
        # wheel's copy must not be used.
        is_built = any(is_build_product(str(Path(each).relative_to(fallback))) for each in places)
        return spec if is_built else None


@functools.cache
def install() -> None:
    sys.meta_path.insert(0, _BuildProductFinder())
