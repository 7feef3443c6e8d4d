"""Finds the vLLM names that ehs-repro uses and that a release lacks, by reading source code."""

import ast
import functools
from collections.abc import Iterator
from pathlib import Path

import ehs_repro
from ehs_repro.installations import Installation

_PACKAGE = Path(ehs_repro.__file__).parent


def source_of(installation: Installation) -> Path:
    """Return the folder that contains the installation's `vllm` package."""
    assert installation.torch, "torch must be installed, because vLLM is looked for in its folder"
    return installation.overlay or installation.torch.parent


def _dotted_names(node: ast.AST) -> Iterator[str]:
    """Yield the dotted names that an import statement imports, or that a string literal holds."""
    match node:
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom(level=0):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        case ast.Constant(value=str(text)) if text.replace(".", "_").isidentifier():
            # A string may name a module for `import_module` or for an import hook.
            yield text


def used() -> dict[str, str]:
    """Map each `vllm.*` name in ehs-repro's source to one file and line that uses it."""
    return {
        name: f"{path.relative_to(_PACKAGE.parent)}:{node.lineno}"
        for path in sorted(_PACKAGE.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_bytes()))
        for name in _dotted_names(node)
        if name.startswith("vllm.")
    }


@functools.cache
def _names_in(module: Path) -> set[str]:
    """Return the names that a module defines, imports or uses, and its string literals.

    Strings are included because vLLM exports some names lazily, by listing them as strings.
    """
    nodes = [*ast.walk(ast.parse(module.read_bytes()))]
    values = (
        getattr(node, key, None) for node in nodes for key in ("id", "name", "asname", "value")
    )
    return {name for name in values if isinstance(name, str)}


def exists(name: str, source: Path) -> bool:
    """Return whether a dotted name is a module under `source`, or occurs in its parent module."""
    path = source.joinpath(*name.split("."))
    if path.is_dir() or any(path.parent.glob(f"{path.name}.*")):
        return True
    modules = [path.parent.with_suffix(".py"), path.parent / "__init__.py"]
    return any(module.exists() and path.name in _names_in(module) for module in modules)


def gone(before: Path, after: Path) -> dict[str, str]:
    """Return the entries of `used` that exist in the vLLM source `before`, but not in `after`.

    A name that neither has is left out, because ehs-repro uses many names only on old releases.
    """
    return {
        name: place
        for name, place in used().items()
        if exists(name, before) and not exists(name, after)
    }
