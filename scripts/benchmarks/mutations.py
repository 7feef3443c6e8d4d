"""Generates the edits of vLLM's source with which the CI gate is measured.

A mutant is a small careless edit, which the gate should catch. A rename is harmless, and the gate
should survive it.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import libcst as cst
import libcst.matchers as m
from libcst.metadata import MetadataWrapper, PositionProvider

GUARDED = {
    "distributed/kv_transfer/kv_connector/v1/example_hidden_states_connector.py": ".*",
    "model_executor/models/extract_hidden_states.py": ".*",
    "v1/worker/gpu/spec_decode/extract_hidden_states.py": ".*",
    "v1/worker/gpu/block_table.py": ".*",
    "v1/worker/gpu/cudagraph_utils.py": (
        "_is_compatible|_init_candidates|dispatch|run_fullgraph|prepare_inputs_to_capture"
    ),
    "v1/worker/gpu/model_runner.py": "_dummy_run|prepare_(inputs|attn|dummy_attn)",
    "v1/worker/gpu/input_batch.py": "make_dummy|_?prepare_(prefill_inputs|pos_seq_lens).*",
    "v1/core/sched/scheduler.py": (
        "_?(preempt_request|update_after_schedule|update_draft_token_ids|free_request"
        "|connector_finished|update_from_kv_xfer_finished)|schedule"
    ),
    "v1/core/sched/utils.py": "check_stop",
    "v1/core/kv_cache_manager.py": "allocate_slots|get_computed_blocks",
    "v1/core/kv_cache_utils.py": "_?gen.*extra.*keys|hash_block_tokens|get_request_block_hasher",
    "v1/attention/backends/gdn_attn.py": "build|_stage_.*",
    "v1/attention/backends/mamba_attn.py": "_compute_common_metadata|_update_metadata_.*",
}
"""For each of vLLM's files that the gate claims to guard, a pattern for the functions in it."""

_GUARDED_STATEMENTS = {
    "schedule": "budget|lookahead|max_model_len|max_num_active|threshold|draft|spec_|num_new_tokens"
}
"""For a function that is guarded only in part, a pattern for the guarded statements.

`schedule` has 1,200 lines, and the gate claims only those about limits and lookahead.
"""
_OUTSIDE_THE_GATE = re.compile(
    "rocm|aiter"  # Other platforms.
    "|stats|iteration_details|step_timing|kv_cache_events"  # Metrics.
    "|CP_INTERLEAVE|CP_SIZE != 1|cp_size > 1|cp_interleave|cp_rank|sharded|virtual_block"
    "|pcp_manager"
    "|ec_connector|aux_output|checksum|partial_tail"  # Optional kinds of transfer.
    "|retained_hit_group_ids|replayssm|valid_state_slots"  # HiSparse and ReplaySSM.
    "|ubatch_desc|adaptive_verification|varlen_decode|repetition_detection"
    "|== PauseState.PAUSED_ALL"
)
"""The features that the gate does not claim. Code that depends on one is not mutated."""

_FLIPPED: dict[type, type] = {
    cst.LessThan: cst.LessThanEqual,
    cst.LessThanEqual: cst.LessThan,
    cst.GreaterThan: cst.GreaterThanEqual,
    cst.GreaterThanEqual: cst.GreaterThan,
    cst.Equal: cst.NotEqual,
    cst.NotEqual: cst.Equal,
    cst.Is: cst.IsNot,
    cst.IsNot: cst.Is,
    cst.In: cst.NotIn,
    cst.NotIn: cst.In,
}
_REVERSED: dict[type, type] = {
    cst.LessThan: cst.GreaterThan,
    cst.LessThanEqual: cst.GreaterThanEqual,
    cst.GreaterThan: cst.LessThan,
    cst.GreaterThanEqual: cst.LessThanEqual,
}
_SWAPPED: dict[type, type] = {
    cst.Add: cst.Subtract,
    cst.Subtract: cst.Add,
    cst.AddAssign: cst.SubtractAssign,
    cst.SubtractAssign: cst.AddAssign,
    cst.Multiply: cst.FloorDivide,
    cst.FloorDivide: cst.Modulo,
    cst.Modulo: cst.FloorDivide,
    cst.BitAnd: cst.BitOr,
    cst.BitOr: cst.BitAnd,
    cst.BitOrAssign: cst.BitAndAssign,
    cst.BitAndAssign: cst.BitOrAssign,
    cst.And: cst.Or,
    cst.Or: cst.And,
}
_OPPOSITE_NAMES = {"min": "max", "max": "min", "True": "False", "False": "True"}
_LIMIT = m.Call(m.Name("min") | m.Name("max"), [m.Arg(), m.AtLeastN(m.Arg(keyword=None), n=1)])
_LOGS = m.Expr(m.Call(m.Attribute(m.Name("logger"))))
_ONLY_REPORTS = m.Assert() | m.Raise() | m.Annotation() | m.Decorator() | _LOGS
# Triton does not compile a range whose length is not a power of two, so it has no valid mutant.
_TRITON_RANGE = m.Call(m.Attribute(m.Name("tl"), m.Name("arange")))
# A copy that blocks gives the same result.
_NON_BLOCKING = m.Arg(keyword=m.Name("non_blocking"))
_STORES_IN_AN_OBJECT = m.Assign([m.AssignTarget(m.Attribute() | m.Subscript())])
_REMOVABLE = m.Expr(m.Call()) | m.AugAssign() | m.Del() | m.Break() | m.Continue()


