"""How large an operator's result will be. NumPy would ask for any amount, and be killed for it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import List
from relayish.ops.indexing import keyed
from relayish.ops.record import REGISTRY, Family


def fixed_bytes(program: ir.Program) -> dict[ir.Let, int | None]:
    """For each operator that makes a tensor: its bytes, or None if they depend on the run."""
    found: dict[ir.Let, int | None] = {}
    for function in program.functions.values():
        for let in walk.all_lets(function.body):
            type_ = let.targets[0].type if isinstance(let.expr, ir.Prim) else None
            if isinstance(type_, ty.TensorType) and type_.rank:
                sizes: list[Any] = [size.value for size in type_.shape]
                width = np.dtype(type_.element).itemsize
                found[let] = None if None in sizes else width * math.prod(sizes)
    return found


def bytes_given(let: ir.Let, args: Sequence[Any]) -> int:
    """0 for an operator whose result is no larger than its operands."""
    assert isinstance(let.expr, ir.Prim)
    return np.dtype(ir.tensor_of(let.targets[0]).element).itemsize * _count(let.expr, args)


def _count(expr: ir.Prim, args: Sequence[Any]) -> int:
    if REGISTRY[expr.op].family is Family.ELEMENTWISE:
        return _broadcast([arg.shape for arg in args])
    match expr.op, args:
        case ("zeros" | "ones", [shape]) | ("broadcast_to", [_, shape]):
            sizes = shape if isinstance(shape, tuple) else np.ravel(shape)
            return math.prod(max(int(size), 0) for size in sizes)
        case "arange", [start, stop, step] if step:
            steps = (float(stop) - float(start)) / float(step)
            return int(steps) if math.isfinite(steps) else 0
        case "matmul", [a, b] if a.ndim > 1 and b.ndim > 1:
            return _broadcast([a.shape[:-2], b.shape[:-2]]) * int(a.shape[-2] * b.shape[-1])
        case "take", [table, positions] if table.size:
            return int(table.size // table.shape[expr.attrs["axis"]] * positions.size)
        case "getitem", [np.ndarray() as x, *operands] if x.size:
            key = [k for k in keyed(expr.attrs["index"], operands, x.ndim) if k is not None]
            pairs = list(zip(key, x.shape, strict=True))
            kept = (len(range(*k.indices(size))) for k, size in pairs if isinstance(k, slice))
            picked = [np.shape(k) for k in key if not isinstance(k, slice)]
            return math.prod(kept) * _broadcast(picked)
        case "stack" | "concatenate", [tuple() | List() as items]:
            return sum(item.size for item in items)
    return 0


def _broadcast(shapes: Sequence[tuple[int, ...]]) -> int:
    axes = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return math.prod(max(sizes) if min(sizes) else 0 for sizes in axes)
