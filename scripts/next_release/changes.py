"""Compares a new vLLM's results with the saved verdicts, and reports the changes in Markdown."""

from collections import defaultdict

import tomli_w

from ehs_repro.catalog import records, shipped
from ehs_repro.reports import words
from ehs_repro.reports.documents import markdown_text
from ehs_repro.results import Result

Results = dict[str, list[Result]]
"""The results of each kind of run: "cases", "architectures", "drafters" and "scripts"."""

_NO_VERDICT = "no verdict"


def _verdict_text(kind: str, result: Result) -> str:
    """Return a result's outcome in the form that cases/records/verdicts stores.

    For an architecture, this is the outcome of each layer id. For a drafter, it is the outcome of
    each check. For a case or a script, it is the verdict.
    """
    if kind == "drafters":
        checks = [f"{oracle}={state}" for oracle, state in result.oracles.items()]
        return (
            " ".join(checks or ["crashes"]) if result.verdict in ("pass", "fail") else _NO_VERDICT
        )
    if kind != "architectures":
        return words.label(result)
    return " ".join(result.ids.values()) if result.verdict in ("pass", "fail") else _NO_VERDICT


def record(release: str, results: Results) -> None:
    """Save the verdicts in cases/records/verdicts/RELEASE.toml.

    The saved verdicts of a kind of run that is not in `results` are kept.
    """
    tables: dict[str, dict[str, object]] = {
        kind: {
            r.case: _verdict_text(kind, r) for r in each if _verdict_text(kind, r) != _NO_VERDICT
        }
        for kind, each in results.items()
    }
    if "architectures" in results:
        tables["final_states"] = {
            each.case: each.final_state.model_dump(exclude_defaults=True)
            for each in results["architectures"]
            if each.final_state and each.has_verdict
        }
    text = tomli_w.dumps(records.verdicts(release) | tables)
    shipped.VERDICTS.mkdir(exist_ok=True)
    (shipped.VERDICTS / f"{release}.toml").write_text(
        f"# Written by `scripts/next-release {release} --record`.\n{text}", "utf-8"
    )


def changed_verdicts(baseline: str, results: Results, ran_whole_parts: bool) -> list[str]:
    """Return a line for each result that is an error or differs from the saved verdict.

    `baseline` is the release whose saved verdicts are compared. If `ran_whole_parts` is true, no
    single cases or architectures were selected, so a saved verdict with no new result is listed
    too.
    """
    lines = []
    for kind, each in results.items():
        recorded = records.verdicts(baseline).get(kind, {})
        for result in each:
            before, after = recorded.get(result.case, _NO_VERDICT), _verdict_text(kind, result)
            if before != after or result.verdict == "error":
                why = " ".join(words.explanations(result)[:1])
                lines.append(f"{result.case}: now {after}, previously {before}. {why}".strip())
        absent = (
            sorted(recorded.keys() - {result.case for result in each}) if ran_whole_parts else []
        )
        lines += [f"{name}: no longer exists, previously {recorded[name]}." for name in absent]
    return lines


def _missing_names(results: Results, causes: tuple[str, ...]) -> dict[str, str]:
    """Map each kernel or vLLM name that a run could not find to the cases that needed it.

    A result counts only if its cause, or that of one of its follow-up runs, is in `causes`.
    """
    cases_by_name = defaultdict(list)
    for result in (result for each in results.values() for result in each):
        result_causes = {result.cause, *(gap.cause for gap in result.gaps)}
        if result.missing and result_causes.intersection(causes):
            cases_by_name[result.missing].append(result.case)
    return {name: ", ".join(cases) for name, cases in cases_by_name.items()}


def _section(title: str, lines: list[str]) -> str:
    items = "".join(f"- {markdown_text(line)}\n" for line in lines)
    return f"\n#### {title}\n\n" + (items or "None.\n")


def report(heading: str, removed: dict[str, str], results: Results, changed: list[str]) -> str:
    """Return the Markdown report of removed vLLM names, missing kernels and changed verdicts.

    `removed` maps each removed name to a place in ehs-repro that uses it. `changed` holds the lines
    from `changed_verdicts`.
    """
    names = removed | _missing_names(results, ("harness", "patch"))
    kernels = _missing_names(results, ("virtual-gpu",))
    return (
        f"### {markdown_text(heading)}\n"
        + _section(
            "vLLM names that no longer exist", [f"{k}, used by {v}" for k, v in names.items()]
        )
        + _section(
            "Kernels and features with no CPU implementation",
            [f"{k}, needed by {v}" for k, v in kernels.items()],
        )
        + _section("Verdicts that changed", changed)
    )
