import copy
import pickle
from typing import Generic, TypeVar

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, List, Nil, Some, Tensor, nn, ops, prelude, workloads
from relayish.ir.lists import from_items
from tests.compare import assert_same
from tests.dsl.oracles import define, mistake
from tests.service import processes

T, H = TypeVar("T"), ry.dims("H")


def again(value):
    return pickle.loads(pickle.dumps(value))


def local_types():
    class Chain(ry.Data, Generic[T]): ...

    class End(Chain[T]):
        x: Tensor[H]

    class Link(Chain[T]):
        item: T
        rest: Chain[T]

    return End, Link


@ry.function
def pool(x, scale=2.0, *, how="mean", then=ops.tanh):
    return then(scale * (x.max(0) if how == "max" else x.mean(0)))


@pytest.mark.parametrize("name", ["lstm", "tree_lstm", "mlp"])
def test_a_module_and_its_interpreted_model(name):
    module, params, inputs = getattr(workloads, name)()
    assert again(module) == module == copy.deepcopy(module) and str(again(module)) == str(module)
    run = ry.interpret(module, params)
    assert_same(again(run)(*again(inputs)), run(*inputs), 0)


def test_weights_stay_read_only():
    (weight,) = again(ry.Module(pool, {"x": np.ones((2, 3), np.float32)})).weights.values()
    assert not weight.flags.writeable


def test_the_deepest_nesting():
    lines = [f"{'    ' * depth}if x > {depth}:" for depth in range(1, 80)]
    text = "\n".join(["@ry.function", "def f(x):", *lines, "    " * 80 + "x = -x", "    return x"])
    assert again(ry.Module(define(text).f))(100) == -100


def test_values_keep_their_classes_their_depth_and_their_sharing():
    End, Link = local_types()
    chain = End(np.ones(2))
    rose = prelude.Rose(0, Nil())
    for number in range(5000):
        chain, rose = Link(number, chain), prelude.Rose(number, Cons(rose, Nil()))
    assert again(chain) == chain == copy.deepcopy(chain) and type(again(chain)) is Link
    assert again(rose) == rose
    shared = nn.Leaf(np.ones(2))
    for _ in range(60):
        shared = nn.Branch(shared, shared)
    assert (copied := again(shared)).left is copied.right
    mixed = Some((ry.Record(a=[1, 2], b=Cons(1.5, Nil())), ()))
    assert again(mixed) == mixed


@pytest.mark.parametrize("rows", [0, 3])
def test_a_list_of_rows_still_stacks(rows):
    copied = again(from_items(np.ones((rows, 2), np.int32)))
    assert isinstance(copied, List) and len(copied) == rows
    assert_same(np.asarray(copied), np.ones((rows, 2), np.int32))


def test_a_value_that_contains_itself_is_refused():
    items = []
    items.append(value := Some(items))
    assert "contains itself" in mistake(pickle.dumps, value).message


def test_defaults_and_options(normal):
    x = normal(3, 2)
    run = again(ry.interpret(pool))
    assert_same(run(x), np.tanh(2 * x.mean(0)))
    assert_same(run(x, 3.0, how="max"), np.tanh(3 * x.max(0)))
    bound = again(again(ry.interpret(pool, {"how": "max", "then": ops.exp})))
    assert_same(bound(x), np.exp(2 * x.max(0)))


def test_a_layer_takes_a_state_that_it_was_not_pickled_with(normal):
    w, xs, h = {"weight_ih": normal(6, 3), "weight_hh": normal(6, 2)}, normal(4, 1, 3), normal(1, 2)
    run = again(ry.interpret(nn.gru, {"w": w}))
    assert_same(run(xs, h, reverse=True), nn.gru(xs, w, h, reverse=True), 0)


def test_other_options_never_meet_other_weights(monkeypatch):
    sent = pickle.dumps(ry.interpret(pool))
    other = define("@ry.function\ndef pool(x, scale=2.0, *, how='mean', then=0):\n    return x")
    monkeypatch.setitem(globals(), "pool", other.pool)
    assert "is different here" in mistake(pickle.loads(sent), np.ones(2), how="max").message


def test_a_stranger_with_another_processor_compiles_once(tmp_path):
    """The receiver has neither the function nor the classes, and shares the sender's cache."""
    End, Link = local_types()
    w = np.float32([[0.5, -1], [2, 0.25]])

    @ry.function
    def walk(chain, i):
        match chain:
            case End(x):
                return End(x @ w * x[i])
            case Link(n, rest):
                return Link(n + 1, walk(rest, i))

    run, chain = ry.compile(walk, threads=1), Link(1, Link(2, End(np.float32([1, 2]))))
    expected = run(chain, 1)
    (tmp_path / "model").write_bytes(pickle.dumps(run))
    (tmp_path / "chain").write_bytes(pickle.dumps(chain))
    script = """
        from pathlib import Path
        from relayish import cache
        from relayish.backend import target
        from relayish.runtime import system

        triple, _, features = target.processor()
        target.processor, system.processor = lambda: (triple, "generic", ""), lambda: "generic"
        written, write = [], cache.write
        cache.write = lambda name, *content: (written.append(name), write(name, *content))
        for task in range(3):
            run, chain = (pickle.loads(Path(name).read_bytes()) for name in ("model", "chain"))
            result = run(chain, 1)
        assert sum("artefact" in name for name in written) == 1
        assert "128-bit" in run.explain()
        try:
            run(chain, 2)
        except ry.Error as failure:
            Path("reply").write_bytes(pickle.dumps((result, failure)))
    """
    processes.run(tmp_path, script)
    result, failure = pickle.loads((tmp_path / "reply").read_bytes())
    assert_same(result, expected)
    assert failure.diagnostics[0].labels[0].span.file == __file__ and "x[i]" in str(failure)
