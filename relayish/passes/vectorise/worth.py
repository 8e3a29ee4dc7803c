"""Where batching pays: on a processor, at products of few rows with a matrix that items share."""

from __future__ import annotations

import math

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.passes import traits

SMALLEST = 4096  # elements of matrices: below this, gathering the items costs more than it saves
_MANY_ROWS = 24  # one item's product then reads its matrix often enough
_OPEN = 64  # what a size that is not known counts as


def matrix_size(let: ir.Let) -> int:
    if not traits.is_op(let.expr, "matmul", "matmul_add"):
        return 0
    left, right = (ir.tensor_of(arg).shape for arg in let.expr.args[:2])
    few = math.prod(size.value or 1 for size in left[:-1]) < _MANY_ROWS
    return math.prod(size.value or _OPEN for size in right) if few and len(right) == 2 else 0


class Worth:
    def __init__(self, program: ir.Program) -> None:
        self.cycles = walk.recursive_groups(program)
        self.functions: dict[str, int] = {}
        self._lets: dict[ir.Let, int] = {}
        for group in walk.call_groups(program):
            lets = (x for name in group for x in walk.all_lets(program.functions[name].body))
            self.functions.update(dict.fromkeys(group, sum(map(self._own, lets))))

    def _own(self, let: ir.Let) -> int:
        is_call = isinstance(let.expr, ir.Call)
        return self.functions.get(let.expr.function, 0) if is_call else matrix_size(let)  # type: ignore[attr-defined]

    def of(self, let: ir.Let) -> int:
        """The elements of all the matrices that it may multiply by."""
        if let not in self._lets:
            self._lets[let] = sum(map(self._own, walk.all_lets(traits.alone(let))))
        return self._lets[let]

    def is_costly(self, let: ir.Let) -> bool:
        return self.of(let) >= SMALLEST
