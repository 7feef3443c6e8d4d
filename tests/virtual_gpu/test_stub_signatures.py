"""Compare the virtual GPU's stubs with the real classes and modules that they replace."""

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


def launch_cooperatively(run):
    total, seen = torch.zeros(1, device="cuda").int(), torch.zeros(3, device="cuda").int()
    return run(total, seen, 3, launch_cooperative_grid=True), seen.tolist()


def warmed_up():
    return launch_cooperatively(
        lambda *args, **named: count_together.warmup(*args, grid=(3,), **named)
    )


def members(kind):
    """Return the names of a Triton class's methods, and of the attributes that they set."""
    trees = [ast.parse(inspect.getsource(base)) for base in kind.__mro__ if "triton" in str(base)]
    assigned = {
        node.attr
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    return {name for name in (*dir(kind), *assigned) if not name.startswith("__")}


def test_programs_of_a_cooperative_launch_wait_for_each_other():
    assert launch_cooperatively(count_together[(3,)])[1] == [3, 4, 5]


def test_warmup_runs_nothing_and_returns_a_compiled_kernel():
    (warm, seen), (launched, _) = warmed_up(), launch_cooperatively(count_together[(3,)])
    assert (seen, warm.name, launched.name) == ([0, 0, 0], "count_together", "count_together")


@pytest.mark.parametrize(
    ("real", "stub"),
    [
        (CompiledKernel, lambda: warmed_up()[0]),
        (JITFunction, lambda: count_together),
        (CudaDriver, lambda: triton.runtime.driver.active),
        (CudaUtils, lambda: triton.runtime.driver.active.utils),
    ],
    ids=["compiled", "function", "driver", "utils"],
)
def test_each_triton_member_exists_or_raises_an_error_that_names_it(real, stub):
    unimplemented = set()
    for name in members(real):
        try:
            getattr(stub(), name)
        except NoStandInError as error:
            assert name in str(error)
            unimplemented.add(name)
    assert unimplemented < members(real)


@pytest.mark.parametrize(
    ("real", "stub"),
    [
        (CompiledKernel, lambda: warmed_up()[0]),
        (CudaDriver, lambda: triton.runtime.driver.active),
    ],
    ids=["compiled", "driver"],
)
def test_stub_has_no_member_that_triton_lacks(real, stub):
    own = {name for name in dir(stub()) if not name.startswith("__")}
    assert own - {"stands_for", "_warps"} <= members(real)


def test_compiled_kernel_has_every_attribute_that_vllms_sampler_uses():
    source = (VLLM / "v1/sample/ops/topk_topp_triton.py").read_text()
    used = set(re.findall(r"\bkernel\.(\w+)", source)) & members(CompiledKernel)
    assert "_init_handles" in used
    assert [name for name in used if not hasattr(warmed_up()[0], name)] == []


def test_vmm_driver_has_the_methods_that_vllm_calls():
    public = [name for name in vars(vmm_driver.VmmDriver) if not name.startswith("_")]
    driver = vmm_driver.get_vmm_driver()
    assert [name for name in public if not hasattr(driver, name)] == ["error_string"]


def test_deep_gemm_stub_has_only_real_functions_and_raises_for_the_rest():
    import deep_gemm as module

    real = set(re.findall(r"\w+", (VLLM / "third_party/deep_gemm/__init__.py").read_text()))
    assert set(deep_gemm.FUNCTIONS) <= real
    with pytest.raises(NoStandInError, match=r"deep_gemm\.fp8_gemm_nt"):
        module.fp8_gemm_nt()


@pytest.mark.parametrize(
    "make",
    [torch.cuda.Event, torch.cuda.Stream, torch.cuda.CUDAGraph, torch.cuda.get_device_properties],
)
def test_missing_attribute_of_a_torch_cuda_object_is_named_in_the_error(make):
    with pytest.raises(NoStandInError, match="later_addition"):
        make().later_addition()


def test_flash_attention_3_lse_includes_sinks_and_is_minus_infinity_without_keys():
    """FlashAttention 3 needs an H100, so this is not among the tests for a real GPU."""
    q, k, v = torch.randn(3, 3, 2, 16, dtype=torch.bfloat16, device="cuda")
    queries, keys = (torch.tensor(each).int().cuda() for each in ([0, 2, 3], [0, 3, 3]))
    sinks = torch.tensor([0.5, 2.0], dtype=torch.bfloat16, device="cuda")

    def lse(**options):
        options |= {"return_softmax_lse": True}
        return flash_attn_varlen_func(q, k, v, 2, queries, 3, keys, **options)[1]

    plain, with_sinks = lse(fa_version=3), lse(fa_version=3, s_aux=sinks)
    assert plain[:, 2].tolist() == [-torch.inf] * 2
    assert lse(fa_version=2)[:, 2].tolist() == [torch.inf] * 2
    torch.testing.assert_close(with_sinks, plain.logaddexp(sinks.float()[:, None]))
