"""Tests whether vLLM saves each layer id of an architecture correctly, from 0 to the last.

The model runs in eager mode, with CUDA graphs, and on two tensor-parallel ranks, and the runs are
combined into one result.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ..cases import Case, Request
from ..catalog.architectures import gpu_model_for, with_prompts_past_window
from ..errors import NoVerdictError
from ..formats.protocol import NO_GRAPHS, Job, new_result
from ..results import Gap, IdState, Result
from ..runner.jobs import Outcome, not_started, run_job
from ..runner.questions import survey
from ..runner.workers import BrokenWorkerError, Workers
from .control import failed_without_extraction, run_model_control
from .naming import name_findings

_WORST_FIRST: list[IdState] = ["wrong", "crashes", "refused", "right"]
_GRAPHS: dict[str, Any] = {
    "enforce_eager": False,
    "compilation_config": {"cudagraph_capture_sizes": [4, 48]},
}
_SMALL_GRAPHS = _GRAPHS | {"compilation_config": {"cudagraph_capture_sizes": [16]}}
# This workload is small because each rank costs as much as a whole single-rank run. The total
# number of prompt tokens is odd, so that it does not split evenly between the ranks.
_FOR_TWO_RANKS = [
    Request(prompt_len=3, max_tokens=2, include_output_tokens=True),
    Request(prompt_len=10),
]


class _RunWithoutVerdictError(Exception):
    """Stops testing an architecture, because the run in `result` neither passed nor failed."""

    def __init__(self, result: Result) -> None:
        self.result = result


def _stopped_state(result: Result) -> IdState | None:
    """Return the state to record for every layer id of a run that saved no hidden states.

    That is "refused" if the run was skipped, and "crashes" if it failed before saving any file.
    Return None for any other run.
    """
    if result.skipped:
        return "refused"
    has_files = any(request.hidden_states_shape for request in result.requests)
    return "crashes" if result.failed and not has_files else None


@dataclass
class _LayerIdSweep:
    """The runs of one architecture, and what they have shown about each layer id."""

    workers: Workers
    job: Job
    window: int
    """The scaled-down model's sliding window in tokens, or 0 if it has none."""
    timeout: float
    spare: ThreadPoolExecutor | None
    """An executor that does the CUDA graph run while the eager run is going, if a core is idle."""
    early_graph_run: Future[Outcome] | None = None
    """The CUDA graph run that `spare` started, with the layer ids of the latest eager run.

    A CUDA graph run always uses the ids of the latest eager run, so this run can be reused.
    """
    states: dict[int, IdState] = field(default_factory=dict)
    labelled_results: list[tuple[str, Result]] = field(default_factory=list)
    """The result of each run so far, with a label such as "In eager mode"."""
    notes: list[str] = field(default_factory=list)
    model_works: bool = False
    """Whether the model is known to work, so that a crash needs no rerun without extraction."""

    def _job(self, ids: list[int], graphs: bool) -> Job:
        case: Case = self.job.case.changed(layers=ids)
        # A prompt longer than the attention window is slow if the window cannot be scaled down,
        # so only the eager run has one.
        if graphs:
            case.engine = case.engine | _GRAPHS
            case.needs = [*(need for need in case.needs if need != "past-windows"), "graph-replay"]
        else:
            case = with_prompts_past_window(self.window, case)
        name = f"{'graphs' if graphs else 'eager'}-{ids[0]}-{ids[-1]}"
        return self.job.follow_up(f"/{name}", case=case, measures_final_state=not graphs)

    def run(self, ids: list[int], graphs: bool = False, is_first: bool = False) -> Result:
        """Run the architecture with these layer ids, in eager mode or with CUDA graphs.

        After a crash, a hang or wrong generated output, rerun the model without extraction, unless
        it is already known to work. Raise _RunWithoutVerdictError if that rerun fails too, or if
        the run itself ends in an error.

        `is_first` marks the first run, which has every layer id. If that run saves no file, the
        rerun is skipped, because the next run, with fewer ids, may show that the model works.
        """
        job = self._job(ids, graphs)
        if self.spare and not graphs:
            if self.early_graph_run:
                self.early_graph_run.cancel()
            in_graphs = self._job(ids, graphs=True)
            self.early_graph_run = self.spare.submit(run_job, self.workers, in_graphs, self.timeout)
        started = self.early_graph_run if graphs else None
        result = (started.result() if started else run_job(self.workers, job, self.timeout)).result
        if result.errored:
            raise _RunWithoutVerdictError(result)
        if not result.needs_control:
            self.model_works |= not _stopped_state(result)
        elif not (self.model_works or (is_first and _stopped_state(result))):
            if control := run_model_control(self.workers, job, self.timeout):
                raise _RunWithoutVerdictError(control)
            self.model_works = True
        return result

    def run_on_two_ranks(self) -> None:
        """Run the architecture again with tensor_parallel_size=2.

        Use the layer ids that passed on one rank, so that any new failure comes from parallelism.
        If none passed, use all ids except those of the embedding and the last layer's output.
        """
        right = sorted(layer for layer, state in self.states.items() if state == "right")
        ids = right or sorted(self.states)[1:-1]
        case = self.job.case
        # On an H100 or a B200, compiling the model fuses each all-reduce with the norm after it.
        is_compiled = self.workers.device == "cuda" or gpu_model_for(case) != "l40s"
        on_two = case.changed(
            layers=ids,
            engine=case.engine
            | {"tensor_parallel_size": 2}
            | (_SMALL_GRAPHS if is_compiled else {}),
            requests=_FOR_TWO_RANKS,
            needs=["tensor-ranks"],
            variants=[each.changed(needs=None) for each in case.variants],
        )
        job = self.job.follow_up("/ranks", case=on_two)
        result = run_job(self.workers, job, self.timeout).result
        if result.skipped or result.refused_keys == ["tensor_parallel_size"]:
            return self.notes.append(f"With two ranks, the model was not run: {result.reason}")
        if result.needs_control:
            result = failed_without_extraction(self.workers, job, self.timeout) or result
        if result.cause == "reference":  # The model fails on two ranks even without extraction.
            return self.notes.append(
                "With two ranks, there is no verdict, so only the single-rank runs count. "
                f"{result.reason}"
            )
        if not result.has_verdict:
            reason = f"With tensor_parallel_size=2: {result.reason}"
            raise _RunWithoutVerdictError(result.changed(reason=reason))
        self.record_run(ids, result, "With tensor_parallel_size=2")

    def record_run(self, ids: list[int], result: Result, where: str) -> None:
        """Store a run's result, and mark each layer id in `ids` right, wrong, crashes or refused.

        An id keeps its worst state over all runs. `where` is a phrase such as "In eager mode",
        which prefixes the run's messages.
        """
        wrong = {layer for request in result.requests for layer in request.wrong_layers}
        # A fault in the file as a whole, or in generation, counts against every layer id.
        if result.failed and not wrong:
            wrong = set(ids)
        for layer in ids:
            state = _stopped_state(result) or ("wrong" if layer in wrong else "right")
            self.states[layer] = min(state, self.states.get(layer, state), key=_WORST_FIRST.index)
        self.labelled_results.append((where, name_findings(self.workers, result)))

    def find_working_ids(self, depth: int) -> list[int]:
        """Return the layer ids with which the engine runs in eager mode, or [] if it never does.

        Models capture id 0 (the embedding) and id `depth` (the last layer's output) with separate
        code, so either id alone can stop the engine. They are left out one at a time, and then
        together.
        """
        every = [*range(depth + 1)]
        results_without: dict[tuple[int, ...], Result] = {}
        for left_out in ((), (depth,), (0,), (0, depth)):
            ids = [layer for layer in every if layer not in left_out]
            results_without[left_out] = result = self.run(ids, is_first=not left_out)
            if not _stopped_state(result):
                self.record_run(ids, result, "In eager mode")
                for end in left_out:
                    with_this_end = tuple(other for other in left_out if other != end)
                    self.record_run(
                        [end], results_without[with_this_end], f"With id {end} among the layer ids"
                    )
                return ids
        self.record_run(
            every,
            results_without[0, depth],
            f"With any id list that was tried, even one without layer ids 0 and {depth}",
        )
        return []

    def result(self) -> Result:
        """Merge the runs so far into one result, with all faults and each layer id's outcome."""
        failed = [(where, each) for where, each in self.labelled_results if each.failed]
        findings = [
            finding.changed(message=f"{where}: {finding.message}")
            for where, each in failed
            for finding in each.findings
        ]
        ran = [each for _, each in self.labelled_results]
        refusals = [(where, each) for where, each in self.labelled_results if each.skipped]
        notes = [f"{where}: {each.reason}" for where, each in refusals] + self.notes
        if any(NO_GRAPHS in each.notes for each in ran):
            notes.append(NO_GRAPHS)
        # The combined result takes its log and other fields from the first run that failed.
        shown = failed[0][1] if failed else ran[0]
        return shown.with_code_paths_of(ran).changed(
            ids={str(layer): self.states[layer] for layer in sorted(self.states)},
            final_state=next((each.final_state for each in ran if each.final_state), None),
            findings=findings,
            lacks=sorted({feature for each in ran for feature in each.lacks}),
            reason=findings[0].message if findings else shown.reason,
            notes=[*dict.fromkeys(shown.notes + notes)],
            edges=sorted({edge for each in ran for edge in each.edges}),
            peak_memory_mb=max(each.peak_memory_mb or 0 for each in ran),
        )


