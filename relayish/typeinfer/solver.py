"""Unification over types, shapes, dtypes and sizes, with a queue of suspended jobs.

`flow(given, wanted)` is unification with one addition. When a size known only at run time reaches
a shape variable that holds a fixed one, the variable *widens* to the unknown size, and whatever
read it runs again. So the join of a fixed and an unknown size is unknown, in either order. Only a
written-out shape, which is no variable, stays fixed; the running program checks it.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.dims import Dim, DimVar, Symbol

_PREFERRED = (dt.FLOAT32, dt.FLOAT64, dt.INT64, dt.INT32, dt.BOOL, dt.COMPLEX64, dt.COMPLEX128)
NO_WISH = ""
"""As a variable's default: it only restricts a dtype, so a Python int that meets it stays one."""
_VARIABLES = (ty.TypeVar, ty.DTypeVar)
MOST_PARTS = 100_000


@dataclass
class Clash(Exception):
    """Two things that cannot be equal. `path` leads to them from the types that were unified."""

    kind: str  # type, rank, size, dtype, infinite or huge
    given: Any
    wanted: Any
    path: list[str] = field(default_factory=list)


@dataclass
class Wait(Exception):
    """Raised by a job that must run again once `variable` is bound."""

    variable: object


class Job:
    __slots__ = ("queued",)

    def __init__(self) -> None:
        self.queued = False

    def run(self) -> None:
        raise NotImplementedError


class Once(Job):
    __slots__ = ("action",)

    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self.action: Callable[[], None] | None = action

    def run(self) -> None:
        action, self.action = self.action, None
        if action is not None:
            action()


class _Edge(Job):
    """Passes a widening on from one shape to another."""

    __slots__ = ("given", "solver", "wanted")

    def __init__(self, solver: Solver, given: ty.ShapeVar, wanted: ty.ShapeVar) -> None:
        super().__init__()
        self.solver, self.given, self.wanted = solver, given, wanted

    def run(self) -> None:
        shape = self.solver.shape(self.given)
        assert shape is not None
        for axis, size in enumerate(shape.dims):
            if size.unknown:
                self.solver.widen(self.wanted, axis, size)


class Equation(Job):
    """Two sizes that are neither known to be equal nor known to differ."""

    __slots__ = ("given", "report", "solver", "wanted")

    def __init__(self, solver: Solver, given: Dim, wanted: Dim) -> None:
        super().__init__()
        self.solver, self.given, self.wanted, self.report = solver, given, wanted, solver.report

    def run(self) -> None:
        if self in self.solver.equations:
            del self.solver.equations[self]
            self.solver.report = self.report
            try:
                self.solver.equate(self.given, self.wanted)
            except Clash as clash:
                self.report(clash)


def _raise(clash: Clash) -> None:
    raise clash


