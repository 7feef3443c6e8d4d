"""Generating workloads for `hunt`, minimizing failing ones, and recognising duplicate failures."""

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
def test_generated_workloads_join_into_a_valid_case(seed):
    (configuration,) = first_configurations(seed, 1)
    requests = join_workloads([(workload, 20) for workload in configuration.workloads])
    assert len(validated(configuration.case, requests).requests) == sum(
        map(len, configuration.workloads)
    )


@given(st.integers())
def test_minimizing_keeps_a_case_valid_and_failing(seed):
    (configuration,) = first_configurations(seed, 1)
    start = join_workloads([(workload, 20) for workload in configuration.workloads[:8]])
    needed = sum(request.shares_prefix is not None for request in start[:4])

    def fails(requests):
        if any(request.prompt_len >= configuration.case.max_model_len for request in requests):
            return False
        validated(configuration.case, requests)
        return sum(request.shares_prefix is not None for request in requests) >= needed

    minimized = minimize_requests(start, fails, lambda: False)
    assert fails(minimized)
    assert len(minimized) <= 2 * needed + 1


class EngineWithMemory:
    """A fake engine that fails on a short prompt, but only directly after a long one."""

    last = 0

    def fails(self, length):
        after_long, self.last = self.last > 40, length
        return after_long and length < 10


def test_minimizing_keeps_an_earlier_request_that_the_failure_needs():
    def fails(requests):
        fresh = EngineWithMemory()
        return any(fresh.fails(request.prompt_len) for request in requests)

    history = [([Request(prompt_len=length)], 5) for length in (30, 12, 55, 8, 20)]
    long, short = minimize_requests(join_workloads(history), fails, lambda: False)
    assert (long.prompt_len > 40, short.prompt_len, short.arrive_step) == (True, 1, 0)


def test_duplicate_failure_needs_the_same_kind_and_conditions():
    def signature(kind, *conditions):
        finding = Finding(kind=kind, message="", request=0)
        return Signature.of(finding, Result(case="", verdict="fail", edges=conditions))

    known = signature("missing-rows", "prefix-hit")
    assert known.explains(signature("missing-rows", "prefix-hit", "preemption"))
    assert not known.explains(signature("missing-rows", "preemption"))
    assert not known.explains(signature("nan", "prefix-hit"))
