"""Reads the arguments, scales them down, searches, and tries remedies."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...cases import Case
from ...catalog import shipped
from ...errors import Exit, InputError, did_you_mean
from ...formats.search_results import Bug, Checked, Reported, Tally
from ...reports import check as summary
from ...reports import hunt as report
from ...reports.console import console_beside, err, write_report
from ...reports.terminal import say
from ...results import Result
from ...runner.jobs import run_job
from ...runner.questions import parse_serve_arguments, survey
from ...runner.workers import Workers
from ...trials.control import run_with_control
from ..hunt import session as hunting
from ..hunt.bugs import signature_of
from ..options import RunOptions, TargetOptions
from ..session import Session
from . import layers
from .model import NoConfigError, UserModel, find_model
from .remedies import SideEffects, find_remedy
from .scale import Plan, plan_for
from .trials import Trials, architecture_case, deployment_case
from .workloads import check_rounds, probes_for


@dataclass
class _Check:
    session: Session
    workers: Workers
    given: dict[str, Any]

    def __post_init__(self) -> None:
        self.trials = Trials(self.run)
        self.model: UserModel | None = None
        self.architecture: Case | None = None
        try:
            self.model = find_model(self.given)
        except NoConfigError as error:
            self.trials.untested = str(error)
        self.plan = self._accepted_plan()

    def run(self, case: Case) -> Result:
        job = self.session.job(self.workers, "check", case)
        return run_with_control(self.workers, job, self.session.options.timeout).result

    def _run_as_written(self, case: Case) -> Result:
        """With no race checker unless the case has it: one bug's remedy need not cure the races."""
        job = self.session.job(self.workers, "remedy", case).model_copy(update={"case": case})
        return run_job(self.workers, job, self.session.options.timeout).result

    def _accepted_plan(self) -> Plan:
        chosen, depth = self.session.connector, self.model.depth if self.model else None
        plan = plan_for(self.given, chosen, depth)
        self.session.connector = plan.connector
        tried = self.run(plan.cases[-1])
        if "enable_chunked_prefill" not in self.given and tried.verdict == "skip":
            plan = plan_for(self.given | {"enable_chunked_prefill": False}, chosen, depth)
            plan.changes.append("Added --no-enable-chunked-prefill, which this release demands.")
            tried = self.run(plan.cases[-1])
        if tried.bad_input or tried.verdict == "skip":
            raise InputError(f"These arguments cannot be checked: {tried.reason}")
        return plan

    def try_the_real_thing(self, tally: Tally) -> None:
        """What the stamped model has shown already is not reported again."""

        def is_news(bug: Bug) -> bool:
            return all(signature_of(old).family != signature_of(bug).family for old in tally.bugs)

        if self.model:
            self._try_architecture(self.model, is_news)
        say(err, "Sending a workload through vllm serve.")
        base = self.architecture or self.plan.cases[-1]
        self.trials.try_deployment(deployment_case(base, self.plan.parallelism), is_news)

    def _try_architecture(self, model: UserModel, is_news: Callable[[Bug], bool]) -> None:
        say(err, f"Running {model.architecture}, shrunk.")
        least = layers.depth_for(self.plan.ids, model.depth)
        (known,) = survey(
            self.workers, [str(model.config)], self.session.options.timeout, least
        ).values()
        if known.problem:
            self.trials.untested = known.problem.removesuffix(".")
            return
        case = architecture_case(self.plan, model, known.depth, "block_size" in self.given)
        self.trials.try_architecture(case, is_news)
        self.architecture = None if self.trials.untested else case
        self.plan.not_exercised += ["the model's quantization"] * model.is_quantized

    def with_remedies(self, reported: list[Reported]) -> list[Reported]:
        run = self._run_as_written
        harm = SideEffects(probes_for(self.plan.cases[-1], self.architecture), run)

        def with_remedy(found: Reported) -> Reported:
            if found.is_ignored:
                return found
            bug = found.bug
            race = bug.finding if bug.finding.kind == "stream-race" else None
            case = bug.case.model_copy(update={"races": bool(race)})
            return replace(found, avoid=find_remedy(case, bug.result, run, harm, race))

        with ThreadPoolExecutor(self.session.options.at_once) as pool:
            return list(pool.map(with_remedy, reported))

    def summary(self) -> Checked:
        plan, model = self.plan, self.model
        return Checked(
            changes=plan.changes,
            not_exercised=[*plan.not_exercised, "the model's weights and compiled kernels"],
            without_effect=plan.without_effect,
            parallelism=plan.parallelism,
            architecture=model.architecture if model else None,
            model_not_tested=self.trials.untested,
        )


def run_check(
    target: TargetOptions,
    run: RunOptions,
    arguments: list[str] | None,
    seconds: float,
    seed: int,
    out: Path,
    json: Path | None,
    ignored: list[str],
) -> Exit:
    console = console_beside(json)
    hunting.check_out_folder(out)
    _require_known(ignored)
    session = Session(run := replace(run, races=run.device == "virtual"))
    with session.workers(target) as workers:
        say(err, f"Reading the arguments with vLLM {workers.target.version}'s own parser.")
        given = parse_serve_arguments(workers, _after_serve(arguments or []), run.timeout)
        check = _Check(session, workers, given)
        rounds = check_rounds(seed, check.plan.cases)
        tally, interrupted = hunting.search(session, workers, rounds, seconds, shrinks_engine=False)
        try:
            if not interrupted:
                check.try_the_real_thing(tally)
        except KeyboardInterrupt:
            interrupted = True
        tally.bugs += [replace(bug, found_after=tally.seconds) for bug in check.trials.bugs]
        tally.errors.update(check.trials.errors)
        # A finding's case file turns the race checker on for itself.
        options = target.as_arguments() + replace(run, races=False).as_arguments()
        reported = [
            replace(each, is_ignored=bool({each.record, each.matches} & {*ignored}))
            for each in hunting.save_findings(tally, out, options, workers.target.version)
        ]
        reported = reported if interrupted else check.with_remedies(reported)
    tally.bugs = [each.bug for each in reported if not each.is_ignored]
    checked = check.summary()
    summary.print_check(console, checked, tally, reported, interrupted)
    write_report(
        json, report.as_json(workers.target.version, seed, tally, reported, **vars(checked))
    )
    return hunting.status_of(tally, interrupted)


def _require_known(names: list[str]) -> None:
    known = [*shipped.bug_files(), *shipped.case_files()]
    for name in names:
        if name not in known:
            raise InputError(
                f"--ignore {name}: no such bug is recorded.{did_you_mean(name, known)}"
            )


def _after_serve(words: list[str]) -> list[str]:
    """People paste the whole command, as `vllm serve` or as `python -m vllm... serve`."""
    for at, word in enumerate(words[:4]):
        if word == "serve" and (not at or Path(words[at - 1]).name.partition(".")[0] == "vllm"):
            return words[at + 1 :]
    return words
