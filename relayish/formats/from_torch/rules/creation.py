"""Functions that make a tensor from sizes and numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_torch.aliases import Refused
from relayish.formats.from_torch.nesting import leaves
from relayish.formats.from_torch.rules.call import Call, Operand, listed, rule
from relayish.formats.from_torch.scalars import Scalar
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.ir.graph import prim
from relayish.ops import randomness

ZEROS = "zeros"
"""The fact about a value that it is all zeros, whatever its sizes."""


def _filled(c: Call, sizes: Any, fill: Any) -> Traced:
    value = c.b.value(ops.broadcast_to(c.cast(fill), [c.number(n) for n in sizes]))
    c.facts[ZEROS, value.atom] = not isinstance(fill, Traced) and fill == 0
    return value


def _register(name: str, fill: int) -> None:
    rule(name)(lambda c, *sizes, size=None: _filled(c, listed(sizes, size), fill))
    rule(f"new_{name}")(lambda c, x, *sizes, size=None: _filled(c, listed(sizes, size), fill))
    rule(f"{name}_like")(lambda c, x: _filled(c, c.b.sizes(x), fill))


for _name, _fill in (("zeros", 0), ("empty", 0), ("ones", 1)):
    _register(_name, _fill)
rule("full")(lambda c, size, fill_value: _filled(c, size, fill_value))
rule("new_full")(lambda c, x, size, fill_value: _filled(c, size, fill_value))
rule("full_like")(lambda c, x, fill_value: _filled(c, c.b.sizes(x), fill_value))
rule("fill")(lambda c, x, value: _filled(c, c.b.sizes(x), value))
rule("zero")(lambda c, x: _filled(c, c.b.sizes(x), 0))


@rule("new")
def _new(c: Call, x: Traced, *args: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], list):
        return _tensor(c, args[0])
    if any(isinstance(arg, Operand) and not isinstance(arg.example, Scalar) for arg in args):
        raise c.refuse("on a tensor")
    return _filled(c, listed(args) or [0], 0)


@rule("copy")
def _copy(c: Call, x: Traced, src: Any, *non_blocking: Any) -> Any:
    sizes = c.b.sizes(x)
    return ops.broadcast_to(c.fitted(c.cast(src), sizes), sizes)


@rule("tensor as_tensor asarray scalar_tensor")
def _tensor(c: Call, data: Any) -> Any:
    def nested(item: Any) -> Any:
        if not any(True for _ in leaves(item, Traced)):
            return c.cast(np.array(item))
        return (
            ops.stack(list(map(nested, item))) if isinstance(item, tuple | list) else c.cast(item)
        )

    return nested(data)


rule("new_tensor")(lambda c, x, data: _tensor(c, data))


@rule("arange")
def _arange(c: Call, start: Any = 0, end: Any = None, step: Any = 1) -> Any:
    bounds = [c.number(n) for n in ((0, start, step) if end is None else (start, end, step))]
    whole = all(n.element == dt.INT64 if isinstance(n, Traced) else n == int(n) for n in bounds)
    return ops.arange(*(c.cast(n, dt.INT64 if whole else dt.FLOAT64) for n in bounds))


@rule("linspace")
def _linspace(c: Call, start: Any, end: Any, steps: Any) -> Any:
    start, end, steps = c.cast(start, dt.FLOAT64), c.cast(end, dt.FLOAT64), c.cast(steps, dt.INT64)
    gaps = ops.astype(ops.maximum(steps - 1, 1), np.float64)
    return start + ops.astype(ops.arange(steps), np.float64) * ((end - start) / gaps)


@rule("eye")
def _eye(c: Call, n: Any, m: Any = None) -> Any:
    return ops.eye(c.number(n), c.number(m), dtype=np.dtype(c.dtype))


@rule("triu tril")
def _triangle(c: Call, x: Traced, diagonal: Any = 0) -> Any:
    rows, columns = ops.arange(c.size(x, -2))[:, None] + diagonal, ops.arange(c.size(x, -1))
    return ops.where(columns >= rows if c.name.base == "triu" else columns <= rows, x, c.cast(0))


@rule("one_hot")
def _one_hot(c: Call, x: Traced, num_classes: Any = -1) -> Any:
    if not isinstance(num_classes, Traced) and num_classes == -1:
        num_classes = ops.max(x) + 1
    classes = ops.arange(num_classes)
    return ops.expand_dims(ops.take(classes, strict(c, x, num_classes)), -1) == classes


def strict(c: Call, positions: Traced, size: Any) -> Any:
    """Positions of which a negative one is out of range, as in torch, where it would wrap."""
    if positions.constant is not None:
        return positions
    positions = c.cast(positions, dt.INT64)
    return ops.where(positions < 0, positions - size, positions)


@rule("noise_like", whole=True)
def _noise(c: Call, like: Traced, kind: str, key: int, is_seeded: bool) -> Any:
    if is_seeded and c.b.nested:
        raise Refused("a seeded generator cannot be carried through a loop or a branch")
    made = np.int64(key) if is_seeded else prim(randomness.FRESH, np.int64(key >> 32))
    return getattr(randomness, kind)(made, tuple(c.b.sizes(like)), c.dtype)
