"""`ry.grad` and `ry.value_and_grad`: functions that stand for another function's gradient.

They link to one operator on a closure. `passes.gradient` replaces that once types are known.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relayish.diagnostics import Label, error
from relayish.dsl.functions import Wrapper
from relayish.dsl.statics import at_read_time
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir.linker import Definition, Linker, Parameters
from relayish.ir.lowering import Lowering
from relayish.ops.differential import GRADIENT
from relayish.transforms.linking import wrapped

Argnums = int | Sequence[int]


@at_read_time
def grad(f: Any, argnums: Argnums = 0, has_aux: bool = False) -> Any:
    """The function that gives the gradient of `f`, whose result is a float scalar.

    `argnums` is the position of an argument, or a tuple of positions for a tuple of gradients. Each
    gradient has its argument's structure. With `has_aux`, `f` returns `(loss, aux)` and this
    returns `(gradient, aux)`.
    """
    return _differentiated("grad", f, argnums, has_aux)


@at_read_time
def value_and_grad(f: Any, argnums: Argnums = 0, has_aux: bool = False) -> Any:
    """As `grad`, but the function gives `(loss, gradient)`, or `((loss, aux), gradient)`."""
    return _differentiated("value_and_grad", f, argnums, has_aux)


def _differentiated(kind: str, f: Any, argnums: Argnums, has_aux: bool) -> Any:
    positions: Any = tuple(argnums) if isinstance(argnums, tuple | list | range) else (argnums,)
    if not positions or not all(map(_is_position, positions)):
        message = f"`argnums` is an integer or a tuple of integers, not {argnums!r}"
        raise error("bad-argument", message, graph.here())
    if not isinstance(has_aux, bool):
        raise error("bad-argument", f"`has_aux` is True or False, not {has_aux!r}", graph.here())
    make = functools.partial(
        Gradient, kind, tuple(map(int, positions)), not _is_position(argnums), has_aux
    )
    return wrapped(make, f)


def _is_position(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


class Gradient(Definition, Wrapper):
    """It has the parameters of `inner`, of which `argnums` does not count the `hidden` first."""

    def __init__(
        self,
        kind: str,
        argnums: tuple[int, ...],
        as_tuple: bool,
        has_aux: bool,
        inner: Definition,
        hidden: int = 0,
    ) -> None:
        self.kind, self.as_tuple, self.has_aux, self.inner = kind, as_tuple, has_aux, inner
        self.name, self.span = f"{kind}_{inner.name}", graph.here()
        given = inner.parameters
        names = [name for name in given.names[hidden:] if name not in given.keyword_only]
        takes = [] if given.span.in_library else [Label(given.span, f"takes ({', '.join(names)})")]
        for position in argnums:
            if not -len(names) <= position < len(names):
                message = f"`argnums` has {position}, but `{inner.name}` has no argument there"
                raise error("bad-argument", message, self.span, also=takes)
        self.varied = tuple(names[position] for position in argnums)
        if len(set(self.varied)) < len(self.varied):
            raise error("bad-argument", "`argnums` names one argument twice", self.span)

    @property
    def parameters(self) -> Parameters:
        given = self.inner.parameters
        defaults = {name: v for name, v in given.defaults.items() if name not in self.varied}
        return replace(given, function=self.name, defaults=defaults)

    def captures(self) -> Sequence[graph.Node]:
        captured: Sequence[graph.Node] = self.inner.captures()
        return captured

    @property
    def key(self) -> Hashable:
        return self.kind, self.varied, self.as_tuple, self.has_aux, self.inner.key, self.span

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        span = self.span
        for name in set(self.varied) & set(options):
            message = f"there is no gradient with respect to `{name}`, which is {options[name]!r}"
            raise error("no-gradient", message, span)
        primal = self.inner.link(linker, options)
        labels = [node.name for node in self.captures()]
        labels += [name for name in self.parameters.names if name not in options]
        varied = [len(labels) - 1 - labels[::-1].index(name) for name in self.varied]
        others = [i for i in range(len(labels)) if i not in varied]

        def reordered(name: str) -> ir.Function:
            params, lowering = [ir.Var(label, None, span) for label in labels], Lowering(linker)
            result = lowering.bind(ir.Call(tuple(params), primal), span)
            body = ir.Block(tuple(lowering.lets), ir.Exit(ir.Jump.RETURN, (result,), span))
            order = tuple(params[i] for i in (*others, *varied))
            return ir.Function(name, order, body, span=span, title=self.inner.name)

        def build(name: str) -> ir.Function:
            params, lowering = [ir.Var(label, None, span) for label in labels], Lowering(linker)
            function = primal
            if [*others, *varied] != list(range(len(labels))):
                function = linker.function((name, "varied last"), self.inner.name, reordered)
            closure = lowering.bind(ir.Closure(tuple(params[i] for i in others), function), span)
            operands = (closure, *(params[i] for i in varied))
            both = lowering.bind(ir.Prim(operands, GRADIENT, {"has_aux": self.has_aux}), span)
            with graph.staging(span):
                result = lowering.atom(self._arranged(graph.wrap(both)), span)
            body = ir.Block(tuple(lowering.lets), ir.Exit(ir.Jump.RETURN, (result,), span))
            return ir.Function(name, tuple(params), body, span=span, title=self.name)

        key = (self.kind, self.varied, self.as_tuple, self.has_aux, primal, span)
        return linker.function(key, self.name, build)

    def _arranged(self, both: graph.Node) -> Any:
        gradient = both[1:] if self.as_tuple else both[1]
        if self.kind == "value_and_grad":
            return both[0], gradient
        return (gradient, both[0][1]) if self.has_aux else gradient

    def __repr__(self) -> str:
        return f"<ry.{self.kind} of {self.inner.name}>"
