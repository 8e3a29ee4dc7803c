"""`ry.custom_vjp` and `ry.checkpoint`: functions that bring their own backward pass.

Both link to the operator `custom_vjp`, on three closures and a tuple of the arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from relayish.diagnostics import error
from relayish.dsl.functions import Wrapper
from relayish.dsl.statics import at_read_time
from relayish.ir import graph
from relayish.ir.linker import Definition, Linker, Parameters, option_key
from relayish.ir.outside import Outside
from relayish.ops.differential import CUSTOM
from relayish.transforms.linking import Writer, call, closure, readable, transposed


class _WithRule(Definition, Wrapper):
    """It has the parameters of `inner`. Those at `fixed` are options, given constants."""

    def __init__(self, inner: Any, fixed: Any) -> None:
        self.inner, self.span = readable(inner), graph.here()
        self.name, self.__doc__ = self.inner.name, self.inner.__doc__
        self.fixed = (fixed,) if isinstance(fixed, int) else tuple(fixed)

    @property
    def fixed_names(self) -> list[str]:
        given = self.inner.parameters
        names = [name for name in given.names if name not in given.keyword_only]
        if not all(type(i) is int and -len(names) <= i < len(names) for i in self.fixed):
            message = f"`{self.name}` has no arguments at {self.fixed}"
            raise error("bad-argument", message, self.span)
        return [names[i] for i in sorted(i % len(names) for i in self.fixed)]

    @property
    def parameters(self) -> Parameters:
        return replace(self.inner.parameters, constants=frozenset(self.fixed_names))

    def captures(self) -> Sequence[graph.Node]:
        captured: Sequence[graph.Node] = self.inner.captures()
        return captured

    def passes(
        self, writer: Writer, value: Callable[[Any], Any], named: Callable[[Any], dict[str, Any]]
    ) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """`forward(args)`, which gives the result and a residual, and `backward(args, residual,
        cotangent)`. `named` gives every parameter's value, options included."""
        raise NotImplementedError

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        primal = self.inner.link(linker, options)
        passed = [name for name in self.parameters.names if name not in options]
        names = [*(node.name for node in self.captures()), *passed]
        key = type(self).__name__, self.key, primal, option_key(sorted(options.items()))
        writer = Writer(linker, key, self.name, self.span)

        def value(args: Any) -> Any:
            return call(primal, *graph.unpacked(args, len(names)))

        def named(args: Any) -> dict[str, Any]:
            return {**options, **dict(zip(names, graph.unpacked(args, len(names)), strict=True))}

        def whole(*args: Any) -> Any:
            forward, backward = self.passes(writer, value, named)
            parts = [
                writer.function("value", ["args"], value),
                writer.function("forward", ["args"], forward),
                writer.function("backward", ["args", "residual", "cotangent"], backward),
            ]
            recomputes = isinstance(self, Checkpoint)
            return graph.prim(CUSTOM, *map(closure, parts), args, recomputes=recomputes)

        return writer.function("with_rule", names, whole)


class Checkpoint(_WithRule):
    @property
    def key(self) -> Hashable:
        return Checkpoint, self.inner.key, self.fixed, self.span

    def passes(
        self, writer: Writer, value: Callable[[Any], Any], named: Callable[[Any], dict[str, Any]]
    ) -> tuple[Callable[..., Any], Callable[..., Any]]:
        pull = transposed(writer, "product", 0, value)
        return lambda args: (value(args), ()), lambda args, _, cotangent: pull(args, cotangent)

    def __repr__(self) -> str:
        return f"<ry.checkpoint of {self.name}>"


@at_read_time
def checkpoint(fun: Any = None, *, static_argnums: Any = ()) -> Any:
    """`fun`, whose backward pass keeps only its arguments and computes the rest again."""
    if fun is None:
        return at_read_time(functools.partial(checkpoint, static_argnums=static_argnums))
    if isinstance(fun, graph.Node | functools.partial):
        message = "`checkpoint` needs a function by its name, or a lambda"
        hint = "write ry.checkpoint(lambda x: f(x)), or apply it where the function is defined"
        raise error("bad-argument", message, graph.here(), hint=hint)
    return Checkpoint(fun, static_argnums)


class custom_vjp(_WithRule):
    """`fun`, with the gradient that `defvjp` gives it. `nondiff_argnums` have none."""

    def __init__(self, fun: Any, nondiff_argnums: Any = ()) -> None:
        super().__init__(fun, nondiff_argnums)
        self._rule: tuple[Definition, Definition] | None = None

    def defvjp(self, fwd: Any, bwd: Any) -> None:
        """`fwd(*args)` gives `(result, residual)`. `bwd(*nondiff, residual, cotangent)` gives a
        tuple with a cotangent, or None, for each other argument."""
        self._rule = readable(fwd), readable(bwd)

    def _named_values(self, outside: Outside) -> Iterable[Any]:
        return [self.inner, *(self._rule or ())]

    def passes(
        self, writer: Writer, value: Callable[[Any], Any], named: Callable[[Any], dict[str, Any]]
    ) -> tuple[Callable[..., Any], Callable[..., Any]]:
        if self._rule is None:
            message = f"`{self.name}` has no gradient yet"
            raise error(
                "no-gradient", message, self.span, hint=f"call {self.name}.defvjp(fwd, bwd)"
            )
        (fwd, bwd), parameters, fixed = self._rule, self.parameters, self.fixed_names
        positional = [name for name in parameters.names if name not in parameters.keyword_only]
        varied = [name for name in positional if name not in fixed]

        def forward(args: Any) -> Any:
            given = named(args)
            keywords = {name: given[name] for name in parameters.keyword_only}
            pair = graph.call(fwd, [given[name] for name in positional], keywords)
            return tuple(graph.unpacked(graph.prim("join_tuples", pair), 2))

        def backward(args: Any, residual: Any, cotangent: Any) -> Any:
            given = named(args)
            shares = graph.call(bwd, [*(given[name] for name in fixed), residual, cotangent], {})
            held = [name for name in parameters.names if isinstance(given[name], graph.Node)]
            places = [varied.index(name) if name in varied else -1 for name in held]
            return graph.prim("cotangents_of", args, shares, places=places, count=len(varied))

        return forward, backward

    def __repr__(self) -> str:
        return f"<ry.custom_vjp of {self.name}>"
