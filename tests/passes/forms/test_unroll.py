import numpy as np
import pytest

import relayish as ry
from relayish import Cons, Nil, Nothing, Some, Tensor, ops, prelude
from relayish.passes.forms import with_recurrence
from tests.passes.forms.checks import assert_same, core, count, loops, normal

W = normal(3, 3)
XS, H = normal(5, 2, 3), normal(2, 3)


@ry.function
def over_rows(xs, h):
    for x in xs:
        h = ops.tanh(x + h @ W)
    return h


@ry.function
def by_index(xs, h):
    for t in reversed(range(len(xs))):
        h = ops.tanh(xs[t] + h @ W)
    return h


@ry.function
def recursive(xs, h):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            h = ops.tanh(x + h @ W)
            return Cons(h, recursive(rest, h))


@ry.function
def even(xs, h):
    match xs:
        case Nil():
            return h
        case Cons(x, rest):
            return odd(rest, ops.tanh(h + x))


@ry.function
def odd(xs, h):
    match xs:
        case Nil():
            return -h
        case Cons(x, rest):
            return even(rest, ops.tanh(h * x))


@ry.function
def two_layers(xs, h):
    ys = ops.stack(prelude.scanl(lambda s, x: x + s @ W, h, xs), axis=1)
    return over_rows(ops.swapaxes(ys * 0.5, 0, 1), h)


@ry.function
def skipping(xs, h):
    for x in xs:
        h = ops.tanh(h)
        if ops.sum(x) > 0:
            continue
        h = h + x
    return h


@ry.function
def branching(xs, h):
    ys = Nil()
    for x in xs:
        if ops.sum(x) > 0:
            ys = Cons(x, ys)
        else:
            ys = Cons(x @ W, ys)
    return over_rows(ys, h)


@ry.function
def stopping(xs, h):
    for x in xs:
        h = ops.tanh(h + x)
        if ops.sum(h) > 0.5:
            break
    return h


@ry.function
def first_positive(xs):
    for x in xs:
        if ops.sum(ops.tanh(x)) > 0:
            return Some(x)
    return Nothing()


@ry.function
def searching(xs, h):
    return prelude.value_or(first_positive(xs), h) + h


CHAINS = [
    over_rows, by_index, recursive, even, two_layers, skipping, branching, stopping, searching,
]  # fmt: skip


@pytest.mark.parametrize("f", CHAINS, ids=lambda f: f.name)
@pytest.mark.parametrize("general", [False, True], ids=["fixed", "open"])
def test_full_unrolling_leaves_one_copy_of_the_step_for_each_item(f, general):
    unrolled = with_recurrence(core(f, XS, H, general=general), "unrolled", length=5)
    assert loops(unrolled) == 0 and count(unrolled, "tanh") == 5
    for seed in range(3):
        assert_same(unrolled, f, normal(5, 2, 3, seed=seed), H)


@pytest.mark.parametrize("f", CHAINS, ids=lambda f: f.name)
def test_a_factor_keeps_the_loop_and_serves_every_length(f):
    program = core(f, XS, H, general=True)
    unrolled = with_recurrence(program, "unrolled", factor=3)
    assert loops(unrolled)
    assert count(unrolled, "tanh") == 3 * count(with_recurrence(program, "loop"), "tanh")
    for length in (1, 3, 7):
        assert_same(unrolled, f, normal(length, 2, 3), H)


@pytest.mark.parametrize("length", [0, 1])
@pytest.mark.parametrize("f", [over_rows, by_index, two_layers], ids=lambda f: f.name)
def test_the_shortest_sequences(f, length):
    xs = normal(length, 2, 3)
    unrolled = with_recurrence(core(f, xs, H), "unrolled")
    assert loops(unrolled) == 0
    assert_same(unrolled, f, xs, H)


@pytest.mark.parametrize("f", [over_rows, by_index, recursive], ids=lambda f: f.name)
@pytest.mark.parametrize("length", [4, 6])
def test_an_assumed_length_is_checked_at_run_time(f, length):
    unrolled = with_recurrence(core(f, XS, H, general=True), "unrolled", length=5)
    with pytest.raises(ry.Error, match="unrolled for a sequence of length 5"):
        ry.interpret(ry.Module(unrolled))(normal(length, 2, 3), H)


def test_nested_loops_and_a_bounded_while():
    @ry.function
    def f(x):
        for i in range(4):
            for _ in range(i):
                x = ops.tanh(x + 1)
        n = 0
        while n < 3 and ops.sum(x) < 20:
            x, n = ops.exp(x), n + 1
        return x, n

    unrolled = with_recurrence(core(f, H), "unrolled")
    assert (loops(unrolled), count(unrolled, "tanh"), count(unrolled, "exp")) == (0, 6, 3)
    assert_same(unrolled, f, H)


def test_a_long_recursion_needs_no_deep_stack():
    xs = normal(1500, 2, 3)
    unrolled = with_recurrence(core(recursive, xs, H), "unrolled", length=1500)
    actual = ry.interpret(ry.Module(unrolled))(xs, H)
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(recursive(xs, H)))


@ry.function
def until_small(x):
    while ops.sum(x * x) > 0.1:
        for _ in range(2):
            x = x * 0.5
    return x


@ry.function
def very_long(x):
    for _ in range(10**9):
        x = x * 0.5
    return x


@ry.function
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@pytest.mark.parametrize(
    ("f", "args", "message", "line"),
    [
        (over_rows, (Tensor[None, 2, 3], H), "length of this loop is not known", "for x in xs"),
        (recursive, (XS, H), "length of this loop is not known", "recursive("),
        (until_small, (H,), "length of this loop is not known", "while"),
        (very_long, (H,), "more than 200,000 operations", "for _ in"),
        (over_rows, (Tensor[10**9, 2, 3], H), "more than 200,000 operations", "for x in xs"),
        (fibonacci, (5,), "not a simple chain", "fibonacci(n - 1)"),
    ],
)
def test_refusals_name_the_cause_and_the_place(f, args, message, line):
    with pytest.raises(ry.Error, match=message) as caught:
        with_recurrence(core(f, *args), "unrolled")
    (report,) = caught.value.diagnostics
    span = report.labels[0].span
    assert report.code == "cannot-unroll" and line in span.source.line(span.line)


@pytest.mark.parametrize(
    "options", [{"length": -1}, {"factor": 0}, {"factor": 2.0}, {"length": 2, "factor": 2}]
)
def test_bad_options(options):
    with pytest.raises(ry.Error, match="bad-argument"):
        with_recurrence(core(over_rows, XS, H), "unrolled", **options)


def test_an_unknown_form():
    with pytest.raises(ry.Error, match="did you mean `unrolled`"):
        with_recurrence(core(over_rows, XS, H), "unroled")


@pytest.mark.parametrize("form", ["fused", "loop"])
def test_nothing_unrolls_unasked(form):
    program = with_recurrence(core(over_rows, XS, H), form)
    assert (loops(program), count(program, "tanh")) == (1, 1)
