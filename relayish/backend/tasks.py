"""Lowers the call of a function marked `task`, which a worker may run while the caller goes on.

It runs in a second workspace, since counts of references are not shared between threads. Each side
borrows the other's tensors: the arguments are held until it ends, and its results until the call
from Python does.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from relayish.backend import layout
from relayish.backend import words as w
from relayish.backend.builder import Builder
from relayish.backend.kernels import heap, pool
from relayish.backend.layout import Held, Tensor
from relayish.backend.words import WS, Word
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.passes import traits


def start(b: Builder, task: ir.Function, args: tuple[Held, ...]) -> Callable[[], Held]:
    """Gives the function that waits for it, and reads its results."""
    given, result = ty.TupleType(tuple(map(ir.type_of, task.params))), task.result or ty.NEVER
    partner = b.let(w.apply("load", WS, heap.PARTNER), pure=True)
    owners: list[Word] = []
    words = b.flatten(args, given)
    for slot, word, counted in zip(
        b.registers(given), words, layout.references(given), strict=True
    ):
        owners += [word] if counted else []
        b.do(w.apply("store", partner, slot, 0 if counted else word))
    b.do(b.call(pool.start_task, WS, list(b.unit.tasks).index(task.name), _work(b, task, args)))

    def finish() -> Held:
        b.do(w.apply("unless", WS, b.call(pool.finish_task, WS)), owners)
        slots = zip(b.registers(result), layout.references(result), strict=True)
        loads = [0 if counted else w.apply("load", partner, slot) for slot, counted in slots]
        return b.assemble((word and b.let(word, pure=True) for word in loads), result)

    return finish


def _work(b: Builder, task: ir.Function, args: tuple[Held, ...]) -> Word:
    """An estimate: each of its matrices meets each row of its longest argument."""
    products = (
        let for let in walk.all_lets(task.body) if traits.is_op(let.expr, "matmul", "matmul_add")
    )
    matrices = (ir.tensor_of(let.expr.args[1]).shape for let in products)
    each = sum(math.prod(size.value or 1 for size in shape) for shape in matrices)
    rows: Word = 1
    for x in args:
        if isinstance(x, Tensor):
            rows = b.short(w.most(rows, w.times(*x.shape[: max(len(x.shape) - 1, 1)])))
    return w.times(rows, 2 * each)
