"""The environment that a worker starts in. Nothing in it comes from the shell by accident."""

import os
import subprocess
from pathlib import Path

from .. import virtual_gpu
from ..errors import InputError
from ..formats.protocol import Device
from ..system.variable_names import SCRATCH_VARIABLE
from ..targets import Target

_STRAY_PREFIXES = (
    "VLLM_",
    "TRITON_",
    "TORCHDYNAMO_",
    "TORCHINDUCTOR_",
    "TORCH_COMPILE_",
    "PYDANTIC_DISABLE_",
    "EHS_REPRO_VIRTUAL_GPU",
    virtual_gpu.GPU_MODEL_VARIABLE,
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
_REAL = {"TRITON_F32_DEFAULT": "ieee"}  # TF32 rounds by more than float32's tolerance.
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


def worker_variables(
    target: Target, device: Device, scratch: Path, chosen: dict[str, str]
) -> dict[str, str]:
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_STRAY_PREFIXES) and name not in _STRAY_NAMES
    }
    # An empty allow-list, so that no installed plugin loads unless the user names it.
    variables |= _ALWAYS | {"VLLM_PLUGINS": ""}
    for name in ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "TORCHINDUCTOR_CACHE_DIR"):
        variables[name] = str(scratch / "cache")
    variables[SCRATCH_VARIABLE] = variables["VLLM_RPC_BASE_PATH"] = str(scratch)
    if device == "virtual":  # The shell's names real GPUs.
        variables.pop("CUDA_VISIBLE_DEVICES", None)
    variables |= ({} if device == "virtual" else _REAL) | chosen
    # The vLLM under test does not have ehs-repro installed, so it gets a folder with just that.
    (own := scratch / "path").mkdir()
    (own / "ehs_repro").symlink_to(Path(__file__).parents[1])
    paths = [own, target.overlay, chosen.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    if device == "virtual":
        return virtual_gpu.environment_variables(scratch, variables, target.torch)
    return variables
