"""Matches a loop's terms against the equations of the LSTM, the GRU and the plain RNN."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from relayish.ir import nodes as ir
from relayish.passes.forms.terms import ONE, Activated, Bias, Product, Term, Terms, width_of
from relayish.passes.views import View

Source = ir.Atom | View
_MOST_GATES = 4


@dataclass
class Affine:
    """A sum of scaled products and biases, and a number."""

    products: list[tuple[Product, float]] = field(default_factory=list)
    biases: list[tuple[Bias, float]] = field(default_factory=list)
    number: float = 0.0


@dataclass
class Cell:
    """`gates` are in the composite's order, each as what `w_ih` and what `w_hh` contribute."""

    kind: str
    states: dict[str, ir.Var]
    gates: list[tuple[Affine, Affine]]
    options: dict[str, Any]

    @property
    def inputs(self) -> list[Source]:
        return list({p.source: None for given, _ in self.gates for p, _ in given.products})


def cells_in(terms: Terms) -> Iterator[Cell]:
    states = [param for param in terms.sweep.following if width_of(param)]
    for h in states:
        matcher = _Matcher(terms, h)
        found = [matcher.lstm(c) for c in states if c is not h and c.type == h.type]
        for cell in (*found, matcher.gru(), matcher.rnn()):
            if cell is not None and cell.inputs:
                yield cell


def _is_activation(name: Any) -> bool:
    return name != "exp" and (isinstance(name, str) or all(map(math.isfinite, name[1:])))


class _Matcher:
    def __init__(self, terms: Terms, h: ir.Var) -> None:
        self.terms, self.h, self.old = terms, h, terms.whole(h)
        self.new = terms.whole(terms.sweep.following[h])

    def _gates(self, term: Term) -> list[Activated]:
        found = sorted(term.factors(Activated), key=self.terms.order.__getitem__)
        usable = len(found) <= _MOST_GATES and all(_is_activation(f.name) for f in found)
        return found if usable else []

    def lstm(self, c: ir.Var) -> Cell | None:
        old, new = self.terms.whole(c), self.terms.whole(self.terms.sweep.following[c])
        for o, shown in itertools.permutations(self._gates(self.new), 2):
            if shown.inner != new or self.new != Term.of(o) * Term.of(shown):
                continue
            limit = None
            if (clipped := new.only()) and clipped.name[0] == "clip":
                if _is_activation(clipped.name) and -clipped.name[1] == clipped.name[2] > 0:
                    new, limit = clipped.inner, clipped.name[2]
            for i, f, g in itertools.product(self._gates(new), repeat=3):
                write, keep, value = Term.of(i), Term.of(f), Term.of(g)
                ways: dict[str | None, Term] = {None: keep * old + write * value}
                if i is f:
                    ways |= {
                        "i=1-f": keep * old + (ONE - keep) * value,
                        "f=1-i": (ONE - write) * old + write * value,
                    }
                for coupled, equation in ways.items():
                    if new == equation and i.name == f.name == o.name:
                        return self._cell(
                            "lstm", [self._split(gate.inner) for gate in (i, f, g, o)], c=c,
                            activation=g.name, recurrent_activation=o.name, cell_clip=limit,
                            output_activation=None if shown.name == g.name else shown.name,
                            coupled=coupled,
                        )  # fmt: skip
        return None

    def gru(self) -> Cell | None:
        for z, n in itertools.permutations(self._gates(self.new), 2):
            keep, value = Term.of(z), Term.of(n)
            if self.new == keep * self.old + (ONE - keep) * value:
                update = z.inner
            elif self.new == (ONE - keep) * self.old + keep * value and _is_symmetric(z.name):
                update = -z.inner
            else:
                continue
            for r, reset, after in self._resets(n.inner):
                gates = [self._split(r.inner), self._split(update), self._split(n.inner, r, reset)]
                if r.name == z.name and None not in gates:
                    options = {"activation": n.name, "recurrent_activation": z.name}
                    return self._cell("gru", gates, reset_after=after, **options)
        return None

    def _resets(self, candidate: Term) -> Iterator[tuple[Activated, Source | None, bool]]:
        """Each gate that may be the reset; with `r * h`, if it comes before the product."""
        for r in self._gates(candidate):
            yield r, None, True
        for product in candidate.factors(Product):
            if not isinstance(product.source, View):
                source = self.terms.whole(product.source)
                for r in self._gates(source):
                    if source == Term.of(r) * self.old:
                        yield r, product.source, False

    def rnn(self) -> Cell | None:
        gate = self.new.only()
        if gate is None or not _is_activation(gate.name):
            return None
        return self._cell("rnn", [self._split(gate.inner)], activation=gate.name)

    def _cell(
        self, kind: str, gates: list[Any], c: ir.Var | None = None, **options: Any
    ) -> Cell | None:
        states = {"h": self.h} if c is None else {"h": self.h, "c": c}
        return None if None in gates else Cell(kind, states, gates, options)

    def _split(
        self, total: Term, r: Activated | None = None, reset: Source | None = None
    ) -> tuple[Affine, Affine] | None:
        """The input's share of a gate, and the state's.

        With `r`, the state's share must be scaled by it, or else read `reset` in place of h.
        """
        given, carried, order = Affine(), Affine(), self.terms.order
        state, scaled = reset or self.h, r is not None and reset is None
        for monomial, scale in sorted(
            total.monomials, key=lambda m: sorted(order[f] for f in m[0])
        ):
            rest = list(monomial)
            side = given
            if scaled and r in rest:
                rest.remove(r)
                side = carried
            match rest:
                case []:
                    side.number += scale
                case [Bias() as bias]:
                    side.biases.append((bias, scale))
                case [Product() as product] if product.source is state:
                    if scaled and side is given:
                        return None
                    carried.products.append((product, scale))
                case [Product() as product] if side is given:
                    given.products.append((product, scale))
                case _:
                    return None
        return (given, carried) if carried.products else None


def _is_symmetric(name: Any) -> bool:
    """Whether `1 - f(x)` is `f(-x)`."""
    return name == "sigmoid" or name[0] == "hard_sigmoid"
