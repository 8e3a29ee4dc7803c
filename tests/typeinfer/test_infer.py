"""Inferred types, and the work that it takes to find them."""

import sys
from typing import TypeVar

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, List, Nil, Tensor, ops, prelude
from tests.dsl import programs
from tests.dsl.oracles import assert_same, define, mistake

B, H, N = ry.dims("B H N")


def test_the_lstm_needs_no_annotation():
    state, w, u, b = Tensor[B, 64], Tensor[32, 256], Tensor[64, 256], Tensor[256]
    found = ry.infer(programs.lstm, List[Tensor[B, 32]], state, state, w, u, b)
    assert str(found.result) == "List[Tensor[B, 64]]"


def test_general_types():
    assert str(ry.infer(prelude.map)) == "((T0) -> T1, List[T0]) -> List[T1]"
    assert str(ry.infer(prelude.zip)) == "(List[T0], List[T1]) -> List[tuple[T0, T1]]"


def test_a_multiple_of_a_size_is_solved():
    @ry.function
    def f(w: Tensor[4 * H]) -> Tensor[H]:
        return ops.split(w, 4)[0]

    assert ry.infer(f, Tensor[256]).result == Tensor[64]
    assert mistake(ry.infer, f, Tensor[255]).code == "shape-mismatch"


def test_tuples_unify_with_unknown_fields():
    @ry.function
    def f(flag, a, b):
        return (ops.ones(2), ops.ones(3)) if flag else (a, b)

    assert str(ry.infer(f)) == "(bool, Tensor[2], Tensor[3]) -> tuple[Tensor[2], Tensor[3]]"


@pytest.mark.parametrize("f", [lambda x: ops.split(x, 2), lambda x: ops.split(x, 2, axis=0)])
def test_split_is_along_axis_zero(f):
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    assert_same(ry.function(f)(x), np.split(x, 2))


@pytest.mark.parametrize(
    "f",
    [
        lambda flag, n: ops.ones(3) if flag else ops.ones(n),
        lambda flag, n: ops.ones(n) if not flag else ops.ones(3),
    ],
)
def test_a_fixed_and_an_unknown_size_join_as_unknown(f):
    model = ry.function(f)
    assert ry.infer(model, bool, int).result == Tensor[None]
    assert [model(flag, 5).shape for flag in (True, False)] == [(3,), (5,)]


def test_an_unknown_size_is_narrowed_only_by_a_check():
    @ry.function
    def f(n) -> Tensor[3]:
        return ops.ones(n)

    assert f(3).shape == (3,)
    assert mistake(f, 4).code == "shape-mismatch"
    assert mistake(ry.function(lambda n: ops.ones(n) + ops.ones(3)), 1).code == "shape-mismatch"


def test_folds_need_no_annotation_and_a_constructor_is_a_function():
    def flip(f):
        return lambda a, b: f(b, a)

    flip = ry.function(flip)
    assert ry.function(lambda xs: prelude.foldl(lambda a, b: a + b, 0, xs))([1, 2, 3]) == 6
    assert ry.function(lambda xs: prelude.foldl(flip(Cons), Nil(), xs))([1, 2, 3]) == [3, 2, 1]


@pytest.mark.parametrize("order", [1, -1])
def test_mutual_recursion_in_either_order_takes_no_stack(order, monkeypatch):
    monkeypatch.setenv("RELAYISH_DEPTH_LIMIT", "10")
    both = [
        "@ry.function\ndef even(n):\n    return True if n == 0 else odd(n - 1)\n",
        "@ry.function\ndef odd(n):\n    return False if n == 0 else even(n - 1)\n",
    ]
    assert not define("".join(both[::order])).even(100_001)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_a_literal_takes_the_dtype_that_it_meets(dtype):
    assert ry.function(lambda x: x * 2 + len(x))(np.ones(2, dtype)).dtype == dtype


def test_an_int64_keeps_every_bit():
    assert ry.function(lambda n: n + 1)(np.int64(2**62)) == 2**62 + 1


def test_one_type_variable_is_one_type():
    T = TypeVar("T")

    @ry.function
    def pick(flag, a: T, b: T) -> T:
        return a

    assert pick(True, 1.0, 2.0) == 1
    assert mistake(pick, True, 1.0, (1.0, 2.0)).code == "type-mismatch"


def test_a_long_program_may_call_a_function_more_often_than_the_limit(monkeypatch):
    monkeypatch.setattr("relayish.typeinfer.infer.MOST_INSTANCES", 10)
    step, w = ry.function(lambda x, w: x @ w), ry.var("w")
    x = y = ry.var("x")
    for _ in range(100):
        y = step(y, w)
    assert ry.infer(ry.Function([x, w], y), Tensor[2], Tensor[2, 2]).result == Tensor[2]


def work(action):
    """The number of calls that `action` makes, of Python and of C functions."""
    count = 0

    def tick(frame, event, arg):
        nonlocal count
        count += event in ("call", "c_call")

    before = sys.getprofile()
    sys.setprofile(tick)
    try:
        action()
    finally:
        sys.setprofile(before)
    return count


def body(*lines):
    def source(n):
        repeated = "".join(f"    {line.format(i=i)}\n" for i in range(n) for line in lines)
        return f"@ry.function\ndef main(x, w):\n    xs = Nil()\n{repeated}    return x, xs\n"

    return source


def functions(call):
    def source(n):
        one = "@ry.function\ndef f{j}(x, w):\n    return " + call + "\n"
        text = "".join(one.format(i=i, j=i + 1) for i in range(n))
        return f"f0 = ry.function(lambda x, w: x)\n{text}main = f{n}\n"

    return source


SHAPES = {
    "block": body("x = ops.tanh(x @ w) + 1"),
    "branches": body("if x.sum() > {i}:", "    x = x @ w"),
    "returns": body("if x.sum() > {i}:", "    return x @ w, xs"),
    "loops": body("for row in w:", "    x = x + row"),
    "list": body("xs = Cons(x * {i}, xs)"),
    "tuples": body("x, y = ops.split(ops.concatenate([x, x]), 2)"),
    "closures": body("x = (lambda y: y + x)(x)"),
    "library": body("x = prelude.foldl(ops.add, x, w)"),
    "functions": functions("f{i}(x @ w, w) + 1"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_ten_times_the_program_is_at_most_twelve_times_the_work(name):
    def cost(n):
        main = define(SHAPES[name](n)).main
        return work(lambda: ry.infer(main, Tensor[B], Tensor[B, B]))

    assert cost(200) <= 12 * cost(20)


def test_calls_that_double_at_each_level_share_their_work():
    main = define(functions("f{i}(x, w) + f{i}(x, w)")(40)).main
    assert ry.infer(main, Tensor[B], Tensor[B, B]).result == Tensor[B]
