"""Products with a quantized matrix, and the rounding before them. `legalise` has chosen which."""

from __future__ import annotations

from dataclasses import replace

from relayish.backend import layout
from relayish.backend import words as w
from relayish.backend.builder import Builder, fixed, moving
from relayish.backend.kernels import dot, rounding
from relayish.backend.kernels.narrow import GROUP, Infinities, arithmetic_for
from relayish.backend.kernels.strided import Operand
from relayish.backend.layout import Held, Tensor
from relayish.backend.operators import tiling
from relayish.backend.operators.use import Use, lowers
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.quantized import Quantized

_ROUNDING_WORK = 16  # multiply-adds that take as long as one element


def _walked(b: Builder, x: Tensor, depth: int) -> tuple[Tensor, tiling.Walk]:
    if (walk := tiling.walk(x, depth)) is None:
        whole = b.dense(x.folded or x)
        x = layout.dense(x.dtype, whole.owner, whole.address, (*x.shape[:-1], depth))
        walk = tiling.walk(x, depth)
    assert walk is not None
    return x, walk


@lowers("fake_quantize")
def _fake_quantize(use: Use) -> Held:
    """The result has no floats: its `panels` are its rows as bytes."""
    b, x, grid = use.b, use.tensor(0), use.expr.args[1:]
    assert isinstance(use.result, ty.TensorType)
    b.same(x.shape[-1], depth := use.result.shape[-1].value or 0, tiling.INNER)
    x, (rows, along) = _walked(b, x, depth)
    count = w.times(*(size for size, _ in rows))
    codes = b.empty(dt.INT32, (count, rounding.row_words(depth)))
    codes = replace(codes, address=w.add(codes.address, rounding.HEADER))
    sizes, strides = ([axis[part] for axis in (*rows, *along)] for part in (0, 1))
    unit = bool(grid) and isinstance(grid[0], ir.Const) and grid[0].value == 1
    kernel = rounding.Round(
        b.unit.vectors, fixed(sizes), (Operand(x.dtype, fixed(strides)),), len(rows),
        dot.is_signed(dot.method_for(b.unit.target)), "unit" if unit else "given" if grid else None,
        b.unit.zero_points,
    )  # fmt: skip
    args = [*moving(sizes), x.address, *moving(strides), codes.address]
    args += map(use.value, range(1, len(use.expr.args)))
    work = 0 if count == 1 else w.times(count, depth * _ROUNDING_WORK)
    b.do(b.shared(kernel, work, *args), [x.owner, codes.owner])
    return replace(layout.dense(x.dtype, 0, 0, x.shape), panels=codes)


def product(use: Use, matrix: Quantized) -> Tensor:
    b, left, (depth, columns) = use.b, use.tensor(0), matrix.shape
    b.same(left.shape[-1], depth, tiling.INNER)
    shape, codes = [*left.shape[:-1], columns], left.panels
    on_integers = codes is not None and codes.dtype == dt.INT32
    method = dot.method_for(b.unit.target) if on_integers else None
    arithmetic = arithmetic_for(matrix, b.unit.vectors, method)
    panels, width = b.constant(matrix, arithmetic.panels), arithmetic.panels.width
    start = tiling.start(use, shape)
    if codes is None or method is None:
        left, walk = _walked(b, left, depth)
        return tiling.product(b, left, walk, panels, width, shape, start, arithmetic)
    b.unit.instructions = dot.instructions(b.unit.target)
    count, words = codes.shape
    walk = [(count, words)], [(-(-depth // GROUP), 1)]
    out = tiling.product(b, codes, walk, panels, width, shape, start, arithmetic)
    args = [count, depth, columns, codes.address, words, panels.address, width, panels.shape[1]]
    call = b.call(Infinities(dot.is_signed(method)), *args, out.address, start[0].address, start[1])
    b.do(call, [codes.owner, out.owner, start[0].owner])
    return out
