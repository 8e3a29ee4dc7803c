"""The builder makes the same IR as source does."""

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, Nil, Tensor, ops, prelude
from tests.dsl import programs
from tests.dsl.oracles import assert_same, mistake


def test_it_makes_what_the_reader_makes():
    x, w = ry.var("x"), ry.var("w", Tensor[3, 2])
    sb = ry.ScopeBuilder()
    y = sb.let("y", ops.tanh(x @ w))
    sb.ret((y * y, 1 - y[0]))

    @ry.function
    def written(x, w: Tensor[3, 2]):
        y = ops.tanh(x @ w)
        return y * y, 1 - y[0]

    assert ry.Module(ry.Function([x, w], sb.get())) == ry.Module(written)


def test_a_body_is_closed_over_its_free_variables(normal):
    y = ry.var("x", shape=(3,))
    for layer in range(2):
        y = ops.relu(y @ ry.var(f"w{layer}") + ry.var(f"b{layer}"))
    assert [v.name for v in ry.free_vars(y)] == ["x", "w0", "b0", "w1", "b1"]
    p = {"w0": normal(3, 4), "b0": normal(4), "w1": normal(4, 2), "b1": normal(2)}
    module, value = ry.Module(ry.Function(ry.free_vars(y), y), p), normal(3)
    assert module.inputs == ("x",) and list(module.weights) == list(p)
    hidden = np.maximum(value @ p["w0"] + p["b0"], 0)
    assert_same(module(value), np.maximum(hidden @ p["w1"] + p["b1"], 0))


def test_a_recursive_lstm_that_captures_its_weights():
    xs, h, c, w, u, b = map(ry.var, ["xs", "h", "c", "w", "u", "b"])
    loop, sb = ry.Function([xs, h, c], name="loop"), ry.ScopeBuilder()
    with sb.case(xs, Nil):
        sb.ret(Nil())
    with sb.case(xs, Cons) as (x, rest):
        i, f, g, o = ops.split(x @ w + h @ u + b, 4, axis=-1)
        c1 = sb.let("c", ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g))
        h1 = sb.let("h", ops.sigmoid(o) * ops.tanh(c1))
        sb.ret(Cons(h1, loop(rest, h1, c1)))
    loop.define(sb.get())
    body = loop(*map(ry.var, ["inputs", "h0", "c0"]))
    assert [v.name for v in ry.free_vars(body)] == ["inputs", "h0", "c0", "w", "u", "b"]
    (args,) = programs.CASES["lstm"][1]
    assert_same(ry.Function(ry.free_vars(body), body)(*args), programs.lstm(*args))


def test_what_follows_a_branch_is_its_other_side():
    n, sb = ry.var("n", int), ry.ScopeBuilder()
    factorial = ry.Function([n], name="factorial")
    with sb.if_scope(n == 0):
        sb.ret(1)
    sb.ret(n * factorial(n - 1))
    assert factorial.define(sb.get())(5) == 120


def test_a_branch_is_computed_only_if_it_is_taken():
    n, sb = ry.var("n"), ry.ScopeBuilder()
    with sb.if_scope(n != 0):
        sb.ret(12 // n)
    with sb.else_scope():
        sb.ret(-1)
    f = ry.Function([n], sb.get() * 2)
    assert (f(0), f(4)) == (-2, 6)


def test_built_and_written_functions_call_each_other():
    x, xs, k = ry.var("x"), ry.var("xs"), ry.var("k")
    scale = ry.Function([xs, k], prelude.map(ry.Function([x], x * k), xs))
    module = ry.Module({"main": scale})
    assert ry.function(lambda xs: prelude.sum(module(scale(xs, 2), 10)))([1, 2]) == 60


def test_a_let_bound_variable_is_not_free_and_checks_its_annotation():
    x, y, sb = ry.var("x"), ry.var("y", Tensor[2]), ry.ScopeBuilder()
    sb.let(y, x + 1)
    sb.ret(y * y)
    assert [v.name for v in ry.free_vars(sb.get())] == ["x"]
    assert mistake(ry.Function([x], sb.get()), np.ones(3, np.float32)).code == "shape-mismatch"


def test_a_module_keeps_its_own_copy_of_a_weight():
    w, x = np.ones(2, np.float32), ry.var("x")
    module = ry.Module(ry.Function([x], x * w))
    w[:] = 5
    assert_same(module(np.float32([1, 2])), np.float32([1, 2]))


def one_sided(sb, x):
    with sb.if_scope(x):
        sb.ret(1)
    sb.get()


def escaped(sb, x):
    with sb.case(x, Cons) as (head, _):
        sb.ret(head)
    with sb.else_scope():
        sb.ret(head)
    ry.infer(ry.Function([x], sb.get()))


@pytest.mark.parametrize(
    ("misuse", "code"),
    [
        (lambda sb, x: sb.get(), "missing-return"),
        (one_sided, "missing-return"),
        (escaped, "unknown-name"),
        (lambda sb, x: sb.else_scope(), "bad-argument"),
        (lambda sb, x: (sb.ret(x), sb.ret(x)), "bad-argument"),
        (lambda sb, x: sb.case(x, int), "bad-argument"),
        (lambda sb, x: ry.Function([x, x], x), "bad-argument"),
        (lambda sb, x: ry.Function(["x"], x), "bad-argument"),
        (lambda sb, x: ry.infer(ry.Function([x])), "missing-return"),
        (lambda sb, x: ry.infer(ry.Function([], x)), "unknown-name"),
        (lambda sb, x: ry.Module(x + 1), "bad-argument"),
        (lambda sb, x: ry.var("y", shape=(-1,)), "bad-annotation"),
        (lambda sb, x: 1 if x > 0 else 2, "unsupported-python"),
        (lambda sb, x: np.asarray(x), "unsupported-python"),
        (lambda sb, x: list(x), "unsupported-python"),
    ],
)
def test_misuse_is_named_and_placed(misuse, code):
    found = mistake(misuse, ry.ScopeBuilder(), ry.var("x"))
    assert (found.code, found.labels[0].span.file) == (code, __file__)
