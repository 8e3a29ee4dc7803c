"""Chooses the weights that can be stored in fewer bits, and the axes of their scales."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from relayish.ir import dtypes as dt
from relayish.ir import frozen, walk
from relayish.ir import nodes as ir
from relayish.ir.quantized import Quantized, quantized, symmetric
from relayish.ir.weights import with_stored
from relayish.passes.quantization.flow import JOINED, Flow, Known
from relayish.passes.quantization.products import summed, weight_side

SCHEMES = ("int8", "int8-weights", "float16", "bfloat16")
_FEWEST_ELEMENTS, _FEWEST_PER_SCALE = 1024, 8
_LARGEST = 1e38  # beyond this, rounding up could overflow


@dataclass
class _Uses:
    """The axes that products sum, and those that lookups leave whole."""

    summed: set[int] = field(default_factory=set)
    whole: set[int] = field(default_factory=set)
    filters: bool = False
    other: bool = False


class _Survey(Flow):
    def __init__(self, program: ir.Program) -> None:
        super().__init__(program, lambda weight: weight.type.element == dt.FLOAT32)
        self.uses: dict[ir.Weight, _Uses] = defaultdict(_Uses)

    def reads(self, let: ir.Let, expr: ir.Prim, args: Sequence[Known]) -> None:
        side = weight_side(expr, args)
        for position, known in enumerate(args):
            for view in known.views:
                uses, rank = self.uses[view.weight], len(view.axes)
                if position == side and rank > 1:
                    uses.summed |= summed(expr.op, side, view) - {JOINED}
                    uses.filters |= expr.op == "conv" and view.shape[1] == 1
                elif expr.op in ("astype_like", "shaped_as") if position else self.is_view(expr):
                    pass
                elif expr.op in ("take", "getitem") and not position and rank > 1:
                    axis = (expr.attrs.get("axis") or 0) % rank
                    uses.whole.update(*view.axes[:axis], *view.axes[axis + 1 :])
                else:
                    uses.other = True


def narrow(program: ir.Program, scheme: str, skip: Collection[ir.Weight]) -> ir.Program:
    (survey := _Survey(program)).run()
    stored = {
        weight: made
        for weight in walk.weights(program)
        if weight not in skip and (made := _narrowed(weight, survey.uses[weight], scheme))
    }
    return with_stored(program, stored)


def _narrowed(weight: ir.Weight, uses: _Uses, scheme: str) -> Quantized | None:
    type_, old, rounds = weight.type, weight.quantized, scheme == "int8"
    if old and old.stored.bits == 8:
        keeps = old.scale is not None and uses.summed and scheme.startswith("int8")
        return replace(old, rounds=rounds) if keeps else None
    if type_.element != dt.FLOAT32 or type_.rank < 2 or weight.stored.size < _FEWEST_ELEMENTS:
        return None
    # Outside a product a rounding error is not averaged away, and may be the point of the weight.
    if uses.other and not uses.summed:
        return None
    value = weight.value
    if not max(-value.min(), value.max()) < _LARGEST:
        return None
    if not scheme.startswith("int8"):
        with np.errstate(over="ignore"):
            made = quantized(frozen.adopt(value.astype(dt.of(scheme).numpy, order="C")))
        return made if np.isfinite(made.codes).all() and _keeps_most(made, value) else None
    # A filter of one channel reads a raw signal, or has too few taps to average its errors.
    if uses.filters:
        return None
    over = sorted(uses.summed or uses.whole - {JOINED})
    choices = [over] if over else [range(1, value.ndim), range(value.ndim - 1)]
    options = [
        symmetric(value, axes, rounds and bool(uses.summed))
        for axes in choices
        if math.prod(value.shape[axis] for axis in axes) >= _FEWEST_PER_SCALE
    ]
    best = min(options, key=lambda x: float(np.mean(x.parts["scale"], dtype=float)), default=None)
    return best if best and _keeps_most(best, value) else None


def _keeps_most(made: Quantized, value: np.ndarray) -> bool:
    """Not so where outliers, or a range that the format lacks, turn most of the numbers to 0."""
    return bool(2 * np.count_nonzero(made.codes) >= np.count_nonzero(value))
