"""onnxruntime's own quantized operators, which its quantizer writes beside ONNX's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from relayish import ops
from relayish.formats.from_onnx import recurrent
from relayish.formats.from_onnx.node import CONTRIBUTED, CONVERTERS, Node, converts
from relayish.formats.from_onnx.quantized import (
    as_operator,
    checked_scale,
    dynamic_codes,
    real,
    real_bias,
    requantized,
    weight_of,
)
from relayish.formats.from_onnx.windows import PADDINGS
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.ops.quantization import fake_quantize


def _contributed(*operators: str, **choices: Any) -> Callable[[Any], Any]:
    CONTRIBUTED.update(operators)
    return converts(*operators, **choices)


@_contributed("QGemm")
def _qgemm(
    n: Node, a: Traced, a_scale: Traced, a_zero: Traced, b: Traced, b_scale: Traced, b_zero: Traced,
    bias: Traced | None = None, y_scale: Traced | None = None, y_zero: Traced | None = None, *,
    alpha: float = 1.0, transA: int = 0, transB: int = 0,
) -> Any:  # fmt: skip
    sides = real(n, 0, (a_scale, a_zero)), real(n, 3, (b_scale, b_zero), 0 if transB else 1)
    options = {"alpha": alpha, "beta": alpha, "transA": transA, "transB": transB}
    y = as_operator(n, "Gemm", *sides, real_bias(n, bias, a_scale, b_scale), **options)
    return y if y_scale is None else requantized(n, y, 7)


@_contributed("MatMulIntegerToFloat")
def _matmul_to_float(
    n: Node, a: Traced, b: Traced, a_scale: Traced, b_scale: Traced, a_zero: Traced | None = None,
    b_zero: Traced | None = None, bias: Traced | None = None,
) -> Any:  # fmt: skip
    y = as_operator(n, "MatMul", real(n, 0, (a_scale, a_zero)), real(n, 1, (b_scale, b_zero)))
    return y if bias is None else y + bias


@_contributed("DynamicQuantizeMatMul")
def _dynamic_matmul(
    n: Node, a: Traced, b: Traced, scale: Traced, zero: Traced | None = None,
    bias: Traced | None = None,
) -> Any:  # fmt: skip
    _, own, point = dynamic_codes(n, a)
    rounded = n.b.value(fake_quantize(a, own, n.cast(point.value, dt.FLOAT32)))
    y = as_operator(n, "MatMul", rounded, real(n, 1, (scale, zero)))
    return y if bias is None else y + bias


@_contributed("QLinearAdd", "QLinearMul")
def _qlinear_pair(
    n: Node, a: Traced, a_scale: Traced, a_zero: Traced | None, b: Traced, b_scale: Traced,
    b_zero: Traced | None, y_scale: Traced, y_zero: Traced | None = None,
) -> Any:  # fmt: skip
    sides = n.b.broadcast(real(n, 0, (a_scale, a_zero)), real(n, 3, (b_scale, b_zero)))
    return requantized(n, (ops.add if n.op == "QLinearAdd" else ops.multiply)(*sides), 6)


@_contributed(
    "QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearGlobalAveragePool",
    "QLinearAveragePool", auto_pad=PADDINGS,
)  # fmt: skip
def _qlinear_one(
    n: Node, x: Traced, x_scale: Traced, x_zero: Traced | None, y_scale: Traced,
    y_zero: Traced | None = None, *, channels_last: int = 0, opset: int = 0, **attributes: Any,
) -> Any:  # fmt: skip
    x = real(n, 0, (x_scale, x_zero))
    x = n.b.value(ops.moveaxis(x, -1, 1)) if channels_last else x
    y = as_operator(
        replace(n, opset=opset or n.opset), n.op.removeprefix("QLinear"), x, **attributes
    )
    return requantized(n, ops.moveaxis(y, 1, -1) if channels_last else y, 3)


@_contributed("QLinearConcat")
def _qlinear_concat(n: Node, y_scale: Traced, y_zero: Traced, *rest: Traced, axis: int) -> Any:
    parts = [real(n, i + 2, (rest[i + 1], rest[i + 2])) for i in range(0, len(rest), 3)]
    return requantized(n, ops.concatenate(parts, axis), 0)


@_contributed("QLinearWhere")
def _qlinear_where(n: Node, condition: Traced, *rest: Traced) -> Any:
    sides = (real(n, i + 1, (rest[i + 1], rest[i + 2])) for i in (0, 3))
    return requantized(n, as_operator(n, "Where", condition, *sides), 7)


@_contributed("DynamicQuantizeLSTM", **recurrent.CHOICES)
def _dynamic_lstm(n: Node, x: Traced, w: Traced, r: Traced, *rest: Any, **attributes: Any) -> Any:
    """The matrices are transposed, and have a scale for each direction or for each column."""
    others, grids, matrices = rest[:5], rest[5:], []
    if len(grids) != 4 or any(part is None for part in grids):
        raise n.b.error("arity", "DynamicQuantizeLSTM needs scales and zero points for W and R")
    for position, grid in ((1, grids[:2]), (2, grids[2:])):
        checked_scale(n, grid[0])
        scale, zero = (n.reshape(part, (n.b.sizes(part)[0], 1, -1)) for part in grid)
        if (matrix := weight_of(n, position, scale, zero, rounds=True)) is None:
            raise n.b.error("unsupported-operator", f"{n.op} needs constant 8-bit weights")
        matrices.append(n.b.value(matrix.mT))
    lstm = replace(n, proto=type(n.proto)(op_type="LSTM", output=n.proto.output))
    return CONVERTERS["LSTM"](lstm, x, *matrices, *others, **attributes)
