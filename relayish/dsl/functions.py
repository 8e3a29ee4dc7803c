"""DSL functions, and the reader that makes one IR function of each.

A nested `def` or `lambda` becomes a global function that takes what it captures as leading
parameters. Captures are looked up where the function is used, which is Python's late binding.
"""

from __future__ import annotations

import ast
import copy
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import Any

from relayish.diagnostics import Error, Source, Span, caller_span, error
from relayish.dsl import library, refusals, scopes, source
from relayish.dsl.comprehensions import Comprehensions
from relayish.dsl.expressions import Poisoned
from relayish.dsl.held import Held
from relayish.dsl.outer import Surroundings
from relayish.dsl.scopes import Key, Scope
from relayish.dsl.source import FunctionNode, header_span
from relayish.dsl.statements import display_name
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import as_type
from relayish.ir.graph import Node
from relayish.ir.linker import Definition, Linker, Parameters, option_key
from relayish.ir.lowering import none
from relayish.ir.outside import Outside
from relayish.ir.prune import prune
from relayish.ops.elementwise import DTypeOf


@dataclass(eq=False)
class Text:
    """A function as written, and what its names mean."""

    scope: Scope
    source: Source
    names: Mapping[str, Any]
    defaults: Mapping[str, Any]
    annotations: Mapping[str, Any]
    """Those that Python has evaluated already."""
    title: str
    inputs: Sequence[str] | None = None
    """The parameters' names, where those are not Python identifiers."""
    is_helper: bool = False
    """Whether it is a plain Python function, whose author has marked no options."""

    @property
    def gives_nothing(self) -> bool:
        """Whether it is called only to check or to show something."""
        nodes = scopes.own_nodes(scopes.body_of(self.scope.node))
        return self.is_helper and not any(isinstance(node, ast.Return) for node in nodes)

    @functools.cached_property
    def parameters(self) -> Parameters:
        node = self.scope.node
        span = header_span(node, self.source)
        if node.args.vararg or node.args.kwarg:
            raise refusals.unsupported("`*args` or `**kwargs`", span, "take a tuple or a record")
        if isinstance(node, ast.AsyncFunctionDef):
            raise refusals.syntax(node, span)
        names = tuple(self.inputs or (p.arg for p in scopes.parameters(node)))
        if len(set(names)) != len(scopes.parameters(node)):
            raise error("arity", "each parameter needs one name of its own", span)
        keyword_only = frozenset(p.arg for p in node.args.kwonlyargs)
        recurs = self.title in scopes.free_names(node) if self.is_helper else True
        constants = frozenset(() if recurs else names)
        return Parameters(self.title, names, span, self.defaults, keyword_only, constants)


class DslFunction(Definition):
    """What `@ry.function` gives. Calling it on plain values interprets it.

    The source is read when the function is used, so it may call functions defined after it, and it
    sees the values that its global names have then.
    """

    def __init__(self, name: str, text: Callable[[], Text], attrs: Mapping[str, Any]) -> None:
        self.name, self._text, self._attrs = name, functools.cache(text), attrs

    @property
    def parameters(self) -> Parameters:
        return self._text().parameters

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        text, attrs = self._text(), dict(self._attrs)
        if "composite" in attrs:
            attrs |= {
                name: graph.plain_attribute(self.name, name, v) for name, v in options.items()
            }
        key = (self.key, option_key(sorted(options.items())))
        linker.outside.definitions[self] = None
        return linker.function(
            key, self.name, lambda name: _read(linker, text, {}, options, name, attrs)
        )

    def _named_values(self, outside: Outside) -> Iterable[Any]:
        try:
            text = self._text()
        except Error:
            return ()
        return [
            text.defaults,
            *Surroundings(outside, text.source, text.names).named_in(text.scope.node),
        ]

    def __get__(self, instance: Any, owner: type | None = None) -> Definition:
        """In a class, one whose first parameter is `self` is a method."""
        code = getattr(getattr(self, "__wrapped__", None), "__code__", None)
        is_method = instance is not None and code and code.co_varnames[:1] == ("self",)
        return Method(self, instance) if is_method else self

    def __repr__(self) -> str:
        return f"<ry.function {self.name}>"

    def __reduce__(self) -> Any:
        return self.__dict__["__qualname__"]


