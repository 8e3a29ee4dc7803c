"""JAX, forward and backward: one `jit` of `value_and_grad` of a model of `on_jax`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from . import Job, choose, on_jax
from .numerics import map_leaves

_NAMES = ("lstm", "gru", "bilstm", "layernorm_lstm", "mlp", "mamba", "min_gru", "mlstm")
MODELS = {name: on_jax.MODELS[name] for name in _NAMES}
version = on_jax.version


def load(job: Job, threads: int, cache: str | None) -> tuple[Callable[..., Any], list[Any]]:
    on_jax.configure(cache)
    model = choose(MODELS, job)
    # As a list, since JAX would sort a dict's keys. They are on the device before any timing.
    leaves: list[Any] = []
    map_leaves(lambda array: leaves.append(jax.device_put(array)), job["weights"])

    def loss(leaves: list[Any], *args: Any) -> Any:
        supply = iter(leaves)
        (output,) = model(map_leaves(lambda _: next(supply), job["weights"]), job["options"], *args)
        return (output * output).sum()

    step = jax.jit(jax.value_and_grad(loss))

    def call(*args: Any) -> tuple[np.ndarray, ...]:
        value, gradient = step(leaves, *args)
        return np.asarray(value), *[np.asarray(part) for part in gradient]

    return call, job["examples"]
