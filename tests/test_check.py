"""`ehs-repro check` on real vLLM, and how it parses and scales down `vllm serve` arguments."""

import json
from xml.etree import ElementTree

import pytest
import transformers

from ehs_repro.check import layers
from ehs_repro.check.scale import plan_for
from ehs_repro.errors import InputError

from .helpers import OLD, assert_refused
from .servers import SMALL_MODEL, extraction_flags


def extraction_flag(*ids):
    draft = {"hf_config": {"eagle_aux_hidden_state_layer_ids": ids}}
    config = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
    return "--speculative-config", json.dumps(config | {"draft_model_config": draft})


@pytest.mark.engine
def test_check_finds_prefix_abort_and_lock_faults_in_one_run(warm_cli, tmp_path):
    faults = ("hash-block-alone", "abort-reverses-blocks", "remove-lock")
    options = [word for fault in faults for word in ("--patch", fault)]
    options += ["--card", "l40s", "--time", 0, "--out", tmp_path, "--json", "-"]
    arguments = ("--enforce-eager", "--no-enable-chunked-prefill")
    findings = json.loads(warm_cli("check", "--scaled-only", *options, "--", *arguments).stdout)[
        "findings"
    ]
    assert {each["kind"] for each in findings} >= {"false-prefix-hit", "shifted", "missing-lock"}


@pytest.mark.engine
def test_check_finds_corruption_and_suggests_flags_that_avoid_it(warm_cli, tmp_path):
    options = ("--vllm", OLD, "--time", 0, "--out", tmp_path, "--json", "-")
    serve = ("--tensor-parallel-size", 2, "--quantization", "fp8", "--max-model-len", 8192)
    serve += ("--no-enable-chunked-prefill",)
    serve += ("--no-async-scheduling",)  # Its races would only add findings to minimize.
    finished = warm_cli("check", "--scaled-only", *options, "--", *serve)
    assert finished.returncode == 1
    report = json.loads(finished.stdout)
    avoid = {finding["matches"]: finding["avoid"] for finding in report["findings"]}
    assert avoid["graph-current"] == ["--enforce-eager"]
    assert "Your model was not tested" in finished.stderr
    assert avoid["prefix-hit"] == ["--no-enable-prefix-caching"]
    assert avoid["late-arrival"] == ["--max-num-seqs", "1"]
    assert report["parallelism"] == {"tensor_parallel_size": 2}
    assert "--quantization" in report["not_exercised"]


@pytest.mark.engine
def test_check_passes_a_safe_configuration(warm_cli, qwen, tmp_path):
    reports = ("--junit", tmp_path / "junit.xml", "--markdown", tmp_path / "report.md")
    serve = ("vllm", "serve", qwen, "--no-enable-chunked-prefill")
    finished = warm_cli(
        "check", "--scaled-only", "--time", 2, "--out", tmp_path, *reports, "--", *serve
    )
    assert finished.returncode == 0, finished.stdout
    assert finished.stdout.startswith("Safe: Nothing was found")
    assert "your real sizes" in finished.stdout
    assert ElementTree.parse(tmp_path / "junit.xml").find("testsuite").get("failures") == "0"
    markdown = (tmp_path / "report.md").read_text()
    assert "| workloads | pass |" in markdown
    for report in (markdown, (tmp_path / "junit.xml").read_text(), finished.stdout):
        assert "the model's weights and compiled kernels" in report
        for avoided in ("stop strings", "n above 1", "several prompts", "the disk may be full"):
            assert avoided in report


def test_serve_arguments_are_parsed_by_the_vllm_under_test(vllm):
    from ehs_repro.runner.questions import parse_serve_arguments

    words = ["m", "--max_model_len", "8k", "-cc.cudagraph_capture_sizes", "[4]", "--port", "1"]
    parsed = parse_serve_arguments(vllm.workers, words, 120)
    given = parsed.given
    assert parsed.server_arguments == {"port": 1}
    assert given.pop("compilation_config")["cudagraph_capture_sizes"] == [4]
    assert given == {"model": "m", "max_model_len": 8000}
    with pytest.raises(InputError, match="--no-such-flag"):
        parse_serve_arguments(vllm.workers, ["m", "--no-such-flag"], 120)


