"""Branches, loops, lists, closures and data types, in each runtime."""

import os

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, List, Nil, Tensor, ops, prelude, workloads
from relayish.workloads.workload import default_sizes
from tests.dsl import programs
from tests.formats.exporting.runtimes import agree, assert_gives, operators, runner, write

THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))
LOOPS = {"Loop", "Scan", "WHILE"}
FUSED = {"LSTM", "GRU", "RNN", "UNIDIRECTIONAL_SEQUENCE_LSTM"}
NO_FORMAT_HAS = {
    "nested_recursion", "ackermann", "guards_are_lazy", "generic_data", "mutually_recursive_data",
    "optional_state", "function_as_loop_state",
}  # fmt: skip
SMALL = {"steps": 5, "batch": 2, "input": 6, "hidden": 8, "vocabulary": 11, "channels": 3}
SMALL |= {"height": 16, "length": 6, "heads": 2, "size": 8, "layers": 1, "blocks": 1}


@pytest.mark.parametrize("name", programs.CASES)
def test_the_programs_of_the_language(path, name):
    model, calls = programs.CASES[name]
    if name in NO_FORMAT_HAS or (name, path.suffix) == ("integers", ".tflite"):
        with pytest.raises(ry.Error, match="cannot-export"):
            write(model, path, *calls[-1])
        assert not path.exists()
        return
    usable = [args for args in calls if all(len(x) for x in args if isinstance(x, list | List))]
    for args in usable if THOROUGH else usable[-1:]:
        agree(model, path, args)


WORKLOADS = [
    (name, recurrence)
    for name in workloads.WITH_PEERS
    for recurrence in ("fused", "loop", "unrolled")
    if name != "tree_lstm" and (name, recurrence) != ("seq2seq", "unrolled")  # Data ends its loop.
    if THOROUGH or recurrence == "fused" or name in ("bilstm", "char_rnn")
]


@pytest.mark.parametrize("name, recurrence", WORKLOADS)
def test_the_workloads(path, name, recurrence):
    factory = getattr(workloads, name)
    module, params, inputs = factory(**{k: SMALL[k] for k in SMALL.keys() & default_sizes(factory)})
    agree(ry.Module(module, params), path, inputs, recurrence=recurrence, tolerance=1e-4)
    found = set(operators(path))
    assert recurrence == "fused" or not found & FUSED
    assert recurrence != "unrolled" or not found & LOOPS


@ry.function
def doubling(x: Tensor[None], most: int):
    ys = Nil()
    for i in range(most):
        x = x * 2
        if ops.sum(x) > 100:
            break
        if i != 1:
            ys = Cons(x, ys)
    return prelude.reverse(ys), x


def test_a_loop_that_leaves_early_with_a_list(path):
    ry.save(doubling, path)
    run = runner(path)
    for x, most in (([1, 2], 0), ([1, 2], 3), ([1, 2, 3], 20), ([99], 5)):
        assert_gives(run(np.float32(x), most), doubling(np.float32(x), most))


def test_a_bound_that_stands_for_no_bound(path):
    @ry.function
    def until_large(x: Tensor[()], most: int):
        for _ in range(most):
            if x > 100:
                break
            x = x * 2
        return x

    agree(until_large, path, *((np.float32(1), np.int64(n)) for n in (2**63 - 1, 2**32, 3, -5)))


def test_a_list_of_layers_that_differ_in_size(path, normal):
    @ry.function
    def chain(x: Tensor[None, None], first: Tensor[None, None], second: Tensor[None, None]):
        layers = Cons(first, Cons(second, Nil()))
        for w in layers:
            x = ops.tanh(x @ w)
        return x

    agree(
        ry.Module(chain, {"first": normal(3, 5), "second": normal(5, 2)}),
        path,
        (normal(6, 3),),
    )
    assert not LOOPS & set(operators(path))


def test_unrolled_early_exits_do_not_nest(path):
    @ry.function
    def halve(x: Tensor[2]):
        for _ in range(50):
            if x[0] < 1:
                break
            x = x * 0.75
        return x

    calls = [(np.float32([n, 1]),) for n in (0.5, 40, 1e30)]
    agree(halve, path, *calls, recurrence="unrolled", tolerance=1e-4)
    assert not LOOPS & set(operators(path))


def test_an_assertion_still_fails(path):
    @ry.function
    def positive(xs: Tensor[None]):
        for x in xs:
            assert x > 0, "an item is not positive"
        return xs * 2

    ry.save(positive, path)
    assert_gives(runner(path)(np.float32([1, 2])), np.float32([2, 4]))
    with pytest.raises(Exception, match="an item is not positive|out of bounds|GATHER"):
        runner(path)(np.float32([1, -2]))


def test_a_stream(path, normal):
    w = normal(3, 3) / 2

    @ry.function
    def step(x: Tensor[3], gain: Tensor[3], state: Tensor[3]):
        new = ops.tanh(x * gain + state @ w)
        return new * 2, new

    model = ry.stream(step, state={"state": 1}, over=["x", "gain"])
    write(model, path)
    for steps in (1, 6):
        args = normal(steps, 3), normal(steps, 3), normal(3)
        assert_gives(runner(path)(*args), ry.interpret(model)(*args))
