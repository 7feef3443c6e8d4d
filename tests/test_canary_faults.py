"""`ehs-repro canary` against a fake server that misbehaves.

The canary must fail a corrupt server, remove or list every file it caused, and always write a
report.
"""

import json
import time
from datetime import datetime

import numpy as np
import pytest

from ehs_repro.canary import monitor, server, storage
from ehs_repro.canary.naming import _advice
from ehs_repro.catalog import records

from .fake_server import fake_server, rows_of


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "_SECONDS_BETWEEN_CALLS", 0.05)
    monkeypatch.setattr(storage, "_SECONDS_FOR_A_LATE_FILE", 0.1)
    with fake_server(tmp_path / "states") as fake:
        yield fake


@pytest.fixture
def canary(warm_cli, fake):
    """A function that runs `canary`, and returns the exit status and the JSON report.

    In the report, "results" is keyed by scenario, and "stderr" holds the command's standard error.
    """

    def run(*options):
        finished = warm_cli("canary", fake.url, *options, "--json", "-")
        report = json.loads(finished.stdout)
        results = {each["case"]: each for each in report["results"]}
        return finished.returncode, report | {"results": results, "stderr": finished.stderr}

    return run


def randomize(rows, number):
    rows[:] = np.random.default_rng(number).standard_normal(rows.shape)


def change_at_request(first, fake, **changes):
    """Change the fake server's fields when request number `first` arrives."""
    fake.before_request = lambda number: number == first and vars(fake).update(changes)


@pytest.mark.parametrize("noise", [0, 0.03, 0.08])
def test_noisy_server_passes_and_the_detectable_fault_rate_is_reported(canary, fake, noise):
    """The highest level imitates a quantized MoE: rows differ by 0.11, and one in 100 by 0.25."""
    fake.noise, random = noise, np.random.default_rng(1)

    def outliers(rows, number):
        chosen = random.random(len(rows)) < 0.01
        rows[chosen] += 0.25 * random.standard_normal(rows[chosen].shape)

    fake.corrupt = outliers
    status, report = canary()
    assert (status, [*fake.folder.iterdir()]) == (0, []), report["stderr"]
    assert report["files_compared"] > 110
    rate = report["smallest_detectable_fault_rate"]
    assert (1 - rate) ** report["files_compared"] == pytest.approx(0.05, abs=0.001)
    assert f"one corrupt file in {int(1 / rate)}." in report["stderr"]


@pytest.mark.parametrize("wrong", [1, 2, 4, 7, 30, 60])
def test_one_corrupt_file_fails_at_any_point_in_the_run(canary, fake, wrong):
    fake.corrupt = lambda rows, number: number == wrong and randomize(rows, number)
    assert canary()[0] == 1


def test_frequent_corruption_is_not_mistaken_for_noise(canary, fake):
    fake.corrupt = lambda rows, number: number % 4 == 2 and randomize(rows, number)
    assert canary("--only", "crowd")[0] == 1


@pytest.mark.parametrize(("rows_at_the_end", "longer_than"), [(11, 300), (1, 300)])
def test_corrupt_last_rows_of_long_files_fail(canary, fake, rows_at_the_end, longer_than):
    fake.corrupt = lambda rows, n: len(rows) > longer_than and randomize(rows[-rows_at_the_end:], n)
    status, report = canary("--only", "long-prompt")
    assert (status, len(report["results"]["long-prompt"]["findings"][0]["rows"])) == (
        1,
        rows_at_the_end,
    )


STALE = {
    "every-column": lambda rows, _: np.copyto(rows, rows_of([1] * len(rows))),
    "last-column": lambda rows, _: np.copyto(rows[:, -1], rows_of([1] * len(rows))[:, -1]),
    "one-row-with-noise": lambda rows, _: np.copyto(rows, rows_of([1]) + 0.01 * rows[::-1]),
    "shifted": lambda rows, _: np.copyto(rows, np.concatenate([rows_of([1]), rows[:-1]])),
}


@pytest.mark.parametrize("stale", STALE)
def test_rows_that_do_not_depend_on_their_tokens_fail(canary, fake, stale):
    fake.corrupt = STALE[stale]
    status, report = canary("--rounds", 1)
    assert (status, report["results"]["changed-token"]["verdict"]) == (1, "fail")


def timestamp(text):
    return datetime.fromisoformat(text).timestamp()


