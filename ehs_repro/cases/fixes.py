"""The schema of fix files, and the code that applies their edits to the text of vLLM's source.

Both the diff that `ehs-repro fix` prints and the in-memory `--patch` come from these edits.
"""

import ast
import difflib
import sys
from collections.abc import Iterable
from pathlib import Path

from pydantic import model_validator

from ..errors import InputError
from .tables import Table

# The worker imports this module in the tested vLLM's interpreter. On Python 3.10, vLLM's
# dependencies include tomli.
if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class UnrecognisedError(InputError):
    """vLLM's source does not contain the text that a fix was written for."""


class Edit(Table):
    """One change to one vLLM source file. Exactly one of `replace`, `before` and `after` is set."""

    file: str
    """The path relative to the `vllm` package."""
    within: str | None = None
    """The class or function to search, such as `Class.method`. Default: the whole file."""
    replace: str | None = None
    """The text that `new` replaces. Like `before` and `after`, it must occur exactly once."""
    before: str | None = None
    """Text that stays. `new` is inserted before the line on which this text starts."""
    after: str | None = None
    """Text that stays. `new` is inserted after the line on which this text ends."""
    new: str
    if_it_has: str = ""
    """Apply the edit only if the file contains this text, which selects the releases it is for."""
    unless_it_has: str | None = None
    """Skip the edit if the file contains this text."""
    may_lack_the_file: bool = False
    """Whether to skip the edit, rather than fail, if the release has no such file."""

    @model_validator(mode="after")
    def _has_one_place(self) -> "Edit":
        if [self.replace, self.before, self.after].count(None) != 2:
            raise ValueError("needs exactly one of the keys replace, before and after")
        return self

    def _scope(self, source: str) -> tuple[int, int]:
        """Return the start and end offsets of the class or function that `within` names."""
        if not self.within:
            return 0, len(source)
        try:
            node: ast.stmt | ast.Module = ast.parse(source)
        except SyntaxError as error:
            raise UnrecognisedError(f"vllm/{self.file} is not valid Python: {error}") from error
        for name in self.within.split("."):
            found = [
                each for each in getattr(node, "body", ()) if getattr(each, "name", "") == name
            ]
            if not found:
                raise UnrecognisedError(f"vllm/{self.file} does not define {self.within}")
            node = found[-1]
        assert isinstance(node, ast.stmt)
        lines = source.split("\n")
        start, end = (len("\n".join(lines[:count])) for count in (node.lineno - 1, node.end_lineno))
        return start, end + 1

    def applied_to(self, source: str) -> str:
        """Return the text of a vLLM source file, `source`, with this edit applied.

        The text is returned unchanged if it already has the edit, or if `if_it_has` or
        `unless_it_has` shows that the edit is for other vLLM releases. Raise UnrecognisedError
        unless the text to be edited occurs exactly once.
        """
        if self.if_it_has not in source or (self.unless_it_has and self.unless_it_has in source):
            return source
        start, end = self._scope(source)
        scope, old = source[start:end], self.replace or self.before or self.after or ""
        if self.new in scope:
            return source
        if (count := scope.count(old)) != 1:
            first = old.strip().partition("\n")[0]
            raise UnrecognisedError(
                f"vllm/{self.file} should contain `{first}` once, but contains it {count} times"
            )
        at = start + scope.index(old)
        if self.before:
            at = until = source.rfind("\n", 0, at) + 1
        elif self.after:
            at = until = source.index("\n", at + len(old) - 1) + 1
        else:
            until = at + len(old)
        return source[:at] + self.new + source[until:]


class Fix(Table):
    """A file in cases/records/fixes: the edits to vLLM's source that remove a known bug."""

    name: str
    summary: str
    edits: list[Edit]


def read_fix(path: Path) -> Fix:
    return Fix.model_validate(tomllib.loads(path.read_text("utf-8")) | {"name": path.stem})


def describe_patch(path: Path) -> str:
    """Return a Python patch's docstring, or a fix file's summary in the same "Fix: ..." form."""
    if path.suffix == ".toml":
        summary = read_fix(path).summary
        return f"Fix: {summary[:1].lower()}{summary[1:]}."
    return ast.get_docstring(ast.parse(path.read_bytes())) or ""


def changes(fixes: Iterable[Fix], package: Path) -> dict[str, tuple[str, str]]:
    """Return the text before and after the fixes, for each vLLM source file that they change.

    `package` is the folder of the `vllm` package. Nothing is written to disk. Raise
    UnrecognisedError if a fix does not match the source.
    """
    texts: dict[str, tuple[str, str]] = {}
    for fix in sorted(fixes, key=lambda fix: fix.name):
        for edit in fix.edits:
            path = package / edit.file
            if edit.may_lack_the_file and not path.exists():
                continue
            try:
                before, latest = texts.get(edit.file) or (path.read_bytes().decode(),) * 2
                texts[edit.file] = before, edit.applied_to(latest)
            except (OSError, UnicodeError, UnrecognisedError) as error:
                why = error if isinstance(error, InputError) else f"vllm/{edit.file} cannot be read"
                raise UnrecognisedError(
                    f"The fix {fix.name} does not fit this vLLM's source code: {why}."
                ) from error
    return {file: pair for file, pair in sorted(texts.items()) if pair[0] != pair[1]}


def as_diff(changed: dict[str, tuple[str, str]]) -> str:
    """Return a unified diff, with paths relative to a vLLM checkout.

    `changed` maps each file's path to its text before and after the fixes.
    """
    return "".join(
        line
        for file, (before, after) in changed.items()
        for line in difflib.unified_diff(
            before.splitlines(True), after.splitlines(True), f"a/vllm/{file}", f"b/vllm/{file}"
        )
    )
