"""Each stand-in, held to the source of the real thing."""

import ast
import inspect
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver, CudaUtils
from triton.compiler.compiler import CompiledKernel
from triton.runtime.jit import JITFunction
from vllm.utils import vmm_driver
from vllm.vllm_flash_attn import flash_attn_varlen_func

from ehs_repro.virtual_gpu.errors import NoStandInError
from ehs_repro.virtual_gpu.kernels import deep_gemm

VLLM = Path(find_spec("vllm").origin).parent


@triton.jit
def count_together(total, seen, programs: tl.constexpr):
    tl.atomic_add(total, 1)
    while tl.atomic_add(total, 0) < programs:
        pass
    tl.store(seen + tl.program_id(0), tl.atomic_add(total, 0) + tl.program_id(0))


def together(run):
    total, seen = torch.zeros(1, device="cuda").int(), torch.zeros(3, device="cuda").int()
    return run(total, seen, 3, launch_cooperative_grid=True), seen.tolist()


def warmed_up():
    return together(lambda *args, **named: count_together.warmup(*args, grid=(3,), **named))


def members(kind):
    """Its methods, and the attributes that they set."""
    trees = [ast.parse(inspect.getsource(base)) for base in kind.__mro__ if "triton" in str(base)]
    assigned = {
        node.attr
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    return {name for name in (*dir(kind), *assigned) if not name.startswith("__")}


def test_programs_of_a_cooperative_launch_wait_for_each_other():
    assert together(count_together[(3,)])[1] == [3, 4, 5]


def test_a_warm_up_runs_nothing_and_returns_a_kernel_as_a_launch_does():
    (warm, seen), (launched, _) = warmed_up(), together(count_together[(3,)])
    assert (seen, warm.name, launched.name) == ([0, 0, 0], "count_together", "count_together")


@pytest.mark.parametrize(
    ("real", "stand_in"),
    [
        (CompiledKernel, lambda: warmed_up()[0]),
        (JITFunction, lambda: count_together),
        (CudaDriver, lambda: triton.runtime.driver.active),
        (CudaUtils, lambda: triton.runtime.driver.active.utils),
    ],
    ids=["compiled", "function", "driver", "utils"],
)
def test_each_member_of_tritons_is_there_or_is_said_to_be_lacking(real, stand_in):
    lacking = set()
    for name in members(real):
        try:
            getattr(stand_in(), name)
        except NoStandInError as error:
            assert name in str(error)
            lacking.add(name)
    assert lacking < members(real)


@pytest.mark.parametrize(
    ("real", "stand_in"),
    [
        (CompiledKernel, lambda: warmed_up()[0]),
        (CudaDriver, lambda: triton.runtime.driver.active),
    ],
    ids=["compiled", "driver"],
)
def test_a_stand_in_has_no_member_that_tritons_lacks(real, stand_in):
    own = {name for name in dir(stand_in()) if not name.startswith("__")}
    assert own - {"stands_for", "_warps"} <= members(real)


def test_vllms_sampler_gets_all_that_it_asks_of_a_compiled_kernel():
    source = (VLLM / "v1/sample/ops/topk_topp_triton.py").read_text()
    asked = set(re.findall(r"\bkernel\.(\w+)", source)) & members(CompiledKernel)
    assert "_init_handles" in asked
    assert [name for name in asked if not hasattr(warmed_up()[0], name)] == []


def test_the_driver_of_mapped_memory_has_all_that_vllm_calls():
    public = [name for name in vars(vmm_driver.VmmDriver) if not name.startswith("_")]
    ours = vmm_driver.get_vmm_driver()
    assert [name for name in public if not hasattr(ours, name)] == ["error_string"]


def test_deep_gemm_has_only_real_functions_and_names_the_rest():
    import deep_gemm as module

    real = set(re.findall(r"\w+", (VLLM / "third_party/deep_gemm/__init__.py").read_text()))
    assert set(deep_gemm.FUNCTIONS) <= real
    with pytest.raises(NoStandInError, match=r"deep_gemm\.fp8_gemm_nt"):
        module.fp8_gemm_nt()


@pytest.mark.parametrize(
    "make",
    [torch.cuda.Event, torch.cuda.Stream, torch.cuda.CUDAGraph, torch.cuda.get_device_properties],
)
def test_torchs_objects_say_what_they_lack(make):
    with pytest.raises(NoStandInError, match="later_addition"):
        make().later_addition()


def test_version_3_sums_the_sink_in_and_marks_no_keys_by_minus_infinity():
    """It needs an H100, so a real GPU's tests do not have it."""
    q, k, v = torch.randn(3, 3, 2, 16, dtype=torch.bfloat16, device="cuda")
    queries, keys = (torch.tensor(each).int().cuda() for each in ([0, 2, 3], [0, 3, 3]))
    sinks = torch.tensor([0.5, 2.0], dtype=torch.bfloat16, device="cuda")

    def totals(**options):
        options |= {"return_softmax_lse": True}
        return flash_attn_varlen_func(q, k, v, 2, queries, 3, keys, **options)[1]

    plain, sunk = totals(fa_version=3), totals(fa_version=3, s_aux=sinks)
    assert plain[:, 2].tolist() == [-torch.inf] * 2
    assert totals(fa_version=2)[:, 2].tolist() == [torch.inf] * 2
    torch.testing.assert_close(sunk, plain.logaddexp(sinks.float()[:, None]))
