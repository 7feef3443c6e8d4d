"""Formats results as JSON, JUnit XML and Markdown.

`outputs.py` recognises an earlier report by its first bytes, so keep the start of each format in
step with the patterns there.
"""

import json
import re
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

from ..results import Result
from . import words

SCHEMA = 1
"""The version of the JSON report format."""
Lists = dict[str, list[str]]
"""Further lists for a report, by heading, such as what a run did not test."""


def as_json(version: str, results: list[Result], **more: object) -> str:
    """Return the JSON report. Keyword arguments become additional top-level keys."""
    report = {"schema": SCHEMA, "vllm": version, "results": [r.model_dump() for r in results]}
    return json.dumps(report | more, indent=2, allow_nan=False) + "\n"


def _junit_state(result: Result) -> str | None:
    """Return the JUnit element for this result, such as "failure", or None for a pass."""
    if result.expectation == "missing":
        return "failure"
    return {"fail": "failure", "error": "error", "pass": None}.get(words.label(result), "skipped")


def as_junit(version: str, results: list[Result], lists: Lists | None = None) -> str:
    """Return the JUnit report, in which each item of `lists` is a skipped test."""
    listed = [f"{heading}: {item}" for heading, items in (lists or {}).items() for item in items]
    states = [_junit_state(result) for result in results]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=f"ehs-repro on vLLM {version}",
        tests=str(len(results) + len(listed)),
        failures=str(states.count("failure")),
        errors=str(states.count("error")),
        skipped=str(states.count("skipped") + len(listed)),
        time=f"{sum(result.seconds for result in results):.2f}",
    )
    for result, state in zip(results, states, strict=True):
        name, seconds = words.printable(result.case), str(result.seconds)
        test = ElementTree.SubElement(
            suite, "testcase", classname="ehs-repro", name=name, time=seconds
        )
        if state:
            lines = [words.printable(line) for line in words.explanations(result, most=None)]
            more = [f"log: {result.log}"] if result.log else result.notes
            detail = ElementTree.SubElement(test, state, message=lines[0])
            detail.text = "\n".join([*lines, *map(words.printable, more)])
    for text in map(words.printable, listed):
        test = ElementTree.SubElement(suite, "testcase", classname="ehs-repro", name=text, time="0")
        ElementTree.SubElement(test, "skipped", message=text)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=False) + "\n"


def markdown_text(text: str) -> str:
    """Escape text for Markdown, and join it into one line.

    An underscore inside a word is not escaped, because Markdown does not treat it as emphasis.
    """
    flat = " ".join(words.printable(text).split())
    return re.sub(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", flat)


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [[*map(markdown_text, line)] for line in (columns, ["---"] * len(columns), *rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_markdown(
    version: str, results: list[Result], notice: str = "", lists: Lists | None = None
) -> str:
    """Return the Markdown report: a heading, the optional notice, a table, findings and lists."""
    text = f"### ehs-repro on vLLM {markdown_text(version)}: {words.verdict_counts(results)}\n\n"
    if notice:
        text += f"{markdown_text(notice)}\n\n"
    text += markdown_table(words.COLUMNS, map(words.cells, results))
    notes = [
        f"- **{markdown_text(result.case)}**: {markdown_text(line)}\n"
        for result in results
        for line in words.explanations(result)
    ]
    text += "\n" + "".join(notes) if notes else ""
    for heading, items in (lists or {}).items():
        if items:
            text += f"\n#### {heading}\n\n" + "".join(
                f"- {markdown_text(each)}\n" for each in items
            )
    return text
