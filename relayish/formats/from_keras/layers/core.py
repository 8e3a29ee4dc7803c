"""Dense layers, embeddings, masks, and the layers that do nothing outside training."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from relayish import ops
from relayish.formats.from_keras.description import mapped
from relayish.formats.from_keras.layers.activations import activate
from relayish.formats.from_keras.rules import Call, Options, ranked, rule, with_bias
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt

_NOISE = (
    "Dropout",
    "GaussianNoise",
    "GaussianDropout",
    "AlphaDropout",
    *ranked("SpatialDropout{}"),
)


@rule(*_NOISE, "ActivityRegularization", "Layer", masks="keep")
@rule("Identity", masks="keep in 3")
def _unchanged(call: Call, x: Any, *, data_format: Any = None) -> Any:
    return x


@rule("InputLayer", masks="keep")
def _input(call: Call, x: Any) -> Any:
    """That of an inner model, which converts what it is given."""
    wanted = call.layer.policy
    converts = wanted in (dt.FLOAT32, dt.FLOAT64, dt.INT32, dt.INT64) and x.element != wanted
    return ops.astype(x, wanted) if converts else x


@rule("Dense", slots=with_bias("kernel"), masks="keep")
def _dense(call: Call, x: Any, *, units: int, activation: Any = None, use_bias: bool = True) -> Any:
    kernel = call.constant("kernel", call.array("kernel", None, units).T)
    y = ops.dense(call.floats(x), kernel, call.weight("bias", units))
    return activate(call, y, activation=activation)


def _einsum_slots(options: Options) -> Sequence[str]:
    return ["kernel", "bias"] if options.get("bias_axes") else ["kernel"]


@rule("EinsumDense", slots=_einsum_slots)
def _einsum_dense(
    call: Call, x: Any, *, equation: str, output_shape: Any, activation: Any = None,
    bias_axes: Any = None,
) -> Any:  # fmt: skip
    """One batched product: the letters of all three terms are its batch."""
    operands, result = equation.replace(" ", "").split("->")
    left, right = operands.split(",")
    elided = "".join(chr(0x100 + i) for i in range(x.rank - len(left.replace("...", ""))))
    left, result = left.replace("...", elided), result.replace("...", elided)
    kernel = call.array("kernel", *[None] * len(right))
    sizes = dict(zip(left, call.b.sizes(x), strict=True))
    sizes |= dict(zip(right, kernel.shape, strict=True))
    shared = [a for a in left if a in right and a in result]
    inner = [a for a in left if a in right and a not in result]
    rows = [a for a in left if a not in right]
    columns = [a for a in right if a not in left]

    def count(letters: Sequence[str]) -> int:
        return math.prod(sizes[a] for a in letters)

    matrices = kernel.transpose([right.index(a) for a in shared + inner + columns])
    matrices = matrices.reshape(*(sizes[a] for a in shared), count(inner), count(columns))
    y = ops.transpose(call.floats(x), [left.index(a) for a in rows + shared + inner])
    y = ops.reshape(y, [*(sizes[a] for a in rows + shared), 1, count(inner)])
    made = rows + shared + columns
    y = ops.reshape(y @ call.constant("kernel", matrices), [sizes[a] for a in made])
    if unused := tuple(i for i, a in enumerate(made) if a not in result):
        y, made = ops.sum(y, unused), [a for a in made if a in result]
    y = ops.transpose(y, [made.index(a) for a in result])
    if bias_axes:
        shape = [sizes[a] if a in bias_axes else 1 for a in result]
        y = y + call.constant("bias", call.array("bias").reshape(shape))
    return activate(call, y, activation=activation)


@rule("Embedding", slots=lambda _: ["embeddings"], masks="own")
def _embedding(
    call: Call, x: Any, *, input_dim: int, output_dim: int, mask_zero: bool = False
) -> Any:
    ids = x if x.element.is_int else ops.astype(x, dt.INT32)
    y = ops.take(call.weight("embeddings", input_dim, output_dim), ids, axis=0)
    return call.masked(y, ops.not_equal(x, 0) if mask_zero else None)


@rule("Masking", masks="own")
def _masking(call: Call, x: Any, *, mask_value: float = 0) -> Any:
    mask = call.b.value(ops.any(ops.not_equal(call.floats(x), mask_value), -1))
    return call.masked(ops.where(ops.expand_dims(mask, -1), x, 0), mask)


@rule("Rescaling", masks="keep in 3")
def _rescaling(call: Call, x: Any, *, scale: Any, offset: Any = 0) -> Any:
    return call.floats(x) * call.constant("scale", scale) + call.constant("offset", offset)


@rule("TimeDistributed", masks="own")
def _time_distributed(call: Call, x: Any, mask: Any = None) -> Any:
    """The steps join the batch, unless the inner layer works on the last axis alone."""
    (inner,), b = call.layer.parts, call.b
    mask = call.mask(x, mask)
    kept = mask if call.hands_masks_on else None
    if inner.kind in ("Dense", "Dropout"):
        return call.masked(call.apply(inner, x), kept)
    batch, steps = b.sizes(x if isinstance(x, Traced) else x[0])[:2]

    def joined(value: Traced) -> Any:
        return ops.reshape(value, [batch * steps, *b.sizes(value)[2:]])

    def parted(value: Traced) -> Any:
        return ops.reshape(value, [batch, steps, *b.sizes(value)[1:]])

    def result(y: Any) -> Any:
        own = call.mask(y) if call.version == 2 else None
        if own is not None:
            return call.masked(parted(y), parted(own))
        beyond = () if mask is None or call.version == 3 else tuple(range(2, mask.rank))
        return call.masked(parted(y), ops.any(mask, beyond) if beyond else kept)

    within = joined(mask) if mask is not None and mask.rank > 2 else None
    return mapped(result, call.apply(inner, mapped(lambda v: call.masked(joined(v), within), x)))
