"""The `matrix` command: runs cases on several vLLM releases, and resumes if interrupted."""

from json import loads
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from ..catalog.loading import CaseFile, select_cases
from ..errors import Exit, InputError
from ..installations import environments, index, is_path, release_for
from ..installations.budget import DiskBudget
from ..options import InstallationOptions, RunOptions
from ..policy import ResultWithExpectation, decide
from ..reports import matrix as report
from ..reports import words
from ..reports.console import err
from ..reports.matrix import Matrix
from ..reports.outputs import Outputs
from ..reports.terminal import say
from ..results import Result
from ..session import Session
from ..system.journal import resuming
from ..system.redaction import redact
from .across_releases import run_on_release

_ResultsByRelease = dict[str, dict[str, ResultWithExpectation]]
"""Results with what was expected of them, by vLLM release or checkout and then by case name."""


def run_matrix(
    vllm: list[str],
    run: RunOptions,
    names: list[str] | None,
    *,
    base: str | None,
    include_open: bool,
    include_slow: bool,
    expect_known: bool,
    disk_budget: float,
    full: bool,
    restart: bool,
    json: Path | None,
    markdown: Path | None,
) -> Exit:
    """Run every selected case on every given vLLM, print the table, and write the reports."""
    outputs = Outputs(json=json, markdown=markdown)
    files, left_out = select_cases(names, include_open, include_slow)
    session = Session(run)
    by_release: _ResultsByRelease = {column: {} for column in _expand(vllm)}
    budget = DiskBudget(disk_budget, full or run.device == "cuda")
    interrupted = False
    try:
        _fill(by_release, files, session, base, budget, restart, expect_known)
    except KeyboardInterrupt:
        interrupted = True
    cells = [(column, each) for column, by_case in by_release.items() for each in by_case.values()]
    decision = decide((each for _, each in cells), interrupted)
    results: Matrix = {column: {} for column in by_release}
    for (column, _), result in zip(cells, decision.results, strict=True):
        results[column][result.case] = result
    cases = [file.name for file in files]
    report.print_matrix(outputs.console, cases, results)
    if left_out:
        say(outputs.console, "\n" + words.left_out(left_out))
    outputs.write("json", report.as_json(cases, results))
    outputs.write("markdown", report.as_markdown(cases, results))
    return decision.status


def _specifier(text: str) -> SpecifierSet:
    """Parse a range of releases, written either as '>=0.21,<0.24' or as '0.21..0.22'.

    An upper end with no patch number, such as 0.22, includes every 0.22.x release.
    """
    low, dots, high = text.partition("..")
    if not dots:
        return SpecifierSet(text)
    low, high = Version(low).public, Version(high).public
    *first, last = Version(high).release
    end = f"<={high}" if first[1:] else "<" + ".".join(map(str, [*first, last + 1]))
    return SpecifierSet(f">={low},{end}")


def _expand(given: list[str]) -> list[str]:
    """Expand the --vllm values, which may be ranges, into release numbers and checkout paths."""
    columns, named = [], []
    for text in given:
        if is_path(text):
            if not Path(text).exists():
                raise InputError(f"--vllm {text} does not exist.")
            columns.append(text)
        elif text[:1] in "<>=!~" or ".." in text:
            try:
                found = index.releases(_specifier(text))
            except (InvalidSpecifier, InvalidVersion) as error:
                raise InputError(f"--vllm {text} is not a range such as '>=0.21,<0.24'.") from error
            if not found:
                raise InputError(f"The package index has no release of vLLM in {text}.")
            columns += map(str, found)
        else:
            columns.append(release_for(text))
            named.append(columns[-1])
    index.require([release for release in named if not environments.is_installed(release)])
    return columns


def _fill(
    results: _ResultsByRelease,
    files: list[CaseFile],
    session: Session,
    base: str | None,
    budget: DiskBudget,
    restart: bool,
    expect_known: bool,
) -> None:
    """Run each case on each vLLM that is a key of `results`, and store the results there.

    Results are also saved to disk as they arrive, so that a repeated command skips the finished
    cases unless `restart` is set. `base` is the release that supplies the dependencies of a
    checkout.
    """
    patches = session.patches + [patch for file in files for patch in file.patches]
    inputs = ([*results], files, [patch.read_bytes() for patch in patches], session.variables)
    with resuming("matrix", (inputs, session.options.as_arguments()), restart) as journal:
        by_name = {file.name: file for file in files}
        for key, saved in journal.done.items():
            column, _, case = key.partition(" ")
            expected = session.expected_of(by_name[case], column, expect_known)
            results[column][case] = ResultWithExpectation(Result.model_validate(saved), expected)
        if journal.done:
            say(err, f"Resuming, with {len(journal.done)} results from the interrupted run.")
        budget.check([c for c in results if not is_path(c) and len(results[c]) < len(files)])
        for column, by_case in results.items():
            todo = [file for file in files if file.name not in by_case]
            if not todo:
                continue
            # Known bugs are listed only for releases. Results for a checkout or a user's connector
            # are not saved for resuming, because that code may be edited in the meantime.
            is_release = not is_path(column)
            vllm_options = InstallationOptions(column, base=base)
            for each in run_on_release(
                session, budget, vllm_options, todo, expect_known and is_release
            ):
                by_case[each.result.case] = each
                if is_release and not session.connector and not each.result.errored:
                    saved = loads(redact(each.result.model_dump_json()))
                    journal.record(f"{column} {each.result.case}", saved)
