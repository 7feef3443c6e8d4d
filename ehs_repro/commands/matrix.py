"""Cases against releases, resumable."""

from json import loads
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from ..catalog.loading import CaseFile, select_cases
from ..errors import Exit, InputError
from ..options import RunOptions, TargetOptions
from ..policy import Tried, decide
from ..reports import matrix as report
from ..reports import words
from ..reports.console import err
from ..reports.matrix import Matrix
from ..reports.outputs import Outputs
from ..reports.terminal import say
from ..results import Result
from ..session import Session
from ..session.expectations import expected_of
from ..system.journal import resuming
from ..system.redaction import redact
from ..targets import environments, index, is_path, release_for
from ..targets.budget import DiskBudget
from .across_releases import run_on

_Tried = dict[str, dict[str, Tried]]
"""By release, then by case."""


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
    outputs = Outputs(json=json, markdown=markdown)
    files, left_out = select_cases(names, include_open, include_slow)
    session = Session(run)
    tried: _Tried = {column: {} for column in _expand(vllm)}
    budget = DiskBudget(disk_budget, full or run.device == "cuda")
    interrupted = False
    try:
        _fill(tried, files, session, base, budget, restart, expect_known)
    except KeyboardInterrupt:
        interrupted = True
    cells = [(column, each) for column, by_case in tried.items() for each in by_case.values()]
    decision = decide((each for _, each in cells), interrupted)
    results: Matrix = {column: {} for column in tried}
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
    """An end such as the 0.22 of `0.21..0.22` takes in every 0.22 release."""
    low, dots, high = text.partition("..")
    if not dots:
        return SpecifierSet(text)
    low, high = Version(low).public, Version(high).public
    *first, last = Version(high).release
    end = f"<={high}" if first[1:] else "<" + ".".join(map(str, [*first, last + 1]))
    return SpecifierSet(f">={low},{end}")


def _expand(given: list[str]) -> list[str]:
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
    results: _Tried,
    files: list[CaseFile],
    session: Session,
    base: str | None,
    budget: DiskBudget,
    restart: bool,
    expect_known: bool,
) -> None:
    patches = session.patches + [patch for file in files for patch in file.patches]
    inputs = ([*results], files, [patch.read_bytes() for patch in patches], session.variables)
    with resuming("matrix", (inputs, session.options.as_arguments()), restart) as journal:
        by_name = {file.name: file for file in files}
        for key, saved in journal.done.items():
            column, _, case = key.partition(" ")
            expected = expected_of(by_name[case], column, expect_known)
            results[column][case] = Tried(Result.model_validate(saved), expected)
        if journal.done:
            say(err, f"Resuming, with {len(journal.done)} results from the interrupted run.")
        budget.check([c for c in results if not is_path(c) and len(results[c]) < len(files)])
        for column, by_case in results.items():
            todo = [file for file in files if file.name not in by_case]
            if not todo:
                continue
            # A checkout has no records, and it or an outside connector may be edited.
            is_release = not is_path(column)
            target = TargetOptions(column, base=base)
            for each in run_on(session, budget, target, todo, expect_known and is_release):
                by_case[each.result.case] = each
                if is_release and not session.connector and not each.result.errored:
                    saved = loads(redact(each.result.model_dump_json()))
                    journal.record(f"{column} {each.result.case}", saved)
