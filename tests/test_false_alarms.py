"""A fault of the input, a patch, the harness or the machine is never reported as a vLLM bug."""

import json
import sys

import pytest

from .helpers import SMALL_CASE, assert_refused, cli

DECODE = "[[requests]]\nprompt_len = 40\nmax_tokens = 3\n"
EAGER = "enforce_eager = true\n"
FULL_DISK = """
from ehs_repro.worker.planting import around_save

around_save(lambda save, tensors, path: open("/dev/full", "wb", buffering=0).write(b"rows"))
"""
TYPO = """from ehs_repro.worker.planting import connector
connector().request_finished = lambda *arguments: misspelt(*arguments)
"""
NO_CPU_IMPLEMENTATION = """
import torch
from ehs_repro.worker.planting import alter_rows

alter_rows(lambda rows: torch.ops._C_custom_ar.meta_size())
"""


@pytest.mark.parametrize(
    ("engine", "phrases"),
    [
        ("enforce_eagre = true", ["Did you mean 'enforce_eager'?"]),
        (
            "compilation_config = { cudagraph_capture_size = [4] }",
            ["engine.compilation_config.cudagraph_capture_size", "'cudagraph_capture_sizes'?"],
        ),
        (EAGER + "scheduling_policy = 'priorty'", ["engine.scheduling_policy", "fcfs", "priority"]),
        (EAGER + "num_gpu_blocks_override = 1", ["engine.num_gpu_blocks_override", "cannot hold"]),
        (
            "compilation_config = { cudagraph_mode = 'FULL', cudagraph_capture_sizes = [4, 64] }",
            ["vLLM refuses engine.compilation_config"],
        ),
    ],
    ids=["key", "nested-key", "value", "one-block", "full-graphs"],
)
def test_a_setting_that_vllm_refuses_is_bad_input(newest, write, engine, phrases):
    result = newest.run(write("case.toml", f"[engine]\n{engine}\n{DECODE}"))
    assert (result.verdict, result.cause) == ("error", "bad-input"), result.reason
    assert [phrase for phrase in phrases if phrase not in result.reason] == [], result.reason


def test_too_small_cache_that_the_old_release_accepts_is_bad_input(old, write):
    result = old.run(write("case.toml", f"[engine]\n{EAGER}num_gpu_blocks_override = 2\n{DECODE}"))
    assert (result.cause, "cannot hold" in result.reason) == ("bad-input", True), result.reason


def test_case_settings_override_the_harness_defaults(vllm, write):
    result = vllm.run(write("case.toml", f"[engine]\n{EAGER}max_num_seqs = 256\n{DECODE}"))
    assert result.verdict == "pass", result.reason


@pytest.mark.parametrize(
    ("code", "phrases"),
    [
        (TYPO, ["A fault in a patch", "misspelt", "patch.py:2"]),
        (FULL_DISK, ["A limit of this machine", "No space left"]),
        (NO_CPU_IMPLEMENTATION, ["A limit of the virtual GPU", "meta_size"]),
    ],
    ids=["patch", "machine", "virtual-gpu"],
)
def test_fault_outside_vllm_is_an_error_that_names_its_source(newest, write, code, phrases):
    result = newest.run(write("case.toml", SMALL_CASE), write("patch.py", code))
    assert (result.verdict, result.bad_input) == ("error", False), result.reason
    assert [phrase for phrase in phrases if phrase not in result.reason] == [], result.reason


def test_rows_that_are_recomputed_after_a_prefix_hit_need_not_be_stored_again(newest, write):
    case = """
        model = "DeepseekV41ForCausalLM"
        layers = [1, 3]
        needs = ["prefix-hit"]
        engine = { enforce_eager = true, enable_prefix_caching = true }
        requests = [
            { prompt_len = 80 },
            { prompt_len = 80, arrive_step = 6, shares_prefix = { request = 0, tokens = 70 } },
        ]
    """
    result = newest.run(write("replayed.toml", case), "replay-every-row")
    assert result.verdict == "pass", result.reason


def test_timeout_while_still_making_progress_is_not_a_hang(newest, write):
    result = newest.run(write("long.toml", SMALL_CASE + "max_tokens = 32000\n"), timeout=12)
    assert (result.verdict, "still making progress" in result.reason) == ("error", True)


@pytest.mark.engine
def test_cases_keep_their_verdicts_if_private_names_change(edited_vllm):
    names = ("basic_cache", "PendingSave", "cache_only_layers")
    checkout = edited_vllm({name: f"new_{name[::-1]}" for name in names})
    cases = ("graph-masked", "output-tokens", "hybrid-extraction")
    finished = cli("run-all", *cases, "--vllm", checkout, "--python", sys.executable)
    assert finished.returncode == 0, finished.stdout
    assert "3 passed" in finished.stdout


@pytest.mark.engine
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("write", "status", "text"),
    [
        (
            "slots = slot_mapping.clamp_min(0); size = kv_cache.shape[2]; "
            "kv_cache[slots // size, :, slots % size] = to_cache",
            0,
            "1 passed",
        ),
        ("pass", 1, "all zeros"),
    ],
    ids=["inlined", "removed"],
)
def test_files_are_judged_if_the_cache_write_is_not_a_function(edited_vllm, write, status, text):
    checkout = edited_vllm({"basic_cache(to_cache, kv_cache, slot_mapping)": write})
    finished = cli("case", "eager", "--vllm", checkout, "--python", sys.executable)
    assert finished.returncode == status, finished.stdout + finished.stderr
    assert text in " ".join(finished.stdout.split())


@pytest.mark.engine
@pytest.mark.sweep
def test_renamed_extraction_model_is_an_error_not_a_skip(edited_vllm):
    checkout = edited_vllm({'"ExtractHiddenStatesModel"': '"ExtractionModel"'})
    options = ("--vllm", checkout, "--json", "-")
    finished = cli("run-all", "eager", "block-table-overflow", *options)
    renamed, other = json.loads(finished.stdout)["results"]
    assert (finished.returncode, other["verdict"]) == (3, "pass")
    assert "no such skip is recorded" in renamed["reason"]


@pytest.mark.engine
def test_check_does_not_call_a_refused_configuration_a_finding(warm_cli, tmp_path):
    arguments = ("-cc.cudagraph_mode=FULL",)
    finished = warm_cli("check", "--scaled-only", "--time", 0, "--out", tmp_path, "--", *arguments)
    assert_refused(finished, "vLLM refuses", "compilation_config")
    assert finished.stdout.startswith("Will not start")
    assert list(tmp_path.iterdir()) == []


def test_gdn_prefix_hit_uses_a_cache_mode_that_gdn_supports(old, write):
    text = """
model = "gdn"
needs = ["prefix-hit"]
requests = [
    { prompt_len = 70 },
    { prompt_len = 75, arrive_step = 9, shares_prefix = { request = 0, tokens = 70 } },
]
engine = { enable_prefix_caching = true, enable_chunked_prefill = true, enforce_eager = true }
"""
    result = old.run(write("case.toml", text))
    assert result.verdict == "pass", result.reason
