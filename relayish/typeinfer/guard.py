"""The condition under which code that was made for one call also serves another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from relayish.ir import types as ty
from relayish.ir.dims import Dim, DimVar
from relayish.typeinfer.solver import Clash, Solver


@dataclass
class Guard:
    """Decides whether other arguments fit the same code: the same form, and sizes that solve."""

    forms: list[ty.Type]
    sizes: list[Dim]
    equations: list[tuple[Dim, Dim]]
    symbols: Mapping[DimVar, Dim]
    """What each open size is called in the code."""

    def accepts(self, given: Sequence[ty.Type]) -> bool:
        return self._solved(given) is not None

    def sized(self, type_: ty.Type, given: Sequence[ty.Type]) -> ty.Type:
        """A type in the code, with the sizes that these accepted arguments decide."""
        solver = self._solved(given)
        assert solver is not None
        solved = {name: solver.size(Dim.of(variable)) for variable, name in self.symbols.items()}

        def size(open_size: Dim) -> Dim:
            found = open_size.substitute(lambda symbol: solved.get(Dim.of(symbol)))
            return open_size if found.value is None else found

        def fill(part: ty.Type) -> ty.Type:
            return ty.map_dims(ty.map_children(part, fill), size)

        return fill(type_)

    def _solved(self, given: Sequence[ty.Type]) -> Solver | None:
        sizes = iter(self.sizes)
        pairs: list[tuple[Dim, Dim]] = []
        if not all(
            _align(g, form, sizes, pairs) for g, form in zip(given, self.forms, strict=True)
        ):
            return None
        solver = Solver()
        try:
            for actual, pattern in pairs:
                if actual.unknown and not pattern.unknown:
                    return None
                solver.equate(actual, pattern)
            for left, right in self.equations:
                solver.equate(left, right)
            solver.settle()
        except Clash:
            return None
        return solver


def _align(
    given: ty.Type, form: ty.Type, sizes: Iterator[Dim], pairs: list[tuple[Dim, Dim]]
) -> bool:
    if isinstance(given, ty.NeverType):
        # An empty list fits any element type.
        for _ in zip(ty.dims_in(form), sizes, strict=False):
            pass
        return True
    bare = [ty.without_sizes(ty.map_children(t, lambda _: ty.UNIT)) for t in (given, form)]
    if bare[0] != bare[1]:
        return False
    pairs += zip(ty.dims_in(ty.map_children(given, lambda _: ty.UNIT)), sizes, strict=False)
    inner = zip(ty.children(given), ty.children(form), strict=True)
    return all(_align(a, b, sizes, pairs) for a, b in inner)