def test_scaling_down_preserves_boundary_conditions():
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


@pytest.mark.engine
def test_check_runs_the_users_model_and_ignores_only_the_named_bugs(warm_cli, tmp_path):
    accepted = [
        word for bug in ("cached-rows-missing", "batch-order") for word in ("--ignore", bug)
    ]
    options = ("--vllm", OLD, "--time", 0, "--out", tmp_path, "--json", "-", *accepted)
    serve = (
        SMALL_MODEL,
        "--enforce-eager",
        "--no-async-scheduling",
        "--no-enable-chunked-prefill",
        *extraction_flags([0, 2, 15, 30], tmp_path / "states"),
    )
    report = json.loads(warm_cli("check", "--scaled-only", *options, "--", *serve).stdout)
    by_bug = {finding["bug"]: finding for finding in report["findings"]}
    assert (report["architecture"], report["model_not_tested"]) == ("LlamaForCausalLM", None)
    assert by_bug["embedding-overwritten"]["effect"] == "corrupts-data"
    assert (by_bug["batch-order"]["ignored"], by_bug["embedding-overwritten"]["ignored"]) == (
        True,
        False,
    )


@pytest.mark.engine
def test_out_of_range_layer_id_and_unknown_bug_name_are_refused(warm_cli):
    finished = warm_cli(
        "check", "--scaled-only", "--vllm", OLD, "--", SMALL_MODEL, *extraction_flag(2, 18, 33, 36)
    )
    assert_refused(finished, "36 does not exist", "0 to 30")
    assert_refused(
        warm_cli("check", "--scaled-only", "--ignore", "padding-writ"), "'padding-write'?"
    )


def test_workaround_that_triggers_another_bug_is_detected(old):
    from ehs_repro.check.remedies import SideEffects
    from ehs_repro.check.workloads import probes_for

    def has_side_effects(*ids):
        given = {
            "enable_chunked_prefill": False,
            "speculative_config": json.loads(extraction_flag(*ids)[1]),
        }

        def run(case):
            job = old.job("eager").model_copy(update={"case": case})
            return old.run_all([job])["eager"]

        probes = probes_for(plan_for(given).cases[-1], None)
        return SideEffects(probes[1:], run).has({"enforce_eager": True})

    assert (has_side_effects(0, 2), has_side_effects(1, 2)) == (True, False)


def test_a_case_with_two_bugs_gets_only_each_bugs_own_flag(old):
    """A busy machine may run out of time for minimizing, which leaves both bugs in one case."""
    from ehs_repro.cases import Case
    from ehs_repro.check.remedies import SideEffects, find_remedy
    from ehs_repro.formats.search_results import Failure
    from ehs_repro.identity import root_findings

    engine = {"async_scheduling": False, "max_model_len": 64, "num_gpu_blocks_override": 6}
    engine |= {"enable_prefix_caching": True, "max_num_batched_tokens": 128, "max_num_seqs": 8}
    engine["compilation_config"] = {"cudagraph_capture_sizes": [4, 32, 48, 64]}
    requests = [{"prompt_len": 48}, {"prompt_len": 32}, {"prompt_len": 3}]
    requests += [{"prompt_len": 63, "arrive_step": 8}]
    requests += [
        {"prompt_len": 63, "arrive_step": 14, "shares_prefix": {"request": 3, "tokens": 63}}
    ]
    case = Case(engine=engine, requests=requests)

    def run(case):
        return old.run_all([old.job("eager").changed(case=case)])["eager"]

    result = run(case)
    # vLLM's request ids decide which blocks are reused here, so they must not be random.
    assert [run(case).findings for _ in range(3)] == [result.findings] * 3
    flags = {
        each.bug: find_remedy(case, Failure(case, each, result, True, 0), run, SideEffects([], run))
        for each in {each.bug: each for each in root_findings(result)}.values()
    }
    assert flags["padding-write"] == ["--enforce-eager"]
    assert flags["cached-rows-missing"] == ["--no-enable-prefix-caching"]