class _Helper(DslFunction):
    """An undecorated function that a model calls."""

    def __init__(self, definition: Any, span: Span) -> None:
        text = _text_of(definition, span, {}, None)
        super().__init__(
            definition.__code__.co_name.strip("<>"), lambda: replace(text(), is_helper=True), {}
        )
        self.__wrapped__ = definition

    @property
    def gives_nothing(self) -> bool:
        return self._text().gives_nothing

    @property
    def key(self) -> Hashable:
        return self.__wrapped__


def helper(definition: Any, span: Span) -> DslFunction:
    return _Helper(definition, span)


class Method(Definition):
    """A function with an object for its first parameter, whose attributes it reads as globals."""

    def __init__(self, inner: DslFunction, instance: Any) -> None:
        self.inner, self.__self__, self.name = inner, instance, inner.name

    @property
    def _first(self) -> dict[str, Any]:
        return dict.fromkeys(self.inner.parameters.names[:1], self.__self__)

    @property
    def parameters(self) -> Parameters:
        return self.inner.parameters.without(self._first)

    @property
    def key(self) -> Hashable:
        return self.inner.key, id(self.__self__)

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        return self.inner.link(linker, {**options, **self._first})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Method) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"<ry.function {type(self.__self__).__name__}.{self.name}>"


def function(definition: Callable[..., Any]) -> DslFunction:
    """Make a model's function of a Python `def` or `lambda`. docs/language.md has the subset."""
    return from_python(definition, {}, None)


vars(function)["reads_source"] = True


def composite(name: str) -> Callable[[Callable[..., Any]], DslFunction]:
    """A DSL function that stays one named call. Its keyword-only parameters are its attributes."""
    return lambda definition: from_python(definition, {"composite": name}, None)


def from_python(
    definition: Any, attrs: Mapping[str, Any], inputs: Sequence[str] | None
) -> DslFunction:
    if isinstance(definition, DslFunction):
        return definition
    if not isinstance(definition, FunctionType):
        message = f"ry.function takes a `def` or a `lambda`, not a {type(definition).__name__}"
        raise error("bad-argument", message)
    # Quoted annotations may name locals that the function does not close over.
    frame = sys._getframe(2)
    around = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
    read = _text_of(definition, caller_span(), around, inputs)
    made = DslFunction(definition.__code__.co_name.strip("<>"), read, attrs)
    functools.update_wrapper(made, definition, updated=())
    return made


def _text_of(
    definition: FunctionType, span: Span, around: Mapping[str, Any], inputs: Sequence[str] | None
) -> Callable[[], Text]:
    code, text = definition.__code__, source.source_of(definition)

    def read() -> Text:
        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(positional[::-1], (definition.__defaults__ or ())[::-1], strict=False))
        return Text(
            Scope(source.find(code, text, span)),
            text,
            source.Names(definition, around),
            defaults | (definition.__kwdefaults__ or {}),
            {k: v for k, v in definition.__annotations__.items() if not isinstance(v, str)},
            code.co_name.strip("<>"),
            inputs,
        )

    return read


class Wrapper:
    """Something made of a function, `inner`, which may use values that the model computes."""

    inner: Any

    def around(self, inner: Any) -> Wrapper:
        if inner is self.inner:
            return self
        other = copy.copy(self)
        other.inner = inner
        return other


