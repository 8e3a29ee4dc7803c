"""Quantized weights in ONNX: products of integers as onnxruntime's own quantizer writes them."""

from __future__ import annotations

import numpy as np

from relayish.formats.exporting.graph import Node, Spec, Tensor
from relayish.formats.exporting.quantized import rounds
from relayish.formats.exporting.tensors import Tensors
from relayish.formats.to_onnx.operators import ELEMENT_TYPES
from relayish.ir import dtypes as dt
from relayish.ir.quantized import Quantized

LSTM = "DynamicQuantizeLSTM"
_LSTM_INPUTS = 8


def widen(g: Tensors, stored: Quantized, name: str) -> Tensor:
    """onnxruntime folds these as it loads. With DequantizeLinear it would round activations."""
    result = Spec(stored.dtype.name, stored.shape)
    x = g.node(
        "Cast", [g.constant(stored.codes, name=name)], result, to=ELEMENT_TYPES[result.dtype]
    )
    for op, part in (("Sub", "zero"), ("Mul", "scale")):
        if part in stored.parts:
            x = g.node(op, [x, g.constant(stored.parts[part], x.dtype, f"{name}.{part}")], result)
    return x


def _unsigned(g: Tensors, codes: np.ndarray, name: str) -> Tensor:
    """Without VNNI, onnxruntime's products with signed weights overflow. It folds these nodes."""
    held = g.constant(codes, name=name)
    if held.dtype == dt.UINT8:
        return held
    with g.inside(g.main):
        moved = g.node(
            "Cast", [held], spec := Spec(dt.UINT8, held.shape), to=ELEMENT_TYPES[dt.UINT8]
        )
        return g.node("BitwiseXor", [moved, g.constant(128, dt.UINT8)], spec)


def _grid(g: Tensors, stored: Quantized, shape: tuple[int, ...], name: str) -> list[Tensor]:
    """The scales and the unsigned zero points of a weight's channels, in this shape."""
    zero = stored.parts.get("zero", 0) + 128 * (stored.stored == dt.INT8)
    scale, zero = (np.broadcast_to(part, shape) for part in (stored.parts["scale"], zero))
    return [
        g.constant(scale.squeeze(-1 if len(shape) > 2 else 0), name=f"{name}.scale"),
        g.constant(zero.squeeze(-1 if len(shape) > 2 else 0), dt.UINT8, f"{name}.zero"),
    ]


def _matmul(g: Tensors, x: Tensor, weight: Tensor, result: Spec) -> Tensor | None:
    if weight.rank != 2 or not (stored := rounds(weight, 1)):
        return None
    specs = [Spec(dt.UINT8, x.shape), Spec(dt.FLOAT32, ()), Spec(dt.UINT8, ())]
    rows, own_scale, own_zero = g.nodes("DynamicQuantizeLinear", [x], specs)
    seen = g.main.seen.setdefault("integers", {})
    if weight not in seen:
        grid = _grid(g, stored, (1, stored.shape[1]), weight.name)
        seen[weight] = _unsigned(g, stored.codes, weight.name), *grid
    codes, scale, zero = seen[weight]
    sums = g.node("MatMulInteger", [rows, codes, own_zero, zero], Spec(dt.INT32, result.shape))
    return g.node("Mul", [g.cast(sums, dt.FLOAT32), g.each("multiply", own_scale, scale)], result)


def _lstm(g: Tensors, node: Node) -> None:
    xs, *given = [*node.inputs, *[None] * _LSTM_INPUTS][:_LSTM_INPUTS]
    matrices = [(x, stored) for x in given[:2] if x and (stored := rounds(x, 0, 1))]
    # Its kernel takes one zero point for all channels.
    if len(matrices) == 2 and all(
        np.size(stored.parts.get("zero", 0)) == 1 for _, stored in matrices
    ):
        codes = [_unsigned(g, stored.codes.swapaxes(1, 2), x.name) for x, stored in matrices]
        grids = (_grid(g, stored, (*stored.shape[:2], 1), x.name) for x, stored in matrices)
        node.op, node.inputs = LSTM, [xs, *codes, *given[2:], *next(grids), *next(grids)]


def on_integers(g: Tensors, node: Node) -> list[Tensor] | None:
    if node.op == "LSTM":
        _lstm(g, node)
    elif node.op == "MatMul":
        x, weight = filter(None, node.inputs)
        if product := _matmul(g, x, weight, node.outputs[0].spec):
            return [product]
    return None
