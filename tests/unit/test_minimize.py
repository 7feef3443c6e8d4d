"""The generator and the shrinker, which need no vLLM."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from ehs_repro.cases import Case, Request
from ehs_repro.identity import Signature
from ehs_repro.results import Finding, Result
from ehs_repro.search.generate import engine_configurations
from ehs_repro.search.minimize import join_workloads, minimize_requests


def first_configurations(seed, count):
    return list(itertools.islice(engine_configurations(seed), count))


def validated(case, requests):
    return Case.model_validate(case.model_copy(update={"requests": requests}).model_dump())


def test_the_same_seed_gives_the_same_sequence():
    assert first_configurations(3, 4) == first_configurations(3, 4) != first_configurations(4, 4)


@given(st.integers())
def test_all_that_is_drawn_joins_into_a_valid_case(seed):
    (drawn,) = first_configurations(seed, 1)
    requests = join_workloads([(workload, 20) for workload in drawn.workloads])
    assert len(validated(drawn.case, requests).requests) == sum(map(len, drawn.workloads))


@given(st.integers())
def test_shrinking_keeps_a_case_valid_and_failing(seed):
    (drawn,) = first_configurations(seed, 1)
    start = join_workloads([(workload, 20) for workload in drawn.workloads[:8]])
    needed = sum(request.shares_prefix is not None for request in start[:4])

    def fails(requests):
        if any(request.prompt_len >= drawn.case.max_model_len for request in requests):
            return False
        validated(drawn.case, requests)
        return sum(request.shares_prefix is not None for request in requests) >= needed

    shrunk = minimize_requests(start, fails, lambda: False)
    assert fails(shrunk)
    assert len(shrunk) <= 2 * needed + 1


class EngineWithMemory:
    """Fails on a short prompt, but only right after a long one."""

    last = 0

    def fails(self, length):
        after_long, self.last = self.last > 40, length
        return after_long and length < 10


def test_our_shrinker_keeps_the_earlier_request_that_the_failure_needs():
    def fails(requests):
        fresh = EngineWithMemory()
        return any(fresh.fails(request.prompt_len) for request in requests)

    history = [([Request(prompt_len=length)], 5) for length in (30, 12, 55, 8, 20)]
    long, short = minimize_requests(join_workloads(history), fails, lambda: False)
    assert (long.prompt_len > 40, short.prompt_len, short.arrive_step) == (True, 1, 0)


def test_a_known_bug_explains_no_other_kind_of_damage():
    def signature(kind, *conditions):
        finding = Finding(kind=kind, message="", request=0)
        return Signature.of(finding, Result(case="", verdict="fail", edges=conditions))

    known = signature("missing-rows", "prefix-hit")
    assert known.explains(signature("missing-rows", "prefix-hit", "preemption"))
    assert not known.explains(signature("missing-rows", "preemption"))
    assert not known.explains(signature("nan", "prefix-hit"))
