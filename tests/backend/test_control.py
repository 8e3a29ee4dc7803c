"""Every kind of control flow and data, against plain Python."""

import re
import subprocess
import sys
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, Nil, Nothing, Some, Tensor, ops, prelude
from tests.compare import assert_same, every_way, unoptimised

T = TypeVar("T")


class Tree(ry.Data, Generic[T]): ...


class Leaf(Tree):
    x: T


class Node(Tree):
    left: Tree
    right: Tree


@ry.function
def even(n):
    return True if n == 0 else odd(n - 1)


@ry.function
def odd(n):
    return False if n == 0 else even(n - 1)


@ry.function
def total(xs):
    match xs:
        case Nil():
            return 0
        case Cons(x, rest):
            return x + total(rest)


@ry.function
def tree_sum(tree):
    match tree:
        case Leaf(x):
            return x
        case Node(left, right):
            return tree_sum(left) + tree_sum(right)


@ry.function
def mirror(tree):
    match tree:
        case Leaf(x):
            return Leaf(x * 2)
        case Node(left, right):
            return Node(mirror(right), mirror(left))


def test_mutual_recursion_in_constant_stack(monkeypatch):
    every_way(even, 7, expected=False)
    monkeypatch.setenv("RELAYISH_MEMORY_LIMIT", str(1 << 20))
    assert not ry.compile(even)(100001)
    assert not unoptimised(even, 100001)


def test_a_non_tail_fold_over_a_million_elements():
    run = every_way(total, [1, 2, 3], expected=6)
    assert run(np.arange(10**6)) == unoptimised(total, np.arange(10**6)) == 499999500000


def test_a_tree_50000_deep():
    tree = Leaf(np.ones(3, np.float32))
    for i in range(50000):
        leaf = Leaf(np.ones(3, np.float32))
        tree = Node(tree, leaf) if i % 2 else Node(leaf, tree)
    doubled = ry.compile(mirror)(tree)
    assert_same(ry.compile(tree_sum)(doubled), np.full(3, 100002, np.float32))


def test_trees_in_and_out(normal):
    a, b = Leaf(normal(2)), Leaf(normal(2))
    shared = Node(a, b)
    expected = Node(Leaf(a.x * 2), Node(Leaf(b.x * 2), Leaf(a.x * 2)))
    every_way(mirror, Node(shared, a), expected=expected, plain=True)
    every_way(tree_sum, Node(shared, shared), expected=2 * (a.x + b.x))


def test_ackermann():
    @ry.function
    def ackermann(m, n):
        if m == 0:
            return n + 1
        return ackermann(m - 1, 1 if n == 0 else ackermann(m, n - 1))

    every_way(ackermann, 2, 3, expected=9, plain=True)


def test_closures_chosen_and_built_at_run_time(normal):
    @ry.function
    def compose(f, g):
        return lambda x: f(g(x))

    @ry.function
    def apply_all(x, scales):
        f = lambda y: y + 1  # noqa: E731
        for scale in scales:
            f = compose(f, scaler(scale) if scale > 0 else ops.tanh)
        return f(x)

    @ry.function
    def scaler(by):
        return lambda y: y * by

    x = normal(5)
    every_way(apply_all, x, [2.0, -1.0, 3.0], expected=np.tanh(x * 3) * 2 + 1, plain=True)


def test_continuations_and_functions_in_data():
    class Step(ry.Data):
        f: Callable[[int], int]

    @ry.function
    def factorial(n, then):
        return then(1) if n == 0 else factorial(n - 1, lambda r: then(r * n))

    @ry.function
    def main(n):
        steps = [Step(lambda r: r + n), Step(lambda r: r * 2)]
        return prelude.foldl(lambda r, step: step.f(r), factorial(n, lambda r: r), steps)

    every_way(main, 5, expected=250, plain=True)


def test_early_exits(normal):
    def search(rows, limit):
        seen = 0
        for i, row in enumerate(rows):
            if row[0] < 0:
                continue
            for j in range(len(row)):
                if row[j] > limit:
                    return i, j, seen
                if row[j] < -1:
                    break
                seen += 1
        return -1, -1, seen

    inner = ry.function(search)

    @ry.function
    def twice(rows, limit):
        return inner(rows, limit), inner(rows * 2, limit)

    rows = normal(9, 4)
    for limit in (1.0, 99.0):
        every_way(twice, rows, limit, expected=(search(rows, limit), search(rows * 2, limit)))


