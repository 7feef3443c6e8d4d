"""Multi-rank engines and the API server: deadlocks, listening sockets, cleanup and `--issue`."""

import re
import signal
from pathlib import Path

import psutil
import pytest

from ehs_repro.catalog import shipped
from ehs_repro.runner.workers import Workers

from .conftest import Vllm
from .helpers import SECRET, SMALL_CASE, assert_no_secret, cli, is_running, start_cli, wait_for

DEADLOCK = """
import torch.distributed
from vllm.distributed import get_tp_group
from ehs_repro.worker.planting import alter_rows

def meet_alone(rows):
    if (rows[:, 0, :2] > 1).any() and get_tp_group().rank_in_group == 1:
        get_tp_group().all_reduce(rows)

alter_rows(meet_alone)
"""
RAISES_ON_RANK_1 = """
from vllm.v1.worker.gpu_worker import Worker
from ehs_repro.worker.planting import around

around(Worker, "execute_model")(lambda run, own, *args: typo if own.rank else run(own, *args))
"""
HIDES_RANK_1 = """
from vllm.v1.worker.gpu_worker import Worker
from ehs_repro.worker.planting import around

unobserved = Worker.compile_or_warm_up_model

@around(Worker, "load_model")
def hide(load, worker, *args, **kwargs):
    if worker.rank:
        worker.compile_or_warm_up_model = lambda: unobserved(worker)
    return load(worker, *args, **kwargs)
"""
TWO_RANKS = SMALL_CASE.replace("[engine]", "[engine]\ntensor_parallel_size = 2")
ENDLESS_CASE = """
via = "server"
requests = [{ prompt_len = 5, max_tokens = 30000 }]
[engine]
enforce_eager = true
tensor_parallel_size = 2
data_parallel_size = 2
"""


def test_a_deadlock_is_reported_with_each_ranks_stack(newest, write):
    result = newest.run(write("case.toml", TWO_RANKS), write("alone.py", DEADLOCK))
    (finding,) = result.findings
    assert (finding.kind, [*finding.stacks]) == ("hang", ["0", "1"]), result.reason
    assert any("in meet_alone" in frame for frame in finding.stacks["1"])
    assert not any("in meet_alone" in frame for frame in finding.stacks["0"])


def test_exception_in_a_patch_on_another_rank_is_blamed_on_the_patch(newest, write):
    result = newest.run(write("case.toml", TWO_RANKS), write("typo.py", RAISES_ON_RANK_1))
    assert (result.verdict, "A fault in a patch" in result.reason) == ("error", True), result.reason


def test_a_rank_without_observers_gives_no_verdict(newest, write):
    result = newest.run(write("case.toml", TWO_RANKS), write("hide.py", HIDES_RANK_1))
    assert (result.verdict, "only 1 of vLLM's 2 ranks" in result.reason) == ("error", True)


@pytest.mark.sweep
def test_spawned_ranks_get_the_observers_and_the_patches(newest, write, tmp_path):
    case = write("case.toml", TWO_RANKS)
    variables = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with Workers(newest.workers.installation, tmp_path, variables=variables) as workers:
        right, wrong = Vllm(workers).run(case), Vllm(workers).run(case, "shift-rows")
    assert (right.verdict, "tensor-ranks" in right.edges) == ("pass", True), right.reason
    assert (wrong.verdict, bool(wrong.requests[0].mismatch_rows)) == ("fail", True), wrong.reason


def test_refused_pipeline_parallelism_is_bad_input_unless_expected(newest, write):
    text = (shipped.CASES / "pipeline-stages.toml").read_text()
    result = newest.run(write("case.toml", text.replace('expect_refusal = "pipeline"', "")))
    assert result.refused_keys == ["pipeline_parallel_size"]


def test_pipeline_parallelism_runs_without_extraction(newest, write):
    case = 'model = "Qwen3ForCausalLM"\nlayers = []\n' + SMALL_CASE + "max_tokens = 3\n"
    result = newest.run(
        write("case.toml", case.replace("[engine]", "[engine]\npipeline_parallel_size = 2"))
    )
    assert result.verdict == "pass", result.reason


def test_full_or_forbidden_storage_is_reported(newest):
    assert [each.bug for each in newest.run("storage-full").findings] == ["unwritten-file-named"]
    assert "the engine stops" in newest.run("storage-forbidden").notes[0]


@pytest.mark.engine
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.sweep
def test_a_server_with_four_ranks_stays_on_loopback_and_leaves_nothing(write, tmp_path, ending):
    shared_memory = set(Path("/dev/shm").iterdir())
    with start_cli("case", write("case.toml", ENDLESS_CASE), "--work-dir", tmp_path) as run:
        wait_for(
            lambda: any(b"cache-written" in f.read_bytes() for f in tmp_path.rglob("events.jsonl"))
        )
        processes = psutil.Process(run.pid).children(recursive=True)
        listening = {
            each.laddr.ip
            for process in processes
            for each in process.net_connections()
            if each.status == "LISTEN"
        }
        mapped = {Path(each.path) for process in processes for each in process.memory_maps()}
        run.send_signal(ending)
        run.communicate(timeout=60)
    assert (len(processes) > 6, listening) == (True, {"127.0.0.1"})
    wait_for(lambda: not any(is_running(process.pid) for process in processes), 20)
    assert mapped & set(Path("/dev/shm").iterdir()) - shared_memory == set()


@pytest.mark.engine
@pytest.mark.sweep
def test_issue_report_has_a_reproducing_script_a_fix_and_no_secret(tmp_path):
    secrets = ("--env", f"HF_TOKEN={SECRET}", "--set", f'hf_token="{SECRET}"')
    finished = cli("case", "abort-mid-prefill", "--issue", *secrets, "--work-dir", tmp_path)
    assert_no_secret(finished, tmp_path)
    report = finished.stdout
    assert "HF_TOKEN=HIDDEN" in report
    assert re.findall("^#### (.*)", report, re.MULTILINE) == [
        "Symptom",
        "Cause",
        "Releases",
        "To reproduce",
        "Fix",
    ]
    script = report.partition("```python\n")[2].partition("```")[0]
    assert "ehs_repro" not in script
    assert "16 rows were saved for 60 tokens" in report
    assert "it printed: WRONG" in report
    assert "With the diff below applied, the script passes." in report
    assert "```diff\n--- a/vllm/distributed/kv_transfer/" in report


def test_dummy_batch_is_not_mistaken_for_a_requests_recurrent_state(newest, write):
    text = """
model = "hybrid"
requests = [{ prompt_len = 2 }]
engine = { data_parallel_size = 2, async_scheduling = true, enforce_eager = true }
"""
    result = newest.run(write("case.toml", text))
    assert (result.verdict, "dummy-batch" in result.edges) == ("pass", True), result.reason


def test_request_that_reaches_max_model_len_is_not_refused_by_the_server(newest, write):
    text = """
via = "server"
requests = [{ prompt_len = 32, max_tokens = 2 }]
engine = { max_model_len = 33, enforce_eager = true }
"""
    result = newest.run(write("case.toml", text))
    assert (result.verdict, result.requests[0].generated_tokens) == ("pass", 1), result.reason
