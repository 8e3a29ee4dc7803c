"""An LSTM as a recursive function, with a linear read-out of each step."""

import numpy as np

import relayish as ry
from relayish import Cons, Nil, ops, prelude

STEPS, BATCH, INPUT, HIDDEN, OUTPUT = 7, 3, 10, 16, 5
rng = np.random.default_rng(0)


def normal(*shape):
    return 0.3 * rng.standard_normal(shape, np.float32)


@ry.function
def cell(x, h, c, w, u, b):
    i, f, g, o = ops.split(x @ w + h @ u + b, 4, axis=-1)
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    h = ops.sigmoid(o) * ops.tanh(c)
    return h, c


@ry.function
def lstm(xs, h, c, w, u, b):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            h, c = cell(x, h, c, w, u, b)
            return Cons(h, lstm(rest, h, c, w, u, b))


@ry.function
def tagger(xs, w, u, b, readout):
    h = ops.zeros((BATCH, HIDDEN))
    c = ops.zeros((BATCH, HIDDEN))
    hs = lstm(xs, h, c, w, u, b)
    return prelude.map(lambda h: h @ readout, hs)


def main():
    params = {
        "w": normal(INPUT, 4 * HIDDEN),
        "u": normal(HIDDEN, 4 * HIDDEN),
        "b": normal(4 * HIDDEN),
        "readout": normal(HIDDEN, OUTPUT),
    }
    xs = normal(STEPS, BATCH, INPUT)
    run = ry.compile(tagger, params=params)
    print("scores:", np.asarray(run(xs)).shape)


if __name__ == "__main__":
    main()
