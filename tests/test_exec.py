"""`ehs-repro exec`, and the virtual GPU behaviour that needs a process of its own to test."""

import _ctypes
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ehs_repro.virtual_gpu.errors import RenamedError
from ehs_repro.virtual_gpu.replacing import IfPresent, around, replace, when_imported

from .helpers import OLD, ROOT, SCRIPTS, assert_refused, cli

CUDA_BEHAVIOUR_TESTS = ROOT / "tests/virtual_gpu/test_cuda_behaviour.py"


@pytest.mark.engine
def test_cuda_behaviour_tests_pass_with_the_old_releases_torch():
    finished = cli("exec", "--vllm", OLD, "--", CUDA_BEHAVIOUR_TESTS)
    assert (finished.returncode, finished.stderr.splitlines()[-1]) == (0, "OK"), finished.stderr


def test_gpu_tests_pass_on_real_cuda_or_are_refused_without_a_gpu():
    files = [
        CUDA_BEHAVIOUR_TESTS.with_name(f"test_{name}_kernels.py") for name in ("triton", "compiled")
    ]
    under_pytest = (
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "--noconftest",
        CUDA_BEHAVIOUR_TESTS,
        *files,
    )
    finished = cli("exec", "--device", "cuda", "--", *under_pytest)
    if subprocess.call([sys.executable, "-c", "import torch; torch.cuda.init()"]):
        assert_refused(finished, "needs an NVIDIA GPU")
    else:
        assert finished.returncode == 0, finished.stdout[-6000:] + finished.stderr[-2000:]
        assert "skipped" not in finished.stdout.splitlines()[-1]


@pytest.mark.engine
@pytest.mark.parametrize(("first", "is_loaded"), [("torch", "False"), ("tvm_ffi", "True")])
def test_import_speedups_keep_ml_dtypes_and_getmodule_working(first, is_loaded):
    code = (
        f"import {first}, inspect, sys, tvm_ffi\n"
        "print('ml_dtypes' in sys.modules, inspect.getmodule(inspect.currentframe()).__name__)\n"
        "import ml_dtypes; print(ml_dtypes.bfloat16(1.5))"
    )
    finished = cli("exec", "--", "-c", code)
    assert finished.stdout.split() == [is_loaded, "__main__", "1.5"], finished.stderr


@pytest.mark.engine
def test_real_cuda_driver_is_never_loaded(tmp_path):
    for name in ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"):
        shutil.copy(_ctypes.__file__, tmp_path / name)
    code = (
        "import ctypes, sys, torch, vllm.platforms as p\n"
        "[ctypes.CDLL(name) for name in sys.argv[1:]], p.current_platform.get_device_name()\n"
        "print(torch.ones(1, device='cuda'), open('/proc/self/maps').read())"
    )
    names = [file.name for file in tmp_path.iterdir()]
    finished = cli("exec", "--", "-c", code, *names, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert finished.stdout.count("device='cuda:0'") == 1, finished.stderr
    assert str(tmp_path) not in finished.stdout


def test_replacing_a_missing_name_fails_unless_optional():
    owner = SimpleNamespace(present=1)
    replace(owner, present=IfPresent(2), absent=IfPresent(3))
    around(owner, "absent", optional=True)(print)
    when_imported("json.absent", optional=True)(print)
    assert vars(owner) == {"present": 2}
    for attempt in (
        lambda: replace(owner, absent=1),
        lambda: around(owner, "absent")(print),
        lambda: when_imported("json.absent")(print),
    ):
        with pytest.raises(RenamedError, match="absent"):
            attempt()


@pytest.mark.engine
@pytest.mark.sweep
def test_a_script_from_a_bug_report_runs_unchanged():
    finished = cli("exec", "--", SCRIPTS / "bug_report.py")
    assert finished.returncode == 7, finished.stdout[-3000:] + finished.stderr[-3000:]
    assert "EngineCore" in finished.stdout


@pytest.mark.engine
def test_arguments_and_signals_pass_through():
    code = "import os, sys; print(sys.argv[1:]); os.kill(os.getpid(), 9)"
    finished = cli("exec", "--", "-c", code, "--vllm", "a b")
    assert (finished.returncode, finished.stdout) == (137, "['--vllm', 'a b']\n")


@pytest.mark.engine
def test_probing_a_submodule_of_a_missing_package_prints_nothing():
    code = (
        "from vllm.utils.import_utils import _has_module\n"
        "print(*map(_has_module, ['left_out.decoders', 'flashinfer.comm', 'json.decoder']))"
    )
    finished = cli("exec", "--", "-c", code)
    assert finished.stdout.splitlines()[-1] == "False False True"
    assert "left_out" not in finished.stdout + finished.stderr


@pytest.mark.engine
def test_cpu_kernels_work_without_importing_vllm():
    code = (
        "import torch; x, r = torch.ones(2, 1, 4, device='cuda')\n"
        "torch.ops._C.fused_add_rms_norm(x, r, x[0] * 3, 0.0)\n"
        "print(x.tolist(), r.tolist())\n"
        "torch.ops._C.gptq_shuffle(x, x, 4)"
    )
    finished = cli("exec", "--vllm", OLD, "--", "-c", code)
    assert finished.stdout == "[[3.0, 3.0, 3.0, 3.0]] [[2.0, 2.0, 2.0, 2.0]]\n"
    assert "torch.ops._C.gptq_shuffle has no CPU implementation" in finished.stderr


def test_triton_fast_paths_match_the_plain_interpreter(vllm, write, tmp_path):
    (compared := tmp_path / "compared").touch()
    text = f"COMPARED = {str(compared)!r}\n{(SCRIPTS / 'compare_kernel_paths.py').read_text()}"
    case = 'model = "Qwen3NextForCausalLM"\ndrafts = { method = "ngram", tokens = 2 }\n'
    case += "[engine]\nenforce_eager = true\n"
    case += "".join(f"[[requests]]\nprompt_len = {n}\nmax_tokens = 2\n" for n in (3, 9, 5))
    result = vllm.run(write("case.toml", case), write("compare_kernel_paths.py", text))
    assert result.verdict == "pass", result.reason
    comparisons = compared.read_text()
    assert "lockstep:fused_moe_kernel" in comparisons
    assert "lockstep:_causal_conv1d_fwd_kernel" in comparisons
    assert "direct:_compute_slot_mapping" in comparisons
