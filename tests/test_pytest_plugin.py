"""`pytest --virtual-gpu`, `python -m ehs_repro.virtual_gpu`, and docs/virtual-gpu-api.md."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from ehs_repro import virtual_gpu

from .helpers import ROOT

API_PAGE = (ROOT / "docs/virtual-gpu-api.md").read_text()
ON_A_GPU = """
import torch

def test_ones():
    assert torch.ones(3, device="cuda").sum().item() == 3
    assert torch.cuda.get_device_capability() == (9, 0)
"""


def python(*arguments, cwd):
    without_real_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=without_real_gpus, capture_output=True, text=True)


def test_api_page_documents_every_export():
    assert [name for name in virtual_gpu.__all__ if not re.search(f"`{name}[`(]", API_PAGE)] == []


def test_loading_the_plugin_imports_neither_torch_nor_the_harness(tmp_path):
    code = "import sys, ehs_repro.virtual_gpu.pytest_plugin; print(*sys.modules)"
    modules = python("-c", code, cwd=tmp_path).stdout.split()
    assert {"pytest", "torch", "pydantic"} & {*modules} == {"pytest"}


@pytest.mark.engine
def test_a_test_sees_a_gpu_only_with_the_flag(write, tmp_path):
    command = (
        "-m",
        "pytest",
        "-Werror::pytest.PytestAssertRewriteWarning",
        write("test_a.py", ON_A_GPU),
    )
    with_flag = python(*command, "--virtual-gpu", "--virtual-gpu-card", "h100", cwd=tmp_path)
    assert (with_flag.returncode, "virtual GPU: h100" in with_flag.stdout) == (0, True), with_flag
    assert not [*Path(os.environ["TMPDIR"]).glob("ehs-repro-*/virtual-gpu")]
    without = python(*command, cwd=tmp_path)
    assert (without.returncode, "RuntimeError" in without.stdout) == (1, True), without


@pytest.mark.engine
def test_api_page_examples_run(write, tmp_path):
    script = write("examples.py", "".join(re.findall("```python\n(.*?)```", API_PAGE, re.DOTALL)))
    finished = python("-m", "ehs_repro.virtual_gpu", script, cwd=tmp_path)
    assert re.match(r"Nothing orders stream \d+'s write at .*examples.py:", finished.stdout), (
        finished
    )


@pytest.mark.engine
def test_unbuilt_checkout_uses_the_installed_wheels_extensions(write, tmp_path):
    (installed,) = map(Path, find_spec("vllm").submodule_search_locations)
    for source in (each.relative_to(installed) for each in installed.rglob("*.py")):
        if not virtual_gpu.is_build_product(str(source)):
            (link := tmp_path / "vllm" / source).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(installed / source)
    test = f"""
import torch, vllm
from vllm import _custom_ops

def test_rms_norm():
    assert vllm.__file__.startswith({str(tmp_path)!r})
    rows = torch.full((1, 4), 2.0, device="cuda")
    _custom_ops.rms_norm(out := torch.empty_like(rows), rows, rows[0], 0.0)
    assert out.tolist() == [[2.0] * 4]
"""
    finished = python("-m", "pytest", "--virtual-gpu", write("test_a.py", test), cwd=tmp_path)
    assert finished.returncode == 0, finished.stdout[-3000:] + finished.stderr[-3000:]
