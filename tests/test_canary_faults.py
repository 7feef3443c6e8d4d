"""`canary` passes no corrupt server, leaves no file unlisted, and always ends with a report."""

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
    """Gives the exit status, and the report with the results by name and what was printed."""

    def run(*options):
        finished = warm_cli("canary", fake.url, *options, "--json", "-")
        report = json.loads(finished.stdout)
        results = {each["case"]: each for each in report["results"]}
        return finished.returncode, report | {"results": results, "said": finished.stderr}

    return run


def foreign(rows, number):
    rows[:] = np.random.default_rng(number).standard_normal(rows.shape)


def from_request(first, fake, **changes):
    fake.before_request = lambda number: number == first and vars(fake).update(changes)


@pytest.mark.parametrize("noise", [0, 0.03, 0.08])
def test_a_noisy_server_passes_and_the_report_says_what_it_could_have_seen(canary, fake, noise):
    """The largest is a quantized MoE's: rows differ by 0.11, and one in a hundred by 0.25."""
    fake.noise, random = noise, np.random.default_rng(1)

    def outliers(rows, number):
        chosen = random.random(len(rows)) < 0.01
        rows[chosen] += 0.25 * random.standard_normal(rows[chosen].shape)

    fake.corrupt = outliers
    status, report = canary()
    assert (status, [*fake.folder.iterdir()]) == (0, []), report["said"]
    assert report["files_compared"] > 110
    rate = report["smallest_detectable_fault_rate"]
    assert (1 - rate) ** report["files_compared"] == pytest.approx(0.05, abs=0.001)
    assert f"one corrupt file in {int(1 / rate)}." in report["said"]


@pytest.mark.parametrize("wrong", [1, 2, 4, 7, 30, 60])
def test_one_foreign_file_fails_wherever_it_comes(canary, fake, wrong):
    fake.corrupt = lambda rows, number: number == wrong and foreign(rows, number)
    assert canary()[0] == 1


def test_corruption_is_not_taken_for_noise_where_it_spoils_every_measurement(canary, fake):
    fake.corrupt = lambda rows, number: number % 4 == 2 and foreign(rows, number)
    assert canary("--only", "crowd")[0] == 1


@pytest.mark.parametrize(("rows_at_the_end", "longer_than"), [(11, 300), (1, 300)])
def test_a_foreign_tail_of_long_files_fails(canary, fake, rows_at_the_end, longer_than):
    fake.corrupt = lambda rows, n: len(rows) > longer_than and foreign(rows[-rows_at_the_end:], n)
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
def test_rows_that_ignore_their_tokens_fail(canary, fake, stale):
    fake.corrupt = STALE[stale]
    status, report = canary("--rounds", 1)
    assert (status, report["results"]["changed-token"]["verdict"]) == (1, "fail")


def seconds_of(text):
    return datetime.fromisoformat(text).timestamp()


def test_after_a_rare_fault_the_whole_run_is_suspect(canary, fake):
    started = time.time()
    fake.corrupt = lambda rows, number: number == 90 and rows[-1].fill(0)
    status, report = canary("--every", 0.6, "--rounds", 40)
    assert (status, report["is_intermittent"], report["rounds"] > 2) == (1, True, True)
    assert seconds_of(report["suspect_since"]) <= started + 0.2
    assert f"--since {report['suspect_since']}`" in report["said"]


def test_after_a_lasting_fault_the_time_since_the_last_good_round_is_suspect(canary, fake):
    fake.corrupt = lambda rows, number: number >= 90 and rows[-1].fill(0)
    status, report = canary("--rounds", 40)
    assert (status, report["is_intermittent"]) == (1, False)
    assert report["suspect_since"] == report["last_good_round"]


def test_files_that_lack_the_requests_id_are_removed_or_listed(canary, fake):
    fake.uses_request_ids = False
    (theirs := fake.folder / "cmpl-theirs-0.safetensors").write_text("theirs")
    status, report = canary()
    assert (status, report["left_behind"], [*fake.folder.iterdir()]) == (0, [], [theirs])


@pytest.mark.parametrize("first_slow", [1, 6])
def test_the_file_of_a_late_reply_is_removed(canary, fake, first_slow):
    from_request(first_slow, fake, reply_delay=0.8)
    status, report = canary("--timeout", 0.4)
    assert (status in (2, 3), report["left_behind"], [*fake.folder.iterdir()]) == (True, [], [])


def test_the_file_of_a_reply_that_never_came_is_listed(canary, fake, monkeypatch):
    monkeypatch.setattr(server, "_SECONDS_FOR_A_LATE_REPLY", 0)
    from_request(6, fake, reply_delay=1)
    (pattern,) = canary("--timeout", 0.4)[1]["left_behind"]
    time.sleep(1)
    assert {path.match(pattern) for path in fake.folder.iterdir()} == {True}


@pytest.mark.parametrize("request_number", [30, 45])
def test_another_model_is_reported_and_gets_a_new_baseline(canary, fake, request_number):
    from_request(request_number, fake, model="second", weights=1)
    status, report = canary("--rounds", 5)
    assert (status, report["model"], report["restarts"]) == (0, "second", 1), report["said"]
    assert "was first on vLLM 0.36.0, and is now second" in report["server_changes"][0]["change"]


@pytest.mark.parametrize(("before", "after", "status"), [(1, 2, 0), (1, 1, 1), (None, None, 3)])
def test_other_rows_under_one_name_pass_only_after_a_restart(canary, fake, before, after, status):
    fake.started_at = before
    from_request(30, fake, weights=1, started_at=after)
    ended, report = canary("--rounds", 5)
    assert (ended, len(report["server_changes"])) == (status, 1), report["said"]


@pytest.mark.parametrize("rounds", [(), ("--every", 0)])
def test_a_request_that_kills_the_engine_fails(canary, fake, rounds):
    fake.stream_status = 500
    status, report = canary(*rounds)
    assert (status, report["results"]["late-arrival"]["findings"][0]["kind"]) == (1, "crash")


def test_an_outage_that_outlasts_the_timeout_has_no_verdict(canary, fake):
    fake.stream_status = 503
    assert canary("--every", 0, "--timeout", 1)[0] == 3


def test_a_refusal_in_mid_run_still_writes_what_was_seen(canary, fake):
    from_request(40, fake, key="another")
    status, report = canary("--rounds", 5)
    verdicts = {name: each["verdict"] for name, each in report["results"].items()}
    assert (status, verdicts["crowd"], verdicts["server"]) == (2, "pass", "error")
    assert [*fake.folder.iterdir()] == []


def test_a_file_with_no_lock_is_awaited_up_to_the_timeout(canary, fake):
    fake.uses_locks = False
    from_request(5, fake, write_delay=0.4)
    assert canary("--only", "late-arrival")[0] == 0
    assert [*fake.folder.iterdir()] == []


def test_every_bug_has_advice_that_is_a_whole_sentence():
    assert [bug.name for bug in records.all_bugs() if " ." in _advice(bug)] == []


def test_only_vllms_key_is_sent(canary, fake, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another-service")
    canary("--only", "chat")
    monkeypatch.setenv("VLLM_API_KEY", "for-this-server")
    canary("--only", "chat")
    assert fake.authorizations == {None, "Bearer for-this-server"}