@dataclass(frozen=True)
class Mutant:
    """One edit of one of vLLM's files."""

    name: str
    """The file, line, column and kind of the edit, which identify it within a vLLM release."""
    file: str
    lines: range
    """The lines of the statement that is edited."""
    is_in_kernel: bool
    """Whether it is in a Triton kernel, whose lines a Python tracer does not see."""
    module: cst.Module
    old: cst.CSTNode
    new: cst.CSTNode

    def source(self) -> str:
        edited = self.module.deep_replace(self.old, self.new)
        assert isinstance(edited, cst.Module)
        return edited.code

    def describe(self) -> str:
        old, new = (" ".join(self.module.code_for_node(n).split()) for n in (self.old, self.new))
        return f"{old:.90} -> {new:.90}"


def _adjusts_a_variable(node: cst.CSTNode) -> bool:
    """Return True for an assignment that reads its own target, such as `n = min(n, limit)`."""
    if not isinstance(node, cst.Assign) or not isinstance(name := node.targets[0].target, cst.Name):
        return False
    value = ast.parse(f"({cst.Module([]).code_for_node(node.value)})")
    return any(isinstance(each, ast.Name) and each.id == name.value for each in ast.walk(value))


def _guard_conditions(function: cst.FunctionDef) -> set[cst.CSTNode]:
    """Return the condition of each `if` without an `else` whose removal is a mutant of its own.

    It is not one if the body only reports, or is one statement that another mutant removes.
    """
    line = m.SimpleStatementLine([_ONLY_REPORTS | _REMOVABLE | _STORES_IN_AN_OBJECT])
    guard = m.If(body=~m.IndentedBlock([line]), orelse=None)
    return {each.test for each in m.findall(function, guard) if isinstance(each, cst.If)}


def _replacements(node: cst.CSTNode, guards: set[cst.CSTNode]) -> Iterator[tuple[str, cst.CSTNode]]:
    if node in guards:
        yield "guard-removed", cst.Name("False", [cst.LeftParen()], [cst.RightParen()])
    if m.matches(node, _REMOVABLE | _STORES_IN_AN_OBJECT):
        yield "removed", cst.Pass()
    elif _adjusts_a_variable(node):
        yield "adjustment-removed", cst.Pass()
    elif isinstance(node, cst.Integer):
        yield "off-by-one", cst.Integer(str(node.evaluated_value + 1))
        yield "one-less", cst.parse_expression(f"({node.evaluated_value - 1})")
    elif isinstance(node, cst.Comparison):
        first, *others = node.comparisons
        for kind, operators in (("flipped", _FLIPPED), ("reversed", _REVERSED)):
            if operator := operators.get(type(first.operator)):
                changed = first.with_changes(operator=operator())
                yield kind, node.with_changes(comparisons=[changed, *others])


