"""Gradients through every kind of control flow and data, against finite differences."""

import os
from collections.abc import Callable

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, List, Nil, Nothing, Some, Tensor, nn, ops, prelude
from tests.passes.gradient.checks import check_gradient

THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))
random = np.random.default_rng(1)
CASES = {}


def normal(*shape):
    return random.standard_normal(shape) * 0.7


def case(*args, native=False):
    def register(f):
        CASES[f.name] = (f, args, native or THOROUGH)
        return f

    return register


def tree(leaves, leaf):
    if leaves == 1:
        return nn.Leaf(leaf())
    left = int(random.integers(1, leaves))
    return nn.Branch(tree(left, leaf), tree(leaves - left, leaf))


W, V, XS = normal(3, 3), normal(3), normal(6, 3)


@case(W, V)
@ry.function
def straight(w, x):
    return ops.sum(ops.tanh(x @ w) * x)


@case(W, V, XS)
@ry.function
def branches(w, h, xs):
    for x in xs:
        if x[0] > 0:
            h = ops.tanh(h @ w + x)
        elif x[1] > 0:
            h = h * x
    return ops.sum(h)


@case(W, V, XS)
@ry.function
def breaks_and_continues(w, h, xs):
    total = h[0]
    for t, x in enumerate(xs):
        h = ops.tanh(w @ h + x @ w)
        if t == 1:
            continue
        total = total + h[1]
        if t == 4:
            h = h * total
            break
        h = h * 0.5
    return total + ops.sum(h * h)


@case(W, V, XS, 2)
@ry.function
def returns_from_nested_loops(w, h, xs, stop):
    for i in range(len(xs)):
        for j in range(i):
            h = ops.tanh(h @ w + xs[j])
            if j == stop:
                return ops.sum(h * xs[i])
    return h[0]


CASES["never_returns_early"] = (returns_from_nested_loops, (W, V, XS, 99), THOROUGH)


@case(normal()[()] + 3)
@ry.function
def runs_until_small(x):
    while x > 0.1:
        x = x / (1.5 + ops.sin(x) ** 2)
    return x


@ry.function
def recurrent(xs, h, w):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            h = ops.tanh(x @ w["in"] + h @ w["state"] + w["bias"])
            return Cons(h, recurrent(rest, h, w))


CELL = {"in": normal(3, 4), "state": normal(4, 4), "bias": normal(4)}


@case(list(normal(5, 2, 3)), normal(2, 4), CELL, native=True)
@ry.function
def list_recursion(xs, h, w):
    return ops.sum(ops.stack(recurrent(xs, h, w)) ** 2)


@case(normal(0, 2, 3), normal(2, 4), CELL)
@ry.function
def no_steps(xs, h, w):
    for y in recurrent(xs, h, w):
        h = h + y
    return ops.sum(h * h)


@case([normal(n, 3) for n in (2, 2, 0, 5, 1)], W)
@ry.function
def ragged(xs, w):
    ys = prelude.map(lambda x: ops.tanh(x @ w), xs)
    return ops.sum(ops.cumsum(ops.concatenate(ys), 0) ** 2)


@case([(normal(3), i % 3, normal(3)) for i in range(4)], W)
@ry.function
def list_of_tuples(items, w):
    total = w[0, 0]
    for x, label, y in items:
        total = total * 0.5 + (y @ w)[label] * x[0]
    return total


@case(list(XS), V)
@ry.function
def reads_part_of_a_list(xs, v):
    match xs:
        case Cons(a, Cons(_, rest)):
            return ops.sum(a * rest[1] * v + prelude.reverse(xs)[1] * xs[-1]) * len(rest)
        case _:
            return v[0]


@case(XS, V)
@ry.function
def growing_state(xs, query):
    cache: Tensor[None, 3, ry.float64] = xs[:1]
    for x in xs:
        cache = ops.concatenate([cache, (ops.softmax(cache @ query) @ cache * x)[None]])
    return ops.sum(cache * cache)


@case(XS, W)
@ry.function
def writes_rows(xs, w):
    ys = xs * 2
    for t in range(1, len(xs)):
        ys = ops.scatter(ys, t, ops.tanh(ys[t - 1] @ w + xs[t - 1 : t + 1, 0].sum()))
    return ops.sum(ys * ys)


@case(normal(2, 6, 3), W)
@ry.function
def counts_through_rows(xs, w):
    h = xs[:, 0]
    for t in range(1, xs.shape[1] - 1):
        h = ops.tanh(xs[:, t] @ w + h @ w) * xs[:, t]
    for t in range(-1, -6, -2):
        h = ops.tanh(xs[:, t] @ w + h)
    for t in range(9, 2):
        h = ops.tanh(xs[t] @ w)[:2] + h
    return ops.sum(h)


@case(normal(7, 3), W, np.array([1, 6, 1, 0, -1]))
@ry.function
def embeds(table, w, tokens):
    h = table[0]
    for token in tokens:
        h = ops.tanh(table[token] @ w + h * table[ops.argmax(h)])
    return ops.sum(h)


@case([{"w": normal(3, 3), "b": normal(3)} for _ in range(3)], XS)
@ry.function
def list_of_layers(layers, xs):
    total = xs[0, 0]
    for x in xs:
        for layer in layers:
            x = ops.tanh(x @ layer.w + layer.b)
        total = total + x[0]
    return total


