"""The environment that a process needs to run on the virtual GPU.

Some of it is read by the dynamic loader or at interpreter start-up, so it takes a new process.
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
GPU_MODELS = {"l40s": (8, 9), "h100": (9, 0)}
"""The compute capability of each, by which vLLM picks its kernels."""

_PLUGIN = "ehs_repro_virtual_gpu"
_DRIVER_LIBRARIES = ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1")
_CACHE_FOLDERS = ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "TORCHINDUCTOR_CACHE_DIR")
_DEFAULTS = {
    "TRITON_INTERPRET": "1",
    # Both would compile, for seconds, Python that runs as it is.
    "NUMBA_DISABLE_JIT": "1",
    "PYTORCH_JIT": "0",
    # Left alone, vLLM finds its address by dialling a public one, and reports usage.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    # No code is generated here, so there is nothing to cache.
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_USE_AOT_COMPILE": "0",
    # With more threads, a write to a repeated index is a race.
    "OMP_NUM_THREADS": "1",
}
# Python runs this at start-up, so it also reaches every interpreter that the process starts.
_SITE_CUSTOMIZE = "from ehs_repro import virtual_gpu\n\nvirtual_gpu.install_on_import()\n"
_CLEAN_UP = """
import atexit, os, shutil

atexit.register(lambda: os.getpid() == {pid} and shutil.rmtree({folder!r}, ignore_errors=True))
"""


def gpu_model() -> str:
    return os.environ.get(GPU_MODEL_VARIABLE, "l40s")


def _write_import_path(folder: Path) -> None:
    """Write this package, its start-up hook and the entry point of its vLLM platform plugin.

    That entry point is not in the package's metadata, or it would change every `vllm serve`.
    """
    (metadata := folder / f"{_PLUGIN}-0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: 0\n")
    entry_point = f"{_PLUGIN} = {__package__}.installing:platform_plugin"
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\n{entry_point}\n")
    (folder / "sitecustomize.py").write_text(_SITE_CUSTOMIZE)
    (folder / "ehs_repro").symlink_to(Path(__file__).resolve().parents[1])


def _write_driver(folder: Path, torch_folder: Path | None) -> None:
    """Make the driver's names lead to a library that has none of its functions.

    vLLM's own libraries then load without a driver, and nothing can reach a real one.
    """
    folder.mkdir()
    if not torch_folder and (spec := importlib.util.find_spec("torch")) and spec.origin:
        torch_folder = Path(spec.origin).parent
    for name in _DRIVER_LIBRARIES if torch_folder else ():
        (folder / name).symlink_to(f"{torch_folder}/lib/libtorch_global_deps.so")


def environment_variables(
    scratch: Path, base: Mapping[str, str] = os.environ, torch_folder: Path | None = None
) -> dict[str, str]:
    """Return `base` with what a new Python process needs to run on the virtual GPU.

    Files are written under `scratch`, which has to outlive the process. Give `torch_folder` if the
    process uses another environment's torch.
    """
    paths = {"PYTHONPATH": scratch / "virtual-gpu", "LD_LIBRARY_PATH": scratch / "driver"}
    _write_import_path(paths["PYTHONPATH"])
    _write_driver(paths["LD_LIBRARY_PATH"], torch_folder)
    variables = _DEFAULTS | dict.fromkeys(_CACHE_FOLDERS, str(scratch / "cache")) | dict(base)
    for name, folder in paths.items():
        variables[name] = os.pathsep.join(filter(None, [str(folder), base.get(name)]))
    if "VLLM_PLUGINS" in base:  # It is a list of the only plugins that may load.
        variables["VLLM_PLUGINS"] = ",".join(filter(None, [_PLUGIN, base["VLLM_PLUGINS"]]))
    return variables | {ACTIVE_VARIABLE: "1"}


def restart_on_virtual_gpu(arguments: Sequence[str], model: str | None) -> NoReturn:
    """Replace this process with `python *arguments` on the virtual GPU."""
    scratch = Path(tempfile.mkdtemp(prefix="ehs-repro-"))
    # The shell's CUDA_VISIBLE_DEVICES names real GPUs.
    base = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    variables = environment_variables(scratch, base | {GPU_MODEL_VARIABLE: model or gpu_model()})
    with next(scratch.glob("*/sitecustomize.py")).open("a") as start_up:
        start_up.write(_CLEAN_UP.format(pid=os.getpid(), folder=str(scratch)))
    os.execve(sys.executable, [sys.executable, *arguments], variables)
