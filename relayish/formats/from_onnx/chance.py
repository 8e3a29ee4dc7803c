"""The random operators, on `ry.random`."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_onnx.file import HELD, NARROW
from relayish.formats.from_onnx.node import Narrowed, Node, converts
from relayish.formats.importing import Traced
from relayish.formats.importing.chance import key_for
from relayish.formats.importing.narrow import narrowed
from relayish.ir import dtypes as dt
from relayish.ops import randomness


def key_of(n: Node, seed: float | None) -> Any:
    return key_for(n.b, None if seed is None else int(np.float64(seed).view(np.int64)))


def _as(n: Node, drawn: Any, dtype: int | None) -> Narrowed:
    """By default in the dtype of the first input."""
    narrow = n.narrow(0) if dtype is None else NARROW.get(dtype)
    value = n.cast(drawn, n.inputs[0].element if dtype is None else HELD[dtype])
    return Narrowed(narrowed(value, narrow) if narrow else value, narrow)


def _layout(
    n: Node, like: Traced | None, shape: list[int] | None, dtype: int | None
) -> tuple[Any, Any]:
    wanted = like.element if like is not None and dtype is None else HELD[dtype or 1]
    if not dt.of(wanted).is_float:
        raise n.invalid(f"`{n.op}` gives floats, not {wanted}")
    return tuple(shape or () if like is None else n.b.sizes(like)), wanted


@converts("RandomNormal", "RandomNormalLike")
def _normal(
    n: Node, like: Traced | None = None, *, dtype: int | None = None, mean: float = 0.0,
    scale: float = 1.0, seed: float | None = None, shape: list[int] | None = None,
) -> Any:  # fmt: skip
    drawn = randomness.normal(key_of(n, seed), *_layout(n, like, shape, dtype))
    drawn = drawn if (mean, scale) == (0, 1) else drawn * scale + mean
    return _as(n, drawn, dtype or (1 if like is None else None))


@converts("RandomUniform", "RandomUniformLike")
def _uniform(
    n: Node, like: Traced | None = None, *, dtype: int | None = None, high: float = 1.0,
    low: float = 0.0, seed: float | None = None, shape: list[int] | None = None,
) -> Any:  # fmt: skip
    drawn = randomness.uniform(key_of(n, seed), *_layout(n, like, shape, dtype), low, high)
    return _as(n, drawn, dtype or (1 if like is None else None))


@converts("Bernoulli")
def _bernoulli(n: Node, p: Traced, *, dtype: int | None = None, seed: float | None = None) -> Any:
    return _as(n, randomness.uniform(key_of(n, seed), tuple(n.b.sizes(p)), p.element) < p, dtype)


@converts("Multinomial")
def _multinomial(
    n: Node, logits: Traced, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Any:
    if logits.rank != 2:
        raise n.b.error("rank-mismatch", f"the scores are [batch, classes], not {logits.type}")
    batch, classes = n.b.sizes(logits)
    noise = randomness.gumbel(key_of(n, seed), (batch, sample_size, classes), logits.element)
    return _as(n, ops.argmax(logits[:, None] + noise, -1), dtype)


@converts("Dropout")
def _dropout(
    n: Node, x: Traced, ratio: Any = None, training_mode: Traced | None = None, *,
    seed: int | None = None,
) -> Any:  # fmt: skip
    sizes = tuple(n.b.sizes(x))

    def idle() -> list[Any]:
        return [x, ops.full(sizes, True)]

    def training() -> list[Any]:
        rate = n.cast(0.5 if ratio is None else n.scalar(ratio), x.element)
        kept = randomness.uniform(key_of(n, seed), sizes, x.element) >= rate
        return [ops.where(kept, x / (1 - rate), 0), kept]

    return idle() if training_mode is None else n.b.branch(n.scalar(training_mode), training, idle)
