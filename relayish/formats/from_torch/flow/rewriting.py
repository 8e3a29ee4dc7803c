"""Compiles a function again, with its loops and branches as calls that take their bodies.

Run by itself, the new code does what the old did, and at the same places of the same file.
"""

from __future__ import annotations

import ast
import functools
import re
from types import CodeType
from typing import Any

from relayish.diagnostics.spans import cached_source
from relayish.formats.from_torch import syntax
from relayish.formats.from_torch.flow import hooks
from relayish.formats.from_torch.flow.liveness import Liveness, assigned, own_nodes
from relayish.formats.from_torch.flow.normal_form import FLOW, NormalForm, only_checks, written

_MARK = "<relayish's hooks>"
_STEPPED = {"range", "enumerate", "zip", "reversed", "unbind", "split", "chunk"}
_BEYOND = (ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.NamedExpr, ast.TryStar)
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


class Unreadable(Exception):
    pass


def _definition(code: CodeType) -> ast.FunctionDef | ast.Lambda:
    def starts(node: Any) -> int:
        return int(min(x.lineno for x in (node, *getattr(node, "decorator_list", ()))))

    found = [
        node
        for node in ast.walk(syntax.parsed(cached_source(code.co_filename)))
        if isinstance(node, _FUNCTIONS) and starts(node) == code.co_firstlineno
        if getattr(node, "name", "<lambda>") == code.co_name
    ]
    if len(found) != 1:
        raise Unreadable("its source is not at hand")
    for node in ast.walk(found[0]):
        name = getattr(node, "attr", "") or getattr(node, "id", "")
        if isinstance(node, _BEYOND) or re.fullmatch(r"locals|eval|exec|__.*[^_]", name):
            raise Unreadable(f"its function has `{ast.unparse(node)}`")
    return found[0]


@functools.lru_cache(maxsize=256)
def rewritten(code: CodeType, file: str) -> CodeType:
    """Code objects that are equal may come from different files."""
    node = _Rewriter.function(_definition(code))
    inner = node if isinstance(node, ast.stmt) else ast.copy_location(ast.Expr(node), node)
    # A function's own name must stay the global or the free variable that it was.
    own = f"global {code.co_name}" if isinstance(node, ast.stmt) else "pass"
    own = "pass" if code.co_name in code.co_freevars else own
    outer = written(f"def outer({', '.join(code.co_freevars)}):\n  {own}\n  IT", node, IT=[inner])
    for part in ast.walk(tree := ast.Module(outer, [])):
        if isinstance(part, ast.Attribute) and getattr(part.value, "id", "") == FLOW:
            part.value = ast.copy_location(ast.Constant(_MARK), part.value)
    try:
        made = _inner(
            _inner(compile(ast.fix_missing_locations(tree), file, "exec"), "outer"), code.co_name
        )
    except SyntaxError as cause:
        raise Unreadable(cause.msg) from None
    if made.co_freevars != code.co_freevars or made.co_argcount != code.co_argcount:
        raise Unreadable("its source has changed")
    return _hooked(made).replace(co_qualname=code.co_qualname)


def _inner(code: CodeType, name: str) -> CodeType:
    return [x for x in code.co_consts if isinstance(x, CodeType) and x.co_name == name][-1]


def _hooked(code: CodeType) -> CodeType:
    def constant(x: Any) -> Any:
        return (
            _hooked(x)
            if isinstance(x, CodeType)
            else hooks
            if isinstance(x, str) and x == _MARK
            else x
        )

    return code.replace(co_consts=(*map(constant, code.co_consts), hooks))


def is_rewritten(code: CodeType) -> bool:
    return bool(code.co_consts) and code.co_consts[-1] is hooks


def _expression(text: str, at: ast.AST, **parts: Any) -> ast.expr:
    (made,) = written(f"[{text}]", at, **parts)
    found: ast.expr = made.value.elts[0]  # type: ignore[attr-defined]
    return found


def _called(node: ast.AST) -> str:
    func = node.func if isinstance(node, ast.Call) else None
    return getattr(func, "id", "") or getattr(func, "attr", "")


def _stepped(node: ast.expr) -> ast.expr:
    """What is looped over, with its length left open."""
    if not isinstance(node, ast.Call) or _called(node) not in _STEPPED:
        return node
    nested = _called(node) in ("enumerate", "zip", "reversed")
    args = [node.func, *(_stepped(arg) if nested else arg for arg in node.args)]
    return ast.copy_location(
        ast.Call(_expression(f"{FLOW}.steps", node), args, node.keywords), node
    )


def _only_stepped(body: list[ast.stmt]) -> set[str]:
    """The variables that are only looped over, measured or indexed."""
    fine = set[ast.AST]()
    for node in (nodes := [x for one in body for x in ast.walk(one)]):
        if isinstance(node, ast.For | ast.comprehension):
            fine.add(node.iter)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            fine.add(node.value)
        elif isinstance(node, ast.Call) and _called(node) in (
            "len",
            "enumerate",
            "zip",
            "reversed",
        ):
            fine.update(node.args)
    loads = [x for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)]
    return {x.id for x in loads} - {x.id for x in loads if x not in fine}


