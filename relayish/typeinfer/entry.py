"""Inference from an entry point: in general, for given arguments, and for all like them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from relayish.diagnostics import Diagnostic, Error, Origin, Span, provenance
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.data import with_origin
from relayish.ir.dims import Dim, DimVar, Symbol
from relayish.ir.lists import list_of
from relayish.typeinfer import swaps
from relayish.typeinfer.arguments import Argument
from relayish.typeinfer.conversions import Floats
from relayish.typeinfer.growth import Growth, Place
from relayish.typeinfer.guard import Guard
from relayish.typeinfer.infer import Inference
from relayish.typeinfer.instance import Inferred, Instance
from relayish.typeinfer.rules import Rule
from relayish.typeinfer.solver import candidates, default_dtype
from relayish.typeinfer.values import instantiate

_MOST_REPORTED = 25
_MOST_GUESSED = 16
_OF_DTYPES = {"dtype-mismatch", "loop-state", "branch-mismatch"}
_OF_KINDS = _OF_DTYPES | {"type-mismatch", "rank-mismatch", "unknown-name"}
_OPEN_DTYPES = {dt.PYTHON_FLOAT: ty.FLOATS, dt.PYTHON_INT: ty.NUMBERS}
_OPEN_DTYPES |= dict.fromkeys((dt.COMPLEX64, dt.COMPLEX128), ty.COMPLEXES)


class Reading(NamedTuple):
    """How to read a program that does not check as it stands. See `Inference` and `Context`."""

    lenient: bool = False
    peeled: frozenset[Span] = frozenset()
    varying: frozenset[Place] = frozenset()
    on_trial: bool = False


_STRICT = Reading()


class Problems(list[Diagnostic]):
    """What an inference found. Many are only tried, so explaining waits until they are raised."""

    def __init__(self, typed: Typed) -> None:
        super().__init__(typed.inference.problems)
        self.typed = typed if self else None


class Typed:
    """A finished inference. `free` lists the sizes of the arguments that are no weights.

    `ints` says what to assume of arguments that are not known. An `int` there is a Python int.
    """

    def __init__(
        self,
        program: ir.Program,
        arguments: Sequence[Argument | None],
        site: Span,
        cast_integers: bool = False,
        open_floats: Floats = "none",
        ints: Mapping[ir.Var, ty.Type] | None = None,
        reading: Reading = _STRICT,
    ) -> None:
        self.program, self.arguments, self.reading = program, arguments, reading
        self.inference = Inference(program, open_floats=open_floats, peeled=reading.peeled)
        self.solver = self.inference.solver
        self.solver.lenient = reading.lenient
        self.inference.growth = Growth(self.solver, reading.varying, reading.on_trial)
        self.free: list[Dim] = []
        self._integers: list[ty.DTypeVar] = []
        self._doubles: list[ty.DTypeVar] = []
        self._weight_dtypes: list[ty.DTypeVar] = []
        self._symbols: dict[DimVar, Dim] = {}
        self._names: set[str] = set()
        self._cast_integers, self._ints = cast_integers, ints
        self._shared: dict[Any, Any] = {}
        self.values = [
            self._value(argument, param.name) if argument else _assumed((ints or {}).get(param))
            for argument, param in zip(arguments, program.main.params, strict=True)
        ]
        self.root: Instance = self.inference.run(program.entry, self.values, site)
        # An integer array becomes a float one only because the model or a weight says so.
        of_weights = {self.solver.head(v) for v in self._weight_dtypes}
        self.converts_plainly = all(
            isinstance(dtype, ty.DType) or dtype.allowed & ty.INTS or dtype in of_weights
            for dtype in map(self.solver.head, self._integers)
        )
        if None not in arguments:
            params = (self.root.values[param].type for param in program.main.params)
            self.inference.default_dtypes([*params, self.root.result])
        self.problems = Problems(self)

    @property
    def rounded(self) -> int:
        """How many of the float64 arguments are taken as float32."""
        return sum(default_dtype(self.solver.head(v)) == ty.float32 for v in self._doubles)

    def again(self, program: ir.Program, arguments: Sequence[Argument | None]) -> Problems:
        site = self.root.site
        return Typed(program, arguments, site, self._cast_integers, reading=self.reading).problems

    def peeled(self, starts: Mapping[ir.Var, ty.Type] | None = None) -> Typed:
        """Afresh, with the first step apart of every loop that starts from a number."""
        reading = self.reading._replace(peeled=frozenset(self.inference.from_numbers))
        site, casts = self.root.site, self._cast_integers
        ints = {**(starts or {}), **(self._ints or {})}
        return Typed(self.program, self.arguments, site, casts, ints=ints, reading=reading)

    def _placed(self, argument: Argument, type_: ty.Type, path: provenance.Path) -> ty.Type:
        """Each part of an argument has an origin of its own: `layer.w`, `state[1]`."""

        def trace() -> list[Span]:
            if argument.fixed:
                return provenance.weight(argument.origin.span, path)
            pairs = zip(self.program.main.params, self.arguments, strict=True)
            names = [param.name for param, given in pairs if given and not given.fixed]
            return provenance.argument(argument.origin.span, names, path)

        steps = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path[1:])
        what = argument.origin.what.removesuffix("`") + steps + "`" * ("`" in argument.origin.what)
        origin = Origin(argument.origin.span, what, trace=trace)
        if not isinstance(type_, ty.TupleType):
            return with_origin(type_, origin)
        keys: Sequence[str | int] = type_.names or range(len(type_.fields))
        pairs = zip(keys, type_.fields, strict=True)
        fields = tuple(self._placed(argument, field, (*path, key)) for key, field in pairs)
        return ty.TupleType(fields, type_.names, origin)

    def _value(self, argument: Argument, name: str) -> Inferred:
        steady = iter(argument.steady or ())

        def variable(symbol: Any) -> Dim:
            return self._shared.setdefault(symbol, Dim.of(DimVar(symbol.name)))

        def size(given: Dim) -> Dim:
            if not next(steady, True) and given.value is not None:
                given = Dim.of(DimVar(), given.origin)
            given = given.substitute(variable)
            if not argument.fixed:
                self.free.append(given)
            return given

        def opened(part: ty.Type) -> ty.Type:
            if isinstance(part, ty.NeverType):
                return ty.TypeVar()
            part = ty.map_children(ty.map_dims(part, size), opened)
            if not isinstance(part, ty.TensorType) or part.element == dt.BOOL:
                return part
            name, origin = part.element, part.dtype.origin
            default = None if name == dt.PYTHON_FLOAT else name
            dtype = ty.DTypeVar(_OPEN_DTYPES.get(name, ty.FLOATS), origin, default)
            if name in ty.INTS:
                dtype = ty.DTypeVar(ty.NUMBERS if self._cast_integers else ty.INTS, origin, name)
                self._integers.append(dtype)
            elif argument.fixed:
                self._weight_dtypes.append(dtype)
            if name == dt.FLOAT64:
                self._doubles.append(dtype)
            return ty.TensorType(part.extent, dtype)

        placed = self._placed(argument, argument.type, (name,))
        if argument.exact:
            return Inferred(instantiate(placed, self._shared, rigid=True))
        value = Inferred(opened(placed), weak=argument.type == ty.tensor((), dt.PYTHON_INT))
        if (number := argument.number) is not None:
            value.static = lambda: Dim.of(number, argument.origin)
        return value

    def named(self, type_: ty.Type) -> ty.Type:
        """The type as far as it is known, with a name for each size that is still open."""

        def symbol(variable: Symbol | DimVar) -> Dim | None:
            if not isinstance(variable, DimVar):
                return None
            if variable not in self._symbols:
                name = walk.unique(variable.name or f"n{len(self._symbols)}", self._names)
                self._names.add(name)
                self._symbols[variable] = Dim.of(Symbol(name))
            return self._symbols[variable]

        def name(part: ty.Type) -> ty.Type:
            return ty.map_dims(ty.map_children(part, name), lambda size: size.substitute(symbol))

        return name(self.solver.resolve(type_))

    def ground(self, type_: ty.Type) -> ty.Type:
        """The type in core. What is still unknown at the end belongs to no value."""

        def settle(part: ty.Type) -> ty.Type:
            if isinstance(part, ty.TensorType) and isinstance(part.extent, ty.Shape):
                return ty.TensorType(part.extent, default_dtype(part.dtype))
            if isinstance(part, ty.TypeVar | ty.TensorType):
                return ty.NEVER
            return ty.map_children(part, settle)

        return settle(self.named(type_))

    def signature(self) -> ty.FuncType:
        """For people: dtypes that no parameter decides get their defaults."""
        self._assume_lists()
        params = tuple(self.root.values[param].type for param in self.root.function.params)
        whole = self.named(ty.FuncType(params, self.root.result))
        assert isinstance(whole, ty.FuncType)
        pairs = zip(whole.params, self.arguments, strict=True)
        open_params = [param for param, argument in pairs if argument is None]
        chosen = {p.dtype for t in open_params for p in ty.parts(t) if isinstance(p, ty.TensorType)}

        def settle(part: ty.Type) -> ty.Type:
            if isinstance(part, ty.TensorType) and part.dtype not in chosen:
                return ty.TensorType(part.extent, default_dtype(part.dtype))
            return ty.map_children(part, settle)

        return ty.FuncType(tuple(map(settle, whole.params)), settle(whole.result))

    def _assume_lists(self) -> None:
        """What is only looped over may be a list or a tensor; a signature shows it as a list."""
        solver = self.solver
        while looped := [
            variable
            for variable, jobs in solver.waiting.items()
            if isinstance(variable, ty.TypeVar)
            and any(isinstance(job, Rule) and job.op.name == "unstack" for job in jobs)
        ]:
            for variable in looped:
                if variable not in solver.bound:
                    solver.bind(variable, list_of(ty.TypeVar()))
                    solver.settle()
                    self.inference.finish()

    def guard(self) -> Guard:
        solver = self.solver
        pairs = [(solver.size(e.given), solver.size(e.wanted)) for e in solver.equations]
        given = [a.type for a in self.arguments if a and not a.fixed and not a.exact]
        return Guard(given, [solver.size(size) for size in self.free], pairs, self._symbols)


def _assumed(type_: ty.Type | None) -> Inferred | None:
    def opened(part: ty.Type) -> ty.Type:
        if part == ty.INT:
            return ty.tensor((), ty.DTypeVar(ty.NUMBERS, None, dt.PYTHON_INT))
        return ty.TypeVar() if isinstance(part, ty.TypeVar) else ty.map_children(part, opened)

    return None if type_ is None else Inferred(opened(type_), weak=type_ == ty.INT)


def infer(
    program: ir.Program, arguments: Sequence[Argument | None], site: Span, to_run: bool = False
) -> Typed:
    """Infer without raising: the caller reads `problems`.

    Only a program that is `to_run` here computes with Python's floats in float64, which some
    formats lack.
    """
    typed = Typed(program, arguments, site)
    if typed.problems:
        typed = _with_tensors_from_numbers(typed)
    if typed.problems or typed.inference.growth.starts_empty:
        typed = _with_growing_sizes(typed)
    typed = _open_from_the_start(typed)
    again = functools.partial(Typed, program, arguments, site, reading=typed.reading)
    if any(d.code in _OF_DTYPES for d in typed.problems):
        relaxed = again(cast_integers=True)
        if not relaxed.problems and relaxed.converts_plainly:
            return relaxed
        if not (relaxed := _with_python_ints(typed)).problems:
            return relaxed
    if any(d.code in _OF_KINDS for d in typed.problems):
        lenient = again(reading=typed.reading._replace(lenient=True))
        if not (lenient := _with_tensors_from_numbers(lenient)).problems:
            return lenient
    if typed.rounded and not typed.problems and None not in arguments:
        # One constant may have tied float64 data to float32 data that it never meets.
        apart = again(open_floats="all")
        if not apart.problems and apart.rounded < typed.rounded:
            return apart
    if to_run and typed.inference.conversions.magnifies and not typed.problems:
        if not (precise := again(open_floats="scalars")).problems:
            return precise
    return typed


def _with_tensors_from_numbers(typed: Typed) -> Typed:
    """`h = 0.0` before a loop may be a tensor from the first step on. That step is then apart."""

    def peeling(loops: Iterable[Span]) -> Typed:
        reading = typed.reading._replace(peeled=frozenset(loops))
        return Typed(typed.program, typed.arguments, typed.root.site, reading=reading)

    if not typed.problems or typed.reading.peeled or not (loops := typed.inference.from_numbers):
        return typed
    everywhere = peeling(loops)
    grown, certain = set[Span](), False
    for loop, types in everywhere.inference.from_numbers.items():
        for type_ in map(everywhere.solver.resolve, types):
            if isinstance(type_, ty.TensorType) and type_.extent != ty.SCALAR:
                grown.add(loop)
                certain |= isinstance(type_.extent, ty.Shape)
    if not grown or (everywhere.problems and not certain):
        return typed
    return everywhere if grown == loops.keys() else peeling(grown)


def _with_growing_sizes(typed: Typed) -> Typed:
    def reading(places: Iterable[Place], on_trial: bool) -> Typed:
        chosen = typed.reading._replace(varying=frozenset(places), on_trial=on_trial)
        return Typed(typed.program, typed.arguments, typed.root.site, reading=chosen)

    places, trial = set[Place](), typed
    # One loop's growth may show another's, but there are only so many places.
    while (trial.problems or trial is typed) and not trial.inference.growth.changes <= places:
        trial = reading(places := places | trial.inference.growth.changes, on_trial=True)
    confirmed = set(trial.inference.growth.confirmed())
    return reading(confirmed, on_trial=False) if confirmed else typed


def _open_from_the_start(typed: Typed) -> Typed:
    """A named size in a called function would otherwise keep what the loop's first step gave it."""
    known, main = typed.reading.varying, typed.program.main
    if typed.problems or not (places := {*typed.inference.growth.widened()} - known):
        return typed
    called = (f for f in typed.program.functions.values() if f is not main)
    annotations = (param.type for f in called for param in f.params if param.type)
    if not any(any(size.variables()) for type_ in annotations for size in ty.dims_in(type_)):
        return typed
    reading = typed.reading._replace(varying=known | places)
    other = Typed(typed.program, typed.arguments, typed.root.site, reading=reading)
    return typed if other.problems else other


