"""Inductor's graph passes run without code generation, and FlashInfer needs no download."""

import ast
import inspect
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.compile_fx import compile_fx

from ehs_repro.virtual_gpu import NoStandInError, code_paths
from ehs_repro.virtual_gpu.libraries.registry import MEMBERS

SITE_PACKAGES = Path(sysconfig.get_path("purelib"))


@triton.jit
def add_one(source, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + at, at < count) + 1, at < count)


def compiled(function, **settings):
    def backend(graph, inputs):
        return compile_fx(graph, inputs, config_patches=settings)

    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True)


def test_a_post_grad_pass_changes_what_runs():
    def sine_to_cosine(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default

    x = torch.rand(5, device="cuda")
    sine = compiled(lambda x: x.sin(), post_grad_custom_post_pass=sine_to_cosine)
    assert sine(x).equal(x.cos())


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_triton_launch_survives_the_graph_passes(is_in_place):
    def model(x):
        doubled = 2 * x
        out = doubled if is_in_place else torch.empty_like(x)
        add_one[((len(x) + 3) // 4,)](doubled, out, len(x), BLOCK=4)
        return out

    fast = compiled(model)
    for size in (5, 11):
        x = torch.arange(size, device="cuda", dtype=torch.float32)
        assert fast(x).equal(2 * x + 1)


def test_vllm_finds_flashinfers_binaries_without_a_request(monkeypatch):
    from vllm.utils import flashinfer

    monkeypatch.setattr(flashinfer.requests, "get", lambda *args, **kwargs: pytest.fail("HTTP"))
    assert flashinfer.has_flashinfer()
    assert flashinfer.has_nvidia_artifactory.__wrapped__()


def test_an_unimplemented_name_exists_but_cannot_be_used():
    from flashinfer.no_such_module import no_such_kernel

    with pytest.raises(NoStandInError, match=r"flashinfer\.no_such_module\.no_such_kernel"):
        no_such_kernel()
    assert "flashinfer.no_such_module.no_such_kernel" not in code_paths.library_kernels


def test_importing_flashinfer_before_torch_does_not_load_the_real_package():
    code = "import flashinfer; print(flashinfer.__spec__.origin)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1] == "None"


def real_signatures():
    """Return the parameters of each function in FlashInfer's source that we implement, by name."""
    wanted = {name for members in MEMBERS.values() for name in members}
    found = {}
    for file in (SITE_PACKAGES / "flashinfer").rglob("*.py"):
        text = file.read_text()
        if "/data/" in str(file) or not any(f"\ndef {name}(" in text for name in wanted):
            continue
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef) and node.name in wanted:
                found.setdefault(node.name, []).append(node.args)
    return found


def fits(function, real):
    """Return True if the function's parameters are those of `real`, or the first few of them."""
    ours = inspect.signature(function).parameters.values()
    positional = [each.name for each in ours if each.kind is each.POSITIONAL_OR_KEYWORD]
    by_keyword = {each.name for each in ours if each.kind is each.KEYWORD_ONLY}
    theirs = [each.arg for each in real.posonlyargs + real.args]
    known = {*theirs, *(each.arg for each in real.kwonlyargs)}
    return positional == theirs[: len(positional)] and by_keyword <= known


def test_each_kernel_takes_its_arguments_as_flashinfers_does():
    real = real_signatures()
    kernels = {
        name: function
        for module, members in MEMBERS.items()
        for name, function in members.items()
        if module.startswith("flashinfer") and name in real and hasattr(function, "__wrapped__")
    }
    assert "allreduce_fusion" in kernels
    assert [n for n, ours in kernels.items() if not any(fits(ours, each) for each in real[n])] == []
