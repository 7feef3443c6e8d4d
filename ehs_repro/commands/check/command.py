"""Reads the arguments, scales them down, searches, and tries remedies."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...cases import Case
from ...catalog import shipped
from ...catalog.loading import load_case
from ...errors import Exit, InputError, did_you_mean
from ...formats.search_results import Checked, Reported, Tally
from ...policy import Expected, Tried, judged, outcome
from ...reports import check as summary
from ...reports.console import err
from ...reports.terminal import say
from ...results import Cause, Result
from ...runner.jobs import run_job
from ...runner.questions import parse_serve_arguments, survey
from ...runner.workers import Workers
from ...trials.naming import named
from ...trials.single import try_case
from ..hunt import session as hunting
from ..options import RunOptions, SearchOptions, TargetOptions
from ..session import Session
from . import layers
from .model import NoConfigError, UserModel, find_model
from .remedies import SideEffects, find_remedy
from .scale import Plan, plan_for
from .trials import Trials, architecture_case, as_the_users_server, deployment_case
from .workloads import check_rounds, probes_for


@dataclass
class _Check:
    session: Session
    workers: Workers
    given: dict[str, Any]

    def __post_init__(self) -> None:
        self.release = self.workers.target.version
        self.model: UserModel | None = None
        self.architecture: Case | None = None
        """The user's model, shrunk, once it has had a verdict."""
        self.untested: str | None = "no model was named"
        self.was_deployed = False
        self.without_verdict: list[Tried] = []
        try:
            self.model = find_model(self.given)
        except NoConfigError as error:
            self._model_has_no_verdict("no-config", str(error))
        self.plan = self._accepted_plan()

    def _model_has_no_verdict(self, cause: Cause, reason: str) -> None:
        self.untested = reason.removesuffix(".")
        fields = outcome(cause, f"Your model was not tested: {self.untested}.")
        self.without_verdict.append(Tried(Result(case="model", **fields), Expected(self.release)))

    def run(self, case: Case) -> Result:
        job = self.session.job(self.workers, "check", case)
        return try_case(self.workers, job, self.session.options.timeout).result

    def _run_as_written(self, case: Case) -> Result:
        """With no race checker unless the case has it: one bug's remedy need not cure the races."""
        job = self.session.job(self.workers, "remedy", case).model_copy(update={"case": case})
        return named(self.workers, run_job(self.workers, job, self.session.options.timeout).result)

    def _accepted_plan(self) -> Plan:
        chosen, depth = self.session.connector, self.model.depth if self.model else None
        plan = plan_for(self.given, chosen, depth)
        self.session.connector = plan.connector
        result = self.run(plan.cases[-1])
        if "enable_chunked_prefill" not in self.given and "chunked-prefill" in result.lacks:
            plan = plan_for(self.given | {"enable_chunked_prefill": False}, chosen, depth)
            plan.changes.append("Added --no-enable-chunked-prefill, which this release demands.")
            result = self.run(plan.cases[-1])
        as_the_users_server(result, self.release)
        return plan

    def try_the_real_thing(self, tally: Tally) -> None:
        trials = Trials(self.run, self.release, tally)
        if self.model:
            self._try_architecture(self.model, trials)
        say(err, "Sending a workload through vllm serve.")
        base = self.architecture or self.plan.cases[-1]
        deployed = trials.try_case(deployment_case(base, self.plan.parallelism))
        self.was_deployed = deployed.cause in (None, "vllm") and bool(deployed.requests)

    def _try_architecture(self, model: UserModel, trials: Trials) -> None:
        say(err, f"Running {model.architecture}, shrunk.")
        least, timeout = layers.depth_for(self.plan.ids, model.depth), self.session.options.timeout
        (known,) = survey(self.workers, [str(model.config)], timeout, least).values()
        if known.cause:
            return self._model_has_no_verdict(known.cause, known.reason)
        case = architecture_case(self.plan, model, known.depth, "block_size" in self.given)
        why_not = trials.try_architecture(case)
        self.untested = why_not and why_not.removesuffix(".")
        self.architecture = None if why_not else case
        if model.is_quantized:
            self.plan.not_exercised.append("the model's quantization")

    def with_remedies(self, reported: list[Reported]) -> list[Reported]:
        run = self._run_as_written
        harm = SideEffects(probes_for(self.plan.cases[-1], self.architecture), run)

        def with_remedy(found: Reported) -> Reported:
            failure = found.failure
            if found.is_ignored or failure.unjudged_replay:
                return found
            race = failure.finding if failure.finding.kind == "stream-race" else None
            case = failure.case.model_copy(update={"races": bool(race)})
            return replace(found, avoid=find_remedy(case, failure.result, run, harm, race))

        with ThreadPoolExecutor(self.session.options.at_once) as pool:
            return list(pool.map(with_remedy, reported))

    def summary(self, interrupted: bool) -> Checked:
        plan, model = self.plan, self.model
        is_cut_short = interrupted and model and not self.architecture
        return Checked(
            changes=plan.changes,
            not_exercised=[*plan.not_exercised, "the model's weights and compiled kernels"],
            without_effect=plan.without_effect,
            parallelism=plan.parallelism,
            deployed=self.was_deployed,
            architecture=model.architecture if model else None,
            model_not_tested="the check was interrupted" if is_cut_short else self.untested,
        )


def run_check(
    target: TargetOptions,
    run: RunOptions,
    search: SearchOptions,
    arguments: list[str] | None,
    seconds: float,
    ignore: list[str],
) -> Exit:
    console = hunting.console_for(search)
    ignored = [*map(_bug_named, ignore)]
    session = Session(run := replace(run, races=run.device == "virtual"))
    with session.workers(target) as workers:
        release = workers.target.version
        say(err, f"Reading the arguments with vLLM {release}'s own parser.")
        given = parse_serve_arguments(workers, _after_serve(arguments or []), run.timeout)
        check = _Check(session, workers, given)
        rounds = check_rounds(search.seed, check.plan.cases)
        tally, interrupted = hunting.search(session, workers, rounds, seconds, shrinks_engine=False)
        try:
            if not interrupted:
                check.try_the_real_thing(tally)
        except KeyboardInterrupt:
            interrupted = True
        tally.others += check.without_verdict
        # A finding's case file turns the race checker on for itself.
        options = target.as_arguments() + replace(run, races=False).as_arguments()
        reported = [
            replace(each, is_ignored=judged(hunting.as_tried(each, release, ignored)).accepted)
            for each in hunting.save_findings(tally, search.out, options)
        ]
        reported = reported if interrupted else check.with_remedies(reported)
    checked = check.summary(interrupted)
    summary.print_check(console, checked, tally, reported, interrupted)
    return hunting.finish(
        console, search, release, tally, reported, interrupted, ignored, **vars(checked)
    )


def _bug_named(name: str) -> str:
    """The name of the record, given that or the name of a case that is about it."""
    if name in shipped.bug_files():
        return name
    if name in shipped.case_files():
        return next((bug.name for bug in load_case(name).case.bugs), name)
    known = [*shipped.bug_files(), *shipped.case_files()]
    raise InputError(f"--ignore {name}: no such bug is recorded.{did_you_mean(name, known)}")


def _after_serve(words: list[str]) -> list[str]:
    """People paste the whole command, as `vllm serve` or as `python -m vllm... serve`."""
    for at, word in enumerate(words[:4]):
        if word == "serve" and (not at or Path(words[at - 1]).name.partition(".")[0] == "vllm"):
            return words[at + 1 :]
    return words
