"""The LSTM with int8 activations and an int16 cell, bit for bit as LiteRT computes it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_tflite.graphs import Node
from relayish.formats.from_tflite.integers import clamped, grid, held, nearest
from relayish.formats.from_tflite.reading import Tensor
from relayish.formats.importing import Traced, notice
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.quantized import quantized
from relayish.ops import fixed_point
from relayish.ops.fixed_point import rescale
from relayish.ops.quantization import fake_quantize

KINDS = ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
_INPUT, _RECURRENT, _PEEPHOLE, _BIAS, _PROJECTION, _STATE, _CELL = 1, 5, 9, 12, 16, 18, 19
_GAIN = 20
_GATE_SCALE = 2.0**-12


def lacks(inputs: Sequence[Tensor | None], intermediates: Sequence[Tensor]) -> str | None:
    """The variant that this is, if it is not the one that is read."""
    if inputs and inputs[0] and inputs[0].dtype != dt.INT8:
        return f"{inputs[0].dtype} activations"
    return None if len(intermediates) == 5 else "8-bit gates"


def _short(x: Any) -> Any:
    return ops.clip(x, *dt.INT16.limits)


def _shifted(x: Any, bits: int) -> Any:
    """Ties go away from zero."""
    return (ops.where(x < 0, x - 1, x) + 2 ** (bits - 1)) // 2**bits


def _normalised(x: Any, size: int, least_variance: int) -> Any:
    """With 10 bits after the point. float64 holds each of LiteRT's wide integers exactly."""
    x = ops.astype(x, ty.float64)
    mean = _truncated(ops.sum(x, -1, keepdims=True) * 2**10 / size)
    squares = ops.sum(x * x, -1, keepdims=True) * (2**20 // size)
    variance = _truncated((squares - mean * mean) / 2**20)
    variance = ops.where(variance < 1, least_variance, variance)
    finer = 2.0 ** ops.maximum(ops.floor(ops.log(variance + 0.5) / math.log(4) - 2.5), 0)
    fine = ops.floor((x * 2**10 - mean) * (finer / ops.sqrt(variance)) + 0.5)
    return nearest(fine / finer, np.float64)


def _truncated(x: Any) -> Any:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


class _Layer:
    def __init__(self, node: Node) -> None:
        self.node, self.b = node, node.builder
        self.coupled = node.tensor(_INPUT) is None
        self.x, self.h, self.c = (self.tensor(at) for at in (0, _STATE, _CELL))
        self.hidden = node.operator.intermediates[-1]
        self.normalises = node.tensor(_GAIN + 1) is not None
        inner = node.operator.intermediates[self.coupled : 4] * self.normalises
        if any(not tensor.is_quantized or tensor.fault for tensor in (*inner, self.hidden)):
            raise node.invalid("lacks a scale for its hidden state or for a gate")
        self.scales = [grid(tensor)[0] for tensor in inner] or [_GATE_SCALE] * (4 - self.coupled)
        """Those of each gate's sums."""
        if node.tensor(_PEEPHOLE + 1) and len({*self.tensor(_RECURRENT + 1).shape}) > 1:
            notice(
                "LiteRT takes an integer LSTM's peepholes to be as wide as its projection, so its "
                "results differ from these"
            )
        self.whole_bits = 15 + round(math.log2(grid(self.c)[0]))
        if not 0 <= self.whole_bits <= fixed_point.MOST_WHOLE_BITS or self.c.dtype != dt.INT16:
            raise node.invalid("needs an int16 cell with a scale from 2^-15 to 2^-9")

    def tensor(self, position: int, constant: bool = False) -> Tensor:
        tensor = self.node.tensor(position)
        if tensor is None or not tensor.is_quantized or (constant and tensor.stored is None):
            raise self.node.invalid(
                f"needs quantized {'weights' if constant else 'values'} as its operand {position}"
            )
        return tensor

    def product(
        self, rows: Any, source: Tensor, positions: Sequence[int], bias: Any, to: Any
    ) -> Any:
        """With the matrices at `positions` side by side, each in steps of its scale in `to`."""
        matrices, (scale, zero) = [self.tensor(at, True) for at in positions], grid(source)
        codes: Any = [matrix.stored for matrix in matrices]
        weight = self.b.constant(quantized(np.concatenate(codes), 1), matrices[0].name)
        rounded = fake_quantize(rows, np.float32(1), np.float32(zero + 128))
        total = ops.astype(ops.dense(rounded, weight), ty.int32)
        factors = (
            np.array([grid(x)[0] for x in matrices], np.float32) * scale / np.array(to, np.float32)
        )
        return rescale(total if bias is None else total + bias, np.repeat(factors, len(codes[0])))

    def gates(self, first: int) -> range:
        return range(first + self.coupled, first + 4)

    def from_input(self, xs: Traced) -> Traced:
        biases = [self.node[at] for at in self.gates(_BIAS)]
        bias = None if self.normalises else ops.concatenate(biases)
        return self.b.value(_short(self.product(xs, self.x, self.gates(_INPUT), bias, self.scales)))

    def gate(self, total: Any, number: int, c: Any) -> Any:
        """They are numbered in the order i, f, g, o."""
        if number != 2 and self.node.tensor(peephole := _PEEPHOLE + min(number, 2)) is not None:
            weights = self.tensor(peephole, True)
            factor = 2.0 ** (self.whole_bits - 15) * grid(weights)[0] / self.scales[number - 4]
            total = _short(total + rescale(c * np.asarray(weights.stored, np.int32), factor))
        if self.normalises:
            gain = self.tensor(_GAIN + number, True)
            scale, gains = grid(gain)[0], np.asarray(gain.stored, np.float64)
            unit = _normalised(total, gains.size, max(1, int(10_000 * scale)))
            moved = unit * gains + ops.astype(self.node[_BIAS + number], ty.float64)
            steps = ops.astype(nearest(moved / 2**10, np.float64), ty.int32)
            total = _short(rescale(steps, scale / _GATE_SCALE))
        return fixed_point.tanh(total) if number == 2 else fixed_point.sigmoid(total)

    def step(self, given: Any, h: Traced, c: Traced) -> tuple[Traced, Traced]:
        b, node, places = self.b, self.node, self.gates(_RECURRENT)
        totals = _short(given + self.product(h, self.h, places, None, self.scales))
        *i, f, g, o = b.values(ops.split(totals, len(places), -1))
        forget = b.value(self.gate(f, 1, c))
        admit = self.gate(i[0], 0, c) if i else fixed_point.ONE - forget
        new = _shifted(admit * self.gate(g, 2, c), 15 + self.whole_bits)
        cell = _short(_shifted(forget * c, 15) + new)
        if (limit := node.option("cellClip")) > 0:
            limit = int(min(float(np.float32(limit) / grid(self.c)[0]), fixed_point.ONE))
            cell = ops.clip(cell, -limit, limit) if limit else cell
        c = b.value(cell)
        out = self.gate(o, 3, c) * fixed_point.tanh(c, self.whole_bits)
        steps = rescale(out, np.float32(2.0**-30 / grid(self.hidden)[0]))
        return b.value(self.projected(clamped(self.hidden, steps))), c

    def projected(self, hidden: Any) -> Any:
        node, (scale, zero) = self.node, grid(self.h)
        if node.tensor(_PROJECTION) is None:
            return _regridded(hidden, self.hidden, self.h)
        bias = node.get(_PROJECTION + 1)
        h = clamped(self.h, self.product(hidden, self.hidden, [_PROJECTION], bias, [scale]))
        limit = int(min(float(np.float32(node.option("projClip")) / scale), 127))
        return ops.clip(h, -limit - zero, limit - zero) if limit > 0 else h


def _regridded(x: Any, source: Tensor, target: Tensor) -> Any:
    """The same codes."""
    shift = grid(source)[1] - grid(target)[1]
    return x + shift if shift else x


def lstm(node: Node) -> Any:
    layer, b, one_step = _Layer(node), node.builder, node.operator.kind == "LSTM"
    xs, time = held(node, layer.x), int(not node.option("timeMajor"))
    if xs.rank != 3 - one_step:
        raise node.invalid(f"needs an input of rank {3 - one_step}, not {xs.type}")
    given = layer.from_input(b.value(xs[None] if one_step else ops.moveaxis(xs, time, 0)))
    steps, batch, _ = b.sizes(given)

    def first(tensor: Tensor, width: int) -> Traced:
        if tensor in node.values or tensor.stored is not None:
            return b.value(ops.reshape(held(node, tensor), (batch, width)))
        return b.value(ops.zeros((batch, width)))

    size, width = layer.tensor(_RECURRENT + 1).shape
    state = first(layer.h, width), b.value(ops.astype(first(layer.c, size), ty.int32))
    if isinstance(steps, int) and steps == 1:
        h, c = layer.step(given[0], *state)
        ys = h[None]
    else:

        def body(t: Traced, h: Traced, c: Traced) -> list[Any]:
            h, c = layer.step(given[t], h, c)
            return [t + 1, h, c, h]

        _, h, c, ys = b.loop([np.int64(0), *state], lambda t, *_: t < steps, body, steps)
    node.values[layer.h], node.values[layer.c] = h, b.value(ops.astype(c, ty.float32))
    ys = _regridded(ys, layer.h, node.operator.outputs[0])
    return ys[0] if one_step else ops.moveaxis(ys, 0, time)
