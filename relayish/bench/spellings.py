"""The `spellings` suite: an LSTM written in many ways, a list of layers, and an invented cell.

Every spelling takes the same inputs and gives the same outputs, so they are timed as one case.
"""

# A DSL function's types are inferred, so it carries no Python annotations.
# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import relayish as ry
from relayish import Cons, Nil, nn, ops, prelude
from relayish.bench import cases, suite, training
from relayish.bench.peers.numerics import as_cell
from relayish.workloads.workload import Seeded, Workload, checked

# Steps, batch, input, hidden.
SIZES = ((43, 1, 256, 64), (100, 1, 128, 128), (43, 16, 256, 64))


@ry.function
def update(gates, c):
    i, f, g, o = gates
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o) * ops.tanh(c), c


@ry.function
def concatenated(xs, h, c, wu, b):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            h, c = update(ops.split(ops.concatenate([x, h], axis=-1) @ wu + b, 4, axis=-1), c)
            return Cons(h, concatenated(rest, h, c, wu, b))


@ry.function
def four_gates(xs, h, c, w, u, b):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            i = ops.sigmoid(x @ w[0] + h @ u[0] + b[0])
            f = ops.sigmoid(x @ w[1] + h @ u[1] + b[1])
            g = ops.tanh(x @ w[2] + h @ u[2] + b[2])
            o = ops.sigmoid(x @ w[3] + h @ u[3] + b[3])
            c = f * c + i * g
            h = o * ops.tanh(c)
            return Cons(h, four_gates(rest, h, c, w, u, b))


@ry.function
def for_loop(xs, h, c, w, u, b):
    ys = Nil()
    for x in xs:
        h, c = update(ops.split(x @ w + h @ u + b, 4, axis=-1), c)
        ys = Cons(h, ys)
    return prelude.reverse(ys)


@ry.function
def fold(xs, h, c, w, u, b):
    def step(carry, x):
        h, c, ys = carry
        h, c = update(ops.split(x @ w + h @ u + b, 4, axis=-1), c)
        return h, c, Cons(h, ys)

    return prelude.reverse(prelude.foldl(step, (h, c, Nil()), xs)[2])


@ry.function
def weights_in_state(xs, h, c, w, u, b):
    def step(carry, x):
        h, c, ys, (w, u, b) = carry
        h, c = update(ops.split(x @ w + h @ u + b, 4, axis=-1), c)
        return h, c, Cons(h, ys), (w, u, b)

    return prelude.reverse(prelude.foldl(step, (h, c, Nil(), (w, u, b)), xs)[2])


@ry.function
def weights_first(xs, h, c, w, u, b, *, form):
    """Each state is a column, or with one example a vector, as in most papers."""
    ys, h, c = [], h.T, c.T
    if form != "columns":
        h, c = h[:, 0], c[:, 0]
    for x in xs:
        if form == "columns":
            gates = w @ x.T + u @ h + b[:, None]
        else:
            gates = w.T @ x[0] + u.T @ h + b if form == "transposed" else w @ x[0] + u @ h + b
        h, c = update(ops.split(gates, 4), c)
        ys.append(h.T if form == "columns" else h[None])
    return ys


@ry.function
def einsum(xs, h, c, w, u, b):
    ys = []
    for x in xs:
        gates = ops.einsum("gi,bi->bg", w, x) + ops.einsum("gh,bh->bg", u, h) + b
        h, c = update(ops.split(gates, 4, axis=-1), c)
        ys.append(h)
    return ys


@ry.function
def layered(xs, layers):
    for layer in layers:
        xs = ops.stack(for_loop(xs, layer["h"], layer["h"], layer["w"], layer["u"], layer["b"]))
    return xs


@ry.function
def library(xs, h, c, w):
    return nn.lstm(xs, w, (h, c))[0]


@ry.function
def leaky_cell(xs, h, w, u, b, decay):
    """Invented: a softsign candidate, multiplicative mixing, and a learned leak."""
    ys = Nil()
    for x in xs:
        x_z, x_n, x_m = ops.split(x @ w + b, 3, axis=-1)
        h_z, h_n = ops.split(h @ u, 2, axis=-1)
        z, n = ops.sigmoid(x_z + h_z), x_n + ops.tanh(x_m) * h_n
        h = decay * z * h + (1 - z) * n / (1 + ops.abs(n))
        ys = Cons(h, ys)
    return prelude.reverse(ys)


def spelt(steps: int, batch: int, input: int, hidden: int, seed: int = 0) -> cases.Case:
    """The recursive LSTM of the `layers` suite, with the other spellings as its variants."""
    first = suite.recursive_lstm(steps, batch, input, hidden, seed)
    w, u, b = (first.params[name] for name in "wub")
    apart = {k: tuple(map(np.copy, np.split(v, 4, -1))) for k, v in first.params.items()}
    turned = {name: value.T.copy() for name, value in first.params.items()}
    others: dict[str, tuple[Any, dict[str, Any]]] = {
        "concatenate": (concatenated, {"wu": np.concatenate([w, u]), "b": b}),
        "four gates": (four_gates, apart),
        "for": (for_loop, first.params),
        "fold": (fold, first.params),
        "weights in state": (weights_in_state, first.params),
        "einsum": (einsum, turned),
        "nn": (library, {"w": as_cell(first.params)}),
    }
    variants = {
        name: cases.of_workload(checked(f, params, first.inputs))
        for name, (f, params) in others.items()
    }
    forms = {"columns": turned, "vectors": turned, "transposed": first.params}
    for form, params in list(forms.items())[: 3 if batch == 1 else 1]:
        variants[form] = cases.of_workload(
            checked(weights_first, params, first.inputs, options={"form": form})
        )
    return replace(cases.of_workload(first), variants=variants)


def unlike_layers(steps: int = 100, seed: int = 0) -> cases.Case:
    """Three LSTMs of different sizes, in a tuple and in a list."""
    random, sizes = Seeded(seed), (64, 128, 96, 64)
    layers = [
        {**suite.recursive_lstm(1, 1, *pair, seed).params, "h": random.normal(1, pair[1])}
        for pair in itertools.pairwise(sizes)
    ]
    inputs = (random.normal(steps, 1, sizes[0]),)
    first = checked(layered, {"layers": tuple(layers)}, inputs, sizes={"steps": steps})
    variants = {"list": cases.of_workload(checked(layered, {"layers": layers}, inputs))}
    return replace(cases.of_workload(first), variants=variants, peer_job=None)


def invented(steps: int, batch: int, input: int, hidden: int, seed: int = 0) -> Workload:
    random, bound = Seeded(seed), hidden**-0.5
    params = {
        "w": random.uniform((input, 3 * hidden), bound),
        "u": random.uniform((hidden, 2 * hidden), bound),
        "b": random.uniform((3 * hidden,), bound),
        "decay": random.uniform((hidden,), 0.1, centre=0.9),
    }
    inputs = random.normal(steps, batch, input), 0.5 * random.normal(batch, hidden)
    sizes = {"steps": steps, "batch": batch, "input": input, "hidden": hidden}
    return checked(leaky_cell, params, inputs, sizes=sizes)


def spellings(seed: int = 0) -> Iterator[cases.Case]:
    yield from (spelt(*sizes, seed) for sizes in SIZES)
    yield unlike_layers(seed=seed)
    yield from map(training.of_spellings, (spelt(*SIZES[1], seed), unlike_layers(seed=seed)))
    yield from (cases.of_workload(invented(*sizes, seed)) for sizes in SIZES)
