"""Faults that show only at a real server's sizes or after a long run, on real vLLM."""

import json
from random import Random

import pytest

from ehs_repro.search.generate import draw_engine
from ehs_repro.search.sizes import large_engine, large_workload

from .helpers import size_fault

EAGER = "[engine]\nenforce_eager = true\n"
SOAK = f"soak = 8\n{EAGER}" + "[[requests]]\nprompt_len = 20\n" * 16
LARGE = f"""
used_cache = true
high_token_ids = true
needs = ["high-block", "high-token-id", "long-prompt", "many-sequences"]
{EAGER}max_num_seqs = 130
num_gpu_blocks_override = 70000
[[requests]]
prompt_len = 4200
arrive_step = 4
max_tokens = 2
"""
LARGE += "[[requests]]\nprompt_len = 2\n" * 130


@pytest.mark.parametrize(
    ("fault", "kind", "is_in_long_request"),
    [
        ("long_prompt", "shifted", True),
        ("many_sequences", "missing-file", False),
        ("high_block", "zeros", False),
        ("high_token_id", "wrong-token-ids", True),
    ],
)
def test_size_dependent_fault_is_caught_only_by_the_large_case(
    newest, write, tmp_path, fault, kind, is_in_long_request
):
    patch = size_fault(fault, tmp_path)
    result = newest.run(write("large.toml", LARGE), patch)
    assert (kind, is_in_long_request) in {(f.kind, f.request == 0) for f in result.findings}
    assert newest.run("eager", patch).verdict == "pass"


def test_the_large_case_and_the_soak_pass_with_no_fault(newest, write):
    assert newest.run(write("large.toml", LARGE)).verdict == "pass"
    assert newest.run(write("soak.toml", SOAK)).verdict == "pass"


def test_a_soak_of_the_old_release_finds_no_leak(old, write):
    result = old.run(write("soak.toml", SOAK))
    assert result.notes[-1].startswith("One engine served")
    assert "leak" not in {finding.kind for finding in result.findings}


@pytest.mark.parametrize(
    ("fault", "resource"),
    [
        ("descriptor_leak", "open file descriptors"),
        ("tensor_leak", "bytes in device or pinned tensors"),
        ("table_leak", "entries in ExampleHiddenStatesConnector._accumulated"),
        ("thread_leak", "threads"),
        ("block_leak", "cache blocks in use"),
    ],
)
def test_leak_finding_names_the_growing_resource(newest, write, tmp_path, fault, resource):
    result = newest.run(write("soak.toml", SOAK), size_fault(fault, tmp_path))
    assert ("leak", resource) in [(finding.kind, finding.source) for finding in result.findings]


@pytest.mark.parametrize(("fault", "kinds"), [("memory_leak", ["leak"]), ("attribute_lookups", [])])
def test_retained_strings_are_a_leak_unless_pythons_attribute_cache_holds_them(
    newest, write, tmp_path, fault, kinds
):
    result = newest.run(write("soak.toml", SOAK), size_fault(fault, tmp_path))
    assert result.has_verdict
    assert [finding.kind for finding in result.findings] == kinds


@pytest.mark.engine
@pytest.mark.sweep
def test_check_runs_real_sizes_and_reports_those_too_large_to_test(warm_cli, tmp_path):
    faults = [size_fault(name, tmp_path) for name in ("long_prompt", "request_2000", "memory_leak")]
    options = [word for fault in faults for word in ("--patch", fault)]
    options += ["--time", 0, "--out", tmp_path, "--json", "-"]
    serve = ("--max-model-len", 4200, "--max-num-seqs", 2000, "--enforce-eager")
    report = json.loads(warm_cli("check", *options, "--", *serve).stdout)
    found = {each["kind"]: each for each in report["findings"] if not each["warning"]}
    assert report["answer"] == "unsafe"
    assert all(each["confirmed"] for each in found.values())
    assert found["shifted"]["rows"][0] == 4096
    assert found["zeros"]["message"].startswith("After 1,920 earlier requests")
    assert found["leak"]["source"].startswith("bytes allocated at memory_leak.py:")
    assert "more than 1,024 sequences" in report["not_exercised"]


def test_the_hunts_large_workloads_are_valid_and_reach_the_limits():
    longest = most = 0
    for seed in range(200):
        random = Random(seed)
        case = large_engine(random, draw_engine(random))
        case = case.changed(requests=large_workload(random, case))
        assert case.engine["num_gpu_blocks_override"] > 65_536
        longest = max(longest, *(request.prompt_len for request in case.requests))
        most = max(most, len(case.requests))
    assert longest > 32_000
    assert most > 1000
