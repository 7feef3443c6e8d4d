"""Rewrites a Triton kernel's AST so that the kernel runs on NumPy values, not Triton tensors.

Each operator, call and assignment is made to go through a helper function.
"""

import ast
from collections.abc import Container
from typing import Any

import triton.language as tl

NAMESPACE = "_direct"
"""The global through which a rewritten kernel finds its helpers. `calls.install` defines it."""
_SUPPORTED_NODES = (
    *(ast.Assign, ast.AugAssign, ast.AnnAssign, ast.For, ast.While, ast.If, ast.Return, ast.Expr),
    *(ast.Pass, ast.BinOp, ast.UnaryOp, ast.Compare, ast.BoolOp, ast.IfExp, ast.Call, ast.keyword),
    *(ast.Attribute, ast.Name, ast.Constant, ast.Tuple, ast.List, ast.expr_context, ast.boolop),
    *(ast.operator, ast.unaryop, ast.cmpop),
)


class UnsupportedSyntaxError(Exception):
    """The kernel cannot be rewritten to run on NumPy values, because of syntax like `x[:, None]`.

    The kernel then runs in Triton's interpreter.
    """


def _helper_call(name: str, *args: ast.expr, keywords: Any = ()) -> ast.Call:
    """Return the AST of the call `_direct.name(*args)`. `_direct` holds the NumPy helpers."""
    function = ast.Attribute(ast.Name(NAMESPACE, ast.Load()), name, ast.Load())
    return ast.Call(function, [*args], [*keywords])


class Transformer(ast.NodeTransformer):
    """Rewrites one Triton kernel to run on NumPy values, or raises UnsupportedSyntaxError."""

    def __init__(self, source: Any, operators: Container[str], rules: dict[str, Any]) -> None:
        """Prepare to rewrite the function `source`.

        `operators` holds the names of the supported `ast` operator classes. `rules` maps the name
        of each `tl.*` function that has a NumPy implementation to that implementation's signature.
        """
        self._operators, self._local_names = operators, source.__code__.co_varnames
        self._rules = rules if source.__globals__.get("tl") is tl else {}

    def visit_Module(self, module: ast.Module) -> ast.Module:
        function: Any = module.body[0]
        if not all(
            isinstance(node, _SUPPORTED_NODES) for each in function.body for node in ast.walk(each)
        ):
            raise UnsupportedSyntaxError
        function.body = [*map(self.visit, function.body)]
        return module

    def _is_global(self, node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id not in self._local_names

    def _operation(self, operator: ast.AST, *operands: ast.expr) -> ast.Call:
        if (name := type(operator).__name__) not in self._operators:
            raise UnsupportedSyntaxError
        return _helper_call(name, *map(self.visit, operands))

    def _condition(self, node: ast.expr) -> ast.Call:
        return _helper_call("as_condition", self.visit(node))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return self._operation(node.op, node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return ast.UnaryOp(node.op, self._condition(node.operand))
        is_literal = isinstance(node.operand, ast.Constant)
        return node if is_literal else self._operation(node.op, node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if node.ops[1:]:
            raise UnsupportedSyntaxError
        if isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            return self.generic_visit(node)
        return self._operation(node.ops[0], node.left, *node.comparators)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return ast.BoolOp(node.op, [*map(self._condition, node.values)])

    def _branch(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _helper_call("as_condition", node.test)
        return node

    visit_If = visit_IfExp = visit_While = _branch

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if self._is_global(node):
            return node
        if isinstance(node.ctx, ast.Store):
            raise UnsupportedSyntaxError
        owner = _helper_call("to_triton", self.visit(node.value))
        return _helper_call("to_numpy", ast.Attribute(owner, node.attr, ast.Load()))

    def _rule_for(self, call: ast.Call) -> str | None:
        """Return the called `tl.*` function's name if its NumPy version takes these arguments.

        Return None if it does not, or if `call` calls anything else.
        """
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
            call = _helper_call(f"tl_{name}", *args, keywords=keywords)
        elif self._is_global(callee):
            call = ast.Call(_helper_call("direct_callee", callee), args, keywords)
        elif isinstance(callee, ast.Attribute) and callee.attr == "to":
            call = _helper_call("to", self.visit(callee.value), *args, keywords=keywords)
        else:
            call = _helper_call("call_interpreter", self.visit(callee), *args, keywords=keywords)
        # Keep the line number, which the error for an out-of-bounds access reports.
        return ast.copy_location(call, node)

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        self.generic_visit(node)
        node.value = _helper_call("as_assigned", node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        """Rewrite `x += y` as `x = x + y`, because another name may refer to the same array."""
        if not isinstance(node.target, ast.Name):
            raise UnsupportedSyntaxError
        value = self._operation(node.op, ast.Name(node.target.id, ast.Load()), node.value)
        return ast.copy_location(ast.Assign([node.target], value), node)

    def visit_For(self, loop: ast.For) -> ast.AST:
        over = loop.iter
        self.generic_visit(loop)
        if not isinstance(over, ast.Call):
            raise UnsupportedSyntaxError
        if ast.unparse(over.func).split(".")[-1] == "range":
            given: Any = loop.iter
            loop.iter = _helper_call("typed_range", *given.args, keywords=given.keywords)
        return loop
