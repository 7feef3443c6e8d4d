"""`ehs-repro hunt`: short seeded searches on real vLLM, and the workloads that it generates."""

import itertools
import json
import tomllib
from pathlib import Path

import pytest

from ehs_repro.catalog.loading import find_patch
from ehs_repro.followups.naming import name_findings
from ehs_repro.formats.protocol import Job
from ehs_repro.results import Result
from ehs_repro.search.coverage import Coverage
from ehs_repro.search.generate import engine_configurations
from ehs_repro.search.hunt import Hunt

from .helpers import CRASH_IN_VLLM, OLD

ON_REAL_ROWS = """
import os, pathlib
from ehs_repro.worker.planting import alter_rows

alter_rows(lambda rows: (rows[:, 0, :2] > 1).any() and ({}))
"""


def hunt(vllm, tmp_path, workloads, *patches):
    """Search this many workloads with the patches applied, and return the search statistics."""
    numbers = iter(range(10**6))

    def job(name, case):
        return Job(
            name=name,
            case=case,
            directory=f"{tmp_path}/{next(numbers)}",
            patches=list(map(str, patches)),
        )

    search = Hunt(vllm.workers, job, engine_configurations(2), 600, 120, most_workloads=workloads)
    search.run(1)
    return search.statistics


@pytest.mark.sweep
def test_hunt_finds_minimizes_and_names_the_old_releases_bugs(warm_cli, old, tmp_path):
    options = (
        "--seed",
        1,
        "--workloads",
        96,
        "--jobs",
        1,
        "--time",
        600,
        "--out",
        tmp_path,
        "--json",
        "-",
    )
    finished = warm_cli("hunt", "--vllm", OLD, *options)
    assert finished.returncode == 1
    report = json.loads(finished.stdout)
    assert report["workloads"] == 96
    assert report["edges"]["full-cache"] > 0
    found = {finding["matches"]: finding for finding in report["findings"]}
    for name in ("graph-current", "prefix-hit", "late-arrival"):
        assert (found[name]["confirmed"], found[name]["requests"] <= 3) == (True, True)
        assert found[name]["kind"] in {f.kind for f in old.run(found[name]["case_file"]).findings}


PADDED_HIT = """
requests = [{}]
[engine]
block_size = 32
num_gpu_blocks_override = 6
max_model_len = 95
max_num_batched_tokens = 95
enable_prefix_caching = true
async_scheduling = false
compilation_config.cudagraph_capture_sizes = [{}]
"""
AFTER_A_FULL_CACHE = """{ prompt_len = 64 }, { prompt_len = 32 },
{ prompt_len = 65, arrive_step = 2, shares_prefix = { request = 1, tokens = 32 } }"""


@pytest.mark.parametrize(
    ("requests", "graph", "kind", "fixes"),
    [
        (AFTER_A_FULL_CACHE, "24, 64", "leftover", []),
        ("{ prompt_len = 40, n = 2 }", "88", "zeros", ["tell-every-path"]),
    ],
    ids=["leftovers", "second-completion"],
)
def test_wrong_rows_after_a_prefix_hit_are_attributed_to_the_bug_whose_fix_removes_them(
    old, write, requests, graph, kind, fixes
):
    case = write("hit.toml", PADDED_HIT.format(requests, graph))
    (finding, *_) = [each for each in old.run(case).findings if each.kind == kind]
    assert (finding.bug, finding.cured_by) == ("cached-rows-missing", "save-cached-rows")
    assert old.run(case, "save-cached-rows", *fixes).verdict == "pass"


def test_zeros_that_the_fix_does_not_remove_are_a_new_bug(old, write):
    zeros = write("zeros.py", ON_REAL_ROWS.format("len(rows) == 8 and rows[-1].zero_()"))
    result = old.judged("prefix-hit", old.run("prefix-hit", zeros))
    assert (result.expectation, result.findings[0].kind) == ("different", "zeros")
    assert result.findings[0].bug is None


@pytest.mark.engine
def test_patch_appears_in_the_replay_command_but_not_in_the_case_file(warm_cli, tmp_path):
    finished = warm_cli(
        "hunt",
        "--patch",
        "nan-value",
        "--workloads",
        2,
        "--out",
        tmp_path / "my out",
        "--json",
        "-",
    )
    (finding,) = json.loads(finished.stdout)["findings"]
    assert (finished.returncode, finding["kind"], finding["matches"]) == (1, "nan", None)
    assert finding["replay"] == f"ehs-repro case '{finding['case_file']}' --patch nan-value"
    case = tomllib.loads(Path(finding["case_file"]).read_text())
    assert ("patches" in case, case["requests"]) == (False, [{"prompt_len": 1}])


