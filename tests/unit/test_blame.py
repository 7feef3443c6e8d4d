"""Who is blamed for an exception, a dead process or a timeout: vLLM, a patch, or something else."""

import errno
import linecache
import os
import signal
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

from ehs_repro.cases import Case
from ehs_repro.formats.protocol import Job
from ehs_repro.runner import endings
from ehs_repro.virtual_gpu import stubs, triton
from ehs_repro.virtual_gpu.cuda import memory
from ehs_repro.virtual_gpu.errors import CaptureError, NoStandInError, RenamedError
from ehs_repro.virtual_gpu.kernels import norms
from ehs_repro.virtual_gpu.origins import Origin, Role, declare_role, origin_of
from ehs_repro.worker import blame

from ..helpers import ROOT

JOB = Job(name="job", case=Case(requests=[{"prompt_len": 1}]), directory="")
INSTALLED = Path(find_spec("vllm").origin).parent
VLLM, FAKE_VLLM_FILE = str(INSTALLED / "v1/core.py"), str(INSTALLED / "imagined.py")
TORCH = str(INSTALLED.with_name("torch") / "nn.py")
PATCH = "/somewhere/mine.py"
HARNESS, KERNEL, MEMORY = endings.__file__, norms.__file__, memory.__file__
INTERPRETER = triton.__file__
declare_role(PATCH, Role.PATCH)


@pytest.mark.parametrize(
    ("filename", "origin"),
    [
        (HARNESS, Origin.HARNESS),
        (MEMORY, Origin.VIRTUAL_GPU),
        (VLLM, Origin.VLLM),
        (PATCH, Origin.PLUGIN),
        (TORCH, Origin.LIBRARY),
        (os.__file__, Origin.LIBRARY),
        ("<frozen importlib._bootstrap>", Origin.LIBRARY),
        ("/another/lib/site-packages/triton/jit.py", Origin.LIBRARY),
        ("/home/me/vllm/ehs_repro/virtual_gpu/torch/mine.py", Origin.PLUGIN),
    ],
)
def test_each_file_has_an_origin(filename, origin):
    assert origin_of(filename) is origin


def test_origin_follows_packages_and_symlinks_not_folder_names(write, tmp_path):
    (tmp_path / "linked").symlink_to(ROOT / "ehs_repro")
    assert origin_of(str(tmp_path / "linked/errors.py")) is Origin.HARNESS
    write("vllm/vllm/__init__.py", "")
    assert origin_of(str(tmp_path / "vllm/vllm/v1/core.py")) is Origin.VLLM
    assert origin_of(str(tmp_path / "vllm/tests/test_core.py")) is Origin.PLUGIN
    plugin = str(write("site-packages/mine/__init__.py", ""))
    assert origin_of(plugin) is Origin.LIBRARY
    declare_role(plugin, Role.INSTALLED_PLUGIN)
    assert origin_of(plugin.replace("__init__", "connector")) is Origin.PLUGIN


def raised_through(files, error):
    """Return `error` with a traceback that passes through these files in order."""
    code = compile("raise error", files[-1], "exec"), {"error": error}
    for file in reversed(files[:-1]):
        code = compile("exec(*inner)", file, "exec"), {"inner": code}
    with pytest.raises(type(error)):
        exec(*code)
    return error


@pytest.mark.parametrize(
    ("files", "error", "owner"),
    [
        ([HARNESS, VLLM], KeyError(), "vllm"),
        ([HARNESS, VLLM, TORCH], IndexError(), "vllm"),
        ([VLLM, PATCH], NameError(), "patch"),
        ([VLLM, PATCH, TORCH], IndexError(), "patch"),
        ([VLLM, PATCH, VLLM], KeyError(), "vllm"),
        ([VLLM, HARNESS], TypeError(), "harness"),
        ([VLLM, MEMORY], RenamedError("name"), "harness"),
        ([VLLM, KERNEL, TORCH], RuntimeError(), "virtual-gpu"),
        ([VLLM], NoStandInError.naming("marlin"), "virtual-gpu"),
        ([VLLM, MEMORY], RuntimeError("'x' not implemented for 'Half'"), "virtual-gpu"),
        ([VLLM, MEMORY], CaptureError("item"), "vllm"),
        ([VLLM, KERNEL], ValueError("arange's range must be a power of 2"), "vllm"),
        ([VLLM, KERNEL], ValueError("Mask argument cannot be block type if pointer"), "vllm"),
        ([VLLM, KERNEL], ValueError("Cannot make_shape_compatible: 4 and 8"), "vllm"),
        ([VLLM, INTERPRETER, VLLM], IndexError(), "virtual-gpu"),
        ([VLLM, INTERPRETER, VLLM], UnboundLocalError(), "vllm"),
        ([VLLM, INTERPRETER], UnboundLocalError(), "virtual-gpu"),
        ([VLLM], OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "machine"),
        ([VLLM], MemoryError(), "machine"),
    ],
)
def test_exception_is_blamed_by_its_traceback_and_type(files, error, owner):
    assert blame.describe(raised_through(files, error)).owner == owner


