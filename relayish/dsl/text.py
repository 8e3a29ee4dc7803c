"""Reads a whole module from text, such as printed IR, without running any of it.

The text sees only a fixed set of names, and the reader calls only operators and constructors.
"""

from __future__ import annotations

import ast
import functools
import math
import types
import typing
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from relayish import ops
from relayish.diagnostics import Error, Source, Span, error, suggest
from relayish.dsl import refusals
from relayish.dsl import source as sources
from relayish.dsl.expressions import Poisoned
from relayish.dsl.functions import DslFunction, Text, function
from relayish.dsl.methods import Methods
from relayish.dsl.scopes import Scope, default_values
from relayish.dsl.statics import at_read_time
from relayish.ir import dtypes as dt
from relayish.ir import graph, lists, quantized
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.arrays import as_array
from relayish.ir.data import Data, Record, add_constructor
from relayish.ir.dims import dims
from relayish.ir.linker import Linker, link
from relayish.ir.lowering import none
from relayish.ir.quantized import Quantized
from relayish.ops.record import REGISTRY, public


def operator(name: str) -> Any:
    """Any operator, by its registry name."""

    def apply(*operands: Any, **attrs: Any) -> Any:
        return graph.prim(name, *operands, **attrs)

    apply.__name__ = name
    return public(apply)


@public
def value(item: Any) -> Any:
    """None, a tuple of constants or a function, as a value of the model and not of the reader."""
    if item is None:
        return none(graph.here())
    return graph.Node(lambda lowering, node: lowering.atom(item, node.span))


@at_read_time
def _dims(names: str) -> Any:
    return dims(names)


@at_read_time
def _type_variable(name: str) -> Any:
    make: Any = typing.TypeVar
    return make(name)


@at_read_time
def float_from_bits(bits: int) -> float:
    """How a Python float is spelt if it is a NaN with a payload."""
    return float(ty.float64.from_bits(bits))


def _marker() -> None:
    """Stands for `internal.weight` and `internal.function`, which the module reader handles."""


def _modules() -> dict[str, SimpleNamespace]:
    data = {n: getattr(lists, n) for n in ("List", "Cons", "Nil", "Option", "Some", "Nothing")}
    operators = SimpleNamespace(**{name: getattr(ops, name) for name in ops.__all__})
    for name, family in (("linalg", ops.linalg), ("fft", ops.fft)):
        setattr(operators, name, SimpleNamespace(**{n: getattr(family, n) for n in family.__all__}))
    internal = SimpleNamespace(
        **{name: operator(name) for name in REGISTRY if name != "poison"},
        value=value, float_from_bits=float_from_bits, weight=_marker, function=_marker,
    )  # fmt: skip
    dtypes = {name: ty.DType(name) for name in ty.ALL_DTYPES}
    generic = {name: getattr(typing, name) for name in ("Any", "Callable", "Generic", "Never")}
    return {
        "relayish": SimpleNamespace(
            **data, **dtypes, Tensor=ty.Tensor, Record=Record, Data=Data, Error=Error,
            dims=_dims, function=function, ops=operators, internal=internal,
        ),
        "relayish.prelude": SimpleNamespace(**data, Tree=lists.Tree, Rose=lists.Rose),
        "typing": SimpleNamespace(**generic, TypeVar=_type_variable),
        "functools": SimpleNamespace(partial=functools.partial),
        "math": SimpleNamespace(inf=math.inf, nan=math.nan, pi=math.pi, e=math.e, sqrt=math.sqrt),
    }  # fmt: skip


_BUILTINS = (
    float, int, bool, tuple, list, dict, len, abs, min, max, sum, any, all, round, divmod, print,
    range, zip, enumerate, reversed, map, filter,
)  # fmt: skip