def test_nested_patterns_and_guards():
    @ry.function
    def merge(xs, ys):
        match xs, ys:
            case (Nil(), rest) | (rest, Nil()):
                return rest
            case Cons(x, rest), Cons(y, _) if x <= y:
                return Cons(x, merge(rest, ys))
            case _, Cons(y, rest):
                return Cons(y, merge(xs, rest))

    @ry.function
    def classify(options):
        match options:
            case [Some(0), *_]:
                return 0
            case [Nothing(), Some(n)]:
                return n
            case _:
                return -1

    every_way(merge, [1, 4, 9], [2, 3], expected=[1, 2, 3, 4, 9], plain=True)
    run = every_way(classify, [Nothing(), Some(7)], expected=7)
    assert [run([Some(0), Some(1)]), run([Some(1)]), run([])] == [0, -1, -1]


def test_rose_trees_and_the_prelude():
    @ry.function
    def main(tree, xs):
        evens = prelude.filter(lambda x: x % 2 == 0, xs)
        countdown = prelude.unfold(lambda n: Some((n, n - 1)) if n > 0 else Nothing(), 3)
        pairs = prelude.zip(prelude.reverse(xs), countdown)
        doubled = prelude.tree_map(lambda x: x * 2, tree)
        return prelude.tree_size(tree), doubled, evens, pairs, xs[-2], prelude.drop(xs, 3)

    def rose(k):
        return prelude.Rose(k, [prelude.Rose(2 * k, []), prelude.Rose(3 * k, [])])

    expected = (3, rose(2), [2, 4], [(4, 3), (3, 2), (2, 1)], 3, [4])
    every_way(main, rose(1), [1, 2, 3, 4], expected=expected, plain=True)


def test_state_swaps_and_views_of_the_state(normal):
    def shuffle(a, b, n):
        for _ in range(n):
            a, b = b.T, a + b[::-1]
        return a, b

    a, b = normal(3, 3), normal(3, 3)
    every_way(ry.function(shuffle), a, b, 5, expected=shuffle(a, b, 5), plain=True)


def test_updates_in_place_never_show_through_an_alias():
    @ry.function
    def fill(n):
        rows, kept = ops.zeros((n, 2)), Nil()
        for i in range(n):
            if i % 2 == 0:
                kept = Cons(rows, kept)
            rows = ops.scatter(rows, i, rows[i - 1] + 1)
        return rows, ops.sum(ops.stack(kept), axis=(1, 2))

    expected = np.repeat(np.float32([[1], [2], [3], [4]]), 2, 1), np.float32([6, 0])
    every_way(fill, 4, expected=expected)


def test_sizes_that_depend_on_data(normal):
    @ry.function
    def grow(x, n, short):
        seen: Tensor[None] = x[:0]
        for i in range(n):
            seen = ops.concatenate([seen, x[:i]])
        ragged = prelude.map(lambda k: x[:k], [1, 3])
        return (
            seen,
            ops.ones(3) if short else x[:n],
            ops.concatenate(prelude.reverse(ragged)),
            ragged,
        )

    x = normal(5)
    seen, joined = np.concatenate([x[:i] for i in range(4)]), np.concatenate([x[:3], x[:1]])
    run = every_way(grow, x, 4, False, expected=(seen, x[:4], joined, [x[:1], x[:3]]), plain=True)
    assert_same(run(x, 4, True)[1], np.ones(3, np.float32))


def test_more_nested_loops_than_python_allows():
    text = "import relayish as ry\n"
    for level in range(5):
        inner = f"f{level - 1}(x, n)" if level else "x + 1"
        loops = "".join(f"{'    ' * depth}for _ in range(n):\n" for depth in range(1, 6))
        text += f"@ry.function\ndef f{level}(x, n):\n{loops}{'    ' * 6}x = {inner}\n    return x\n"
    assert ry.compile(ry.parse(text))(5, 1) == 6