def test_intermittent_fault_makes_the_whole_run_suspect(canary, fake):
    started = time.time()
    fake.corrupt = lambda rows, number: number == 90 and rows[-1].fill(0)
    status, report = canary("--every", 0.6, "--rounds", 40)
    assert (status, report["is_intermittent"], report["rounds"] > 2) == (1, True, True)
    assert timestamp(report["suspect_since"]) <= started + 0.2
    assert f"--since {report['suspect_since']}`" in report["stderr"]


def test_persistent_fault_is_suspect_since_the_last_good_round(canary, fake):
    fake.corrupt = lambda rows, number: number >= 90 and rows[-1].fill(0)
    status, report = canary("--rounds", 40)
    assert (status, report["is_intermittent"]) == (1, False)
    assert report["suspect_since"] == report["last_good_round"]


def test_files_not_named_after_the_request_id_are_removed(canary, fake):
    fake.uses_request_ids = False
    (users_file := fake.folder / "cmpl-theirs-0.safetensors").write_text("theirs")
    status, report = canary()
    assert (status, report["left_behind"], [*fake.folder.iterdir()]) == (0, [], [users_file])


@pytest.mark.parametrize("first_slow", [1, 6])
def test_the_file_of_a_late_reply_is_removed(canary, fake, first_slow):
    change_at_request(first_slow, fake, reply_delay=0.8)
    status, report = canary("--timeout", 0.4)
    assert (status in (2, 3), report["left_behind"], [*fake.folder.iterdir()]) == (True, [], [])


def test_file_of_an_unanswered_request_is_listed_as_left_behind(canary, fake, monkeypatch):
    monkeypatch.setattr(server, "_SECONDS_FOR_A_LATE_REPLY", 0)
    change_at_request(6, fake, reply_delay=1)
    (pattern,) = canary("--timeout", 0.4)[1]["left_behind"]
    time.sleep(1)
    assert {path.match(pattern) for path in fake.folder.iterdir()} == {True}


@pytest.mark.parametrize("request_number", [30, 45])
def test_model_change_is_reported_and_gets_a_new_baseline(canary, fake, request_number):
    change_at_request(request_number, fake, model="second", weights=1)
    status, report = canary("--rounds", 5)
    assert (status, report["model"], report["restarts"]) == (0, "second", 1), report["stderr"]
    assert "was first on vLLM 0.36.0, and is now second" in report["server_changes"][0]["change"]


@pytest.mark.parametrize(("before", "after", "status"), [(1, 2, 0), (1, 1, 1), (None, None, 3)])
def test_changed_rows_under_the_same_model_name_pass_only_after_a_restart(
    canary, fake, before, after, status
):
    fake.started_at = before
    change_at_request(30, fake, weights=1, started_at=after)
    exit_status, report = canary("--rounds", 5)
    assert (exit_status, len(report["server_changes"])) == (status, 1), report["stderr"]


@pytest.mark.parametrize("rounds", [(), ("--every", 0)])
def test_a_request_that_kills_the_engine_fails(canary, fake, rounds):
    fake.stream_status = 500
    status, report = canary(*rounds)
    assert (status, report["results"]["late-arrival"]["findings"][0]["kind"]) == (1, "crash")


def test_an_outage_that_outlasts_the_timeout_has_no_verdict(canary, fake):
    fake.stream_status = 503
    assert canary("--every", 0, "--timeout", 1)[0] == 3


def test_rejected_key_in_mid_run_still_reports_earlier_results(canary, fake):
    change_at_request(40, fake, key="another")
    status, report = canary("--rounds", 5)
    verdicts = {name: each["verdict"] for name, each in report["results"].items()}
    assert (status, verdicts["crowd"], verdicts["server"]) == (2, "pass", "error")
    assert [*fake.folder.iterdir()] == []


def test_file_without_a_lock_is_awaited_until_the_timeout(canary, fake):
    fake.uses_locks = False
    change_at_request(5, fake, write_delay=0.4)
    assert canary("--only", "late-arrival")[0] == 0
    assert [*fake.folder.iterdir()] == []


def test_advice_for_every_bug_is_a_complete_sentence():
    assert [bug.name for bug in records.all_bugs() if " ." in _advice(bug)] == []


def test_only_vllm_api_key_is_sent(canary, fake, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another-service")
    canary("--only", "chat")
    monkeypatch.setenv("VLLM_API_KEY", "for-this-server")
    canary("--only", "chat")
    assert fake.authorizations == {None, "Bearer for-this-server"}
