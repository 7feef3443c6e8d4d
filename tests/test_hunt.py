"""Short seeded hunts, and `check`, on real vLLM."""

import json
import tomllib
from pathlib import Path

import pytest

from ehs_repro.catalog.loading import find_patch
from ehs_repro.commands.check.scale import plan_for
from ehs_repro.commands.hunt.generate import rounds
from ehs_repro.commands.hunt.search import Hunt
from ehs_repro.errors import InputError
from ehs_repro.protocol import Job

from .helpers import OLD

ON_REAL_ROWS = """
import os, pathlib
from ehs_repro.worker.planting import alter_rows

alter_rows(lambda rows: (rows[:, 0, :2] > 1).any() and ({}))
"""


def hunt(vllm, tmp_path, workloads, *patches):
    numbers = iter(range(10**6))

    def job(name, case):
        return Job(
            name=name,
            case=case,
            directory=f"{tmp_path}/{next(numbers)}",
            patches=list(map(str, patches)),
        )

    search = Hunt(vllm.workers, job, rounds(2), 600, 120, most_workloads=workloads)
    search.run(1)
    return search.tally


def test_a_hunt_finds_shrinks_and_labels_the_old_releases_bugs(warm_cli, old, tmp_path):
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


def test_a_patch_is_in_the_replay_command_and_not_in_the_file(warm_cli, tmp_path):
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


def test_a_hunt_on_a_sound_engine_finds_nothing(newest, tmp_path):
    tally = hunt(newest, tmp_path, 10)
    assert (tally.workloads, tally.bugs, tally.errors) == (10, [], {})


def test_a_failure_that_does_not_come_again_is_reported_unconfirmed(newest, write, tmp_path):
    mark = f"pathlib.Path({str(tmp_path / 'done')!r})"
    once = write(
        "once.py", ON_REAL_ROWS.format(f"{mark}.exists() or ({mark}.touch(), rows.zero_())")
    )
    (bug,) = hunt(newest, tmp_path, 2, once).bugs
    assert (bug.confirmed, bug.finding.kind) == (False, "zeros")


def test_a_hunt_survives_a_crash(newest, write, tmp_path):
    crash = write("crash.py", ON_REAL_ROWS.format("os.kill(os.getpid(), 11)"))
    tally = hunt(newest, tmp_path, 3, crash)
    assert tally.workloads == 3
    assert [(bug.finding.kind, bug.confirmed) for bug in tally.bugs] == [("crash", True)]


def test_a_known_bug_does_not_hide_another_in_the_same_workloads(newest, tmp_path):
    patches = [find_patch(name) for name in ("float-ids", "nan-value")]
    kinds = {bug.finding.kind for bug in hunt(newest, tmp_path, 2, *patches).bugs}
    assert kinds >= {"wrong-format", "nan"}


def test_check_finds_faults_of_context_aborts_and_locks_at_once(warm_cli, tmp_path):
    faults = ("hash-block-alone", "abort-reverses-blocks", "remove-lock")
    options = [word for fault in faults for word in ("--patch", fault)]
    options += ["--time", 0, "--out", tmp_path, "--json", "-"]
    arguments = ("my/model", "--enforce-eager", "--no-enable-chunked-prefill")
    findings = json.loads(warm_cli("check", *options, "--", *arguments).stdout)["findings"]
    assert {each["kind"] for each in findings} >= {"wrong-context", "shifted", "missing-lock"}


def test_check_finds_corruption_with_default_flags_and_a_flag_that_avoids_it(
    warm_cli, write, tmp_path
):
    config = write(
        "serve.yaml", "tensor-parallel-size: 2\nquantization: fp8\nmax-model-len: 8192\n"
    )
    options = ("--vllm", OLD, "--time", 0, "--out", tmp_path, "--json", "-")
    finished = warm_cli(
        "check", *options, "--", "Qwen/Qwen3-8B", "--config", config, "--no-enable-chunked-prefill"
    )
    assert finished.returncode == 1
    report = json.loads(finished.stdout)
    avoid = {finding["matches"]: finding["avoid"] for finding in report["findings"]}
    assert avoid["graph-current"] == ["--enforce-eager"]
    assert avoid["prefix-hit"] == ["--no-enable-prefix-caching"]
    assert avoid["late-arrival"] == ["--max-num-seqs", "1"]
    assert "tensor parallelism (--tensor-parallel-size 2)" in report["not_exercised"]
    assert "quantization (--quantization fp8)" in report["not_exercised"]


def test_check_passes_a_safe_configuration(warm_cli, tmp_path):
    finished = warm_cli(
        "check",
        "--time",
        2,
        "--out",
        tmp_path,
        "--",
        "vllm",
        "serve",
        "my/model",
        "--no-enable-chunked-prefill",
    )
    assert finished.returncode == 0, finished.stdout
    assert "Nothing was found" in finished.stdout


def test_arguments_are_read_by_the_targets_own_parser(vllm):
    from ehs_repro.runner.questions import parse_serve_arguments

    words = ["m", "--max_model_len", "8k", "-cc.cudagraph_capture_sizes", "[4]", "--port", "1"]
    given = parse_serve_arguments(vllm.workers, words, 120)
    assert given.pop("compilation_config")["cudagraph_capture_sizes"] == [4]
    assert given == {"max_model_len": 8000}
    with pytest.raises(InputError, match="--no-such-flag"):
        parse_serve_arguments(vllm.workers, ["m", "--no-such-flag"], 120)


def test_scaling_keeps_the_edges():
    given = {
        "max_model_len": 8193,
        "max_num_batched_tokens": 2048,
        "block_size": 32,
        "max_num_seqs": 2,
    }
    engine = plan_for(given).cases[0].engine
    assert engine["max_model_len"] % 32 == 1
    assert engine["max_num_batched_tokens"] < engine["max_model_len"] < 200
    assert engine["max_num_seqs"] == 2
