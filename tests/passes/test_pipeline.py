"""What the passes achieve, however a cell is written. `every_way` runs each one's output."""

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, Nil, ops, prelude
from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.passes import manager, pipeline
from relayish.typeinfer.entry import check
from tests.compare import assert_same, every_way
from tests.ir.test_scale import LONG, chain


def reference(xs, h, c, w, u, b):
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    ys = []
    for x in xs:
        i, f, g, o = np.split(x @ w + h @ u + b, 4, axis=-1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        ys.append(h := sigmoid(o) * np.tanh(c))
    return ys


@ry.function
def recursive(xs, h, c, w, u, b):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            i, f, g, o = ops.split(x @ w + h @ u + b, 4, axis=-1)
            c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
            h = ops.sigmoid(o) * ops.tanh(c)
            return Cons(h, recursive(rest, h, c, w, u, b))


@ry.function
def gates(z, c):
    i, f, g, o = ops.split(z, 4, axis=-1)
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o) * ops.tanh(c), c


@ry.function
def indexed(xs, h, c, w, u, b):
    ys, t = Nil(), 0
    while t < xs.shape[0]:
        h, c = gates(b + h @ u + xs[t] @ w, c)
        ys, t = Cons(h, ys), t + 1
    return prelude.reverse(ys)


@ry.function
def scanned(xs, h, c, w, u, b):
    def step(state, x):
        h, c = gates(
            ops.concatenate([x, state[0]], axis=-1) @ ops.concatenate([w, u]) + b, state[1]
        )
        return (h, c), h

    return prelude.scan(step, (h, c), xs)[1]


@ry.function
def on_the_way_back(xs, h, c, w, u, b):
    def fold(items):
        match items:
            case Nil():
                return h, c, Nil()
            case Cons(x, rest):
                hidden, cell, ys = fold(rest)
                hidden, cell = gates(ops.dense(x, w.T, b) + hidden @ u, cell)
                return hidden, cell, Cons(hidden, ys)

    return prelude.reverse(fold(prelude.reverse(xs))[2])


@ry.function
def two_biases(xs, h, c, w, u, b):
    ys = Nil()
    for x in xs:
        h, c = gates(ops.dense(x, w.T, b * 0.25) + ops.dense(h, u.T, b * 0.75), c)
        ys = Cons(h, ys)
    return prelude.reverse(ys)


def products(run, *args):
    """The rank of each product's left side. A batched one has an axis more."""
    program = run.program(*args)
    assert not walk.recursive_groups(program)
    exprs = [let.expr for f in program.functions.values() for let in walk.all_lets(f.body)]
    return [e.args[0].type.rank for e in exprs if isinstance(e, ir.Prim) and "matmul" in e.op]


@pytest.fixture
def weights(normal):
    return {"w": normal(5, 28) / 2, "u": normal(7, 28) / 2, "b": normal(28)}


@pytest.mark.parametrize("lstm", [recursive, indexed, scanned, on_the_way_back, two_biases])
def test_the_input_projection_is_batched(lstm, weights, normal):
    args = normal(70, 3, 5), normal(3, 7), normal(3, 7)
    run = every_way(lstm, *args, params=weights, expected=reference(*args, **weights))
    assert sorted(products(run, *args)) == [2, 3]
    assert "batched, about" in run.explain() and "not batched: it depends" in run.explain()
    for steps, batch in [(0, 2), (1, 1), (600, 1), (3, 200)]:
        args = normal(steps, batch, 5), normal(batch, 7), normal(batch, 7)
        assert_same(run(*args), reference(*args, **weights))
    assert len(run._versions) == 1


def test_weights_as_arguments(weights, normal):
    args = normal(9, 5), normal(7), normal(7), *weights.values()
    run = every_way(recursive, *args, expected=reference(*args), plain=True)
    assert "packed on each call" in run.explain()


def test_per_element_work_of_every_family_is_batched(normal):
    def project(x, scale, w):
        a, b = np.split(x - x.mean(axis=-1, keepdims=True), 2, axis=-1)
        return np.concatenate([b, a * scale], axis=-1).T[1:].reshape(-1) @ w

    @ry.function
    def model(pairs, h, w):
        for x, scale in pairs:
            a, b = ops.split(x - x.mean(axis=-1, keepdims=True), 2, axis=-1)
            h = ops.tanh(h + ops.concatenate([b, a * scale], axis=-1).T[1:].reshape(6) @ w)
        return h

    pairs, h, w = [(normal(2, 4), normal(1)[0]) for _ in range(300)], normal(5), normal(6, 5)
    expected = h
    for x, scale in pairs:
        expected = np.tanh(expected + project(x, scale, w))
    assert products(every_way(model, pairs, h, params={"w": w}, expected=expected), pairs, h) == [2]


def test_a_ragged_list_is_batched_in_runs_of_one_shape(normal):
    @ry.function
    def model(xs, w):
        return prelude.map(lambda x: x @ w, xs)

    xs, w = [normal(n, 4) for n in (2, 2, 0, 3, 3, 3, 1)], normal(4, 6)
    assert products(every_way(model, xs, params={"w": w}, expected=[x @ w for x in xs]), xs) == [3]


def test_a_backward_counter_on_an_inner_axis(normal):
    def model(xs, h, w):
        for t in range(xs.shape[1] - 2, 0, -3):
            h = h * 0.5 + xs[:, t] @ w
        return h

    xs, h, w = normal(2, 700, 4), normal(2, 6), normal(4, 6)
    run = every_way(ry.function(model), xs, h, params={"w": w}, expected=model(xs, h, w))
    assert products(run, xs, h) == [3]


