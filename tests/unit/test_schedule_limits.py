"""Tests the checks of the scheduler's limits and of stop reasons, on events written by hand."""

import pytest

from ehs_repro.cases import Case, Request, Sampling
from ehs_repro.formats import events
from ehs_repro.worker.judge.stopping import check_stop
from ehs_repro.worker.judge.timeline import follow

LIMITS = {
    "max_num_seqs": 2,
    "max_num_scheduled_tokens": 23,
    "max_num_batched_tokens": 25,
    "long_prefill_token_threshold": 20,
    "enable_chunked_prefill": True,
    "drafting_slots": 1,
}
CHUNK = {"request": "r0", "start": 0, "end": 20, "tokens": 30, "blocks": [[1, 2]]}
DECODE = {"request": "r1", "start": 42, "end": 45, "tokens": 43, "drafts": 2, "blocks": [[0, 3, 4]]}
EARLIER_DECODE = DECODE | {"start": 41, "end": 42, "tokens": 42, "drafts": None}


def problems(limits=(), decode=(), max_model_len=64, **scheduled):
    """Judge a batch that exactly meets every limit, after making these changes to it."""
    case = Case(requests=[Request(prompt_len=30), Request(prompt_len=30, max_tokens=20)])
    built = events.SchedulerBuilt(
        groups=[events.CacheGroup(block_size=16, window=16)],
        block_size=16,
        num_blocks=9,
        max_model_len=max_model_len,
        lookahead=3,
        limits=LIMITS | dict(limits),
    )
    run = follow(
        case,
        [
            built,
            events.RunnerBuilt(runner="v2", table_columns=[4]),
            *(events.Added(request=f"r{at}", index=at, prompt=[1 + at] * 30) for at in (0, 1)),
            events.Scheduled(batch=0, spans=[EARLIER_DECODE]),
            events.Scheduled(batch=1, spans=[CHUNK, DECODE | dict(decode)], **scheduled),
        ],
    )
    return [each.message for each in run.findings if each.kind == "bad-schedule"]


def test_a_batch_that_exactly_meets_every_limit_passes():
    assert problems() == problems(max_model_len=46) == []


@pytest.mark.parametrize("name", [name for name in LIMITS if name.startswith(("max", "long"))])
def test_a_batch_one_past_a_limit_is_reported(name):
    (message,) = problems({name: LIMITS[name] - 1})
    assert f"{name} is {LIMITS[name] - 1}" in message


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"limits": {"enable_chunked_prefill": False}}, "chunked prefill is off"),
        ({"max_model_len": 45}, "no room to sample"),
        ({"decode": {"drafts": None}}, "3 tokens scheduled, with no list of drafts"),
        ({"decode": {"drafts": 3}}, "a list of 3 drafts"),
        ({"decode": {"end": 43, "drafts": 0}}, "a list of 0 drafts"),
        ({"decode": {"start": 43, "end": 46, "tokens": 44}}, "48 cache slots, but needs 49"),
        ({"decode": {"blocks": [[5, 3, 4]]}}, "left its sliding window"),
        ({"decode": {"blocks": [[0, 3, 0]]}}, "has lost a block that the token at position 42"),
        ({"preempted_with_images": ["r0"]}, "keeps its images"),
        ({"wrongly_hashed": ["r1"]}, "request 1 has other block hashes"),
    ],
)
def test_a_fault_in_one_request_is_reported(change, text):
    (message,) = problems(**change)
    assert text in message


@pytest.mark.parametrize(
    ("tokens", "finish_reason", "stop_reason", "problem"),
    [
        ([1, 7], "stop", 7, None),
        ([1, 2, 3], "length", None, None),
        ([1, 2, 7], "length", None, None),
        ([1, 2, 7], "stop", 7, None),
        ([1, 7, 3], "length", None, "kept generating after the stop token 7"),
        ([1, 7], "length", None, "finish_reason is 'length', but should be 'stop'"),
        ([1, 2, 3], "stop", None, "finish_reason is 'stop', but should be 'length'"),
        ([1, 7], "stop", None, "stop_reason is None, but should be 7"),
    ],
)
def test_a_request_must_end_at_its_stop_token_and_say_why(
    tokens, finish_reason, stop_reason, problem
):
    request = Request(prompt_len=1, max_tokens=3, sampling=Sampling(stop_token_at=1))
    reasons = {"finish_reason": finish_reason, "stop_reason": stop_reason}
    run = follow(
        Case(model="LlamaForCausalLM", requests=[request]),
        [
            events.Added(request="r0", index=0, prompt=[1], stop_token=7),
            events.Answered(request="r0", tokens=tokens, **reasons),
        ],
    )
    check_stop(run, run.requests[0], 128)
    assert [problem in each.message for each in run.findings] == [True] * bool(problem)


@pytest.mark.parametrize(
    ("samplings", "text"),
    [
        ([{"eos_token_at": 0}, {"eos_token_at": 1}], "only one request"),
        ([{"eos_token_at": 0, "stop_token_at": 1}], "both stop_token_at and eos_token_at"),
        ([{"eos_token_at": 3}], "needs 4 output tokens"),
    ],
)
def test_an_impossible_eos_token_is_refused(samplings, text):
    requests = [{"prompt_len": 1, "max_tokens": 3, "sampling": each} for each in samplings]
    with pytest.raises(ValueError, match=text):
        Case(model="LlamaForCausalLM", requests=requests)