class Solver:
    def __init__(self) -> None:
        self.bound: dict[Any, Any] = {}
        self.knows_arguments = self.lenient = self.meets_complex = False
        self.converts = True
        self.names: Iterator[str] = iter(())
        """For new sizes, where people will read them."""
        self.equations: dict[Equation, None] = {}
        self.report: Callable[[Clash], None] = _raise
        """Takes the clash of an equation that is made now and found false later."""
        self.waiting: dict[object, list[Job]] = defaultdict(list)
        self._readers: dict[ty.ShapeVar, dict[Job, None]] = defaultdict(dict)
        self._queue: deque[Job] = deque()
        self.reader: Job | None = None
        """The job that is running, which must run again if a shape that it reads widens."""

    def schedule(self, job: Job) -> None:
        if not job.queued:
            job.queued = True
            self._queue.append(job)

    def settle(self) -> None:
        while self._queue:
            job = self._queue.popleft()
            job.queued = False
            job.run()

    def bind(self, variable: object, value: Any) -> None:
        self.bound[variable] = value
        if (jobs := self.waiting.pop(variable, None)) is None:
            return
        if isinstance(value, ty.TypeVar | ty.ShapeVar) and value not in self.bound:
            few, many = sorted((jobs, self.waiting[value]), key=len)
            many.extend(few)
            self.waiting[value] = many
        else:
            for job in jobs:
                self.schedule(job)

    def head(self, term: Any) -> Any:
        """What a type or dtype variable stands for; any other term is itself."""
        bound, trail = self.bound, []
        while type(term) in _VARIABLES and term in bound:
            trail.append(term)
            term = bound[term]
        for variable in trail:
            bound[variable] = term
        return term

    def root(self, extent: ty.ShapeVar) -> ty.ShapeVar:
        trail = []
        while isinstance(link := self.bound.get(extent), ty.ShapeVar):
            trail.append(extent)
            extent = link
        for variable in trail:
            self.bound[variable] = extent
        return extent

    def shape(self, extent: ty.Shape | ty.ShapeVar, reader: Job | None = None) -> ty.Shape | None:
        """The shape, if its rank is known. `reader` runs again if it widens."""
        if isinstance(extent, ty.ShapeVar):
            root = self.root(extent)
            if root not in self.bound:
                return None
            extent = self.bound[root]
            if reader is not None and extent.dims:
                self._readers[root][reader] = None
        assert isinstance(extent, ty.Shape)
        if not extent.dims or all(size.value is not None for size in extent.dims):
            return extent
        return ty.Shape(tuple([self.size(size) for size in extent.dims]), extent.origin)

    def extent(self, extent: ty.Shape | ty.ShapeVar) -> ty.Shape | ty.ShapeVar:
        """The shape, or else the variable that stands for it."""
        return self.shape(extent) or (self.root(extent) if type(extent) is ty.ShapeVar else extent)

    def size(self, size: Dim) -> Dim:
        return size.substitute(self._lookup)

    def _lookup(self, variable: Symbol | DimVar) -> Dim | None:
        if variable not in self.bound:
            return None
        # Chains of variables can be as long as the program, so resolve them on a stack.
        stack = [variable]
        while stack:
            inner = [v for v in self.bound[stack[-1]].variables() if v in self.bound]
            stale = [v for v in inner if any(w in self.bound for w in self.bound[v].variables())]
            if stale:
                stack.extend(stale)
            else:
                top = stack.pop()
                self.bound[top] = self.bound[top].substitute(self.bound.get)
        found: Dim = self.bound[variable]
        return found

    def widen(self, extent: ty.ShapeVar, axis: int, unknown: Dim) -> None:
        root = self.root(extent)
        shape = self.bound[root]
        if not shape.dims[axis].unknown:
            sizes = (*shape.dims[:axis], unknown, *shape.dims[axis + 1 :])
            self.bound[root] = ty.Shape(sizes, shape.origin)
            for job in self._readers.get(root, ()):
                self.schedule(job)

    def resolve(self, type_: ty.Type) -> ty.Type:
        """The type with all that is known so far filled in."""
        type_ = self.head(type_)
        if isinstance(type_, ty.TensorType):
            return ty.TensorType(self.extent(type_.extent), self.head(type_.dtype))
        if isinstance(type_, ty.DataType) and type_.sizes is not None:
            type_ = ty.DataType(type_.data, type_.args, self.shape(type_.sizes), type_.origin)
        return ty.map_children(type_, self.resolve)

    def flow(self, given: ty.Type, wanted: ty.Type) -> None:
        given, wanted = self.head(given), self.head(wanted)
        if given is wanted:
            return
        if isinstance(wanted, ty.TypeVar):
            self._bind_type(wanted, given, copy=True)
        elif isinstance(given, ty.TypeVar):
            self._bind_type(given, wanted, copy=False)
        elif isinstance(given, ty.TensorType) and isinstance(wanted, ty.TensorType):
            self.unify_dtypes(given.dtype, wanted.dtype)
            self._flow_shape(given.extent, wanted.extent)
        elif isinstance(given, ty.NeverType) or isinstance(wanted, ty.NeverType):
            pass
        elif not _same_form(given, wanted):
            raise Clash("type", given, wanted)
        else:
            pairs = zip(ty.children(given), ty.children(wanted), strict=True)
            for position, (inner, outer) in enumerate(pairs):
                is_param = isinstance(given, ty.FuncType) and position < len(given.params)
                try:
                    self.flow(*((outer, inner) if is_param else (inner, outer)))
                except Clash as clash:
                    clash.path.insert(0, _step(given, position))
                    raise
            if isinstance(given, ty.DataType) and isinstance(wanted, ty.DataType):
                self._flow_sizes(given, wanted)

    def _flow_sizes(self, given: ty.DataType, wanted: ty.DataType) -> None:
        if given.sizes is not None and wanted.sizes is not None:
            try:
                self._flow_shape(given.sizes, wanted.sizes)
            except Clash as clash:
                name = given.data.sizes[int(clash.path.pop().split()[-1])]
                clash.path.append(f", size {name}")
                raise

    def _bind_type(self, variable: ty.TypeVar, type_: ty.Type, copy: bool) -> None:
        if not isinstance(type_, ty.TypeVar | ty.TensorType):
            stack, count = [type_], 0
            while stack:
                part = self.head(stack.pop())
                if part is variable:
                    raise Clash("infinite", variable, type_)
                if (count := count + 1) > MOST_PARTS:
                    raise Clash("huge", variable, variable)
                stack.extend(ty.children(part))
        self.bind(variable, self._widenable(type_) if copy else type_)

    def _widenable(self, type_: ty.Type) -> ty.Type:
        """A copy whose shapes can widen without widening the original's."""
        type_ = self.head(type_)
        if isinstance(type_, ty.TensorType):
            return ty.TensorType(self._follower(type_.extent), type_.dtype)
        if isinstance(type_, ty.FuncType):
            return type_
        if isinstance(type_, ty.DataType) and type_.sizes is not None:
            type_ = ty.DataType(type_.data, type_.args, self._follower(type_.sizes), type_.origin)
        return ty.map_children(type_, self._widenable)

    def _follower(self, extent: ty.Shape | ty.ShapeVar) -> ty.Shape | ty.ShapeVar:
        shape = self.bound.get(self.root(extent)) if isinstance(extent, ty.ShapeVar) else extent
        if shape is None or not shape.dims:
            return shape or extent
        follower = ty.ShapeVar()
        self.bound[follower] = shape
        self._follow(extent, follower)
        return follower

    def _follow(self, given: ty.Shape | ty.ShapeVar, wanted: ty.Shape | ty.ShapeVar) -> None:
        if isinstance(given, ty.ShapeVar) and isinstance(wanted, ty.ShapeVar):
            self._readers[self.root(given)][_Edge(self, given, wanted)] = None

    def _flow_shape(self, given: ty.Shape | ty.ShapeVar, wanted: ty.Shape | ty.ShapeVar) -> None:
        given = self.root(given) if isinstance(given, ty.ShapeVar) else given
        wanted = self.root(wanted) if isinstance(wanted, ty.ShapeVar) else wanted
        if given is wanted:
            return
        have, want = self.shape(given), self.shape(wanted)
        if have is None:
            self.bind(given, wanted)
            return
        if want is None:
            self.bind(wanted, have)
        elif len(have.dims) != len(want.dims):
            raise Clash("rank", have, want)
        else:
            for axis, (size, other) in enumerate(zip(have.dims, want.dims, strict=True)):
                if size.unknown and isinstance(wanted, ty.ShapeVar):
                    self.widen(wanted, axis, size)
                elif size.unknown:
                    for variable in list(self.size(other).variables()):
                        if isinstance(variable, DimVar) and not variable.rigid:
                            self.bind(variable, size)
                else:
                    try:
                        self.equate(size, other)
                    except Clash as clash:
                        clash.path.append(f", axis {axis}")
                        raise
        self._follow(given, wanted)

    def unify_dtypes(self, given: Any, wanted: Any) -> None:
        given, wanted = self.head(given), self.head(wanted)
        if given is wanted:
            return
        common = candidates(given) & candidates(wanted)
        if not common:
            raise Clash("dtype", given, wanted)
        variables = [d for d in (given, wanted) if isinstance(d, ty.DTypeVar)]
        if len(variables) == 1:
            self.bind(variables[0], wanted if variables[0] is given else given)
        elif variables:
            wishes = {v.default for v in variables} & common
            default: str | None = next((name for name in _PREFERRED if name in wishes), None)
            marks = {v.default for v in variables}
            if common & ty.INTS and marks <= {dt.PYTHON_INT, NO_WISH}:
                default = dt.PYTHON_INT if dt.PYTHON_INT in marks else NO_WISH
            best = min(variables, key=lambda v: (v.origin is None, len(v.allowed), not v.default))
            merged: Any = best
            if len(common) == 1:
                merged = ty.DType(next(iter(common)), best.origin)
            elif (best.allowed, best.default) != (common, default):
                merged = ty.DTypeVar(common, best.origin, default)
            for variable in variables:
                if variable is merged:
                    continue
                if (candidates(merged), getattr(merged, "default", 0)) == (
                    variable.allowed,
                    variable.default,
                ):
                    # Nothing was learnt, so its jobs wait on.
                    if jobs := self.waiting.pop(variable, None):
                        self.waiting[merged].extend(jobs)
                self.bind(variable, merged)

    def equate(self, given: Dim, wanted: Dim) -> None:
        """Solve for a variable where one solution is certain; else keep the equation for later."""
        left, right = self.size(given), self.size(wanted)
        if left == right or left.unknown or right.unknown:
            return
        gap = left - right
        if gap.unknown:
            return
        variables = list(dict.fromkeys(gap.variables()))
        clash = Clash("size", left, right)
        if gap.value is not None or (gap - 1).nonnegative or (-gap - 1).nonnegative:
            raise clash
        solutions = []
        for variable in variables:
            scale = dict(gap.terms or ()).get((variable,))
            rest = gap - Dim.of(variable) * (scale or 0)
            if not isinstance(variable, DimVar) or not scale or variable in rest.variables():
                continue
            value = (-rest).divide(scale)
            if value is None:
                if rest.value is not None:
                    raise clash
            elif value == 0 and left != 0 and right != 0:
                # As for `N = 2 * N`: true only of empty tensors, which nobody meant.
                raise clash
            elif value.nonnegative and (not variable.rigid or value.value is not None):
                solutions.append(
                    (variable.rigid, bool(variable.name), -variable.serial, variable, value)
                )
        if solutions:
            *_, variable, value = min(solutions, key=lambda solution: solution[:3])
            source = right if variable in left.variables() else left
            self.bind(variable, value.at(source.origin))
            return
        plain = all(isinstance(f, DimVar) and f.rigid for m, _ in gap.terms or () for f in m)
        if plain and len(variables) > 1 and left.value is None and right.value is None:
            raise clash
        equation = Equation(self, given, wanted)
        self.equations[equation] = None
        for variable in variables:
            self.waiting[variable].append(equation)


