"""Matrix products: the choice of kernel, and of the right-hand matrix's layout."""

from __future__ import annotations

from dataclasses import replace

from relayish.backend import layout
from relayish.backend import words as w
from relayish.backend.builder import WS, Builder
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.matrix import Dots, Pack, Product, Repeat
from relayish.backend.layout import Tensor, Value
from relayish.backend.operators.use import Use, joint_shape, lowers, stretch
from relayish.backend.operators.views import axes_of, viewed
from relayish.backend.words import Word
from relayish.ir import nodes as ir

_INNER = "the inner sizes of this product differ: {} and {}"
_FEW_COLUMNS = 4  # below this a panel is mostly padding, and dot products win
_MANY_ROWS = 24  # from here on, packing a matrix for one use pays


def _pack(b: Builder, matrix: Tensor) -> Tensor:
    kernel, (depth, columns) = Pack(matrix.dtype, b.unit.vectors), matrix.shape
    count = w.quotient(w.add(columns, kernel.width - 1), kernel.width)
    panels = b.empty(matrix.dtype, (count, depth, kernel.width))
    b.do(
        b.call(kernel, depth, columns, matrix.address, *matrix.strides, panels.address),
        [matrix.owner, panels.owner],
    )
    return panels


def _is_narrow(columns: Word) -> bool:
    return isinstance(columns, int) and columns < _FEW_COLUMNS


@lowers("prepack")
def _prepack(use: Use) -> Value:
    matrix = use.tensor(0)
    return matrix if _is_narrow(matrix.shape[1]) else replace(matrix, panels=_pack(use.b, matrix))


def _as_rows(b: Builder, x: Tensor) -> tuple[Tensor, Word]:
    """The tensor as dense rows at one fixed step, and that step."""
    leading = [(size, stride) for size, stride in axes_of(x)[:-1] if size != 1]
    pairs = zip(leading, leading[1:], strict=False)
    regular = all(outer == w.times(size, stride) for (_, outer), (size, stride) in pairs)
    if regular and (x.strides[-1] == 1 or x.shape[-1] == 1):
        return x, leading[-1][1] if leading else 0
    return b.dense(x), x.shape[-1] if leading else 0


def _right(use: Use) -> Tensor:
    """The right operand with an axis of columns. A weight is laid out now, once."""
    b, atom = use.b, use.expr.args[1]
    if not isinstance(atom, ir.Weight) or atom.value.ndim != 2:
        right = use.tensor(1)
        return right if len(right.shape) > 1 else viewed(right, 0, [*axes_of(right), (1, 0)])
    if _is_narrow(atom.value.shape[1]):
        columns = b.constant((atom, "columns"), atom.value.T.copy)
        return viewed(columns, 0, axes_of(columns)[::-1])
    kernel = Pack(atom.type.element, b.unit.vectors)
    panels = b.constant((atom, "panels"), lambda: kernel.of(atom.value))
    return replace(layout.dense(panels.dtype, 0, 0, atom.value.shape), panels=panels)


@lowers("matmul", "matmul_add")
def _matmul(use: Use) -> Value:
    b, left, right = use.b, use.tensor(0), _right(use)
    dtype, vectors = left.dtype, b.unit.vectors
    depth, columns = b.same(left.shape[-1], right.shape[-2], _INNER), right.shape[-1]
    batch: list[Word] = []
    if len(right.shape) > 2:
        declared = [use.type(i).shape[:-2] for i in range(2)]
        batch = joint_shape(b, [(left.shape[:-2], declared[0]), (right.shape[:-2], declared[1])])
        left = left if left.strides[-1] == 1 else b.dense(left)
        rows, lda = axes_of(left)[-2] if len(left.shape) > 1 else (1, 0)
        shape = [*batch, *left.shape[-2:-1]]
    else:
        left, lda = _as_rows(b, left)
        shape = list(left.shape[:-1])
        rows = w.times(*shape)
    shape += [columns] if use.type(1).rank > 1 else []
    start, lds = layout.dense(dtype, 0, 0, ()), 0
    if len(use.expr.args) > 2:
        for given, needed in zip(use.tensor(2).shape[::-1], shape[::-1], strict=False):
            b.same(given, needed)
        start, lds = _as_rows(b, use.tensor(2))  # type: ignore[assignment]

    row_step, column_step = right.strides[-2:]
    many = isinstance(rows, int) and rows >= _MANY_ROWS
    if (
        right.panels is None
        and not batch
        and not _is_narrow(columns)
        and (many or 1 not in (row_step, column_step))
    ):
        right = replace(right, panels=_pack(b, right))
    elif right.panels is None and 1 not in (row_step, column_step):
        right = b.dense(right)
        row_step, column_step = (1, 0) if columns == 1 and right.strides[-2] == 1 else (columns, 1)
    out = b.empty(dtype, shape)
    held = right.panels or right
    args: list[Word] = [rows, columns, depth, left.address, lda, held.address]
    kernel: Kernel
    if right.panels is None and row_step == 1 and (column_step != 1 or columns == 1):
        kernel = Dots(dtype, vectors)
        args += [column_step, out.address, start.address, lds]
        place = 7
    else:
        kernel = product = Product(dtype, vectors)
        width = product.width
        args += [width, w.times(depth, width)] if right.panels else [row_step, width]
        args += [out.address, start.address, lds, w.add(WS, b.unit.reserve(8))]
        place = 8
    if batch:
        moving = [
            stretch(b, viewed(x, 0, axes_of(x)[:-2]), sizes, batch).strides
            for x, sizes in zip((left, right), declared, strict=True)
        ]
        for axis in reversed(range(len(batch))):
            kernel = Repeat(kernel, (3, 5, place))
            steps = (moving[0][axis], moving[1][axis], out.strides[axis])
            args += [batch[axis], *(w.scale(step, out.itemsize) for step in steps)]
    b.do(b.call(kernel, *args), [left.owner, held.owner, start.owner, out.owner])
    return b.result(out)
