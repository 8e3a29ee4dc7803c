"""Where functions and data types may be defined, and what their names and annotations mean."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
import pytest

import relayish as ry
from relayish import List, Tensor, ops, prelude
from tests.dsl import programs
from tests.dsl.oracles import assert_same, mistake

T = TypeVar("T")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_postponed_annotations_may_name_locals():
    width, rows = 3, ry.dims("rows")

    @ry.function
    def f(x: Tensor[rows, width], g: Callable[[float], float]) -> Tensor[rows]:
        y: Tensor[rows] = x.sum(1)
        return y * g(2.0)

    assert_same(f(X, ry.function(lambda k: k + 1)), X.sum(1) * 3)
    assert mistake(f, X.T, ops.tanh).code == "shape-mismatch"


def test_local_data_types_may_name_each_other_in_any_order():
    size = 3

    class Tree(ry.Data, Generic[T]): ...

    class Leaf(Tree[T]):
        item: Labelled[T]

    class Fork(Tree[T]):
        children: List[Tree[T]]

    class Labelled(ry.Data, Generic[T]):
        label: T
        x: Tensor[size]

    @ry.function
    def total(tree: Tree[T]) -> Tensor[size]:
        match tree:
            case Leaf(Labelled(label, x)):
                return x * label
            case Fork(children):
                return prelude.foldl(ops.add, ops.zeros(size), prelude.map(total, children))

    tree = Fork([Leaf(Labelled(2.0, X[0])), Fork([Leaf(Labelled(3.0, X[1]))])])
    assert_same(total(tree), 2 * X[0] + 3 * X[1])


def test_a_factory_makes_distinct_functions():
    def scaler(k):
        return ry.function(lambda x: x * k)

    double, triple = scaler(2), scaler(3)
    assert ry.function(lambda x: double(x) + triple(x))(1) == 5


def test_lambdas_on_one_line_are_told_apart():
    a, b = ry.function(lambda x: x + 1), ry.function(lambda x: (lambda y: y * 2)(x))
    assert (a(5), b(5)) == (6, 10)


def test_the_attributes_of_an_object_are_constants_and_weights():
    class Layer:
        def __init__(self):
            self.w, self.scale = X, 2

        def model(self):
            return ry.function(lambda x: x @ self.w * self.scale)

    model = Layer().model()
    assert_same(model(np.ones(2, np.float32)), X.sum(0) * 2)
    assert list(ry.Module(model).weights) == ["self.w"]


def test_keyword_only_parameters_are_options():
    @ry.function
    def pool(x, *, axis=0, how="sum", after=None):
        y = x.sum(axis) if how == "sum" else x.max(axis)
        return y if after is None else after(y)

    assert_same(pool(X), X.sum(0))
    assert_same(pool(X, axis=1, how="max", after=ops.tanh), np.tanh(X.max(1)))
    rows = functools.partial(pool, axis=1)
    assert_same(ry.function(lambda x: rows(x) + pool(x.T))(X), 2 * X.sum(1))


def test_a_shape_can_be_extended_before_its_rank_is_known():
    @ry.function
    def halves(x):
        a = x.reshape(*x.shape[:-1], 1, x.shape[-1])
        return a + ops.ones(x.shape[:-1] + (2, 1))

    assert ry.infer(halves, X).result == Tensor[2, 2, 3]
    assert_same(halves(X), X[:, None] + np.ones((2, 2, 1), np.float32))


def test_values_and_functions_can_be_pickled():
    tree = programs.Fork(programs.Leaf(X), programs.Leaf(X))
    assert pickle.loads(pickle.dumps(tree)) == tree
    assert pickle.loads(pickle.dumps(programs.lstm)) is programs.lstm


def test_a_function_with_no_source():
    space = {}
    exec(compile("def f(x): return x", "<nowhere>", "exec"), space)
    assert mistake(lambda: ry.function(space["f"])(1)).code == "no-source"


@pytest.mark.parametrize("annotation", ["str", "Tensor", "List", "Missing", "Tensor[-1]"])
def test_a_field_needs_a_complete_type(annotation):
    box = type("Box", (ry.Data,), {"__annotations__": {"item": annotation}})
    assert mistake(ry.function(lambda b: b), box(1)).code == "bad-annotation"
