"""The forms that a Circle file takes where onert, ONE's runtime, would fail on TFLite's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from relayish.formats.exporting.calls import Call
from relayish.formats.exporting.graph import Body, Node, Spec, Tensor
from relayish.formats.exporting.tensors import Tensors
from relayish.formats.exporting.writer import Declined
from relayish.formats.to_tflite import arithmetic, layers, structure
from relayish.ir import dtypes as dt


def _with_rows(rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """onert ignores `keepNumDims`, so a dense layer takes and gives a matrix."""

    def flattened(g: Tensors, out: Spec, *inputs: Tensor) -> Tensor:
        nodes, result = g.bodies[-1].nodes, rule(g, out, *inputs)
        if not nodes or nodes[-1].outputs != [result] or not nodes[-1].attrs.get("keepNumDims"):
            return result
        x, *weights = nodes.pop().inputs
        assert x is not None
        rows = g.reshape(x, [-1, g.size(x, x.rank - 1)])
        made = Spec(out.dtype, (rows.shape[0], out.shape[-1]))
        y = g.node("FULLY_CONNECTED", [rows, *weights], made, keepNumDims=False)
        return g.node("RESHAPE", [y, g.vector([*g.sizes(x)[:-1], out.shape[-1] or 0])], out)

    return flattened


def _write_row(g: Tensors, out: Spec, rows: Tensor, number: Tensor, row: Tensor) -> Tensor:
    return _spliced(g, out, rows, number, g.expand(row, 0), 0)


def _spliced(g: Tensors, out: Spec, x: Tensor, at: Tensor, new: Tensor, axis: int) -> Tensor:
    """By copying, since onert has no DYNAMIC_UPDATE_SLICE."""
    part = Spec(x.dtype, (*x.shape[:axis], None, *x.shape[axis + 1 :]))

    def piece(start: Any, size: Any) -> Tensor:
        ends = (
            [n if k == axis else rest for k in range(x.rank)]
            for n, rest in ((start, 0), (size, -1))
        )
        return g.node("SLICE", [x, *map(g.vector, ends)], part)

    pieces = [piece(0, at), new, piece(g.each("add", at, 1), -1)]
    return g.node("CONCATENATION", pieces, out, axis=axis)


def _scatter(
    g: Tensors, out: Spec, x: Tensor, at: Tensor, new: Tensor, axis: int, mode: str
) -> Tensor:
    if (made := structure.known_rows(g, x, at, new, axis, mode)) is not None:
        return made
    if mode == "set" and at.shape == (1,):
        return _spliced(
            g, out, x, g.squeeze(g.take(g.arange(0, g.size(x, axis)), at, 0), 0), new, axis
        )
    found: Tensor = structure.RULES["scatter"](g, out, x, at, new, axis, mode)
    return found


def _where(g: Tensors, out: Spec, test: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """onert cannot select among int64s."""
    if out.dtype != dt.INT64:
        return g.node("SELECT_V2", [test, a, b], out)
    chosen = g.node("CAST", [g.cast(test, dt.INT32)], Spec(dt.INT64, test.shape))
    return g.each("add", b, g.each("multiply", chosen, g.each("subtract", a, b)))


def _min(g: Tensors, out: Spec, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    turn = "negative" if out.dtype == dt.FLOAT32 else "invert"
    return g.each(turn, g.reduce("max", g.each(turn, x), axis, keepdims))


def _pad(g: Tensors, call: Call) -> Tensor:
    if call["mode"] != "constant":
        raise Declined
    found: Tensor = layers.RULES["pad_with"](g, call)
    return found


def copy_outputs(main: Body) -> None:
    """onert shares memory between operands, and can lose an output that an operator reads."""
    shared = {x for node in main.nodes for x in node.inputs}
    for position, x in enumerate(main.outputs):
        if x in shared:
            main.outputs[position] = Tensor(*x.spec)
            main.nodes.append(Node("CAST", [x], [main.outputs[position]]))


RULES = {name: _with_rows(arithmetic.TFLITE.rules[name]) for name in ("add", "matmul")}
RULES |= {"write_row": _write_row, "scatter": _scatter, "where": _where, "min": _min}
COMPOSITES = {"pad_with": _pad}
