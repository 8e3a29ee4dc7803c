"""The integers of control code: addresses, sizes, scalars. Equal text means equal value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from relayish.backend.kernels.heap import SATURATED


@dataclass(frozen=True, slots=True)
class Term:
    """A pure Python expression, plus a constant. `names` are the variables in it."""

    text: str
    names: frozenset[str]
    offset: int = 0

    def __str__(self) -> str:
        return f"({self.text} + {self.offset})" if self.offset else self.text


Word: TypeAlias = int | Term


def named(name: str) -> Term:
    return Term(name, frozenset((name,)))


def names_in(*words: Word) -> frozenset[str]:
    return frozenset().union(*(word.names for word in words if isinstance(word, Term)))


def formula(template: str, *words: Word) -> Term:
    return Term(template.format(*words), names_in(*words))


def add(a: Word, b: Word) -> Word:
    if isinstance(a, int):
        return a + b if isinstance(b, int) else add(b, a)
    if isinstance(b, int):
        return Term(a.text, a.names, a.offset + b)
    return Term(f"({a.text} + {b.text})", a.names | b.names, a.offset + b.offset)


def scale(a: Word, b: Word) -> Word:
    """A product that cannot overflow, as an offset inside a tensor cannot."""
    if isinstance(a, int):
        return a * b if isinstance(b, int) else scale(b, a)
    if isinstance(b, int) and b in (0, 1):
        return a if b else 0
    return formula("({} * {})", a, b)


def subtract(a: Word, b: Word) -> Word:
    return 0 if a == b else add(a, scale(b, -1))


def times(*sizes: Word) -> Word:
    """A product of sizes, in one form whatever their order, so that equal ones are seen to be."""
    constant, factors = 1, list[Term]()
    for size in sizes:
        if isinstance(size, int):
            constant = min(constant * size, SATURATED)
        else:
            factors += size.factors if isinstance(size, Product) and not size.offset else [size]
            constant *= size.constant if isinstance(size, Product) and not size.offset else 1
    if not factors or not constant:
        return constant
    if len(factors) == 1 and constant == 1:
        return factors[0]
    factors.sort(key=str)
    text = str(factors[0])
    for factor in [*factors[1:], *([min(constant, SATURATED)] if constant != 1 else [])]:
        text = f"times({text}, {factor})"
    return Product(text, names_in(*factors), 0, tuple(factors), constant)


@dataclass(frozen=True, slots=True)
class Product(Term):
    """Sizes multiplied. It keeps its factors, so it stays small and comparable."""

    factors: tuple[Term, ...] = ()
    constant: int = 1


def quotient(a: Word, b: Word) -> Word:
    """Rounded down, and 0 for a divisor of 0."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b else 0
    if isinstance(a, Product) and not a.offset and isinstance(b, int) and b > 0:
        if a.constant % b == 0 and a.constant < SATURATED:
            return times(*a.factors, a.constant // b)
    return a if b == 1 else formula("({} // {})", a, b)


def least(a: Word, b: Word) -> Word:
    return (
        min(a, b)
        if isinstance(a, int) and isinstance(b, int)
        else formula("pick({0} < {1}, {0}, {1})", a, b)
    )


def most(a: Word, b: Word) -> Word:
    return (
        max(a, b)
        if isinstance(a, int) and isinstance(b, int)
        else formula("pick({0} > {1}, {0}, {1})", a, b)
    )
