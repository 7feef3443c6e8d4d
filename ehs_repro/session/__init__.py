"""Turns command-line options into a vLLM installation and worker processes, and runs cases."""

import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from ..cases import Case
from ..catalog.loading import CaseFile, find_patch
from ..errors import InputError
from ..followups.pool import run_jobs
from ..formats.protocol import Job
from ..installations import NEWEST_TESTED, Installation, open_installation
from ..options import DeviceChoice, GpuModelChoice, InstallationOptions, RunOptions
from ..policy import Expected, ResultWithExpectation, with_final_verdict
from ..reports import words
from ..reports.console import err, progress
from ..reports.terminal import STYLES, say
from ..results import counted
from ..runner.variables import ignored_variables
from ..runner.workers import Workers
from ..system.run_folders import new_run_directory
from .connectors import chosen_connectors
from .expectations import expected_of, has_passed


def chosen_variables(given: list[str] | None) -> dict[str, str]:
    """Parse the --env values, and warn about VLLM_* variables in the shell that are ignored."""
    variables = {}
    for setting in given or []:
        name, equals, value = setting.partition("=")
        if not (name and equals):
            raise InputError(f"--env {setting}: write it as NAME=VALUE.")
        variables[name] = value
    if ignored := [name for name in ignored_variables() if name not in variables]:
        say(
            err,
            f"Ignoring {', '.join(ignored)} from the shell's environment. To pass a variable to "
            "vLLM, use --env NAME=VALUE.",
        )
    return variables


def require_the_virtual_gpu(
    device: DeviceChoice, gpu_model: GpuModelChoice | None, races: bool
) -> None:
    """Raise InputError if --card or --races is combined with --device cuda."""
    if device is DeviceChoice.cuda and (gpu_model or races):
        option = "--card" if gpu_model else "--races"
        raise InputError(f"{option} works only on the virtual GPU; leave out --device cuda.")


def later_than_tested(release: str) -> str:
    """Return a warning if the release is newer than any that was tested, and otherwise ""."""
    if Version(release).release <= Version(NEWEST_TESTED).release:
        return ""
    return f"vLLM {release} is newer than {NEWEST_TESTED}, the newest tested release."


@contextmanager
def opened(options: InstallationOptions, device: DeviceChoice) -> Iterator[Installation]:
    """Yield the vLLM installation that the options choose, installing it first if needed.

    A real GPU as `device` needs an installation with all of vLLM's GPU libraries.
    """
    full = options.full or device is DeviceChoice.cuda
    with open_installation(
        options.vllm, options.python, progress, options.base, full
    ) as installation:
        if untested_notice := later_than_tested(installation.version):
            say(err, untested_notice)
        yield installation


class Session:
    """The validated run options of one command, from which it creates workers and jobs."""

    def __init__(self, options: RunOptions) -> None:
        """Validate the options that can be checked without vLLM. Raise InputError if one is bad."""
        self.options = options
        require_the_virtual_gpu(options.device, options.card, options.races)
        self.patches = [find_patch(patch) for patch in options.patch or []]
        self.connector, self._added_connector = chosen_connectors(options)
        self.variables = chosen_variables(options.env)
        self._numbers = itertools.count(1)

    @contextmanager
    def workers(self, vllm_options: InstallationOptions) -> Iterator[Workers]:
        """Yield the worker processes that run cases on the chosen vLLM, with a new log folder."""
        device, isolation = self.options.device, self.options.isolation
        with opened(vllm_options, device) as installation:
            directory = new_run_directory(self.options.work_dir)
            with Workers(
                installation, directory, device.value, isolation.value, self.variables
            ) as workers:
                workers.default_gpu_model = (self.options.card or GpuModelChoice.l40s).value
                yield workers

    def _with_options(self, case: Case) -> Case:
        """Apply --races, --card, --reference and --connector, unless the case sets its own."""
        gpu_model, reference = self.options.card, self.options.reference
        return case.changed(
            connector=case.connector or self._added_connector,
            races=case.races or self.options.races,
            card=case.card or (gpu_model and gpu_model.value),
            reference=case.reference or (reference and reference.value),
        )

    def expected_of(self, file: CaseFile, release: str, expect_known: bool) -> Expected:
        """Return what is expected of a case as this session runs it, which depends on --card."""
        return expected_of(replace(file, case=self._with_options(file.case)), release, expect_known)

    def job(
        self, workers: Workers, name: str, case: Case, patches: list[Path] | None = None
    ) -> Job:
        """Return the description that a worker needs to run a case, with a new numbered folder.

        The values of --patch, --connector and --tolerance are included. `patches` are applied
        before those of --patch.
        """
        return Job(
            name=name,
            case=self._with_options(case),
            tolerance=self.options.tolerance,
            directory=str(workers.directory / f"{next(self._numbers):02}-{Path(name).name[:100]}"),
            patches=[str(patch) for patch in (patches or []) + self.patches],
            connector=self.connector,
        )

    def job_for_file(self, workers: Workers, file: CaseFile) -> Job:
        """Return the job for a case file, with what the file and cases/records say about it."""
        job = self.job(workers, file.name, file.case, file.patches)
        job.every_id = file.every_id
        job.also_on_two_ranks = file.is_drafter and not file.is_swept
        is_as_recorded = job.case == file.case and workers.device == "virtual"
        release = workers.installation.version
        job.model_is_known_to_work = is_as_recorded and has_passed(file, release)
        return job

    def run(
        self, workers: Workers, files: list[CaseFile], expect_known: bool, trace: bool = False
    ) -> Iterator[tuple[ResultWithExpectation, list[str]]]:
        """Run the cases in parallel, show progress, and yield each result with its trace lines.

        With `trace`, those lines describe the writes to the hidden-state cache. Results arrive in
        the order in which the cases finish. With `expect_known`, each case is expected to show the
        bugs that are known for this vLLM release.
        """
        jobs = [self.job_for_file(workers, file).changed(trace=trace) for file in files]
        by_name = {file.name: file for file in files}
        release = workers.installation.version
        gpu = "the virtual GPU" if workers.device == "virtual" else "CUDA"
        count = counted(len(jobs), "case")
        running: list[str] = []
        with progress(f"Running {count} on vLLM {release}, on {gpu}.", False) as show:

            def started(job: Job) -> None:
                running.append(job.name)
                show(", ".join(running))

            outcomes = run_jobs(workers, jobs, self.options.at_once, self.options.timeout, started)
            with closing(outcomes):
                for done, outcome in enumerate(outcomes, 1):
                    file = by_name[outcome.result.case]
                    outcome.result.notes[:0] = file.notes
                    expected = self.expected_of(file, release, expect_known)
                    case_result = ResultWithExpectation(outcome.result, expected)
                    # Yield before printing, so that every result shown before a Ctrl-C is also in
                    # the reports.
                    yield case_result, outcome.trace
                    result = with_final_verdict(case_result)
                    running.remove(result.case)
                    show(", ".join(running))
                    line = f"[{done}/{len(jobs)}] {result.case}: {words.label(result)}"
                    say(err, f"{line} ({result.seconds:.1f} s)", STYLES[words.label(result)])
