"""A greedy decoder with multi-head attention, which stops on a token or after a limit."""

import numpy as np

import relayish as ry
from relayish import Cons, Nil, ops, prelude

WORDS, SOURCE, MEMORY, EMBEDDING, HIDDEN, HEADS, WIDTH = 17, 6, 10, 7, 13, 2, 4
START, STOP = 0, 1
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


@ry.function
def attend(query, keys, values):
    """`query` is [heads, width]; `keys` and `values` are [source, heads, width]."""
    scores = ops.sum(keys * query, axis=2) / WIDTH**0.5
    weights = ops.softmax(scores, axis=0)
    mixed = ops.sum(ops.expand_dims(weights, 2) * values, axis=0)
    return mixed.reshape(HEADS * WIDTH)


@ry.function
def decode(memory, limit, p):
    keys = (memory @ p.key).reshape(len(memory), HEADS, WIDTH)
    values = (memory @ p.value).reshape(len(memory), HEADS, WIDTH)
    h = ops.zeros(HIDDEN, ry.float32)
    token, output = START, Nil()
    while len(output) < limit:
        query = (h @ p.query).reshape(HEADS, WIDTH)
        context = attend(query, keys, values)
        joined = ops.concatenate([p.table[token], context, h])
        h = ops.tanh(joined @ p.step)
        token = ops.argmax(h @ p.readout)
        if token == STOP:
            break
        output = Cons(token, output)
    return prelude.reverse(output)


def weights():
    return ry.Record(
        table=normal(WORDS, EMBEDDING),
        query=normal(HIDDEN, HEADS * WIDTH),
        key=normal(MEMORY, HEADS * WIDTH),
        value=normal(MEMORY, HEADS * WIDTH),
        step=normal(EMBEDDING + HEADS * WIDTH + HIDDEN, HIDDEN),
        readout=normal(HIDDEN, WORDS),
    )


def main():
    run = ry.compile(decode, params={"p": weights()})
    memory = normal(SOURCE, MEMORY)
    print("tokens:", np.asarray(run(memory, 8)))


if __name__ == "__main__":
    main()
