"""Repeated calls are checked and unpacked in native code. They must act as first calls do."""

import collections
import gc
import sys

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, Nil, Tensor, ops, prelude
from relayish.runtime import abi
from tests.compare import assert_same

pytestmark = pytest.mark.skipif(
    abi.DEBUG, reason="in the debug mode every call goes through Python"
)


class Tree(ry.Data): ...


class Empty(Tree): ...


class Leaf(Tree):
    x: Tensor[3]
    times: int


class Node(Tree):
    left: Tree
    right: Tree


@ry.function
def total(tree):
    match tree:
        case Empty():
            return ops.zeros(3)
        case Leaf(x, times):
            return x * times.astype(ry.float32)
        case Node(left, right):
            return total(left) - 2 * total(right)


@ry.function
def mixed(xs, pair, named, count, scale):
    ys = Nil()
    for x in xs:
        ys = Cons(x * scale + pair[0], ys)
    first, second = named
    return ys, (count + 1, ry.Record(a=first - second, b=pair[1]))


def quick(run, *args):
    """The result of a call that must not have needed Python."""
    run(*args)
    result = run._quick(args)
    assert result is not None
    return result


def test_every_kind_of_argument_and_result(normal):
    run, reference = ry.compile(mixed), ry.interpret(mixed)
    for steps, count in ((4, 7), (4, -(2**63)), (1, np.int64(3))):
        named = ry.Record(p=normal(2), q=normal(2))
        args = normal(steps, 3), (normal(3), np.array(True)), named, count, 0.5
        assert_same(quick(run, *args), reference(*args))


def test_arguments_that_only_look_alike_are_not_taken_for_the_last(normal):
    run, reference = ry.compile(mixed), ry.interpret(mixed)
    p, q, xs = normal(2), normal(2), normal(4, 3)
    usual = [xs, (normal(3), normal(2)), ry.Record(p=p, q=q), 7, 0.5]
    others = [
        (0, xs.astype(">f4")), (0, np.asfortranarray(xs)), (0, xs[:3]), (0, list(xs)),
        (0, xs.astype(np.float64)), (0, xs.reshape(4, 1, 3)), (0, xs[::-1]),
        (1, collections.namedtuple("Pair", "u v")(*usual[1])), (1, (*usual[1], p)),
        (2, ry.Record(q=q, p=p)), (2, {"p": p, "q": q}), (3, 1.5), (4, np.float32(2)), (4, 2),
    ]  # fmt: skip
    for position, value in others:
        quick(run, *usual)
        args = (*usual[:position], value, *usual[position + 1 :])
        assert run._quick(args) is None
    for position, value in (others[0], others[9]):
        args = (*usual[:position], value, *usual[position + 1 :])
        assert_same(run(*args), reference(*args))
    with pytest.raises(ry.Error):
        run(*usual[:3], 2**64, 0.5)


def test_trees(normal):
    run = ry.compile(total)
    leaf = Leaf(normal(3), 2)
    tree = Node(Node(leaf, Empty()), Node(Leaf(normal(3), np.int64(3)), leaf))
    for value in (tree, leaf, Empty()):
        assert_same(quick(run, value), ry.interpret(total)(value))
    quick(run, tree)
    assert_same(run(Node(leaf, Leaf([1.0, 2.0, 3.0], 1))), 2 * leaf.x - np.float32([2, 4, 6]))
    for wrong in (Leaf(normal(4), 1), Leaf(normal(3), 1.5), normal(3), Nil()):
        quick(run, tree)
        with pytest.raises(ry.Error):
            run(Node(leaf, wrong))


def test_arguments_by_name(normal):
    @ry.function
    def model(x, y, z):
        return x - y / z

    run, (x, y, z) = ry.compile(model), normal(3, 4)
    for _ in range(2):
        assert_same(run(x, z=z, y=y), x - y / z)
        assert_same(run(z=z, x=x, y=y), x - y / z)
    with pytest.raises(ry.Error, match="`x`"):
        run(x, z=z, x=y)


def test_a_large_result_is_the_callers_own(normal):
    @ry.function
    def model(x):
        y = ops.tanh(x)
        return y, y, y[:200], x

    run, x = ry.compile(model), normal(300, 100)
    first, second = quick(run, x), quick(run, 2 * x)
    del run
    gc.collect()
    arrays = [*first, *second, x]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    assert all(a.flags.writeable and a.flags.c_contiguous for a in arrays)
    assert_same(first, (np.tanh(x), np.tanh(x), np.tanh(x)[:200], x))


