"""Installs vLLM without the GPU libraries that the virtual GPU never calls."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from .uv import run_uv

# The CUDA runtime stays: it is 1 MB, and torch calls it while it loads.
_LEFT_OUT = re.compile(
    r"(nvidia-(?!cuda-runtime|ml-py)|cuda-|cupy|flashinfer|tilelang|tokenspeed|quack|humming|nccl"
    r"|instanttensor|pynvvideocodec|ray==|z3-|torchaudio|torchcodec)"
)
_UNUSED_FILES = (
    "triton/backends/*/bin/*",
    "triton/backends/*/lib/**/*",
    "triton/_C/libproton.so",
    "torch/include/**/*",
    "torch/test/**/*",
    "vllm/vllm-rs",
)
_LINKED = ("torch/lib/*.so", "torchvision/*.so", "vllm/*.so", "vllm/vllm_flash_attn/*.so")
_MISSING = re.compile(r"(lib(?:cu|nccl|nv)\S+) => not found")
_SITE_MODULE = "ehs_repro_slim"
CACHE = "uv-slim"


def is_slim(environment: Path) -> bool:
    return any(environment.glob(f"lib/*/site-packages/{_SITE_MODULE}.pth"))


def install(environment: Path, requirement: str, on_line: Callable[[str], None]) -> None:
    python = ("--python", environment)
    plain = ("--no-header", "--no-annotate", "--quiet")
    pinned = run_uv("pip", "compile", "-", *python, *plain, stdin=requirement, cache=CACHE)
    kept = "\n".join(line for line in pinned.splitlines() if not _LEFT_OUT.match(line))
    options = ("--no-deps", "--link-mode", "hardlink", "--requirements", "-")
    run_uv("pip", "install", *python, *options, stdin=kept, on_line=on_line, cache=CACHE)
    (packages,) = environment.glob("lib/*/site-packages")
    _remove_unused(packages)
    _link_placeholders(packages)
    shutil.copy(Path(__file__).with_name("slim_site.py"), packages / f"{_SITE_MODULE}.py")
    (packages / f"{_SITE_MODULE}.pth").write_text(
        f"import {_SITE_MODULE}; {_SITE_MODULE}.prepare()\n"
    )


def install_here(requirement: str) -> None:
    """For scripts/setup."""
    install(Path(sys.prefix), requirement, print)


def _remove_unused(packages: Path) -> None:
    """Each is emptied first, as uv's cache has a link to it. Only slim installs use that cache."""
    for file in [file for pattern in _UNUSED_FILES for file in packages.glob(pattern)]:
        if file.is_file():
            os.truncate(file, 0)
            file.unlink()


def _link_placeholders(packages: Path) -> None:
    """A library with no functions takes the name of each that is missing. Torch looks here."""
    if libraries := [file for pattern in _LINKED for file in packages.glob(pattern)]:
        listed = subprocess.run(["ldd", *libraries], capture_output=True, text=True).stdout
        # The driver's has to stay missing, or else real, outside the virtual GPU.
        for name in set(_MISSING.findall(listed)) - {"libcuda.so.1"}:
            if not name.startswith("libcudart"):
                (packages / "torch/lib" / name).symlink_to("libtorch_global_deps.so")
