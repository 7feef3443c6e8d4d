"""The runs that `check` makes once each: the user's architecture, and their deployment."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..cases import Case, Request, SharedPrefix
from ..catalog.drafters import EVERY_OUTCOME, requests_for
from ..errors import WillNotStartError
from ..formats.search_results import Failure, Tally
from ..identity import root_findings
from ..policy import Tried, judged, outcome
from ..results import Result
from ..search.hunt import after_replay
from ..session.expectations import accepting_a_refused_model, expected_of_model
from . import layers
from .model import UserModel
from .scale import Plan

RunCase = Callable[[Case], Result]
_SHORT = [Request(prompt_len=5)]
_LONG = 50


def _engine_of_the_model(plan: Plan, has_block_size: bool) -> dict[str, Any]:
    """Its own layers decide the size of its cache."""
    left_to_it = ["num_gpu_blocks_override", *([] if has_block_size else ["block_size"])]
    engine = plan.cases[-1].engine
    return {key: engine[key] for key in engine if key not in left_to_it} | plan.of_the_model


def drafter_case(plan: Plan, fields: dict[str, Any], has_block_size: bool) -> Case:
    limit, tokens = plan.cases[-1].max_model_len, fields["drafts"]["tokens"]
    is_roomy = limit >= _LONG
    needs = EVERY_OUTCOME if tokens > 1 else EVERY_OUTCOME[:2]
    requests = (
        requests_for(limit, tokens) if is_roomy else [Request(prompt_len=1, max_tokens=limit)]
    )
    fields = fields | {"needs": needs if is_roomy else []}
    return Case(engine=_engine_of_the_model(plan, has_block_size), requests=requests, **fields)


def architecture_case(plan: Plan, model: UserModel, depth: int, has_block_size: bool) -> Case:
    """`depth` is the model's once it is shrunk."""
    base = plan.cases[-1]
    longest = min(base.max_model_len - 4, _LONG)
    return Case(
        model=str(model.config),
        depth=layers.depth_for(plan.ids, model.depth),
        layers=layers.mapped(plan.ids, model.depth, depth),
        needs=["past-windows"] if longest == _LONG else [],
        engine=_engine_of_the_model(plan, has_block_size),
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
    """Each data rank gets a request while the others idle. Only our own model has a template."""
    longest, last = min(base.max_model_len - 2, 33), parallelism.get("data_parallel_size", 1) - 1
    requests = [
        Request(prompt_len=longest, rank=last),
        Request(prompt_len=min(5, longest), chat=not base.has_architecture, arrive_step=8, rank=0),
    ]
    if base.drafts:
        requests = [each.changed(max_tokens=2) for each in requests]
    return base.changed(via="server", engine=base.engine | parallelism, requests=requests, needs=[])


def as_the_users_server(result: Result, release: str) -> Tried:
    """The result with what is expected of a server. Raises if that would not start."""
    expected = accepting_a_refused_model(expected_of_model(release, result.model))
    if result.skipped and not result.lacks:  # It is this machine that lacks.
        return Tried(result.changed(**outcome("machine", result.reason)), expected)
    tried = Tried(result, replace(expected, has_to_start=True))
    if judged(tried).cause == "bad-input":
        raise WillNotStartError(result.reason, is_of_the_class="architecture" in result.lacks)
    return tried


@dataclass
class Trials:
    run: RunCase
    release: str
    tally: Tally
    """That of the search, to which they add."""

    def try_case(self, case: Case) -> Result:
        """Its result, with its verdict. What the search has shown already is not kept again."""
        tried = as_the_users_server(self.run(case), self.release)
        result = judged(tried)
        if not result.has_verdict:
            self.tally.others.append(tried)
        replay = functools.cache(lambda: self.run(case))
        for finding in root_findings(result):
            failure = Failure(case, finding, result, False, self.tally.seconds)
            if self._is_new(failure):
                failure = after_replay(failure, case, replay())
                if self._is_new(failure):  # A trial beside this one may have been sooner.
                    self.tally.failures.append(failure)
        return result

    def _is_new(self, failure: Failure) -> bool:
        signature = failure.signature
        return not any(old.signature.explains(signature) for old in self.tally.failures)

    def try_architecture(self, case: Case, depth: int) -> tuple[Case | None, Result]:
        """The case with the ids that leave its engine running, if any do, and the last result.

        One short prompt comes first, which is the smallest case for most of a model's own bugs.
        Ids 0 and N have code of their own, and a crash there would hide what the others save.
        """
        ends = [{*case.layers} & left_out for left_out in (set(), {depth}, {0}, {0, depth})]
        choices = dict.fromkeys(tuple(n for n in case.layers if n not in each) for each in ends)
        for ids in filter(None, choices):
            fewer = case.changed(layers=[*ids])
            result = self.try_case(fewer.changed(requests=_SHORT, needs=[]))
            if not result.has_verdict:
                break
            if has_saved(result):
                result = self.try_case(fewer)
                return fewer if result.has_verdict else None, result
        return None, result


def has_saved(result: Result) -> bool:
    """Whether the engine got as far as a file, or with a real drafter as far as an answer."""
    return bool(result.oracles) or any(request.hidden_states_shape for request in result.requests)
