"""Turns options into a target with workers, and case files into results."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from packaging.version import Version

from ..cases import Case
from ..catalog.loading import CaseFile, find_patch
from ..errors import InputError
from ..followups.pool import run_jobs
from ..formats.protocol import Connector, Job
from ..options import CardChoice, DeviceChoice, RunOptions, TargetOptions
from ..policy import Tried, judged
from ..reports import words
from ..reports.console import err, progress
from ..reports.terminal import STYLES, say
from ..results import counted
from ..runner.variables import stray_variables
from ..runner.workers import Workers
from ..system.run_folders import new_run_directory
from ..targets import NEWEST_TESTED, Target, open_target
from .expectations import expected_of


def chosen_variables(given: list[str] | None) -> dict[str, str]:
    variables = {}
    for setting in given or []:
        name, equals, value = setting.partition("=")
        if not (name and equals):
            raise InputError(f"--env {setting}: write it as NAME=VALUE.")
        variables[name] = value
    if ignored := [name for name in stray_variables() if name not in variables]:
        say(err, f"Ignoring {', '.join(ignored)} from the shell; --env passes a variable on.")
    return variables


def require_the_virtual_gpu(device: DeviceChoice, card: CardChoice | None, races: bool) -> None:
    if device is DeviceChoice.cuda and (card or races):
        option = "--card" if card else "--races"
        raise InputError(f"{option} is a part of the virtual GPU; leave out --device cuda.")


def _connector(options: RunOptions) -> Connector | None:
    if options.connector is None:
        if options.reader or options.connector_config:
            raise InputError("--reader and --connector-config need --connector.")
        return None
    module, _, name = options.connector.partition(":")
    reader = options.reader or f"{module}:read_hidden_states"
    for option, text in (("--connector", options.connector), ("--reader", reader)):
        if text.count(":") != 1 or not all(
            map(str.isidentifier, text.replace(":", ".").split("."))
        ):
            raise InputError(f"{option} {text}: write it as package.module:name.")
    try:
        config = dict(json.loads(options.connector_config or "{}"))
    except (ValueError, TypeError) as error:
        raise InputError(f"--connector-config is not a JSON object: {error}.") from error
    folders = ["", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    paths = [str(Path(folder).absolute()) for folder in folders]
    return Connector(
        module=module, name=name, reader=reader, extra_config=config, import_paths=paths
    )


def later_than_tested(release: str) -> str:
    """A sentence that says so, or nothing."""
    if Version(release).release <= Version(NEWEST_TESTED).release:
        return ""
    return f"vLLM {release} is later than {NEWEST_TESTED}, the newest tested."


@contextmanager
def opened(options: TargetOptions, device: DeviceChoice) -> Iterator[Target]:
    full = options.full or device is DeviceChoice.cuda
    with open_target(options.vllm, options.python, progress, options.base, full) as target:
        if later := later_than_tested(target.version):
            say(err, later)
        yield target


class Session:
    def __init__(self, options: RunOptions) -> None:
        """Everything that can be refused without a target is refused here."""
        self.options = options
        require_the_virtual_gpu(options.device, options.card, options.races)
        self.patches = [find_patch(patch) for patch in options.patch or []]
        self.connector = _connector(options)
        self.variables = chosen_variables(options.env)
        self._numbers = itertools.count(1)

    @contextmanager
    def workers(self, target: TargetOptions) -> Iterator[Workers]:
        device, isolation = self.options.device, self.options.isolation
        with opened(target, device) as found:
            directory = new_run_directory(self.options.work_dir)
            with Workers(
                found, directory, device.value, isolation.value, self.variables
            ) as workers:
                yield workers

    def _with_options(self, case: Case) -> Case:
        """What a case says for itself stays."""
        card, reference = self.options.card, self.options.reference
        changes = {
            "races": case.races or self.options.races,
            "card": case.card or (card and card.value),
            "reference": case.reference or (reference and reference.value),
        }
        return case.changed(**changes)

    def job(
        self, workers: Workers, name: str, case: Case, patches: list[Path] | None = None
    ) -> Job:
        return Job(
            name=name,
            case=self._with_options(case),
            tolerance=self.options.tolerance,
            directory=str(workers.directory / f"{next(self._numbers):02}-{Path(name).name[:100]}"),
            patches=[str(patch) for patch in (patches or []) + self.patches],
            connector=self.connector,
        )

    def run(
        self, workers: Workers, files: list[CaseFile], expect_known: bool, trace: bool = False
    ) -> Iterator[tuple[Tried, list[str]]]:
        """Each case as it finishes, with its trace. Progress is shown."""
        jobs = [self.job(workers, file.name, file.case, file.patches) for file in files]
        for job, file in zip(jobs, files, strict=True):
            job.trace, job.every_id = trace, file.every_id
            job.also_on_two_ranks = file.is_drafter and not file.is_swept
        by_name = {file.name: file for file in files}
        release = workers.target.version
        gpu = "the virtual GPU" if workers.device == "virtual" else "CUDA"
        count = counted(len(jobs), "case")
        running: list[str] = []
        with progress(
            f"Running {count} on vLLM {workers.target.version}, on {gpu}.", False
        ) as show:

            def started(job: Job) -> None:
                running.append(job.name)
                show(", ".join(running))

            outcomes = run_jobs(workers, jobs, self.options.at_once, self.options.timeout, started)
            with closing(outcomes):
                for done, outcome in enumerate(outcomes, 1):
                    file = by_name[outcome.result.case]
                    outcome.result.notes[:0] = file.notes
                    tried = Tried(outcome.result, expected_of(file, release, expect_known))
                    yield tried, outcome.trace  # First, so that what is shown is in the reports.
                    result = judged(tried)
                    running.remove(result.case)
                    show(", ".join(running))
                    line = f"[{done}/{len(jobs)}] {result.case}: {words.label(result)}"
                    say(err, f"{line} ({result.seconds:.1f} s)", STYLES[words.label(result)])
