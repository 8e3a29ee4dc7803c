"""ONNX's operators for quantized models.

A value that comes back from its codes is a `fake_quantize`, and a constant one a quantized weight.
So each operator is its float form, and a product of the two is done on integers.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_onnx.file import NARROW, dtype_name
from relayish.formats.from_onnx.node import CONVERTERS, Narrowed, Node, converts
from relayish.formats.from_onnx.windows import PADDINGS
from relayish.formats.importing import Traced
from relayish.formats.importing.narrow import from_codes, to_codes
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import quantized
from relayish.ir import types as ty
from relayish.ir.graph import prim
from relayish.ops.quantization import STEPS, fake_quantize

Grid = tuple[Traced, Traced | None]
"""A scale and a zero point."""


def checked_scale(n: Node, scale: Traced) -> Traced:
    if scale.element != dt.FLOAT32:
        raise n.b.error("dtype-mismatch", f"a scale must be a float, not {scale.type}")
    if scale.constant is not None:
        if fault := quantized.fault_in_scale(scale.constant):
            raise n.b.error("bad-file", fault)
    elif scale.atom not in n.scope.model.dynamic:
        n.b.check(ops.all(ops.isfinite(scale) & (scale > 0)), "a scale must be positive and finite")
    return scale


def _spread(n: Node, x: Traced, part: Traced | None, axis: int, block: int = 0) -> Any:
    """A scale or a zero point, lined up with `x`."""
    if part is None:
        return np.int32(0)
    if not block and all(size == 1 for size in part.dims):
        return n.scalar(part)
    axis = n.axis(axis, x.rank)
    if block:
        return n.b.value(ops.take(part, ops.arange(n.b.sizes(x)[axis]) // block, axis))
    if part.rank > 1:
        return part
    return n.reshape(part, [n.b.sizes(x)[axis], *[1] * (x.rank - 1 - axis)])


def _integers(n: Node, position: int) -> dt.Element | None:
    """The narrow dtype of an input that must be integers."""
    if not n.inputs[position].element.is_int:
        raise n.b.error("dtype-mismatch", f"{n.op} needs integers, not {n.inputs[position].type}")
    return n.narrow(position)


def real(n: Node, position: int, grid: Grid, axis: int = -1, block: int = 0) -> Traced:
    """What the codes of an input stand for."""
    codes, dtype = n.inputs[position], _integers(n, position)
    scale, zero = (
        _spread(n, codes, part, axis, block) for part in (checked_scale(n, grid[0]), grid[1])
    )
    if not block and (weight := weight_of(n, position, scale, zero)) is not None:
        return weight
    if dtype and dtype.bits == 8 and codes.rank and not scale.rank and not getattr(zero, "rank", 0):
        source, *given = n.scope.model.codes.get(codes.atom, (None, None, None))
        x = source if all(map(_is_same, given, (scale, zero))) else from_codes(codes, scale, zero)
        return n.b.value(fake_quantize(x, scale, ops.astype(zero - dtype.limits[0], ty.float32)))
    return n.b.value(from_codes(codes, scale, zero))


def _is_same(a: Any, b: Any) -> bool:
    known: Any = [x.constant if isinstance(x, Traced) else x for x in (a, b)]
    if any(x is None for x in known):
        return getattr(a, "atom", None) is getattr(b, "atom", False)
    return bool(np.array_equal(*known))


def weight_of(n: Node, position: int, scale: Any, zero: Any, rounds: bool = False) -> Traced | None:
    """The input as a quantized weight, if all three are constant."""
    x, dtype = n.inputs[position], n.narrow(position)
    parts: Any = [part.constant if isinstance(part, Traced) else part for part in (scale, zero)]
    if (
        not isinstance(x.atom, ir.Weight)
        or not dtype
        or x.rank < 2
        or any(p is None for p in parts)
    ):
        return None
    codes = x.atom.quantized.codes if x.atom.quantized else x.atom.value
    if fault := quantized.fault_in(codes := codes.astype(dtype, copy=False), *parts):
        raise n.b.error("bad-file", fault)
    return n.b.constant(quantized.quantized(codes, parts[0], parts[1], rounds), x.atom.name)


def _codes(n: Node, x: Any, scale: Any, zero: Any, dtype: dt.Element) -> Narrowed:
    codes = n.b.value(to_codes(x := n.b.value(x), scale, zero, dtype))
    n.scope.model.codes[codes.atom] = x, scale, zero
    return Narrowed(codes, dtype)


def requantized(n: Node, y: Any, position: int, like: int = 0) -> Narrowed:
    """On the grid of the two inputs from `position`."""
    scale, zero = n.inputs[position], (*n.inputs, None)[position + 1]
    if (dtype := n.narrow(like if zero is None else position + 1)) is None or not dtype.is_int:
        raise n.b.error("dtype-mismatch", f"the result of {n.op} must have 8 or 16 bits")
    y = n.b.value(y)
    return _codes(n, y, _spread(n, y, checked_scale(n, scale), -1), _spread(n, y, zero, -1), dtype)


@converts("QuantizeLinear")
def _quantize(
    n: Node, x: Traced, scale: Traced, zero: Traced | None = None, *, axis: int = 1,
    block_size: int = 0, output_dtype: int = 0, precision: int = 0, saturate: int = 1,
) -> Narrowed:  # fmt: skip
    """The division is in float32, whatever the `precision`."""
    dtype = n.narrow(2) if zero is not None else NARROW.get(output_dtype or 2)
    if dtype is None or not dtype.is_int:
        name = dtype_name(output_dtype) if zero is None else dtype or zero.element
        raise n.b.error("unsupported-operator", f"QuantizeLinear to {name} is not supported")
    step, offset = (_spread(n, x, p, axis, block_size) for p in (checked_scale(n, scale), zero))
    return _codes(n, n.cast(x, dt.FLOAT32), step, offset, dtype)


@converts("DequantizeLinear")
def _dequantize(
    n: Node, x: Traced, scale: Traced, zero: Traced | None = None, *, axis: int = 1,
    block_size: int = 0, output_dtype: int = 0,
) -> Narrowed:  # fmt: skip
    dtype = NARROW.get(output_dtype) if output_dtype else n.narrow(1)
    return Narrowed(real(n, 0, (scale, zero), axis, block_size), dtype)


@converts("DynamicQuantizeLinear")
def dynamic_codes(n: Node, x: Traced) -> list[Any]:
    """Rows are reduced first, in the kernel that makes them."""
    sides = [x, -x]
    if x.rank > 1 and x.dims[-1].value:
        most, least = (n.b.value(f(x, -1, keepdims=True)) for f in (ops.max, ops.min))
        sides = [most, -least]
    ends = (ops.reshape(prim("max_or_lowest", side, axis=None), ()) for side in sides)
    above, below = (n.b.value(ops.maximum(end, 0)) for end in ends)
    scale = n.b.value(ops.where(above + below == 0, 1, (above + below) / STEPS))
    zero = n.b.value(ops.astype(ops.rint(ops.clip(below / scale, 0, STEPS)), ty.int32))
    n.scope.model.dynamic.add(scale.atom)
    return [_codes(n, x, scale, zero, dt.UINT8), scale, Narrowed(zero, dt.UINT8)]


def as_operator(n: Node, op: str, *inputs: Any, **attributes: Any) -> Any:
    """What another operator's converter gives."""
    proto = type(n.proto)(op_type=op, output=n.proto.output[:1])
    return CONVERTERS[op](replace(n, proto=proto, inputs=inputs), *inputs, **attributes)