class _Rewriter(ast.NodeTransformer):
    def __init__(self, body: list[ast.stmt], first: str) -> None:
        self.live, self.stepped, self.first = Liveness(body), _only_stepped(body), first
        self.depth = 0
        """How many bodies, which are now functions, are around this point."""

    @classmethod
    def function(cls, node: Any) -> Any:
        params = [x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)]
        if isinstance(node, ast.Lambda):
            node.body = cls([], "").visit(node.body)
            return node
        body = NormalForm().block(node.body)
        outer = [x for x in own_nodes(body) if isinstance(x, ast.Nonlocal)]
        own = assigned(body) - {*params, *(name for x in outer for name in x.names)}
        declared = [f"nonlocal {', '.join(x.names)}" for x in outer]
        declared += (f"{name}: object" for name in sorted(own))
        node.body = written("\n".join(declared), node) + cls(body, "".join(params[:1]))._block(body)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        return self.function(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        return node

    def visit_Nonlocal(self, node: ast.Nonlocal) -> Any:
        return written("pass", node)

    def _block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        made: list[ast.stmt] = self.generic_visit(ast.Module(body, [])).body  # type: ignore[attr-defined]
        return made

    def _closure(self, heading: str, body: list[ast.stmt], at: ast.AST) -> list[ast.stmt]:
        names = ", ".join(sorted(assigned(body)))
        self.depth += 1
        text = f"def {heading}:\n  {f'nonlocal {names}' if names else 'pass'}\n  BODY"
        made = written(text, at, BODY=self._block(body))
        self.depth -= 1
        return made

    def visit_If(self, node: ast.If) -> Any:
        if only_checks(node):
            node.orelse = self._block(node.orelse)
            return node
        test, live = self.visit(node.test), tuple(sorted(self.live.after[node]))
        return [
            *self._closure("__then__()", node.body, node.test),
            *self._closure("__else__()", node.orelse, node.test),
            *written(
                f"__how__ = {FLOW}.branch(TEST, __then__, __else__, {live})\n"
                f"if __how__ is not None: return __how__{'' if self.depth else '.value'}",
                node.test, TEST=test,
            ),
        ]  # fmt: skip

    def visit_For(self, node: ast.For) -> Any:
        body = written("TARGET = __item__", node.target, TARGET=node.target) + node.body
        items, live = _stepped(self.visit(node.iter)), tuple(sorted(self.live.between[node]))
        return [
            *self._closure("__step__(__item__)", body, node.iter),
            *written(f"{FLOW}.loop(ITEMS, __step__, {live})", node.iter, ITEMS=items),
        ]

    def visit_Break(self, node: ast.Break) -> Any:
        return written(f"return {FLOW}.BREAK", node)

    def visit_Continue(self, node: ast.Continue) -> Any:
        return written(f"return {FLOW}.CONTINUE", node)

    def visit_Return(self, node: ast.Return) -> Any:
        value = self.visit(node.value or ast.Constant(None))
        return written(f"return {FLOW}.Returned(X)" if self.depth else "return X", node, X=value)

    def visit_Assert(self, node: ast.Assert) -> Any:
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        text = "TARGET = X" if node.value else "pass"
        return self._block(written(text, node, TARGET=node.target, X=node.value))

    def visit_Assign(self, node: ast.Assign) -> Any:
        node.targets, node.value = [*map(self.visit, node.targets)], self.visit(node.value)
        node.value = (
            self._given(node.targets[0], node.value) if len(node.targets) == 1 else node.value
        )
        return node

    def _given(self, target: ast.expr, value: ast.expr) -> ast.expr:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            if not any(isinstance(x, ast.Starred) for x in (*target.elts, *value.elts)):
                value.elts[: len(target.elts)] = map(self._given, target.elts, value.elts[:])
        return _stepped(value) if getattr(target, "id", "") in self.stepped else value

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        parts = {
            "TEST": self.visit(node.test),
            "A": self.visit(node.body),
            "B": self.visit(node.orelse),
        }
        return _expression(f"{FLOW}.choose(TEST, lambda: A, lambda: B)", node.test, **parts)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        *firsts, made = map(self.visit, node.values)
        for first in reversed(firsts):
            text = f"{FLOW}.short_circuit(A, lambda: B, {isinstance(node.op, ast.Or)})"
            made = _expression(text, first, A=first, B=made)
        return made

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        node.operand = self.visit(node.operand)
        is_not = isinstance(node.op, ast.Not)
        return _expression(f"{FLOW}.negated(X)", node, X=node.operand) if is_not else node

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        self.generic_visit(node)
        if len(node.generators) > 1 or node.generators[0].ifs:
            return node
        (one,) = node.generators
        parts = {"ITEMS": _stepped(one.iter), "X": node.elt, "TARGET": one.target}
        text = f"{FLOW}.collect(ITEMS, lambda __item__: [X for TARGET in [__item__]][0])"
        return _expression(text, one.iter, **parts)

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        name = getattr(node.func, "id", "")
        if name == "super" and not node.args and self.first:
            return _expression(f"super(__class__, {self.first})", node)
        if name in hooks.BUILTINS and not node.keywords:
            node.args.insert(0, node.func)
            node.func = _expression(f"{FLOW}.builtin", node)
        return node
