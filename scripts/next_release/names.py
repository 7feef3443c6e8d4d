"""The names that the harness imports from vLLM, looked for in a release's source."""

import ast
import functools
from collections.abc import Iterator
from pathlib import Path

import ehs_repro
from ehs_repro.installations import Installation

_PACKAGE = Path(ehs_repro.__file__).parent


def source_of(installation: Installation) -> Path:
    """The folder that holds its package `vllm`."""
    assert installation.torch, "vLLM is installed beside torch"
    return installation.overlay or installation.torch.parent


def _dotted(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom(level=0):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        case ast.Constant(value=str(text)) if text.replace(".", "_").isidentifier():
            yield text  # As given to import_module, or to a hook on a module's import.


def used() -> dict[str, str]:
    """Each name, with a place that uses it."""
    return {
        name: f"{path.relative_to(_PACKAGE.parent)}:{node.lineno}"
        for path in sorted(_PACKAGE.rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_bytes()))
        for name in _dotted(node)
        if name.startswith("vllm.")
    }


@functools.cache
def _spelt_in(module: Path) -> set[str]:
    """Strings count too, since vLLM exports some names lazily."""
    nodes = [*ast.walk(ast.parse(module.read_bytes()))]
    spelt = (
        getattr(node, key, None) for node in nodes for key in ("id", "name", "asname", "value")
    )
    return {name for name in spelt if isinstance(name, str)}


def exists(name: str, source: Path) -> bool:
    path = source.joinpath(*name.split("."))
    if path.is_dir() or any(path.parent.glob(f"{path.name}.*")):
        return True
    modules = [path.parent.with_suffix(".py"), path.parent / "__init__.py"]
    return any(module.exists() and path.name in _spelt_in(module) for module in modules)


def gone(before: Path, after: Path) -> dict[str, str]:
    """Many are only for old releases, so a name counts only if the earlier source has it."""
    return {
        name: place
        for name, place in used().items()
        if exists(name, before) and not exists(name, after)
    }
