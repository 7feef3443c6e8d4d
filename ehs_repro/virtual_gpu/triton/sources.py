"""Finds a kernel's source for the interpreter, which would tokenize it twice to see its end."""

import ast
import inspect
import itertools
from typing import Any

from triton.runtime import interpreter

from ..replacing import replace


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def definition_of(function: Any) -> ast.FunctionDef:
    """Without its decorators."""
    lines, top = inspect.findsource(function)
    start = next(at for at in range(top, len(lines)) if lines[at].lstrip().startswith("def "))
    depth = _indent(lines[start])
    end = max(start + 1, *(last or 0 for _, last, _, _ in function.__code__.co_positions()))

    def goes_on(line: str) -> bool:
        return line.lstrip()[:1] in ("", "#", ")") or _indent(line) > depth

    text = "".join([*lines[start:end], *itertools.takewhile(goes_on, lines[end:])])
    # Empty lines keep each line's number. An indented definition needs a block to stand in.
    before = "\n" * (start - 1) + "if 1:\n" if depth else "\n" * start
    first: Any = ast.parse(before + text).body[0]
    return first.body[0] if depth else first


def _rewrite(rewriter: Any) -> Any:
    try:
        module = ast.Module([definition_of(rewriter.fn)], [])
    except OSError:  # It was made at run time.
        return rewriter.fn
    rewriter.filename = rewriter.fn.__code__.co_filename
    rewritten = rewriter.ast_transformer.visit(module)
    return rewriter._compile_and_exec(ast.fix_missing_locations(rewritten))


def install() -> None:
    replace(interpreter.FunctionRewriter, rewrite_ast=_rewrite)
