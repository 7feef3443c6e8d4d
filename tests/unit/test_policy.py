"""How causes and recorded expectations determine verdicts and exit statuses."""

from dataclasses import replace
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehs_repro.catalog import records
from ehs_repro.catalog.loading import load_architecture, load_case
from ehs_repro.identity import with_bug_names
from ehs_repro.installations import NEWEST_TESTED
from ehs_repro.policy import Expected, ResultWithExpectation, decide, outcome
from ehs_repro.results import Cause, Finding, Gap, RequestResult, Result
from ehs_repro.session.expectations import expected_of

from ..helpers import OLD

PADDING = Finding(kind="zeros", cause="padding-write", rows=[63], message="padding")
HARNESS_SIDE_CAUSES = ["harness", "no-evidence", "patch", "machine"]
NO_EXPECTATIONS = Expected(NEWEST_TESTED)


def result(cause, *findings, **fields):
    served = [RequestResult(request_index=0, prompt_len=1)]
    fields = {"findings": [*findings], "requests": served} | fields
    return Result(case="case", **outcome(cause, "why") | fields)


def status(*results, expected=NO_EXPECTATIONS):
    return decide(ResultWithExpectation(each, expected) for each in results).status


@pytest.mark.parametrize(
    ("causes", "exit_status"),
    [
        ([None], 0),
        ([None, "not-applicable"], 0),
        ([None, "vllm", "harness"], 1),
        (["not-applicable", "not-applicable"], 2),
        (["vllm", "bad-input"], 2),
        ([None, "virtual-gpu"], 3),
    ],
)
def test_exit_status(causes, exit_status):
    assert status(*map(result, causes)) == exit_status


@given(
    st.lists(st.sampled_from([None, *get_args(Cause)])),
    st.sampled_from(HARNESS_SIDE_CAUSES),
    st.tuples(*[st.booleans()] * 4),
)
def test_harness_side_error_never_exits_0_whatever_is_expected(others, cause, flags):
    expected = Expected(OLD, [], records.all_bugs(), ["padding-write"], *flags)
    assert status(result(cause), *map(result, others), expected=expected) != 0
    assert status(result(cause), expected=expected) == 3


@pytest.mark.parametrize(
    ("actual", "release", "exit_status"),
    [
        (result("vllm", PADDING), OLD, 0),
        (result("vllm", PADDING), NEWEST_TESTED, 1),
        (result("vllm", Finding(kind="crash", message="crash")), OLD, 1),
        (result("vllm", PADDING, Finding(kind="nan", rows=[2], message="nan")), OLD, 1),
        (result(None), OLD, 1),
        (result("not-applicable"), OLD, 1),
        (result("harness"), OLD, 3),
        (result("vllm", PADDING, gaps=[Gap(cause="harness", reason="In graphs")]), OLD, 3),
    ],
)
def test_only_the_recorded_symptom_on_a_recorded_release_is_accepted(actual, release, exit_status):
    expected = expected_of(load_case("graph-current"), release, expect_known=True)
    assert status(actual, expected=expected) == exit_status


def test_a_skip_has_to_be_recorded():
    skipped = [result(None), result("not-applicable", lacks=["extraction"])]
    assert status(*skipped, expected=Expected(OLD, unsupported_features=["extraction"])) == 0
    assert status(*skipped, expected=Expected(OLD, unsupported_features=["runner-v1"])) == 3


@pytest.mark.parametrize(
    ("architecture", "cause", "exit_status"),
    [
        ("LlamaForCausalLM", "reference", 3),
        ("LlamaForCausalLM", "virtual-gpu", 3),
        ("LlamaForCausalLM", "no-config", 0),
        ("NeverJudgedForCausalLM", "virtual-gpu", 0),
        ("NeverJudgedForCausalLM", "harness", 3),
    ],
)
def test_models_sweep_exits_3_if_an_architecture_loses_its_recorded_verdict(
    architecture, cause, exit_status
):
    file = replace(load_architecture(architecture), is_swept=True)
    for release in (NEWEST_TESTED, "9.0.0"):
        expected = expected_of(file, release, expect_known=False)
        assert status(result(None), result(cause), expected=expected) == exit_status


CONNECTOR = "vllm/distributed/kv_transfer/kv_connector/v1/example_hidden_states_connector.py:9"
ABORT = Finding(
    kind="exception",
    message="",
    error="KeyError",
    source=CONNECTOR,
    function="request_finished",
    edges=["abort-queued"],
)


@pytest.mark.parametrize(
    ("release", "change", "exit_status"),
    [
        ("0.30.0", {}, 0),
        ("0.35.0", {}, 1),
        ("0.30.0", {"source": "vllm/v1/core/sched/scheduler.py:9"}, 1),
        ("0.30.0", {"error": "IndexError"}, 1),
        ("0.30.0", {"edges": []}, 1),
    ],
)
def test_a_record_matches_by_release_source_and_symptom(release, change, exit_status):
    actual = result("vllm", ABORT.model_copy(update=change))
    named = with_bug_names(actual, records.all_bugs(), release)
    expected = Expected(release, ignored=["abort-before-schedule"])
    assert status(named, expected=expected) == exit_status


def test_an_ignored_bug_does_not_excuse_an_engine_that_never_started():
    actual = result("vllm", PADDING.model_copy(update={"bug": "padding-write"}), requests=[])
    assert status(actual, expected=Expected(OLD, ignored=["padding-write"])) == 1


@pytest.mark.parametrize("kind", ["exception", "crash", "hang"])
def test_exception_crash_and_hang_count_as_engine_death(kind):
    assert Result(case="a", verdict="fail", findings=[Finding(kind=kind, message="")]).engine_died
