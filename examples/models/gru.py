"""A two-layer GRU language model as a `for` loop, with each layer's weights in a record."""

import numpy as np

import relayish as ry
from relayish import Cons, Nil, ops, prelude

WORDS, EMBEDDING, FIRST, SECOND = 20, 8, 12, 14
rng = np.random.default_rng(0)


def normal(*shape):
    return 0.3 * rng.standard_normal(shape, np.float32)


@ry.function
def cell(x, h, layer):
    xr, xz, xn = ops.split(ops.dense(x, layer.w, layer.b), 3)
    hr, hz, hn = ops.split(ops.dense(h, layer.u), 3)
    reset = ops.sigmoid(xr + hr)
    keep = ops.sigmoid(xz + hz)
    new = ops.tanh(xn + reset * hn)
    return (1 - keep) * new + keep * h


@ry.function
def predict(tokens, table, lower, upper, readout):
    """The likeliest next word after each token."""
    state = ops.zeros(FIRST), ops.zeros(SECOND)
    guesses = Nil()
    for token in tokens:
        below, above = state
        below = cell(table[token], below, lower)
        above = cell(below, above, upper)
        state = below, above
        guesses = Cons(ops.argmax(readout @ above), guesses)
    return prelude.reverse(guesses)


def main():
    table = normal(WORDS, EMBEDDING)
    lower = {
        "w": normal(3 * FIRST, EMBEDDING),
        "u": normal(3 * FIRST, FIRST),
        "b": normal(3 * FIRST),
    }
    upper = {
        "w": normal(3 * SECOND, FIRST),
        "u": normal(3 * SECOND, SECOND),
        "b": normal(3 * SECOND),
    }
    readout = normal(WORDS, SECOND)
    tokens = np.array([4, 11, 2, 7], np.int64)
    run = ry.compile(predict)
    print("next words:", np.asarray(run(tokens, table, lower, upper, readout)))


if __name__ == "__main__":
    main()
