"""Random chains of views, joins, reductions and products at sizes that fill vectors, against NumPy.

Fusion, the choice of kernel and the layout of each result all depend on what stands around them.
"""

import math
import os

import numpy as np
import pytest

import relayish as ry
from relayish import ops
from relayish.backend.kernels import pool
from tests.compare import assert_same

SIZES = (1, 2, 3, 7, 8, 9, 16, 20, 33, 70)
MOST = 40_000  # elements


class Chain:
    """Builds each step twice, on a node and on an array."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        shape = rng.choice(SIZES[:-1], rng.integers(2, 4)).tolist()
        self.x = rng.standard_normal(shape).astype(np.float32)
        self.var = ry.var("x")
        self.values = [(self.var, self.x.astype(np.float64))]
        steps = (self.turn, self.cut, self.reshape, self.join, self.product, self.mix, self.mix)
        steps += (self.normalise, self.reduce)
        while len(self.values) < 16:
            node, x = self.values[-1] if rng.random() < 0.8 else self.pick(self.values)
            made = self.pick(steps)(node, x)
            if made[1].ndim and made[1].size <= MOST and abs(made[1]).max() < 100:
                self.values.append(made)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def weight(self, *shape):
        return (self.rng.standard_normal(shape) / shape[0] ** 0.5).astype(np.float32)

    def turn(self, node, x):
        order = tuple(self.rng.permutation(x.ndim).tolist())
        return ops.transpose(node, order), x.transpose(order)

    def cut(self, node, x):
        keys = (slice(None), slice(None), slice(None, None, 2), slice(None, None, -1))
        key = tuple(self.pick((*keys, slice(size // 2, None))) for size in x.shape)
        return node[key], x[key]

    def reshape(self, node, x):
        axis, shape = self.rng.integers(x.ndim), list(x.shape)
        part = math.gcd(shape[axis], self.pick((2, 3, 4, 8)))
        if x.ndim < 4 and self.rng.random() < 0.5:
            shape[axis : axis + 1] = part, shape[axis] // part
        else:
            shape[axis : axis + 2] = [-1]
        return ops.reshape(node, shape), x.reshape(shape)

    def join(self, node, x):
        if self.rng.random() < 0.5:
            widths = tuple(map(tuple, self.rng.integers(0, 3, (x.ndim, 2)).tolist()))
            return ops.pad(node, widths), np.pad(x, widths)
        axis = int(self.rng.integers(x.ndim))
        return ops.concatenate([node, ops.tanh(node)], axis), np.concatenate([x, np.tanh(x)], axis)

    def product(self, node, x):
        if x.ndim > 1 and self.rng.random() < 0.2:
            return node @ node.mT / x.shape[-1], x @ x.mT / x.shape[-1]
        w = self.weight(x.shape[-1], self.pick(SIZES))
        bias = self.weight(w.shape[1])
        return node @ w + bias, x @ w + bias

    def mix(self, node, x):
        other, y = self.pick([pair for pair in self.values if pair[1].shape == x.shape])
        w = self.weight(*(self.pick((1, size)) for size in x.shape[self.rng.integers(x.ndim) :]))
        return ops.tanh(node * w - other), np.tanh(x * w - y)

    def axes(self, x):
        return self.pick((-1, -1, 0, tuple(range(-min(2, x.ndim), 0))))

    def normalise(self, node, x):
        def work(v, exp, axis):
            v = exp(v - v.max(axis, keepdims=True))
            return v / (1 + (v * v).sum(axis, keepdims=True)) - v.mean(axis, keepdims=True)

        axis = self.axes(x)
        return work(node, ops.exp, axis), work(x, np.exp, axis)

    def reduce(self, node, x):
        name, axis, keeps = self.pick(("mean", "min")), self.axes(x), self.pick((True, False))
        return tuple(getattr(v * 0.5, name)(axis, keepdims=keeps) + 1 for v in (node, x))


@pytest.mark.parametrize("seed", range(300 if os.environ.get("RELAYISH_THOROUGH") else 6))
def test_a_chain(seed, monkeypatch):
    monkeypatch.setenv("RELAYISH_VECTOR_BITS", str(128 << seed % 3))
    monkeypatch.setattr(pool, "LEAST_PART", 500)
    chain = Chain(seed)
    nodes, expected = zip(*chain.values[3::4], strict=True)
    run = ry.compile(ry.Function([chain.var], nodes), threads=1 + seed % 2)
    assert_same(run(chain.x), tuple(x.astype(np.float32) for x in expected), 1e-4)
