"""The user's server, scaled down: the runs that stand for it, and what they leave untested."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ..cases import Case
from ..catalog.architectures import reaching_past
from ..errors import WillNotStartError
from ..followups.control import failed_without_extraction
from ..followups.naming import named
from ..followups.single import try_case
from ..formats.protocol import ParsedArguments
from ..formats.search_results import Checked, Failure, Reported, Tally
from ..policy import Expected, Tried, outcome
from ..reports.console import err
from ..reports.terminal import say
from ..results import Cause, Result
from ..runner.jobs import run_job
from ..runner.questions import survey
from ..runner.workers import Workers
from ..search.minimise import with_settings
from ..session import Session
from . import layers
from .drafter import Speculation, drafter_fields
from .model import NoConfigError, UserModel, find_model
from .real_sizes import RealSizes, real_sizes
from .remedies import SideEffects, confirmed_fix, find_remedy, settings_of
from .runs import (
    Trials,
    architecture_case,
    as_the_users_server,
    deployment_case,
    drafter_case,
    has_saved,
)
from .scale import Plan, flag_for, plan_for
from .workloads import probes_for


class UsersServer:
    def __init__(self, session: Session, workers: Workers, parsed: ParsedArguments) -> None:
        self._session, self._workers, self._parsed = session, workers, parsed
        self._release, self._timeout = workers.target.version, session.options.timeout
        self._model: UserModel | None = None
        self._architecture: Case | None = None
        """The user's model, shrunk, with the ids under which its engine runs."""
        self._model_result: Result | None = None
        self._untested: str | None = "no model was named"
        self._was_deployed = False
        self._real_sizes: RealSizes | None = None
        self._unjudged: list[Tried] = []
        try:
            self._model = find_model(parsed.given)
        except NoConfigError as error:
            self._model_has_no_verdict("no-config", str(error))
        self.plan = self._accepted_plan()

    def _model_has_no_verdict(self, cause: Cause, reason: str) -> None:
        self._untested = reason.removesuffix(".")
        fields = outcome(cause, f"Your model was not tested: {self._untested}.")
        self._unjudged.append(Tried(Result(case="model", **fields), Expected(self._release)))

    def _run(self, case: Case) -> Result:
        job = self._session.job(self._workers, "check", case)
        job.case.races &= not case.soak  # It would only see the same accesses again.
        return try_case(self._workers, job, self._timeout, failed_without_extraction).result

    def _run_as_written(self, case: Case, *patches: str) -> Result:
        """With no race checker unless the case has it: one bug's remedy need not cure the races."""
        job = self._session.job(self._workers, "remedy", case)
        job.case = job.case.changed(races=case.races)
        job.patches += [patch for patch in patches if patch not in job.patches]
        return named(self._workers, run_job(self._workers, job, self._timeout).result)

    def _accepted_plan(self) -> Plan:
        given, chosen = self._parsed.given, self._session.connector
        depth = self._model.depth if self._model else None
        plan = plan_for(given, chosen, depth)
        self._session.connector = plan.connector
        result = self._run(plan.cases[-1])
        if "enable_chunked_prefill" not in given and "chunked-prefill" in result.lacks:
            plan = plan_for(given | {"enable_chunked_prefill": False}, chosen, depth)
            plan.changes.append("Added --no-enable-chunked-prefill, which this release demands.")
            result = self._run(plan.cases[-1])
        as_the_users_server(result, self._release)
        return plan

    def try_the_model(self, tally: Tally) -> None:
        """In one process, and then through `vllm serve` on its ranks."""
        trials = Trials(self._run, self._release, tally)
        if self.plan.speculation:
            self._try_drafter(self.plan.speculation, trials)
        elif self._model:
            self._try_architecture(self._model, trials)
        tally.others += self._unjudged
        say(err, "Sending a workload through vllm serve.")
        base = self._architecture or self.plan.cases[-1]
        deployed = trials.try_case(deployment_case(base, self.plan.parallelism))
        self._was_deployed = deployed.passed or (deployed.failed and has_saved(deployed))

    def try_real_sizes(self, tally: Tally) -> None:
        say(err, "Running the stamped model at your sizes.")
        limit = self._model.length_limit if self._model else None
        sizes = real_sizes(self.plan.cases[-1], self._parsed.given, limit)
        trials = Trials(self._run, self._release, tally)
        with ThreadPoolExecutor(self._session.options.at_once) as pool:
            try:
                results = [*pool.map(trials.try_case, sizes.cases)]
            except KeyboardInterrupt:
                self._workers.stop()
                raise
        if all(each.has_verdict and not each.engine_died for each in results):
            self._real_sizes = sizes

    def _try_architecture(self, model: UserModel, trials: Trials) -> None:
        say(err, f"Running {model.architecture}, shrunk.")
        least = layers.depth_for(self.plan.ids, model.depth)
        (known,) = survey(self._workers, [str(model.config)], self._timeout, least).values()
        if known.cause:
            return self._model_has_no_verdict(known.cause, known.reason)
        case = architecture_case(self.plan, model, known.depth, "block_size" in self._parsed.given)
        case = reaching_past(known.window, case) if case.needs else case
        try:
            self._architecture, result = trials.try_architecture(case, known.depth)
        except WillNotStartError as refusal:
            if not refusal.is_of_the_class or "model_impl" in case.engine:
                raise
            raise WillNotStartError(self._after_trying_transformers(model, case)) from refusal
        self._keep_the_models(result)

    def _try_drafter(self, speculation: Speculation, trials: Trials) -> None:
        if self._unjudged:
            return
        try:
            fields, notes = drafter_fields(speculation, self._model)
        except NoConfigError as error:
            return self._model_has_no_verdict("no-config", f"of its drafter, {error}")
        say(err, f"Running its {fields['drafts']['method']} drafter, shrunk.")
        case = drafter_case(self.plan, fields, "block_size" in self._parsed.given)
        result = trials.try_case(case)
        self._architecture = case if has_saved(result) else None
        said = ", ".join(f"{oracle} is {state}" for oracle, state in result.oracles.items())
        self.plan.changes += [
            *notes,
            *result.notes,
            *([f"Of the drafter: {said}."] if said else []),
        ]
        if self._model:
            self._keep_the_models(result)

    def _keep_the_models(self, result: Result) -> None:
        has_verdict = result.has_verdict
        self._untested = None if has_verdict else result.reason.removesuffix(".")
        self._model_result = result if has_verdict else None

    def _after_trying_transformers(self, model: UserModel, case: Case) -> str:
        result = self._run(case.changed(engine=case.engine | {"model_impl": "transformers"}))
        refusal = f"vLLM {self._release} does not extract from its {model.architecture}."
        if result.passed:
            return f"{refusal} With --model-impl transformers it does, and the states are right."
        verb = "fails" if result.failed else "could not be tested"
        return f"{refusal} With --model-impl transformers it {verb}: {result.reason}"

    def drop_what_fails_without_extraction(self, tally: Tally) -> None:
        """Of the search's failures. Those of the user's model have had their control."""
        for failure in [each for each in tally.failures if each.result.needs_control]:
            job = self._session.job(self._workers, "check", failure.case)
            if control := failed_without_extraction(self._workers, job, self._timeout):
                tally.failures.remove(failure)
                tally.others.append(Tried(control, Expected(self._release)))

    def replay(self, failures: list[Failure], flags: list[str], tally: Tally) -> None:
        """Those that the search found, with the flags. The user's model has had its own runs."""
        trials = Trials(self._run, self._release, tally)
        for case in (each.case for each in failures if not each.case.has_architecture):
            trials.try_case(with_settings(case, settings_of(flags)))

    def with_remedies(self, reported: list[Reported]) -> list[Reported]:
        run = self._run_as_written
        harm = SideEffects(probes_for(self.plan.cases[-1], self._architecture), run)

        def with_remedy(found: Reported) -> Reported:
            failure = found.failure
            if found.is_ignored or failure.unjudged_replay:
                return found
            race = failure.finding if failure.finding.is_race else None
            case = failure.case.changed(races=bool(race))
            fix = confirmed_fix(case, failure, run)
            # Each flag would take a start of all the ranks, or a run at the real sizes.
            if (fix and case.has_processes) or case.used_cache:
                return replace(found, fix=fix)
            return replace(found, avoid=find_remedy(case, failure.result, run, harm, race), fix=fix)

        with ThreadPoolExecutor(self._session.options.at_once) as pool:
            return list(pool.map(with_remedy, reported))

    def _left_out_of_the_model(self) -> list[str]:
        model, result = self._model, self._model_result
        if not (model and result):
            return [*map(flag_for, self.plan.of_the_model)]
        left_out = []
        if model.is_quantized and not result.quantization:
            left_out.append("the model's quantization")
        if model.has_towers and not self.plan.of_the_model.get("language_model_only"):
            left_out.append("inputs other than text")
        return [*left_out, "the model's tokenizer and chat template"]

    def summary(self) -> Checked:
        plan, model, result = self.plan, self._model, self._model_result
        setting = {"card", "attention_backend", "reference", "quantization", "oracles"}
        of_the_server = map(flag_for, self._parsed.of_the_server)
        sizes = self._real_sizes
        return Checked(
            changes=[*plan.changes, *([sizes.summary] if sizes else [])],
            not_exercised=[
                *plan.not_exercised,
                *(sizes.too_large if sizes else ["your real sizes, and a long run"]),
                *self._left_out_of_the_model(),
                "the model's weights and compiled kernels",
            ],
            without_effect=[*plan.without_effect, *of_the_server],
            ignored_by_vllm=self._parsed.ignored,
            parallelism=plan.parallelism,
            deployed=self._was_deployed,
            architecture=model.architecture if model else None,
            model_not_tested=self._untested,
            **(result.model_dump(include=setting) if result else {}),
        )
