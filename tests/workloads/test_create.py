import numpy as np
import pytest

import relayish as ry
from relayish import Tensor, ops
from relayish.bench.recursion import lstm
from relayish.workloads import create_workload

B, H, N = ry.dims("B H N")


@ry.function
def annotated(x: Tensor[B, 5], w: Tensor[5, 2 * H], b: Tensor[2 * H]):
    return ops.relu(x @ w + b)


class Tree(ry.Data): ...


class Leaf(Tree):
    x: Tensor[3]


class Node(Tree):
    left: Tree
    right: Tree


@ry.function
def total(tree, w: Tensor[3, 3]):
    match tree:
        case Leaf(x):
            return x @ w
        case Node(left, right):
            return total(left, w) + total(right, w)


def shapes(values):
    return {name: value.shape for name, value in dict(values).items()}


def test_named_sizes():
    module, params, (x,) = workload = create_workload(annotated, B=3, H=2)
    assert workload.name == "annotated" and workload.sizes == {"B": 3, "H": 2}
    assert x.shape == (3, 5) and shapes(params) == {"w": (5, 4), "b": (4,)}
    wanted = np.maximum(x @ params["w"] + params["b"], 0)
    np.testing.assert_allclose(ry.interpret(module, params)(x), wanted, atol=1e-6)
    assert wanted.any()


def test_weights_of_a_model_with_no_annotations(normal):
    xs = normal(4, 3, 7)
    module, params, inputs = create_workload(lstm, xs, h=Tensor[3, 5], c=Tensor[3, 5])
    assert shapes(params) == {"w": (7, 20), "u": (5, 20), "b": (20,)}
    assert inputs[0] is xs
    assert np.asarray(ry.interpret(module, params)(*inputs)).shape == (4, 3, 5)


def test_inputs_by_name_and_the_length_of_a_list():
    workload = create_workload(
        lstm, ry.List[Tensor[3, 7]], Tensor[3, 5], Tensor[3, 5], inputs=["xs"], steps=9
    )
    assert workload.inputs[0].shape == (9, 3, 7)
    assert list(workload.params) == ["h", "c", "w", "u", "b"]


def test_a_record_of_weights_and_an_option():
    @ry.function
    def block(x, p, *, twice=False):
        y = x + ops.dense(x, p.weight, p.bias) / ops.sqrt(p.running_var)
        return 2 * y if twice else y

    module, params, (x,) = create_workload(block, Tensor[2, 6, ry.float64], twice=True)
    p = params["p"]
    assert shapes(p) == {"weight": (6, 6), "bias": (6,), "running_var": (6,)}
    assert p.weight.dtype == np.float64 and p.running_var.min() > 0
    wanted = 2 * (x + (x @ p.weight.T + p.bias) / np.sqrt(p.running_var))
    np.testing.assert_allclose(ry.interpret(module, params)(x), wanted)


def test_a_tree_input():
    module, params, (tree,) = create_workload(total)

    def leaves(node):
        return [node.x] if isinstance(node, Leaf) else leaves(node.left) + leaves(node.right)

    assert len(leaves(tree)) > 2
    wanted = sum(leaves(tree)) @ params["w"]
    np.testing.assert_allclose(ry.interpret(module, params)(tree), wanted, atol=1e-5)


def test_the_seed():
    first, again, other = (create_workload(annotated, B=1, H=1, seed=s) for s in (0, 0, 1))
    assert ry.Record(**first.params) == ry.Record(**again.params) != ry.Record(**other.params)


@ry.function
def repeated(x: Tensor[2], count: int):
    for _ in range(count):
        x = x * x
    return x


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: create_workload(annotated, B=3), "nothing decides the size `H`"),
        (lambda: create_workload(annotated, B=3, H=2, N=1), "no open size `N`"),
        (lambda: create_workload(annotated, B=0, H=2), "at least 1"),
        (lambda: create_workload(annotated, B=1, H=1, inputs=["y"]), "no parameter `y`"),
        (lambda: create_workload(annotated, Tensor[3, 6], H=2), "6"),
        (lambda: create_workload(lstm), "cannot make a value for `xs`"),
        (lambda: create_workload(repeated), "count=N"),
        (lambda: create_workload(lambda x: x), "ry.function"),
    ],
)
def test_what_cannot_be_made_is_named(make, words):
    with pytest.raises(ry.Error, match=words):
        make()
