"""What `matrix` and `bisect` share: running cases on one release after another."""

from collections.abc import Iterator
from dataclasses import replace

from ..catalog.loading import CaseFile
from ..formats.protocol import Job, new_result
from ..options import TargetOptions
from ..policy import Expected, Tried
from ..reports.console import err
from ..reports.terminal import say
from ..runner.workers import CannotStartError
from ..session import Session
from ..targets import is_path
from ..targets.budget import DiskBudget
from ..targets.environments import InstallError


def run_on(
    session: Session,
    budget: DiskBudget,
    target: TargetOptions,
    files: list[CaseFile],
    expect_known: bool = False,
) -> Iterator[Tried]:
    """A release that cannot be installed or imported gives errors, and stops nothing."""
    target = replace(target, full=budget.full)
    if target.vllm and not is_path(target.vllm):
        budget.make_room_for(target.vllm)
    waiting = {file.name: file for file in files}
    try:
        with session.workers(target) as workers:
            for tried, _ in session.run(workers, files, expect_known):
                del waiting[tried.result.case]
                yield tried
    except (InstallError, CannotStartError) as error:
        say(err, str(error), "yellow")
        for file in waiting.values():
            job = Job(name=file.name, case=file.case, directory="")
            yield Tried(new_result(job, "machine", str(error)), Expected(target.vllm or ""))
