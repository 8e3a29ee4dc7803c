"""A normal form for what one pass of a loop computes along the last axis.

A value is a polynomial in a few kinds of factor. Slices, splits and concatenations are pushed
inwards until they select rows and columns of the weights, so every way to cut the gates of a cell
gives the same term, and so does every order of its sums and products.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import Dim
from relayish.passes.induction import Sweep
from relayish.passes.views import WHOLE, Definitions, View, key_of, rank_of, view_of

_MOST_MONOMIALS = 48
_DEEPEST = 60


@dataclass(frozen=True, eq=False)
class Factor:
    """Equal factors are one object, so comparing terms never walks them."""


@dataclass(frozen=True, eq=False)
class Opaque(Factor):
    """Columns of a value that is not looked into, such as a loop's parameter."""

    atom: ir.Atom
    columns: range


@dataclass(frozen=True, eq=False)
class Bias(Factor):
    """Columns of an invariant row."""

    atom: ir.Atom
    columns: range


@dataclass(frozen=True, eq=False)
class Product(Factor):
    """`source @ matrix[rows, columns]`. A view as the source stands for its current row."""

    source: ir.Atom | View
    matrix: View
    rows: range
    columns: range


@dataclass(frozen=True, eq=False)
class Activated(Factor):
    """`name` is an activation as the composites spell it, or "exp"."""

    name: Any
    inner: Term


F = TypeVar("F", bound=Factor)
Monomial = tuple[Factor, ...]


@dataclass(frozen=True)
class Term:
    """A monomial that cancels stays, with a zero: `x - x` is not 0 where `x` is infinite."""

    monomials: frozenset[tuple[Monomial, float]]

    @staticmethod
    def of(value: Factor | float) -> Term:
        pair = ((value,), 1.0) if isinstance(value, Factor) else ((), value)
        return Term.sum([pair])

    @staticmethod
    def sum(pairs: Iterable[tuple[Monomial, float]]) -> Term:
        total: dict[Monomial, float] = {}
        for monomial, coefficient in pairs:
            key = tuple(sorted(monomial, key=id))
            total[key] = total.get(key, 0.0) + coefficient
        return Term(frozenset((m, c) for m, c in total.items() if m or c))

    def __add__(self, other: Term) -> Term:
        return Term.sum([*self.monomials, *other.monomials])

    def __neg__(self) -> Term:
        return self * Term.of(-1.0)

    def __sub__(self, other: Term) -> Term:
        return self + -other

    def __mul__(self, other: Term) -> Term:
        if not self.monomials or not other.monomials:
            return Term.sum((m, 0.0) for m, _ in (*self.monomials, *other.monomials))
        return Term.sum((m + n, a * b) for m, a in self.monomials for n, b in other.monomials)

    def factors(self, kind: type[F]) -> list[F]:
        return list({f: None for m, _ in self.monomials for f in m if isinstance(f, kind)})

    def only(self) -> Activated | None:
        """The activation that this term is, if it is no more than that."""
        return next((f for f in self.factors(Activated) if self == Term.of(f)), None)

    @property
    def number(self) -> float | None:
        return None if self.factors(Factor) else sum(c for _, c in self.monomials)


ONE = Term.of(1.0)


def width_of(atom: ir.Atom) -> int | None:
    """The last size of a float tensor, if it is fixed."""
    type_ = atom.type
    if isinstance(type_, ty.TensorType) and type_.rank and type_.element in ty.FLOATS:
        return type_.shape[-1].value
    return None


