"""The environment variables that a process needs to run on the virtual GPU.

The dynamic loader and Python read some of them only at start-up, so they cannot be applied to a
process that is already running.
"""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

ACTIVE_VARIABLE = "EHS_REPRO_VIRTUAL_GPU"
GPU_MODEL_VARIABLE = "EHS_REPRO_CARD"
COMPILER_PASSES_VARIABLE = "EHS_REPRO_COMPILER_PASSES"
GPU_MODELS = {"l40s": (8, 9), "h100": (9, 0), "b200": (10, 0)}
"""The compute capability of each GPU model. vLLM chooses its kernels by this value."""

_PLUGIN = "ehs_repro_virtual_gpu"
_DRIVER_LIBRARIES = ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1")
_CACHE_FOLDERS = ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "TORCHINDUCTOR_CACHE_DIR")
_DEFAULTS = {
    "TRITON_INTERPRET": "1",
    # Numba and TorchScript would spend seconds compiling code that also runs as plain Python.
    "NUMBA_DISABLE_JIT": "1",
    "PYTORCH_JIT": "0",
    # By default, vLLM finds its own IP address by connecting a socket to a public address, and it
    # sends usage statistics.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    # The virtual GPU generates no code, so there are no compilation results to cache.
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_USE_AOT_COMPILE": "0",
    # With several threads, an indexed write with duplicate indices has no fixed result.
    "OMP_NUM_THREADS": "1",
}
# Python runs sitecustomize.py at start-up, so Python subprocesses get the virtual GPU too.
_SITE_CUSTOMIZE = "from ehs_repro import virtual_gpu\n\nvirtual_gpu.install_on_import()\n"
_CLEAN_UP = """
import atexit, os, shutil

atexit.register(lambda: os.getpid() == {pid} and shutil.rmtree({folder!r}, ignore_errors=True))
"""


def gpu_model() -> str:
    """Return the name of the emulated GPU model, which is a key of GPU_MODELS."""
    return os.environ.get(GPU_MODEL_VARIABLE, "l40s")


def has_kernel_libraries() -> bool:
    """Return True if vLLM gets FlashInfer and DeepGEMM, which is so on an H100 and a B200."""
    return GPU_MODELS[gpu_model()] >= GPU_MODELS["h100"]


def runs_compiler_passes() -> bool:
    """Return True if vLLM's fusion passes run. They do by default on an H100 and a B200."""
    return os.environ.get(COMPILER_PASSES_VARIABLE, str(int(has_kernel_libraries()))) == "1"


def _write_import_path(folder: Path) -> None:
    """Create a PYTHONPATH folder with a link to ehs_repro, a sitecustomize.py and a vLLM plugin.

    The platform plugin's entry point is written here, and not declared in ehs-repro's own metadata.
    Otherwise installing ehs-repro would affect every `vllm serve` in the environment.
    """
    (metadata := folder / f"{_PLUGIN}-0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: 0\n")
    entry_point = f"{_PLUGIN} = {__package__}.installing:platform_plugin"
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\n{entry_point}\n")
    (folder / "sitecustomize.py").write_text(_SITE_CUSTOMIZE)
    (folder / "ehs_repro").symlink_to(Path(__file__).resolve().parents[1])


def _write_driver(folder: Path, torch_folder: Path | None) -> None:
    """Create `folder`, with symlinks from the NVIDIA driver's library names to a torch library.

    That library has none of the driver's functions. vLLM's compiled extensions can then be loaded
    without a driver, and no code can reach a real GPU. `torch_folder` defaults to this Python's
    torch package.
    """
    folder.mkdir()
    if not torch_folder and (spec := importlib.util.find_spec("torch")) and spec.origin:
        torch_folder = Path(spec.origin).parent
    for name in _DRIVER_LIBRARIES if torch_folder else ():
        (folder / name).symlink_to(f"{torch_folder}/lib/libtorch_global_deps.so")


def environment_variables(
    scratch: Path, base: Mapping[str, str] = os.environ, torch_folder: Path | None = None
) -> dict[str, str]:
    """Return `base` plus the variables that a new Python process needs to use the virtual GPU.

    Files are written under `scratch`, which must exist for as long as the process runs. Pass
    `torch_folder` if the process uses the torch of another Python environment.
    """
    paths = {"PYTHONPATH": scratch / "virtual-gpu", "LD_LIBRARY_PATH": scratch / "driver"}
    _write_import_path(paths["PYTHONPATH"])
    _write_driver(paths["LD_LIBRARY_PATH"], torch_folder)
    variables = _DEFAULTS | dict.fromkeys(_CACHE_FOLDERS, str(scratch / "cache")) | dict(base)
    for name, folder in paths.items():
        variables[name] = os.pathsep.join(filter(None, [str(folder), base.get(name)]))
    if "VLLM_PLUGINS" in base:  # When VLLM_PLUGINS is set, vLLM loads only the plugins it lists.
        variables["VLLM_PLUGINS"] = ",".join(filter(None, [_PLUGIN, base["VLLM_PLUGINS"]]))
    return variables | {ACTIVE_VARIABLE: "1"}


def restart_on_virtual_gpu(arguments: Sequence[str], model: str | None) -> NoReturn:
    """Replace this process with `python *arguments` on the virtual GPU.

    `model` is the GPU model to emulate, such as "h100". None keeps the current choice.
    """
    scratch = Path(tempfile.mkdtemp(prefix="ehs-repro-"))
    # CUDA_VISIBLE_DEVICES is dropped, because the shell's value refers to real GPUs.
    base = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    variables = environment_variables(scratch, base | {GPU_MODEL_VARIABLE: model or gpu_model()})
    with next(scratch.glob("*/sitecustomize.py")).open("a") as start_up:
        start_up.write(_CLEAN_UP.format(pid=os.getpid(), folder=str(scratch)))
    os.execve(sys.executable, [sys.executable, *arguments], variables)
