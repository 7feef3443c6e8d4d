"""Runs test cases built from the user's `vllm serve` arguments, and tracks what stays untested."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..cases import Case
from ..catalog import records
from ..catalog.architectures import with_prompts_past_window
from ..errors import WillNotStartError
from ..final_state import FinalState
from ..followups.control import failed_without_extraction
from ..followups.naming import name_findings
from ..followups.single import Control, run_with_follow_ups
from ..formats.protocol import CHANGES_FILE
from ..formats.search_results import (
    ChangedArgument,
    Checked,
    ClientLimit,
    Failure,
    Reported,
    SearchStatistics,
)
from ..policy import Expected, ResultWithExpectation, outcome
from ..reports.console import err
from ..reports.terminal import say
from ..results import Cause, Result
from ..runner.jobs import run_job
from ..runner.questions import survey
from ..runner.workers import Workers
from ..search.minimize import with_settings
from ..session import Session
from . import changes, deployment, layers
from .arguments import ServeArguments
from .concurrent import run_concurrently
from .connectors import connector_warnings
from .drafter import Speculation, drafter_fields
from .model import UserModel
from .real_sizes import RealSizes, real_sizes
from .remedies import SideEffects, confirmed_fix, find_remedy, settings_of
from .runs import CheckRunner, architecture_case, drafter_case, expect_server_to_start, has_saved
from .scale import Plan, plan_for
from .workloads import cases_selected_by_flags, probes_for, with_images


class ServerCheck:
    """Tests one set of `vllm serve` arguments.

    The constructor already runs one small case, and raises WillNotStartError if vLLM refuses the
    arguments.
    """

    def __init__(self, session: Session, workers: Workers, arguments: ServeArguments) -> None:
        self._session, self._workers, self._arguments = session, workers, arguments
        self._release, self._timeout = workers.installation.version, session.options.timeout
        self._model = arguments.model
        self._architecture: Case | None = None
        """The case that steps the user's scaled-down model, with layer ids that do not crash it."""
        self._model_result: Result | None = None
        self._untested: str | None = "no model was named"
        """Why the user's model was not tested, or None if it was."""
        self._deployment: Result | None = None
        """The result of the server that had all of the user's arguments."""
        self._real_sizes: RealSizes | None = None
        self._large_runs: list[tuple[Case, Result]] = []
        """The cases of `_real_sizes` that have run, with their results."""
        self._without_verdict: list[ResultWithExpectation] = []
        self._client_limits: dict[str, ClientLimit] = {}
        self._not_exercised: list[str] = []
        self._has_tested_images = False
        self.plan = self._accepted_plan()
        self.plan.not_run += changes.cannot_run(arguments.every).values()

    def _runner(self, statistics: SearchStatistics) -> CheckRunner:
        replay = partial(self._run, control=lambda *_: None)
        return CheckRunner(self._run, replay, self._release, statistics, self._client_limits)

    def _model_has_no_verdict(self, cause: Cause, reason: str) -> None:
        self._untested = reason.removesuffix(".")
        fields = outcome(cause, f"Your model was not tested: {self._untested}.")
        self._without_verdict.append(
            ResultWithExpectation(Result(case="model", **fields), Expected(self._release))
        )

    def _run(self, case: Case, control: Control = failed_without_extraction) -> Result:
        """Run a case, checking for data races if the session does, and return its result.

        If the case fails, this also does the reruns that identify the cause, such as the
        `control` with hidden-state extraction turned off.
        """
        job = self._session.job(self._workers, "check", case)
        job.case.races &= not case.soak  # A soak only repeats accesses already checked.
        job.measures_final_state = case.has_architecture and case.extracts
        return run_with_follow_ups(self._workers, job, self._timeout, control).result

    def export_states(self, case: Case) -> Result:
        """Run a case once with vLLM's own connector, and have it write out its hidden states."""
        job = self._session.job(self._workers, "drafter", case)
        job = job.changed(case=job.case.changed(races=False), connector=None, exports_states=True)
        return run_job(self._workers, job, self._timeout).result

    def _run_once(self, case: Case, *patches: str) -> Result:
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

        If ehs-repro adds the extraction and this vLLM cannot extract with chunked prefill, turn
        that off too. Raise WillNotStartError if vLLM refuses the arguments.
        """
        parsed, chosen = self._arguments.parsed, self._session.connector
        given, block_size = parsed.given, parsed.default_block_size
        depth = self._model.depth if self._model else None
        plan = plan_for(given, chosen, depth, block_size)
        self._session.connector = plan.connectors.saving
        result = self._run(plan.cases[-1])
        may_change = not {"enable_chunked_prefill", "speculative_config"} & given.keys()
        if may_change and "chunked-prefill" in result.lacks:
            plan = plan_for(given | {"enable_chunked_prefill": False}, chosen, depth, block_size)
            plan.notes.append(
                "Added --no-enable-chunked-prefill, which this vLLM release requires."
            )
            result = self._run(plan.cases[-1])
        expect_server_to_start(result, self._release)
        return plan

    def run_fixed_tests(self, statistics: SearchStatistics, scaled_only: bool) -> None:
        """Run the user's server, the requests that its arguments call for, and the real sizes.

        Failures are added to `statistics`, except that `record_real_sizes` adds those at the real
        sizes. The servers start first, in case vLLM refuses to start at all.
        """
        runner, tests = self._runner(statistics), dict[str, Callable[[], object]]()
        tests["Sending stop strings, streams and other options that clients use."] = partial(
            self._run_client_options, runner
        )
        if speculation := self.plan.speculation:
            title = "Serving a scaled-down version of your drafter with your arguments."
            tests[title] = partial(self._run_drafter, speculation, runner)
        elif model := self._model:
            title = f"Serving a scaled-down {model.architecture} with your arguments."
            tests[title] = partial(self._run_architecture, model, runner)
        if not scaled_only:
            limit = self._model.length_limit if self._model else None
            self._real_sizes = real_sizes(self.plan.cases[-1], self.plan.given, limit)
            for subject, case in self._real_sizes.cases.items():
                tests[f"Testing {subject}, at your real limits."] = partial(self._run_large, case)
        run_concurrently(tests, self._workers, self._session.options.at_once)
        statistics.others += self._without_verdict
        if not_run := "; ".join(self.plan.not_run):
            reason = f"This could change the result, and was not run as written: {not_run}."
            result = Result(case="arguments", **outcome("no-evidence", reason))
            statistics.others.append(ResultWithExpectation(result, Expected(self._release)))

    def _run_client_options(self, runner: CheckRunner) -> None:
        """Serve the built-in test model, and send it one request with each common option.

        An output parser may need the real model's tokenizer. If the server fails even without
        extraction, it runs again without the parsers. The cases that the flags select run last.
        """
        line, given = self._arguments.line, self._arguments.every
        is_alone = not (self._model or self.plan.speculation)
        has_tools = bool(given.get("enable_auto_tool_choice"))
        case = deployment.client_deployment(self.plan, line, has_tools, is_alone)
        result = self._run(case)
        if not result.has_verdict and (
            parsers := [name for name in changes.PARSERS if name in given]
        ):
            flags = ", ".join(map(changes.flag_for, parsers))
            self._not_exercised.append(f"{flags}, which need the model's tokenizer")
            line = deployment.without_parsers(line)
            result = self._run(
                case := deployment.client_deployment(self.plan, line, False, is_alone)
            )
        result = runner.record(case, result)
        if is_alone:
            self._deployment = result
        for case in cases_selected_by_flags(self.plan, bool(self._session.connector)):
            runner.run_case(case)

    def _run_large(self, case: Case) -> None:
        self._large_runs.append((case, self._run(case)))

    def record_real_sizes(self, statistics: SearchStatistics) -> None:
        """Add the failures at the real sizes to `statistics`, unless it has a smaller example."""
        runner = self._runner(statistics)
        results = [runner.record(case, result) for case, result in self._large_runs]
        if not all(each.has_verdict and not each.engine_died for each in results):
            self._real_sizes = None

    def _run_architecture(self, model: UserModel, runner: CheckRunner) -> None:
        min_depth = layers.min_depth_for(self.plan.ids, model.depth)
        (known,) = survey(self._workers, [str(model.config)], self._timeout, min_depth).values()
        if known.cause:
            return self._model_has_no_verdict(known.cause, known.reason)
        case = architecture_case(self.plan, model, known.depth)
        case = with_prompts_past_window(known.window, case) if case.needs else case
        served = deployment.model_deployment(case, self.plan, self._arguments.line)
        try:
            ids, self._deployment = runner.run_architecture(served, known.depth)
        except WillNotStartError as refusal:
            if not refusal.is_architecture_refused or "model_impl" in case.engine:
                raise
            raise WillNotStartError(self._refusal_message(model, case)) from refusal
        self._record_model_result(self._deployment)
        self._architecture = case.changed(layers=ids) if ids else None
        if self._architecture and known.takes_images and self._serves_images():
            self._run_images(with_images(self._architecture), runner)

    def _serves_images(self) -> bool:
        limits = self.plan.given.get("limit_mm_per_prompt") or {}
        has_towers = bool(self._model and self._model.has_towers)
        return (
            has_towers
            and not self.plan.given.get("language_model_only")
            and limits.get("image") != 0
        )

    def _run_images(self, case: Case, runner: CheckRunner) -> None:
        """Run a case with images, unless its inputs cannot be built for the user's config."""
        if (result := self._run(case)).has_verdict:
            runner.record(case, result)
            self._has_tested_images = True

    def _run_drafter(self, speculation: Speculation, runner: CheckRunner) -> None:
        fields, notes = drafter_fields(speculation, self._model)
        case = drafter_case(self.plan, fields)
        result = runner.run_case(case)
        self._architecture = case if has_saved(result) else None
        states = ", ".join(f"{oracle} is {state}" for oracle, state in result.oracles.items())
        self.plan.notes += [
            *notes,
            *result.notes,
            *([f"Results of the drafter checks: {states}."] if states else []),
        ]
        if self._architecture:
            served = deployment.model_deployment(
                case.changed(needs=[]), self.plan, self._arguments.line
            )
            self._deployment = runner.run_case(served)
            result = result.with_code_paths_of([self._deployment])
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
        refusal = f"vLLM {self._release} does not extract hidden states from {model.architecture}."
        say(err, f"Found: {refusal} Trying --model-impl transformers.")
        result = self._run(case.changed(engine=case.engine | {"model_impl": "transformers"}))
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

        Any failure is added to `statistics`. Cases with a server or the user's architecture are
        skipped, because `run_fixed_tests` covers them.
        """
        for case in (each.case for each in failures):
            if not (case.has_architecture or case.serve):
                self._runner(statistics).run_case(with_settings(case, settings_of(flags)))

    def with_remedies(self, reported: list[Reported]) -> list[Reported]:
        """Return the findings, each with the flags and the fix that were confirmed to avoid it."""
        run = self._run_once
        side_effects = SideEffects(probes_for(self.plan.cases[-1], self._architecture), run)

        def with_remedy(found: Reported) -> Reported:
            failure = found.failure
            if found.is_ignored or failure.unjudged_replay:
                return found
            case = failure.case.changed(races=failure.finding.is_race)
            fix = confirmed_fix(case, failure, run)
            # Skip the search for flags where each try is slow: a multi-process case that has a fix
            # and no recorded flags, or a case at the real sizes. A warning is not worth a flag.
            has_flags = bool(failure.finding.bug and records.bug(failure.finding.bug).avoid)
            is_slow = (fix and case.has_processes and not has_flags) or case.used_cache
            if is_slow or found.is_warning:
                return replace(found, fix=fix)
            return replace(found, avoid=find_remedy(case, failure, run, side_effects), fix=fix)

        with ThreadPoolExecutor(self._session.options.at_once) as pool:
            return list(pool.map(with_remedy, reported))

    def _untested_model_features(self) -> list[str]:
        model, result = self._model, self._model_result
        if not (model and result):
            return [*map(changes.flag_for, deployment.model_arguments(self.plan))]
        left_out = [*result.not_exercised]
        if model.is_quantized and not result.quantization:
            left_out.append("the model's quantization")
        if model.has_towers and not self.plan.model_settings.get("language_model_only"):
            left_out.append(f"inputs other than text{' and images' * self._has_tested_images}")
        if why := self._arguments.parsed.not_validated:
            left_out.append(
                f"vLLM's validation of the arguments for the full-size model ({why:.200})"
            )
        return [*left_out, "the model's tokenizer and chat template"]

    def _changed_arguments(self) -> list[ChangedArgument]:
        """Return what the server's process reports as different from the user's arguments."""
        served = self._deployment
        if not (served and served.has_verdict and served.log):
            return []
        folder = Path(served.log).parent
        if not (path := folder / CHANGES_FILE).exists():
            return []
        differences = json.loads(path.read_text().replace(json.dumps(str(folder))[1:-1], "LOGS"))
        return changes.described(differences, self._arguments.every)

    def _columns(self, final_state: FinalState | None) -> tuple[list[str], list[str]]:
        """Return what each saved column holds, and warnings about the choice of layer ids."""
        depth = self._model and self._model.depth
        if self.plan.speculation or not (
            depth and (ids := layers.given_ids(self.plan.given, depth))
        ):
            return [], []
        warnings = [*filter(None, [layers.off_by_one_warning(ids, depth)])]
        if depth in ids and final_state and not final_state.gives_logits:
            warnings.append(final_state.describe(depth))
        return layers.describe_columns(ids, depth, final_state), warnings

    def summary(self) -> Checked:
        """Return the report's description of what was and was not tested."""
        plan, model, result, sizes = self.plan, self._model, self._model_result, self._real_sizes
        setting = {"card", "attention_backend", "compiler_passes", "backends"}
        setting |= {"reference", "quantization", "oracles"}
        unscaled = ["your real sizes (the length and batch limits), and the leak test"]
        served = self._deployment
        final_state = result.final_state if result else None
        columns, warnings = self._columns(final_state)
        return Checked(
            warnings=[*warnings, *connector_warnings(plan.given.get("kv_transfer_config") or {})],
            columns=columns,
            final_state=final_state.model_dump() if final_state else None,
            changes=[*plan.notes, *([sizes.summary] if sizes else [])],
            changed_arguments=self._changed_arguments(),
            clients_must_avoid=[*self._client_limits.values()],
            not_exercised=[
                *plan.not_run,
                *self._not_exercised,
                *(sizes.too_large if sizes else unscaled),
                *self._untested_model_features(),
                "the model's weights and compiled kernels",
            ],
            without_effect=changes.without_effect(self._arguments.every),
            ignored_by_vllm=self._arguments.parsed.ignored,
            parallelism=plan.parallelism,
            deployed=bool(served and (served.passed or (served.failed and has_saved(served)))),
            architecture=model.architecture if model else None,
            model_not_tested=self._untested,
            **(result.model_dump(include=setting) if result else {}),
        )
