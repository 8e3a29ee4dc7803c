"""A linked program with its weights bound, and what is known of it before any call."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from relayish.boundary import ports
from relayish.boundary.convert import convert
from relayish.boundary.describe import Misfit, as_declared, describe
from relayish.diagnostics import Diagnostic, Error, Label, Origin, Span, error
from relayish.driver import specialisation
from relayish.driver.recall import Key, settings
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import as_type
from relayish.ir.dims import UNKNOWN
from relayish.ir.linker import Definition, link
from relayish.ir.lowering import as_definition
from relayish.ir.module import Module, stored_digest
from relayish.ir.outside import Outside
from relayish.typeinfer.arguments import Argument

if TYPE_CHECKING:
    from relayish.typeinfer.entry import Typed


def is_option(definition: Definition, name: str, value: Any) -> bool:
    """Whether an argument is fixed in the code, so that another value needs other code."""
    if isinstance(value, functools.partial):
        value = value.func
    return definition.parameters.bakes(name, value) or as_definition(value) is not None


def is_type(value: Any) -> bool:
    """Whether `value` is an annotation, where an example value could also stand."""
    if type(value) is tuple and value:
        return all(map(is_type, value))
    annotation = isinstance(value, ty.Type | ty.DType | type) or hasattr(value, "__origin__")
    return annotation or value is ty.Tensor


class Outline(NamedTuple):
    """All that is needed to describe a call. The cache keeps it, so a warm start infers nothing."""

    wanted: Mapping[str, ty.Type]
    """Decides between a list and a tensor, where a value could be either."""
    annotations: Mapping[str, ty.Type | None]
    in_library: bool
    of_signals: bool
    """Whether it has a Fourier transform, which is much quicker at a fixed length."""


def _has_transform(program: ir.Program) -> bool:
    lets = (let for function in program.functions.values() for let in walk.all_lets(function.body))
    return any(isinstance(let.expr, ir.Prim) and let.expr.op in ("fft", "fftn") for let in lets)


class _Analysis(NamedTuple):
    general: Typed
    bound: Mapping[str, Argument]
    structural: Sequence[Diagnostic]
    broken: bool


class Model:
    """`options` are fixed in the program, `weights` are bound, and `inputs` come with each call.

    Making one reports the mistakes that show without knowing the inputs. With `lenient` they wait
    for a call, whose arguments may reveal more. No call changes it.
    """

    def __init__(
        self,
        definition: Definition,
        options: Mapping[str, Any],
        weights: Mapping[str, Any],
        bound_at: Span,
        lenient: bool = False,
        outside: Outside | None = None,
        cached: bool = False,
    ) -> None:
        self.definition, self.options, self.weights = definition, options, weights
        self.bound_at, self.outside = bound_at, outside or Outside()
        self.names = [name for name in definition.parameters.names if name not in options]
        self.inputs = [name for name in self.names if name not in weights]
        self.readings: dict[Hashable, Model] = {}
        """Copies that take some arrays as lists, or lists as tensors. See `reread`."""
        self._program: ir.Program | None = None
        self._analysis: _Analysis | None = None
        source = None if options else stored_digest(definition)
        self.key = Key(b"" if cached else None).extended(
            source or self.program, self.inputs, dict(weights), settings()
        )
        self.outline: Outline = self.key.find("outline")
        if self.outline is None or (source is None and self._unread):
            analysis = self._analysed()
            if not lenient:
                self.raise_problems(analysis.general)
            if not analysis.broken and not analysis.general.problems:
                self.key.keep("outline", self.outline)

    @property
    def program(self) -> ir.Program:
        if self._program is None:
            with graph.staging(self.bound_at):
                self._program, self._unread = link(self.definition, self.options, self.outside)
        return self._program

    @property
    def general(self) -> Typed:
        """The typing with no input known."""
        return self._analysed().general

    @property
    def broken(self) -> bool:
        return self._analysed().broken

    def _analysed(self) -> _Analysis:
        if self._analysis is not None:
            return self._analysis
        from relayish.typeinfer import entry

        # Another thread may be describing a call, so the work is done on a copy.
        main, draft = self.program.main, copy.copy(self)
        general = entry.infer(self.program, [None] * len(self.names), self.bound_at)
        structural = entry.structural_problems(general)
        broken = bool(self._unread or structural or general.problems)
        annotations = {name: p.type for name, p in zip(self.names, main.params, strict=True)}
        if isinstance(self.definition, Module):
            annotations = {
                n: t and specialisation.without_invented_names(n, t) for n, t in annotations.items()
            }
        draft.outline = Outline({}, annotations, main.span.in_library, _has_transform(self.program))
        draft._read_as(general, _Analysis(general, {}, structural, broken))
        if self.weights:
            unknown = [None] * len(self.inputs)
            general = draft.infer(unknown, self.bound_at)
            if general.problems and (other := draft.reread(unknown, self.bound_at)):
                if not (retried := other.infer(unknown, self.bound_at)).problems:
                    draft, general = other, retried
        self.readings.clear()
        self.outline = draft.outline._replace(wanted=self._parameter_types(general))
        self._analysis = draft._analysed()._replace(general=general)
        return self._analysis

    def _read_as(self, typed: Typed, analysis: _Analysis) -> None:
        self.outline = self.outline._replace(wanted=self._parameter_types(typed))
        bound = {n: self._argument(n, value, self.bound_at) for n, value in self.weights.items()}
        self._analysis = analysis._replace(bound=bound)

    def _parameter_types(self, typed: Typed) -> dict[str, ty.Type]:
        values = (typed.root.values[param] for param in typed.root.function.params)
        return {n: typed.solver.resolve(v.type) for n, v in zip(self.names, values, strict=True)}

    def reread(self, arguments: Sequence[Argument | None], site: Span) -> Model | None:
        """An array may be meant as a list, or a list as a tensor, at a place that shows only once
        the tuples and records around it are known. Gives the model that reads them so."""
        from relayish.typeinfer.entry import Reading, Typed

        if self.broken:
            return None
        shells = [
            a and Argument(_shell(a.type), a.origin, exact=True) for a in self._all(arguments)
        ]
        if (form := repr([a and a.type for a in shells])) not in self.readings:
            other = copy.copy(self)
            other.readings, other.key = {}, self.key.extended(form)
            try:
                typed = Typed(self.program, shells, site, reading=Reading(lenient=True))
                other._read_as(typed, self._analysed())
            except Error:
                return None
            self.readings[form] = other
        return self.readings[form]

    def input_types(self) -> list[ty.Type]:
        """As far as they are known without any input."""
        wanted = self._parameter_types(self.general)
        return [self.general.named(wanted[name]) for name in self.inputs]

    def describe(self, name: str, value: Any) -> ty.Type:
        try:
            described = describe(value, self.outline.wanted[name])
        except Misfit as cause:
            raise self.misfit(name, cause) from None
        return as_declared(described, self.outline.annotations[name])

    def arguments(self, inputs: Sequence[Any], site: Span) -> list[Argument | None]:
        """Each input is a value, a type, an `Argument`, or None if it is not known."""
        given = zip(self.inputs, inputs, strict=True)
        return [None if value is None else self._argument(n, value, site) for n, value in given]

    def _argument(self, name: str, value: Any, site: Span) -> Argument:
        if isinstance(value, Argument):
            return value
        fixed = name in self.weights
        origin = Origin(site, f"{'weight' if fixed else 'argument'} `{name}`")
        if is_type(value):
            return Argument(as_type(value), origin, exact=True)
        number = int(value) if fixed and isinstance(value, int | np.integer) else None
        return Argument(self.describe(name, value), origin, fixed, number=number)

    def _all(self, arguments: Sequence[Argument | None]) -> list[Argument | None]:
        given = {**self._analysed().bound, **dict(zip(self.inputs, arguments, strict=True))}
        return [given[name] for name in self.names]

    def infer(
        self, arguments: Sequence[Argument | None], site: Span, to_run: bool = False
    ) -> Typed:
        """Without raising: the caller reads `problems`."""
        from relayish.typeinfer import entry

        return entry.infer(self.program, self._all(arguments), site, to_run)

    def raise_problems(self, typed: Typed) -> None:
        from relayish.typeinfer import entry

        structural = self._analysed().structural
        entry.raise_problems(self._unread, typed.problems, structural)

    def check_narrow(self, inputs: Sequence[Any]) -> None:
        """Inference would name the dtype that such an input has inside the model."""
        inner = [self.outline.wanted[name] for name in self.inputs]
        outer = ports.outer_inputs(self.program, self.inputs, inner)
        for name, value, type_ in zip(self.inputs, inputs, outer, strict=True):
            if ports.narrow_dtype(type_) and isinstance(value, np.ndarray):
                self.convert(name, value, type_)

    def convert(self, name: str, value: Any, type_: ty.Type) -> Any:
        try:
            return convert(value, type_)
        except Misfit as cause:
            site = self.bound_at if name in self.weights else None
            raise self.misfit(name, cause, site) from None

    def misfit(self, name: str, cause: Misfit, site: Span | None = None) -> Error:
        origin = getattr(cause.wanted, "origin", None)
        # An argument that the code was made for may be another call's, or another process's.
        if origin and not origin.what.startswith(("argument `", "weight `")):
            label = Label(origin.span, f"as {origin.what or 'this'} says")
        else:
            param = self.program.main.params[self.names.index(name)]
            label = Label(param.span, "for this parameter")
        also = [] if label.span.in_library else [label]
        return error(cause.code, f"argument `{name}`: {cause.message}", site, also=also)


def _shell(type_: ty.Type) -> ty.Type:
    """Only the tuples, records and data types, other than lists."""
    if isinstance(type_, ty.TupleType) or (
        isinstance(type_, ty.DataType) and type_.data.name != "List"
    ):
        return ty.map_dims(ty.map_children(type_, _shell), lambda size: UNKNOWN)
    return ty.TypeVar()
