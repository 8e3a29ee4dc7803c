"""Reads expressions. Each gives a plain Python value if it is known now, and else a graph node."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from relayish import ops
from relayish.diagnostics import Error, Source, Span, error, suggest
from relayish.dsl import refusals, statics
from relayish.dsl.scopes import Key, Scope
from relayish.dsl.source import FunctionNode, definition_span, span_of
from relayish.dsl.statics import is_plain, placed
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import Data, Record, as_type, bind_fields
from relayish.ir.dims import Dim, Symbol
from relayish.ir.graph import Node
from relayish.ir.linker import Definition, Linker, is_array
from relayish.ir.lowering import Lowering
from relayish.ops.create import typed


class Poisoned(Exception):
    """This expression uses one whose mistake has been reported."""


POISON = object()


class Expressions(Lowering):
    def __init__(self, linker: Linker, source: Source, names: Mapping[str, Any]) -> None:
        super().__init__(linker)
        self.source, self.names = source, names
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
            raise error(
                "bad-annotation", "this annotation is not Python", self.span(node)
            ) from None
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
            return self._captured(self.names[node.id], node)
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
        """A Python value from outside. An array becomes a weight, under the name written here."""
        if isinstance(value, _PLACED) or not (isinstance(value, int | float) or is_array(value)):
            return value
        span = self.span(node)
        if isinstance(node, ast.Name):
            span = definition_span(node.id, self.source, span.line) or span
        if is_array(value):
            self.linker.weight(value, ast.unparse(node), span)
        return placed(value, span)

    def _read_tuple(self, node: ast.Tuple | ast.List) -> Any:
        items: list[Any] = []
        for item in node.elts:
            if isinstance(item, ast.Starred):
                items += self._spread(item)
            else:
                items.append(self.read(item))
        return tuple(items) if isinstance(node, ast.Tuple) else items

    _read_list = _read_tuple

    def _spread(self, node: ast.Starred) -> list[Any]:
        value = self.read(node.value)
        if isinstance(value, tuple | list) or (isinstance(value, Node) and value.length):
            return list(self.emit(self.span(node), tuple, value))
        raise refusals.syntax(node, self.span(node))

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
        sequences = any(isinstance(a, tuple | list) for a in args) and name in ("add", "multiply")
        known = all(is_plain(a) or isinstance(a, tuple | list) for a in args)
        sizes = any(isinstance(a, Dim) for a in args)
        if known and (sequences or not graph.is_symbolic(args)):
            if not sizes or isinstance(
                operator, ast.Add | ast.Sub | ast.Mult | ast.FloorDiv | ast.USub
            ):
                return statics.compute(function, args, span)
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
            if not is_plain(left) or not isinstance(right, tuple | list | Mapping):
                raise refusals.unsupported("`in`", span, "write ops.any(xs == x), or use `or`")
            return (left in right) == isinstance(operator, ast.In)
        return self.operate(operator, [left, right], span)

    def _read_boolop(self, node: ast.BoolOp) -> Any:
        value, span = self.read(node.values[0]), self.span(node)
        for operand in node.values[1:]:
            settled = not isinstance(node.op, ast.And) if is_dynamic(value) else value
            sides = [functools.partial(self.read, operand), lambda settled=settled: settled]
            value = self.choose(
                value, *(sides[::-1] if isinstance(node.op, ast.Or) else sides), span
            )  # type: ignore[call-arg,arg-type]
        return value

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

    def _read_attribute(self, node: ast.Attribute) -> Any:
        return self._attribute(self.read(node.value), node)

    def _attribute(self, owner: Any, node: ast.Attribute) -> Any:
        name, span = node.attr, self.span(node)
        if is_dynamic(owner):
            if is_array(owner) and name in ("shape", "ndim", "size", "dtype"):
                weight = self.operand(owner, span)
                return _placed_all(getattr(weight.value, name), weight.span)  # type: ignore[union-attr]
            if name in Node.properties:
                return self.emit(span, Node.properties[name], graph.wrap(self.operand(owner, span)))
            return self.emit(span, graph.prim, "field", owner, key=name)
        if isinstance(owner, Mapping) and name in owner:
            return self._captured(owner[name], node)
        if not name.startswith("__") and hasattr(owner, name):
            return self._captured(getattr(owner, name), node)
        known = getattr(owner, "__all__", None) or (
            owner.keys() if hasattr(owner, "keys") else dir(owner)
        )
        message = f"`{ast.unparse(node.value)}` has no `{name}`"
        raise error("unknown-name", message, span, hint=suggest(name, known))

    def _read_subscript(self, node: ast.Subscript) -> Any:
        owner, span = self.read(node.value), self.span(node)
        if owner is Record and isinstance(node.slice, ast.Dict):
            pairs = zip(node.slice.keys, node.slice.values, strict=True)
            fields = {key and self.read(key): self.annotation(value) for key, value in pairs}
            if not all(isinstance(key, str) for key in fields):
                raise error("bad-annotation", "the fields of a record are named by strings", span)
            return ty.TupleType(tuple(fields.values()), tuple(fields))  # type: ignore[arg-type]
        key = self.read(node.slice)
        items = [key.start, key.stop, key.step] if isinstance(key, slice) else [key]
        if is_dynamic(owner) or (any(map(is_dynamic, items)) and owner is not ty.Tensor):
            return self.emit(span, graph.index, owner, key)
        try:
            with graph.staging(span):
                return self._captured(owner[key], node)
        except Error as failure:
            (cause,) = failure.diagnostics
            raise error(cause.code, cause.message, span, hint=cause.hint) from None
        except KeyError:
            message = f"`{ast.unparse(node.value)}` has no item {key!r}"
            raise error(
                "unknown-name", message, span, hint=suggest(str(key), owner.keys())
            ) from None
        except IndexError:
            message = f"index {key} is out of range for {len(owner)} items"
            raise error("index-out-of-range", message, span) from None
        except (TypeError, ValueError) as cause:
            raise error("type-mismatch", str(cause), span) from None

    def arguments(self, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        args = list(self._read_tuple(ast.Tuple(node.args)))
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            if keyword.arg is not None:
                kwargs[keyword.arg] = self.read(keyword.value)
            elif isinstance(keyword.value, ast.Dict) and all(keyword.value.keys):
                pairs = zip(keyword.value.keys, keyword.value.values, strict=True)
                kwargs |= {str(self.read(key)): self.read(value) for key, value in pairs}  # type: ignore[arg-type]
            elif isinstance(more := self.read(keyword.value), Mapping | Record):
                kwargs |= dict(more)
            else:
                raise refusals.unsupported("`**` here", self.span(keyword), "name each argument")
        return args, kwargs

    def _read_call(self, node: ast.Call) -> Any:
        span = self.span(node)
        if isinstance(node.func, ast.Attribute):
            owner, name = self.read(node.func.value), node.func.attr
            if is_dynamic(owner) and name in Node.methods:
                args, kwargs = self.arguments(node)
                return self._macro(Node.methods[name], name, [owner, *args], kwargs, span)
            if is_dynamic(owner) or isinstance(owner, list):
                if hint := refusals.method_hint(name) or suggest(name, Node.methods):
                    raise refusals.unsupported(f"the method `{name}`", span, hint)
            callee = self._attribute(owner, node.func)
        else:
            callee = self.read(node.func)
        if not is_dynamic(callee) and not _is_callable(callee):
            raise refusals.call(callee, ast.unparse(node.func), span)
        args, kwargs = self.arguments(node)
        while isinstance(callee, functools.partial):
            args, kwargs = [*callee.args, *args], callee.keywords | kwargs
            callee = callee.func
        result = self._call(callee, args, kwargs, span)
        if result is NotImplemented:
            raise refusals.call(callee, ast.unparse(node.func), span)
        return result

    def _call(self, callee: Any, args: list[Any], kwargs: dict[str, Any], span: Span) -> Any:
        if isinstance(callee, Definition):
            return self.emit(span, graph.call, callee, args, kwargs)
        if is_dynamic(callee):
            if kwargs:
                what = "a keyword argument to a function value"
                raise refusals.unsupported(what, span, "pass it by position")
            return self.emit(span, graph.simple, ir.Apply, callee, *args)
        if isinstance(callee, type) and issubclass(callee, Data):
            if (constructor := callee._constructor) is None:
                names = " or ".join(c.name for c in callee._data.constructors)
                message = f"`{callee.__name__}` is a type, not a constructor"
                raise error("arity", message, span, hint=f"build a value with {names}")
            fields = bind_fields(constructor, args, kwargs, span)
            return self.emit(span, graph.simple, lambda a: ir.Construct(a, constructor), *fields)
        if callee is Record and not args:
            return self.emit(
                span, graph.simple, lambda a: ir.Pack(a, tuple(kwargs) or None), *kwargs.values()
            )
        if callee is functools.partial and args and not is_dynamic(args[0]) and callable(args[0]):
            value = functools.partial(*args, **kwargs)
            return (
                graph.wrap(self.operand(value, span))
                if graph.is_symbolic(args) or args[1:]
                else value
            )
        if hasattr(callee, "operands") or hasattr(callee, "at_read_time"):
            return self._macro(callee, callee.__name__, args, kwargs, span)
        return NotImplemented if kwargs else self._builtin(callee, args, span)

    def _macro(
        self, body: Any, name: str, args: list[Any], kwargs: dict[str, Any], span: Span
    ) -> Any:
        signature = _signature(body)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as cause:
            stray = [key for key in kwargs if key not in signature.parameters]
            hint = (
                suggest(_SYNONYMS.get(stray[0], stray[0]), signature.parameters) if stray else None
            )
            takes = ", ".join(
                str(p.replace(annotation=p.empty)) for p in signature.parameters.values()
            )
            notes = [f"`{name}` takes ({takes})"]
            raise error("arity", f"`{name}`: {cause}", span, hint=hint, notes=notes) from None
        try:
            return self.emit(span, body, *args, **kwargs)
        except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as cause:
            raise error(
                "bad-attribute", f"`{name}` cannot take these arguments: {cause}", span
            ) from None

    def _builtin(self, callee: Any, args: list[Any], span: Span) -> Any:
        plain = all(is_plain(arg) and not isinstance(arg, Dim) for arg in args)
        if (dtype := ty.as_dtype(callee)) is not None and len(args) == 1:
            if not plain:
                return self.emit(span, ops.astype, args[0], dtype)
            if callee in (int, float, bool):
                return statics.compute(callee, args, span)
            return statics.compute(typed, [args[0], dtype], span)
        if callee is len and len(args) == 1:
            if isinstance(args[0], tuple | list | Mapping):
                return placed(len(args[0]), span)
            return self.emit(span, graph.prim, "len", args[0])
        if callee is tuple and len(args) == 1 and isinstance(args[0], tuple | list):
            return tuple(args[0])
        if isinstance(callee, types.MethodType) and isinstance(callee.__self__, Dim | ty.DType):
            result = statics.compute(callee, args, span)
            return np.asarray(result) if isinstance(result, np.generic) else result
        if plain and (callee in (abs, min, max, round) or statics.is_math(callee)):
            return statics.compute(callee, args, span)
        if callee is abs and len(args) == 1:
            return self.emit(span, ops.abs, args[0])
        if callee in (min, max) and len(args) > 1:
            return self.emit(
                span, functools.reduce, ops.minimum if callee is min else ops.maximum, args
            )
        return NotImplemented


_PLACED = (statics.PlacedInt, statics.PlacedFloat)
_EXPORTS = ("Cons", "Nil", "Some", "Nothing", "List", "Option", "Tensor", "ops", "nn")
_SYNONYMS = {"dim": "axis", "keepdim": "keepdims"}
_signature = functools.lru_cache(maxsize=1024)(inspect.signature)


def is_dynamic(value: Any) -> bool:
    """Whether the model, and not the reader, works on this value."""
    return isinstance(value, Node | ir.Weight | np.generic) or is_array(value)


def _is_callable(value: Any) -> bool:
    """Whether a call of it may make sense, so that its arguments are worth reading."""
    name = getattr(value, "__name__", "")
    builtin = getattr(builtins, name, None) is value
    return callable(value) and not (
        builtin and name in ("print", "range", "sum", "map", "zip", "list")
    )


def _placed_all(value: Any, span: Span) -> Any:
    return (
        tuple(placed(v, span) for v in value) if isinstance(value, tuple) else placed(value, span)
    )
