"""Reads calls: of functions, constructors, operators, methods and the few builtins."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from relayish import ops
from relayish.diagnostics import Span, error, suggest
from relayish.dsl import refusals, statics
from relayish.dsl.expressions import Expressions, is_dynamic
from relayish.dsl.statics import is_plain, placed
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import Data, Record, bind_fields
from relayish.ir.dims import Dim
from relayish.ir.graph import Node
from relayish.ir.linker import Definition
from relayish.ops.create import typed

_MATH = {"sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "isnan", "isinf"}
_SYNONYMS = {"dim": "axis", "keepdim": "keepdims"}
# Refused before their arguments are read, since those are seldom in the subset either.
_NEVER_CALLED = [
    getattr(builtins, name) for name in ("print", "range", "sum", "map", "zip", "list")
]
_signature = functools.lru_cache(maxsize=1024)(inspect.signature)


class Calls(Expressions):
    def arguments(self, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        args = self.spread(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            if keyword.arg is not None:
                kwargs[keyword.arg] = self.read(keyword.value)
            elif isinstance(keyword.value, ast.Dict):
                kwargs |= {key: self.read(value) for key, value in self.entries(keyword.value)}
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
                if name == "reshape" and any(isinstance(a, ast.Starred) for a in node.args):
                    return self.emit(span, ops.reshape, owner, self.joined(node.args, span))
                args, kwargs = self.arguments(node)
                return self._macro(Node.methods[name], name, [owner, *args], kwargs, span)
            if is_dynamic(owner) or isinstance(owner, list):
                # Any other name may be a record's field that holds a function.
                if hint := refusals.method_hint(name) or suggest(name, Node.methods):
                    raise refusals.unsupported(f"the method `{name}`", span, hint)
            callee = self._attribute(owner, node.func)
        else:
            callee = self.read(node.func)
        if not is_dynamic(callee) and (not callable(callee) or callee in _NEVER_CALLED):
            raise refusals.call(callee, ast.unparse(node.func), span)
        args, kwargs = self.arguments(node)
        result = self._call(callee, args, kwargs, span)
        if result is NotImplemented:
            raise refusals.call(callee, ast.unparse(node.func), span)
        return result

    def _call(self, callee: Any, args: list[Any], kwargs: dict[str, Any], span: Span) -> Any:
        if isinstance(callee, functools.partial):
            return self._call(callee.func, [*callee.args, *args], callee.keywords | kwargs, span)
        if isinstance(callee, Definition):
            return self.emit(span, graph.call, callee, args, kwargs)
        if is_dynamic(callee):
            if kwargs:
                what = "a keyword argument to a function value"
                raise refusals.unsupported(what, span, "pass it by position")
            return self.emit(span, graph.simple, ir.Apply, callee, *args)
        if isinstance(callee, type) and issubclass(callee, Data) and callee is not Data:
            if (constructor := callee._constructor) is None:
                names = " or ".join(c.name for c in callee._data.constructors)
                message = f"`{callee.__name__}` is a type, not a constructor"
                raise error("arity", message, span, hint=f"build a value with {names}")
            fields = bind_fields(constructor, args, kwargs, span)
            return self.emit(span, graph.simple, lambda a: ir.Construct(a, constructor), *fields)
        if callee is Record and not args:
            pack = functools.partial(ir.Pack, names=tuple(kwargs) or None)
            return self.emit(span, graph.simple, pack, *kwargs.values())
        if callee is functools.partial and args and not is_dynamic(args[0]) and callable(args[0]):
            value = functools.partial(args[0], *args[1:], **kwargs)
            # With only options given it is still known now, and can itself be an option.
            known = not args[1:] and not graph.is_symbolic(kwargs.values())
            return value if known else graph.wrap(self.operand(value, span))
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
            params = signature.parameters
            stray = next((key for key in kwargs if key not in params), "")
            hint = suggest(_SYNONYMS.get(stray, stray), params)
            takes = ", ".join(str(p.replace(annotation=p.empty)) for p in params.values())
            notes = [f"`{name}` takes ({takes})"]
            raise error("arity", f"`{name}`: {cause}", span, hint=hint, notes=notes) from None
        try:
            return self.emit(span, body, *args, **kwargs)
        except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as cause:
            message = f"`{name}` cannot take these arguments: {cause}"
            raise error("bad-attribute", message, span) from None

    def _builtin(self, callee: Any, args: list[Any], span: Span) -> Any:
        if callee in (min, max) and len(args) == 1:
            args = self.items(args[0], span) or args
        plain = all(is_plain(arg) and not isinstance(arg, Dim) for arg in args)
        if (dtype := ty.as_dtype(callee)) is not None and len(args) == 1:
            if not plain:
                return self.emit(span, ops.astype, args[0], float if callee is float else dtype)
            if callee in (int, float, bool):
                return statics.compute(callee, args, span)
            return statics.compute(typed, [args[0], dtype], span)
        if callee is len and len(args) == 1:
            if isinstance(args[0], tuple | list | Mapping | Record):
                return placed(len(args[0]), span)
            return self.emit(span, graph.prim, "len", args[0])
        if callee is tuple and len(args) == 1 and (items := self.items(args[0], span)) is not None:
            return tuple(items)
        if isinstance(callee, types.MethodType) and isinstance(callee.__self__, Dim):
            return statics.compute(callee, args, span)
        if isinstance(callee, types.MethodType) and isinstance(callee.__self__, ty.DType):
            return statics.compute(lambda *bits: np.asarray(callee(*bits)), args, span)
        if plain and (callee in (abs, min, max, round) or statics.is_math(callee)):
            return statics.compute(callee, args, span)
        if (
            statics.is_math(callee)
            and callee.__name__ in _MATH
            and not isinstance(callee, np.ufunc)
        ):
            return self._macro(getattr(ops, callee.__name__), callee.__name__, args, {}, span)
        if callee is abs and len(args) == 1:
            return self.emit(span, ops.abs, args[0])
        if callee in (min, max) and len(args) > 1:
            pick = ops.minimum if callee is min else ops.maximum
            return self.emit(span, functools.reduce, pick, args)
        if callee is pow and len(args) == 2:
            return self.operate(ast.Pow(), args, span)
        return NotImplemented
