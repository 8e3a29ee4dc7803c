"""Random numbers from keys, with JAX's signatures. They work inside a model and outside."""

from relayish.ops.randomness import (
    bernoulli,
    categorical,
    gumbel,
    key,
    normal,
    randint,
    split,
    uniform,
)

__all__ = ["bernoulli", "categorical", "gumbel", "key", "normal", "randint", "split", "uniform"]
