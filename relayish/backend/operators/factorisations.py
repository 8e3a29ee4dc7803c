"""The primitive operators of linear algebra."""

from __future__ import annotations

from relayish.backend import words as w
from relayish.backend.kernels.factorisations import Cholesky, Eliminate
from relayish.backend.layout import Held, Tensor
from relayish.backend.operators.use import Use, lowers
from relayish.backend.words import WS, Word
from relayish.ir import dtypes as dt
from relayish.ops.factorisations import NOT_DEFINITE, SINGULAR

_SHORT_ROW = 12  # up to here, vectors cost more than they save


def _square(use: Use) -> tuple[Tensor, Word, Word]:
    a = use.b.dense(use.tensor(0))
    return a, w.times(*a.shape[:-2]), use.b.same(a.shape[-2], a.shape[-1])


def _fixed(word: Word) -> int | None:
    return word if isinstance(word, int) else None


def _lanes(use: Use, width: Word) -> int:
    return 0 if isinstance(width, int) and width <= _SHORT_ROW else use.b.unit.vectors.bytes // 8


@lowers("solve_matrices", "log_determinant")
def _eliminate(use: Use) -> Held:
    b, (a, count, size), solves = use.b, _square(use), use.expr.op == "solve_matrices"
    right, columns = a, 0
    if solves:
        right = b.dense(use.tensor(1))
        for own, other in zip(a.shape[:-1], right.shape[:-1], strict=True):
            b.same(own, other)
        columns = right.shape[-1]  # type: ignore[assignment]
    out = b.empty(a.dtype, right.shape) if solves else b.empty(dt.FLOAT64, (*a.shape[:-2], 2))
    width = w.add(size, columns)
    scratch = b.empty(dt.FLOAT64, (w.add(size, 1), w.add(width, 1)))
    kernel = Eliminate(a.dtype, _fixed(size), _lanes(use, width), solves, _fixed(columns))
    tensors = a, right, out, scratch
    call = b.call(kernel, count, size, columns, *(x.address for x in tensors))
    b.do(w.apply("need", WS, b.site("arithmetic", SINGULAR), call), [x.owner for x in tensors])
    return out


@lowers("cholesky")
def _cholesky(use: Use) -> Held:
    b, (a, count, size) = use.b, _square(use)
    tensors = a, b.empty(a.dtype, a.shape), b.empty(dt.FLOAT64, (size, size))
    kernel = Cholesky(a.dtype, _fixed(size), _lanes(use, size))
    call = b.call(kernel, count, size, *(x.address for x in tensors))
    b.do(w.apply("need", WS, b.site("arithmetic", NOT_DEFINITE), call), [x.owner for x in tensors])
    return tensors[1]