def raised_in_vllm(source, **names):
    """Run `source` as a function in a vLLM file, and return the description of its exception.

    The source is put in `linecache`, so that it can be read like that of a real file.
    """
    text = f"def function():\n{textwrap.indent(source, '    ')}\n"
    linecache.cache[FAKE_VLLM_FILE] = (
        len(text),
        None,
        text.splitlines(keepends=True),
        FAKE_VLLM_FILE,
    )
    exec(compile(text, FAKE_VLLM_FILE, "exec"), names)
    with pytest.raises(Exception) as caught:
        names["function"]()
    return blame.describe(caught.value)


def stub():
    """Imitate a virtual GPU stub that returns None where the real function returns an object."""


stub.__module__ = memory.__name__


@pytest.mark.parametrize(
    ("source", "owner", "missing"),
    [
        ("kernel = ours()\nkernel._init_handles()", "virtual-gpu", "the result of ours"),
        ("kernel = its_own()\nkernel._init_handles()", "vllm", None),
        ("driver.uint8_tensor()", "virtual-gpu", "the driver.uint8_tensor"),
        (
            "raise RuntimeError('DeepGEMM is not available')",
            "virtual-gpu",
            "DeepGEMM, for function",
        ),
        ("provided(new_argument=1)", "virtual-gpu", "this call of provide_module"),
        ("its_own(new_argument=1)", "vllm", None),
    ],
)
def test_incomplete_stub_is_blamed_on_the_virtual_gpu_even_if_vllm_raises(source, owner, missing):
    def vllm_function():
        pass

    names = {"ours": stub, "its_own": vllm_function, "provided": stubs.provide_module}
    raised = raised_in_vllm(source, driver=stubs.make_stub("the driver"), **names)
    assert (raised.owner, raised.missing) == (owner, missing)


def test_wrapped_exception_is_blamed_by_its_cause():
    wrapper = raised_through([VLLM], RuntimeError("The engine died"))
    wrapper.__cause__ = raised_through([VLLM, PATCH], NameError("misspelt"))
    raised = blame.describe(wrapper)
    assert (raised.owner, raised.text, raised.source) == ("patch", "misspelt", "mine.py:1")


@pytest.mark.parametrize(
    ("status", "stack", "verdict", "reason"),
    [
        (-signal.SIGSEGV, VLLM, "fail", "signal 11"),
        (-signal.SIGSEGV, MEMORY, "error", "virtual GPU"),
        (-signal.SIGKILL, VLLM, "error", "memory runs out"),
        (-signal.SIGXFSZ, VLLM, "error", "this machine"),
        (-signal.SIGSEGV, HARNESS, "error", "A fault in the harness"),
        (0, VLLM, "error", "status 0"),
        (1, VLLM, "error", "A fault in the harness"),
    ],
)
def test_process_death_is_blamed_by_its_status_and_stack(write, status, stack, verdict, reason):
    log = write("log", f'Current thread 0x1:\n  File "{stack}", line 1 in f\n')
    result = endings.died(JOB, status, log)
    assert (result.verdict, reason in result.reason) == (verdict, True)


@pytest.mark.parametrize(
    ("limit", "silence", "verdict"),
    [(300, 299, "fail"), (300, 61, "fail"), (300, 2, "error"), (20, 1, "error"), (1, 1, "error")],
)
def test_timeout_is_a_hang_only_after_a_long_silence(limit, silence, verdict):
    assert endings.timed_out(JOB, limit, silence).verdict == verdict
