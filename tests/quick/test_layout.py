"""Who may import whom, read from the source, so that an import inside a function counts too."""

import ast
from importlib.util import resolve_name

import pytest

from ..helpers import ROOT

FORMATS = {"cases", "results", "events", "protocol", "searches", "audits", "errors", "layer_ids"}
MAY_IMPORT = {
    **dict.fromkeys(FORMATS, FORMATS),
    "system": {"errors"},
    "virtual_gpu": set(),
    "catalog": FORMATS,
    "reports": FORMATS | {"system"},
    "targets": FORMATS | {"system"},
    "reference": set(),
    "audit": FORMATS | {"system", "reference"},
    "runner": FORMATS | {"system", "targets"},
    "worker": FORMATS | {"system", "virtual_gpu", "reference"},
    "commands": FORMATS | {"system", "targets", "runner", "catalog", "reports", "audit"},
    "cli": FORMATS | {"system", "targets", "runner", "catalog", "reports", "commands"},
    "__init__": set(),
    "__main__": {"cli"},
}


def imports_of(path):
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


IMPORTS = [
    (path.relative_to(ROOT / "ehs_repro").with_suffix("").as_posix(), name)
    for path in (ROOT / "ehs_repro").rglob("*.py")
    for name in imports_of(path)
]


def test_each_part_imports_only_what_lies_below_it():
    pairs = {
        (module.split("/")[0], name.split(".")[1])
        for module, name in IMPORTS
        if name.startswith("ehs_repro.")
    }
    assert {(own, other) for own, other in pairs if other not in MAY_IMPORT[own] | {own}} == set()


@pytest.mark.parametrize(
    ("libraries", "allowed"),
    [
        (
            ("torch.", "transformers.", "triton."),
            ("worker/", "virtual_gpu/", "audit/recompute", "reference"),
        ),
        (("vllm.",), ("worker/compat/", "worker/patches/", "virtual_gpu/")),
    ],
)
def test_heavy_libraries_stay_in_their_folders(libraries, allowed):
    users = {module for module, name in IMPORTS if f"{name}.".startswith(libraries)}
    assert users
    assert {module for module in users if not module.startswith(allowed)} == set()


@pytest.mark.parametrize(
    ("part", "forbidden"),
    [
        ("judge", ("observers", "drivers", "event_log", "compat.engine", "compat.hooks")),
        ("observers", ("judge", "drivers")),
    ],
)
def test_the_judge_and_the_observers_share_only_events(part, forbidden):
    names = {name for module, name in IMPORTS if module.startswith(f"worker/{part}/")}
    assert any(name.startswith("ehs_repro.events") for name in names)
    prefixes = tuple(f"ehs_repro.worker.{each}" for each in forbidden)
    assert {name for name in names if name.startswith(prefixes)} == set()