def _run_sweep(
    workers: Workers, job: Job, timeout: float, spare: ThreadPoolExecutor | None
) -> Result:
    """Test each layer id of the job's architecture in eager mode, CUDA graphs and two ranks.

    If a run ends in an error after an earlier one failed, the result is still a failure. `spare`,
    if given, runs the CUDA graph test in parallel with the eager one.
    """
    try:
        (known,) = survey(workers, [job.case.model], timeout, job.case.depth).values()
    except BrokenWorkerError as error:
        return not_started(job, error)
    except NoVerdictError as error:
        return new_result(job, "harness", str(error))
    if known.cause:
        return new_result(job, known.cause, known.reason)
    sweep = _LayerIdSweep(workers, job, known.window, timeout, spare)
    try:
        if ids := sweep.find_working_ids(known.depth):
            sweep.record_run(ids, sweep.run(ids, graphs=True), "With CUDA graphs")
        sweep.run_on_two_ranks()
    except _RunWithoutVerdictError as error:
        if not any(each.failed for _, each in sweep.labelled_results):
            return error.result
        assert error.result.cause
        gap = Gap(
            cause=error.result.cause,
            reason=f"Not every test of this model could be completed. {error.result.reason}",
        )
        return sweep.result().changed(gaps=[gap], missing=error.result.missing)
    return sweep.result()


def run_every_id(workers: Workers, job: Job, timeout: float, has_spare_core: bool) -> Outcome:
    """Run the job's architecture with every layer id, and return the combined outcome.

    With `has_spare_core`, the eager run and the CUDA graph run go in parallel.
    """
    started = time.monotonic()
    with ThreadPoolExecutor(1) as spare:
        result = _run_sweep(workers, job, timeout, spare if has_spare_core else None)
        spare.shutdown(cancel_futures=True)
    result.seconds = round(time.monotonic() - max(started, workers.imported_at), 2)
    return Outcome(result, [])
