"""`ehs-repro exec`, and through it the virtual GPU's own behaviour."""

import _ctypes
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ehs_repro.virtual_gpu.errors import RenamedError
from ehs_repro.virtual_gpu.replacing import IfPresent, around, replace, when_imported

from .helpers import OLD, ROOT, SCRIPTS, assert_refused, cli

BEHAVIOUR = ROOT / "tests/virtual_gpu/test_cuda_behaviour.py"


@pytest.mark.engine
def test_the_virtual_gpu_behaves_as_cuda_does_with_the_old_releases_torch():
    finished = cli("exec", "--vllm", OLD, "--", BEHAVIOUR)
    assert (finished.returncode, finished.stderr.splitlines()[-1]) == (0, "OK"), finished.stderr


def test_real_cuda_behaves_so_too_or_is_refused_for_want_of_a_gpu():
    files = [BEHAVIOUR.with_name(f"test_{name}_kernels.py") for name in ("triton", "compiled")]
    under_pytest = ("-m", "pytest", "-p", "no:cacheprovider", "--noconftest", BEHAVIOUR, *files)
    finished = cli("exec", "--device", "cuda", "--", *under_pytest)
    if subprocess.call([sys.executable, "-c", "import torch; torch.cuda.init()"]):
        assert_refused(finished, "needs an NVIDIA GPU")
    else:
        assert finished.returncode == 0, finished.stdout[-6000:] + finished.stderr[-2000:]
        assert "skipped" not in finished.stdout.splitlines()[-1]


@pytest.mark.engine
@pytest.mark.parametrize(("first", "is_loaded"), [("torch", "False"), ("tvm_ffi", "True")])
def test_what_the_import_is_spared_is_there_for_whoever_asks(first, is_loaded):
    code = (
        f"import {first}, inspect, sys, tvm_ffi\n"
        "print('ml_dtypes' in sys.modules, inspect.getmodule(inspect.currentframe()).__name__)\n"
        "import ml_dtypes; print(ml_dtypes.bfloat16(1.5))"
    )
    finished = cli("exec", "--", "-c", code)
    assert finished.stdout.split() == [is_loaded, "__main__", "1.5"], finished.stderr


@pytest.mark.engine
def test_a_driver_on_the_machine_is_never_loaded(tmp_path):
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


def test_replacing_what_is_not_there_fails_unless_it_is_optional():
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
def test_asking_for_a_part_of_an_absent_package_prints_nothing():
    code = (
        "from vllm.utils.import_utils import _has_module\n"
        "print(*map(_has_module, ['left_out.decoders', 'flashinfer.comm', 'json.decoder']))"
    )
    finished = cli("exec", "--", "-c", code)
    assert finished.stdout.splitlines()[-1] == "False False True"
    assert "left_out" not in finished.stdout + finished.stderr


@pytest.mark.engine
def test_stand_ins_need_no_import_of_vllm():
    code = (
        "import torch; x, r = torch.ones(2, 1, 4, device='cuda')\n"
        "torch.ops._C.fused_add_rms_norm(x, r, x[0] * 3, 0.0)\n"
        "print(x.tolist(), r.tolist())\n"
        "torch.ops._C.gptq_shuffle(x, x, 4)"
    )
    finished = cli("exec", "--vllm", OLD, "--", "-c", code)
    assert finished.stdout == "[[3.0, 3.0, 3.0, 3.0]] [[2.0, 2.0, 2.0, 2.0]]\n"
    assert "torch.ops._C.gptq_shuffle has no CPU implementation" in finished.stderr


def test_kernels_do_what_the_interpreter_does_one_program_at_a_time(vllm, write, tmp_path):
    (compared := tmp_path / "compared").touch()
    text = f"COMPARED = {str(compared)!r}\n{(SCRIPTS / 'both_ways.py').read_text()}"
    case = 'model = "Qwen3NextForCausalLM"\ndrafts = { method = "ngram", tokens = 2 }\n'
    case += "[engine]\nenforce_eager = true\n"
    case += "".join(f"[[requests]]\nprompt_len = {n}\nmax_tokens = 2\n" for n in (3, 9, 5))
    result = vllm.run(write("case.toml", case), write("both_ways.py", text))
    assert result.verdict == "pass", result.reason
    ways = compared.read_text()
    assert "lockstep:fused_moe_kernel" in ways
    assert "lockstep:_causal_conv1d_fwd_kernel" in ways
    assert "direct:_compute_slot_mapping" in ways
