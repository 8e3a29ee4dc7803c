"""The right answer, from the interpreter, with the work that it takes; and distance from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish.bench.own import arrays
from relayish.driver.interpreted import Interpreted
from relayish.interp.machine import Machine, Observer
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ops.record import REGISTRY, Family

Outputs = list[list[np.ndarray]]
"""For each example, the arrays of its result."""


class _Counter(Observer):
    """Counts two operations for each multiply-add of the products."""

    flops = 0

    def after(self, machine: Machine, let: ir.Let, args: Sequence[Any], result: Any) -> None:
        assert isinstance(let.expr, ir.Prim)
        if let.expr.op in ("conv", "conv_transpose"):
            positions = np.size(result if let.expr.op == "conv" else args[0])
            self.flops += 2 * positions * math.prod(np.shape(args[1])[1:])
        elif REGISTRY[let.expr.op].family is Family.CONTRACTION:
            self.flops += 2 * np.size(result) * np.shape(args[0])[-1]


class _Counted(Interpreted):
    counter: _Counter

    def _observer(self) -> Observer:
        return self.counter


def interpret(module: Any, params: Any, examples: Sequence[Any]) -> tuple[Outputs, float]:
    """The outputs, and the mean floating-point operations of a call."""
    run = _Counted(module, params)
    run.counter = _Counter()
    outputs = [arrays(run(*example)) for example in examples]
    return outputs, run.counter.flops / len(examples)


def compare(
    got: Outputs, expected: Outputs, tolerance: float, floats_only: bool = False
) -> tuple[float | None, str]:
    """The largest difference, and what is wrong, if anything is.

    A difference is absolute, or relative to an output's largest magnitude where that is above 1.
    Integers must be equal, or if narrow a step apart, and NaNs and infinities must be equal too.
    """
    worst = 0.0
    for ours, theirs in zip(got, expected, strict=True):
        if len(ours) != len(theirs):
            return None, f"it gives {len(ours)} outputs, not {len(theirs)}"
        for number, (actual, right) in enumerate(zip(map(np.asarray, ours), theirs, strict=True)):
            is_float = dt.of(right.dtype).is_float
            if not is_float and floats_only:
                continue
            if actual.shape != right.shape:
                return None, f"output {number} has shape {actual.shape}, not {right.shape}"
            if not is_float and right.dtype.name in dt.NARROW:
                actual = np.where(abs(actual.astype(np.int64) - right) <= 1, right, actual)
            close = np.isfinite(right) & is_float
            if not np.array_equal(actual[~close], right[~close], equal_nan=True):
                return None, f"output {number} differs where it must be equal"
            wanted = right[close].astype(np.float64)
            gap = float(np.abs(actual[close] - wanted).max(initial=0))
            if not math.isfinite(gap):
                return None, f"output {number} is not finite"
            worst = max(worst, gap / float(np.abs(wanted).max(initial=1)))
    return worst, f"it is off by {worst:.1e}, above {tolerance:g}" if worst > tolerance else ""
