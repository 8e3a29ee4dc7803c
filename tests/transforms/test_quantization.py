import pickle

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, Nil, Tensor, nn, ops, prelude, workloads
from relayish.bench.own import arrays
from tests.compare import assert_same
from tests.passes.forms.checks import composites

SCHEMES = ["int8", "int8-weights", "float16", "bfloat16"]
_rng = np.random.default_rng(0)
W, U = (_rng.normal(0, 0.15, (48, 48)).astype(np.float32) for _ in range(2))
XS = _rng.normal(0, 1, (11, 3, 48)).astype(np.float32)


def stored(w, scheme):
    """With a scale for each column."""
    if not scheme.startswith("int8"):
        return w.astype(scheme).astype(np.float32)
    scale = abs(w).max(0) / np.float32(127)
    return np.rint(w / scale) * scale


def rounded(x):
    low, high = np.minimum(x.min(-1, keepdims=True), 0), np.maximum(x.max(-1, keepdims=True), 0)
    step = np.maximum((high - low) / 255, 1e-30)
    return np.minimum(np.rint(x / step), 255 - np.rint(-low / step)) * step


@ry.function
def dense(x, w):
    return x @ w


@ry.function
def cell(xs, h, w, u):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            h = ops.tanh(x @ w + h @ u)
            return Cons(h, cell(rest, h, w, u))


def small(scheme="int8", **options):
    return ry.quantize(ry.Module(cell, {"w": W, "u": U}), scheme, **options)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_cell_computes_what_the_scheme_says(scheme):
    module, each = small(scheme), rounded if scheme == "int8" else lambda x: x
    for run in (ry.interpret(module), ry.compile(module)):
        ys = np.asarray(run(XS, XS[0]))
        hs = np.concatenate([XS[:1], ys[:-1]])
        expected = np.tanh(each(XS) @ stored(W, scheme) + each(hs) @ stored(U, scheme))
        np.testing.assert_allclose(ys, expected, atol=1e-5)


