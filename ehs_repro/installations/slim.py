"""Installs a slim environment: vLLM without the GPU libraries that the virtual GPU never calls."""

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
    """Install a requirement and its dependencies into an environment, except the GPU libraries.

    `on_line` is called with uv's progress lines.
    """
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
    """Install a requirement, without the GPU libraries, into the running Python's environment.

    scripts/setup calls this.
    """
    install(Path(sys.prefix), requirement, print)


def _remove_unused(packages: Path) -> None:
    """Delete compilers, headers and other large files that the virtual GPU does not need.

    uv's cache holds a hard link to each file, so deleting alone would free no space. Each file is
    therefore truncated first, which also empties the cached copy. That is safe because this cache
    is used only for installs without the GPU libraries, which all delete these files.
    """
    for file in [file for pattern in _UNUSED_FILES for file in packages.glob(pattern)]:
        if file.is_file():
            os.truncate(file, 0)
            file.unlink()


def _link_placeholders(packages: Path) -> None:
    """Link a placeholder in place of each missing CUDA library, so that torch and vLLM can load.

    The placeholder is a library that defines no functions. The links go in torch/lib, which is on
    torch's library search path.
    """
    if libraries := [file for pattern in _LINKED for file in packages.glob(pattern)]:
        listed = subprocess.run(["ldd", *libraries], capture_output=True, text=True).stdout
        # The driver library gets no placeholder: outside the virtual GPU it must be real or absent.
        for name in set(_MISSING.findall(listed)) - {"libcuda.so.1"}:
            if not name.startswith("libcudart"):
                (packages / "torch/lib" / name).symlink_to("libtorch_global_deps.so")
