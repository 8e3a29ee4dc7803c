"""Writes the small functions with which a transformation wraps the function that it is given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from relayish.diagnostics import Span, error
from relayish.dsl import library
from relayish.dsl.functions import Wrapper, helper
from relayish.dsl.statics import at_read_time
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir.linker import Definition, Linker
from relayish.ir.lowering import Lowering, Macro, as_definition
from relayish.ir.module import definition_of
from relayish.ops.differential import GRADIENT


def readable(f: Any) -> Definition:
    """A transformation also takes a function that is not decorated."""
    return helper(f, graph.here()) if library.is_helper(f) else definition_of(library.from_numpy(f))


class Writer:
    """`key` tells its functions from all others. They are shown at `span`, as `title`."""

    def __init__(self, linker: Linker, key: Hashable, title: str, span: Span) -> None:
        self.linker, self.key, self.title, self.span = linker, key, title, span

    def function(self, role: str, names: Sequence[str], body: Callable[..., Any]) -> str:
        def build(name: str) -> ir.Function:
            span, lowering = self.span, Lowering(self.linker)
            params = tuple(ir.Var(label, None, span) for label in names)
            with graph.staging(span):
                result = lowering.atom(body(*map(graph.wrap, params)), span)
            block = ir.Block(tuple(lowering.lets), ir.Exit(ir.Jump.RETURN, (result,), span))
            return ir.Function(name, params, block, span=span, title=self.title)

        return self.linker.function((self.key, role, self.span), f"{self.title}_{role}", build)


def call(function: str, *args: Any) -> Any:
    return graph.simple(functools.partial(ir.Call, function=function), *args)


def closure(function: str, *args: Any) -> Any:
    return graph.simple(functools.partial(ir.Closure, function=function), *args)


def transposed(
    writer: Writer, role: str, count: int, function: Callable[..., Any]
) -> Callable[..., Any]:
    """For `function(*others, x)`, with `count` others: what takes `(*others, x, cotangent)` to the
    cotangent of `x`. It is the gradient of the result's inner product with the cotangent."""
    names = [*[""] * count, "cotangent", "primals"]
    product = writer.function(
        role, names, lambda *a: graph.prim("inner_product", function(*a[:-2], a[-1]), a[-2])
    )

    def pulled(*args: Any) -> Any:
        *others, x, cotangent = args
        return graph.prim(GRADIENT, closure(product, *others, cotangent), x, has_aux=False)[1]

    return pulled


def wrapped(make: Callable[..., Definition], f: Any) -> Any:
    """What `make` gives for a function of any kind. It takes a definition, and how many of its
    parameters are `hidden`."""
    if isinstance(f, graph.Node):
        return _OfValue(make, f)
    if isinstance(f, functools.partial) and (inner := as_definition(f.func)):
        return make(_Partial(inner, inner.parameters.bind(f.args, f.keywords, partial=True)))
    return make(readable(f))


@at_read_time
class _OfValue(Wrapper):
    """A function value shows how many arguments it takes only where it is called."""

    def __init__(self, make: Callable[..., Definition], inner: graph.Node) -> None:
        self.make, self.inner, self.__name__ = make, inner, "f"

    def __call__(self, *args: Any) -> Any:
        names = ["f", *(f"x{i}" for i in range(len(args)))]
        return self.make(Macro(lambda f, *xs: f(*xs), "f", names), hidden=1)(self.inner, *args)


class _Partial(Macro):
    """What `functools.partial` leaves of a function, as a function of its own."""

    def __init__(self, inner: Definition, given: Mapping[str, Any]) -> None:
        left = inner.parameters.without(given)
        names = [name for name in left.names if name not in left.defaults]
        super().__init__(
            lambda *args: inner(**given, **dict(zip(names, args, strict=True))), inner.name, names
        )
        if inner.captures() or graph.is_symbolic(given.values()):
            message = (
                "a transformation cannot take a partial function of values that the model computes"
            )
            raise error("unsupported-python", message, graph.here(), hint="write a lambda")