def _with_python_ints(typed: Typed) -> Typed:
    """An argument that is not known yet may be a Python int: an index here, and a float there.

    In a program that has complex numbers, it may be one of those.
    """

    def guesses(type_: ty.Type) -> Iterator[ty.Type]:
        if isinstance(type_, ty.TupleType):
            for i, field in enumerate(type_.fields):
                for guess in guesses(field):
                    fields = [guess if i == j else ty.TypeVar() for j in range(len(type_.fields))]
                    yield ty.TupleType(tuple(fields), type_.names)
        elif isinstance(type_, ty.TensorType) and candidates(type_.dtype) & ty.NUMBERS:
            if isinstance(type_.extent, ty.ShapeVar) or not type_.rank:
                yield ty.INT
            if typed.solver.meets_complex:
                yield ty.TensorType(ty.ShapeVar(), ty.complex64)

    untried = (
        (param, guess)
        for param, given in zip(typed.program.main.params, typed.arguments, strict=True)
        if given is None and param.type is None
        for guess in guesses(typed.solver.resolve(typed.root.values[param].type))
    )
    best, ints = typed, dict[ir.Var, ty.Type]()
    for param, guess in itertools.islice(untried, _MOST_GUESSED):
        more = ints | {param: guess}
        other = Typed(
            typed.program, typed.arguments, typed.root.site, ints=more, reading=typed.reading
        )
        if {d.code for d in other.problems} <= _OF_DTYPES:
            if len(other.problems) <= len(best.problems):
                best, ints = other, more
        if not best.problems:
            break
    return best


