"""Whose fault an exception, a death or a time limit is."""

import errno
import os
import signal
from pathlib import Path

import pytest

from ehs_repro.cases import Case
from ehs_repro.formats.protocol import Job
from ehs_repro.runner import endings
from ehs_repro.virtual_gpu.errors import CaptureError, NoStandInError, RenamedError
from ehs_repro.worker import blame

from ..helpers import ROOT

JOB = Job(name="job", case=Case(requests=[{"prompt_len": 1}]), directory="")
VLLM = str(blame._vllm() / "v1/core.py")
TORCH = str(blame._vllm().with_name("torch") / "nn.py")
PATCH = "/somewhere/mine.py"
OURS, KERNEL, MEMORY = (
    str(ROOT / "ehs_repro" / name)
    for name in ("worker/judge/x.py", "virtual_gpu/kernels/x.py", "virtual_gpu/cuda/x.py")
)


@pytest.fixture(autouse=True)
def one_patch(monkeypatch):
    monkeypatch.setattr(blame, "patch_files", {PATCH})


def raised_through(files, error):
    """The first file calls the second, and so on. The last one raises."""
    code = compile("raise error", files[-1], "exec"), {"error": error}
    for file in reversed(files[:-1]):
        code = compile("exec(*inner)", file, "exec"), {"inner": code}
    with pytest.raises(type(error)):
        exec(*code)
    return error


@pytest.mark.parametrize(
    ("files", "error", "owner"),
    [
        ([OURS, VLLM], KeyError(), "vllm"),
        ([OURS, VLLM, TORCH], IndexError(), "vllm"),
        ([VLLM, PATCH], NameError(), "patch"),
        ([VLLM, PATCH, TORCH], IndexError(), "patch"),
        ([VLLM, PATCH, VLLM], KeyError(), "vllm"),
        ([VLLM, OURS], TypeError(), "harness"),
        ([VLLM, MEMORY], RenamedError(), "harness"),
        ([VLLM, KERNEL, TORCH], RuntimeError(), "virtual-gpu"),
        ([VLLM], NoStandInError.naming("marlin"), "virtual-gpu"),
        ([VLLM, MEMORY], RuntimeError("'x' not implemented for 'Half'"), "virtual-gpu"),
        ([VLLM, MEMORY], CaptureError("item"), "vllm"),
        ([VLLM], OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "machine"),
        ([VLLM], MemoryError(), "machine"),
    ],
)
def test_an_exception_has_an_owner(files, error, owner):
    assert blame.describe(raised_through(files, error)).owner == owner


def test_a_wrapped_exception_is_its_causes():
    wrapper = raised_through([VLLM], RuntimeError("The engine died"))
    wrapper.__cause__ = raised_through([VLLM, PATCH], NameError("misspelt"))
    raised = blame.describe(wrapper)
    assert (raised.owner, raised.text, raised.source) == ("patch", "misspelt", "mine.py:1")


@pytest.mark.parametrize(
    ("status", "stack", "verdict", "reason"),
    [
        (-signal.SIGSEGV, VLLM, "fail", "signal 11"),
        (-signal.SIGSEGV, str(Path(MEMORY).with_name("launches.py")), "error", "virtual GPU"),
        (-signal.SIGKILL, VLLM, "error", "memory runs out"),
        (-signal.SIGXFSZ, VLLM, "error", "this machine"),
        (0, VLLM, "fail", "status 0"),
    ],
)
def test_a_death_has_an_owner(write, status, stack, verdict, reason):
    log = write("log", f'Current thread 0x1:\n  File "{stack}", line 1 in f\n')
    result = endings.died(JOB, status, log)
    assert (result.verdict, reason in result.reason) == (verdict, True)


@pytest.mark.parametrize(
    ("limit", "silence", "verdict"),
    [(300, 299, "fail"), (300, 61, "fail"), (300, 2, "error"), (20, 1, "error"), (1, 1, "error")],
)
def test_a_time_limit_is_a_hang_only_after_a_long_silence(limit, silence, verdict):
    assert endings.timed_out(JOB, limit, silence).verdict == verdict
