"""Decides which of vLLM's optional kernel packages appear to be installed.

When vLLM asks for a hidden package that it would have used on a real GPU, that is recorded.
"""

import os
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from .. import libraries
from ..environment import has_kernel_libraries
from ..paths_taken import denied
from ..replacing import IfPresent, around, module_exists, replace, returning, when_imported
from ..stubs import HIDDEN_PACKAGES, provide_module

_REAL_SM_COUNT = 132
_PACKAGE_CHECKS = {
    "has_cutedsl": "CuTe DSL",
    "has_humming": "Humming",
    "has_tilelang": "TileLang",
    "has_triton_kernels": "triton_kernels",
}
_FLASHINFER_ON_AN_L40S = {
    "layers/rotary_embedding/deepseek_scaling_rope.py": "FlashInfer's rotary embedding",
    "models/qwen3_5/nvidia/model.py": "FlashInfer's RMS norm",
}
"""The kernels that an L40S would take from FlashInfer, by the file that asks for the package.

The other files that ask go on to reject the L40S, or choose only how logits are ranked.
"""


def denying(feature: str, would_use: Callable[..., object] | None = None) -> Callable[..., bool]:
    """Return a replacement for one of vLLM's support checks, which always returns False.

    A call records `feature` as not exercised, unless `would_use` is given and returns False for
    the call's arguments. `would_use` says whether the check might have passed on a real GPU.
    """

    def deny(*args: Any, **kwargs: Any) -> bool:
        return bool(would_use is None or would_use(*args, **kwargs)) and denied(feature)

    return torch.compiler.assume_constant_result(deny)


def _asking_file() -> str:
    """Return the path within vLLM of the innermost vLLM file on the call stack."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith("vllm."):
            return "vllm/" + frame.f_code.co_filename.rpartition("/vllm/")[2]
    return "vLLM"


def _package_check(package: str) -> Callable[[], bool]:
    def has_package() -> bool:
        return denied(f"the {package} kernels that {_asking_file()} looks for")

    return torch.compiler.assume_constant_result(has_package)


def _record_package_checks(import_utils: ModuleType) -> None:
    for name, package in _PACKAGE_CHECKS.items():
        # Only vLLM's bundled copy of triton_kernels is hidden, so another may exist.
        if package != "triton_kernels" or not (has_kernel_libraries() or module_exists(package)):
            replace(import_utils, **{name: IfPresent(_package_check(package))})


def _record_flashinfer_checks(utils: ModuleType) -> None:
    def has_flashinfer() -> bool:
        path = _asking_file()
        used = (name for file, name in _FLASHINFER_ON_AN_L40S.items() if path.endswith(file))
        return any(map(denied, used))

    replace(utils, has_flashinfer=IfPresent(torch.compiler.assume_constant_result(has_flashinfer)))


def _record_flashinfer_attention(cuda: ModuleType) -> None:
    """Record that FlashInfer's attention is missing, where an L40S would have chosen it.

    That is so for an fp8 KV cache, which FlashAttention 2 does not support.
    """

    @around(cuda, "_get_backend_priorities", optional=True)
    def priorities(original: Any, *args: Any, **kwargs: Any) -> Any:
        backends = original(*args, **kwargs)
        is_fp8 = str(kwargs.get("kv_cache_dtype")).startswith("fp8")
        if is_fp8 and any(backend.name == "FLASHINFER" for backend in backends):
            denied("FlashInfer's attention for an fp8 KV cache")
        return backends


def _record_flashinfer_sampling(sampler: ModuleType) -> None:
    """Record each batch that FlashInfer would have sampled: top-k or top-p, and no seed."""

    @around(sampler.Sampler, "_sample_random", optional=True)
    def sample(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        match args:
            case (_, _, requests, _, top_k, top_p, _) if top_k is not None or top_p is not None:
                states = self.sampling_states
                if not (states.any_greedy(requests) or states.any_explicit_seed(requests)):
                    denied("FlashInfer's top-k and top-p sampling")
        return original(self, *args, **kwargs)


def _allow_flashinfer_sampling(sampler: ModuleType) -> None:
    """Report a real GPU's number of SMs while vLLM decides whether to sample with FlashInfer.

    vLLM wants more than 16. The virtual GPU has few, so that persistent Triton kernels stay cheap.
    """

    @around(sampler, "flashinfer_sampler_supported", optional=True)
    def is_supported(original: Any) -> bool:
        platform = sampler.current_platform
        with mock.patch.object(
            platform, "num_compute_units", returning(_REAL_SM_COUNT), create=True
        ):
            return original()


def _silence_missing_packages(import_utils: ModuleType) -> None:
    """Make vLLM's `_has_module` return False at once if the top-level package is missing.

    vLLM would otherwise log a traceback for each submodule of a hidden or uninstalled package.
    """

    @around(import_utils, "_has_module", optional=True)
    def has_module(original: Any, name: str) -> bool:
        return module_exists(name.partition(".")[0]) and original(name)


def install() -> None:
    hidden = set(HIDDEN_PACKAGES)
    if has_kernel_libraries():
        hidden.remove("flashinfer")
        libraries.install()
        # Without FlashInfer's prebuilt binaries, vLLM would look for nvcc, and would send an HTTP
        # request to see whether it can download them.
        provide_module("flashinfer_cubin")
        when_imported("vllm.v1.sample.ops.topk_topp_sampler")(_allow_flashinfer_sampling)
    else:
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
        when_imported("vllm.utils.flashinfer", optional=True)(_record_flashinfer_checks)
        when_imported("vllm.platforms.cuda")(_record_flashinfer_attention)
        when_imported("vllm.v1.worker.gpu.sample.sampler", optional=True)(
            _record_flashinfer_sampling
        )
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    when_imported("vllm.utils.import_utils")(_silence_missing_packages)
    when_imported("vllm.utils.import_utils")(_record_package_checks)
