"""A user's file for the tests of the prompt and the command line. They refer to lines by text."""

import numpy as np

import relayish as ry
from relayish import Cons, Nil, Tensor, ops

W = np.float32([[0.5, -1.0], [2.0, 0.25]])


@ry.function
def cell(x, h):
    mixed = x @ W + h
    same = mixed
    return ops.tanh(same)


@ry.function
def rnn(xs, h):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            h = cell(x, h)
            return Cons(h, rnn(rest, h))


@ry.function
def logs(xs):
    total = 0.0
    for x in xs:
        shifted = x - 1.0
        total = total + ops.sum(ops.log(shifted))
    return total


@ry.function
def lookup(table: Tensor[3, 2], i: int):
    row = table[i]
    return row * 2.0


@ry.function
def twice(table, i):
    return lookup(table, i) + lookup(table, i + 1), i


if __name__ == "__main__":
    raise SystemExit("a model's file is loaded as a module")
