"""Matrix products: the choice of kernel, and of the right-hand matrix's layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from relayish.backend import layout
from relayish.backend import words as w
from relayish.backend.builder import Builder, fixed, moving
from relayish.backend.kernels import heap
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.matrix import Dots, Pack, Product, Repeat
from relayish.backend.kernels.strided import Operand
from relayish.backend.kernels.tiles import TURN_BYTES, Tiles
from relayish.backend.layout import Held, Tensor
from relayish.backend.operators.use import Use, joint_shape, lowers, stretch
from relayish.backend.operators.views import axes_of, merged, viewed
from relayish.backend.words import WS, Word
from relayish.ir import nodes as ir

Axes = list[tuple[Word, Word]]
_INNER = "the inner sizes of this product differ: {} and {}"
_PIECES = 8  # of a general product, for each thread
_LONG_WORK = 10_000_000
_FEW_COLUMNS = 4  # below this a panel is mostly padding, and dot products win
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
    return isinstance(columns, int) and columns < _FEW_COLUMNS


@lowers("prepack")
def _prepack(use: Use) -> Held:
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
        columns = b.constant(atom.value.T)
        return viewed(columns, 0, axes_of(columns)[::-1])
    kernel = _packer(b, atom.type.element, *atom.value.shape)
    panels = b.constant(atom.value, kernel)
    return replace(layout.dense(panels.dtype, 0, 0, atom.value.shape), panels=panels)


def _start(use: Use, shape: Sequence[Word]) -> tuple[Tensor, Word]:
    """What the product is added to, at address 0 if nothing, and the step between its rows."""
    if len(use.expr.args) == 2:
        return layout.dense(use.type(0).element, 0, 0, ()), 0
    for given, needed in zip(use.tensor(2).shape[::-1], shape[::-1], strict=False):
        use.b.same(given, needed)
    return _as_rows(use.b, use.tensor(2))


def _turn(b: Builder) -> Word:
    return w.add(WS, b.unit.reserve(TURN_BYTES * b.unit.threads * _PIECES))


def _work(b: Builder, rows: Word, depth: Word, columns: Word) -> Word:
    """A product of few rows waits for its matrix to be read.

    After one that may take long, a loop looks for signals at once.
    """
    work = w.times(w.add(rows, 2), depth, columns)
    if not isinstance(work, int) or work > _LONG_WORK:
        b.do(w.apply("store", WS, heap.PASSES, -1))
    return work


def _walk(left: Tensor, depth: int) -> tuple[Axes, Axes] | None:
    """The axes that count the rows of the left operand, and those that run along one."""
    axes, along = axes_of(left.folded or left), list[tuple[Word, Word]]()
    while axes and isinstance(so_far := w.times(*(n for n, _ in along)), int) and so_far < depth:
        along.insert(0, axes.pop())
    if not depth or w.times(*(size for size, _ in along)) != depth:
        return None
    return merged(axes) or [(1, 0)], merged(along) or [(1, 0)]


def _by_tiles(use: Use, left: Tensor, right: Tensor, shape: Sequence[Word]) -> Tensor | None:
    """With a kernel of its own, where the general one would waste lanes, time or a copy."""
    b, (depth, columns), panels = use.b, right.shape, right.panels
    if panels is None or not isinstance(depth, int) or not isinstance(columns, int):
        return None
    if (walk := _walk(left, depth)) is None:
        return None
    (rows, along), width = walk, panels.shape[-1]
    count = w.times(*(size for size, _ in rows))
    few = isinstance(count, int) and count < _MANY_ROWS
    plain = len(rows) == len(along) == 1 and along[0][1] == 1
    if plain and not few and width == Product(left.dtype, b.unit.vectors).width:
        return None
    (start, lds), out = _start(use, shape), b.empty(left.dtype, shape)
    sizes, strides = ([axis[part] for axis in (*rows, *along)] for part in (0, 1))
    operand = Operand(left.dtype, fixed(strides))
    assert isinstance(width, int)
    kernel = Tiles(b.unit.vectors, fixed(sizes), (operand,), len(rows), columns, width)
    args = [*moving(sizes), left.address, *moving(strides), panels.address, out.address]
    call = b.shared(kernel, _work(b, count, depth, columns), *args, start.address, lds, _turn(b))
    b.do(call, [left.owner, panels.owner, start.owner, out.owner])
    return out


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
    b, left, right = use.b, use.tensor(0), _right(use)
    dtype, vectors = left.dtype, b.unit.vectors
    depth, columns = b.same(left.shape[-1], right.shape[-2], _INNER), right.shape[-1]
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
        left, lda = _as_rows(b, left)
    (start, lds), out = _start(use, shape), b.empty(dtype, shape)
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
        args += [out.address, start.address, lds, _turn(b)]
        place = 8
    work = _work(b, rows, depth, columns) if isinstance(kernel, Product) and not batch else 0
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
        b.shared(kernel, work, *args, pieces=_PIECES),
        [left.owner, held.owner, start.owner, out.owner],
    )
    return b.result(out)