@ry.function
def encode(t, table, w):
    match t:
        case nn.Leaf(word):
            return ops.tanh(table[word] @ w), table[word, 0]
        case nn.Branch(left, right):
            (a, p), (b, q) = encode(left, table, w), encode(right, table, w)
            h = ops.tanh(a @ w + b * a)
            return h, p + q + h[0]


@ry.function
def encode_fixed(t, table: Tensor[5, 3, ry.float64], w: Tensor[3, 3, ry.float64]):
    return encode(t, table, w)


@case([tree(n, lambda: int(random.integers(5))) for n in (7, 1, 4)], normal(5, 3), W)
@ry.function
def forest(trees, table, w):
    total = w[0, 0]
    for t in trees:
        total = total + encode_fixed(t, table, w)[1]
    return total


@ry.function
def weighted(t, scale, a, b):
    match t:
        case nn.Leaf(x):
            return (x * scale) @ a
        case nn.Branch(left, right):
            return ops.tanh(weighted(left, scale * 0.9, a, b) @ b - weighted(right, -scale, a, b))


@case(tree(6, lambda: normal(3)), V, W)
@ry.function
def one_weight_passed_twice(t, scale, w):
    return ops.sum(weighted(t, scale, w, w))


@ry.function
def fold_fixed(t, w: Tensor[3, 3, ry.float64]):
    match t:
        case nn.Leaf(x):
            return ops.tanh(x @ w)
        case nn.Branch(left, right):
            return ops.tanh(fold_fixed(left, w) @ w) * fold_fixed(right, w)


@case(tree(5, lambda: normal(3)), W)
@ry.function
def tree_used_twice(t, w):
    return ops.sum(fold_fixed(t, w) * fold_fixed(nn.Branch(t, nn.Leaf(w[0])), w * w))


@case(prelude.Rose(V, [prelude.Rose(XS[0], []), prelude.Rose(XS[1], [prelude.Rose(XS[2], [])])]), W)
@ry.function
def rose(t, w):
    def node(x, children):
        return prelude.foldl(lambda h, child: ops.tanh(h + child @ w), x, children)

    return ops.sum(prelude.tree_fold(node, prelude.tree_map(ops.sin, t)))


@ry.function
def ping(x, w, n):
    return x if n <= 0 else pong(ops.tanh(x @ w), w, n - 1) * pong(x, w, n - 2)


@ry.function
def pong(x, w, n):
    return x if n <= 0 else ping(x * x, w * 0.9, n - 1) + ping(ops.sin(x), w, n - 2)


@case(V, W, 4)
@ry.function
def mutual_recursion(x, w, n):
    return ops.sum(ping(x, w, n))


@ry.function
def compose(f, g):
    return lambda x: g(f(x))


@ry.function
def scaling(by):
    return lambda x: ops.tanh(x * by)


@case(XS, V)
@ry.function
def chain_of_closures(xs, v):
    f = scaling(v)
    for x in xs:
        f = compose(f, scaling(x + 1))
    return ops.sum(f(v) * f(xs[0]))


class Layer(ry.Data):
    apply: Callable[[Tensor[3, ry.float64]], Tensor[3, ry.float64]]
    bias: Tensor[3, ry.float64]


@case(XS, V)
@ry.function
def closures_in_data(xs, v):
    layers: List[Layer] = Nil()
    for x in xs:
        layers = Cons(Layer(scaling(x) if x[0] > 0 else ops.sin, x * v), layers)
    for layer in layers:
        v = layer.apply(v) + layer.bias
    return ops.sum(v)


@case(XS)
@ry.function
def options(xs):
    best = Nothing()
    for x in xs:
        match best:
            case Some((score, _)):
                if x[0] > score:
                    best = Some((x[0], x * score))
            case Nothing():
                best = Some((x[0], x))
    score, row = prelude.value_or(best, (xs[0, 0], xs[0]))
    return score * ops.sum(row)


@pytest.mark.parametrize("name", CASES)
def test_against_finite_differences(name):
    f, args, native = CASES[name]
    gradients = check_gradient(f, *args, native=native)
    assert len(gradients) == sum(not isinstance(x, int) for x in args) - (name == "embeds")


def test_what_lies_past_an_early_exit_is_not_read():
    @ry.function
    def f(w, xs, count):
        h = w[0]
        for t, x in enumerate(xs):
            if t == count:
                break
            h = ops.tanh(x @ w + h)
        for t in range(count):
            h = ops.tanh(xs[t] @ w + h)
        return ops.sum(h)

    check_gradient(f, W, np.concatenate([XS, XS * np.nan]), len(XS), argnums=(0,))


TWICE = {
    "runs_until_small": 0, "breaks_and_continues": 0, "list_recursion": 1, "embeds": 0,
    "forest": 2, "mutual_recursion": 1, "chain_of_closures": 0, "ragged": 1,
}  # fmt: skip


@pytest.mark.parametrize("name", CASES if THOROUGH else TWICE)
def test_a_gradient_of_a_gradient(name):
    f, args, _ = CASES[name]
    arrays = [i for i, x in enumerate(args) if getattr(x, "dtype", None) == np.float64]
    position = TWICE.get(name, arrays[0] if arrays else None)
    if position is not None:
        params = [ry.var(f"x{i}") for i in range(len(args))]
        norm = ry.Function(params, ops.sum(ry.grad(f, position)(*params) ** 2))
        check_gradient(norm, *args, native=THOROUGH)
