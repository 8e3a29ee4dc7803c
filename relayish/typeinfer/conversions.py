"""Where Python's numbers become the dtype that they meet.

A Python int has a dtype variable that is marked as such. Each use of it gets a variable of its own,
so meeting a float at one operator converts it there, and nowhere else. If a float or a NumPy
integer later flows into the variable itself, as in `total = 0` and then `total += x`, it is a
Python int no longer, and its uses are unified with it after all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.typeinfer.instance import Inferred
from relayish.typeinfer.solver import Job, Solver, candidates

ARITHMETIC = frozenset({
    "add", "subtract", "multiply", "floor_divide", "remainder", "power", "negative", "abs", "sign",
    "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor", "invert", "advance",
    "left_shift", "right_shift",
})  # fmt: skip
"""The operators that give an integer of integers."""
_CONSUMING = {"astype", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
"""The operators whose result does not have the dtype of their operands."""
_MAGNIFYING = _CONSUMING | {
    "add", "subtract", "floor_divide", "remainder", "floor", "ceil", "rint", "sin", "cos",
}  # fmt: skip
"""The operators that can make a large error of an operand's rounding."""
Floats = Literal["none", "scalars", "all"]
PASSED = ""
"""In place of an operator, for a value that is only handed on."""
_OF_PRODUCTS = {PASSED, "multiply", "power", "negative", "as_float"}


def _is_untyped(dtype: Any) -> bool:
    return isinstance(dtype, ty.DTypeVar) and dtype.default is None and dtype.allowed == ty.FLOATS


class Conversion(Job):
    """Waits for as long as its source stays a Python number."""

    __slots__ = ("conversions", "source", "target", "undo", "use")

    def __init__(
        self, conversions: Conversions, source: Any, target: Any, use: str, undo: Callable[[], None]
    ) -> None:
        super().__init__()
        self.conversions, self.source, self.target = conversions, source, target
        self.use, self.undo = use, undo

    def run(self) -> None:
        solver = self.conversions.solver
        if self.conversions.is_open(source := solver.head(self.source)):
            solver.waiting[source].append(self)
        else:
            self.undo()


class Conversions:
    """`floats` says which floats of no dtype yet are treated alike, and are held as float64."""

    def __init__(self, solver: Solver, floats: Floats = "none") -> None:
        self.solver, self.floats = solver, floats
        self.magnifies = False
        """Whether Python's floats are used, among its numbers, where their last digits count."""
        self.made: list[Conversion] = []

    def is_open(self, dtype: Any) -> bool:
        if not isinstance(dtype, ty.DTypeVar):
            return False
        return (self.floats != "none" and _is_untyped(dtype)) or dtype.default == dt.PYTHON_INT

    def note(self, op: str, computed: Sequence[Inferred]) -> None:
        """`computed` are the operands that are not literals."""
        if op in _MAGNIFYING and not self.magnifies:
            types = [self.solver.head(value.type) for value in computed]
            if all(map(self._is_scalar, types)):
                floats = [_is_untyped(self.solver.head(type_.dtype)) for type_ in types]
                pairs = zip(floats, computed, strict=True)
                self.magnifies = any(floats) and all(f or self.kind(value) for f, value in pairs)

    def _is_scalar(self, type_: ty.Type) -> bool:
        return isinstance(type_, ty.TensorType) and self.solver.shape(type_.extent) == ty.SCALAR

    def kind(self, value: Inferred) -> str | None:
        """A "number" is converted wherever it is used, and a "tensor" of such numbers only by
        arithmetic. A "size" is an int64 that acts as a Python int."""
        type_ = self.solver.head(value.type)
        if not isinstance(type_, ty.TensorType):
            return None
        if not self.is_open(dtype := self.solver.head(type_.dtype)):
            return "size" if value.weak and dtype == ty.int64 else None
        if dtype.default is None:
            return "number" if self.floats == "all" or self._is_scalar(type_) else None
        return "number" if value.weak or self._is_scalar(type_) else "tensor"

    def converted(
        self, value: Inferred, use: str, origin: Any, undo: Callable[[Inferred], None]
    ) -> Inferred:
        """`undo` is given the result, if `value` turns out to have a dtype of its own."""
        type_ = self.solver.head(value.type)
        source = self.solver.head(type_.dtype)
        if isinstance(source, ty.DTypeVar) and source.default is None:
            target = ty.DTypeVar(ty.FLOATS, source.origin or origin)
        else:
            target = ty.DTypeVar(ty.NUMBERS, origin, dt.PYTHON_INT)
        made = Inferred(ty.TensorType(type_.extent, target), value.static, value.cost, value.weak)
        if isinstance(source, ty.DTypeVar):
            self.made.append(job := Conversion(self, source, target, use, lambda: undo(made)))
            self.solver.waiting[source].append(job)
        return made

    def release(self, variable: object) -> None:
        """Its uses keep their own dtypes, whatever it becomes."""
        jobs = [j for j in self.solver.waiting.pop(variable, ()) if not isinstance(j, Conversion)]
        if jobs:
            self.solver.waiting[variable] = jobs

    def widen(self, outer: Sequence[ty.Type]) -> None:
        """Holds in float64 what would be rounded or wrapped for no reason. The dtypes in `outer`
        are seen by the caller, and stay."""
        head, uses = self.solver.head, defaultdict[Any, list[Conversion]](list)
        for job in self.made:
            if self.is_open(source := head(job.source)):
                uses[source].append(job)
        parts = (part for type_ in outer for part in ty.parts(self.solver.resolve(type_)))
        seen = {part.dtype for part in parts if isinstance(part, ty.TensorType)}
        floats = [variable for variable in uses if variable.default is None]
        if self.floats != "none":
            ends = dict.fromkeys(head(job.target) for job in self.made if job.use in _CONSUMING)
            floats += [v for v in ends if _is_untyped(v) and v not in seen and v not in uses]
        for variable in (*floats, *self._products(uses, seen)):
            self.release(variable)
            self.solver.bind(variable, ty.float64)
        self.solver.settle()

    def _products(self, uses: dict[Any, list[Conversion]], seen: Collection[Any]) -> set[Any]:
        """A factorial or a power soon outgrows int64. If it is only ever multiplied on its way to
        a float, nothing depends on its being an integer."""
        head = self.solver.head

        def onward(variable: Any) -> list[Any]:
            if variable is None:
                return list(uses)
            return [t for job in uses.get(variable, ()) if self.is_open(t := head(job.target))]

        def is_float(job: Conversion) -> bool:
            return job.use == "as_float" or candidates(head(job.target)) <= ty.FLOATS

        powers = {head(job.target) for job in self.made if job.use == "power"}
        groups, plain, floating = walk.components(None, onward)[:-1], set[Any](), set[Any]()
        for group in groups:
            inside, jobs = set(group), [job for v in group for job in uses.get(v, ())]
            if all(v.allowed == ty.NUMBERS and v not in seen for v in group) and all(
                is_float(job) or (job.use in _OF_PRODUCTS and (t in inside or t in plain))
                for job in jobs
                for t in [head(job.target)]
            ):
                plain |= inside
                if any(is_float(job) or head(job.target) in floating for job in jobs):
                    floating |= inside
        found: set[Any] = set()
        for group in reversed(groups):
            inside, jobs = set(group), [job for v in group for job in uses.get(v, ())]
            grows = any(job.use == "multiply" and head(job.target) in inside for job in jobs)
            if inside & found or (inside <= floating and (grows or inside & powers)):
                found |= inside | {t for variable in group for t in onward(variable)}
        return {variable for variable in found if variable.default is not None}
