"""`ehs-repro exec`, and through it the virtual GPU's own behaviour."""

import subprocess
import sys

import pytest

from .helpers import OLD, SCRIPTS, cli


@pytest.mark.parametrize("target", [(), ("--vllm", OLD)], ids=["newest", "old"])
def test_the_virtual_gpu_behaves_as_cuda_does(target):
    finished = cli("exec", *target, "--", SCRIPTS / "cuda_behaviour.py")
    assert finished.returncode == 0, finished.stderr
    assert "Ran 11 tests" in finished.stderr


def test_real_cuda_behaves_so_too():
    if cli("exec", "--device", "cuda", "--", "-c", "pass").returncode:
        pytest.skip("there is no GPU")
    assert subprocess.call([sys.executable, SCRIPTS / "cuda_behaviour.py"]) == 0


def test_a_gpu_only_pytest_file_runs():
    finished = cli(
        "exec",
        "--",
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "--noconftest",
        SCRIPTS / "triton_kernels.py",
    )
    assert "22 passed" in finished.stdout, finished.stdout


def test_a_script_from_a_bug_report_runs_unchanged():
    finished = cli("exec", "--", SCRIPTS / "bug_report.py")
    assert finished.returncode == 7, finished.stdout[-3000:] + finished.stderr[-3000:]
    assert "EngineCore" in finished.stdout


def test_arguments_and_signals_pass_through():
    code = "import os, sys; print(sys.argv[1:]); os.kill(os.getpid(), 9)"
    finished = cli("exec", "--", "-c", code, "--vllm", "a b")
    assert (finished.returncode, finished.stdout) == (137, "['--vllm', 'a b']\n")


def test_the_fused_norm_is_in_place_and_a_missing_kernel_is_named():
    code = (
        "import torch; x, r = torch.ones(1, 4), torch.ones(1, 4)\n"
        "torch.ops._C.fused_add_rms_norm(x, r, torch.full((4,), 3.0), 0.0)\n"
        "print(x.tolist(), r.tolist())\n"
        "torch.ops._C.marlin_gemm(x)"
    )
    finished = cli("exec", "--", "-c", code)
    assert finished.stdout == "[[3.0, 3.0, 3.0, 3.0]] [[2.0, 2.0, 2.0, 2.0]]\n"
    assert "torch.ops._C.marlin_gemm has no stand-in" in finished.stderr
