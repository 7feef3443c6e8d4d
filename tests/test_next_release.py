"""How missing names and kernels are reported for a vLLM newer than the newest tested release."""

import os
import shutil
import subprocess
import sys

import pytest

from ehs_repro.installations import NEWEST_TESTED

from .helpers import ROOT

# For each file: (code that supports the newest release, a replacement that removes that support).
REVERTED_SUPPORT = {
    "virtual_gpu/vllm/mapped_memory.py": ("    uint8_tensor =", "    _unused ="),
    "virtual_gpu/kernels/deep_gemm.py": ('    "get_num_sms": get_num_sms,\n', ""),
    "virtual_gpu/triton/launcher.py": (
        "return CompiledKernel(function.fn.__name__, kwargs)",
        "return None",
    ),
    "worker/compat/mixers.py": (
        "model_class(_WITH_GDN if has_gdn else _WITH_MAMBA2)",
        '__import__("vllm.model_executor.models.nemotron_h")',
    ),
}


@pytest.mark.engine
@pytest.mark.sweep
def test_missing_support_is_listed_and_never_blamed_on_vllm(tmp_path):
    for part in ("ehs_repro", "cases", "scripts", "tests/scripts"):
        shutil.copytree(ROOT / part, tmp_path / part)
    for name, (now, before) in REVERTED_SUPPORT.items():
        source = (path := tmp_path / "ehs_repro" / name).read_text()
        assert source.count(now) == 1
        path.write_text(source.replace(now, before))
    chosen = ("mamba-padding", "glm5-embedding", "two-completions", "plain-script")
    command = [sys.executable, "-m", "next_release", NEWEST_TESTED, "--work-dir", tmp_path / "logs"]
    finished = subprocess.run(
        [*command, *(f"--only={name}" for name in chosen)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "scripts")},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 3, finished.stderr
    _, names, missing_kernels, changed = finished.stdout.split("####")
    assert "vllm.model_executor.models.nemotron_h, used by mamba-padding" in names
    for missing in ("uint8_tensor, needed by plain-script", "get_num_sms", "warmup"):
        assert missing in missing_kernels
    assert [name for name in chosen if f"{name}: now error," not in changed] == []


def test_removed_vllm_names_are_found_without_running_a_case(edited_vllm, newest, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from next_release import names

    checkout = edited_vllm({"KVCacheManager": "CacheManager"})
    (checkout / "vllm/utils/vmm_driver.py").unlink()
    assert set(names.gone(names.source_of(newest.workers.installation), checkout)) == {
        "vllm.utils.vmm_driver",
        "vllm.v1.core.kv_cache_manager.KVCacheManager",
    }


@pytest.mark.engine
def test_untested_release_is_reported_with_its_missing_names(warm_cli, write, monkeypatch):
    monkeypatch.setattr("ehs_repro.session.NEWEST_TESTED", "0.35.0")
    moved = write("moved.py", "from vllm.v1.engine import core\ndel core.EngineCore")
    finished = warm_cli("run-all", "eager", "--patch", moved)
    assert finished.stdout.splitlines()[-3:-1] == [
        f"vLLM {NEWEST_TESTED} is newer than 0.35.0, the newest tested release.",
        "eager has no verdict, because vllm.v1.engine.core.EngineCore is missing from this vLLM or "
        "from the virtual GPU.",
    ]
