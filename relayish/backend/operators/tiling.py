"""What the lowerings of products share: rows, starting values, and the call of `Tiles`."""

from __future__ import annotations

from collections.abc import Sequence

from relayish.backend import layout
from relayish.backend import words as w
from relayish.backend.builder import Builder, fixed, moving
from relayish.backend.kernels import heap
from relayish.backend.kernels.strided import Operand
from relayish.backend.kernels.tiles import TURN_BYTES, Arithmetic, Tiles
from relayish.backend.layout import Tensor
from relayish.backend.operators.use import Use
from relayish.backend.operators.views import axes_of, merged
from relayish.backend.words import WS, Word

Axes = list[tuple[Word, Word]]
Walk = tuple[Axes, Axes]
INNER = "the inner sizes of this product differ: {} and {}"
PIECES = 8  # of a general product, for each thread
_LONG_WORK = 10_000_000


def as_rows(b: Builder, x: Tensor) -> tuple[Tensor, Word]:
    """The tensor as dense rows at one fixed step, and that step."""
    leading = [(size, stride) for size, stride in axes_of(x)[:-1] if size != 1]
    pairs = zip(leading, leading[1:], strict=False)
    regular = all(outer == w.times(size, stride) for (_, outer), (size, stride) in pairs)
    if regular and (x.strides[-1] == 1 or x.shape[-1] == 1):
        return x, leading[-1][1] if leading else 0
    return b.dense(x), x.shape[-1] if leading else 0


def start(use: Use, shape: Sequence[Word]) -> tuple[Tensor, Word]:
    """What the product is added to, at address 0 if nothing, and the step between its rows."""
    if len(use.expr.args) == 2:
        return layout.dense(use.type(0).element, 0, 0, ()), 0
    for given, needed in zip(use.tensor(2).shape[::-1], shape[::-1], strict=False):
        use.b.same(given, needed)
    return as_rows(use.b, use.tensor(2))


def turn(b: Builder) -> Word:
    return w.add(WS, b.unit.reserve(TURN_BYTES * b.unit.threads * PIECES))


def work(b: Builder, rows: Word, depth: Word, columns: Word) -> Word:
    """A product of few rows waits for its matrix to be read.

    After one that may take long, a loop looks for signals at once.
    """
    amount = w.times(w.add(rows, 2), depth, columns)
    if not isinstance(amount, int) or amount > _LONG_WORK:
        b.do(w.apply("store", WS, heap.PASSES, -1))
    return amount


def walk(left: Tensor, depth: int) -> Walk | None:
    """The axes that count the rows of the left operand, and those that run along one."""
    axes, along = axes_of(left.folded or left), list[tuple[Word, Word]]()
    while axes and isinstance(so_far := w.times(*(n for n, _ in along)), int) and so_far < depth:
        along.insert(0, axes.pop())
    if not depth or w.times(*(size for size, _ in along)) != depth:
        return None
    return merged(axes) or [(1, 0)], merged(along) or [(1, 0)]


def product(
    b: Builder, left: Tensor, axes: Walk, panels: Tensor, width: int, shape: Sequence[Word],
    begin: tuple[Tensor, Word], arithmetic: Arithmetic,
) -> Tensor:  # fmt: skip
    """`begin` is what `start` gave. The last size of `shape` is the matrix's columns."""
    (rows, along), (first, lds), out = axes, begin, b.empty(begin[0].dtype, shape)
    sizes, strides = ([axis[part] for axis in (*rows, *along)] for part in (0, 1))
    operand, columns = Operand(left.dtype, fixed(strides)), shape[-1]
    assert isinstance(columns, int)
    kernel = Tiles(
        b.unit.vectors, fixed(sizes), (operand,), len(rows), columns, width, arithmetic,
        first.address != 0,
    )  # fmt: skip
    args = [*moving(sizes), left.address, *moving(strides), panels.address, out.address]
    amount = work(b, w.times(*sizes[: len(rows)]), w.times(*sizes[len(rows) :]), columns)
    call = b.shared(kernel, amount, *args, first.address, lds, turn(b), writes=[out])
    b.do(call, [left.owner, panels.owner, first.owner, out.owner])
    return out
