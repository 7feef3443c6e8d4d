"""The environment that a worker starts in. Nothing in it comes from the shell by accident."""

import os
import subprocess
from pathlib import Path

from ..errors import InputError
from ..formats.protocol import Device
from ..system.variable_names import CARD_VARIABLE, DEVICE_VARIABLE, SCRATCH_VARIABLE
from ..targets import Target

PLUGIN = "ehs_repro_virtual_gpu"
_STRAY_PREFIXES = (
    "VLLM_",
    "TRITON_",
    "TORCHDYNAMO_",
    "TORCHINDUCTOR_",
    "TORCH_COMPILE_",
    "PYDANTIC_DISABLE_",
    CARD_VARIABLE,
)
_STRAY_NAMES = ("PYTHONPATH", "PYTHONHOME", "PYTHONOPTIMIZE", "PYTHONWARNINGS", "PYTHONINSPECT")

_ALWAYS = {
    # Left alone, vLLM finds its address by dialling a public one, and reports usage.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_DP_MASTER_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # A cached compilation could hide a patch.
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_USE_AOT_COMPILE": "0",
    # With more threads, a write to a repeated index is a race.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
}
_VIRTUAL = {
    "TRITON_INTERPRET": "1",
    # Both would compile, for seconds, Python that runs as it is.
    "NUMBA_DISABLE_JIT": "1",
    "PYTORCH_JIT": "0",
}
_REAL = {"TRITON_F32_DEFAULT": "ieee"}  # TF32 rounds by more than float32's tolerance.
_DRIVER_LIBRARIES = ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1")
FOR_CASES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that a case can script the engine's steps.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # Ranks inherit the import, patches and observers.
    "VLLM_LOGGING_COLOR": "0",
    "HF_HUB_OFFLINE": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONIOENCODING": "utf-8:backslashreplace",
}


def stray_variables() -> list[str]:
    """Those in the shell that a user might expect to have an effect."""
    return sorted(name for name in os.environ if name.startswith("VLLM_") and name not in _ALWAYS)


def require_gpu(target: Target) -> None:
    code = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    if subprocess.run([target.python, "-B", "-c", code], capture_output=True).returncode:
        raise InputError("--device cuda needs an NVIDIA GPU, and none was found.")


def _import_path(scratch: Path, device: Device) -> Path:
    """A folder with this one package and, for the virtual GPU, its plugin's entry point."""
    folder = scratch / "path"
    folder.mkdir()
    (folder / "ehs_repro").symlink_to(Path(__file__).parents[1])
    if device == "virtual":
        metadata = folder / f"{PLUGIN}-0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {PLUGIN}\nVersion: 0\n")
        entry_point = f"[vllm.platform_plugins]\n{PLUGIN} = ehs_repro.virtual_gpu:activate\n"
        (metadata / "entry_points.txt").write_text(entry_point)
    return folder


def _driver_path(scratch: Path, target: Target) -> Path:
    """A folder in which the driver's names lead to a library with none of its functions.

    vLLM's own libraries then load without a driver, and nothing can reach a real one.
    """
    folder = scratch / "driver"
    folder.mkdir()
    for name in _DRIVER_LIBRARIES if target.torch else ():
        (folder / name).symlink_to(f"{target.torch}/lib/libtorch_global_deps.so")
    return folder


def worker_variables(
    target: Target, device: Device, scratch: Path, chosen: dict[str, str]
) -> dict[str, str]:
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_STRAY_PREFIXES) and name not in _STRAY_NAMES
    }
    variables |= _ALWAYS | (_VIRTUAL if device == "virtual" else _REAL) | {DEVICE_VARIABLE: device}
    for name in ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "TORCHINDUCTOR_CACHE_DIR"):
        variables[name] = str(scratch / "cache")
    variables[SCRATCH_VARIABLE] = variables["VLLM_RPC_BASE_PATH"] = str(scratch)
    if device == "virtual":  # The shell's names real cards.
        variables.pop("CUDA_VISIBLE_DEVICES", None)
    variables |= chosen
    paths = [_import_path(scratch, device), target.overlay, chosen.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    if device == "virtual":
        libraries = [_driver_path(scratch, target), variables.get("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(str(path) for path in libraries if path)
    # An allow-list, so that no other installed plugin loads unless the user names it.
    variables["VLLM_PLUGINS"] = ",".join(filter(None, [PLUGIN, chosen.get("VLLM_PLUGINS")]))
    return variables