def test_no_reference_leaks_even_from_failures(normal):
    @ry.function
    def model(xs, table, at):
        return ry.prelude.map(lambda x: x + table[at], xs), table

    run, xs, table = ry.compile(model), normal(2, 3), normal(4, 3)
    watched = (xs, table, xs.dtype, type(quick(run, xs, table, 1)[0]))

    def calls():
        for _ in range(200):
            run(xs, table, 1)
            with pytest.raises(ry.Error, match="out of range"):
                run(xs, table, 9)
        gc.collect()
        return [sys.getrefcount(thing) for thing in watched], sys.getallocatedblocks()

    before, after = calls(), calls()
    assert after[0] == before[0] and after[1] < before[1] + 100


def test_an_empty_list_stacks_to_the_sizes_of_its_call(normal):
    run = ry.compile(ry.function(lambda xs, h: (ry.prelude.map(lambda x: x + h, xs), h)))
    for steps, batch in ((2, 3), (0, 3), (0, 5), (0, 5)):
        ys, _ = run(normal(steps, batch, 4), normal(batch, 4))
        assert np.asarray(ys).shape == (steps, batch, 4)


@pytest.mark.parametrize("threshold", [1e9, -1e9])
def test_a_list_that_comes_out_empty_has_the_sizes_of_its_call(normal, threshold):
    @ry.function
    def large(pair, count):
        xs, h = pair
        kept = ry.prelude.filter(lambda x: ops.sum(x) > threshold, xs)
        return ry.Some(kept), ry.prelude.repeat(ops.concatenate([h, h]), count)

    run, count = ry.compile(large), int(threshold < 0)
    for steps, batch in ((2, 4), (2, 5), (2, 5), (0, 6), (3, 7), (2, 4)):
        kept, repeated = run((normal(steps, batch, 3), normal(batch, 3)), count)
        assert np.asarray(kept.value).shape == (steps * count, batch, 3)
        assert np.asarray(repeated).shape == (count, 2 * batch, 3)


@ry.function
def layered(layers, xs, ids):
    for layer in layers:
        xs = [ops.tanh(x @ layer["w"] + layer["b"]) for x in xs]
    return sum([x.sum(0) for x in xs]) * sum(ids).astype(ry.float32)


def test_dicts_and_lists(normal):
    def made(depth, lengths, ids):
        layers = [{"b": normal(3), "w": normal(3, 3)} for _ in range(depth)]
        return layers, [normal(n, 3) for n in lengths], ids

    def expected(layers, xs, ids):
        for layer in layers:
            xs = [np.tanh(x @ layer["w"] + layer["b"]) for x in xs]
        return sum(x.sum(0) for x in xs) * int(sum(ids))

    run = ry.compile(layered)
    layers, xs, ids = args = made(2, [2, 5], [1, 2])
    quick(run, *args)
    for same in (made(3, [4, 0, 1], [7]), (layers, Cons(xs[0], Nil()), ids)):
        counts = [sys.getrefcount(x) for x in (same[0], same[0][0], same[0][0]["w"])]
        assert_same(run._quick(same), expected(*same))
        assert counts == [sys.getrefcount(x) for x in (same[0], same[0][0], same[0][0]["w"])]
    other_order = [{"w": normal(3, 3), "b": normal(3)}]
    for other in ((other_order, xs, ids), ([], xs, ids), (layers, xs, [1, np.int64(2)])):
        quick(run, *args)
        assert run._quick(other) is None
        assert_same(run(*other), expected(*other))
    for wrong in ([normal(2, 4)], [normal(3)], [None], [xs[0] > 0]):
        quick(run, *args)
        with pytest.raises(ry.Error):
            run(layers, xs + wrong, ids)


@ry.function
def nested_total(tree):
    match tree:
        case prelude.Rose(x, children):
            return sum([2 * nested_total(child) for child in children], x.sum())


def test_a_forest_with_lists_of_children(normal):
    @ry.function
    def forest(trees):
        return ops.stack([nested_total(tree) for tree in trees])

    (a, b), c = normal(2, 3), normal(5)
    children = [prelude.Rose(b, Nil()), prelude.Rose(c, Cons(prelude.Rose(a, []), Nil()))]
    run, trees = ry.compile(forest), [prelude.Rose(a, children), prelude.Rose(c, [])]
    expected = np.float32([5 * a.sum() + 2 * b.sum() + 2 * c.sum(), c.sum()])
    assert_same(quick(run, trees), expected)
    children.append(trees[0])
    with pytest.raises(ry.Error, match="contains itself"):
        run(trees)
