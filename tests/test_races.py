"""The stream race checker, on real vLLM with one synchronization removed at a time."""

import json
from pathlib import Path

import pytest

from ehs_repro.catalog import records, shipped
from ehs_repro.catalog.loading import load_case

from .helpers import SCRIPTS, cli, stable

CONNECTOR = "example_hidden_states_connector.py"
# For each removed wait, the phrases that the finding must contain.
WAITS = {
    "skip-stream-wait": ("extract_hidden_states.py", CONNECTOR),
    "skip-writer-wait": ("the host's read", CONNECTOR),
    "ready-record": ("extract_hidden_states.py", CONNECTOR),
    "done-record": ("the host's read", CONNECTOR),
    "done-query": ("write at vllm/model_executor/models/extract_hidden_states.py", CONNECTOR),
    "done-answer": ("write at vllm/model_executor/models/extract_hidden_states.py", CONNECTOR),
    "output-wait": ("the host's read", "async_utils.py"),
    "output-stream": ("read at vllm/v1/worker/gpu/async_utils.py", "'s write"),
    "one-buffer": ("the host's write", "buffer_utils.py"),
}


@pytest.fixture
def patch_without(write):
    def patch(wait):
        text = f"WAIT = {wait!r}\n" + (SCRIPTS / "missing_waits.py").read_text()
        return wait if wait in shipped.patch_files() else write(f"{wait}.py", text)

    return patch


def races_of(result):
    return [finding for finding in result.findings if finding.kind == "stream-race"]


@pytest.mark.parametrize("wait", WAITS)
def test_each_missing_wait_is_found(newest, patch_without, wait):
    result = newest.run("race-arrivals", patch_without(wait))
    messages = [race.message for race in races_of(result)]
    assert any(all(part in each for part in WAITS[wait]) for each in messages), result.reason


@pytest.mark.parametrize("wait", [None, "skip-stream-wait", "output-wait", "one-buffer"])
def test_missing_wait_is_found_with_tensor_parallelism(newest, write, patch_without, wait):
    text = (shipped.CASES / "race-arrivals.toml").read_text() + "tensor_parallel_size = 2\n"
    result = newest.run(write("two.toml", text), *[patch_without(wait)] if wait else [])
    assert result.verdict == ("fail" if wait else "pass"), result.reason
    assert all(race.other_order == "not-played" for race in races_of(result))
    assert (0 in {race.rank for race in races_of(result)}) == bool(wait)


def test_missing_wait_is_found_with_data_parallelism(newest):
    job = newest.job("data-rank-padding", "skip-writer-wait")
    job.case.races = True
    assert {race.rank for race in races_of(*newest.run_all([job]).values())} == {0, 1}


def test_without_the_checker_the_same_fault_passes(newest):
    job = newest.job("race-arrivals", "skip-stream-wait")
    job.case.races = False
    assert newest.run_all([job])["race-arrivals"].verdict == "pass"


def test_replaying_a_race_in_the_other_order_reports_the_changed_rows(old):
    (race,) = old.run("race-slot-mapping").findings
    assert (race.other_order, race.request, race.rows) == ("harmful", 0, list(range(8)))


@pytest.mark.parametrize("name", ["race-slot-mapping", "race-reused-block", "race-async-buffers"])
def test_old_release_races_disappear_with_their_fixes(old, name):
    result = old.run(name, records.bug(load_case(name).case.bugs[0].name).fix)
    assert result.verdict == "pass", result.reason


DRAFTING_WITH_REUSED_SLOTS = """
model = "LlamaForCausalLM"
runner = "v2"
races = true
drafts = { method = "eagle3", tokens = 2, settings = { draft_sample_method = "probabilistic" } }
engine = { async_scheduling = true, enforce_eager = true, max_num_seqs = 4 }
""" + "".join(f"[[requests]]\nprompt_len = 6\nmax_tokens = {n}\n" for n in (24, 1, 1, *[1, 2] * 8))


@pytest.mark.parametrize("changes_a_running_request", [False, True])
@pytest.mark.sweep
def test_a_late_drafter_changes_drafts_only_if_a_running_requests_settings_change(
    newest, write, changes_a_running_request
):
    """vLLM never changes those settings, which is why `draft-settings-rewritten` is withdrawn."""
    text = (SCRIPTS / "sampled_outputs.py").read_text()
    patch = write("sampled.py", text.replace("= False", f"= {changes_a_running_request}", 1))
    case = write("drafting.toml", DRAFTING_WITH_REUSED_SLOTS)
    jobs = [newest.job(case, patch, late_stream=stream) for stream in (None, 2)]
    jobs[1].name = "late"
    newest.run_all(jobs)
    in_order, late = (json.loads(Path(job.directory, "sampled.json").read_text()) for job in jobs)
    assert (len(in_order["tokens"]), in_order != late) == (19, changes_a_running_request)


def test_concurrent_runs_give_the_same_findings(old):
    jobs = [old.job("race-async-buffers").model_copy(update={"name": str(n)}) for n in range(6)]
    first, *others = (stable(result)["findings"] for result in old.run_all(jobs, 4).values())
    assert (len(first), others) == (3, [first] * 5)


@pytest.mark.engine
def test_exec_races_reports_exactly_the_racing_lines():
    finished = cli("exec", "--races", "--", script := SCRIPTS / "stream_orders.py")
    lines = script.read_text().splitlines()
    racing = {number for number, line in enumerate(lines, 1) if line.endswith("# races")}
    reported = [line for line in finished.stderr.splitlines() if line.startswith("stream-race")]
    assert finished.returncode == 1, finished.stderr
    assert {int(line.partition(".py:")[2].split()[0]) for line in reported} == racing, (
        finished.stderr
    )
