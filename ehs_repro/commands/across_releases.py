"""Runs cases on one of several vLLM releases, for `matrix` and `bisect`."""

from collections.abc import Iterator
from dataclasses import replace

from ..catalog.loading import CaseFile
from ..formats.protocol import Job, new_result
from ..installations import is_path
from ..installations.budget import DiskBudget
from ..installations.environments import InstallError
from ..options import InstallationOptions
from ..policy import Expected, ResultWithExpectation
from ..reports.console import err
from ..reports.terminal import say
from ..runner.workers import CannotStartError
from ..session import Session


def run_on_release(
    session: Session,
    budget: DiskBudget,
    vllm_options: InstallationOptions,
    files: list[CaseFile],
    expect_known: bool = False,
) -> Iterator[ResultWithExpectation]:
    """Install one vLLM within the disk budget, run the cases on it, and yield their results.

    If that vLLM cannot be installed or imported, yield an error result for each remaining case
    instead of raising, so that the caller can continue with other releases. With `expect_known`,
    each case is expected to show the bugs that are known for this release.
    """
    vllm_options = replace(vllm_options, full=budget.full)
    if vllm_options.vllm and not is_path(vllm_options.vllm):
        budget.make_room_for(vllm_options.vllm)
    waiting = {file.name: file for file in files}
    try:
        with session.workers(vllm_options) as workers:
            for case_result, _ in session.run(workers, files, expect_known):
                del waiting[case_result.result.case]
                yield case_result
    except (InstallError, CannotStartError) as error:
        say(err, str(error), "yellow")
        for file in waiting.values():
            job = Job(name=file.name, case=file.case, directory="")
            yield ResultWithExpectation(
                new_result(job, "machine", str(error)), Expected(vllm_options.vllm or "")
            )