def _row_grid(x: Traced, part: Traced | None) -> Any:
    """One number for each row of a product's left side."""
    return part[:, None] if part is not None and part.rank == 1 < x.rank else part


@converts("MatMulInteger")
def _matmul_integer(
    n: Node, a: Traced, b: Traced, a_zero: Traced | None = None, b_zero: Traced | None = None
) -> Any:
    for position in range(2):
        _integers(n, position)
    a_zero = a_zero if a_zero is None else n.b.value(_row_grid(a, a_zero))
    pairs = ((a, a_zero), (b, b_zero))
    sides = (x if zero is None else n.b.value(x - _spread(n, x, zero, -1)) for x, zero in pairs)
    return as_operator(n, "MatMul", *sides)


@converts("ConvInteger", auto_pad=PADDINGS)
def _conv_integer(
    n: Node, x: Traced, w: Traced, x_zero: Traced | None = None, w_zero: Traced | None = None,
    **attributes: Any,
) -> Any:  # fmt: skip
    """float64 holds every sum exactly."""
    for position in range(2):
        _integers(n, position)
    pairs = ((x, x_zero), (w, w_zero))
    sides = (n.cast(side - _spread(n, side, zero, 0), dt.FLOAT64) for side, zero in pairs)
    return ops.astype(as_operator(n, "Conv", *sides, **attributes), ty.int32)