class _Local(Definition):
    """A nested function, with what it captures as that stands at one use."""

    def __init__(self, text: Text, env: Mapping[Key, Any], made_in: object = None) -> None:
        self.text, self.name, self.made_in = text, text.title, made_in
        self.env: dict[Key, Any] = {}
        pending = [text]
        for current in pending:
            for name in scopes.free_names(current.scope.node):
                key = current.scope.key(name)
                if key in env and key not in self.env:
                    self.env[key] = env[key]
                    if isinstance(env[key], Text) and env[key] not in pending:
                        pending.append(env[key])
        # A fixed order, so that a function and its siblings agree on it.
        self.env = dict(sorted(self.env.items(), key=lambda item: _position(item[0])))

    @property
    def parameters(self) -> Parameters:
        return self.text.parameters

    def captures(self) -> list[Node]:
        found: list[Node] = []
        _replace_nodes(list(self.env.values()), found.append)
        return found

    @property
    def key(self) -> Hashable:
        return self.text, tuple(self.env), _outline(list(self.env.values()))

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        key = (self.key, option_key(sorted(options.items())))
        return linker.function(
            key, self.name, lambda name: _read(linker, self.text, self.env, options, name, {})
        )


def _outline(value: Any) -> Hashable:
    """Equal for captures that differ only in the parts that the model computes."""
    if isinstance(value, DTypeOf):
        return DTypeOf, _outline(value.tensor)
    if isinstance(value, Held):
        return type(value).__name__, _outline(list(value.parts))
    if type(value) in (tuple, list):
        return type(value).__name__, tuple(map(_outline, value))
    return ("computed", value.length) if isinstance(value, Node) else option_key(value)


def _position(key: Key) -> tuple[int, int, str]:
    return getattr(key[0], "lineno", 0), getattr(key[0], "col_offset", 0), key[1]


def _replace_nodes(value: Any, change: Callable[[Node], Any]) -> Any:
    """A copy of what a function captures, with `change` of each part that the model computes."""
    if isinstance(value, Node):
        return change(value)
    if isinstance(value, DTypeOf):
        return DTypeOf(_replace_nodes(value.tensor, change))
    if isinstance(value, Held):
        return type(value)(value.name, _replace_nodes(list(value.parts), change))
    if isinstance(value, _Local):
        return _Local(value.text, {k: _replace_nodes(v, change) for k, v in value.env.items()})
    if isinstance(value, Wrapper):
        return value.around(_replace_nodes(value.inner, change))
    if type(value) in (tuple, list):
        return type(value)(_replace_nodes(item, change) for item in value)
    return value


class _Reader(Comprehensions):
    def use(self, value: Any) -> Any:
        return _Local(value, self.env, self) if isinstance(value, Text) else super().use(value)

    def as_function(self, value: Any, span: Span) -> Any:
        if callable(value) and not isinstance(value, Node | Definition | type):
            if library.is_helper(own := vars(type(value)).get("__call__")) or isinstance(
                own, Definition
            ):
                value = value.__call__
            if isinstance(value, MethodType) and library.is_helper(value.__func__):
                return Method(helper(value.__func__, span), value.__self__)
        return helper(value, span) if library.is_helper(value) else super().as_function(value, span)

    def survey(self, node: FunctionNode) -> None:
        """Note what the whole function does, so that one which does none of it costs no more."""
        body = scopes.body_of(node)
        self.updated, self.measured = scopes.updates(body), scopes.measured(body)
        self.changes_values = any(not isinstance(at, ast.AugAssign) for at in self.updated.values())
        self.assigns_in_expressions = any(
            isinstance(n, ast.NamedExpr) or getattr(n, "attr", "") == "pop"
            for n in scopes.own_nodes(body)
        )
        added = (n.value for n in scopes.own_nodes(body) if isinstance(n, ast.AugAssign))
        if self.changes_values or any(isinstance(more, ast.List | ast.ListComp) for more in added):
            self.shared |= list

    def store(self, value: Any) -> Any:
        if isinstance(value, _Local) and value.made_in is self:
            return value.text
        return value

    def atom(self, value: Any, span: Span, name: str = "constant") -> ir.Atom:
        return super().atom(self.use(value), span, name)

    def local_function(self, node: FunctionNode) -> Text:
        defaults = {name: self.read(value) for name, value in scopes.default_values(node).items()}
        if graph.is_symbolic(defaults.values()):
            what, span = "a default that the model computes", header_span(node, self.source)
            raise refusals.unsupported(what, span, "use the outer variable directly")
        title = getattr(node, "name", "lambda")
        return Text(Scope(node, self.scope), self.source, self.names, defaults, {}, title)


