"""Matrix products: the choice of kernel, and of the right-hand matrix's layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from relayish.backend import layout
from relayish.backend import words as w
from relayish.backend.builder import Builder
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.matrix import Dots, Pack, Product, Repeat
from relayish.backend.kernels.tiles import Arithmetic
from relayish.backend.layout import Held, Tensor
from relayish.backend.operators import quantized, tiling
from relayish.backend.operators.use import Use, joint_shape, lowers, stretch
from relayish.backend.operators.views import axes_of, viewed
from relayish.backend.words import Word
from relayish.ir import nodes as ir
from relayish.passes.quantization.legalise import FEWEST_COLUMNS

_MANY_ROWS = 24  # from here on, packing a matrix for one use pays


def _packer(b: Builder, dtype: str, depth: Word, columns: Word) -> Pack:
    """Panels are as wide as a tile, unless the whole matrix is known to be narrower."""
    kernel = Pack(dtype, b.unit.vectors, b.unit.vectors.tile[1])
    if isinstance(depth, int) and isinstance(columns, int) and 0 < columns < kernel.width:
        return replace(kernel, count=-(-columns // kernel.lanes))
    return kernel


def _pack(b: Builder, matrix: Tensor) -> Tensor:
    kernel, (depth, columns) = _packer(b, matrix.dtype, *matrix.shape), matrix.shape
    count = w.quotient(w.add(columns, kernel.width - 1), kernel.width)
    panels = b.empty(matrix.dtype, (count, depth, kernel.width))
    b.do(
        b.call(kernel, depth, columns, matrix.address, *matrix.strides, panels.address),
        [matrix.owner, panels.owner],
    )
    return panels


def _is_narrow(columns: Word) -> bool:
    return isinstance(columns, int) and columns < FEWEST_COLUMNS


@lowers("prepack")
def _prepack(use: Use) -> Held:
    matrix = use.tensor(0)
    return matrix if _is_narrow(matrix.shape[1]) else replace(matrix, panels=_pack(use.b, matrix))


def _right(use: Use) -> Tensor:
    """The right operand with an axis of columns. A weight is laid out now, once."""
    b, atom = use.b, use.expr.args[1]
    if not isinstance(atom, ir.Weight) or atom.value.ndim != 2:
        right = use.tensor(1)
        return right if len(right.shape) > 1 else viewed(right, 0, [*axes_of(right), (1, 0)])
    if _is_narrow(atom.value.shape[1]):
        columns = b.constant(atom.value.T)
        return viewed(columns, 0, axes_of(columns)[::-1])
    kernel = _packer(b, atom.type.element, *atom.value.shape)
    panels = b.constant(atom.value, kernel)
    return replace(layout.dense(panels.dtype, 0, 0, atom.value.shape), panels=panels)


def _by_tiles(use: Use, left: Tensor, right: Tensor, shape: Sequence[Word]) -> Tensor | None:
    """With a kernel of its own, where the general one would waste lanes, time or a copy."""
    b, (depth, columns), panels = use.b, right.shape, right.panels
    if panels is None or not isinstance(depth, int) or not isinstance(columns, int):
        return None
    if (walk := tiling.walk(left, depth)) is None:
        return None
    (rows, along), width = walk, panels.shape[-1]
    count = w.times(*(size for size, _ in rows))
    few = isinstance(count, int) and count < _MANY_ROWS
    plain = len(rows) == len(along) == 1 and along[0][1] == 1
    if plain and not few and width == Product(left.dtype, b.unit.vectors).width:
        return None
    assert isinstance(width, int)
    start, arithmetic = tiling.start(use, shape), Arithmetic(left.dtype)
    return tiling.product(b, left, walk, panels, width, shape, start, arithmetic)


def _laid_out(b: Builder, right: Tensor, rows: Word) -> Tensor:
    """The right operand, packed if that pays, and else with dense rows or dense columns."""
    many, gathered = isinstance(rows, int) and rows >= _MANY_ROWS, 1 not in right.strides[-2:]
    if right.panels is not None:
        return right
    if len(right.shape) == 2 and not _is_narrow(right.shape[1]) and (many or gathered):
        return replace(right, panels=_pack(b, right))
    return b.dense(right) if gathered else right


@lowers("matmul", "matmul_add")
def _matmul(use: Use) -> Held:
    if stored := ir.quantized_of(use.expr.args[1]):
        return quantized.product(use, stored)
    b, left, right = use.b, use.tensor(0), _right(use)
    dtype, vectors = left.dtype, b.unit.vectors
    depth, columns = b.same(left.shape[-1], right.shape[-2], tiling.INNER), right.shape[-1]
    declared = [use.type(i).shape[:-2] for i in range(2)]
    batch: list[Word] = []
    shape = list(left.shape[:-1])
    if len(right.shape) > 2:
        batch = joint_shape(b, [(left.shape[:-2], declared[0]), (right.shape[:-2], declared[1])])
        shape = [*batch, *left.shape[-2:-1]]
    rows = w.times(*shape[len(batch) :])
    shape += [columns] if use.type(1).rank > 1 else []
    right = _laid_out(b, right, rows)
    if not batch and (tiled := _by_tiles(use, left, right, shape)) is not None:
        return b.result(tiled)

    if left.folded is not None:
        whole = b.dense(left.folded)
        left = layout.dense(dtype, whole.owner, whole.address, left.shape)
    if batch:
        left = left if left.strides[-1] == 1 else b.dense(left)
        lda = left.strides[-2] if len(left.shape) > 1 else 0
    else:
        left, lda = tiling.as_rows(b, left)
    (start, lds), out = tiling.start(use, shape), b.empty(dtype, shape)
    held, (row_step, column_step) = right.panels or right, right.strides[-2:]
    args: list[Word] = [rows, columns, depth, left.address, lda, held.address]
    kernel: Kernel
    if right.panels is None and row_step == 1 and (column_step != 1 or columns == 1):
        kernel = Dots(dtype, vectors)
        args += [column_step, out.address, start.address, lds]
        place = 7
    else:
        kernel, width = Product(dtype, vectors), Product(dtype, vectors).width
        ldb = right.panels.shape[-1] if right.panels else row_step
        args += [ldb, w.times(depth, width) if right.panels else width]
        args += [out.address, start.address, lds, tiling.turn(b)]
        place = 8
    work = tiling.work(b, rows, depth, columns) if isinstance(kernel, Product) and not batch else 0
    if batch:
        steps = [
            stretch(b, viewed(x, 0, axes_of(x)[:-2]), sizes, batch).strides
            for x, sizes in zip((left, right), declared, strict=True)
        ]
        for axis in reversed(range(len(batch))):
            kernel = Repeat(kernel, (3, 5, place))
            moves = (steps[0][axis], steps[1][axis], out.strides[axis])
            args += [batch[axis], *(w.scale(step, out.itemsize) for step in moves)]
    b.do(
        b.shared(kernel, work, *args, pieces=tiling.PIECES),
        [left.owner, held.owner, start.owner, out.owner],
    )
    return b.result(out)