def structural_problems(typed: Typed) -> list[Diagnostic]:
    """Mistakes that no choice of arguments mends: in matches, and between named sizes."""
    found = typed.inference.check_matches()
    program = typed.program
    for name in typed.inference.walked if not typed.problems else ():
        function = program.functions[name]
        written = (size for type_ in walk.annotations(function) for size in ty.dims_in(type_))
        named = any(isinstance(v, Symbol) for size in written for v in size.variables())
        if named and (name != program.entry or any(typed.arguments)):
            alone = ir.Program(program.functions, name)
            found += swaps.explain(infer(alone, [None] * len(function.params), function.span))
    return found


def raise_problems(*groups: Sequence[Diagnostic]) -> None:
    unique: dict[object, Diagnostic] = {}
    for group in groups:
        if isinstance(group, Problems) and group.typed is not None:
            group = swaps.explain(group.typed)
        for problem in group:
            unique.setdefault((problem.code, problem.labels[0].span), problem)
    if unique:
        raise Error(*sorted(unique.values(), key=_position)[:_MOST_REPORTED])


def _position(problem: Diagnostic) -> tuple[str, int, int]:
    span = problem.labels[0].span
    return span.file, span.line, span.column


def check(program: ir.Program) -> Typed:
    """Check a program of any form by itself, as the tests do after every pass."""
    typed = Typed(program, [None] * len(program.main.params), program.main.span)
    raise_problems(typed.problems, typed.inference.check_matches())
    return typed
