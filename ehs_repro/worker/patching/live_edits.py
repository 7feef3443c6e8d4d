"""Gives a module that is already imported the source of a fix.

One import of vLLM serves every case, whatever its patches, so their files cannot differ.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any


def innermost(function: Any) -> Any:
    """Under its decorators, and whatever has been put `around` it."""
    while hasattr(function, "original"):
        function = function.original
    return inspect.unwrap(function)


def set_source(function: Any, source: str) -> None:
    code = function.__code__
    # Inside a function that has its free names, such as the `__class__` that super() needs.
    outer = f"def outer({', '.join(code.co_freevars)}):" + "\n" * max(code.co_firstlineno - 1, 1)
    module = compile(outer + textwrap.indent(source, " "), code.co_filename, "exec")
    inner = next(c for c in module.co_consts if hasattr(c, "co_consts")).co_consts
    function.__code__ = next(c for c in inner if getattr(c, "co_name", "") == code.co_name)
    function.edited_source = source


def _changed(before: list[ast.stmt], after: list[ast.stmt]) -> Iterator[tuple[Any, Any]]:
    """Each statement that is new or different, after the old one of its name if there is one."""
    unchanged = set(map(ast.dump, before))
    by_name = {getattr(each, "name", None): each for each in before}
    for statement in after:
        if ast.dump(statement) not in unchanged:
            yield by_name.get(getattr(statement, "name", "")), statement


class _Editor:
    def __init__(self, module: ModuleType, source: str) -> None:
        self._module, self._lines = module, source.splitlines(True)

    def _run(self, statement: ast.stmt, names: dict[str, Any]) -> None:
        code = compile(ast.Module([statement], []), str(self._module.__file__), "exec")
        exec(code, vars(self._module), names)

    def edit(self, owner: Any, before: list[ast.stmt], after: list[ast.stmt]) -> None:
        for old, new in _changed(before, after):
            if isinstance(old, ast.FunctionDef):
                first = min(each.lineno for each in (new, *new.decorator_list))
                source = textwrap.dedent("".join(self._lines[first - 1 : new.end_lineno]))
                set_source(self._function(owner, new.name), source)
            elif isinstance(old, ast.ClassDef) and not _has_new_fields(old, new):
                self._edit_class(getattr(owner, new.name), old, new)
            else:
                defined: dict[str, Any] = {}
                self._run(new, defined)
                for name, value in defined.items():
                    setattr(owner, name, value)

    def _function(self, owner: Any, name: str) -> Any:
        """A class decorator of vLLM's may have closed over the one that was written there."""
        function = innermost(getattr(owner, name))
        if function.__code__.co_filename == self._module.__file__:
            return function
        held = (cell.cell_contents for cell in function.__closure__ or ())
        return next(each for each in held if getattr(each, "__name__", "") == name)

    def _edit_class(self, kind: type, old: ast.ClassDef, new: ast.ClassDef) -> None:
        for base in new.bases[len(old.bases) :]:
            kind.__bases__ += (eval(ast.unparse(base), vars(self._module)),)
        self.edit(kind, old.body, new.body)


def _has_new_fields(old: ast.ClassDef, new: ast.ClassDef) -> bool:
    """Then it is a dataclass, which has to be made again."""
    return any(isinstance(each, ast.AnnAssign) for _, each in _changed(old.body, new.body))


def edit_module(module: ModuleType, before: str, after: str) -> None:
    _Editor(module, after).edit(module, ast.parse(before).body, ast.parse(after).body)
