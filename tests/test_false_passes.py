"""Runs that could wrongly exit 0, or blame vLLM, without the evidence for that verdict."""

import json
from pathlib import Path

import pytest

from ehs_repro.catalog import shipped

from .helpers import OLD, assert_refused, cli

pytestmark = pytest.mark.engine

DISABLE_OBSERVER = """
from ehs_repro.worker import observers
observers.{} = lambda *arguments: None
"""
# A template for a fault that affects only real architectures. It skips the stamped test model,
# whose hidden size is 256.
ON_A_REAL_MODEL = """
import os, pathlib
from ehs_repro.worker.planting import around_save

def corrupt(save, tensors, path):
    configs = (folder / "model/config.json" for folder in pathlib.Path(path).resolve().parents)
    if "Weightless" not in next(filter(os.path.exists, configs)).read_text():
        {}
    save(tensors, path)

around_save(corrupt)
"""
HARNESS_FAULT_ON_A_REAL_MODEL = """
from ehs_repro.worker import observers
observers.CaptureObserver = None
"""


def run(warm_cli, command, *arguments):
    finished = warm_cli(command, "--json", "-", *arguments)
    assert finished.stdout, finished.stderr
    return finished.returncode, json.loads(finished.stdout)


@pytest.fixture(autouse=True)
def run_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("part", ["attach", "watch_races"])
def test_race_case_does_not_pass_without_its_observers(warm_cli, write, part):
    patch = ("--patch", write("blind.py", DISABLE_OBSERVER.format(part)))
    status, report = run(warm_cli, "case", "race-slot-mapping", "--vllm", OLD, *patch)
    assert (status, report["results"][0]["verdict"]) == (3, "error")


def test_stamped_model_raises_on_token_id_minus_one(warm_cli, write):
    case = """
runner = "v1"
drafts = { method = "eagle", tokens = 3 }
requests = [
    { prompt_len = 3, max_tokens = 20 }, { prompt_len = 2, max_tokens = 9 },
    { prompt_len = 2, max_tokens = 20 }, { prompt_len = 1, max_tokens = 20 },
]
[engine]
enforce_eager = true
async_scheduling = true
enable_chunked_prefill = true
max_num_batched_tokens = 8
max_num_seqs = 4
"""
    status, report = run(warm_cli, "case", write("case.toml", case), "--vllm", OLD)
    assert (status, "IndexError" in report["results"][0]["reason"]) == (1, True)


def test_exception_in_the_judge_is_blamed_on_the_harness(warm_cli, write):
    broken = write(
        "broken.py", "from ehs_repro.worker.judge import oracle\noracle.Oracle.judge = 0"
    )
    status, report = run(warm_cli, "case", "eager", "--vllm", OLD, "--patch", broken)
    assert (status, "A fault in the harness" in report["results"][0]["reason"]) == (3, True)


def test_check_refuses_a_model_without_extraction_support(warm_cli, tmp_path):
    import transformers

    transformers.GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained(tmp_path / "gpt2")
    options = ("--time", 0, "--ignore", "capture-absent", "--", "gpt2", "--enforce-eager")
    assert_refused(
        warm_cli("check", "--scaled-only", *options, "--no-enable-chunked-prefill"),
        "does not extract",
    )


def test_check_does_not_pass_for_a_missing_model(warm_cli):
    serve = ("./no/model", "--enforce-eager", "--no-enable-chunked-prefill")
    assert warm_cli("check", "--scaled-only", "--time", 0, "--", *serve).returncode == 3


def test_check_refuses_a_misspelt_connector(warm_cli):
    transfer = {"kv_connector": "ExampleHiddenStateConnector", "kv_role": "kv_producer"}
    serve = ("--enforce-eager", "--kv-transfer-config", json.dumps(transfer))
    assert_refused(
        warm_cli("check", "--scaled-only", "--time", 0, "--", *serve), "ExampleHiddenStateConnector"
    )


def test_an_ignored_bug_does_not_hide_that_the_users_model_saves_no_rows(warm_cli, write, qwen):
    empty = 'tensors["hidden_states"] = tensors["hidden_states"][:0]'
    options = ["--time", 0, "--patch", write("empty.py", ON_A_REAL_MODEL.format(empty))]
    options += ["--ignore", "uncomputed-rows-saved"]
    status, report = run(
        warm_cli, "check", "--scaled-only", *options, "--", qwen, "--enforce-eager"
    )
    kinds = {(each["kind"], each["bug"], each["ignored"]) for each in report["findings"]}
    assert (status, ("missing-rows", None, False) in kinds) == (1, True)
    # The server ran in this directory, and must have left nothing in it.
    assert {path.name for path in Path().iterdir()} == {"empty.py", "ehs-repro-findings"}
    assert {bug for _, bug, is_ignored in kinds if is_ignored} == {"uncomputed-rows-saved"}