def test_nothing_that_can_fail_runs_ahead_of_an_exit(normal):
    @ry.function
    def model(tokens, h, k, table, w):
        for token in tokens:
            if token > 99:
                break
            h = h + ops.tanh(table[token]) @ w + table[k, 0]
        return h

    table, w, h = normal(4, 3), normal(3, 5), normal(5)
    params = {"table": table, "w": w}
    run = every_way(
        model, [1, 100, 50], h, 0, params=params, expected=h + np.tanh(table[1]) @ w + table[0, 0]
    )
    assert_same(run([100], h, 50), h)


def test_an_embedding_folds_into_its_projection(normal):
    def model(tokens, h, table, w, b):
        for token in tokens:
            h = h * 0.5 + (table[token] @ w + b)
        return h

    params, h = {"table": normal(4, 3), "w": normal(3, 5), "b": normal(5)}, normal(5)
    run = every_way(
        ry.function(model), [1, -1, 0], h, params=params, expected=model([1, -1, 0], h, **params)
    )
    assert products(run, [1], h) == []
    with pytest.raises(ry.Error, match="index 4 is out of range"):
        run([4], h)


def test_invariant_work_leaves_the_loop(normal):
    def model(x, a, n):
        for _ in range(n):
            x = x * 0.5 + abs(a).sum()
        return x

    x, a = normal(3), normal(4)
    assert (
        "hoisted: it is the same"
        in every_way(ry.function(model), x, a, 3, expected=model(x, a, 3)).explain()
    )


def test_weights_reach_a_tree_recursion(normal):
    @ry.function
    def model(tree, p):
        return prelude.tree_fold(
            lambda x, below: ops.tanh(prelude.foldl(ops.add, x, below) @ p.w), tree
        )

    w, (a, b, c) = normal(4, 4), normal(3, 4)
    tree = prelude.Rose(a, [prelude.Rose(b, []), prelude.Rose(c, [])])
    expected = np.tanh((a + np.tanh(b @ w) + np.tanh(c @ w)) @ w)
    program = every_way(model, tree, params={"p": {"w": w}}, expected=expected).program(tree)
    exprs = [let.expr for f in program.functions.values() for let in walk.all_lets(f.body)]
    assert not any(isinstance(e, ir.Apply) for e in exprs)
    assert all(isinstance(e.args[1], ir.Weight) for e in exprs if getattr(e, "op", "") == "matmul")


def test_int64_stays_int64():
    model = ry.function(lambda xs: prelude.foldl(lambda a, x: a * 3 + x, 2**40, xs))
    run = every_way(model, [1, 2], expected=np.int64((2**40 * 3 + 1) * 3 + 2))
    for stage in pipeline.STAGES[1:]:
        assert str(check(run.program([1], stage=stage)).signature().result) == "int"


def test_a_shared_graph_costs_its_own_size():
    x = y = ry.var("x")
    for _ in range(60):
        y = y + y
    every_way(ry.Function([x], y), 1.0, expected=np.float32(2**60))


def test_a_very_long_chain_of_additions():
    assert ry.compile(chain(LONG, lambda y: y + 1))(0.0) == LONG


def test_elementwise_operators_fuse_across_transposes(normal):
    def model(x, w, row, column):
        y = (x @ w * row).transpose(2, 0, 1) + column
        return (y * y - y.T.transpose(2, 1, 0)).transpose(1, 2, 0) + 1

    args = normal(2, 3, 4), normal(4, 5), normal(5), normal(2, 1)
    run = every_way(ry.function(model), *args, expected=model(*args))
    assert "one loop of 5 elementwise operators" in run.explain()


def test_a_loop_of_one_step_is_written_out(normal):
    @ry.function
    def model(xs: ry.Tensor[1, 2, 5], p):
        return ry.nn.gru(xs, p, reverse=True)

    params = {"p": {"weight_ih": normal(21, 5), "weight_hh": normal(21, 7)}}
    run = every_way(model, normal(1, 2, 5), params=params)
    assert "while" not in run.source() and "stack" not in run.source()


def test_separate_gates_become_one_product(normal):
    @ry.function
    def model(xs, h, w, u, b):
        for x in xs:
            z, n = ops.sigmoid(x @ w[0] + h @ u[0] + b[0]), ops.tanh(x @ w[1] + h @ u[1] + b[1])
            h = z * n + h @ u[2] * ops.sum(h @ u[3])
        return h

    u = (*normal(3, 7, 7) / 4, normal(7, 2) / 4)
    params = {"w": tuple(normal(2, 5, 7)), "u": u, "b": tuple(normal(2, 7))}
    run = every_way(model, normal(4, 3, 5), normal(3, 7), params=params)
    assert run.explain().count("one of 2 products joined") == 6


def test_a_tuple_is_taken_apart_once_however_many_fields_are_read(normal):
    ws = ry.var("ws")
    model = ry.Function([ws], sum((ws[i] for i in range(1, 30)), ws[0]))
    core = ry.compile(model).program(tuple(normal(30, 2)), stage="core")
    lets = manager.run(core, pipeline.required()).main.body.lets
    assert sum(isinstance(let.expr, ir.Unpack) for let in lets) == 1
