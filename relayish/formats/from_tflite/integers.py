"""Operators on quantized activations. The model holds each as its codes less their zero point, in
float32, so that padding is 0 and the float rules apply.

Products round as LiteRT's reference kernels do, bit for bit. Other arithmetic is on real values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_tflite import interpolated
from relayish.formats.from_tflite.graphs import Handle, Importer, Node, Rule
from relayish.formats.from_tflite.reading import Tensor
from relayish.formats.importing import Traced
from relayish.formats.importing.narrow import narrowed
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.quantized import quantized
from relayish.ops.fixed_point import rescale, whole
from relayish.ops.quantization import fake_quantize

_MOVES = {
    "BATCH_TO_SPACE_ND", "BROADCAST_TO", "CONCATENATION", "DYNAMIC_UPDATE_SLICE", "EXPAND_DIMS",
    "GATHER", "GATHER_ND", "MAXIMUM", "MAX_POOL_2D", "MINIMUM", "MIRROR_PAD", "PACK", "PAD",
    "PADV2", "REDUCE_MAX", "REDUCE_MIN", "RESHAPE", "REVERSE_SEQUENCE", "REVERSE_V2", "SELECT",
    "SELECT_V2", "SLICE", "SPACE_TO_BATCH_ND", "SPLIT", "SPLIT_V", "SQUEEZE", "STRIDED_SLICE",
    "TILE", "TRANSPOSE", "UNPACK",
}  # fmt: skip
_ON_CODES = {"ASSIGN_VARIABLE", "CAST", "READ_VARIABLE", "SHAPE"}
_CALLS = {"IF", "STABLEHLO_COMPOSITE", "WHILE"}
_PRODUCTS = {
    "BATCH_MATMUL": (0, 1, None), "CONV_2D": (0, 1, 2), "DEPTHWISE_CONV_2D": (0, 1, 2),
    "FULLY_CONNECTED": (0, 1, 2), "TRANSPOSE_CONV": (2, 1, 3),
}  # fmt: skip
"""The places of the input, the weight and the bias."""
_RANGES = {
    "linear": (-math.inf, math.inf), "relu": (0, math.inf), "relu6": (0, 6),
    ("clip", -1.0, 1.0): (-1, 1),
}  # fmt: skip
_INTERPOLATED = {
    "LOGISTIC": interpolated.logistic, "SOFTMAX": interpolated.softmax, "TANH": interpolated.tanh,
}  # fmt: skip
_AS_ACTIVATIONS = {"QUANTIZE": "linear", "RELU": "relu", "RELU6": "relu6"}


def grid(tensor: Tensor) -> tuple[float, int]:
    assert tensor.scale is not None and tensor.zero is not None
    return float(tensor.scale.flat[0]), int(tensor.zero.flat[0])


def to_held(tensor: Tensor, codes: Any) -> Any:
    """From int32 codes, as they are in memory."""
    return ops.astype(codes - grid(tensor)[1], ty.float32) if tensor.is_quantized else codes


def to_codes(tensor: Tensor, held: Any) -> Any:
    return ops.astype(held, ty.int32) + grid(tensor)[1] if tensor.is_quantized else held


def nearest(x: Any, dtype: Any = np.float32) -> Any:
    """Ties go away from zero."""
    size = ops.floor(ops.abs(x) + np.nextafter(dtype(0.5), dtype(0)))
    return ops.where(x < 0, -size, size)


def clamped(tensor: Tensor, steps: Any, activation: Any = "linear") -> Any:
    """Whole steps from the zero point, within what the dtype and the activation allow."""
    (scale, zero), (low, high) = grid(tensor), dt.of(tensor.dtype).limits
    ends = (np.float32(end) / np.float32(scale) for end in _RANGES[activation])
    least, most = (np.copysign(np.floor(abs(end) + 0.5), end) for end in ends)
    return ops.astype(
        ops.clip(steps, int(max(low - zero, least)), int(min(high - zero, most))), ty.float32
    )


def held(node: Node, tensor: Tensor) -> Any:
    """An operand as an activation is held, even if it is a constant or follows from one."""
    if tensor.stored is not None and tensor not in node.values and tensor.is_quantized:
        if tensor.stored.ndim > 1 and tensor.stored.size:
            return node.builder.constant(quantized(tensor.stored, 1, tensor.zero), tensor.name)
        return node.builder.constant((tensor.stored - tensor.zero).astype(np.float32), tensor.name)
    return as_held(node.importer, tensor, node.importer.read(tensor, node.values))


def as_held(importer: Importer, tensor: Tensor, value: Any) -> Any:
    """What only follows from weights holds real values."""
    if tensor.is_quantized and tensor not in importer.coded:
        return importer.builder.value(ops.rint(value / tensor.scale))
    return value


@dataclass
class _Bare(Node):
    """Its rule leaves the activation out. With `zero`, what a product reads is bytes."""

    zero: int | None = None

    def activated(self, x: Any) -> Any:
        return x

    def factor(self, x: Any) -> Any:
        return x if self.zero is None else fake_quantize(x, np.float32(1), np.float32(self.zero))


def _given(node: Node, convert: Callable[[Tensor], Any], kind: type[Node] = _Bare) -> Any:
    tensors = filter(None, node.operator.inputs)
    return kind(node.importer, node.operator, {t: node.builder.value(convert(t)) for t in tensors})


def _each(node: Node, results: Any, convert: Callable[[Tensor, Traced], Any]) -> list[Any]:
    results = results if isinstance(results, list | tuple) else [results]
    pairs = zip(node.operator.outputs, map(node.builder.value, results), strict=False)
    return [convert(tensor, result) for tensor, result in pairs] + list(
        results[len(node.operator.outputs) :]
    )


def convert(node: Node, rule: Rule) -> Any:
    """What an operator gives, if any of its tensors is a quantized activation."""
    kind, operator = node.operator.kind, node.operator
    grids = {
        (t.dtype, *grid(t)) if t.is_quantized else None
        for t in (*operator.inputs, *operator.outputs)
        if t and t.dtype in dt.NARROW
    }
    if kind in _CALLS:
        return rule(_given(node, lambda tensor: held(node, tensor), Node))
    if kind in _MOVES and len(grids) == 1:
        results = rule(_given(node, lambda tensor: held(node, tensor)))
        plain = node.activation == "linear"
        return results if plain else clamped(operator.outputs[0], results, node.activation)
    if kind in _ON_CODES or (kind in _MOVES and None in grids):
        return _on_codes(node, rule)
    ends = (*operator.inputs[: 1 + (kind == "MUL")], *operator.outputs)
    if kind in _EXACT and all(t is None or t.is_quantized for t in ends):
        return _EXACT[kind](node, rule)
    if kind in _INTERPOLATED and all(found and found[0] == dt.INT16 for found in grids):
        if node.dtype == dt.INT16 and grid(out := operator.outputs[0]) == (2.0**-15, 0):
            x, scale = _operand(node, 0)
            return clamped(out, _INTERPOLATED[kind](x, scale * node.option("beta", 1)))
    if kind in _PRODUCTS and None not in grids and operator.outputs[0].is_quantized:
        return _product(node, rule)
    return _on_real_values(node, rule)


def _on_real_values(node: Node, rule: Rule) -> Any:
    def real(tensor: Tensor) -> Any:
        value = node.importer.read(tensor, node.values)
        return value * np.float32(grid(tensor)[0]) if tensor in node.importer.coded else value

    def rounded(tensor: Tensor, value: Traced) -> Any:
        if not tensor.is_quantized:
            return value
        steps = nearest(value / np.float32(grid(tensor)[0]))
        return clamped(tensor, ops.where(ops.isnan(steps), 0, steps))

    return _each(node, rule(_given(node, real, Node)), rounded)


def _on_codes(node: Node, rule: Rule) -> Any:
    values = {t: held(node, t) for t in node.operator.inputs if t}
    codes = {
        t: x if isinstance(x, Handle) else node.builder.value(to_codes(t, x))
        for t, x in values.items()
    }
    return _each(node, rule(Node(node.importer, node.operator, codes)), to_held)


def cast(node: Node) -> Any:
    if node.dtype not in dt.NARROW:
        return ops.astype(
            node[0]
            if node.dtype == dt.COMPLEX64 or node[0].element != dt.COMPLEX64
            else ops.real(node[0]),
            node.dtype,
        )
    return narrowed(node.builder.value(ops.astype(node[0], ty.int32)), node.dtype)


def _product(node: Node, rule: Rule) -> Any:
    b, operator, (out,) = node.builder, node.operator, node.operator.outputs
    x, weight, bias = (at if at is None else node.tensor(at) for at in _PRODUCTS[operator.kind])
    if x is None or weight is None or not x.is_quantized or not weight.is_quantized:
        raise node.invalid("gives integers, but does not take them")
    assert weight.scale is not None
    if weight.scale.size > 1 and operator.kind != "BATCH_MATMUL":
        if weight.scale.shape[-(operator.kind == "DEPTHWISE_CONV_2D")] == 1:
            raise node.invalid("has scales that are not for its output channels")
    inputs = [None if tensor is bias else tensor for tensor in operator.inputs]
    values = {tensor: held(node, tensor) for tensor in inputs if tensor}
    (scale, zero), (low, _) = grid(x), dt.of(x.dtype).limits

    def sums(rows: Any, zero: int) -> Any:
        given = values | {x: b.value(rows)}
        bytes_ = None if operator.kind == "DEPTHWISE_CONV_2D" else zero
        return rule(_Bare(node.importer, replace(operator, inputs=inputs), given, bytes_))

    factor = scale * weight.scale.ravel().astype(np.float64) / grid(out)[0]
    factor = factor if factor.size > 1 else factor[0]
    offset = None if bias is None else b.value(ops.ravel(node.importer.read(bias, node.values)))
    if x.dtype != dt.INT16:
        total = whole(sums(values[x], zero - low))
        total = total if offset is None else total + ops.astype(offset, ty.int32)
    else:
        # Each half of the 16 bits has its own product, which float32 holds exactly.
        high = b.value(ops.floor(values[x] / 256))
        halves = sums(high, 128), sums(values[x] - high * 256, 0)
        total = ops.astype(halves[0], ty.float64) * 256 + ops.astype(halves[1], ty.float64)
        total = total if offset is None else total + ops.astype(offset, ty.float64)
    if operator.kind == "FULLY_CONNECTED":
        steps = nearest(ops.astype(total, ty.float64) * factor, np.float64)
        return clamped(out, steps, node.activation)
    if x.dtype != dt.INT16:
        return clamped(out, rescale(total, factor), node.activation)
    if bias is None or bias.dtype == dt.INT64:
        fraction, exponent = np.frexp(factor)
        factor = np.ldexp(np.minimum(np.floor(fraction * 2**15 + 0.5), 2**15 - 1), exponent - 15)
    return clamped(out, ops.floor(total * factor + 0.5), node.activation)


def _operand(node: Node, position: int) -> tuple[Traced, float]:
    """As int32, with its scale."""
    if (tensor := node.tensor(position)) is None:
        raise node.invalid(f"lacks its operand {position}")
    steps = node.builder.value(whole(held(node, tensor)))
    return steps, grid(tensor)[0]


def _requantize(node: Node, rule: Rule) -> Any:
    (x, scale), (out,) = _operand(node, 0), node.operator.outputs
    factor = scale / grid(out)[0]
    if node.operator.kind != "LEAKY_RELU":
        steps = x if factor == 1 else rescale(x, factor)
        return clamped(out, steps, _AS_ACTIVATIONS[node.operator.kind])
    slope = node.option("alpha", 0.0) * factor
    return clamped(out, ops.where(x < 0, rescale(x, slope), rescale(x, factor)))


def _multiply(node: Node, rule: Rule) -> Any:
    (a, left), (b, right), (out,) = _operand(node, 0), _operand(node, 1), node.operator.outputs
    product = ops.multiply(*node.builder.broadcast(a, b))
    return clamped(out, rescale(product, left * right / grid(out)[0]), node.activation)


def _average(node: Node, rule: Rule) -> Any:
    """It is the mean of the codes that is rounded away from zero."""
    (out,) = node.operator.outputs
    mean, zero = rule(_given(node, lambda tensor: held(node, tensor))), grid(out)[1]
    return clamped(out, nearest(mean + zero) - zero, node.activation)


def _total(node: Node, rule: Rule) -> Any:
    (x, scale), (out,) = _operand(node, 0), node.operator.outputs
    axes = {node.axis(axis, x.rank) for axis in node.ints(1, "axes")}
    sizes = [x.dims[axis].value for axis in axes if node.operator.kind == "MEAN"]
    if None in sizes or 0 in sizes:
        return _on_real_values(node, rule)
    total = ops.astype(ops.sum(x, tuple(axes), keepdims=bool(node.option("keepDims"))), ty.int32)
    return clamped(out, rescale(total, scale / grid(out)[0], math.prod(filter(None, sizes))))


_EXACT: dict[str, Callable[[Node, Rule], Any]] = {
    **dict.fromkeys((*_AS_ACTIVATIONS, "LEAKY_RELU"), _requantize),
    "AVERAGE_POOL_2D": _average,
    "MEAN": _total,
    "MUL": _multiply,
    "SUM": _total,
}