def _is_text(node: ast.stmt) -> bool:
    """A docstring, or `...`."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _quantized(name: str, codes: Any, span: Span, options: Mapping[str, Any]) -> Quantized:
    def invalid(fault: str) -> Error:
        return error("bad-argument", f"in the weight {name!r}, {fault}", span)

    stored, rounds = options.get("stored"), options.get("rounds", False)
    known = {"stored", "rounds", *quantized.PARTS}.issuperset(options) and type(rounds) is bool
    if not known or not isinstance(stored, str) or stored not in dt.NARROW:
        raise invalid(f"`stored` must be one of {', '.join(dt.NARROW)}, with its own options")
    parts = [options.get(key) for key in quantized.PARTS]
    for part, dtype in zip(parts, (dt.FLOAT32, dt.INT32), strict=True):
        if part is not None and not (isinstance(part, ir.Weight) and part.type.element == dtype):
            raise invalid("the scale must be a float32 weight, and the zero point an int32 one")
    if getattr(codes, "dtype", None) != (narrow := dt.of(stored).numpy):
        wide = as_array(codes, span)
        with np.errstate(all="ignore"):
            codes = wide.astype(narrow)
        if not np.array_equal(codes.astype(wide.dtype), wide, equal_nan=True):
            raise invalid(f"the values do not fit in {stored}")
    scale, zero = (part and part.value for part in parts)
    if fault := quantized.fault_in(codes, scale, zero):
        raise invalid(fault)
    return quantized.quantized(codes, scale, zero, rounds)


class _ModuleReader(Methods):
    def __init__(self, source: Source, weights: Mapping[str, Any]) -> None:
        self.space = sources.Sealed({builtin.__name__: builtin for builtin in _BUILTINS})
        super().__init__(Linker(), source, self.space)
        self.weights, self.modules = weights, _modules()
        self.fields: list[tuple[type[Data], list[ast.AnnAssign]]] = []
        self.last: DslFunction | None = None

    def statement(self, node: ast.stmt) -> None:
        span = sources.header_span(node, self.source)
        match node:
            case ast.Import():
                for alias in node.names:
                    module = self._member(self.modules, alias.name, span)
                    self.space[alias.asname or alias.name] = module
            case ast.ImportFrom():
                module = vars(self._member(self.modules, node.module or "", span))
                for alias in node.names:
                    self.space[alias.asname or alias.name] = self._member(module, alias.name, span)
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call() as call) if (
                self.read(call.func) is _marker
            ):
                self.space[name] = self._weight(name, call)
            case ast.Assign(targets=[target]):
                self._assign(target, self.read(node.value), span)
            case ast.ClassDef():
                self._class(node, span)
            case ast.FunctionDef():
                self._function(node, span)
            case _ if _is_text(node):
                pass
            case _:
                hint = "a module holds only imports, sizes, weights, classes and functions"
                raise refusals.unsupported("this statement", span, hint)
        if self.lets:
            raise refusals.unsupported("computing outside a function", span, "move it into one")

    def _member(self, members: Mapping[str, Any], name: str, span: Span) -> Any:
        if name not in members:
            message = f"`{name}` cannot be imported here"
            raise error("unknown-name", message, span, hint=suggest(name, members))
        return members[name]

    def _assign(self, target: ast.expr, given: Any, span: Span) -> None:
        items = self.items(given, span) or []
        if isinstance(target, ast.Name):
            self.space[target.id] = given
        elif isinstance(target, ast.Tuple) and 0 < len(target.elts) == len(items):
            for inner, item in zip(target.elts, items, strict=True):
                self._assign(inner, item, span)
        else:
            raise error("arity", "this value does not fit the names that it is assigned to", span)

    def _weight(self, key: str, call: ast.Call) -> ir.Weight:
        span, (args, options) = self.span(call), self.arguments(call)
        if len(args) != 2 or not isinstance(args[0], str) or not isinstance(args[1], ty.TensorType):
            raise error("arity", "a weight is declared by its name and its type", span)
        found = self.weights.get(key, self.weights.get(args[0]))
        if found is None:
            raise error("unknown-name", f"no value is given for the weight {args[0]!r}", span)
        stored = _quantized(args[0], found, span, options) if options else as_array(found, span)
        weight = ir.constant(stored, args[0], span)
        if not isinstance(weight, ir.Weight) or weight.type != args[1]:
            raise error("shape-mismatch", f"the weight {args[0]!r} is {weight.type}", span)
        return weight

    def _class(self, node: ast.ClassDef, span: Span) -> None:
        fields = [s for s in node.body if isinstance(s, ast.AnnAssign)]
        names = [getattr(field.target, "id", "__") for field in fields]
        bases = tuple(map(self.read, node.bases))
        root = typing.get_origin(bases[0]) or bases[0] if bases else None
        generic = all(typing.get_origin(base) is typing.Generic for base in bases[1:])
        if not (isinstance(root, type) and issubclass(root, Data) and generic):
            raise error("bad-annotation", "a class here is a ry.Data type or a constructor", span)
        for statement in node.body:
            if not isinstance(statement, ast.AnnAssign | ast.Pass) and not _is_text(statement):
                hint = "a class here holds only fields"
                raise refusals.unsupported("this statement", self.span(statement), hint)
        annotations = dict.fromkeys(names, Any)
        cls: Any
        try:
            if root is Data:
                body = {"__annotations__": annotations}
                cls = types.new_class(node.name, bases, {"scope": {}}, lambda s: s.update(body))
            else:
                cls = add_constructor(root, node.name, annotations)
        except TypeError as cause:
            raise error("bad-annotation", str(cause), span) from None
        except Error as cause:
            raise cause.at(span) from None
        cls._span = span
        self.space[node.name] = cls
        self.fields.append((cls, fields))

    def complete_classes(self) -> None:
        """Only now, since a field may name a class that comes later."""
        for cls, fields in self.fields:
            for field, name in zip(fields, list(cls.__annotations__), strict=False):
                cls.__annotations__[name] = self.unquoted(field.annotation)
        for cls, _ in self.fields:
            cls._data.complete()

    def _function(self, node: ast.FunctionDef, span: Span) -> None:
        inputs, attrs = None, {}
        for decorator in node.decorator_list:
            if isinstance(decorator, ast.Call) and self.read(decorator.func) is _marker:
                args, kwargs = self.arguments(decorator)
                attrs = {k: graph.plain_attribute(node.name, k, v) for k, v in kwargs.items()}
                inputs = tuple(map(str, args[0])) if args and isinstance(args[0], tuple) else None
            elif self.read(decorator) is not function:
                raise refusals.unsupported("this decorator", span, "write @ry.function")
        defaults = {name: self.read(value) for name, value in default_values(node).items()}
        text = Text(Scope(node), self.source, self.space, defaults, {}, node.name, inputs)
        self.space[node.name] = self.last = DslFunction(node.name, lambda: text, attrs)


def parse(text: str, weights: Mapping[str, Any], file: str = "<text>") -> ir.Program:
    """The program whose entry is the last function in `text`."""
    source = Source.of_text(file, text)
    reader = _ModuleReader(source, weights)
    try:
        for node in sources.parse(source).body:
            reader.statement(node)
        reader.complete_classes()
    except RecursionError as cause:
        raise sources.syntax_error(cause, source) from None
    except Poisoned:
        raise Error(*reader.linker.problems) from None
    if reader.last is None:
        raise error("syntax", "this text defines no function", Span(file, 1, 1, 1, 1, source))
    program, problems = link(reader.last, reader.last.parameters.defaults)
    if problems:
        raise Error(*problems)
    return program
