import numpy as np
import pytest

import relayish as ry
from relayish import Tensor, ops
from relayish.formats.importing import Builder, RanksDiffer
from relayish.nn import composites
from tests.compare import assert_same, every_way


@pytest.fixture
def b():
    return Builder("model.bin")


def finish(b, *outputs):
    module = b.finish(outputs)
    assert ry.parse(str(module), module.weights) == module
    return module


def test_shape_arithmetic_becomes_sizes(b, normal):
    x = b.input("a/b:0", "float32", ["batch", None, 6])
    shape = b.shape(x)
    wanted = ops.concatenate([ops.take(shape, np.array([0]), 0), shape[1:] * np.array([2, 1])])
    wanted = ops.where(wanted == -1, 1, wanted) // np.array([1, 1, 2])
    y = b.value(ops.reshape(x, b.items(b.value(wanted))))
    assert str(y.type) == "Tensor[batch, 2 * n, 3]"
    module = finish(b, y)
    assert not module.weights and "concatenate" not in str(module)
    assert module(**{"a/b:0": normal(2, 5, 6)}).shape == (2, 10, 3)


def test_folded_weights_keep_their_names(b, normal):
    w, x = normal(3, 4), normal(2, 4)
    with b.at("fc"):
        y = b.input("x", "float32", [None, 4]) @ b.constant(w, "fc/w").T + ops.zeros(3)
    module = finish(b, y)
    assert list(module.weights) == ["fc/w"]
    assert_same(module(x), x @ w.T)


def test_a_clash_names_the_node_and_the_weight(b, normal):
    x = b.input("x", "float32", [None, 4])
    with pytest.raises(ry.Error, match=r"(?s)differ: 4 and 5.*node `fc`.*input `x`.*weight `w`"):
        w = b.constant(normal(5, 3), "w")
        with b.at("node `fc`"):
            b.value(x @ w)


def test_names_that_must_be_equal_become_one(b, normal):
    xs, h = b.input("xs", "float32", ["T", "B", 3]), b.input("h", "float32", [None, 2])
    ys, last = b.values(composites.gru(xs, normal(6, 3), normal(6, 2), None, None, h))
    module = finish(b, ys, last)
    assert str(ry.infer(module).result) == "tuple[Tensor[T, B, 2], Tensor[B, 2]]"


def test_a_size_of_one_broadcasts_at_run_time(b, normal):
    x, y = b.broadcast(b.input("x", "float32", ["N", 2]), b.input("y", "float32", ["M", 2]))
    module = finish(b, x + y)
    run = every_way(module, normal(3, 2), normal(3, 2))
    for left, right in [(normal(3, 2), normal(1, 2)), (normal(1, 2), normal(4, 2))]:
        assert_same(run(left, right), left + right)
    with pytest.raises(ry.Error, match="differ"):
        run(normal(3, 2), normal(2, 2))


def test_what_one_side_requires_does_not_bind_the_other(b, normal):
    x, flag = b.input("x", "float32", ["N"]), b.input("flag", "bool")
    module = finish(b, *b.branch(flag, lambda: [ops.reshape(x, (2, 2))], lambda: [x[None, :3]]))
    assert module(normal(4), True).shape == (2, 2)
    assert module(normal(7), False).shape == (1, 3)
    with pytest.raises(RanksDiffer):
        b.branch(flag, lambda: [x], lambda: [x[0]])


def test_a_loop_widens_what_grows_and_stacks_the_rest(b, normal):
    x, n = b.input("x", "float32", ["N"]), b.input("n", "int64")
    _, grown, rows = b.loop(
        [0, x], lambda i, _: i < n, lambda i, y: [i + 1, ops.concatenate([y, x]), x * 2]
    )
    assert grown.type == Tensor[None]
    module, given = finish(b, grown, rows), normal(3)
    run = every_way(module, given, 2, expected=(np.tile(given, 3), np.stack([given * 2] * 2)))
    assert run(given, 0)[1].shape == (0, 3)