SPELLINGS = {
    "right": lambda x, w: x @ w,
    "left": lambda x, w: (w.T @ x.T).T,
    "dense": lambda x, w: ops.dense(x, w.T),
    "vectors": lambda x, w: ops.stack(prelude.map(lambda row: row @ w, ops.unstack(x))),
    "halves": lambda x, w: ops.concatenate([x @ w[:, :24], x @ ops.split(w, 2, 1)[1]], 1),
    "called": lambda x, w: prelude.foldl(lambda _, pair: dense(pair[0], pair[1]), x, [(x, w)]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_scales_follow_the_output_channels_in_any_spelling(name):
    w = W * np.logspace(-6, 6, 48, dtype=np.float32)
    module = ry.quantize(ry.Module(ry.function(SPELLINGS[name]), {"w": w}))
    assert module.weights["w"].dtype == np.int8 and module.weights["w.scale"].shape == (1, 48)
    error = (ry.compile(module)(XS[0]) - XS[0] @ w) / abs(w).max(0)
    assert 0 < abs(error).max() < 0.1


SIZES = {
    "lstm": {"steps": 5}, "bilstm": {"steps": 5}, "layernorm_lstm": {"steps": 5},
    "tree_lstm": {"trees": 1}, "attention": {"steps": 5}, "resnet": {"blocks": 1, "image": 8},
    "seq2seq": {"steps": 4, "length": 4},
}  # fmt: skip


@pytest.mark.parametrize("name", SIZES)
def test_a_workload_shrinks_and_survives_every_round_trip(tmp_path, name):
    module, params, inputs = getattr(workloads, name)(**SIZES[name])
    narrow = ry.quantize(wide := ry.Module(module, params))
    for saved, file in ((wide, "wide.rly"), (narrow, "narrow.rly")):
        ry.save(saved, tmp_path / file)
    assert (tmp_path / "narrow.rly").stat().st_size < 0.36 * (tmp_path / "wide.rly").stat().st_size
    loaded = ry.load(tmp_path / "narrow.rly")
    assert narrow == pickle.loads(pickle.dumps(narrow)) == ry.parse(str(narrow), narrow.weights)
    assert ry.quantize(narrow) == narrow != wide
    run = ry.compile(loaded)
    for got, exact in zip(arrays(run(*inputs)), arrays(wide(*inputs)), strict=True):
        np.testing.assert_allclose(got, exact, atol=0.04 * abs(exact).max() * (got.dtype != int))
    assert "as integers" in run.explain() and "needs a copy" not in run.explain()


def test_batching_and_threads_change_no_bit():
    module, params, (xs,) = workloads.bilstm(steps=40, batch=8, input=256, hidden=256)
    narrow = ry.quantize(ry.Module(module, params))
    run = ry.compile(narrow, threads=1)
    whole = run(xs)
    assert "batched" in run.explain()
    np.testing.assert_array_equal(ry.compile(narrow, threads=2)(xs), whole)
    np.testing.assert_array_equal(run(xs[:, 3:5]), whole[:, 3:5])


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("run", [ry.interpret, ry.compile])
def test_zeros_nans_and_infinities_stay_in_their_rows(scheme, run):
    w, x = np.where(abs(W) < 0.01, 0.01, W), XS[:6, 0].copy()
    w[:, 7], x[0], x[1, 3], x[2, 5], x[3, :2], x[4] = 0, 0, np.nan, np.inf, -np.inf, x[4] * 1e-41
    got = run(ry.quantize(ry.Module(dense, {"w": w}), scheme))(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(got, x @ w, atol=0.04)
    assert not got[0].any() and not got[5, 7]


def test_small_sensitive_and_skipped_weights_stay():
    outlier, broken = np.full_like(W, 1e-4), W.copy()
    outlier[0], broken[0, 0] = 1, np.nan
    weights = {"w": W, "u": U, "tiny": W[:, :4], "added": W, "outlier": outlier, "broken": broken}

    @ry.function
    def model(x, p):
        return x @ p.w @ p.u @ p.outlier @ p.broken @ p.tiny, p.added + x[0]

    module = ry.quantize(
        ry.Module(model, {"p": {k: v.copy() for k, v in weights.items()}}), skip=["p.u"]
    )
    assert [name for name, x in module.weights.items() if x.dtype == np.int8] == ["p.w"]
    explained = ry.compile(module).explain(XS[0])
    assert "`p.w` is int8, multiplied as integers" in explained
    assert "`p.u` is not quantized" in explained


def test_an_embedding_has_a_scale_for_each_row():
    table = W * np.logspace(-6, 6, 48, dtype=np.float32)[:, None]
    module = ry.quantize(ry.Module(ry.function(lambda i, t: t[i]), {"t": table}))
    run, at = ry.compile(module), np.array([[0, 47], [-1, 9]])
    assert_same(run(at), stored(table.T, "int8").T[at])
    with pytest.raises(ry.Error, match="48"):
        run(at + 1)


def test_the_gradient_goes_straight_through():
    module = ry.quantize(ry.Module(dense, {"w": W}))
    slope = ry.grad(ry.function(lambda x: ops.sum(module(x) * XS[1])))
    for run in (ry.interpret, ry.compile):
        np.testing.assert_allclose(run(slope)(XS[0]), XS[1] @ stored(W, "int8").T, atol=1e-5)
    halved = ry.function(
        lambda x: ops.sum(ry.internal.round_to_float16(ry.internal.round_to_bfloat16(x)))
    )
    assert_same(ry.grad(halved)(XS[0]), np.ones_like(XS[0]))


def test_it_streams():
    @ry.function
    def step(x: Tensor[3, 48], state: Tensor[3, 48]):
        h = ops.tanh(x @ W + state @ U)
        return h * 2, h

    streamed = ry.stream(ry.quantize(step), state={"state": 1})
    got, _ = ry.compile(streamed)(XS, XS[0])
    np.testing.assert_allclose(got, 2 * np.asarray(small()(XS, XS[0])), atol=1e-5)


def test_the_three_forms_keep_it_quantized():
    w = {"weight_ih": np.tile(W, (4, 1)), "weight_hh": np.tile(U, (4, 1))}
    module = ry.quantize(ry.Module(ry.function(lambda xs, w: nn.lstm(xs, w)[0]), {"w": w}))
    expected, looped = module(XS), ry.decompose(module)
    for form in (looped, ry.unroll(module, XS), fused := ry.recognise(looped, XS)):
        assert sum(x.size for x in form.weights.values() if x.dtype == np.int8) == 8 * W.size
        np.testing.assert_allclose(form(XS), expected, atol=2e-3)
    assert len(composites(fused)) == 1


def test_weights_are_replaced_as_codes_or_as_floats():
    module = small()
    negated = module.with_weights({"w": -module.weights["w"], "u.scale": module.weights["u.scale"]})
    assert_same(np.asarray(negated(-XS, XS[0])), np.asarray(module(XS, XS[0])), 2e-2)
    assert module.with_weights({"w": W, "u": U}) == ry.Module(cell, {"w": W, "u": U})
    assert_same(module.trainable()[1].w, stored(W, "int8"))
    with pytest.raises(ry.Error, match="weight `w`, a scale must be positive"):
        module.with_weights({"w.scale": 0 * module.weights["w.scale"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int4"}, '"int8", "int8-weights"'),
        ({"scheme": None}, "not None"),
        ({"skip": ["ww"]}, "no weight `ww`"),
        ({"skip": 3}, "names of weights"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ry.Error, match=message):
        small(**options)


def test_weights_that_are_not_bound_get_a_warning():
    with pytest.warns(UserWarning, match=r"ry.Module\(f, params\)"):
        ry.quantize(cell)
