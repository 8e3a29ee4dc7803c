"""Finds softmax, log-softmax and their masked forms in straight-line code.

Only the stable spelling counts. Without the maximum, or with another shift, the values differ
where `exp` overflows, and they must be kept.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from relayish import ops
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir.prune import prune
from relayish.ops.record import normal_axes
from relayish.passes import traits
from relayish.passes.emit import Emitter
from relayish.passes.forms.staging import staged
from relayish.passes.views import WHOLE, Definitions, key_of, rank_of

Axes = tuple[int, ...]


@dataclass(frozen=True)
class _Softmax:
    x: ir.Atom
    axes: Axes
    maximum: ir.Atom
    logarithm: bool = False
    mask: ir.Atom | None = None

    def call(self) -> object:
        axes = tuple(axis - rank_of(self.x) for axis in self.axes)
        function = ops.log_softmax if self.logarithm else ops.softmax
        mask = self.mask and graph.wrap(self.mask)
        return function(graph.wrap(self.x), axes[0] if len(axes) == 1 else axes, mask)


def fuse_softmax(function: ir.Function, functions: dict[str, ir.Function]) -> ir.Function | None:
    """The function with each softmax as a call, or None if it has none."""
    finder = _Finder(Definitions(function.body))
    spare: set[ir.Atom] = set()

    def block(body: ir.Block) -> ir.Block:
        lets: list[ir.Let] = []
        for let in body.lets:
            out = Emitter(let.span)
            found = finder.find(let.targets[0]) if isinstance(let.expr, ir.Prim) else None
            if found and (result := staged(found.call, out, functions)):
                spare.update((found.maximum, result, *let.targets))
                lets += [*out.lets, ir.Let(let.targets, ir.Copy((result,)), let.span)]
            else:
                lets.append(walk.map_blocks(let, block))
        return ir.Block(tuple(lets), body.exit)

    body = block(function.body)
    body = prune(body, lambda let: traits.is_pure(let) or not spare.isdisjoint(let.targets))
    return replace(function, body=body) if spare else None


class _Finder:
    def __init__(self, made: Definitions) -> None:
        self.made = made

    def find(self, atom: ir.Atom) -> _Softmax | None:
        return self._masked(atom) or self._quotient(atom) or self._difference(atom)

    def _masked(self, atom: ir.Atom) -> _Softmax | None:
        if not (outer := self._selection(atom)):
            return None
        found = self._quotient(outer[2]) or self._difference(outer[2])
        if not found or not self._is(outer[3], -math.inf if found.logarithm else 0):
            return None
        inner = self._selection(found.x)
        if not inner or inner[:2] != outer[:2] or not self._is(inner[3], -math.inf):
            return None
        if not inner[2].type == found.x.type == atom.type:
            return None
        return replace(found, x=inner[2], mask=inner[1])

    def _selection(self, atom: ir.Atom) -> tuple[ir.Atom, ir.Atom, ir.Atom, ir.Atom] | None:
        """Of `where(test, a, b)`: the test, the mask that it is broadcast from, a and b."""
        if not (expr := self.made.prim(atom, "where")):
            return None
        test, a, b = expr.args
        spread = self.made.prim(test, "broadcast_to")
        return test, spread.args[0] if spread else test, a, b

    def _quotient(self, atom: ir.Atom) -> _Softmax | None:
        pairs = []
        if expr := self.made.prim(atom, "divide"):
            pairs.append(expr.args)
        if expr := self.made.prim(atom, "multiply"):
            for powers, scale in (expr.args, expr.args[::-1]):
                if (inverse := self.made.prim(scale, "divide")) and self._is(inverse.args[0], 1):
                    pairs.append((powers, inverse.args[1]))
        for powers, total in pairs:
            if (found := self._total(total, rank_of(atom))) and found[0] is powers:
                return found[1]
        return None

    def _difference(self, atom: ir.Atom) -> _Softmax | None:
        """`(x - m) - log(total)`, or `x - (m + log(total))`."""
        if not (expr := self.made.prim(atom, "subtract")):
            return None
        left, right = expr.args
        splits = [(inner.args, right)] if (inner := self.made.prim(left, "subtract")) else []
        if both := self.made.prim(right, "add"):
            splits += [((left, m), rest) for m, rest in (both.args, both.args[::-1])]
        for shift, rest in splits:
            logarithm = self.made.prim(rest, "log")
            found = logarithm and self._total(logarithm.args[0], rank_of(atom))
            if found and self._shifted(*shift) == found[1]:
                return replace(found[1], logarithm=True)
        return None

    def _total(self, atom: ir.Atom, rank: int) -> tuple[ir.Atom, _Softmax] | None:
        """Of `sum(exp(x - max(x)))`, along the same axes: the powers, and their softmax."""
        summed = self._reduced(atom, "sum", rank)
        power = summed and self.made.prim(summed[0], "exp")
        shifted = power and self.made.prim(power.args[0], "subtract")
        found = shifted and self._shifted(*shifted.args)
        return (summed[0], found) if summed and found and found.axes == summed[1] else None

    def _shifted(self, x: ir.Atom, shift: ir.Atom) -> _Softmax | None:
        peak = self._reduced(shift, "max", rank_of(x))
        if not peak or self._unstopped(self._unpadded(*peak[:2])) is not self._unstopped(x):
            return None
        return _Softmax(x, *peak[1:])

    def _unstopped(self, atom: ir.Atom) -> ir.Atom:
        """The shift cancels out, so it does not matter whether it has a gradient."""
        stopped = self.made.prim(atom, "stop_gradient")
        return stopped.args[0] if stopped else atom

    def _reduced(self, atom: ir.Atom, op: str, rank: int) -> tuple[ir.Atom, Axes, ir.Atom] | None:
        """The operand, the axes and the result of a reduction that lines up with its operand."""
        key: list[object] = [WHOLE] * rank_of(atom)
        plain = self._unstopped if op == "max" else self.made.origin
        if widened := self.made.prim(atom := plain(atom), "getitem"):
            atom, key = plain(widened.args[0]), key_of(widened)
        expr = self.made.prim(atom, op)
        if not expr or rank_of(expr.args[0]) != rank:
            return None
        axes = tuple(sorted(normal_axes(expr.attrs["axis"], rank)))
        wanted = [None if i in axes and not expr.attrs["keepdims"] else WHOLE for i in range(rank)]
        fits = axes and [None] * (rank - len(key)) + key == wanted
        return (expr.args[0], axes, atom) if fits else None

    def _unpadded(self, atom: ir.Atom, axes: Axes) -> ir.Atom:
        """Without the -inf that gives an axis that may be empty a maximum."""
        while expr := self.made.prim(atom, "concatenate"):
            parts = self.made.fields(expr.args[0])
            fill = self.made.prim(parts[1], "broadcast_to") if len(parts) == 2 else None
            lowest = len(parts) == 2 and self._is(fill.args[0] if fill else parts[1], -math.inf)
            if not lowest or expr.attrs["axis"] % rank_of(atom) not in axes:
                break
            atom = parts[0]
        return atom

    @staticmethod
    def _is(atom: ir.Atom, number: float) -> bool:
        return not isinstance(atom, ir.Var) and bool(np.all(atom.value == number))
