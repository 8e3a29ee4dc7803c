"""Reads expressions. Each gives a plain Python value if it is known now, and else a graph node.

The reader is one object, in layers: `Expressions`, `Comparisons`, `Calls`, `Methods`, `Statements`,
`Updates`, `Branches`, `Loops` and `Comprehensions`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from inspect import ismethod
from typing import Any

import numpy as np

from relayish import ops
from relayish.diagnostics import NOWHERE, Error, Source, Span, error, suggest
from relayish.diagnostics.provenance import Path, made_at, span_of
from relayish.dsl import library, refusals, statics
from relayish.dsl.held import Growing, Held, Unusable
from relayish.dsl.messages import Message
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
from relayish.ir.lowering import Lowering, none
from relayish.ops import foreign, records, tuples


class Poisoned(Exception):
    """This expression uses one whose mistake has been reported."""


POISON = object()


class Given(ast.expr):
    """In code that the reader makes up: a value that it has read already."""

    _fields = ()

    def __init__(self, value: Any = None) -> None:
        super().__init__()
        self.value = value


class Expressions(Lowering):
    def __init__(self, linker: Linker, source: Source, names: Mapping[str, Any]) -> None:
        super().__init__(linker)
        self.source, self.names = source, names
        self.outer = Surroundings(linker.outside, source, names)
        self.scope: Scope | None = None
        self.env: dict[Key, Any] = {}
        self.type_variables: dict[str, ty.Type] = {}
        self.params: list[ir.Var] = []
        self.lists: set[ir.Atom] = set()
        """The values of the model that are known to be lists."""
        self.place: Span = NOWHERE
        """That of the statement or the name that is being read."""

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
        if isinstance(value, Unusable):
            raise value.failure
        if not isinstance(value, Held):
            return value
        node = self.emit(self.place, value.value)
        self.lists.update([node.atom] * isinstance(value, Growing))
        return node

    def as_function(self, value: Any, span: Span) -> Any:
        """What a Python function stands for in a model. Any other value is itself."""
        return library.from_numpy(value)

    def raw(self, node: ast.expr) -> Any:
        """As `read`, except that a variable may stay in the form in which it is `Held`."""
        if isinstance(node, ast.Name) and isinstance(held := self.env.get(self.key(node.id)), Held):
            return held
        return self.read(node)

    def is_list(self, value: Any) -> bool:
        return isinstance(value, list | Growing) or (
            isinstance(value, graph.Known) and value.atom in self.lists
        )

    def emit(self, span: Span, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a function that makes graph nodes, and emit those now, in Python's order."""
        with graph.staging(span):
            return self._emitted(build(*args, **kwargs), span)

    def _emitted(self, value: Any, span: Span) -> Any:
        if type(value) is tuple:
            return tuple(self._emitted(item, span) for item in value)
        if isinstance(value, Held):
            parts = [graph.wrap(self.atom(part, span), span) for part in value.parts]
            return type(value)(value.name, parts)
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
        value = self.as_function(value, span)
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
        match node:
            case ast.BinOp(left, ast.BitOr(), ast.Constant(None)):
                return self.unquoted(left)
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

    def _read_given(self, node: Given) -> Any:
        return node.value

    def _read_joinedstr(self, node: ast.JoinedStr) -> Any:
        if not node.values:
            return ""
        made = Message(self.read, span := self.span(node)).add(node)
        if not made.values:
            return made.text
        return self.emit(span, graph.prim, "format_text", *made.values, template=made.template)

    def _read_constant(self, node: ast.Constant) -> Any:
        if isinstance(node.value, bytes):
            raise refusals.unsupported("a bytes literal", self.span(node), "use numbers")
        return placed(node.value, self.span(node))

    def _read_name(self, node: ast.Name) -> Any:
        key, span = self.key(node.id), self.span(node)
        if key in self.env:
            if self.env[key] is POISON:
                raise Poisoned
            self.place = span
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
        if library.is_helper(getattr(value, "__func__", None) if ismethod(value) else value):
            return self.as_function(value, self.span(node))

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

    def _read_list(self, node: ast.List) -> Any:
        made: Any = []
        for item in node.elts:
            value = self.read(item.value if isinstance(item, ast.Starred) else item)
            items = (
                self.items(value, span := self.span(item))
                if isinstance(item, ast.Starred)
                else [value]
            )
            if items is not None and isinstance(made, list):
                made += items
            else:
                more = self.emit(span, graph.prim, "as_list", value) if items is None else items
                made = self.operate(ast.Add(), [made, more], span)
        return made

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
        span, parts = self.span(node), list[Any]([{}])
        for written, value in zip(node.keys, node.values, strict=True):
            if written is None:
                parts += [self.read(value), {}]
            elif isinstance(key := self.read(written), str):
                parts[-1][key] = self.read(value)
            elif isinstance(key, Node):
                parts += [
                    self.emit(
                        span, lambda k, v: graph.prim("entry", k, *texts(v)), key, self.read(value)
                    ),
                    {},
                ]
            else:
                raise refusals.syntax(node, span)
        if len(parts) == 1:
            return graph.wrap(self.operand(parts[0], span))
        filled = [part for part in parts if not isinstance(part, dict) or part]
        return self.emit(span, graph.prim, "merge", *filled or [{}])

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
            kind = list if any(isinstance(a, list) for a in args) else tuple
            args = [kind(self.items(a, span) or ()) if _is_tuple(a) else a for a in args]
        sequences = any(isinstance(a, tuple | list) for a in args) and name in ("add", "multiply")
        known = all(is_plain(a) or isinstance(a, tuple | list) for a in args)
        if known and (sequences or not graph.is_symbolic(args)):
            if isinstance(operator, _ON_SIZES) or not any(isinstance(a, Dim) for a in args):
                return statics.compute(function, args, span)
        if sequences and name == "add":
            if not any(isinstance(a, list) for a in args):
                return self.emit(span, tuples.join, *args)
            items, other = args if (first := isinstance(args[0], list)) else args[::-1]
            made = self.emit(span, graph.prim, "plus_items", other, tuple(items), first=first)
            self.lists.update([made.atom] * self.is_list(other))
            return made
        if name == "multiply" and any(isinstance(a, list) for a in args):
            return self.emit(span, graph.prim, "times", *args)
        if name == "add" and any(isinstance(a, str) for a in args):
            return self.emit(
                span, lambda: graph.prim("format_text", *texts(*args), template="{}{}")
            )
        return self.emit(span, graph.prim, name, *args)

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
        hint = foreign.FUNCTIONS.get(name) if owner is ops else None
        raise error("unknown-name", message, span, hint=hint or suggest(name, known))

    def _read_subscript(self, node: ast.Subscript) -> Any:
        owner, span = self.raw(node.value), self.span(node)
        if owner is Record and isinstance(node.slice, ast.Dict):
            fields = {key: self.annotation(value) for key, value in self.entries(node.slice)}
            return ty.TupleType(tuple(fields.values()), tuple(fields))
        key = self.read(node.slice)
        if isinstance(owner, Growing) and isinstance(key, int) and -_NEAR_THE_END <= key < 0:
            for _ in range(-key):
                item, owner = self.emit(span, owner.popped)
            return item
        owner = self.use(owner)
        items = [key.start, key.stop, key.step] if isinstance(key, slice) else [key]
        if is_dynamic(owner) or (any(map(is_dynamic, items)) and owner is not ty.Tensor):
            return self.emit(span, graph.index, owner, key)
        item = self.item(owner, key, ast.unparse(node.value), span)
        # A list of the function's own stays its own, whatever is in it.
        is_own = type(owner) in (list, tuple) and not self.linker.is_introduced(owner)
        return item if is_own and isinstance(item, list | tuple) else self._captured(item, node)

    def item(self, owner: Any, key: Any, name: str, span: Span) -> Any:
        try:
            with graph.staging(span):
                return self.outer.item(owner, key)
        except Error as failure:
            raise failure.at(span) from None
        except SyntaxError:
            raise error("bad-annotation", "this annotation is not Python", span) from None
        except KeyError:
            message = f"`{name}` has no item {key!r}"
            hint = suggest(str(key), owner.keys())
            raise error("unknown-name", message, span, hint=hint) from None
        except IndexError:
            message = f"index {key} is out of range for `{name}`"
            raise error("index-out-of-range", message, span) from None
        except (TypeError, ValueError) as cause:
            raise error("type-mismatch", str(cause), span) from None


_NEAR_THE_END = 8
_PLACED = (statics.PlacedInt, statics.PlacedFloat)
_ON_SIZES = ast.Add | ast.Sub | ast.Mult | ast.FloorDiv | ast.USub
_EXPORTS = ("Cons", "Nil", "Some", "Nothing", "List", "Option", "Tensor", "ops", "nn")


def is_dynamic(value: Any) -> bool:
    """Whether the model, and not the reader, works on this value."""
    return isinstance(value, Node | ir.Weight | np.generic) or is_array(value)


def texts(*values: Any) -> list[Any]:
    """Strings and None as values of the model, where an operator takes those."""
    return [
        records.text(x) if isinstance(x, str) else none(graph.here()) if x is None else x
        for x in values
    ]


def _placed_all(value: Any, span: Span) -> Any:
    if isinstance(value, tuple):
        return tuple(placed(item, span) for item in value)
    return placed(value, span)


def _is_tuple(value: Any) -> bool:
    return isinstance(value, Node) and bool(value.length)
