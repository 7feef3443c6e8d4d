"""A faster, cached replacement for the step that rewrites a kernel's source for the interpreter.

Triton's own version tokenizes each kernel twice in every process.
"""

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
"""The folder through which processes share rewritten kernels, or None for no such cache."""


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _text_of(function: Any) -> str:
    """Return a function's source without its decorators, padded to keep its line numbers."""
    lines, top = inspect.findsource(function)
    start = next(at for at in range(top, len(lines)) if lines[at].lstrip().startswith("def "))
    depth = _indent(lines[start])
    # Not co_positions(), which Python 3.10 lacks.
    end = max(start + 1, *(line or 0 for _, _, line in function.__code__.co_lines()))

    def continues_definition(line: str) -> bool:
        return line.lstrip()[:1] in ("", "#", ")") or _indent(line) > depth

    text = "".join([*lines[start:end], *itertools.takewhile(continues_definition, lines[end:])])
    # Leading empty lines preserve the line numbers. An indented definition parses only inside a
    # block, so it is put under `if 1:`.
    return ("\n" * (start - 1) + "if 1:\n" if depth else "\n" * start) + text


def definition_of(function: Any) -> ast.FunctionDef:
    """Return the AST of a function's definition, with its original line numbers."""
    first: Any = ast.parse(_text_of(function)).body[0]
    return first if isinstance(first, ast.FunctionDef) else first.body[0]


def _compiled(rewriter: Any) -> CodeType:
    """Rewrite a Triton kernel for the interpreter, and return the compiled Python code.

    `rewriter` is Triton's `FunctionRewriter`, which holds the kernel and the AST transformer.
    """
    rewritten = rewriter.ast_transformer.visit(ast.Module([definition_of(rewriter.fn)], []))
    tree = ast.fix_missing_locations(rewritten)
    return compile(tree, rewriter.fn.__code__.co_filename, "exec")


def _compiled_with_cache(rewriter: Any, text: str) -> CodeType:
    """Return the Python code of a Triton kernel rewritten for the interpreter, cached on disk.

    `text` is the kernel's source. The output of the default AST transformer depends only on that
    text, so all processes can share the cache directory, `shared_folder`. Nothing is cached if that
    directory is not set, or if `rewriter` has another transformer.
    """
    if not shared_folder or rewriter.ast_transformer is not type(rewriter).ast_transformer:
        return _compiled(rewriter)
    name = hashlib.sha256((rewriter.fn.__code__.co_filename + text).encode()).hexdigest()
    if (path := shared_folder / name).exists():
        return marshal.loads(path.read_bytes())
    code = _compiled(rewriter)
    # The cache is optional. If the disk is full, vLLM should be the one to get the error.
    with contextlib.suppress(OSError):
        partial = path.with_suffix(f".{threading.get_native_id()}")
        partial.write_bytes(marshal.dumps(code))
        partial.replace(path)
    return code


def _rewrite(rewriter: Any) -> Any:
    """Return `rewriter`'s kernel as a plain Python function that Triton's interpreter can run.

    This is a faster replacement for `FunctionRewriter.rewrite_ast`.
    """
    function = rewriter.fn
    try:
        text = _text_of(function)
    except OSError:  # The function was generated at run time, and has no source file.
        return function
    # The rewritten code uses some of the interpreter's globals.
    for name, value in vars(interpreter).items():
        function.__globals__.setdefault(name, value)
    defined = dict(rewriter.kwargs)
    exec(_compiled_with_cache(rewriter, text), function.__globals__, defined)
    return defined[function.__name__]


def install() -> None:
    replace(interpreter.FunctionRewriter, rewrite_ast=_rewrite)