def test_an_empty_list_whose_items_have_no_known_type(normal):
    @ry.function
    def project(xs, h, w):
        for x in xs:
            h = h + x @ w
        return h

    h = normal(2)
    every_way(project, [], h, normal(3, 2), expected=h)


@pytest.mark.parametrize("backend", [ry.interpret, ry.compile])
@pytest.mark.parametrize(
    ("body", "n", "code", "words"),
    [
        (
            lambda x, n: x[n],
            3,
            "index-out-of-range",
            "index 3 is out of range for an axis of size 3",
        ),
        (lambda x, n: ops.take(x, ops.arange(2) * n), -4, "index-out-of-range", "index -4"),
        (lambda x, n: ops.unstack(x)[n], 5, "index-out-of-range", "a list of 3"),
        (lambda x, n: ops.arange(3) // n, 0, "arithmetic", "division by zero"),
        (lambda x, n: x + x[:n], 1, "shape-mismatch", "1"),
        (lambda x, n: ops.max(x[:n]), 0, "empty", "`max`"),
        (lambda x, n: ops.zeros(n), -2, "shape-mismatch", "negative"),
        (lambda x, n: ops.exp(ops.zeros((n, n))), 2**40, "limit", "memory"),
        (lambda x, n: ops.split(x[:n], 2), 3, "uneven-split", "3"),
    ],
)
def test_failures_are_located(backend, body, n, code, words):
    with pytest.raises(ry.Error) as caught:
        backend(ry.function(body))(np.ones(3, np.float32), n)
    (diagnostic,) = caught.value.diagnostics
    assert diagnostic.code == code and words in diagnostic.message
    span = diagnostic.labels[0].span
    assert (span.file, span.line) == (__file__, body.__code__.co_firstlineno)


@pytest.mark.parametrize("params", [{}, {"table": np.ones((3, 2))}])
def test_a_native_failure_names_the_calls_that_led_to_it(params):
    @ry.function
    def look(table, i):
        return table[i]

    @ry.function
    def main(tokens, table):
        return prelude.map(lambda i: look(table, i) * 2, tokens)

    with pytest.raises(ry.Error) as caught:
        ry.compile(main, params)([0, 9], *([] if params else [np.ones((3, 2))]))
    at = rf"\(\S+:{main.__wrapped__.__code__.co_firstlineno + 2}\)"
    (note,) = caught.value.diagnostics[0].notes
    assert re.fullmatch(f"in look, called from lambda {at}, called from main {at}", note)


def test_runaway_recursion_is_an_error_and_the_model_still_works(monkeypatch):
    @ry.function
    def down(n):
        return 0 if n == 0 else down(n - 1) + down(0) + 1

    monkeypatch.setenv("RELAYISH_MEMORY_LIMIT", str(1 << 24))
    run = ry.compile(down)
    with pytest.raises(ry.Error, match="limit"):
        run(-1)
    assert run(5) == 5


def test_a_loop_recycles_its_memory(monkeypatch, normal):
    @ry.function
    def churn(x, n):
        state = Some((x, [x]))
        for i in range(n):
            match state:
                case Some((y, ys)):
                    state = (
                        Some((ops.tanh(y) + ys[0], [y[::-1] * 0.5, x])) if i % 7 > 0 else Nothing()
                    )
                case Nothing():
                    state = Some((x, prelude.map(ops.exp, [x, x])))
        return tree_sum(Node(Leaf(prelude.value_or(state, (x, [x]))[0]), Leaf(x)))

    x = normal(100)
    monkeypatch.setenv("RELAYISH_MEMORY_LIMIT", str(1 << 16))
    run = every_way(churn, x, 10, plain=True)
    assert_same(run(x, 7 * 20000 + 10), run(x, 10))


SPIN = """
import os, signal, threading, relayish as ry

@ry.function
def spin(n):
    while n != 0:
        n = n % 7 + 1
    return n

signal.signal(signal.SIGINT, signal.default_int_handler)
run = ry.compile(spin)
run(0)
try:
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    run(1)
except KeyboardInterrupt:
    print("stopped", run(0))
"""


def test_ctrl_c_stops_a_loop_and_the_model_still_works():
    done = subprocess.run([sys.executable, "-c", SPIN], capture_output=True, text=True, timeout=120)
    assert done.stdout == "stopped 0\n", done.stderr