def test_scaled_down_layer_ids_keep_first_last_and_order():
    assert layers.mapped([30, 0, 15, 2], 30, 4) == [4, 0, 2, 1]
    assert layers.mapped([2, 3], 30, 4) == [2, 3]
    assert layers.limit_ids([*range(40)])[-2:] == [22, 39]


def test_tolerance_passes_a_lossy_connector_but_still_catches_shifted_rows(newest, write):
    lossy = write(
        "lossy.py",
        "import torch\nfrom ehs_repro.worker.planting import alter_rows\n"
        "alter_rows(lambda rows: rows.copy_(rows.to(torch.float8_e4m3fn)))",
    )
    assert newest.run("block-reuse", lossy).verdict == "fail"
    assert newest.run("block-reuse", lossy, tolerance=0.1).verdict == "pass"
    assert newest.run("block-reuse", lossy, "shift-rows", tolerance=0.1).verdict == "fail"


def run_check(warm_cli, tmp_path, *arguments):
    """Run `check`, and return its exit status, its answer and its JSON report."""
    finished = warm_cli(
        "check", "--scaled-only", "--time", 0, "--out", tmp_path, "--json", "-", *arguments
    )
    report = json.loads(finished.stdout)
    return finished.returncode, report["answer"], report


@pytest.mark.engine
def test_an_aborted_requests_file_is_a_warning_unless_strict(warm_cli, tmp_path):
    status, answer, report = run_check(warm_cli, tmp_path, "--", "--enforce-eager")
    assert (status, answer, {each["warning"] for each in report["findings"]}) == (0, "safe", {True})
    assert run_check(warm_cli, tmp_path, "--strict", "--", "--enforce-eager")[:2] == (1, "unsafe")


@pytest.mark.engine
def test_unsupported_model_will_not_start_and_the_transformers_backend_is_tried(warm_cli, tmp_path):
    transformers.Glm4MoeConfig(architectures=["Glm4MoeForCausalLM"], head_dim=128).save_pretrained(
        tmp_path
    )
    status, answer, report = run_check(warm_cli, tmp_path, "--", tmp_path, "--enforce-eager")
    assert (status, answer, report["deployed"]) == (2, "will-not-start", False), report["why"]
    assert "With --model-impl transformers it does" in report["why"]


@pytest.mark.engine
def test_failure_that_also_occurs_without_extraction_is_not_a_finding(
    warm_cli, qwen, tmp_path, monkeypatch
):
    from ehs_repro.check import deployment

    def broken(*arguments):
        """Return a case that cannot start, as if the harness had set the model up wrongly."""
        case = original(*arguments)
        return case.changed(engine=case.engine | {"worker_extension_cls": "no.Such"})

    original = deployment.model_deployment
    monkeypatch.setattr(deployment, "model_deployment", broken)
    status, answer, report = run_check(warm_cli, tmp_path, "--", qwen, "--enforce-eager")
    assert (status, answer, report["deployed"]) == (3, "not-tested", False), report["why"]
    assert "even without extraction" in report["why"]


def test_arguments_that_vllm_ignores_are_listed(newest, write):
    from ehs_repro.runner.questions import parse_serve_arguments

    def ignored(*words):
        return parse_serve_arguments(newest.workers, [*map(str, words)], 120).ignored

    config = write("serve.yaml", "max-model-len: 64\n")
    assert "write it as `--config FILE`" in ignored("m", f"--config={config}")[0]
    with pytest.raises(InputError, match="is empty"):
        ignored("m", "--config", write("empty.yaml", ""))


@pytest.mark.parametrize("config", [None, {"eagle_aux_hidden_state_layers": [1]}])
def test_missing_or_misnamed_layer_ids_key_is_refused(config):
    with pytest.raises(InputError, match="has no draft_model_config"):
        plan_for({"speculative_config": {"draft_model_config": {"hf_config": config}}})
