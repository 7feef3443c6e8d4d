"""Generates the reference pages that need no test run: cases.md, bugs.md and conditions.md."""

from collections.abc import Callable, Iterable
from pathlib import Path

from ehs_repro.cases import BugRecord
from ehs_repro.cases.fixes import describe_patch
from ehs_repro.catalog import records, shipped
from ehs_repro.catalog.fixes import diff_of
from ehs_repro.catalog.loading import CaseFile, shipped_cases
from ehs_repro.installations import NEWEST_TESTED
from ehs_repro.results import CONDITIONS

from .markdown import table, write_page

# A bug's example command uses the first of these releases on which its case triggers the bug.
_EXAMPLE_RELEASES = (NEWEST_TESTED, "0.22.0", "0.31.0", "0.19.1", "0.28.0", "0.35.0", "0.34.0")
_EFFECT_TITLES = {
    "corrupts-data": "Wrong data",
    "kills-engine": "Engine crashes",
    "spoils-drafts": "Worse drafts",
    "leaves-debris": "Orphan files",
    "wastes-time": "Slower",
}


def _code_list(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _report_link(url: str) -> str:
    """Return a link to a GitHub issue or pull request, labelled with its project and number."""
    *_, project, _, number = url.split("/")
    return f"[{'vLLM' if project == 'vllm' else project} {number}]({url})"


def _bug_link(bug: BugRecord) -> str:
    """Return the bug's name, linked to its public report or else to its entry in bugs.md."""
    link = f"[`{bug.name}`]({bug.report or f'bugs.md#{bug.name}'})"
    return f"{link} (withdrawn)" if bug.withdrawn else link


def _patch_text(path: Path) -> str:
    """Return a patch's description on one line, starting with "Fix: " or "Fault: "."""
    text = " ".join(describe_patch(path).split())
    if not text.startswith(("Fix: ", "Fault: ")):
        raise ValueError(f'The docstring of {path} must start with "Fix: " or "Fault: ".')
    return text


def _patches_of_kind(kind: str) -> dict[str, str]:
    """Return the description of each shipped patch whose kind is "Fix" or "Fault", by name."""
    described = {}
    for name, path in shipped.patch_files().items():
        prefix, _, text = _patch_text(path).partition(": ")
        if prefix == kind:
            described[name] = text[0].upper() + text[1:]
    return described


def _case_table(files: Iterable[CaseFile], faults: dict[str, str]) -> str:
    """Return a table of cases, with the known bugs and injected faults that each one detects.

    `faults` maps each fault's name to its description, which names cases in backticks.
    """
    rows = []
    for file in files:
        names = dict.fromkeys(reference.name for reference in file.case.bugs)
        bugs = [_bug_link(records.bug(name)) for name in names]
        if file.case.upstream and file.case.upstream.report:
            bugs.append(f"Based on {_report_link(file.case.upstream.report)}")
        detected = [name for name, text in faults.items() if f"`{file.name}`" in text]
        link = f"[`{file.name}`](../cases/{file.path.relative_to(shipped.CASES).as_posix()})"
        rows.append([link, file.case.summary, ", ".join(bugs), _code_list(detected)])
    return table(["Case", "What it checks", "Recorded bugs", "Injected faults"], rows)


def _fix_table() -> str:
    rows = []
    for name, text in _patches_of_kind("Fix").items():
        bugs = [_bug_link(bug) for bug in records.all_bugs() if bug.fix == name]
        form = "Diff" if name in shipped.fix_files() else "Python"
        rows.append([f"`{name}`", form, text, ", ".join(bugs)])
    return table(["Patch", "Form", "Effect of the patch", "Bugs fixed"], rows)


def cases_text() -> str:
    """Return the tables of cases, publicly reported bugs, fixes and injected faults."""
    files, faults = shipped_cases(), _patches_of_kind("Fault")
    passing = [file for file in files if not file.is_open]
    reported = [
        [f"`{bug.name}`", bug.summary, f"`{bug.affected}`", _report_link(bug.report)]
        for bug in records.all_bugs()
        if bug.report
    ]
    parts = [
        "## Default cases",
        _case_table((file for file in passing if not file.case.slow), faults),
        "## Slow cases",
        "`run-all --slow` adds these. Each takes longer than a default case of its area.",
        _case_table((file for file in passing if file.case.slow), faults),
        "## Open cases",
        f"vLLM {NEWEST_TESTED} still fails these. `run-all --open` adds them.",
        _case_table((file for file in files if file.is_open), faults),
        "## Bugs with a public report",
        "Each bug's file in [`cases/records/bugs/`](../cases/records/bugs) explains why it occurs. "
        "[Bugs](bugs.md) describes those that have no report.",
        table(["Bug", "Symptom", "Affected releases", "Report"], reported),
        "## Fixes",
        "`--patch NAME` applies any of these in memory for one run. "
        "[`ehs-repro fix`](fix.md) can also print or install the ones that are diffs.",
        _fix_table(),
        "## Injected faults",
        "`--patch NAME` breaks vLLM on purpose, to show that a check detects the fault.",
        table(["Patch", "Fault"], [[f"`{name}`", text] for name, text in faults.items()]),
    ]
    return "\n\n".join(parts)


def _example_command(bug: BugRecord, files: list[CaseFile]) -> str:
    """Return a command that reproduces the bug, preferring a case that lists the bug first."""
    cases_of_bug = [file for file in files if bug.name in [each.name for each in file.case.bugs]]
    file = min(
        cases_of_bug, key=lambda file: (file.case.bugs[0].name != bug.name, len(file.case.bugs))
    )
    release = next(
        release
        for release in _EXAMPLE_RELEASES
        if bug.name in [each.name for each in file.bugs_on(release)]
    )
    return f"ehs-repro case {file.name} --vllm {release}"


def _remedy(bug: BugRecord) -> str:
    """Return a sentence that says how to fix the bug, or that no fix is shipped."""
    if diff_of(bug):
        return f"`ehs-repro fix {bug.name}` prints the fix."
    if bug.fix:
        return f"`--patch {bug.fix}` fixes it for a test run."
    return f"No fix is shipped. {bug.redesign}".rstrip()


def bugs_text() -> str:
    """Return an entry for each bug that has no public report, grouped by its effect."""
    files, parts = shipped_cases(), []
    unreported = [bug for bug in records.all_bugs() if not (bug.report or bug.withdrawn)]
    for effect, title in _EFFECT_TITLES.items():
        parts.append(f"## {title}")
        for bug in (each for each in unreported if each.effect == effect):
            related = "".join(f" {_report_link(url)} {how}." for url, how in bug.related.items())
            parts += [
                f"### {bug.name}",
                f"**{bug.summary}.** {bug.cause}{related}",
                f"Affects `{bug.affected}`. {_remedy(bug)}",
                f"    {_example_command(bug, files)}",
            ]
    parts.append("## Withdrawn")
    for bug in (each for each in records.all_bugs() if each.withdrawn):
        parts += [
            f"### {bug.name}",
            f"**{bug.summary}.** This turned out not to be a bug. {bug.withdrawn}",
        ]
    return "\n\n".join(parts)


def conditions_text() -> str:
    """Return the table of conditions, each with the first shipped case that needs it."""
    files = shipped_cases()
    rows = [
        [f"`{name}`", meaning, next((f"`{f.name}`" for f in files if name in f.case.needs), "")]
        for name, meaning in CONDITIONS.items()
    ]
    return table(["Condition", "Occurs when", "Example case"], rows)


PAGES: dict[str, Callable[[], str]] = {
    "bugs.md": bugs_text,
    "cases.md": cases_text,
    "conditions.md": conditions_text,
}
"""For each page, the function that returns its generated part."""


def write_reference() -> None:
    for page, generate in PAGES.items():
        write_page(page, generate())
