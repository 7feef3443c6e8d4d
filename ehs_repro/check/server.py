"""Runs test cases built from the user's `vllm serve` arguments, and tracks what stays untested."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ..cases import Case
from ..catalog.architectures import with_prompts_past_window
from ..errors import WillNotStartError
from ..followups.control import failed_without_extraction
from ..followups.naming import name_findings
from ..followups.single import run_with_follow_ups
from ..formats.protocol import ParsedArguments
from ..formats.search_results import Checked, Failure, Reported, SearchStatistics
from ..policy import Expected, ResultWithExpectation, outcome
from ..reports.console import err
from ..reports.terminal import say
from ..results import Cause, Result
from ..runner.jobs import run_job
from ..runner.questions import survey
from ..runner.workers import Workers
from ..search.minimize import with_settings
from ..session import Session
from . import layers
from .drafter import Speculation, drafter_fields
from .model import NoConfigError, UserModel, find_model
from .real_sizes import RealSizes, real_sizes
from .remedies import SideEffects, confirmed_fix, find_remedy, settings_of
from .runs import (
    CheckRunner,
    architecture_case,
    deployment_case,
    drafter_case,
    expect_server_to_start,
    has_saved,
)
from .scale import Plan, flag_for, plan_for
from .workloads import probes_for


class ServerCheck:
    """Tests one set of parsed `vllm serve` arguments.

    The constructor already runs one small case, and raises WillNotStartError if vLLM refuses the
    arguments.
    """

    def __init__(self, session: Session, workers: Workers, parsed: ParsedArguments) -> None:
        self._session, self._workers, self._parsed = session, workers, parsed
        self._release, self._timeout = workers.installation.version, session.options.timeout
        self._model: UserModel | None = None
        self._architecture: Case | None = None
        """The case for the user's scaled-down model, with layer ids that do not crash its engine.
        """
        self._model_result: Result | None = None
        self._untested: str | None = "no model was named"
        """Why the user's model was not tested, or None if it was."""
        self._was_deployed = False
        self._real_sizes: RealSizes | None = None
        self._without_verdict: list[ResultWithExpectation] = []
        try:
            self._model = find_model(parsed.given)
        except NoConfigError as error:
            self._model_has_no_verdict("no-config", str(error))
        self.plan = self._accepted_plan()

    def _model_has_no_verdict(self, cause: Cause, reason: str) -> None:
        self._untested = reason.removesuffix(".")
        fields = outcome(cause, f"Your model was not tested: {self._untested}.")
        self._without_verdict.append(
            ResultWithExpectation(Result(case="model", **fields), Expected(self._release))
        )

    def _run(self, case: Case) -> Result:
        """Run a case, checking for data races if the session does, and return its result.

        If the case fails, this also does the reruns that identify the cause, such as one with
        hidden-state extraction turned off.
        """
        job = self._session.job(self._workers, "check", case)
        job.case.races &= not case.soak  # A soak only repeats accesses already checked.
        return run_with_follow_ups(
            self._workers, job, self._timeout, failed_without_extraction
        ).result

    def _run_as_written(self, case: Case, *patches: str) -> Result:
        """Run a case once with extra patches, to test whether a flag or fix avoids one bug.

        Unlike the other runs of `check`, this one has the race checker on only if `case.races` is
        set. Otherwise an unrelated data race would fail the run, and a working flag or fix would be
        rejected.
        """
        job = self._session.job(self._workers, "remedy", case)
        job.case = job.case.changed(races=case.races)
        job.patches += [patch for patch in patches if patch not in job.patches]
        return name_findings(self._workers, run_job(self._workers, job, self._timeout).result)

    def _accepted_plan(self) -> Plan:
        """Scale the user's arguments down to small cases, and run one to confirm that vLLM starts.

        If this vLLM cannot extract with chunked prefill and the user did not ask for it, turn it
        off. Raise WillNotStartError if vLLM refuses the arguments.
        """
        given, chosen = self._parsed.given, self._session.connector
        depth = self._model.depth if self._model else None
        block_size = self._parsed.default_block_size
        plan = plan_for(given, chosen, depth, block_size)
        self._session.connector = plan.connector
        result = self._run(plan.cases[-1])
        if "enable_chunked_prefill" not in given and "chunked-prefill" in result.lacks:
            plan = plan_for(given | {"enable_chunked_prefill": False}, chosen, depth, block_size)
            plan.changes.append(
                "Added --no-enable-chunked-prefill, which this vLLM release requires."
            )
            result = self._run(plan.cases[-1])
        expect_server_to_start(result, self._release)
        return plan

    def run_model_and_deployment(self, statistics: SearchStatistics) -> None:
        """Run the user's model or drafter in one process, then send requests through `vllm serve`.

        Failures are added to `statistics`.
        """
        runner = CheckRunner(self._run, self._release, statistics)
        if self.plan.speculation:
            self._run_drafter(self.plan.speculation, runner)
        elif self._model:
            self._run_architecture(self._model, runner)
        statistics.others += self._without_verdict
        say(err, "Sending a workload through vllm serve.")
        base = self._architecture or self.plan.cases[-1]
        deployed = runner.run_case(deployment_case(base, self.plan.parallelism))
        if self._architecture and self._model_result:
            self._model_result = self._model_result.with_code_paths_of([deployed])
        self._was_deployed = deployed.passed or (deployed.failed and has_saved(deployed))

    def run_real_sizes(self, statistics: SearchStatistics) -> None:
        """Run a small test model with the server's real length and batch limits.

        Failures are added to `statistics`.
        """
        say(err, "Running a small test model with your real length and batch limits.")
        limit = self._model.length_limit if self._model else None
        sizes = real_sizes(self.plan.cases[-1], self._parsed.given, limit)
        runner = CheckRunner(self._run, self._release, statistics)
        with ThreadPoolExecutor(self._session.options.at_once) as pool:
            try:
                results = [*pool.map(runner.run_case, sizes.cases)]
            except KeyboardInterrupt:
                self._workers.stop()
                raise
        if all(each.has_verdict and not each.engine_died for each in results):
            self._real_sizes = sizes

    def _run_architecture(self, model: UserModel, runner: CheckRunner) -> None:
        say(err, f"Running a scaled-down {model.architecture}.")
        min_depth = layers.min_depth_for(self.plan.ids, model.depth)
        (known,) = survey(self._workers, [str(model.config)], self._timeout, min_depth).values()
        if known.cause:
            return self._model_has_no_verdict(known.cause, known.reason)
        case = architecture_case(self.plan, model, known.depth, "block_size" in self._parsed.given)
        case = with_prompts_past_window(known.window, case) if case.needs else case
        try:
            self._architecture, result = runner.run_architecture(case, known.depth)
        except WillNotStartError as refusal:
            if not refusal.is_architecture_refused or "model_impl" in case.engine:
                raise
            raise WillNotStartError(self._refusal_message(model, case)) from refusal
        self._record_model_result(result)

    def _run_drafter(self, speculation: Speculation, runner: CheckRunner) -> None:
        if self._without_verdict:
            return
        try:
            fields, notes = drafter_fields(speculation, self._model)
        except NoConfigError as error:
            return self._model_has_no_verdict(
                "no-config", f"the drafter's config is unavailable: {error}"
            )
        say(err, f"Running a scaled-down version of your {fields['drafts']['method']} drafter.")
        case = drafter_case(self.plan, fields, "block_size" in self._parsed.given)
        result = runner.run_case(case)
        self._architecture = case if has_saved(result) else None
        states = ", ".join(f"{oracle} is {state}" for oracle, state in result.oracles.items())
        self.plan.changes += [
            *notes,
            *result.notes,
            *([f"Results of the drafter checks: {states}."] if states else []),
        ]
        if self._model:
            self._record_model_result(result)

    def _record_model_result(self, result: Result) -> None:
        self._untested = None if result.has_verdict else result.reason.removesuffix(".")
        self._model_result = result if result.has_verdict else None

    def _refusal_message(self, model: UserModel, case: Case) -> str:
        """Return the error message for a model whose hidden states vLLM refuses to extract.

        The case is first rerun with --model-impl transformers, so that the message can say whether
        that works.
        """
        result = self._run(case.changed(engine=case.engine | {"model_impl": "transformers"}))
        refusal = f"vLLM {self._release} does not extract hidden states from {model.architecture}."
        if result.passed:
            return f"{refusal} With --model-impl transformers it does, and the states are correct."
        verb = "fails" if result.failed else "could not be tested"
        return f"{refusal} With --model-impl transformers, extraction {verb}: {result.reason}"

    def drop_failures_without_extraction(self, statistics: SearchStatistics) -> None:
        """Remove from `statistics.failures` those that also occur with extraction turned off.

        Each crash, hang or wrong generated output is rerun without extraction or a drafter. If that
        rerun does not pass, the failure says nothing about extraction, so it moves to
        `statistics.others`, the results that neither passed nor failed. Only the random search's
        failures need this, because `_run` does the same rerun for every other case.
        """
        for failure in [each for each in statistics.failures if each.result.needs_control]:
            job = self._session.job(self._workers, "check", failure.case)
            if control := failed_without_extraction(self._workers, job, self._timeout):
                statistics.failures.remove(failure)
                statistics.others.append(ResultWithExpectation(control, Expected(self._release)))

    def replay(
        self, failures: list[Failure], flags: list[str], statistics: SearchStatistics
    ) -> None:
        """Rerun the failures' cases with extra `vllm serve` flags.

        Any failure is added to `statistics`. Cases on the user's architecture are skipped, because
        `run_model_and_deployment` covers them.
        """
        runner = CheckRunner(self._run, self._release, statistics)
        for case in (each.case for each in failures if not each.case.has_architecture):
            runner.run_case(with_settings(case, settings_of(flags)))

    def with_remedies(self, reported: list[Reported]) -> list[Reported]:
        """Return the findings, each with the flags and the fix that were confirmed to avoid it."""
        run = self._run_as_written
        side_effects = SideEffects(probes_for(self.plan.cases[-1], self._architecture), run)

        def with_remedy(found: Reported) -> Reported:
            failure = found.failure
            if found.is_ignored or failure.unjudged_replay:
                return found
            case = failure.case.changed(races=failure.finding.is_race)
            fix = confirmed_fix(case, failure, run)
            # Skip the search for flags where each try is slow: a multi-process case that already
            # has a fix, or a case at the real sizes.
            if (fix and case.has_processes) or case.used_cache:
                return replace(found, fix=fix)
            return replace(found, avoid=find_remedy(case, failure, run, side_effects), fix=fix)

        with ThreadPoolExecutor(self._session.options.at_once) as pool:
            return list(pool.map(with_remedy, reported))

    def _untested_model_features(self) -> list[str]:
        model, result = self._model, self._model_result
        if not (model and result):
            return [*map(flag_for, self.plan.model_settings), *["--dtype"] * bool(self.plan.dtype)]
        left_out = [*result.not_exercised]
        if model.is_quantized and not result.quantization:
            left_out.append("the model's quantization")
        if model.has_towers and not self.plan.model_settings.get("language_model_only"):
            left_out.append("inputs other than text")
        return [*left_out, "the model's tokenizer and chat template"]

    def summary(self) -> Checked:
        """Return the report's description of what was and was not tested."""
        plan, model, result = self.plan, self._model, self._model_result
        setting = {"card", "attention_backend", "compiler_passes", "backends"}
        setting |= {"reference", "quantization", "oracles"}
        server_arguments = map(flag_for, self._parsed.server_arguments)
        sizes = self._real_sizes
        return Checked(
            changes=[*plan.changes, *([sizes.summary] if sizes else [])],
            not_exercised=[
                *plan.not_exercised,
                *(
                    sizes.too_large
                    if sizes
                    else ["your real sizes (the length and batch limits), and the leak test"]
                ),
                *self._untested_model_features(),
                "the model's weights and compiled kernels",
            ],
            without_effect=[*plan.without_effect, *server_arguments],
            ignored_by_vllm=self._parsed.ignored,
            parallelism=plan.parallelism,
            deployed=self._was_deployed,
            architecture=model.architecture if model else None,
            model_not_tested=self._untested,
            **(result.model_dump(include=setting) if result else {}),
        )