def test_ignored_bug_does_not_hide_the_same_exception_on_a_fixed_release(warm_cli, write):
    raising = """
from vllm.v1.core.sched.scheduler import Scheduler
from ehs_repro.worker.planting import rewrite
rewrite(Scheduler, "finish_requests", {"assert RequestStatus.is_finished(": "{}[0]; ("})
"""
    options = ("--time", 0, "--patch", write("raise.py", raising))
    serve = ("--", "--enforce-eager", "--no-enable-chunked-prefill")
    status, report = run(
        warm_cli, "check", "--scaled-only", *options, "--ignore", "abort-before-schedule", *serve
    )
    assert (status, [each["ignored"] for each in report["findings"]]) == (1, [False])
    assert "KeyError" in report["findings"][0]["message"]


def test_harness_fault_on_the_users_model_gives_no_verdict(warm_cli, write, qwen):
    options = ("--time", 0, "--patch", write("broken.py", HARNESS_FAULT_ON_A_REAL_MODEL))
    serve = (qwen, "--enforce-eager", "--no-enable-chunked-prefill")
    status, report = run(warm_cli, "check", "--scaled-only", *options, "--", *serve)
    assert (status, report["findings"]) == (3, [])


def test_models_does_not_exit_0_with_one_pass_and_one_harness_fault(warm_cli, write, monkeypatch):
    from ehs_repro.commands import models

    survey, two = models.survey, ["LlamaForCausalLM", "Qwen3ForCausalLM"]
    monkeypatch.setattr(models, "survey", lambda workers, *_, **__: survey(workers, two, 300))
    fault = """
import sys
from ehs_repro.worker import observers
from ehs_repro.worker.planting import around

@around(observers, "CaptureObserver")
def break_on_qwen(watch, worker):
    return watch() if "vllm.model_executor.models.qwen3" in sys.modules else watch(worker)
"""
    status, report = run(warm_cli, "models", "--patch", write("broken.py", fault))
    assert (status, [each["verdict"] for each in report["results"]]) == (3, ["pass", "error"])


def test_known_failure_does_not_hide_a_harness_fault_in_the_graph_run(warm_cli, write):
    fault = """
from ehs_repro.worker import observers
observers.watch_replays = lambda worker: worker.is_eager or 1 / 0
"""
    options = ("--expect-known", "--patch", write("broken.py", fault))
    assert run(warm_cli, "models", "KimiLinearForCausalLM", *options)[0] == 3


@pytest.mark.sweep
def test_renamed_mixin_is_not_mistaken_for_an_unsupported_final_layer_id(edited_vllm):
    checkout = edited_vllm({"EagleModelMixin": "CaptureMixin"})
    finished = cli("models", "LlamaForCausalLM", "--vllm", checkout, "--json", "-")
    (result,) = json.loads(finished.stdout)["results"]
    assert (finished.returncode, "final-state" in result["reason"]) == (3, True)


def test_hunt_keeps_a_finding_whose_replay_has_no_verdict(warm_cli, write, monkeypatch):
    from ehs_repro.cases import Case, Request
    from ehs_repro.commands import hunt
    from ehs_repro.search import generate

    requests = [Request(prompt_len=5)]
    case = Case(model="Qwen3ForCausalLM", engine={"enforce_eager": True}, requests=requests)
    only = generate.EngineConfiguration(case, [requests])
    monkeypatch.setattr(hunt, "engine_configurations", lambda *_, **__: iter(lambda: only, None))
    once = ON_A_REAL_MODEL.format(
        'tensors["hidden_states"] = 0 * tensors["hidden_states"]; pathlib.Path(MARK).touch()'
    )
    once += f"MARK = {str(write('here', '').with_name('mark'))!r}\nassert not os.path.exists(MARK)"
    status, report = run(warm_cli, "hunt", "--workloads", 1, "--patch", write("once.py", once))
    assert status == 3
    assert [(each["kind"], each["confirmed"]) for each in report["findings"]] == [("zeros", False)]


def test_a_reply_that_names_a_file_which_was_never_written_fails(warm_cli):
    status, report = run(warm_cli, "case", "storage-full", "--vllm", OLD)
    assert (status, report["results"][0]["findings"][0]["kind"]) == (1, "missing-file")


def test_copy_embedding_fix_works_on_a_release_without_all_of_its_models(warm_cli):
    options = ("--vllm", OLD, "--patch", "copy-embedding")
    assert run(warm_cli, "case", "deepseek-embedding", *options)[0] == 0


def test_broken_model_fails_a_shipped_case_but_leaves_a_copy_without_a_verdict(edited_vllm, write):
    checkout = edited_vllm({"tl.maximum(first_pos - reach, 0)": "first_pos + reach"})
    copy = write("copy.toml", shipped.case_files()["sliding-window"].read_text())
    finished = cli("run-all", "sliding-window", copy, "--vllm", checkout, "--json", "-")
    causes = [result["cause"] for result in json.loads(finished.stdout)["results"]]
    assert (finished.returncode, causes) == (1, ["vllm", "reference"])