def candidates(dtype: ty.DType | ty.DTypeVar) -> frozenset[str]:
    return dtype.allowed if isinstance(dtype, ty.DTypeVar) else frozenset((dtype.name,))


def default_dtype(dtype: ty.DType | ty.DTypeVar) -> ty.DType:
    if isinstance(dtype, ty.DType):
        return dtype
    whole = dt.INT64 if dtype.allowed == ty.NUMBERS else None
    wished = dtype.default and dt.of(dtype.default).computes_in
    name = wished or whole or next(name for name in _PREFERRED if name in dtype.allowed)
    return ty.DType(name, dtype.origin)


def _same_form(a: ty.Type, b: ty.Type) -> bool:
    if type(a) is not type(b) or len(ty.children(a)) != len(ty.children(b)):
        return False
    return all(getattr(a, key, None) == getattr(b, key, None) for key in ("data", "names"))


def _step(type_: ty.Type, position: int) -> str:
    if isinstance(type_, ty.TupleType):
        return f".{type_.names[position]}" if type_.names else f"[{position}]"
    if isinstance(type_, ty.FuncType):
        return f"(parameter {position + 1})" if position < len(type_.params) else "(...)"
    assert isinstance(type_, ty.DataType)
    variable = type_.data.params[position]
    for constructor in type_.data.constructors:
        if variable in constructor.field_types:
            return "." + constructor.field_names[constructor.field_types.index(variable)]
    return f"[{variable.name}]"
