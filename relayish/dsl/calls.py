"""Reads calls: of functions, constructors, operators and the builtins that take no sequence."""

from __future__ import annotations

import ast
import builtins
import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from relayish import ops
from relayish.diagnostics import Span, error, suggest
from relayish.dsl import library, refusals, statics
from relayish.dsl.comparisons import Comparisons
from relayish.dsl.expressions import is_dynamic, texts
from relayish.dsl.held import Growing
from relayish.dsl.statics import is_plain, placed
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import Data, Record, bind_fields, field_names
from relayish.ir.dims import Dim
from relayish.ir.graph import Node
from relayish.ir.linker import Definition
from relayish.ir.lowering import none
from relayish.ops import effects, foreign, tuples
from relayish.ops.create import typed

_MATH = {"sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "isnan", "isinf"}
_signature = functools.lru_cache(maxsize=1024)(inspect.signature)


class Calls(Comparisons):
    changes_values = False
    """Whether the function assigns to an element anywhere."""

    def arguments(self, node: ast.Call, callee: Any = None) -> tuple[list[Any], dict[str, Any]]:
        """What only the model can spread is taken to fill the parameters that `callee` needs."""
        span, (needed, optional) = self.span(node), _parameters(callee)
        parts: list[Any] = []
        for arg in node.args:
            if not isinstance(arg, ast.Starred):
                parts.append([self._argument(arg, callee, span)])
            elif (items := self.items(value := self.read(arg.value), span)) is None and not needed:
                raise refusals.syntax(arg, self.span(arg))
            else:
                parts.append(value if items is None else items)
        kwargs, records = self._keywords(node, callee)
        needed = [name for name in needed if name not in kwargs]
        args = self._spread(parts, len(needed), span)
        if records:
            if not needed and not optional:
                raise refusals.unsupported("`**` here", span, "name each argument")
            given = {*[*needed, *optional][: len(args)], *kwargs}
            left = {name: value for name, value in optional.items() if name not in given}
            names = {"needed": needed[len(args) :], "optional": list(left)}
            record = self.emit(
                span, lambda: graph.prim("keywords", graph.prim("merge", *records), **names)
            )
            kwargs |= {name: self.emit(span, graph.index, record, name) for name in names["needed"]}
            for name, default in left.items():
                kwargs[name] = self.emit(
                    span, lambda *x: graph.prim("get", record, *texts(*x)), name, default
                )
        return args, kwargs

    def _argument(self, node: ast.expr, callee: Any, span: Span) -> Any:
        """A dict of constants stays one for a function that takes options, as `ry.vmap` does."""
        if hasattr(callee, "at_read_time") and any(type(x) is ast.Dict for x in ast.walk(node)):
            with contextlib.suppress(ValueError, TypeError):
                return ast.literal_eval(node)
        return self.as_function(self.read(node), span)

    def _keywords(self, node: ast.Call, callee: Any) -> tuple[dict[str, Any], list[Node]]:
        kwargs: dict[str, Any] = {}
        records = []
        for keyword in node.keywords:
            written = keyword.value
            if keyword.arg is not None:
                kwargs[keyword.arg] = self._argument(written, callee, self.span(node))
            elif isinstance(written, ast.Dict) and all(
                isinstance(k, ast.Constant) for k in written.keys
            ):
                kwargs |= {key: self.read(value) for key, value in self.entries(written)}
            elif isinstance(more := self.read(written), Mapping | Record):
                kwargs |= dict(more)
            elif isinstance(more, Node):
                records.append(more)
            else:
                raise refusals.unsupported("`**` here", self.span(keyword), "name each argument")
        return kwargs, records

    def _spread(self, parts: list[Any], count: int, span: Span) -> list[Any]:
        if unknown := [i for i, part in enumerate(parts) if not isinstance(part, list)]:
            inner = slice(unknown[0], unknown[-1] + 1)
            whole, *others = middle = [tuple(p) if isinstance(p, list) else p for p in parts[inner]]
            whole = self.emit(span, tuples.join, *middle) if others else whole
            count = max(count - sum(map(len, parts[: inner.start] + parts[inner.stop :])), 0)
            items = self.emit(span, graph.prim, "spread", whole, before=count, after=None)
            parts[inner] = [list(self.emit(span, lambda: tuple(graph.unpacked(items, count))))]
        return [item for part in parts for item in part]

    def _read_call(self, node: ast.Call) -> Any:
        return self.called(self.read(node.func), node)

    def called(self, callee: Any, node: ast.Call) -> Any:
        span = self.span(node)
        if not is_dynamic(callee) and (not callable(callee) or callee is builtins.print):
            raise refusals.call(callee, _written(node.func), span)
        if is_dynamic(callee) and not node.keywords:
            if isinstance(args := self.joined(node.args, span), Node):
                return self.emit(span, graph.prim, "apply_spread", callee, args)
            return self._call(callee, list(args), {}, span)
        if callee is len and len(node.args) == 1 and isinstance(node.args[0], ast.Name):
            if isinstance(held := self.raw(node.args[0]), Growing):
                return self.emit(span, held.length)
            return self._call(callee, [self.use(held)], {}, span)
        if refusals.is_foreign(callee):  # before its arguments, which are seldom in the subset
            raise refusals.call(callee, _written(node.func), span)
        args, kwargs = self.arguments(node, self.as_function(callee, span))
        result = self._call(callee, args, kwargs, span)
        if result is NotImplemented:
            raise refusals.call(callee, _written(node.func), span)
        return result

    def _call(self, callee: Any, args: list[Any], kwargs: dict[str, Any], span: Span) -> Any:
        if not isinstance(callee, np.ufunc) or kwargs or not _are_numbers(args):
            callee = self.as_function(callee, span)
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
        if isinstance(callee, type) and field_names(callee) is not None:
            return self._instance(callee, args, kwargs, span)
        if callee is dataclasses.replace and len(args) == 1:
            return self.emit(span, graph.prim, "replace", args[0], kwargs)
        if callee is dict and kwargs:
            first = [self._builtin(dict, args, span)] if args else []
            return self.emit(span, graph.prim, "merge", *first, kwargs)
        if callee is Record and not args:
            pack = functools.partial(ir.Pack, names=tuple(kwargs) or None)
            values = [none(span) if value is None else value for value in kwargs.values()]
            return self.emit(span, graph.simple, pack, *values)
        if callee is functools.partial and args and not is_dynamic(args[0]) and callable(args[0]):
            value = functools.partial(args[0], *args[1:], **kwargs)
            # With only options given it is still known now, and can itself be an option.
            known = not args[1:] and not graph.is_symbolic(kwargs.values())
            return value if known else graph.wrap(self.operand(value, span))
        if hasattr(callee, "operands") or hasattr(callee, "at_read_time"):
            return self._macro(callee, callee.__name__, args, kwargs, span)
        return NotImplemented if kwargs else self._builtin(callee, args, span)

    def _instance(self, cls: type, args: list[Any], kwargs: dict[str, Any], span: Span) -> Any:
        """A dataclass or a named tuple is made as a record."""
        names, signature = field_names(cls) or (), inspect.signature(cls)
        if hasattr(cls, "__post_init__") or set(signature.parameters) != set(names):
            what = f"making a `{cls.__name__}`, which runs code of its own,"
            raise refusals.unsupported(what, span, "make it outside the model, or use a function")
        try:
            given = dict(signature.bind(*args, **kwargs).arguments)
        except TypeError as cause:
            raise error("arity", f"`{cls.__name__}`: {cause}", span) from None
        for name in names:
            field = getattr(cls, "__dataclass_fields__", {}).get(name)
            if name not in given and callable(factory := getattr(field, "default_factory", None)):
                if (made := self._call(factory, [], {}, span)) is NotImplemented:
                    raise refusals.call(factory, f"the default of `{name}`", span)
                given[name] = made
        fields = {name: given.get(name, signature.parameters[name].default) for name in names}
        return graph.wrap(self.operand(fields, span))

    def _macro(
        self, body: Any, name: str, args: list[Any], kwargs: dict[str, Any], span: Span
    ) -> Any:
        signature = _signature(body)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as cause:
            params = signature.parameters
            stray = next((key for key in kwargs if key not in params), "")
            hint = suggest(foreign.KEYWORDS.get(stray, stray), params)
            takes = ", ".join(str(p.replace(annotation=p.empty)) for p in params.values())
            notes = [f"`{name}` takes ({takes})"]
            raise error("arity", f"`{name}`: {cause}", span, hint=hint, notes=notes) from None
        try:
            made = self.emit(span, body, *args, **kwargs)
        except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as cause:
            message = f"`{name}` cannot take these arguments: {cause}"
            raise error("bad-attribute", message, span) from None
        # Each run makes a new array in Python, which may then be changed.
        is_new = self.changes_values and isinstance(made, np.ndarray)
        return self.emit(span, graph.prim, "copy", made) if is_new else made

    def _container(self, callee: Any, args: list[Any], span: Span) -> Any:
        items = self.items(args[0], span) if args else []
        if callee is sorted:
            plain = items is not None and all(map(is_plain, items))
            return statics.compute(sorted, [items], span) if plain else NotImplemented
        if callee is not dict:
            return NotImplemented if items is None else callee(items)
        if items is None:
            return self.emit(span, graph.prim, "from_pairs", args[0])
        pairs = (self.items(item, span) or () for item in items)
        return self.emit(
            span, lambda: graph.prim("from_pairs", tuple(tuple(texts(*p)) for p in pairs))
        )

    def _builtin(self, callee: Any, args: list[Any], span: Span) -> Any:
        if callee in (tuple, list, dict, sorted) and len(args) <= 1:
            return self._container(callee, args, span)
        if callee in (min, max) and len(args) == 1:
            args = self.items(args[0], span) or args
        plain = _are_numbers(args)
        if (dtype := ty.as_dtype(callee)) is not None and len(args) == 1:
            if not plain and callee is int:
                return self.emit(span, effects.python_int, args[0])
            if not plain and callee is bool and self.is_list(args[0]):
                return self.emit(span, lambda: graph.prim("truth", args[0]))
            if not plain:
                return self.emit(span, ops.astype, args[0], float if callee is float else dtype)
            if callee in (int, float, bool):
                return statics.compute(callee, args, span)
            return statics.compute(typed, [args[0], dtype], span)
        if callee is len and len(args) == 1:
            if isinstance(args[0], tuple | list | Mapping | Record):
                return placed(len(args[0]), span)
            return self.emit(span, graph.prim, "len", args[0])
        if isinstance(callee, types.MethodType) and isinstance(callee.__self__, Dim):
            return statics.compute(callee, args, span)
        if isinstance(callee, types.MethodType) and isinstance(callee.__self__, ty.DType):
            return statics.compute(lambda *bits: np.asarray(callee(*bits)), args, span)
        if plain and (callee in (abs, min, max, round, divmod, str) or statics.is_math(callee)):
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
        if callee is round and len(args) in (1, 2):
            made = self._macro(library.rounded, "round", args, {}, span)
            return made if args[1:] else self.emit(span, effects.python_int, made)
        if callee is divmod and len(args) == 2:
            return self.operate(ast.FloorDiv(), args, span), self.operate(ast.Mod(), args, span)
        if callee is pow and len(args) == 2:
            return self.operate(ast.Pow(), args, span)
        return NotImplemented


def _are_numbers(args: list[Any]) -> bool:
    return all(is_plain(arg) and not isinstance(arg, Dim) for arg in args)


def _written(node: ast.expr) -> str:
    return ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else "this"


def _parameters(callee: Any) -> tuple[list[str], dict[str, Any]]:
    """Those that a call must give, and the defaults of those others that the model can."""
    if isinstance(callee, Definition):
        given = callee.parameters
        names = sorted(given.names, key=given.keyword_only.__contains__)
        kinds = int | float if given.span.in_library else int | float | None
        defaults = {k: v for k, v in given.defaults.items() if isinstance(v, kinds)}
        optional = {n: defaults[n] for n in names if n in defaults and n not in given.keyword_only}
        return [name for name in names if name not in given.defaults], optional
    if isinstance(callee, type):
        return list(getattr(callee, "__match_args__", ())), {}
    return list(() if is_dynamic(callee) else getattr(callee, "operands", ())), {}
