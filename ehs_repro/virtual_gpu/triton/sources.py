"""Rewrites a kernel for the interpreter, which would tokenize it twice in every process."""

import ast
import contextlib
import hashlib
import inspect
import itertools
import marshal
import threading
from pathlib import Path
from types import CodeType
from typing import Any

from triton.runtime import interpreter

from ..replacing import replace

shared_folder: Path | None = None
"""Where the processes of one run keep the kernels that they have rewritten."""


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _text_of(function: Any) -> str:
    """Without its decorators, and on its own lines."""
    lines, top = inspect.findsource(function)
    start = next(at for at in range(top, len(lines)) if lines[at].lstrip().startswith("def "))
    depth = _indent(lines[start])
    end = max(start + 1, *(last or 0 for _, last, _, _ in function.__code__.co_positions()))

    def goes_on(line: str) -> bool:
        return line.lstrip()[:1] in ("", "#", ")") or _indent(line) > depth

    text = "".join([*lines[start:end], *itertools.takewhile(goes_on, lines[end:])])
    # Empty lines keep each line's number. An indented definition needs a block to stand in.
    return ("\n" * (start - 1) + "if 1:\n" if depth else "\n" * start) + text


def definition_of(function: Any) -> ast.FunctionDef:
    first: Any = ast.parse(_text_of(function)).body[0]
    return first if isinstance(first, ast.FunctionDef) else first.body[0]


def _compiled(rewriter: Any) -> CodeType:
    rewritten = rewriter.ast_transformer.visit(ast.Module([definition_of(rewriter.fn)], []))
    tree = ast.fix_missing_locations(rewritten)
    return compile(tree, rewriter.fn.__code__.co_filename, "exec")


def _compiled_once_in_a_run(rewriter: Any, text: str) -> CodeType:
    """The interpreter's rewriting depends on the text alone, so one case's serves the next."""
    if not shared_folder or rewriter.ast_transformer is not type(rewriter).ast_transformer:
        return _compiled(rewriter)
    name = hashlib.sha256((rewriter.fn.__code__.co_filename + text).encode()).hexdigest()
    if (path := shared_folder / name).exists():
        kept: CodeType = marshal.loads(path.read_bytes())
        return kept
    code = _compiled(rewriter)
    with contextlib.suppress(OSError):  # A full disk is for vLLM to meet.
        partial = path.with_suffix(f".{threading.get_native_id()}")
        partial.write_bytes(marshal.dumps(code))
        partial.replace(path)
    return code


def _rewrite(rewriter: Any) -> Any:
    function = rewriter.fn
    try:
        text = _text_of(function)
    except OSError:  # It was made at run time.
        return function
    for name, value in vars(interpreter).items():  # The rewritten code uses some of them.
        function.__globals__.setdefault(name, value)
    defined = dict(rewriter.kwargs)
    exec(_compiled_once_in_a_run(rewriter, text), function.__globals__, defined)
    return defined[function.__name__]


def install() -> None:
    replace(interpreter.FunctionRewriter, rewrite_ast=_rewrite)
