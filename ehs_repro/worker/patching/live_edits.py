"""Applies a fix's source edits to a module that is already imported.

All cases are forked from one import of vLLM, and each case may have different fixes. So a fix
cannot be applied by editing files on disk.
"""

import ast
import inspect
import linecache
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any


def innermost(function: Any) -> Any:
    """Return the plain function beneath its decorators and any `around` wrappers."""
    while hasattr(function, "original"):
        function = function.original
    return inspect.unwrap(getattr(function, "__func__", function))


def set_source(function: Any, source: str) -> None:
    """Replace the code of `function` with the result of compiling `source`, in place."""
    code = function.__code__
    # Compile inside an outer function that defines the same free variables, such as the `__class__`
    # that super() needs.
    outer = f"def outer({', '.join(code.co_freevars)}):" + "\n" * max(code.co_firstlineno - 1, 1)
    module = compile(outer + textwrap.indent(source, " "), code.co_filename, "exec")
    inner = next(c for c in module.co_consts if hasattr(c, "co_consts")).co_consts
    function.__code__ = next(c for c in inner if getattr(c, "co_name", "") == code.co_name)
    function.edited_source = source


def _changed(before: list[ast.stmt], after: list[ast.stmt]) -> Iterator[tuple[Any, Any]]:
    """Yield (old, new) for each statement of `after` that is new or has changed.

    `old` is the function or class of the same name in `before`, or None if there is none.
    """
    unchanged = set(map(ast.dump, before))
    by_name = {getattr(each, "name", None): each for each in before}
    for statement in after:
        if ast.dump(statement) not in unchanged:
            yield by_name.get(getattr(statement, "name", "")), statement


class _Editor:
    """Updates the objects of an imported module to match the module's new source."""

    def __init__(self, module: ModuleType, source: str) -> None:
        self._module, self._lines = module, source.splitlines(True)

    def edit(self, owner: Any, before: list[ast.stmt], after: list[ast.stmt]) -> None:
        """Apply to `owner`, a module or class, the differences between two versions of its body."""
        for old, new in _changed(before, after):
            if isinstance(old, ast.FunctionDef) and not _is_triton_kernel(new):
                first = min(each.lineno for each in (new, *new.decorator_list))
                source = textwrap.dedent("".join(self._lines[first - 1 : new.end_lineno]))
                set_source(self._function(owner, new.name), source)
            elif isinstance(old, ast.ClassDef) and not _has_new_fields(old, new):
                self._edit_class(getattr(owner, new.name), old, new)
            else:
                defined: dict[str, Any] = {}
                code = compile(ast.Module([new], []), self._file_for(new), "exec")
                exec(code, vars(self._module), defined)
                for name, value in defined.items():
                    setattr(owner, name, value)

    def _file_for(self, statement: ast.stmt) -> str:
        """Return the file name under which to compile a new statement of the module.

        Triton compiles a kernel from its source text, so the edited text is registered under a name
        of its own.
        """
        path = str(self._module.__file__)
        if _is_triton_kernel(statement):
            path = f"{path.removesuffix('.py')}_edited.py"
            linecache.cache[path] = (0, None, self._lines, path)
        return path

    def _function(self, owner: Any, name: str) -> Any:
        """Return the function that the module's source defines as `owner.name`.

        One of vLLM's class decorators may have replaced that function with a closure. The original
        is then found in the closure's cells.
        """
        function = innermost(getattr(owner, name))
        if function.__code__.co_filename == self._module.__file__:
            return function
        captured = (cell.cell_contents for cell in function.__closure__ or ())
        return next(each for each in captured if getattr(each, "__name__", "") == name)

    def _edit_class(self, cls: type, old: ast.ClassDef, new: ast.ClassDef) -> None:
        for base in new.bases[len(old.bases) :]:
            cls.__bases__ += (eval(ast.unparse(base), vars(self._module)),)
        self.edit(cls, old.body, new.body)


def _is_triton_kernel(statement: ast.stmt) -> bool:
    decorators = getattr(statement, "decorator_list", ())
    return any(ast.unparse(each).startswith("triton.jit") for each in decorators)


def _has_new_fields(old: ast.ClassDef, new: ast.ClassDef) -> bool:
    """Return True if an annotated field was added to the class or changed.

    Such a class is taken to be a dataclass, which must be redefined and cannot be edited in place.
    """
    return any(isinstance(each, ast.AnnAssign) for _, each in _changed(old.body, new.body))


def edit_module(module: ModuleType, before: str, after: str) -> None:
    """Update `module`, which was imported from the source `before`, to match the source `after`."""
    _Editor(module, after).edit(module, ast.parse(before).body, ast.parse(after).body)
