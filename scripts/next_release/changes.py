"""What differs from the recorded verdicts, as Markdown."""

from collections import defaultdict

import tomli_w

from ehs_repro.catalog import records, shipped
from ehs_repro.reports import words
from ehs_repro.reports.documents import markdown_text
from ehs_repro.results import Result

Results = dict[str, list[Result]]
"""Under `cases`, `architectures`, `drafters` and `scripts`."""

_NO_VERDICT = "no verdict"


def _verdict(kind: str, result: Result) -> str:
    """Of an architecture, what came of each layer id. Of a drafter, what each oracle said."""
    if kind == "drafters":
        said = [f"{oracle}={state}" for oracle, state in result.oracles.items()]
        return " ".join(said or ["crashes"]) if result.verdict in ("pass", "fail") else _NO_VERDICT
    if kind != "architectures":
        return words.label(result)
    return " ".join(result.ids.values()) if result.verdict in ("pass", "fail") else _NO_VERDICT


def record(release: str, results: Results) -> None:
    tables = {
        kind: {r.case: _verdict(kind, r) for r in each if _verdict(kind, r) != _NO_VERDICT}
        for kind, each in results.items()
    }
    text = tomli_w.dumps(records.verdicts(release) | tables)
    shipped.VERDICTS.mkdir(exist_ok=True)
    (shipped.VERDICTS / f"{release}.toml").write_text(
        f"# Written by `scripts/next-release {release} --record`.\n{text}", "utf-8"
    )


def changed_verdicts(baseline: str, results: Results, is_whole: bool) -> list[str]:
    lines = []
    for kind, each in results.items():
        recorded = records.verdicts(baseline).get(kind, {})
        for result in each:
            before, after = recorded.get(result.case, _NO_VERDICT), _verdict(kind, result)
            if before != after or result.verdict == "error":
                why = " ".join(words.explanations(result)[:1])
                lines.append(f"{result.case}: {after}, and was {before}. {why}".strip())
        absent = sorted(recorded.keys() - {result.case for result in each}) if is_whole else []
        lines += [f"{name}: no longer there, and was {recorded[name]}." for name in absent]
    return lines


def _lacking(results: Results, causes: tuple[str, ...]) -> dict[str, str]:
    """What was found missing, and in which runs."""
    needing = defaultdict(list)
    for result in (result for each in results.values() for result in each):
        seen = {result.cause, *(gap.cause for gap in result.gaps)}
        if result.missing and seen.intersection(causes):
            needing[result.missing].append(result.case)
    return {name: ", ".join(cases) for name, cases in needing.items()}


def _section(title: str, lines: list[str]) -> str:
    items = "".join(f"- {markdown_text(line)}\n" for line in lines)
    return f"\n#### {title}\n\n" + (items or "None.\n")


def report(heading: str, gone: dict[str, str], results: Results, changed: list[str]) -> str:
    names = gone | _lacking(results, ("harness", "patch"))
    stand_ins = _lacking(results, ("virtual-gpu",))
    return (
        f"### {markdown_text(heading)}\n"
        + _section("Names that are gone", [f"{k}, used by {v}" for k, v in names.items()])
        + _section("Missing stand-ins", [f"{k}, needed by {v}" for k, v in stand_ins.items()])
        + _section("Verdicts that changed", changed)
    )
