"""The runs that `check` makes once each: the user's architecture, and their deployment."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ...cases import Case, Request, SharedPrefix
from ...errors import InputError
from ...formats.search_results import Bug
from ...results import Result
from ..hunt.bugs import root_findings, same_kind
from . import layers
from .model import UserModel
from .scale import Plan

RunCase = Callable[[Case], Result]
_SHORT = [Request(prompt_len=5)]


def architecture_case(plan: Plan, model: UserModel, depth: int, has_block_size: bool) -> Case:
    """`depth` is the model's once it is shrunk. Its own layers decide the size of its cache."""
    base = plan.cases[-1]
    left_to_it = ("num_gpu_blocks_override", *["block_size"] * (not has_block_size))
    longest = min(base.max_model_len - 4, 50)
    return Case(
        model=str(model.config),
        depth=layers.depth_for(plan.ids, model.depth),
        layers=layers.mapped(plan.ids, model.depth, depth),
        engine={key: value for key, value in base.engine.items() if key not in left_to_it},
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
    """Each data rank gets a request while the others idle."""
    longest, last = min(base.max_model_len - 2, 33), parallelism.get("data_parallel_size", 1) - 1
    requests = [
        Request(prompt_len=longest, rank=last),
        Request(prompt_len=min(5, longest), chat=True, arrive_step=8, rank=0),
    ]
    return base.changed(via="server", engine=base.engine | parallelism, requests=requests)


@dataclass
class Trials:
    run: RunCase
    bugs: list[Bug] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    untested: str | None = None
    """Why the user's model was not run."""

    def _keep(self, case: Case, result: Result, is_news: Callable[[Bug], bool]) -> None:
        again = None
        for finding in root_findings(result):
            if is_news(bug := Bug(case, finding, result, False, 0)) and not any(
                known.finding.kind == finding.kind for known in self.bugs
            ):
                again = again or self.run(case)
                self.bugs.append(replace(bug, confirmed=bool(same_kind(finding, again))))

    def try_architecture(self, case: Case, is_news: Callable[[Bug], bool]) -> None:
        """One short prompt first, which is the smallest case for most of a model's own bugs."""
        for each in (case.model_copy(update={"requests": _SHORT}), case):
            result = self.run(each)
            if result.verdict in ("skip", "error"):
                self.untested = result.reason.removesuffix(".")
                return
            self._keep(each, result, is_news)

    def try_deployment(self, case: Case, is_news: Callable[[Bug], bool]) -> None:
        result = self.run(case)
        if result.bad_input or result.verdict == "skip":
            raise InputError(f"These arguments cannot be checked: {result.reason}")
        if result.verdict == "error":
            self.errors.append(f"{result.reason} (log: {result.log})")
        self._keep(case, result, is_news)
