"""The `layers` and `threads` suites: one LSTM layer, as a user would write it, and softmax."""

# A DSL function's types are inferred, so it carries no Python annotations.
# mypy: allow-untyped-defs, allow-untyped-calls

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import relayish as ry
from relayish import ops, workloads
from relayish.bench.recursion import lstm
from relayish.workloads.workload import Seeded, Workload, checked

# Steps, batch, input, hidden.
LSTM_SIZES = (
    (43, 1, 256, 64),
    (100, 1, 128, 128),
    (26, 1, 300, 512),
    (1000, 1, 16, 16),
    (1, 1, 128, 128),
    (43, 16, 256, 64),
    (50, 32, 256, 256),
    # No multiple of any vector width.
    (43, 1, 123, 77),
    (43, 13, 123, 77),
)
LARGE_SIZES = ((50, 32, 256, 256), (26, 1, 300, 512))
SMALL_SIZES = ((43, 1, 256, 64), (1000, 1, 16, 16), (1, 1, 128, 128))
SOFTMAX_SIZES = ((128, 1000), (4096, 37))


@ry.function
def softmax(x):
    return ops.softmax(x, axis=-1)


def recursive_lstm(steps: int, batch: int, input: int, hidden: int, seed: int = 0) -> Workload:
    random, bound = Seeded(seed), hidden**-0.5
    params = {
        "w": random.uniform((input, 4 * hidden), bound),
        "u": random.uniform((hidden, 4 * hidden), bound),
        "b": random.uniform((4 * hidden,), bound),
    }
    xs = random.normal(steps, batch, input)
    h, c = 0.5 * random.normal(2, batch, hidden)
    sizes = {"steps": steps, "batch": batch, "input": input, "hidden": hidden}
    return replace(checked(lstm, params, (xs, h, c), sizes=sizes), name="recursive_lstm")


def row_softmax(rows: int, columns: int, seed: int = 0) -> Workload:
    inputs = (Seeded(seed).normal(rows, columns),)
    return checked(softmax, {}, inputs, sizes={"rows": rows, "columns": columns})


def layers(seed: int = 0) -> Iterator[Workload]:
    yield from (recursive_lstm(*sizes, seed) for sizes in LSTM_SIZES)
    yield from (row_softmax(*sizes, seed) for sizes in SOFTMAX_SIZES)


def threads(seed: int = 0) -> Iterator[Workload]:
    """Work that more threads should speed up, and then work that they must not slow down."""
    yield from (recursive_lstm(*sizes, seed) for sizes in LARGE_SIZES)
    yield workloads.bilstm(seed=seed)
    yield from (recursive_lstm(*sizes, seed) for sizes in SMALL_SIZES)
