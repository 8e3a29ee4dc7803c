"""Other ways to write a model reach the code that the usual way does."""

import numpy as np
import pytest

import relayish as ry
from relayish import Tensor, nn, ops, workloads
from relayish.bench import spellings
from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.passes import traits
from tests.compare import assert_same, every_way
from tests.generated.growth import work

CASE = spellings.spelt(5, 1, 24, 16)


def operators(run, *args, names):
    lets = (x for f in run.program(*args).functions.values() for x in walk.all_lets(f.body))
    return [let.expr for let in lets if traits.is_op(let.expr, *names)]


@pytest.mark.parametrize("name", ["weights in state", "columns", "vectors", "transposed", "einsum"])
def test_weights_are_packed_and_inputs_batched(name):
    case, args = CASE.variants[name], CASE.examples[0]
    expected = ry.interpret(CASE.module, CASE.params)(*args)
    run = every_way(case.module, *args, params=case.params, expected=expected)
    products = operators(run, *args, names=("matmul", "matmul_add"))
    assert len(products) == 2 and all(isinstance(x.args[1], ir.Weight) for x in products)
    assert "hoisted out of the loop and batched" in run.explain()


def cached(xs, layers):
    caches = [np.zeros((1, len(layer["w"])), np.float32) for layer in layers]
    for x in xs:
        y, longer = x, []
        for layer, cache in zip(layers, caches):  # noqa: B905
            rows: Tensor[None, None] = np.concatenate([cache, y[None]])
            y = np.tanh((y + rows[-2]) @ layer["w"])
            longer.append(rows)
        caches = longer
    return caches


def test_a_list_of_layers_with_a_list_of_caches(normal):
    layers, xs = [{"w": normal(8, 20)}, {"w": normal(20, 4)}], normal(400, 8)
    expected = cached(xs[:30], layers)
    run = every_way(ry.function(cached), xs[:30], params={"layers": layers}, expected=expected)
    assert all(isinstance(x.args[1], ir.Weight) for x in operators(run, xs, names=["matmul"]))
    assert (work(run, xs) < 16 * work(run, xs[:40])).all()


def test_a_list_that_changes_its_length_stays_a_list(normal):
    def model(xs, ys):
        kept = [ys[0], ys[1]]
        for x in xs:
            first = kept[0]
            kept = [x] if x[0] > 0 else [x + first, first, first]
            for y in kept:
                ys = ys + y
        return kept, ys

    args = normal(9, 3), normal(2, 3)
    every_way(ry.function(model), *args, expected=model(*args))


def test_a_cache_of_keys_is_appended_to():
    module, params, inputs = workloads.attention(steps=3, batch=2, hidden=8, heads=2)
    assert ry.compile(module, params).explain(*inputs).count("appends, and does not copy") >= 1
    assert "abs" not in str(ry.Module(nn.cached_attention))


def test_an_earlier_length_keeps_its_rows(normal):
    def model(xs):
        ys: Tensor[None, 3] = xs[:1]
        kept = []
        for x in xs:
            before = ys
            ys = np.concatenate([ys, x[None]])
            kept.append(np.concatenate([before, -x[None]]))
            if x[0] > 1:
                ys = np.concatenate([before, 2 * x[None]])
        return ys, kept

    xs = normal(20, 3)
    every_way(ry.function(model), xs, expected=model(xs))


@pytest.mark.parametrize("index", [5, -6, 2**62, -(2**63)])
def test_an_index_outside_a_list_fails_as_it_did(index, normal):
    @ry.function
    def model(xs, ids):
        return [xs[i] for i in ids]

    xs, run = list(normal(5, 2)), ry.compile(model)
    assert_same(run(xs, [3, -5, 4, 0, -1, 2]), [xs[i] for i in [3, -5, 4, 0, -1, 2]])
    with pytest.raises(ry.Error) as expected:
        ry.interpret(model)(xs, [2, index])
    with pytest.raises(ry.Error) as given:
        run(xs, [2, index])
    assert given.value.diagnostics[0].message == expected.value.diagnostics[0].message


def test_a_chunk_stops_at_the_loop_s_bound(normal):
    @ry.function
    def model(xs, n, w):
        h = ops.zeros(64)
        for t in range(n):
            h = ops.tanh(xs[t] @ w + h)
        return h

    run, xs = ry.compile(model, {"w": normal(64, 64)}), normal(300, 64)
    assert (work(run, xs, 2) == work(run, xs[:2], 2)).all()


def test_a_chunk_counts_what_its_items_look_up(normal, monkeypatch):
    def model(ids, h, docs, w):
        for i in ids:
            h = np.tanh(h + np.tanh(docs[i] @ w).mean(0))
        return h

    monkeypatch.setenv("RELAYISH_MEMORY_LIMIT", "200M")
    args = np.arange(100) % 2, normal(32), normal(2, 20_000, 32), normal(32, 32) / 6
    assert_same(ry.compile(ry.function(model), {"w": args[3]})(*args[:3]), model(*args), 1e-3)
