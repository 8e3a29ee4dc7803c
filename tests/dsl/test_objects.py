"""Weights as people hold them: in objects, dataclasses, dicts and records."""

import dataclasses
import pickle
from typing import NamedTuple

import numpy as np
import pytest

import relayish as ry
from relayish import ops, prelude
from tests.compare import every_way
from tests.dsl.oracles import mistake
from tests.dsl.test_idioms import assert_as_python


class Net:
    def __init__(self, w):
        self.w, self.depth = w, 2

    @ry.function
    def layer(self, x):
        return ops.tanh(x @ self.w)

    @ry.function
    def __call__(self, x):
        for _ in range(self.depth):
            x = self.layer(x)
        return x


class State(NamedTuple):
    h: object
    extra: object


@dataclasses.dataclass(frozen=True)
class Weights:
    w: object
    rest: object


def test_an_object_with_methods(normal):
    net, x = Net(normal(3, 3)), normal(3)
    once = np.tanh(x @ net.w)
    twice = np.tanh(once @ net.w)
    every_way(net.layer, x, expected=once)
    for run in (net, ry.compile(net), pickle.loads(pickle.dumps(ry.compile(net.__call__)))):
        np.testing.assert_allclose(run(x), twice, 1e-5)
    passed = ry.interpret(ry.function(lambda model, x: model(x)))
    np.testing.assert_allclose(passed(net, x), twice, 1e-5)
    net.depth = 1
    np.testing.assert_allclose(passed(net, x), once, 1e-5)


def test_a_function_in_a_class_that_takes_no_self_stays_unbound():
    class Holder:
        double = ry.function(lambda x: 2 * x)

    assert Holder().double(2) == 4


def test_a_record_is_a_mapping_that_iterates_over_its_values():
    record = ry.Record(a=1, b=2)
    assert "a" in record and "c" not in record and 2 in record and list(record) == [1, 2]
    assert list(record.items()) == [("a", 1), ("b", 2)] and list(record.values()) == [1, 2]
    assert (record.get("a"), record.get("c"), record.get("c", 3)) == (1, None, 3)
    assert record | {"b": 3} == record._replace(b=3) == {"a": 0} | ry.Record(a=1, b=3)
    assert ry.Record(items=1, values=2).values == 2


def nested(normal):
    inner = {"b": normal(2), "none": None, "pair": State(normal(3), [normal(1), normal(1)])}
    return Weights(normal(2, 3), inner)


def test_map_leaves_outside_a_model_keeps_the_containers(normal):
    w, g = nested(normal), nested(normal)
    new = ry.map_leaves(lambda p, d: p - 0.1 * d, w, g)
    assert (type(new), type(new.rest["pair"]), new.rest["none"]) == (Weights, State, None)
    assert len(ry.leaves(new)) == 5
    for made, p, d in zip(*map(ry.leaves, (new, w, g)), strict=True):
        np.testing.assert_array_equal(made, p - 0.1 * d)
    assert "`rest`" in mistake(ry.map_leaves, np.add, w, Weights(w.w, {})).message


def test_map_leaves_in_a_model_is_one_step_of_sgd(normal):
    @ry.function
    def loss(w, x):
        return ((w.w @ x + w.rest["b"]) ** 2).sum() + sum(w.rest["pair"].extra).sum()

    @ry.function
    def step(w, x, rate):
        return ry.map_leaves(lambda p, d: p - rate * d, w, ry.grad(loss)(w, x))

    w, x = nested(normal), normal(3)
    away = 2 * (w.w @ x + w.rest["b"])
    pair = State(w.rest["pair"].h, [item - 0.1 for item in w.rest["pair"].extra])
    rest = {"b": w.rest["b"] - 0.1 * away, "none": None, "pair": pair}
    expected = Weights(w.w - 0.1 * np.outer(away, x), rest)
    assert_as_python(every_way(step, w, x, 0.1)(w, x, 0.1), expected)


def test_leaves_in_a_model(normal):
    size = ry.function(lambda w: sum((p * p).sum() for p in ry.leaves(w)))
    w = {"a": normal(2), "b": (normal(3, 2), None, {"c": normal(4)})}
    every_way(size, w, expected=sum((p * p).sum() for p in ry.leaves(w)))
    unlike = ry.function(lambda a, b: ry.map_leaves(ops.add, a, b))
    assert "`b`" in mistake(unlike, w, {**w, "b": w["b"][:2]}).message


def test_a_scan_over_several_sequences(normal):
    @ry.function
    def f(a, b):
        by_name = prelude.scan(lambda h, x: (h * x["a"] + x["b"], h), b[0], {"a": a, "b": b})
        return prelude.scan(lambda h, x: (h * x[0] + x[1], h), b[0], (a, b))[0], by_name[0]

    a, b = normal(4), normal(4, 3)
    h = b[0]
    for p, q in zip(a, b, strict=True):
        h = h * p + q
    every_way(f, a, b, expected=(h, h))
    with pytest.raises(ry.Error, match="differ"):
        f(a[:3], b)


@pytest.mark.parametrize("count", [0, 3])
def test_a_child_sum_needs_no_start(normal, count):
    u = normal(3, 3)

    def encode(tree):
        match tree:
            case prelude.Rose(x, children):
                return np.tanh(x @ u + sum(encode(child) for child in children))

    leaf = prelude.Rose(normal(3), [])
    tree = prelude.Rose(normal(3), [prelude.Rose(normal(3), [leaf] * count), leaf])
    every_way(ry.function(lambda tree: encode(tree)), tree, expected=encode(tree))
