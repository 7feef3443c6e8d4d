"""Builds the environment variables of a worker process.

Variables in the user's shell that could change vLLM's behaviour are removed.
"""

import os
import subprocess
from pathlib import Path

from .. import virtual_gpu
from ..errors import InputError
from ..formats.protocol import Device
from ..installations import Installation
from ..system.variable_names import SCRATCH_VARIABLE

_REMOVED_PREFIXES = (
    "VLLM_",
    "TRITON_",
    "TORCHDYNAMO_",
    "TORCHINDUCTOR_",
    "TORCH_COMPILE_",
    "PYDANTIC_DISABLE_",
    "EHS_REPRO_VIRTUAL_GPU",
    virtual_gpu.GPU_MODEL_VARIABLE,
)
_REMOVED_NAMES = ("PYTHONPATH", "PYTHONHOME", "PYTHONOPTIMIZE", "PYTHONWARNINGS", "PYTHONINSPECT")

_ALWAYS = {
    # By default vLLM finds its own IP address by connecting to a public one, and sends usage
    # statistics. Keep all traffic on loopback.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_DP_MASTER_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Cached compiled code could bypass a patch.
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_USE_AOT_COMPILE": "0",
    # With several threads, the result of writing to a repeated index would be nondeterministic.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
}
# On a real GPU, TF32 rounding would exceed the tolerance for float32.
_FOR_REAL_GPU = {"TRITON_F32_DEFAULT": "ieee"}
FOR_CASES = {
    # Run the engine in the worker's process, so that a case can control each step.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_COLOR": "0",
    "HF_HUB_OFFLINE": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONIOENCODING": "utf-8:backslashreplace",
}
_CACHE_FOLDERS = ("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT", "TORCHINDUCTOR_CACHE_DIR")


def is_set_by_ehs_repro(name: str) -> bool:
    """Return True if a worker needs its own value of this variable to run safely or at all."""
    others = ("CUDA_VISIBLE_DEVICES", "VLLM_RPC_BASE_PATH", "VLLM_WORKER_MULTIPROC_METHOD")
    return name in (*_ALWAYS, *FOR_CASES, *_CACHE_FOLDERS, *others)


def ignored_variables() -> list[str]:
    """Return the names of the shell's VLLM_* variables that are not passed on to vLLM."""
    return sorted(name for name in os.environ if name.startswith("VLLM_") and name not in _ALWAYS)


def require_gpu(installation: Installation) -> None:
    """Raise InputError unless the installation's Python can initialise the NVIDIA driver."""
    code = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    if subprocess.run([installation.python, "-B", "-c", code], capture_output=True).returncode:
        raise InputError("--device cuda needs an NVIDIA GPU, and none was found.")


def worker_variables(
    installation: Installation, device: Device, scratch: Path, chosen: dict[str, str]
) -> dict[str, str]:
    """Return all the environment variables for a process that runs the vLLM under test.

    `chosen` holds variables from the caller, such as the user's --env, which override the defaults.
    This also creates a folder in `scratch` through which the process can import ehs_repro.
    """
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_REMOVED_PREFIXES) and name not in _REMOVED_NAMES
    }
    # VLLM_PLUGINS is an allow-list. Leave it empty, so that only plugins the user names are loaded.
    variables |= _ALWAYS | {"VLLM_PLUGINS": ""}
    for name in _CACHE_FOLDERS:
        variables[name] = str(scratch / "cache")
    variables[SCRATCH_VARIABLE] = variables["VLLM_RPC_BASE_PATH"] = str(scratch)
    if device == "virtual":
        # The shell's value refers to real GPUs, so it does not apply to the virtual ones.
        variables.pop("CUDA_VISIBLE_DEVICES", None)
    variables |= ({} if device == "virtual" else _FOR_REAL_GPU) | chosen
    # The environment of the vLLM under test may not have ehs-repro installed. Put a folder that
    # holds only a link to this package on its path.
    (import_folder := scratch / "path").mkdir()
    (import_folder / "ehs_repro").symlink_to(Path(__file__).parents[1])
    paths = [import_folder, installation.overlay, chosen.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    if device == "virtual":
        return virtual_gpu.environment_variables(scratch, variables, installation.torch)
    return variables
