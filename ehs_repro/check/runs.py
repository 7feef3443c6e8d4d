"""Builds and runs the cases in which `check` tests the user's own model, drafter and server.

Each runs once, unlike the random workloads of the search.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ..cases import AUTO, Case, Request, SharedPrefix
from ..catalog import records
from ..catalog.drafters import DRAFT_OUTCOMES, requests_for
from ..errors import WillNotStartError
from ..formats.search_results import ClientLimit, Failure, SearchStatistics
from ..identity import root_findings
from ..policy import ResultWithExpectation, outcome, with_final_verdict
from ..reports.console import err
from ..reports.terminal import say
from ..results import Result
from ..search.hunt import after_replay
from ..session.expectations import accepting_a_refused_model, expected_of_model
from . import layers
from .model import UserModel
from .scale import Plan

RunCase = Callable[[Case], Result]
_LONG = 50


def _engine_for_model(plan: Plan) -> dict[str, Any]:
    """Return the scaled-down engine settings for running the user's architecture.

    The cache size is left out, because it depends on the model's layers. vLLM chooses the block
    size, unless the user passed --block-size.
    """
    engine = plan.cases[-1].engine | plan.model_settings
    del engine["num_gpu_blocks_override"]
    return engine if "block_size" in plan.given else engine | {"block_size": AUTO}


def _block_size(plan: Plan) -> int:
    engine: dict[str, Any] = plan.cases[-1].engine
    return engine["block_size"]


def drafter_case(plan: Plan, fields: dict[str, Any]) -> Case:
    """Return a case that runs the user's drafter with the plan's scaled-down engine settings.

    `fields` are the `Case` fields that select the drafter and its target model.
    """
    limit, tokens = plan.cases[-1].max_model_len, fields["drafts"]["tokens"]
    is_long_enough = limit >= _LONG
    needs = DRAFT_OUTCOMES if tokens > 1 else DRAFT_OUTCOMES[:2]
    requests = (
        requests_for(limit, tokens, _block_size(plan))
        if is_long_enough
        else [Request(prompt_len=1, max_tokens=limit)]
    )
    fields = fields | {"needs": needs if is_long_enough else [], "dtype": plan.dtype}
    return Case(engine=_engine_for_model(plan), requests=requests, **fields)


def architecture_case(plan: Plan, model: UserModel, depth: int) -> Case:
    """Return a case that runs the user's architecture, scaled down to `depth` layers."""
    base = plan.cases[-1]
    longest = min(base.max_model_len - 4, max(_LONG, _block_size(plan) + 6))
    return Case(
        model=str(model.config),
        dtype=plan.dtype,
        depth=layers.min_depth_for(plan.ids, model.depth),
        layers=layers.mapped(plan.ids, model.depth, depth),
        needs=["past-windows"] if longest >= _LONG else [],
        engine=_engine_for_model(plan),
        requests=[
            Request(prompt_len=min(5, longest), max_tokens=3, include_output_tokens=True),
            Request(prompt_len=longest),
            Request(
                prompt_len=longest,
                arrive_step=6,
                shares_prefix=SharedPrefix(request=1, tokens=longest),
            ),
        ],
    )


def expect_server_to_start(result: Result, release: str) -> ResultWithExpectation:
    """Pair a result with the expectation that the user's server starts.

    Raise WillNotStartError if the result shows that vLLM refuses the configuration.
    """
    expected = accepting_a_refused_model(expected_of_model(release, result.model))
    if result.skipped and not result.lacks:  # The skip is due to this machine, not to vLLM.
        return ResultWithExpectation(result.changed(**outcome("machine", result.reason)), expected)
    case_result = ResultWithExpectation(result, replace(expected, has_to_start=True))
    if with_final_verdict(case_result).cause == "bad-input":
        raise WillNotStartError(
            result.reason, is_architecture_refused="architecture" in result.lacks
        )
    return case_result


@dataclass
class CheckRunner:
    """Runs cases one at a time for `check`, and adds each new failure to `statistics`."""

    run: RunCase
    replay: RunCase
    """Runs a failed case again, without the control run that has already passed."""
    release: str
    statistics: SearchStatistics
    """Collects the failures, and the results that neither passed nor failed, for the report."""
    client_limits: dict[str, ClientLimit] = field(default_factory=dict)
    """Collects the known bugs that depend only on the request, which are not failures."""

    def run_case(self, case: Case) -> Result:
        """Run a case, and record its result."""
        return self.record(case, self.run(case))

    def record(self, case: Case, first: Result) -> Result:
        """Add the result of a case's first run to the statistics, and return its final verdict.

        Each failure that `statistics` does not already hold is confirmed by running the case again,
        and added to it. Raise WillNotStartError if vLLM refuses the case's settings.
        """
        case_result = expect_server_to_start(first, self.release)
        result = with_final_verdict(case_result)
        if not result.has_verdict:
            self.statistics.others.append(case_result)
        replay = functools.cache(lambda: self.replay(case))
        for finding in root_findings(result):
            failure = Failure(case, finding, result, False, self.statistics.seconds)
            if finding.bug and (bug := records.bug(finding.bug)).client_must_avoid:
                limit = ClientLimit(bug.name, bug.client_must_avoid, bug.summary)
                self.client_limits[bug.name] = limit
            elif self._is_new(failure):
                say(err, f"Found: {finding.message}")
                failure = after_replay(failure, case, replay())
                if self._is_new(failure):  # Another thread may have added it during the replay.
                    self.statistics.failures.append(failure)
        return result

    def _is_new(self, failure: Failure) -> bool:
        signature = failure.signature
        return not any(old.signature.explains(signature) for old in self.statistics.failures)

    def run_architecture(self, case: Case, depth: int) -> tuple[list[int] | None, Result]:
        """Run the user's architecture, dropping layer ids 0 and `depth` if they crash the engine.

        Return (the layer ids that worked or None, the last result). vLLM captures id 0 (the
        embedding) and id `depth` (the last layer's output) in separate code, and a crash there
        would hide faults in the other ids.
        """
        ends = ((), (depth,), (0,), (0, depth))
        choices = dict.fromkeys(tuple(n for n in case.layers if n not in each) for each in ends)
        for ids in filter(None, choices):
            result = self.run_case(case.changed(layers=[*ids]))
            if result.has_verdict and has_saved(result):
                return [*ids], result
            if not result.engine_died:
                break
        return None, result


def has_saved(result: Result) -> bool:
    """Return True if the run got far enough to produce output that can be judged.

    That means that vLLM saved hidden states for a request or, in a case with a drafter, that one of
    the checks of the drafts reached a result, whether right or wrong.
    """
    return bool(result.oracles) or any(request.hidden_states_shape for request in result.requests)
