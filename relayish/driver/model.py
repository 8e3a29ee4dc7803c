"""A linked program with its weights bound, and the typing of calls to it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relayish.boundary.convert import convert
from relayish.boundary.describe import Misfit, describe
from relayish.diagnostics import Error, Label, Origin, Span, caller_span, error
from relayish.driver.guesses import steady_sizes
from relayish.ir import graph
from relayish.ir import types as ty
from relayish.ir.data import Record, as_type
from relayish.ir.linker import Definition, is_array, link
from relayish.ir.lowering import as_definition
from relayish.typeinfer import entry
from relayish.typeinfer.entry import Argument, Typed


def is_option(definition: Definition, name: str, value: Any) -> bool:
    """Whether an argument is fixed in the code, so that another value needs other code."""
    if isinstance(value, functools.partial):
        value = value.func
    return definition.parameters.bakes(name, value) or as_definition(value) is not None


class Model:
    """`options` are fixed in the program, `weights` are bound, and `inputs` come with each call.

    Making one reports the mistakes that show without knowing the inputs.
    """

    def __init__(
        self,
        definition: Definition,
        options: Mapping[str, Any],
        weights: Mapping[str, Any],
        bound_at: Span,
        lenient: bool = False,
    ) -> None:
        """With `lenient`, mistakes wait for `check`, where the arguments may reveal more."""
        with graph.staging(bound_at):
            self.program, self._unread = link(definition, options)
        self.names = [name for name in definition.parameters.names if name not in options]
        self.inputs = [name for name in self.names if name not in weights]
        self.weights, self.bound_at = weights, bound_at
        self.general = entry.infer(self.program, [None] * len(self.names), bound_at)
        self._structural = entry.structural_problems(self.general)
        self._wanted: dict[str, ty.Type] = self._parameter_types(self.general)
        self._bound = {
            name: self._argument(name, value, bound_at) for name, value in weights.items()
        }
        self.broken = bool(self._unread or self._structural or self.general.problems)
        if weights:
            self.general = self._infer([None] * len(self.inputs), bound_at)
            self._wanted = self._parameter_types(self.general)
        if not lenient:
            self._raise(self.general)

    def _parameter_types(self, typed: Typed) -> dict[str, ty.Type]:
        values = (typed.root.values[param] for param in typed.root.function.params)
        return {n: typed.solver.resolve(v.type) for n, v in zip(self.names, values, strict=True)}

    def input_types(self) -> list[ty.Type]:
        """As far as they are known without any input."""
        return [self.general.named(self._wanted[name]) for name in self.inputs]

    def _raise(self, typed: Typed) -> None:
        entry.raise_problems(self._unread, typed.problems, self._structural)

    def misfit(self, name: str, cause: Misfit, site: Span | None = None) -> Error:
        origin = getattr(cause.wanted, "origin", None)
        also = [Label(origin.span, f"as {origin.what or 'this'} says")] if origin else []
        param = self.program.main.params[self.names.index(name)]
        also = [
            label
            for label in also or [Label(param.span, "for this parameter")]
            if not label.span.in_library
        ]
        return error(cause.code, f"argument `{name}`: {cause.message}", site, also=also)

    def describe(self, name: str, value: Any) -> ty.Type:
        try:
            return describe(value, self._wanted[name])
        except Misfit as cause:
            raise self.misfit(name, cause) from None

    def _argument(self, name: str, value: Any, site: Span) -> Argument:
        fixed = name in self.weights
        origin = Origin(site, f"{'weight' if fixed else 'argument'} `{name}`")
        if is_type(value):
            return Argument(as_type(value), origin, exact=True)
        number = int(value) if fixed and isinstance(value, int | np.integer) else None
        return Argument(self.describe(name, value), origin, fixed, number=number)

    def _infer(
        self,
        inputs: Sequence[Any],
        site: Span,
        general: bool = False,
        earlier: Sequence[Sequence[ty.Type]] | None = None,
    ) -> Typed:
        def arguments() -> list[Any]:
            given = zip(self.inputs, inputs, strict=True)
            found = {n: None if v is None else self._argument(n, v, site) for n, v in given}
            beside = [a.type for a in found.values() if a and not a.exact]
            for i, (name, argument) in enumerate(found.items()):
                if earlier is not None and argument and not argument.exact:
                    steady = steady_sizes(argument.type, [call[i] for call in earlier], beside)
                    found[name] = replace(argument, steady=steady)
            return [self._bound.get(name) or found[name] for name in self.names]

        run = entry.generalised if general else entry.infer
        typed = run(self.program, first := arguments(), site)
        if typed.problems and not self.broken:
            # An array may be meant as a list, or a list as a tensor, at a place that shows only
            # once the tuples and records around it are known.
            outlines = [a and Argument(_outline(a.type), a.origin, exact=True) for a in first]
            wanted = self._parameter_types(Typed(self.program, outlines, site))
            before, self._wanted = (self._wanted, self._bound), wanted
            try:
                self._bound = {
                    n: self._argument(n, v, self.bound_at) for n, v in self.weights.items()
                }
                second = arguments()
                if [a and a.type for a in second] != [a and a.type for a in first]:
                    if not (retried := run(self.program, second, site)).problems:
                        return retried
            except Error:
                pass
            self._wanted, self._bound = before
        return typed

    def check(
        self,
        inputs: Sequence[Any],
        general: bool = False,
        earlier: Sequence[Sequence[ty.Type]] | None = None,
    ) -> Typed:
        """Type a call on values or types. With `general`, leave open each size that can be, or
        given the types of `earlier` calls, each that is likely to change."""
        typed = self._infer(inputs, caller_span(), general, earlier)
        self._raise(typed)
        if self.broken:
            self._raise(self.general)
        return typed

    def convert(self, name: str, value: Any, type_: ty.Type) -> Any:
        try:
            return convert(value, type_)
        except Misfit as cause:
            raise self.misfit(
                name, cause, self.bound_at if name in self.weights else None
            ) from None


def is_type(value: Any) -> bool:
    """Whether `value` is an annotation, where an example value could also stand."""
    if type(value) is tuple and value:
        return all(map(is_type, value))
    annotation = isinstance(value, ty.Type | ty.DType | type) or hasattr(value, "__origin__")
    return annotation or value is ty.Tensor


def _outline(type_: ty.Type) -> ty.Type:
    if isinstance(type_, ty.TupleType) or (
        isinstance(type_, ty.DataType) and type_.data.name != "List"
    ):
        return ty.map_children(type_, _outline)
    return ty.TypeVar()


def snapshot(value: Any) -> Any:
    """A copy of the arrays in a weight or a structure of weights, so that it is prepared once."""
    if is_array(value):
        return value.detach().clone() if hasattr(value, "detach") else np.array(value, subok=True)
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, Record):
        return Record(**{key: snapshot(value[key]) for key in value.keys()})
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(snapshot, value))
    return type(value)(map(snapshot, value)) if type(value) in (tuple, list) else value
