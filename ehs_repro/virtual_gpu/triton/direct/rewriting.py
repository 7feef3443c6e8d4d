"""Turns each operator, call and assignment in a kernel's source into a call of ours."""

import ast
from collections.abc import Container
from typing import Any

import triton.language as tl

NAMESPACE = "_direct"
"""The global through which the rewritten source reaches `calls`."""
_KNOWN = (
    *(ast.Assign, ast.AugAssign, ast.AnnAssign, ast.For, ast.While, ast.If, ast.Return, ast.Expr),
    *(ast.Pass, ast.BinOp, ast.UnaryOp, ast.Compare, ast.BoolOp, ast.IfExp, ast.Call, ast.keyword),
    *(ast.Attribute, ast.Name, ast.Constant, ast.Tuple, ast.List, ast.expr_context, ast.boolop),
    *(ast.operator, ast.unaryop, ast.cmpop),
)


class NotFlatError(Exception):
    """The source has other syntax, such as the subscript that gives a block a second axis."""


def _ours(name: str, *args: ast.expr, keywords: Any = ()) -> ast.Call:
    function = ast.Attribute(ast.Name(NAMESPACE, ast.Load()), name, ast.Load())
    return ast.Call(function, [*args], [*keywords])


class Transformer(ast.NodeTransformer):
    def __init__(self, source: Any, operators: Container[str], rules: dict[str, Any]) -> None:
        """`rules` has the signature of each function of the language that has a version of ours."""
        self._operators, self._local_names = operators, source.__code__.co_varnames
        self._rules = rules if source.__globals__.get("tl") is tl else {}

    def visit_Module(self, module: ast.Module) -> ast.Module:
        function: Any = module.body[0]
        if not all(isinstance(node, _KNOWN) for each in function.body for node in ast.walk(each)):
            raise NotFlatError
        function.body = [*map(self.visit, function.body)]
        return module

    def _is_global(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id not in self._local_names

    def _operation(self, operator: ast.AST, *operands: ast.expr) -> ast.Call:
        if (name := type(operator).__name__) not in self._operators:
            raise NotFlatError
        return _ours(name, *map(self.visit, operands))

    def _tested(self, node: ast.expr) -> ast.Call:
        return _ours("tested", self.visit(node))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return self._operation(node.op, node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return ast.UnaryOp(node.op, self._tested(node.operand))
        is_literal = isinstance(node.operand, ast.Constant)
        return node if is_literal else self._operation(node.op, node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if node.ops[1:]:
            raise NotFlatError
        if isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            return self.generic_visit(node)
        return self._operation(node.ops[0], node.left, *node.comparators)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return ast.BoolOp(node.op, [*map(self._tested, node.values)])

    def _branch(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _ours("tested", node.test)
        return node

    visit_If = visit_IfExp = visit_While = _branch

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if self._is_global(node):
            return node
        if isinstance(node.ctx, ast.Store):
            raise NotFlatError
        owner = _ours("boxed", self.visit(node.value))
        return _ours("bare", ast.Attribute(owner, node.attr, ast.Load()))

    def _rule_for(self, call: ast.Call) -> str | None:
        owner, _, name = ast.unparse(call.func).partition(".")
        if owner != "tl" or name not in self._rules or not self._is_global(call.func):
            return None
        try:
            self._rules[name].bind(*call.args, **{str(each.arg): None for each in call.keywords})
        except TypeError:
            return None
        return name

    def visit_Call(self, node: ast.Call) -> ast.expr:
        callee, args = node.func, [*map(self.visit, node.args)]
        keywords = [*map(self.visit, node.keywords)]
        if name := self._rule_for(node):
            call = _ours(f"tl_{name}", *args, keywords=keywords)
        elif self._is_global(callee):
            call = ast.Call(_ours("version_of", callee), args, keywords)
        elif isinstance(callee, ast.Attribute) and callee.attr == "to":
            call = _ours("to", self.visit(callee.value), *args, keywords=keywords)
        else:
            call = _ours("interpreted", self.visit(callee), *args, keywords=keywords)
        return ast.copy_location(call, node)  # A bad access is reported with its line.

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        self.generic_visit(node)
        node.value = _ours("assigned", node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        """Not in place, as another name may hold the same array."""
        if not isinstance(node.target, ast.Name):
            raise NotFlatError
        value = self._operation(node.op, ast.Name(node.target.id, ast.Load()), node.value)
        return ast.copy_location(ast.Assign([node.target], value), node)

    def visit_For(self, loop: ast.For) -> ast.AST:
        over = loop.iter
        self.generic_visit(loop)
        if not isinstance(over, ast.Call):
            raise NotFlatError
        if ast.unparse(over.func).split(".")[-1] == "range":
            given: Any = loop.iter
            loop.iter = _ours("typed_range", *given.args, keywords=given.keywords)
        return loop
