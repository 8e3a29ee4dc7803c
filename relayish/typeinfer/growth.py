"""Loops that carry a tensor as it grows, such as a cache of keys and values.

A size that changes in one step is usually a mistake. So it is left to the running program only if
a trial, in which it starts as a variable, shows that the step takes any size and builds on it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from relayish.diagnostics import Span
from relayish.ir import types as ty
from relayish.ir.dims import UNKNOWN, Dim, DimVar
from relayish.typeinfer.solver import Solver


class Place(NamedTuple):
    """One size of what a loop carries: the parameter, and the size's number within its type."""

    loop: Span
    param: int
    size: int


def _with_sizes(type_: ty.Type, change: Callable[[int, Dim], Dim]) -> ty.Type:
    numbers = itertools.count()

    def changed(part: ty.Type) -> ty.Type:
        own = ty.map_dims(part, lambda size: change(next(numbers), size))
        return ty.map_children(own, changed)

    return changed(type_)


class Growth:
    """`varying` are the sizes to leave open, or in a `trial` to make variables."""

    def __init__(
        self, solver: Solver, varying: Collection[Place] = (), trial: bool = False
    ) -> None:
        self.solver, self.varying, self.trial = solver, varying, trial
        self.changes: set[Place] = set()
        """The other sizes that a step was seen to change."""
        self.starts_empty = False
        """Whether one of those was 0. Inference may then conclude that what is added is empty."""
        self._steps: list[tuple[Place, Dim, Dim]] = []
        self._entries: list[tuple[Span, int, ty.Type, ty.Type]] = []

    def entering(self, loop: Span, param: int, type_: ty.Type, carried: ty.Type) -> ty.Type:
        self._entries.append((loop, param, type_, carried))

        def change(number: int, size: Dim) -> Dim:
            if Place(loop, param, number) not in self.varying:
                return size
            return Dim.of(DimVar()) if self.trial else UNKNOWN.at(size.origin)

        return _with_sizes(self.solver.resolve(type_), change) if self._has(loop, param) else type_

    def going_on(self, loop: Span, param: int, given: ty.Type, wanted: ty.Type) -> ty.Type:
        """What a step gives for a parameter, as it is to be compared with what that was."""
        new, old = (self.solver.resolve(type_) for type_ in (given, wanted))
        before, after = _sizes(old), _sizes(new)
        if len(before) != len(after):
            return given
        for number, (a, b) in enumerate(zip(before, after, strict=True)):
            are_names = all(isinstance(size.factor, DimVar) for size in (a, b))
            if a != b and not (a.unknown or b.unknown or are_names):
                self.changes.add(Place(loop, param, number))
                self.starts_empty |= a == 0
        if not self._has(loop, param):
            return given

        def change(number: int, size: Dim) -> Dim:
            if (place := Place(loop, param, number)) not in self.varying:
                return size
            if not self.trial:
                return UNKNOWN.at(size.origin)
            self._steps.append((place, before[number], size))
            return before[number]

        return _with_sizes(new, change)

    def confirmed(self) -> Iterator[Place]:
        """After a trial: the sizes that no step fixes, in the loops where one builds on itself."""
        size = self.solver.size
        steps = [(place, size(old), size(new)) for place, old, new in self._steps]
        growing = {p.loop for p, old, new in steps if {*old.variables()} & {*new.variables()}}
        return (place for place, old, _ in steps if place.loop in growing and old.value is None)

    def widened(self) -> Iterator[Place]:
        """The sizes that began known and were found to be open only after a step had used them."""
        for loop, param, *types in self._entries:
            first, last = (_sizes(self.solver.resolve(type_)) for type_ in types)
            for number, (a, b) in enumerate(zip(first, last, strict=False)):
                if b.unknown and not a.unknown and len(first) == len(last):
                    yield Place(loop, param, number)

    def _has(self, loop: Span, param: int) -> bool:
        return any(place[:2] == (loop, param) for place in self.varying)


def _sizes(type_: ty.Type) -> Sequence[Dim]:
    """In the order of `_with_sizes`."""
    own = ty.dims_in(ty.map_children(type_, lambda _: ty.UNIT))
    return [*own, *(size for child in ty.children(type_) for size in _sizes(child))]
