"""Builds and runs the cases in which `check` tests the user's own model, drafter and server.

Each runs once, unlike the random workloads of the search.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..cases import AUTO, Case, Request, SharedPrefix
from ..catalog.drafters import DRAFT_OUTCOMES, requests_for
from ..errors import WillNotStartError
from ..formats.search_results import Failure, SearchStatistics
from ..identity import root_findings
from ..policy import ResultWithExpectation, outcome, with_final_verdict
from ..results import Result
from ..search.hunt import after_replay
from ..session.expectations import accepting_a_refused_model, expected_of_model
from . import layers
from .model import UserModel
from .scale import Plan

RunCase = Callable[[Case], Result]
_SHORT = [Request(prompt_len=5)]
_LONG = 50


def _engine_for_model(plan: Plan, has_block_size: bool) -> dict[str, Any]:
    """Return the scaled-down engine settings for running the user's architecture.

    The cache size is left out, because it depends on the model's layers. vLLM chooses the block
    size, unless `has_block_size` says that the user passed --block-size.
    """
    engine = plan.cases[-1].engine | plan.model_settings
    del engine["num_gpu_blocks_override"]
    return engine if has_block_size else engine | {"block_size": AUTO}


def _block_size(plan: Plan) -> int:
    engine: dict[str, Any] = plan.cases[-1].engine
    return engine["block_size"]


def drafter_case(plan: Plan, fields: dict[str, Any], has_block_size: bool) -> Case:
    """Return a case that runs the user's drafter with the plan's scaled-down engine settings.

    `fields` are the `Case` fields that select the drafter and its target model. `has_block_size` is
    whether the user passed --block-size.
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
    return Case(engine=_engine_for_model(plan, has_block_size), requests=requests, **fields)


def architecture_case(plan: Plan, model: UserModel, depth: int, has_block_size: bool) -> Case:
    """Return a case that runs the user's architecture, scaled down to `depth` layers.

    `has_block_size` is whether the user passed --block-size.
    """
    base = plan.cases[-1]
    longest = min(base.max_model_len - 4, max(_LONG, _block_size(plan) + 6))
    return Case(
        model=str(model.config),
        dtype=plan.dtype,
        depth=layers.min_depth_for(plan.ids, model.depth),
        layers=layers.mapped(plan.ids, model.depth, depth),
        needs=["past-windows"] if longest >= _LONG else [],
        engine=_engine_for_model(plan, has_block_size),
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


def deployment_case(base: Case, parallelism: dict[str, Any]) -> Case:
    """Return `base`, changed to send two requests through `vllm serve` with these parallel sizes.

    With data parallelism, the first request goes to the last rank, and the second goes later to
    rank 0, so that each of them runs while the other ranks are idle. The second is a chat request
    only for a built-in test model, since the user's model has no chat template here.
    """
    longest, last = min(base.max_model_len - 2, 33), parallelism.get("data_parallel_size", 1) - 1
    requests = [
        Request(prompt_len=longest, rank=last),
        Request(prompt_len=min(5, longest), chat=not base.has_architecture, arrive_step=8, rank=0),
    ]
    if base.drafts:
        requests = [each.changed(max_tokens=2) for each in requests]
    return base.changed(via="server", engine=base.engine | parallelism, requests=requests, needs=[])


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
    release: str
    statistics: SearchStatistics
    """Collects the failures, and the results that neither passed nor failed, for the report."""

    def run_case(self, case: Case) -> Result:
        """Run a case, and return its result with the final verdict.

        Each failure that `statistics` does not already hold is confirmed by running the case again,
        and added to it. Raise WillNotStartError if vLLM refuses the case's settings.
        """
        case_result = expect_server_to_start(self.run(case), self.release)
        result = with_final_verdict(case_result)
        if not result.has_verdict:
            self.statistics.others.append(case_result)
        replay = functools.cache(lambda: self.run(case))
        for finding in root_findings(result):
            failure = Failure(case, finding, result, False, self.statistics.seconds)
            if self._is_new(failure):
                failure = after_replay(failure, case, replay())
                if self._is_new(failure):  # Another thread may have added it during the replay.
                    self.statistics.failures.append(failure)
        return result

    def _is_new(self, failure: Failure) -> bool:
        signature = failure.signature
        return not any(old.signature.explains(signature) for old in self.statistics.failures)

    def run_architecture(self, case: Case, depth: int) -> tuple[Case | None, Result]:
        """Run the user's architecture, dropping layer ids 0 and `depth` if they crash the engine.

        Return (the case with the layer ids that worked, the last result). The case is None if no
        ids worked. vLLM captures id 0 (the embedding) and id `depth` (the last layer's output) in
        separate code, and a crash there would hide faults in the other ids. Each set of ids first
        runs with one short prompt, which is the smallest reproduction of most model-specific bugs.
        """
        ends = ((), (depth,), (0,), (0, depth))
        choices = dict.fromkeys(tuple(n for n in case.layers if n not in each) for each in ends)
        for ids in filter(None, choices):
            fewer = case.changed(layers=[*ids])
            result = self.run_case(fewer.changed(requests=_SHORT, needs=[]))
            if not result.has_verdict:
                break
            if has_saved(result):
                result = self.run_case(fewer)
                return fewer if result.has_verdict else None, result
        return None, result


def has_saved(result: Result) -> bool:
    """Return True if the run got far enough to produce output that can be judged.

    That means that vLLM saved hidden states for a request or, in a case with a drafter, that one of
    the checks of the drafts reached a result, whether right or wrong.
    """
    return bool(result.oracles) or any(request.hidden_states_shape for request in result.requests)
