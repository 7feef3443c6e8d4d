"""Writes every command's report files, and refuses to overwrite any other kind of file."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from rich.console import Console

from ..errors import InputError
from ..results import Result
from ..system.files import check_writable, write_atomically
from ..system.redaction import redact
from . import documents
from .console import err

ReportKind = Literal["json", "junit", "markdown", "html", "regenerate"]
"""The kinds of report. Each is named after the command-line option that requests it.

"regenerate" is `audit`'s list of the data files to generate again.
"""

STANDARD_OUTPUT = Path("-")
_BYTES_TO_RECOGNISE = 1 << 16
_DATA_SUFFIX = r"\.(safetensors|pt|ckpt|ckpt\.gz)"
# Patterns for the start of each kind of report. They must keep matching the reports of every
# released version of ehs-repro, or those reports could no longer be overwritten.
_REPORT_START: dict[ReportKind, bytes] = {
    "json": rb'\{\s*"schema": \d+,\s*"(vllm|files|runs)"',
    "junit": rb'<testsuites>\s*<testsuite name="ehs-repro',
    "markdown": rb"### ehs-repro on vLLM|\| case \|.*\n\| --- \|",
    "html": rb"<!doctype html>\n.*<title>Audit of hidden states</title>",
    "regenerate": rf"([^\0\n]*{_DATA_SUFFIX}\n)+\Z|([^\0]*{_DATA_SUFFIX}\0)+\Z".encode(),
}
_INPUT_NAME = re.compile(rf".*({_DATA_SUFFIX}|\.(lock|jsonl|toml|py|ya?ml))", re.DOTALL)


def _is_replaceable(path: Path, kind: ReportKind) -> bool:
    """Return True if the file is an earlier report of this kind, or is empty, as from mktemp."""
    with path.open("rb") as file:
        start = file.read(_BYTES_TO_RECOGNISE)
    if not start:
        # Keep an empty file that is named like an input. For example, a failed save leaves an empty
        # data file, which `audit` must be able to find.
        return not _INPUT_NAME.fullmatch(path.resolve().name)
    if kind == "regenerate" and len(start) == _BYTES_TO_RECOGNISE:
        start = start[: max(start.rfind(b"\n"), start.rfind(b"\0")) + 1]
    return bool(re.match(_REPORT_START[kind], start))


class Outputs:
    """Writes the reports that a command was asked for.

    Create this object before the work starts, so that a bad path is refused early. `paths` maps
    each ReportKind to its file, and `inputs` lists files that must never be overwritten.
    """

    def __init__(self, inputs: Iterable[Path | None] = (), **paths: Path | None) -> None:
        self._paths = {kind: path for kind, path in paths.items() if path}
        self._inputs = [path for path in inputs if path and os.path.exists(path)]
        if len({os.path.realpath(path) for path in self._paths.values()}) < len(self._paths):
            raise InputError("Two reports cannot be written to one place; give each its own path.")
        for kind in _REPORT_START:
            if self._paths.get(kind, STANDARD_OUTPUT) != STANDARD_OUTPUT:
                self._check(kind)
        takes_stdout = STANDARD_OUTPUT in self._paths.values()
        self.console = err if takes_stdout else Console(highlight=False)
        """The console for human-readable text: standard error if a report uses standard output."""

    def _check(self, kind: ReportKind) -> None:
        """Raise InputError if this report's path cannot be written, or must not be replaced.

        Only an empty file or an earlier report of this kind may be replaced, and never an input.
        """
        check_writable(path := self._paths[kind])
        if not path.is_file():
            return
        if any(map(path.samefile, self._inputs)):
            raise InputError(f"--{kind} {path} is also an input; give another file to write.")
        try:
            is_replaceable = _is_replaceable(path, kind)
        except OSError as error:
            raise InputError(f"--{kind} {path} cannot be read: {error.strerror}.") from error
        if not is_replaceable:
            raise InputError(
                f"--{kind} {path} would replace a file that is not an earlier --{kind} report. "
                f"Give --{kind} a new file name, or remove that file first."
            )

    def write(self, kind: ReportKind, text: str | Iterable[str]) -> None:
        """Write one report, if it was requested. A large report may be passed in pieces."""
        if not (path := self._paths.get(kind)):
            return
        pieces = [text] if isinstance(text, str) else text
        # The --regenerate list is not redacted, because scripts need its paths exactly as they are.
        pieces = pieces if kind == "regenerate" else map(redact, pieces)
        data = (piece.encode("utf-8", "surrogateescape") for piece in pieces)
        if path == STANDARD_OUTPUT:
            sys.stdout.buffer.writelines(data)
            return
        # Check the path again, because a file may have appeared there during a long run.
        self._check(kind)
        try:
            write_atomically(path, data)
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from error

    def write_results(
        self,
        version: str,
        results: list[Result],
        notice: str = "",
        json: str | None = None,
        lists: documents.Lists | None = None,
    ) -> None:
        """Write the JSON, JUnit and Markdown reports. `json`, if given, is the JSON to write."""
        self.write("json", json or documents.as_json(version, results))
        self.write("junit", documents.as_junit(version, results, lists))
        self.write("markdown", documents.as_markdown(version, results, notice, lists))
