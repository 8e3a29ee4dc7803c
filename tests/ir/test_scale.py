"""Very long and much shared programs, at Python's default recursion limit."""

import gc
import os
import sys
import weakref

import numpy as np

import relayish as ry
from tests.dsl.oracles import define, mistake

LONG = 100_000 if os.environ.get("RELAYISH_THOROUGH") else 20_000


def chain(length, step):
    x = y = ry.var("x")
    for _ in range(length):
        y = step(y)
    return ry.Function([x], y)


def test_a_very_long_chain_of_additions():
    assert sys.getrecursionlimit() <= 3000
    function = chain(LONG, lambda y: y + 1)
    assert ry.free_vars(function.body) == function.params
    built = ry.Module(function)
    assert ry.parse(str(built)) == built
    source = "@ry.function\ndef f(x):\n" + "    x = x + 1\n" * LONG + "    return x\n"
    written = ry.Module(define(source).f)
    assert written == built
    assert written(0) == LONG
    alive = weakref.ref(function), weakref.ref(written)
    del function, built, written
    gc.collect()
    assert [ref() for ref in alive] == [None, None]


def test_a_shared_graph_stays_shared():
    module = ry.Module(chain(60, lambda y: y + y))
    assert len(module._program.main.body.lets) == 60
    assert ry.parse(str(module)) == module
    assert module(np.float32(1)) == 2.0**60


def test_one_long_expression():
    assert define("f = ry.function(lambda x: x" + " + 1" * 900 + ")").f(0) == 900


def test_a_long_chain_of_calls():
    steps = [f"@ry.function\ndef f{i + 1}(x):\n    return f{i}(x) + 1\n" for i in range(1500)]
    module = ry.Module(define("f0 = ry.function(lambda x: x)\n" + "".join(steps)).f1500)
    assert module(0) == 1500
    assert ry.parse(str(module)) == module


def test_a_long_chain_of_elifs():
    cases = "".join(f"    elif x == {i}:\n        return {2 * i}\n" for i in range(1, 300))
    source = f"@ry.function\ndef f(x):\n    if x == 0:\n        return 0\n{cases}    return -1\n"
    assert define(source).f(299) == 598


def test_long_and_deep_values():
    xs = ry.Nil()
    for i in range(20_000):
        xs = ry.Cons(i, xs)
    assert xs == xs and len(xs) == 20_000 and repr(xs).endswith("19980 more])")
    assert ry.prelude.sum(xs) == sum(range(20_000))


def test_branches_nest_up_to_the_limit_and_no_further():
    def chained(count):
        cases = "".join(f"    elif x == {i}:\n        y = {2 * i}\n" for i in range(1, count))
        first = "@ry.function\ndef f(x):\n    y = -1\n    if x == 0:\n        y = 0\n"
        return define(f"{first}{cases}    return y\n").f

    module = ry.Module(chained(80))
    assert module(79) == 158 and ry.parse(str(module)) == module
    assert mistake(chained(81), 0).code == "limit"