class Terms:
    def __init__(self, sweep: Sweep, made: Definitions) -> None:
        self.sweep, self.made = sweep, made
        self.order: dict[Factor, int] = {}
        """When each factor was first met, for results that do not depend on addresses."""
        self._factors: dict[tuple[Any, ...], Factor] = {}
        self._terms: dict[tuple[ir.Atom, range], Term] = {}
        self._depth = 0

    def factor(self, kind: type[Factor], *fields: Any) -> Term:
        factor = self._factors.setdefault((kind, *fields), kind(*fields))
        self.order.setdefault(factor, len(self.order))
        return Term.of(factor)

    def whole(self, atom: ir.Atom) -> Term:
        return self.of(atom, range(width_of(atom) or 0))

    def of(self, atom: ir.Atom, columns: range) -> Term:
        atom = self.made.origin(atom)
        if (atom, columns) not in self._terms:
            self._depth += 1
            term = self._find(atom, columns) if self._depth < _DEEPEST and columns else None
            self._depth -= 1
            if term is None or len(term.monomials) > _MOST_MONOMIALS:
                term = self.factor(Opaque, atom, columns)
            self._terms[atom, columns] = term
        return self._terms[atom, columns]

    def _find(self, atom: ir.Atom, columns: range) -> Term | None:
        if isinstance(atom, ir.Const):
            return Term.of(float(str(atom.value)))  # its shortest digits, for attributes
        if (width_of(atom) or 0) <= columns[-1]:
            return None
        if atom not in self.sweep.inside:
            return self._bias(atom, columns)
        if atom in self.sweep.rows:
            return self._projected(self.sweep.rows[atom], columns)
        if part := self.made.field(atom, "split"):
            (source,), axis = part[0].args, part[0].attrs["axis"]
            start = part[1] * (width_of(atom) or 0)
            return self.of(source, _shift(columns, start)) if _is_last(axis, source) else None
        expr = self.made.expr(atom)
        if not isinstance(expr, ir.Prim):
            return None
        if expr.op == "matmul":
            return self._product(expr.args[0], expr.args[1], columns)
        if expr.op == "getitem":
            return self._sliced(expr, columns)
        if expr.op == "concatenate":
            for piece, span in self._pieces(atom):
                if piece is not atom and columns[0] in span and columns[-1] in span:
                    return self.of(piece, _shift(columns, -span.start))
            return None
        if not all(isinstance(a, ir.Const) or width_of(a) == width_of(atom) for a in expr.args):
            return None
        return self._elementwise(expr, columns)

    def _bias(self, atom: ir.Atom, columns: range) -> Term | None:
        is_row = all(size == 1 for size in ir.tensor_of(atom).shape[:-1])
        return self.factor(Bias, atom, columns) if is_row else None

    def _elementwise(self, expr: ir.Prim, columns: range) -> Term | None:
        a, b = (self.of(arg, columns) for arg in (expr.args[0], expr.args[-1]))
        match expr.op:
            case "add":
                return a + b
            case "subtract":
                return a - b
            case "multiply":
                return a * b
            case "negative":
                return -a
            case "sigmoid" | "tanh" | "relu" | "exp":
                return self.factor(Activated, expr.op, a)
            case "divide" if b.number:
                return a * Term.of(1 / b.number)
            case "divide" if (power := (b - ONE).only()) and power.name == "exp":
                return a * self.factor(Activated, "sigmoid", -power.inner)
            case "maximum" | "minimum" | "at_least" | "at_most":
                a, limit = (b, a.number) if b.number is None else (a, b.number)
                return None if limit is None else self._limited(a, expr.op, limit)
        return None

    def _limited(self, term: Term, op: str, limit: float) -> Term | None:
        low, high = (limit, math.inf) if op in ("maximum", "at_least") else (-math.inf, limit)
        if inner := term.only():
            name = ("clip", 0.0, math.inf) if inner.name == "relu" else inner.name
            if name[0] == "clip":
                term, low, high = inner.inner, max(low, name[1]), min(high, name[2])
        if not low <= high:
            return None
        if (low, high) == (0, math.inf):
            return self.factor(Activated, "relu", term)
        slopes = {c for m, c in term.monomials if any(isinstance(f, Product) for f in m)}
        if (low, high) == (0, 1) and len(slopes) == 1 and (slope := abs(slopes.pop())):
            rest = Term.sum((m, c / slope) for m, c in (term - Term.of(0.5)).monomials)
            return self.factor(Activated, ("hard_sigmoid", slope, 0.5), rest)
        return self.factor(Activated, ("clip", low, high), term)

    def _pieces(self, atom: ir.Atom) -> list[tuple[ir.Atom, range]]:
        """What a value is joined from along its last axis, with the columns of each piece."""
        expr = self.made.prim(atom, "concatenate")
        parts = (
            self.made.fields(expr.args[0]) if expr and _is_last(expr.attrs["axis"], atom) else ()
        )
        if not parts or not all(map(width_of, parts)):
            parts = (atom,)
        pieces, start = [], 0
        for part in parts:
            pieces.append((self.made.origin(part), range(start, start + (width_of(part) or 0))))
            start = pieces[-1][1].stop
        return pieces

    def _product(self, left: ir.Atom, right: ir.Atom, columns: range) -> Term | None:
        swapped = right in self.sweep.inside
        source, weight = (right, left) if swapped else (left, right)
        if weight in self.sweep.inside or rank_of(weight) != 2:
            return None
        if swapped and rank_of(source) != 1:
            return None
        matrix = view_of(self.made, weight).permuted((1, 0) if swapped else (0, 1))
        total, pieces = Term.sum([]), self._pieces(source)
        if not (every := _rows(matrix)):
            return None
        for piece, rows in pieces if pieces[1:] else [(pieces[0][0], every)]:
            total += self.factor(Product, self.sweep.rows.get(piece, piece), matrix, rows, columns)
        return total

    def _projected(self, view: View, columns: range) -> Term | None:
        """A row of a sequence that was multiplied by its weights, all at once, before the loop."""
        last, total = len(view.axes) - 1, Term.sum([])
        if view.axes[-1] != last or last in view.flipped or not last:
            return None
        base = view.base
        while expr := self.made.prim(base, "add"):
            bias, base = sorted(expr.args, key=rank_of)
            row = self._bias(bias, columns) if width_of(bias) == width_of(base) else None
            if row is None or base.type != view.base.type:
                return None
            total += row
        expr = self.made.prim(base, "matmul")
        if not expr or rank_of(expr.args[1]) != 2:
            return None
        source = view_of(self.made, expr.args[0]).flip(*view.flipped).permuted(view.axes)
        matrix = view_of(self.made, expr.args[1])
        rows = _rows(matrix)
        return total + self.factor(Product, source, matrix, rows, columns) if rows else None

    def _sliced(self, expr: ir.Prim, columns: range) -> Term | None:
        source, (*leading, last) = expr.args[0], key_of(expr)
        if not isinstance(last, slice) or not (width := width_of(source)):
            return None
        bounds = [bound for bound in (last.start, last.stop) if bound is not None]
        if last.step < 0 or not all(isinstance(bound, ir.Const) for bound in bounds):
            return None
        start, stop = (bound and int(bound.value) for bound in (last.start, last.stop))
        picked = range(width)[start : stop : last.step][columns.start : columns.stop : columns.step]
        if leading and isinstance(gate := leading[-1], ir.Const):
            # Gates that were reshaped to [..., gates, width], and are picked by number.
            folded, gates = self.made.prim(source, "reshape"), ir.tensor_of(source).shape[-2].value
            if not folded or not gates or width_of(folded.args[0]) != gates * width:
                return None
            if _batch(source)[:-1] != _batch(folded.args[0]) or rank_of(source) > 3:
                return None
            source, leading = folded.args[0], leading[:-1]
            picked = _shift(picked, int(gate.value) % gates * width)
        return self.of(source, picked) if all(item == WHOLE for item in leading) else None


def _rows(matrix: View) -> range:
    """All of them; none if their number is open."""
    return range(ir.tensor_of(matrix.base).shape[matrix.axes[0]].value or 0)


def _batch(atom: ir.Atom) -> tuple[Dim, ...]:
    return ir.tensor_of(atom).shape[:-1]


def _is_last(axis: int, atom: ir.Atom) -> bool:
    return axis % rank_of(atom) == rank_of(atom) - 1


def _shift(columns: range, by: int) -> range:
    return range(columns.start + by, columns.stop + by, columns.step)
