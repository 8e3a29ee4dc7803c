"""`ry.vmap`, beside JAX and beside the items run one by one in plain Python."""

import numpy as np
import pytest

import relayish as ry
from relayish import Tensor, ops
from tests.compare import assert_same, every_way

ENGINES = pytest.mark.parametrize("engine", [ry.interpret, ry.compile])


def attention(q, k, v):
    scores = 1 + (q @ k.T) ** 2
    return scores / scores.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize(
    ("in_axes", "out_axes"), [(0, 0), ((0, None, None), 1), ((1, 0, 2), -1), ((None, None, -1), 0)]
)
def test_axes_are_jax_s(in_axes, out_axes, normal):
    jax = pytest.importorskip("jax")
    args = normal(3, 3, 3, 3)
    args = [
        x[0] if axis is None else x for x, axis in zip(args, np.resize(in_axes, 3), strict=True)
    ]
    expected = jax.vmap(attention, in_axes, out_axes)(*args)
    every_way(
        ry.vmap(ry.function(attention), in_axes, out_axes), *args, expected=np.asarray(expected)
    )


def test_structures_and_nesting(normal):
    @ry.function
    def model(p, xs):
        def one(p, x):
            return {"y": x @ p["w"] + p["b"], "same": p["w"].sum()}

        rows = ry.vmap(one, ({"w": None, "b": 0}, 0), {"y": 0, "same": None})
        return ry.vmap(lambda xs: rows(p, xs))(xs)

    p, xs = {"w": normal(4, 5), "b": normal(3, 5)}, normal(2, 3, 4)
    expected = ry.Record(y=xs @ p["w"] + p["b"], same=np.full(2, p["w"].sum()))
    every_way(model, p, xs, expected=expected)
    assert ry.compile(model)(p, xs[:0]).y.shape == (0, 3, 5)


def decode(h, table, w):
    tokens = []
    while len(tokens) < 12:
        h = np.tanh(h @ w + table[len(tokens)])
        if h[0] > 0.6:
            break
        tokens.append(np.argmax(h))
    return tokens, h


def test_requests_that_stop_at_different_steps(normal):
    hs, table, w = normal(7, 64), normal(12, 64) / 3, normal(64, 64) / 8
    tokens, last = zip(*(decode(h, table, w) for h in hs), strict=True)
    assert len(set(map(len, tokens))) > 2
    mapped = ry.vmap(ry.function(decode), (0, None, None))
    run = every_way(
        mapped, hs, params={"table": table, "w": w}, expected=([*tokens], np.stack(last))
    )
    assert "batched over the items" in run.explain()


@ry.function
def last_state(xs, w):
    h = ops.zeros(len(w))
    for x in xs:
        h = ops.tanh((x + h) @ w)
    return h


def plain_state(xs, w, xp=np):
    h = xp.zeros(len(w), w.dtype)
    for x in xs:
        h = xp.tanh((x + h) @ w)
    return h


def test_a_list_gives_a_list_and_a_nan_stays_in_its_item(normal):
    w, given = normal(64, 64) / 8, [normal(n, 64) for n in (3, 0, 6, 1)]
    given[2][4, 7] = np.nan
    expected = [plain_state(xs, w) for xs in given]
    run = every_way(ry.vmap(last_state, (0, None)), given, w, expected=expected)
    assert [np.isnan(h).any() for h in run(given, w)] == [False, False, True, False]
    assert_same(run(given[:1], w), expected[:1])


def test_gradients_both_ways(normal):
    jax = pytest.importorskip("jax")
    xs, w = normal(5, 4, 64), normal(64, 64) / 8
    each = jax.grad(lambda w, xs: plain_state(xs, w, jax.numpy).sum())
    expected = np.asarray(jax.vmap(each, (None, 0))(w, xs))
    loss = ry.function(lambda w, xs: last_state(xs, w).sum())
    assert_same(ry.compile(ry.vmap(ry.grad(loss), (None, 0)))(w, xs), expected)
    total = ry.function(lambda w, xs: ry.vmap(loss, (None, 0))(w, xs).sum())
    assert_same(ry.compile(ry.grad(total))(w, xs), expected.sum(0), 1e-4)


@ENGINES
def test_the_first_item_to_fail_is_named(engine, normal):
    @ry.function
    def looked_up(ids, table, w):
        h = table[0]
        for i in ids:
            h = ops.tanh((table[i] + h) @ w)
        return h

    # Item 2 fails at an earlier step than item 1 does.
    ids, others = np.array([[0, 1, 2], [1, 1, 7], [9, 0, 0]]), (normal(4, 64), normal(64, 64))
    run = engine(ry.vmap(looked_up, (0, None, None)))
    with pytest.raises(ry.Error, match=r"(?s)index 7.*table\[i\].*in item 1 of"):
        run(ids, *others)
    assert run(ids % 4, *others).shape == (3, 64)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (((0, 0),), "sizes of the axes"),
        (((0, 0, 0),), "an item for each argument"),
        (((None, None),), "nothing to map over"),
        (((5, None),), "axis"),
        (((0.5, None),), "whole numbers"),
        (((0, None), None), "differs from one item"),
    ],
)
def test_mistakes(axes, message, normal):
    with pytest.raises(ry.Error, match=message):
        ry.compile(ry.vmap(last_state, *axes))(normal(2, 3, 4), normal(4, 4))


def test_it_is_saved_and_exported(normal, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    xs, w = normal(3, 5, 4), normal(4, 4)

    @ry.function
    def model(xs: Tensor[3, None, 4]):
        return ry.vmap(last_state, (0, None))(xs, w)

    expected = np.stack([plain_state(x, w) for x in xs])
    for name in ("m.rly", "m.onnx"):
        ry.save(model, tmp_path / name)
    assert_same(ry.compile(ry.load(tmp_path / "m.rly"))(xs), expected)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert_same(session.run(None, {"xs": xs})[0], expected)