_INTEGER_PRODUCTS = {"MatMulInteger": ("MatMul", -1), "ConvInteger": ("Conv", 0)}


@converts("Mul")
def _multiply(n: Node, *operands: Traced) -> Any:
    """An integer product that is cast and then scaled is a product of quantized values."""
    for i in range(2):
        cast, scales = n.maker(i), n.maker(1 - i)
        product = cast and cast.op == "Cast" and cast.maker(0)
        if not product or product.op not in _INTEGER_PRODUCTS or not scales or scales.op != "Mul":
            continue
        own, fixed = sorted(scales.inputs, key=lambda x: x.constant is not None)
        op, axis = _INTEGER_PRODUCTS[product.op]
        if own.atom not in n.scope.model.dynamic or fixed.constant is None:
            continue
        if operands[i].element == dt.FLOAT32 and fixed.rank <= (
            op == "MatMul" or fixed.dims == (1,)
        ):
            x_zero, w_zero = (*product.inputs, None, None)[2:4]
            if x_zero is None or not x_zero.rank:
                sides = real(product, 0, (own, x_zero)), real(product, 1, (fixed, w_zero), axis)
                return as_operator(product, op, *sides, **product.attributes)
    return ops.multiply(*n.b.broadcast(*operands))


@converts("QLinearMatMul")
def _qlinear_matmul(
    n: Node, a: Traced, a_scale: Traced, a_zero: Traced, b: Traced, b_scale: Traced, b_zero: Traced,
    y_scale: Traced, y_zero: Traced,
) -> Any:  # fmt: skip
    scale, zero = (n.b.value(_row_grid(a, part)) for part in (a_scale, a_zero))
    sides = real(n, 0, (scale, zero)), real(n, 3, (b_scale, b_zero))
    return requantized(n, as_operator(n, "MatMul", *sides), 6)


def real_bias(n: Node, bias: Traced | None, left: Traced, right: Traced) -> Traced | None:
    return bias if bias is None else n.b.value(n.cast(bias, dt.FLOAT32) * (n.scalar(left) * right))


@converts("QLinearConv", auto_pad=PADDINGS)
def _qlinear_conv(
    n: Node, x: Traced, x_scale: Traced, x_zero: Traced, w: Traced, w_scale: Traced, w_zero: Traced,
    y_scale: Traced, y_zero: Traced, bias: Traced | None = None, **attributes: Any,
) -> Any:  # fmt: skip
    sides = real(n, 0, (x_scale, x_zero)), real(n, 3, (w_scale, w_zero), 0)
    y = as_operator(n, "Conv", *sides, real_bias(n, bias, x_scale, w_scale), **attributes)
    return requantized(n, y, 6)
