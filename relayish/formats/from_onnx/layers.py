"""Products and normalisations."""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_onnx.node import CONVERTERS, Node, converts
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.nn import composites


@converts("MatMul")
def _matmul(n: Node, x: Traced, y: Traced) -> Any:
    return ops.matmul(*n.b.broadcast(x, y, skip=2))


@converts("Gemm")
def _gemm(
    n: Node, x: Traced, y: Traced, addend: Traced | None = None, *,
    alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Any:  # fmt: skip
    if y.rank != 2 or (x.rank != 2 and n.opset < 29):
        raise n.b.error("rank-mismatch", f"Gemm takes two matrices, not {x.type} and {y.type}")

    def scaled(value: Any, factor: float) -> Any:
        return value if factor == 1 else value * (int(factor) if factor.is_integer() else factor)

    rows = x.mT if transA and x.rank > 1 else x
    product = scaled(ops.dense(rows, y) if transB else rows @ y, alpha)
    if addend is None or beta == 0:
        return product
    return ops.add(*n.b.broadcast(product, scaled(addend, beta)))


def _per_channel(x: Traced, parameter: Any, rank: int = 1) -> Any:
    """A parameter of this rank, lined up with the axes of `x` from the second on."""
    missing = x.rank - 1 - rank
    return parameter[..., *[None] * missing] if missing > 0 else parameter


def _into_convolution(n: Node, scale: Traced, shift: Traced) -> Any:
    """The convolution that feeds this node with both in its weights, or None."""
    feeder = n.feeder()
    if feeder is None or feeder.op not in ("Conv", "ConvTranspose") or scale.rank != 1:
        return None
    x, weight, *rest = feeder.inputs
    bias = rest[0] if rest else None
    if any(v is not None and v.constant is None for v in (weight, bias, scale, shift)):
        return None
    if scale.dims[0] != n.inputs[0].dims[1]:
        return None
    kernels, factors = weight.constant, np.asarray(scale.constant)
    if feeder.op == "Conv":
        factors = factors[:, None]
    else:
        groups = feeder.attributes.get("group", 1)
        factors = np.repeat(factors.reshape(groups, -1), len(kernels) // groups, 0)
    kernels = kernels * factors.reshape(factors.shape + (1,) * (kernels.ndim - 2))
    weight = n.b.constant(kernels, getattr(weight.atom, "name", "weight"))
    bias = shift if bias is None else n.b.value(bias * scale + shift)
    return CONVERTERS[feeder.op](feeder, x, weight, bias, **feeder.attributes)


@converts("BatchNormalization")
def _batch_norm(
    n: Node, x: Traced, gain: Traced, bias: Traced, mean: Traced, variance: Traced, *,
    epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0,
) -> Any:  # fmt: skip
    """Without `spatial`, the parameters have every axis but the batch."""
    gain, bias, mean, variance = (n.cast(v, x.element) for v in (gain, bias, mean, variance))
    running = []
    if training_mode:
        axes = (0, *range(2, x.rank))
        before = mean, variance
        mean, variance = n.b.values((ops.mean(x, axes), ops.var(x, axes)))
        pairs = zip(before, (mean, variance), strict=True)
        running = [old * momentum + new * (1 - momentum) for old, new in pairs]
    elif any(n.proto.output[1:]):
        message = "BatchNormalization with its training outputs needs opset 14 and `training_mode`"
        raise n.b.error("unsupported-operator", message, "export the model in eval mode")
    scale = n.b.value(gain / ops.sqrt(variance + epsilon))
    shift = n.b.value(bias - mean * scale)
    if (folded := _into_convolution(n, scale, shift)) is not None:
        return folded
    rank = 1 if spatial else scale.rank
    return [x * _per_channel(x, scale, rank) + _per_channel(x, shift, rank), *running]


def _trailing(n: Node, x: Traced, axis: int) -> int | tuple[int, ...]:
    axes = tuple(range(n.axis(axis, x.rank) - x.rank, 0))
    return axes if len(axes) > 1 else -1


@converts("LayerNormalization", stash_type=(1, 11))
def _layer_norm(
    n: Node, x: Traced, gain: Traced, bias: Traced | None = None, *,
    axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1,
) -> Any:  # fmt: skip
    """`stash_type` is the dtype of the statistics that come out."""
    axes, stash = _trailing(n, x, axis), dt.FLOAT32 if stash_type == 1 else dt.FLOAT64
    y = composites.layer_norm(x, gain, bias, axis=axes, eps=epsilon)
    statistics = ops.mean(x, axes, True), 1 / ops.sqrt(ops.var(x, axes, True) + epsilon)
    return [y, *(ops.astype(value, np.dtype(stash)) for value in statistics)]


@converts("RMSNormalization", stash_type=(1, 11))
def _rms_norm(
    n: Node, x: Traced, gain: Traced, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    return x / ops.sqrt(ops.mean(x * x, _trailing(n, x, axis), True) + epsilon) * gain


@converts("InstanceNormalization")
def _instance_norm(n: Node, x: Traced, gain: Traced, bias: Traced, *, epsilon: float = 1e-5) -> Any:
    gain, bias = _per_channel(x, gain), _per_channel(x, bias)
    return composites.layer_norm(x, gain, bias, axis=_trailing(n, x, 2), eps=epsilon)


@converts("GroupNormalization", stash_type=(1, 11))
def _group_norm(
    n: Node, x: Traced, gain: Traced, bias: Traced, *,
    num_groups: int, epsilon: float = 1e-5, stash_type: int = 1,
) -> Any:  # fmt: skip
    """Before opset 21 the parameters have one number for each group, not each channel."""
    sizes = n.b.sizes(x)
    y = composites.layer_norm(x.reshape(sizes[0], num_groups, -1), eps=epsilon)
    if n.opset < 21:
        return (y * gain[:, None] + bias[:, None]).reshape(sizes)
    return y.reshape(sizes) * _per_channel(x, gain) + _per_channel(x, bias)


@converts("LpNormalization", p=(1, 2))
def _lp_norm(n: Node, x: Traced, *, axis: int = -1, p: int = 2) -> Any:
    norm = ops.sum(ops.abs(x), axis, True) if p == 1 else ops.sqrt(ops.sum(x * x, axis, True))
    return ops.where(norm == 0, 0, x / norm)


@converts("LRN")
def _lrn(
    n: Node, x: Traced, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)]
    nearby = ops.sum(ops.sliding_window_view(ops.pad(x * x, widths), size, 1), -1)
    return x / (bias + alpha / size * nearby) ** beta


def _subscripts(n: Node, equation: str, operands: tuple[Traced, ...]) -> tuple[list[str], str]:
    """One letter for each axis. An ellipsis becomes digits, which line up from the right."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise n.invalid(f"{equation!r} does not name {len(operands)} operands")
    spare = [
        max(x.rank - len(t) + 3, 0) * ("..." in t) for t, x in zip(terms, operands, strict=True)
    ]
    digits = string.digits[: max(spare)]
    terms = [t.replace("...", digits[len(digits) - k :]) for t, k in zip(terms, spare, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    result = result.replace("...", digits)
    ranks_fit = all(len(t) == x.rank for t, x in zip(terms, operands, strict=True))
    if not ranks_fit or len(set(result) & set("".join(terms))) != len(result):
        raise n.b.error("rank-mismatch", f"{equation!r} does not fit these operands")
    return terms, result


def _arranged(n: Node, x: Any, term: str, wanted: str) -> Traced:
    """Take diagonals, sum what is not wanted, and order the rest."""
    while repeated := next((c for c in term if term.count(c) > 1), None):
        first, second = term.index(repeated), term.rindex(repeated)
        x = ops.moveaxis(ops.moveaxis(x, second, -1), first, -1)
        *outer, _, size = n.b.sizes(n.b.value(x))
        x = ops.take(x.reshape((*outer, size * size)), ops.arange(size) * (size + 1), -1)
        term = term[:first] + term[first + 1 : second] + term[second + 1 :] + repeated
    if summed := tuple(i for i, c in enumerate(term) if c not in wanted):
        x = n.cast(ops.sum(x, summed), n.b.value(x).element)
    kept = [c for c in term if c in wanted]
    order = [kept.index(c) for c in wanted]
    return n.b.value(x if order == sorted(order) else ops.transpose(x, order))


@converts("Einsum")
def _einsum(n: Node, *operands: Traced, equation: str) -> Any:
    """From left to right, each pair as one batched matrix product."""
    terms, result = _subscripts(n, equation, operands)
    x, term = operands[0], terms[0]
    for i, (y, other) in enumerate(zip(operands[1:], terms[1:], strict=True), 2):
        later = set(result).union(*terms[i:])
        shared = [c for c in dict.fromkeys(term) if c in other]
        batch, inner = (
            "".join(c for c in shared if (c in later) == keep) for keep in (True, False)
        )
        rows, columns = (
            "".join(c for c in dict.fromkeys(own) if c in later and c not in shared)
            for own in (term, other)
        )
        x, y = (
            _arranged(n, x, term, batch + rows + inner),
            _arranged(n, y, other, batch + inner + columns),
        )
        left, right, k = n.b.sizes(x), n.b.sizes(y), len(batch)
        heights, widths = left[k : k + len(rows)], right[k + len(inner) :]
        x = n.reshape(x, (*left[:k], math.prod(heights), math.prod(left[k + len(rows) :])))
        y = n.reshape(y, (*right[:k], math.prod(right[k : k + len(inner)]), math.prod(widths)))
        x = n.b.value(_matmul(n, x, y))
        x, term = n.reshape(x, (*n.b.sizes(x)[:k], *heights, *widths)), batch + rows + columns
    return _arranged(n, x, term, result)