def _read(
    linker: Linker,
    text: Text,
    captured: Mapping[Key, Any],
    options: Mapping[str, Any],
    name: str,
    attrs: Mapping[str, Any],
) -> ir.Function:
    """The side of `if x is None` that is for None may need `x` to be an option. If it cannot be
    read otherwise, it is left out."""
    count, reader = len(linker.problems), _Reader(linker, text.source, text.names)
    function = _read_with(reader, text, captured, options, name, attrs)
    if reader.has_asked and (problems := linker.problems[count:]):
        del linker.problems[count:]
        reader = _Reader(linker, text.source, text.names)
        reader.asks_types = False
        function = _read_with(reader, text, captured, options, name, attrs)
        if linker.problems[count:]:
            linker.problems[count:] = problems
    return function


def _read_with(
    reader: _Reader,
    text: Text,
    captured: Mapping[Key, Any],
    options: Mapping[str, Any],
    name: str,
    attrs: Mapping[str, Any],
) -> ir.Function:
    linker, node, span = reader.linker, text.scope.node, text.parameters.span
    reader.survey(node)

    def annotation(key: str, written: ast.expr | None) -> tuple[ty.Type | None, Span | None]:
        if written is None:
            return None, None
        at = reader.span(written)
        try:
            if key in text.annotations:
                return as_type(text.annotations[key], at, text.names, reader.type_variables), at
            return reader.annotation(written), at
        except Error as failure:
            linker.report(failure)
        except Poisoned:
            pass
        return None, None

    def parameter(
        label: str, at: Span, type_: ty.Type | None = None, type_span: Span | None = None
    ) -> Node:
        reader.params.append(
            ir.Var(label if text.inputs else display_name(label), type_, at, type_span)
        )
        return graph.wrap(reader.params[-1])

    def capture(label: str, outer: Node) -> Node:
        inner = parameter(label, outer.span)
        inner.length = outer.length
        return inner

    for key, value in captured.items():
        reader.env[key] = _replace_nodes(value, functools.partial(capture, key[1]))
    reader.captured, reader.given = set(captured), [*reader.env.values(), *options.values()]
    reader.scope = text.scope.parent
    written = scopes.parameters(node)
    annotations = [annotation(param.arg, param.annotation) for param in written]
    result, result_span = annotation("return", getattr(node, "returns", None))
    reader.scope = text.scope
    for param, label, types in zip(written, text.parameters.names, annotations, strict=True):
        value = options[label] if label in options else parameter(label, reader.span(param), *types)
        reader.env[node, param.arg] = value
    try:
        ending = reader.statements(scopes.body_of(node))
    except RecursionError:
        raise error("limit", "an expression here is nested too deeply", span) from None
    if ending is None and text.gives_nothing:
        ending = ir.Exit(ir.Jump.RETURN, (reader.operand(none(span), span),), span)
    if ending is None:
        if not reader.lost_return:
            message = f"`{text.title}` can reach its end without returning a value"
            linker.report(error("missing-return", message, span, hint="return on every path"))
        ending = ir.Exit(ir.Jump.RETURN, (reader.poison(span),), span)
    body = prune(
        ir.Block(tuple(reader.lets), ending),
        lambda let: _is_scaffold(let) or not reader.scaffolding.isdisjoint(let.targets[:1]),
    )
    if reader.absent:
        for atom in dict.fromkeys(walk.operands(body)):
            if failure := reader.absent.get(atom):
                linker.report(failure)
    return ir.Function(
        name, tuple(reader.params), body, result, attrs, span, result_span, text.title
    )


def _is_scaffold(let: ir.Let) -> bool:
    """What the reader made only to pass to a branch's or a loop's variables."""
    if isinstance(let.expr, ir.Prim):
        return let.expr.op == "poison"
    plain = isinstance(let.expr, ir.Pack | ir.Construct | ir.Closure)
    return plain and not let.targets[0].name and let.targets[0].type is None