def test_hunt_on_a_correct_engine_finds_nothing(newest, tmp_path):
    statistics = hunt(newest, tmp_path, 10)
    assert (statistics.workloads, statistics.failures, statistics.reasons("error")) == (10, [], {})


def test_failure_that_does_not_reproduce_is_reported_as_unconfirmed(newest, write, tmp_path):
    mark = f"pathlib.Path({str(tmp_path / 'done')!r})"
    once = write(
        "once.py", ON_REAL_ROWS.format(f"{mark}.exists() or ({mark}.touch(), rows.zero_())")
    )
    (bug,) = hunt(newest, tmp_path, 2, once).failures
    assert (bug.confirmed, bug.finding.kind) == (False, "zeros")


@pytest.mark.sweep
def test_a_hunt_survives_a_crash(newest, write, tmp_path):
    crash = write("crash.py", CRASH_IN_VLLM)
    statistics = hunt(newest, tmp_path, 3, crash)
    assert statistics.workloads == 3
    assert [(bug.finding.kind, bug.confirmed) for bug in statistics.failures] == [("crash", True)]


def test_a_known_bug_does_not_hide_another_in_the_same_workloads(newest, tmp_path):
    patches = [find_patch(name) for name in ("float-ids", "nan-value")]
    kinds = {bug.finding.kind for bug in hunt(newest, tmp_path, 2, *patches).failures}
    assert kinds >= {"wrong-format", "nan"}


def test_engine_configurations_vary_model_cache_ranks_and_request_options():
    configurations = list(itertools.islice(engine_configurations(0), 56))
    cases = [
        each.case.changed(requests=requests)
        for each in configurations
        for requests in each.workloads
    ]
    options = {
        key for case in cases for r in case.requests for key in r.model_dump(exclude_defaults=True)
    }
    assert options >= {"n", "stop", "prompt_embeds", "stream", "chat", "own_path"}
    assert options >= {"adapter", "image_number", "cache_salt", "id_positions", "sampling"}
    for has in ("has_architecture", "has_processes"):
        assert 0 < sum(getattr(case, has) for case in cases) < len(cases) / 10
    assert {"hybrid", "stamped"} < {case.model for case in cases}
    assert any("kv_cache_dtype" in case.engine for case in cases)


def test_hunt_favours_conditions_that_it_has_not_reached():
    def aborts(reached):
        coverage = Coverage()
        for each in itertools.islice(engine_configurations(0), 5):
            coverage.note(each.case, Result(case="", verdict="skip", edges=reached))
        fifth = next(itertools.islice(engine_configurations(0, coverage=coverage), 4, None))
        return sum(any(r.abort_step is not None for r in each) for each in fifth.workloads)

    others = ["late-arrival", "output-rows", "prefix-hit", "repeated-block"]
    assert aborts(others) > aborts(["abort-running"])


CORRECT_BY_BLOCK_REUSE = """
block_size = 64
max_num_batched_tokens = 33
enable_chunked_prefill = true
[[requests]]
prompt_len = 47
[[requests]]
prompt_len = 47
arrive_step = 5
abort_step = 6
shares_prefix = { request = 0, tokens = 47 }
"""
ABORTED_WHILE_PREEMPTED = """
max_model_len = 96
max_num_batched_tokens = 192
num_gpu_blocks_override = 12
enable_chunked_prefill = false
[[requests]]
prompt_len = 79
max_tokens = 8
[[requests]]
prompt_len = 79
max_tokens = 8
abort_step = 4
"""


@pytest.mark.parametrize(
    ("rest", "kind"),
    [(CORRECT_BY_BLOCK_REUSE, "cache-damage"), (ABORTED_WHILE_PREEMPTED, "missing-rows")],
    ids=["reused", "preempted"],
)
def test_rarer_symptoms_of_uncomputed_rows_are_attributed_to_that_bug(newest, write, rest, kind):
    engine = """
    [engine]
    enable_prefix_caching = false
    async_scheduling = false
    enforce_eager = true
    """
    path = write("case.toml", engine + rest)
    (finding,) = name_findings(newest.workers, newest.run(path)).findings
    assert (finding.kind, finding.bug) == (kind, "uncomputed-rows-saved")
    assert newest.run(path, "save-computed-only").verdict == "pass"
