"""Lays a matched cell's weights out as its composite takes them. The results are graph nodes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from relayish import ops
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.passes.forms.cells import Affine, Cell, Source
from relayish.passes.forms.terms import Bias, Product, width_of


def weights_of(cell: Cell) -> dict[str, Any]:
    state = ir.tensor_of(cell.states["h"])
    hidden = width_of(cell.states["h"])
    given, carried = zip(*cell.gates, strict=True)

    def matrix(gates: Sequence[Affine], source: Source | None) -> Any:
        parts = [[p for p in g.products if source in (None, p[0].source)] for g in gates]
        rows = next(len(p.rows) for gate in parts for p, _ in gate)
        return _joined(parts, [0.0] * len(parts), (hidden, rows), state.dtype)

    def bias(gates: Sequence[Affine]) -> Any:
        if not any(gate.biases or gate.number for gate in gates):
            return None
        return _joined([g.biases for g in gates], [g.number for g in gates], (hidden,), state.dtype)

    return {
        "w_ih": _concatenated([matrix(given, source) for source in cell.inputs], 1),
        "w_hh": matrix(carried, None),
        "b_ih": bias(given),
        "b_hh": bias(carried),
    }


def _joined(
    gates: Sequence[Sequence[tuple[Any, float]]], numbers: Sequence[float], shape: Any, dtype: Any
) -> Any:
    """One block of rows for each gate. Gates that already lie side by side are cut out together."""
    runs: list[tuple[list[tuple[Any, range, float]], float]] = []
    for gate, number in zip(gates, numbers, strict=True):
        parts = [(factor, factor.columns, scale) for factor, scale in gate]
        before = runs[-1][0] if runs and runs[-1][1] == number else []
        if parts and len(before) == len(parts) and all(map(_continues, before, parts)):
            pairs = zip(before, parts, strict=True)
            before[:] = [(f, range(a.start, b.stop), s) for (f, a, s), (_, b, _) in pairs]
        else:
            runs.append((parts, number))
    blocks = []
    for parts, number in runs:
        cuts = [_cut(f, c) if scale == 1 else _cut(f, c) * scale for f, c, scale in parts]
        total = functools.reduce(operator.add, cuts or [ops.zeros(shape, dtype)])
        blocks.append(total + number if number else total)
    return _concatenated(blocks, 0)


def _continues(before: tuple[Any, range, float], after: tuple[Any, range, float]) -> bool:
    (a, left, scale), (b, right, other) = before, after
    same = a.atom is b.atom if isinstance(a, Bias) else (a.matrix, a.rows) == (b.matrix, b.rows)
    return same and scale == other and left.step == right.step == 1 and left.stop == right.start


def _cut(factor: Bias | Product, columns: range) -> Any:
    if isinstance(factor, Bias):
        row = graph.wrap(factor.atom)
        row = row if ir.tensor_of(factor.atom).rank == 1 else ops.ravel(row)
        return row if len(columns) == width_of(factor.atom) else row[_slice(columns)]
    view = factor.matrix
    matrix, shape = graph.wrap(view.base), ir.tensor_of(view.base).shape
    if view.flipped:
        matrix = ops.flip(matrix, tuple(sorted(view.flipped)))
    key = (factor.rows, columns) if view.axes == (0, 1) else (columns, factor.rows)
    if [len(part) for part in key] != [size.value for size in shape]:
        matrix = matrix[_slice(key[0]), _slice(key[1])]
    return ops.transpose(matrix) if view.axes == (0, 1) else matrix


def _slice(span: range) -> slice:
    return slice(span.start, span.stop, span.step)


def _concatenated(parts: Sequence[Any], axis: int) -> Any:
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis)
