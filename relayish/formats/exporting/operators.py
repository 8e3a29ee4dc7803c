"""The primitive operators, in terms of the operations that a target has rules for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from relayish.formats.exporting import lists
from relayish.formats.exporting.graph import Size, Spec, Tensor
from relayish.formats.exporting.tensors import Cut, Tensors, known, with_size
from relayish.formats.exporting.values import Seq, Value
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ops.indexing import keyed
from relayish.ops.record import REGISTRY, Family, normal_axes
from relayish.ops.view import permutation

_LOGICAL = {
    "maximum": "logical_or", "minimum": "logical_and", "not_equal": "logical_xor",
    "bitwise_or": "logical_or", "bitwise_and": "logical_and", "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}  # fmt: skip
_RULES: dict[str, Callable[..., Value]] = {}


def spec_of(type_: ty.Type) -> Spec:
    assert isinstance(type_, ty.TensorType), type_
    return Spec(type_.element, tuple(size.value for size in type_.shape))


def operate(g: Tensors, expr: ir.Prim, args: list[Value], result: ty.Type) -> Value:
    if expr.op in _RULES:
        return _RULES[expr.op](g, expr.op, result, *args, **expr.attrs)
    if REGISTRY[expr.op].family is not Family.ELEMENTWISE:
        raise g.refuse(f"the operator `{expr.op}`")
    return g.each(_LOGICAL.get(expr.op, expr.op) if args[-1].dtype == dt.BOOL else expr.op, *args)


def _rule(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


@_rule("astype")
def _astype(g: Tensors, op: str, result: ty.Type, x: Tensor, dtype: ty.DType) -> Value:
    return g.cast(x, dtype.name)


@_rule("show")
def _show(g: Tensors, op: str, result: ty.Type, values: Value, **attrs: Any) -> Value:
    return ()


@_rule("shape")
def _shape(g: Tensors, op: str, result: ty.Type, x: Tensor) -> Value:
    return tuple(g.cast(size, dt.INT64) for size in g.sizes(x))


@_rule("len")
def _len(g: Tensors, op: str, result: ty.Type, seq: Seq) -> Value:
    return g.cast(lists.length(g, seq), dt.INT64)


@_rule("reshape", "broadcast_to")
def _reshape(g: Tensors, op: str, result: ty.Type, x: Tensor, shape: Value) -> Value:
    given = shape if isinstance(shape, tuple) else (shape,)
    pairs = zip(spec_of(result).shape, given, strict=True)
    sizes = [g.cast(size, g.target.counter) if n is None else n for n, size in pairs]
    return g.reshape(x, sizes) if op == "reshape" else g.broadcast_to(x, sizes)


@_rule("transpose")
def _transpose(g: Tensors, op: str, result: ty.Type, x: Tensor, **attrs: Any) -> Value:
    return g.transpose(x, permutation(op, x.rank, attrs))


@_rule("split")
def _split(
    g: Tensors, op: str, result: ty.Type, x: Tensor, indices_or_sections: int, axis: int
) -> Value:
    return tuple(g.split(x, indices_or_sections, axis % x.rank))


@_rule("getitem")
def _getitem(g: Tensors, op: str, result: ty.Type, x: Value, *operands: Tensor, index: Any) -> Any:
    if isinstance(x, Seq):
        return lists.item(g, x, operands[0])
    key = keyed(index, operands, x.rank)
    for axis, item in reversed(list(enumerate(k for k in key if k is not None))):
        if isinstance(item, Tensor):
            x = g.take(x, item, axis)
    left = [item for item in key if not isinstance(item, Tensor)]
    cuts: list[Cut] = []
    for axis, item in enumerate(k for k in left if k is not None):
        start, stop = item.start, item.stop
        if item.step < 0:
            # Position p of an axis is position -1 - p of its mirror image.
            x = g.flip(x, axis)
            start, stop = (end and g.each("subtract", -1, end) for end in (start, stop))
        cuts.append((start, stop, abs(item.step)))
    return g.expand(g.slice(x, cuts), *(axis for axis, item in enumerate(left) if item is None))


@_rule("sliding_window_view")
def _windows(g: Tensors, op: str, result: ty.Type, x: Tensor, window_shape: int, axis: int) -> Any:
    axis %= x.rank
    # Reading at least one window makes an axis that is too short fail.
    count = g.counted("maximum", g.counted("subtract", g.size(x, axis), window_shape - 1), 1)
    at = g.each("add", g.expand(g.arange(0, count), 1), g.arange(0, window_shape))
    return g.move(g.take(x, at, axis, wraps=False), axis + 1, -1)


@_rule("arange")
def _arange(g: Tensors, op: str, result: ty.Type, *bounds: Tensor) -> Value:
    return g.apply(op, spec_of(result), *bounds)


@_rule("unstack")
def _unstack(g: Tensors, op: str, result: ty.Type, x: Value, axis: int, reverse: bool) -> Value:
    if isinstance(x, Seq):
        return lists.reverse(g, x) if reverse else x
    return lists.unstacked(g, g.move(x, axis, 0), reverse)


@_rule("stack")
def _stack(g: Tensors, op: str, result: ty.TensorType, seq: Seq, axis: int) -> Value:
    return lists.stacked(g, seq, ty.tensor(result.shape[1:], result.dtype))


@_rule("concatenate")
def _concatenate(g: Tensors, op: str, result: ty.TensorType, parts: Value, axis: int) -> Value:
    axis %= result.rank
    if isinstance(parts, tuple) or (parts.front and not parts.table):
        return g.concatenate(parts if isinstance(parts, tuple) else parts.front, axis)
    rows = g.move(lists.stacked(g, parts, result), 0, axis)
    sizes = g.sizes(rows)
    sizes[axis : axis + 2] = [g.counted("multiply", sizes[axis], sizes[axis + 1])]
    return g.reshape(rows, sizes)


@_rule("take")
def _take(g: Tensors, op: str, result: ty.Type, x: Tensor, at: Tensor, axis: int) -> Value:
    return g.take(x, at, axis % x.rank)


def _stretched(g: Tensors, x: Tensor, sizes: list[Size]) -> Tensor:
    fits = x.rank == len(sizes) and all(
        n != 1 or known(size) == 1 for n, size in zip(x.shape, sizes, strict=True)
    )
    return x if fits else g.broadcast_to(x, sizes)


@_rule("take_along_axis", "put_along_axis")
def _along(
    g: Tensors, op: str, result: ty.Type, x: Tensor, at: Tensor, *values: Tensor, **attrs: Any
) -> Value:
    axis = attrs["axis"] = attrs["axis"] % x.rank
    sizes = g.sizes(x)
    sizes[axis] = g.size(at, axis)
    at, *new = (_stretched(g, part, sizes) for part in (at, *values))
    return g.apply(op, x.spec if new else Spec(x.dtype, at.shape), x, at, *new, **attrs)


@_rule("scatter")
def _scatter(
    g: Tensors, op: str, result: ty.Type, x: Tensor, at: Tensor, new: Tensor, axis: int, mode: str
) -> Value:
    axis, sizes = axis % x.rank, g.sizes(x)
    before, after = sizes[:axis], sizes[axis + 1 :]
    new = _stretched(g, new, [*before, *g.sizes(at), *after])
    if at.rank > 1:
        at = g.reshape(at, [-1])
        new = g.reshape(new, [*before, g.size(at, 0), *after])
    elif not at.rank:
        at, new = g.expand(at, 0), g.expand(new, axis)
    return g.apply(op, x.spec, x, at, new, axis=axis, mode=mode)


@_rule("matmul")
def _matmul(g: Tensors, op: str, result: ty.Type, a: Tensor, b: Tensor) -> Value:
    return g.matmul(a, b)


@_rule("sum", "prod", "max", "min", "any", "all")
def _reduce(
    g: Tensors, op: str, result: ty.TensorType, x: Tensor, axis: Any, keepdims: bool
) -> Value:
    op = {"max": "any", "min": "all"}.get(op, op) if result.element == dt.BOOL else op
    return g.reduce(op, g.cast(x, result.element), normal_axes(axis, x.rank), keepdims)


@_rule("argmax", "argmin")
def _position(g: Tensors, op: str, result: ty.Type, x: Tensor, axis: Any, keepdims: bool) -> Value:
    kept = normal_axes(axis, x.rank) if keepdims else ()
    x = g.cast(x, dt.INT32) if x.dtype == dt.BOOL else x
    x, axis = (g.reshape(x, [-1]), 0) if axis is None else (x, axis % x.rank)
    found = g.apply(op, Spec(dt.INT64, with_size(x.shape, axis)), x, axis=axis, keepdims=False)
    return g.expand(found, *kept)


@_rule("cumsum")
def _cumsum(g: Tensors, op: str, result: ty.TensorType, x: Tensor, axis: int) -> Value:
    x = g.cast(x, result.element)
    return g.apply(op, x.spec, x, axis=axis % x.rank)


@_rule("fourier_passes", "fresh_key")
def _own(g: Tensors, op: str, result: ty.Type, *operands: Tensor) -> Value:
    """By the target's rule, and never shared."""
    if op not in g.target.rules:
        raise g.refuse("random numbers that differ from call to call")
    return g.target.rules[op](g, spec_of(result), *operands)


@_rule("argsort")
def _argsort(g: Tensors, op: str, result: ty.Type, x: Tensor, axis: int, descending: bool) -> Value:
    x = g.cast(x, dt.INT32) if x.dtype == dt.BOOL else x
    return _top_k(g, op, result, x, g.size(x, axis % x.rank), axis, descending)


@_rule("top_k_indices")
def _top_k(
    g: Tensors, op: str, result: ty.Type, x: Tensor, k: Size, axis: int, largest: bool
) -> Value:
    axis, k = axis % x.rank, g.cast(k, g.target.counter)
    spec = Spec(dt.INT64, with_size(x.shape, axis, known(k)))
    return g.apply("top_k_indices", spec, x, k, axis=axis, largest=largest)