def _in_parentheses(node: cst.BaseExpression) -> cst.BaseExpression:
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def _expression_edits(node: cst.CSTNode) -> Iterator[tuple[str, cst.CSTNode, cst.CSTNode]]:
    """Yield the kind of each edit of an operator, an operand or a boolean, and the new node.

    The second value is the part that is edited, whose position tells `a + b + c`'s edits apart.
    """
    if isinstance(node, (cst.BinaryOperation, cst.BooleanOperation, cst.AugAssign)) and (
        swapped := _SWAPPED.get(type(node.operator))
    ):
        yield "operator-swapped", node.operator, node.with_changes(operator=swapped())
    if isinstance(node, (cst.BinaryOperation, cst.BooleanOperation)):
        yield "operand-dropped", node.right, _in_parentheses(node.left)
        if isinstance(node, cst.BooleanOperation) and not isinstance(node.left, type(node)):
            yield "operand-dropped", node.left, _in_parentheses(node.right)
    elif isinstance(node, cst.Call) and m.matches(node, _LIMIT):
        for dropped in node.args:
            others = [each for each in node.args if each is not dropped]
            alone = _in_parentheses(others[0].value)
            yield "limit-dropped", dropped, node.with_changes(args=others) if others[1:] else alone
    elif isinstance(node, cst.UnaryOperation) and m.matches(node.operator, m.Not() | m.BitInvert()):
        yield "negation-dropped", node, _in_parentheses(node.expression)
    elif isinstance(node, cst.Name) and node.value in _OPPOSITE_NAMES:
        yield "name-swapped", node, node.with_changes(value=_OPPOSITE_NAMES[node.value])


def _is_outside_the_gate(module: cst.Module, node: cst.CSTNode) -> bool:
    """Return True for a statement or an `if` branch that serves only an unclaimed feature."""
    if isinstance(node, cst.SimpleStatementLine):
        return bool(_OUTSIDE_THE_GATE.search(module.code_for_node(node.body[0])))
    if not isinstance(node, cst.If):
        return False
    only_guards_one = not node.orelse and all(
        _is_outside_the_gate(module, each) for each in node.body.body
    )
    return only_guards_one or bool(_OUTSIDE_THE_GATE.search(module.code_for_node(node.test)))


def _nodes_in(
    module: cst.Module, node: cst.CSTNode, line: cst.CSTNode
) -> Iterator[tuple[cst.CSTNode, cst.CSTNode]]:
    """Yield each node below `node` that can affect a result, with its statement or condition."""
    children = node.children
    if _is_outside_the_gate(module, node):
        children = [node.orelse] if isinstance(node, cst.If) and node.orelse else []
    for child in children:
        if not m.matches(child, _ONLY_REPORTS | _TRITON_RANGE | _NON_BLOCKING):
            is_test = child is getattr(node, "test", None) and isinstance(node, cst.BaseStatement)
            own = child if is_test or isinstance(child, cst.BaseSmallStatement) else line
            own = child.iter if isinstance(child, cst.For) else own
            yield child, own
            yield from _nodes_in(module, child, own)


def mutants_of(package: Path) -> list[Mutant]:
    """Return every mutant of the guarded functions of the vLLM in the folder `package`."""
    mutants = {}
    for file, pattern in GUARDED.items():
        wrapper = MetadataWrapper(cst.parse_module((package / file).read_text("utf-8")))
        module, places = wrapper.module, wrapper.resolve(PositionProvider)
        for function in m.findall(module, m.FunctionDef(m.Name(m.MatchRegex(pattern)))):
            assert isinstance(function, cst.FunctionDef)
            is_kernel = any("jit" in module.code_for_node(each) for each in function.decorators)
            guarded = _GUARDED_STATEMENTS.get(function.name.value, "")
            guards = _guard_conditions(function)
            for node, statement in _nodes_in(module, function.body, function):
                edits = [(kind, node, new) for kind, new in _replacements(node, guards)]
                for kind, part, new in (*edits, *_expression_edits(node)):
                    if not re.search(guarded, module.code_for_node(statement)):
                        continue
                    start, span = places[part].start, places[statement]
                    name = f"{file}:{start.line}:{start.column} {kind}"
                    lines = range(span.start.line, span.end.line + 1)
                    mutants[name] = Mutant(name, file, lines, is_kernel, module, node, new)
    return [*mutants.values()]


def private_names(package: Path) -> list[tuple[str, str]]:
    """Return (file, name) for each name that a guarded file defines and no other file mentions."""
    words = {
        path: set(re.findall(r"\w+", path.read_text("utf-8"))) for path in package.rglob("*.py")
    }
    files_with = Counter(word for each in words.values() for word in each)
    names = set()
    for file in GUARDED:
        for node in ast.walk(ast.parse((package / file).read_text("utf-8"))):
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                names.add((file, node.name))
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names.add((file, node.attr))
    # vLLM's documentation offers these to clients, and a user writes the last in a config.
    public = ("load_hidden_states", "cleanup_hidden_states", "allow_custom_save_path")
    return sorted(each for each in names if files_with[each[1]] == 1 and each[1] not in public)


def renamed(source: str, name: str) -> str:
    return re.sub(rf"\b{name}\b", f"{name}_renamed", source)
