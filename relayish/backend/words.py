"""The integers of control code: addresses, sizes, scalars. Equal trees mean equal values."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from relayish.backend.kernels.heap import SATURATED

COMPARISONS = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
    "==": operator.eq, "!=": operator.ne,
}  # fmt: skip
INFIX = {"+", "-", "*", "//", "%", "&", "|", *COMPARISONS}


@dataclass(frozen=True, slots=True)
class Term:
    """An operator of `INFIX` or a function applied to words, plus a constant.

    With no `args`, `op` names a variable.
    """

    op: str
    args: tuple[Word, ...] = ()
    offset: int = 0
    names: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The variables in it."""

    @property
    def base(self) -> Term:
        return Term(self.op, self.args, 0, self.names) if self.offset else self


Word: TypeAlias = int | Term


def named(name: str) -> Term:
    return Term(name, (), 0, frozenset((name,)))


WS = named("ws")
"""The address of the workspace."""


def apply(op: str, *args: Word) -> Term:
    return Term(op, args, 0, names_in(*args))


def names_in(*words: Word) -> frozenset[str]:
    return frozenset().union(*[word.names for word in words if isinstance(word, Term)])


def nodes(word: Word) -> int:
    return 1 + sum(map(nodes, word.args)) if isinstance(word, Term) else 1


def compare(a: Word, op: str, b: Word) -> Word:
    """1 or 0."""
    if isinstance(a, int) and isinstance(b, int):
        return int(COMPARISONS[op](a, b))
    return int(COMPARISONS[op](0, 0)) if a == b else apply(op, a, b)


def both(a: Word, b: Word) -> Word:
    """Of two words that are each 1 or 0."""
    if isinstance(a, int):
        return b if a else 0
    return both(b, a) if isinstance(b, int) else apply("&", a, b)


def either(a: Word, b: Word) -> Word:
    """Of two words that are each 1 or 0."""
    if isinstance(a, int):
        return 1 if a else b
    return either(b, a) if isinstance(b, int) else apply("|", a, b)


def pick(condition: Word, yes: Word, no: Word) -> Word:
    if isinstance(condition, int):
        return yes if condition else no
    return apply("pick", condition, yes, no)


def add(a: Word, b: Word) -> Word:
    if isinstance(a, int):
        return a + b if isinstance(b, int) else add(b, a)
    if isinstance(b, int):
        return Term(a.op, a.args, a.offset + b, a.names) if b else a
    return Term("+", (a.base, b.base), a.offset + b.offset, a.names | b.names)


def scale(a: Word, b: Word) -> Word:
    """A product that cannot overflow, as an offset inside a tensor cannot."""
    if isinstance(a, int):
        return a * b if isinstance(b, int) else scale(b, a)
    if isinstance(b, int) and b in (0, 1):
        return a if b else 0
    return apply("*", a, b)


def subtract(a: Word, b: Word) -> Word:
    return 0 if a == b else add(a, scale(b, -1))


def is_product(word: Word) -> bool:
    return isinstance(word, Term) and word.op == "times" and not word.offset


def times(*sizes: Word) -> Word:
    """A product of sizes, in one form whatever their order, so that equal ones are seen to be.

    Its arguments are the factors in order, and last the constant, unless that is 1.
    """
    constant, factors = 1, list[Term]()
    for size in sizes:
        for factor in size.args if isinstance(size, Term) and is_product(size) else (size,):
            if isinstance(factor, int):
                constant = min(constant * factor, SATURATED)
            else:
                factors.append(factor)
    if not factors or not constant:
        return constant
    if len(factors) > 1:
        factors.sort(key=_order)
    elif constant == 1:
        return factors[0]
    return apply("times", *factors, *[constant] * (constant != 1))


def _order(word: Word) -> tuple[Any, ...]:
    if isinstance(word, int):
        return "", word
    return word.op, word.offset, *map(_order, word.args)


def quotient(a: Word, b: Word) -> Word:
    """Rounded down, and 0 for a divisor of 0."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b else 0
    if isinstance(a, Term) and is_product(a) and isinstance(b, int) and b > 0:
        *factors, constant = a.args
        if isinstance(constant, int) and constant % b == 0 and constant < SATURATED:
            return times(*factors, constant // b)
    return a if b == 1 else apply("//", a, b)


def remainder(a: Word, b: int) -> Word:
    return a % b if isinstance(a, int) else apply("%", a, b)


def least(a: Word, b: Word) -> Word:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else apply("min", a, b)


def most(a: Word, b: Word) -> Word:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else apply("max", a, b)
