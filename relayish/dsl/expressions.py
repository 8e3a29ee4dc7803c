"""Reads expressions. Each gives a plain Python value if it is known now, and else a graph node.

The reader is one object, in layers: `Expressions`, `Calls`, `Statements`, `Branches`, `Loops`.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from relayish import ops
from relayish.diagnostics import Error, Source, Span, error, suggest
from relayish.diagnostics.provenance import Path, made_at, span_of
from relayish.dsl import refusals, statics
from relayish.dsl.outer import Surroundings
from relayish.dsl.scopes import Key, Scope
from relayish.dsl.source import FunctionNode, Sealed
from relayish.dsl.statics import is_plain, placed
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.arrays import is_array
from relayish.ir.data import Record, as_type
from relayish.ir.dims import Dim, Symbol
from relayish.ir.graph import Node
from relayish.ir.linker import Linker
from relayish.ir.lowering import Lowering
from relayish.ops import tuples


class Poisoned(Exception):
    """This expression uses one whose mistake has been reported."""


POISON = object()


class Expressions(Lowering):
    def __init__(self, linker: Linker, source: Source, names: Mapping[str, Any]) -> None:
        super().__init__(linker)
        self.source, self.names = source, names
        self.outer = Surroundings(linker.outside, source, names)
        self.scope: Scope | None = None
        self.env: dict[Key, Any] = {}
        self.type_variables: dict[str, ty.Type] = {}
        self.params: list[ir.Var] = []

    def span(self, node: ast.AST) -> Span:
        return span_of(node, self.source)

    def key(self, name: str) -> Key:
        return self.scope.key(name) if self.scope else (None, name)

    def local_function(self, node: FunctionNode) -> Any:
        raise refusals.unsupported("a function", self.span(node), "define it with `def`")

    def names_attribute(self, owner: Any, name: str) -> bool:
        if isinstance(self.names, Sealed):
            return name in self.names.attributes(owner)
        return not name.startswith("__") and hasattr(owner, name)

    def use(self, value: Any) -> Any:
        """A variable's value, as an expression sees it."""
        return value

    def emit(self, span: Span, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a function that makes graph nodes, and emit those now, in Python's order."""
        with graph.staging(span):
            return self._emitted(build(*args, **kwargs), span)

    def _emitted(self, value: Any, span: Span) -> Any:
        if type(value) is tuple:
            return tuple(self._emitted(item, span) for item in value)
        if not isinstance(value, Node):
            return value
        node = graph.wrap(self.atom(value, span), span)
        node.length = value.length
        return node

    def operand(self, value: Any, span: Span) -> ir.Atom:
        with graph.staging(span):
            return self.atom(value, span)

    def leaf(self, value: Any, span: Span, name: str) -> ir.Atom:
        if isinstance(value, Dim):
            return self.atom(self._size(value, span), span)
        return super().leaf(value, value.span if isinstance(value, _PLACED) else span, name)

    def _size(self, size: Dim, span: Span) -> Any:
        """A named size as a value: read it off a parameter whose annotation has it."""
        total: Any = 0
        for monomial, coefficient in size.terms or ():
            term: Any = coefficient
            for factor in monomial:
                value = self._symbol(factor, span)
                term = value if isinstance(term, int) and term == 1 else value * term
            total = term if isinstance(total, int) and total == 0 else total + term
        return total

    def _symbol(self, symbol: Any, span: Span) -> Any:
        for param in self.params if isinstance(symbol, Symbol) else ():
            if isinstance(param.type, ty.TensorType) and isinstance(param.type.extent, ty.Shape):
                for axis, size in enumerate(param.type.shape):
                    scale = size.divide(Dim.of(symbol))
                    if scale is not None and scale.value:
                        whole = graph.wrap(param).shape[axis]
                        return whole if scale == 1 else whole // scale.value
        message = f"no tensor parameter of this function has the size `{symbol}`"
        raise error("unknown-name", message, span, hint="read it from a tensor: x.shape[0]")

    def annotation(self, node: ast.expr) -> ty.Type:
        return as_type(self.unquoted(node), self.span(node), None, self.type_variables)

    def unquoted(self, node: ast.expr) -> Any:
        """The value of an annotation. A quoted one is read as any other code is, never run."""
        if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
            return self.read(node)
        try:
            inner = ast.parse(node.value.strip(), mode="eval").body
        except (SyntaxError, ValueError):
            message = "this annotation is not Python"
            raise error("bad-annotation", message, self.span(node)) from None
        for part in ast.walk(inner):
            ast.copy_location(part, node)
        return self.unquoted(inner)

    def read(self, node: ast.expr) -> Any:
        method = getattr(self, "_read_" + type(node).__name__.lower(), None)
        if method is None:
            raise refusals.syntax(node, self.span(node))
        return method(node)

    def _read_constant(self, node: ast.Constant) -> Any:
        if isinstance(node.value, bytes | complex):
            what = f"a {type(node.value).__name__} literal"
            raise refusals.unsupported(what, self.span(node), "use real numbers")
        return placed(node.value, self.span(node))

    def _read_name(self, node: ast.Name) -> Any:
        key, span = self.key(node.id), self.span(node)
        if key in self.env:
            if self.env[key] is POISON:
                raise Poisoned
            return self.use(self.env[key])
        if key[0] is None and node.id in self.names:
            return self._captured(self.outer.item(self.names, node.id), node)
        self.env[key] = POISON
        if key[0] is not None:
            raise error("unknown-name", f"`{node.id}` is used before it is assigned", span)
        hint = suggest(node.id, [*(name for _, name in self.env if name != node.id), *self.names])
        if node.id in ops.__all__:
            hint = f"did you mean `ops.{node.id}`?"
        elif node.id in _EXPORTS:
            hint = f"import it: from relayish import {node.id}"
        raise error("unknown-name", f"`{node.id}` is not defined", span, hint=hint)

    def _captured(self, value: Any, node: ast.expr) -> Any:
        """A Python value from outside. Its arrays become weights, under the name written here."""
        if isinstance(value, int | float) and not isinstance(value, _PLACED):
            return placed(value, self.span(node))

        def locate(path: Path) -> tuple[str, Span]:
            return ".".join([ast.unparse(node), *map(str, path)]), made_at(node, path, self.source)

        self.linker.introduce(value, locate)
        return value

    def _read_tuple(self, node: ast.Tuple) -> Any:
        return self.joined(node.elts, self.span(node))

    def joined(self, nodes: Sequence[ast.expr], span: Span) -> Any:
        """A tuple of these. It is the model's own if only the model knows how long it is."""
        parts: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items = self.items(value := self.read(node.value), span)
                parts.append(value if items is None else tuple(items))
            else:
                parts.append((self.read(node),))
        if all(isinstance(part, tuple) for part in parts):
            return tuple(item for part in parts for item in part)
        return self.emit(span, tuples.join, *parts)

    def _read_list(self, node: ast.List) -> list[Any]:
        return self.spread(node.elts)

    def spread(self, nodes: Sequence[ast.expr]) -> list[Any]:
        star = next((node for node in nodes if isinstance(node, ast.Starred)), None)
        if star is None:
            return [self.read(node) for node in nodes]
        if not isinstance(found := self.joined(nodes, self.span(star)), tuple):
            raise refusals.syntax(star, self.span(star))
        return list(found)

    def items(self, value: Any, span: Span) -> list[Any] | None:
        """The items of a sequence, if their number is known now."""
        if isinstance(value, Node):
            return list(self.emit(span, tuple, value)) if value.length else None
        return list(value) if isinstance(value, tuple | list) else None

    def entries(self, node: ast.Dict) -> list[tuple[str, ast.expr]]:
        keys = [key and self.read(key) for key in node.keys]
        if not all(isinstance(key, str) for key in keys):
            raise error("bad-annotation", "the keys here must be strings", self.span(node))
        return list(zip(map(str, keys), node.values, strict=True))

    def _read_dict(self, node: ast.Dict) -> Node:
        if not node.keys or not all(isinstance(key, ast.Constant) for key in node.keys):
            raise refusals.syntax(node, self.span(node))
        fields = {key: self.read(value) for key, value in self.entries(node)}
        return graph.wrap(self.operand(fields, self.span(node)))

    def _read_slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.read(part) for part in (node.lower, node.upper, node.step)))

    def _read_lambda(self, node: ast.Lambda) -> Any:
        return self.use(self.local_function(node))

    def _read_binop(self, node: ast.BinOp) -> Any:
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.read(chain[-1].left)
        for step in reversed(chain):
            value = self.operate(step.op, [value, self.read(step.right)], self.span(step))
        return value

    def operate(self, operator: ast.AST, args: list[Any], span: Span) -> Any:
        name, function = statics.OPERATORS[type(operator)]
        if name == "add" and any(isinstance(a, tuple | list) for a in args):
            # `pair + (x,)` joins, though `pair` is a value of the model.
            args = [tuple(self.items(a, span) or ()) if _is_tuple(a) else a for a in args]
        sequences = any(isinstance(a, tuple | list) for a in args) and name in ("add", "multiply")
        known = all(is_plain(a) or isinstance(a, tuple | list) for a in args)
        if known and (sequences or not graph.is_symbolic(args)):
            if isinstance(operator, _ON_SIZES) or not any(isinstance(a, Dim) for a in args):
                return statics.compute(function, args, span)
        if sequences and name == "add":
            if not any(isinstance(a, list) for a in args):
                return self.emit(span, tuples.join, *args)
            hint = "write Cons(x, xs) or prelude.concat(xs, ys); for numbers, ops.array([...])"
            raise refusals.unsupported("adding a list to a computed value", span, hint)
        if not name:
            raise refusals.unsupported("a bit shift", span, "multiply or divide by a power of 2")
        return self.emit(span, graph.prim, name, *args)

    def _read_unaryop(self, node: ast.UnaryOp) -> Any:
        value, span = self.read(node.operand), self.span(node)
        if isinstance(node.op, ast.UAdd):
            return value
        if not isinstance(node.op, ast.Not):
            return self.operate(node.op, [value], span)
        return self.emit(span, ops.logical_not, value) if is_dynamic(value) else not value

    def _read_compare(self, node: ast.Compare) -> Any:
        span = self.span(node)

        def rest(left: Any, position: int) -> Any:
            right = self.read(node.comparators[position])
            test = self._compare(node.ops[position], left, right, span)
            if position + 1 == len(node.ops):
                return test
            return self.choose(test, lambda: rest(right, position + 1), lambda: False, span)

        return rest(self.read(node.left), 0)

    def _compare(self, operator: ast.cmpop, left: Any, right: Any, span: Span) -> Any:
        if isinstance(operator, ast.Is | ast.IsNot):
            if left is not None and right is not None:
                raise refusals.unsupported("`is`", span, "compare with `==`, or use `match`")
            return (left is right) == isinstance(operator, ast.Is)
        if isinstance(operator, ast.In | ast.NotIn):
            if not isinstance(right, tuple | list | Mapping):
                raise refusals.unsupported("`in`", span, "write ops.any(xs == x), or use `or`")
            tests = [self.operate(ast.Eq(), [left, item], span) for item in right]
            if not any(map(is_dynamic, tests)):
                return any(tests) == isinstance(operator, ast.In)
            found = self.emit(span, functools.reduce, ops.logical_or, tests)
            return (
                found if isinstance(operator, ast.In) else self.emit(span, ops.logical_not, found)
            )
        if isinstance(operator, ast.Eq | ast.NotEq) and tuple in (type(left), type(right)):
            if graph.is_symbolic([left, right]):
                return self._same_items(left, right, isinstance(operator, ast.Eq), span)
        return self.operate(operator, [left, right], span)

    def _same_items(self, left: Any, right: Any, wanted: bool, span: Span) -> Any:
        """`x.shape == (2, 3)`. The two must be of one length."""
        count = len(left if isinstance(left, tuple) else right)
        sides = [tuple(ir.Var("", None, span) for _ in range(count)) for _ in range(2)]
        for items, whole in zip(sides, (left, right), strict=True):
            self.lets.append(ir.Let(items, ir.Unpack((self.operand(whole, span),)), span))
        tests = [self.emit(span, ops.equal, *map(graph.wrap, p)) for p in zip(*sides, strict=True)]
        same = self.emit(span, functools.reduce, ops.logical_and, tests) if tests else True
        return same if wanted else self.emit(span, ops.logical_not, same)

    def _read_boolop(self, node: ast.BoolOp) -> Any:
        value, span = self.read(node.values[0]), self.span(node)
        for operand in node.values[1:]:
            value = self._unless_settled(value, isinstance(node.op, ast.Or), operand, span)
        return value

    def _unless_settled(self, left: Any, settles: bool, right: ast.expr, span: Span) -> Any:
        if not is_dynamic(left):
            return left if bool(left) == settles else self.read(right)
        if settles:
            return self.choose(left, lambda: True, lambda: self.read(right), span)
        return self.choose(left, lambda: self.read(right), lambda: False, span)

    def _read_ifexp(self, node: ast.IfExp) -> Any:
        then, otherwise = (functools.partial(self.read, side) for side in (node.body, node.orelse))
        return self.choose(self.read(node.test), then, otherwise, self.span(node))

    def choose(
        self, test: Any, then: Callable[[], Any], otherwise: Callable[[], Any], span: Span
    ) -> Any:
        if not is_dynamic(test):
            return then() if test else otherwise()
        condition, blocks = self.operand(test, span), []
        for side in (then, otherwise):
            with self.nested(span) as lets:
                result = self.operand(side(), span)
            blocks.append(ir.Block(tuple(lets), ir.Exit(ir.Jump.YIELD, (result,), span)))
        return graph.wrap(self.bind(ir.If((condition,), *blocks), span))

    def require(self, test: Any, message: str, span: Span) -> None:
        """The running model fails here unless `test` holds."""
        onward = ir.Block((), ir.Exit(ir.Jump.YIELD, (), span))
        failure = ir.Block((), ir.Exit(ir.Jump.RAISE, (), span, message))
        self.lets.append(ir.Let((), ir.If((self.operand(test, span),), onward, failure), span))

    def _read_attribute(self, node: ast.Attribute) -> Any:
        return self._attribute(self.read(node.value), node)

    def _attribute(self, owner: Any, node: ast.Attribute) -> Any:
        name, span = node.attr, self.span(node)
        if is_dynamic(owner):
            if is_array(owner) and name in ("shape", "ndim", "size", "dtype"):
                weight = self.linker.weight(owner, "constant", span)
                return _placed_all(getattr(ir.stored_of(weight), name), weight.span)
            if name in Node.properties:
                return self.emit(span, Node.properties[name], graph.wrap(self.operand(owner, span)))
            return self.emit(span, graph.prim, "field", owner, key=name)
        if isinstance(owner, Mapping) and name in owner:
            return self._captured(self.outer.item(owner, name), node)
        if self.names_attribute(owner, name):
            return self._captured(self.outer.attribute(owner, name), node)
        is_record = isinstance(owner, Mapping | Record)
        known = owner.keys() if is_record else getattr(owner, "__all__", dir(owner))
        message = f"`{ast.unparse(node.value)}` has no `{name}`"
        raise error("unknown-name", message, span, hint=suggest(name, known))

    def _read_subscript(self, node: ast.Subscript) -> Any:
        owner, span = self.read(node.value), self.span(node)
        if owner is Record and isinstance(node.slice, ast.Dict):
            fields = {key: self.annotation(value) for key, value in self.entries(node.slice)}
            return ty.TupleType(tuple(fields.values()), tuple(fields))
        key = self.read(node.slice)
        items = [key.start, key.stop, key.step] if isinstance(key, slice) else [key]
        if is_dynamic(owner) or (any(map(is_dynamic, items)) and owner is not ty.Tensor):
            return self.emit(span, graph.index, owner, key)
        try:
            with graph.staging(span):
                return self._captured(self.outer.item(owner, key), node)
        except Error as failure:
            raise failure.at(span) from None
        except SyntaxError:
            raise error("bad-annotation", "this annotation is not Python", span) from None
        except KeyError:
            message = f"`{ast.unparse(node.value)}` has no item {key!r}"
            hint = suggest(str(key), owner.keys())
            raise error("unknown-name", message, span, hint=hint) from None
        except IndexError:
            message = f"index {key} is out of range for `{ast.unparse(node.value)}`"
            raise error("index-out-of-range", message, span) from None
        except (TypeError, ValueError) as cause:
            raise error("type-mismatch", str(cause), span) from None


_PLACED = (statics.PlacedInt, statics.PlacedFloat)
_ON_SIZES = ast.Add | ast.Sub | ast.Mult | ast.FloorDiv | ast.USub
_EXPORTS = ("Cons", "Nil", "Some", "Nothing", "List", "Option", "Tensor", "ops", "nn")


def is_dynamic(value: Any) -> bool:
    """Whether the model, and not the reader, works on this value."""
    return isinstance(value, Node | ir.Weight | np.generic) or is_array(value)


def _placed_all(value: Any, span: Span) -> Any:
    if isinstance(value, tuple):
        return tuple(placed(item, span) for item in value)
    return placed(value, span)


def _is_tuple(value: Any) -> bool:
    return isinstance(value, Node) and bool(value.length)
