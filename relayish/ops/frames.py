"""Operators for an input that only its rank shows to be a sequence of frames. None is in `ops`.

`rank` is that of one frame: a tensor with more axes is a sequence, and any other value is the same
for every frame. Each operator expands to a plain one, or to nothing, once types are known.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish.ir import types as ty
from relayish.ir.lists import element_of
from relayish.ops.create import stack
from relayish.ops.indexing import check_positions
from relayish.ops.record import REGISTRY, Context, Family, define, integer, is_int, shaped


def _joined_rule(c: Context) -> ty.Type:
    item = element_of(given := c.type(0))
    if item is not None and isinstance(c.type(item), ty.TensorType):
        return REGISTRY["stack"].rule(c)
    return given


def _joined(x: Any, axis: int, result: ty.Type) -> Any:
    if isinstance(result, ty.TensorType) and not isinstance(x, np.ndarray | np.generic):
        return REGISTRY["stack"].evaluate(x, axis, result)
    return x


# A list of tensors as one tensor; any other value as it is.
define(
    "join_frames", Family.STRUCTURE, _joined_rule, _joined,
    attrs={"axis": lambda axis: is_int(axis) and axis == 0}, sees_type=True,
    expand=lambda x, types, axis, result: (
        stack(x) if element_of(types[0]) and isinstance(result, ty.TensorType) else x
    ),
)  # fmt: skip


def _is_sequence(type_: ty.Type, rank: int) -> bool:
    return isinstance(type_, ty.TensorType) and type_.rank > rank


def _has_frames(x: Any, rank: int) -> bool:
    return isinstance(x, np.ndarray) and x.ndim > rank


def _frame_rule(c: Context) -> ty.Type:
    integer(c, 1, "a frame's number")
    if not isinstance(given := c.type(0), ty.TensorType):
        return given
    x = c.tensor(0)
    return shaped(x.shape[1:], x.dtype) if _is_sequence(x, c.attrs["rank"]) else x


def _frame(x: Any, number: Any, rank: int) -> Any:
    if not _has_frames(x, rank):
        return x
    check_positions(number, len(x))
    return x[number]


def _count_rule(c: Context) -> ty.Type:
    _frame_rule(c)
    return ty.INT


define(
    "frame_at", Family.STRUCTURE, _frame_rule, _frame, arity=2, attrs={"rank": is_int}, fails=True,
    expand=lambda x, number, types, rank: x[number] if _is_sequence(types[0], rank) else x,
)  # fmt: skip
# The number of frames, or for a value that serves them all the second operand.
define(
    "frame_count", Family.STRUCTURE, _count_rule,
    lambda x, count, rank: np.int64(len(x) if _has_frames(x, rank) else count),
    arity=2, attrs={"rank": is_int},
    expand=lambda x, count, types, rank: x.shape[0] if _is_sequence(types[0], rank) else count,
)  # fmt: skip
