"""Size algebra. A dimension is an integer polynomial in normal form, or `UNKNOWN`.

Its factors are named symbols, inference variables, and the two operations that slicing and
striding need: floor division and minimum. `UNKNOWN` is a size that only the running program
knows; it absorbs all arithmetic. Every factor stands for a non-negative integer, except inside
`Quotient` and `Least`, which keep whatever they were given.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

from relayish.diagnostics import Origin, error
from relayish.immutable import immutable

_serial = itertools.count()


@immutable(slots=True)
class Symbol:
    """A size named in an annotation."""

    name: str

    def __str__(self) -> str:
        return self.name


class DimVar:
    """A size that inference has yet to find. Two rigid ones never stand for each other."""

    __slots__ = ("name", "rigid", "serial")

    def __init__(self, name: str = "", rigid: bool = False) -> None:
        self.name, self.rigid, self.serial = name, rigid, next(_serial)

    def __str__(self) -> str:
        return self.name or "_"


@immutable(slots=True)
class Quotient:
    left: Dim
    right: Dim

    def __str__(self) -> str:
        left, right = (f"({d})" if " " in str(d) else str(d) for d in (self.left, self.right))
        return f"({left} // {right})"


@immutable(slots=True)
class Least:
    left: Dim
    right: Dim

    def __str__(self) -> str:
        return f"{self.left.operand()}.min({self.right})"


Factor: TypeAlias = Symbol | DimVar | Quotient | Least
Monomial: TypeAlias = tuple[Factor, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]
_MOST_TERMS = 64


def _order(factor: Factor) -> tuple[str, int]:
    return str(factor), factor.serial if isinstance(factor, DimVar) else 0


class Dim:
    """One size. `value` is its number if it is constant. Equality ignores the origin."""

    __slots__ = ("origin", "terms", "value")

    def __init__(self, terms: Terms | None, origin: Origin | None = None) -> None:
        self.terms, self.origin = terms, origin
        self.value: int | None = None
        if terms is not None and len(terms) <= 1:
            self.value = 0 if not terms else None if terms[0][0] else terms[0][1]

    @staticmethod
    def of(size: Dim | Factor | int, origin: Origin | None = None) -> Dim:
        if isinstance(size, Dim):
            return size
        if isinstance(size, Symbol | DimVar | Quotient | Least):
            return Dim((((size,), 1),), origin)
        return Dim((((), int(size)),) if size else (), origin)

    @staticmethod
    def _sum(terms: Iterator[tuple[Monomial, int]]) -> Dim:
        total: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            total[monomial] = total.get(monomial, 0) + coefficient
        kept = [term for term in total.items() if term[1]]
        if len(kept) > _MOST_TERMS or any(len(m) > _MOST_TERMS for m, _ in kept):
            return UNKNOWN
        kept.sort(key=lambda term: (-len(term[0]), [_order(f) for f in term[0]]))
        return Dim(tuple(kept))

    @property
    def unknown(self) -> bool:
        return self.terms is None

    @property
    def factor(self) -> Factor | None:
        """The one factor that this size is, if it is no more than that."""
        if self.terms and len(self.terms) == 1:
            monomial, coefficient = self.terms[0]
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @property
    def nonnegative(self) -> bool:
        """True only if that holds for every value of the variables."""
        return self.terms is not None and all(
            coefficient > 0 and all(map(_nonnegative, monomial))
            for monomial, coefficient in self.terms
        )

    def at(self, origin: Origin | None) -> Dim:
        return Dim(self.terms, origin)

    def variables(self) -> Iterator[Symbol | DimVar]:
        for monomial, _ in self.terms or ():
            for factor in monomial:
                if isinstance(factor, Quotient | Least):
                    yield from factor.left.variables()
                    yield from factor.right.variables()
                else:
                    yield factor

    def substitute(self, lookup: Callable[[Symbol | DimVar], Dim | None]) -> Dim:
        """Replace the variables that `lookup` knows. A bare variable takes its value's origin."""
        if self.value is not None or self.terms is None:
            return self
        found = {v: d for v in self.variables() if (d := lookup(v)) is not None}
        if not found:
            return self
        if isinstance(bare := self.factor, Symbol | DimVar):
            return found[bare] if found[bare].origin else found[bare].at(self.origin)

        def replaced(factor: Factor) -> Dim:
            if isinstance(factor, Symbol | DimVar):
                return found.get(factor, Dim.of(factor))
            left, right = factor.left.substitute(found.get), factor.right.substitute(found.get)
            return left // right if isinstance(factor, Quotient) else left.min(right)

        total = ZERO
        for monomial, coefficient in self.terms:
            product = Dim.of(coefficient)
            for factor in monomial:
                product *= replaced(factor)
            total += product
        parents = tuple(d.origin for d in found.values() if d.origin)
        if self.origin is None:
            return total.at(parents[0] if parents else None)
        return total.at(Origin(self.origin.span, self.origin.what, parents or self.origin.parents))

    def __add__(self, other: Dim | int) -> Dim:
        other = Dim.of(other)
        if self.value is not None and other.value is not None:
            return Dim.of(self.value + other.value)
        if self.terms is None or other.terms is None:
            return UNKNOWN
        return Dim._sum(itertools.chain(self.terms, other.terms))

    def __mul__(self, other: Dim | int) -> Dim:
        other = Dim.of(other)
        if self.value is not None and other.value is not None:
            return Dim.of(self.value * other.value)
        if self.terms is None or other.terms is None:
            return UNKNOWN
        pairs = itertools.product(self.terms, other.terms)
        return Dim._sum((tuple(sorted(m + n, key=_order)), c * d) for (m, c), (n, d) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim | int) -> Dim:
        return self + Dim.of(other) * -1

    def __rsub__(self, other: int) -> Dim:
        return Dim.of(other) - self

    def divide(self, divisor: Dim | int) -> Dim | None:
        """The exact quotient, if there is one for every value of the variables."""
        divisor = Dim.of(divisor)
        if self.terms is None or divisor.terms is None or divisor.value == 0:
            return None
        if len(divisor.terms) != 1:
            return ONE if self == divisor else None
        factors, scale = divisor.terms[0]
        terms = []
        for monomial, coefficient in self.terms:
            rest = list(monomial)
            for factor in factors:
                if factor not in rest:
                    return None
                rest.remove(factor)
            if coefficient % scale:
                return None
            terms.append((tuple(rest), coefficient // scale))
        return Dim._sum(iter(terms))

    def __floordiv__(self, other: Dim | int) -> Dim:
        other = Dim.of(other)
        if self.unknown or other.unknown or other.value == 0:
            return UNKNOWN
        if self.value is not None and other.value is not None:
            return Dim.of(self.value // other.value)
        exact = self.divide(other)
        return exact if exact is not None else _opaque(Quotient(self.at(None), other.at(None)))

    def __rfloordiv__(self, other: int) -> Dim:
        return Dim.of(other) // self

    def __mod__(self, other: Dim | int) -> Dim:
        return self - self // other * other

    def min(self, other: Dim | int) -> Dim:
        other = Dim.of(other)
        if self.unknown or other.unknown:
            return UNKNOWN
        if _at_most(self, other):
            return self
        if _at_most(other, self):
            return other
        pair = sorted((self.at(None), other.at(None)), key=lambda d: (d.value is not None, str(d)))
        return _opaque(Least(*pair))

    def max(self, other: Dim | int) -> Dim:
        return self + other - self.min(other)

    def operand(self) -> str:
        """Text that can stand before a dot."""
        return str(self) if self.factor else f"({self})"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return self.value == other
        return isinstance(other, Dim) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms if self.value is None else self.value)

    def __repr__(self) -> str:
        if self.terms is None:
            return "None"
        text = ""
        for monomial, coefficient in self.terms:
            scale = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            sign = (" - " if text else "-") if coefficient < 0 else " + " if text else ""
            text += sign + " * ".join([*scale, *map(str, monomial)])
        return text or "0"


UNKNOWN = Dim(None)
ZERO = Dim.of(0)
ONE = Dim.of(1)


def _opaque(factor: Quotient | Least) -> Dim:
    """Deep towers of these prove nothing and cost much, so they are left to run time."""
    return Dim.of(factor) if len(str(factor)) < 200 else UNKNOWN


def _nonnegative(factor: Factor) -> bool:
    if isinstance(factor, Quotient | Least):
        return factor.left.nonnegative and factor.right.nonnegative
    return True


def _at_most(small: Dim, large: Dim) -> bool:
    gap = large - small
    if gap.nonnegative:
        return True
    # A subtracted minimum or quotient is at most its operand, so try with that in its place.
    for monomial, coefficient in gap.terms or ():
        if coefficient < 0 and len(monomial) == 1:
            factor = monomial[0]
            bounds: tuple[Dim, ...] = ()
            if isinstance(factor, Least):
                bounds = (factor.left, factor.right)
            elif isinstance(factor, Quotient) and _nonnegative(factor):
                bounds = (factor.left,)
            if any((gap + (b - Dim.of(factor)) * coefficient).nonnegative for b in bounds):
                return True
    return False


def product(sizes: tuple[Dim, ...] | list[Dim]) -> Dim:
    total = ONE
    for size in sizes:
        total *= size
    return total


def dims(names: str) -> tuple[Dim, ...] | Dim:
    """Named sizes for annotations: `B, H = dims("B H")`."""
    words = names.replace(",", " ").split() if isinstance(names, str) else []
    if not words or not all(word.isidentifier() for word in words):
        raise error(
            "bad-annotation", f"{names!r} is not a list of size names", hint='write ry.dims("B H")'
        )
    if len(words) == 1:
        return _LoneDim((((Symbol(words[0]),), 1),))
    return tuple(Dim.of(Symbol(word)) for word in words)


class _LoneDim(Dim):
    """Serves both `N = dims("N")` and `(N,) = dims("N")`."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Dim]:
        yield Dim(self.terms)

    def __getitem__(self, index: int) -> Dim:
        return tuple(iter(self))[index]
