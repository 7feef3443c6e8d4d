"""Rules for the source code that import-linter cannot express."""

import ast
import functools
import re

import pytest

from ..helpers import ROOT

PACKAGE = ROOT / "ehs_repro"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}


def is_string(node):
    return isinstance(node, ast.JoinedStr) or isinstance(getattr(node, "value", None), str)


def is_a_condition(node):
    called = getattr(getattr(node, "func", None), "id", None)
    is_negated = isinstance(getattr(node, "op", None), ast.Not)
    name = getattr(node, "id", None) or getattr(node, "attr", "")
    is_test = isinstance(node, (ast.Compare, ast.BoolOp)) or is_negated
    return is_test or called in ("bool", "any", "all") or name.startswith(("is_", "has_"))


def strings_times_conditions(source):
    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
        if is_string(node.left) and is_a_condition(node.right)
    ]


def test_no_string_is_multiplied_by_a_condition():
    assert strings_times_conditions('"s" * (count > 1)') == [1]
    assert [name for name, source in SOURCES.items() if strings_times_conditions(source)] == []


@functools.cache
def names_used(source):
    return {*_names_in(source)}


def _names_in(source):
    """Yield attribute accesses (`Exit.PASSED`), constant keywords and dict keys (`key=`)."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            yield from (node.attr, f"{getattr(node.value, 'id', '')}.{node.attr}")
        elif isinstance(node, ast.keyword) and isinstance(node.value, ast.Constant):
            yield f"{node.arg}="
        elif isinstance(node, ast.Dict):
            yield from (f"{key.value}=" for key in node.keys if isinstance(key, ast.Constant))


@pytest.mark.parametrize(
    ("name", "example", "users"),
    [
        ("Exit.PASSED", "status = Exit.PASSED", ["policy.py"]),
        ("Exit.FAILED", "return (\n Exit\n.FAILED)", ["policy.py"]),
        ("verdict=", "Result(verdict = 'pass')", ["policy.py"]),
        ("expectation=", "result.changed(**{'expectation': known})", ["policy.py"]),
        ("model_copy", "copy = result.model_copy", []),
    ],
)
def test_only_policy_py_sets_verdicts_and_nothing_uses_model_copy(name, example, users):
    assert name in names_used(example)
    assert [file for file, source in SOURCES.items() if name in names_used(source)] == users


def test_code_that_the_worker_imports_avoids_what_python_3_10_lacks():
    """The worker runs in the tested vLLM's interpreter, which may be Python 3.10."""
    too_new = re.compile(r"^import tomllib|\.co_positions\(|\.co_qualname|\.add_note\(", re.M)
    assert too_new.search("import os\nimport tomllib")
    parts = ("worker/", "virtual_gpu/", "cases/", "formats/", "system/")
    shared = {file: source for file, source in SOURCES.items() if file.startswith(parts)}
    assert "cases/fixes.py" in shared
    assert [file for file, source in shared.items() if too_new.search(source)] == []
