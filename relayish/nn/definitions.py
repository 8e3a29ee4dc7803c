"""The two kinds of public function in `nn`. Both check their options where the user wrote them.

A `layer` is written in the DSL. A `wiring` only hands weights and states to other layers, by names
that depend on its options, so it is Python that runs once, on graph nodes.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from relayish.diagnostics import Span, error
from relayish.dsl.functions import function
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir.linker import Definition, Linker, Parameters, option_key
from relayish.ir.lowering import Lowering
from relayish.nn.options import check


class _Public(Definition):
    def __init__(self, body: Callable[..., Any], name: str | None = None) -> None:
        functools.update_wrapper(self, body, updated=())
        self.name = name or body.__name__

    def check(self, options: Mapping[str, Any]) -> None:
        fixed = self.parameters.keyword_only
        for name in sorted(fixed - options.keys()):
            message = f"`{name}` of `{self.name}` must be a Python constant"
            raise error("bad-attribute", message, graph.here())
        for name in sorted(options.keys() - fixed):
            optional = options[name] is None and name in self.parameters.defaults
            if not optional and not callable(options[name]):
                message = f"`{self.name}` cannot take {options[name]!r} for `{name}`"
                raise error("bad-argument", message, graph.here())
        check(self.name, {name: options[name] for name in fixed})

    def __repr__(self) -> str:
        return f"<nn.{self.name}>"

    def __reduce__(self) -> Any:
        return self.__dict__["__qualname__"]


class _Layer(_Public):
    def __init__(self, body: Callable[..., Any]) -> None:
        super().__init__(body)
        self._function = function(body)

    @property
    def parameters(self) -> Parameters:
        return self._function.parameters

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        self.check(options)
        return self._function.link(linker, options)


class Wiring(_Public):
    """`body` may end in `**options`, which then stands for the options of `passes_to`.

    The `required` parameters lose their defaults.
    """

    def __init__(
        self,
        body: Callable[..., Any],
        name: str | None = None,
        passes_to: Any = None,
        required: Sequence[str] = (),
    ) -> None:
        super().__init__(body, name)
        self._body = body
        own = inspect.signature(body).parameters.values()
        listed = [p.replace(annotation=p.empty) for p in own if p.kind != p.VAR_KEYWORD]
        listed = [p.replace(default=p.empty) if p.name in required else p for p in listed]
        if passes_to is not None:
            theirs = inspect.signature(passes_to).parameters.values()
            listed += [p for p in theirs if p.kind == p.KEYWORD_ONLY]
        self.__signature__ = inspect.Signature(listed)
        line = body.__code__.co_firstlineno
        self._parameters = Parameters(
            self.name,
            tuple(p.name for p in listed),
            Span(body.__code__.co_filename, line, 1, line, 1),
            {p.name: p.default for p in listed if p.default is not p.empty},
            frozenset(p.name for p in listed if p.kind == p.KEYWORD_ONLY),
        )

    @property
    def parameters(self) -> Parameters:
        return self._parameters

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        self.check(options)
        span, site = self.parameters.span, graph.here()
        names = [name for name in self.parameters.names if name not in options]
        params = tuple(ir.Var(name, None, span) for name in names)
        # Traced now, at the call, so that the user sees there what the inner layers refuse.
        lowering = Lowering(linker)
        with graph.staging(span):
            value = self._body(**{p.name: graph.wrap(p) for p in params}, **options)
        with graph.staging(site):
            result = lowering.atom(value, span)
        block = ir.Block(tuple(lowering.lets), ir.Exit(ir.Jump.RETURN, (result,), span))
        return linker.function(
            (self, option_key(sorted(options.items()))),
            self.name,
            lambda name: ir.Function(name, params, block, span=span, title=self.name),
        )


def layer(body: Callable[..., Any]) -> Definition:
    return _Layer(body)


def wiring(passes_to: Any = None) -> Callable[[Callable[..., Any]], Definition]:
    return lambda body: Wiring(body, None, passes_to)
