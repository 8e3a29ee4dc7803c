"""Each loop is checked against the interpreter on the loop as it was written."""

import itertools

import numpy as np
import pytest
import torch

import relayish as ry
from relayish import Cons, Nil, nn, ops, prelude
from relayish.ir import nodes as ir
from relayish.transforms.recurrence import decompose, recognise, with_recurrence
from tests.passes.forms.checks import (
    assert_close,
    assert_same,
    composites,
    core,
    loops,
    normal,
    own_lets,
)

# The input is as wide as the state, and the batch as long as both, so shapes settle nothing.
N = 3
XS, H, C = normal(5, N, N), normal(N, N, seed=1), normal(N, N, seed=2)
W, U, B = normal(N, 4 * N, seed=3), normal(N, 4 * N, seed=4), normal(4 * N)
GW, GU = normal(N, 3 * N, seed=5), normal(N, 3 * N, seed=6)
GB, GR = normal(3 * N, seed=7), normal(3 * N, seed=8)
BOTH, SQUARE = np.concatenate([U, W]), normal(N, N, seed=9)
W4, U4 = normal(4, N, N, seed=10), normal(4, N, N, seed=11)


def fused(f, *args, kinds, left=0, **attrs):
    """Recognise `f`, and check it on the examples and on other lengths."""
    module = recognise(f, *args)
    found = composites(module)
    assert [a["composite"] for a in found] == kinds and loops(module) == left
    assert {name: found[0][name] for name in attrs} == attrs
    assert_same(module, f, *args)
    longer = (np.concatenate([args[0], args[0][::-1]], int(not attrs.get("time_major", True))),)
    assert_close(ry.interpret(module)(*longer, *args[1:]), f(*longer, *args[1:]))
    return module


@ry.function
def update(i, f, g, o, c):
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o) * ops.tanh(c), c


@ry.function
def one_split(x, h, c):
    i, f, g, o = ops.split(x @ W + h @ U + B, 4, axis=-1)
    return update(i, f, g, o, c)


@ry.function
def slices(x, h, c):
    z, n = B + (ops.dense(h, U.T) + ops.dense(x, W.T, B)), h.shape[-1]
    return update(z[:, 3 * n :], z[:, :n] + 1.0, z[..., -2 * n : -n], z[:, n : 2 * n], c)


@ry.function
def interleaved(x, h, c):
    z = x @ W + h @ U
    return update(z[:, 0::4], z[:, 1::4], z[:, 2::4], z[:, 3::4], c)


@ry.function
def four_products(x, h, c):
    i, f = x @ W4[0] + h @ U4[0], h @ U4[1] + x @ W4[1] + B[:N]
    return update(i, f, x @ W4[2] - h @ U4[2], 0.5 * (x @ W4[3] + h @ U4[3]), c)


@ry.function
def concatenated(x, h, c):
    o, g, f, i = ops.split(ops.concatenate([h, x], axis=1) @ BOTH + B[None], 4, axis=1)
    return update(i, f, g, o, c)


@ry.function
def reshaped(x, h, c):
    z = ops.reshape(x @ W + h @ U, (-1, 4, N))
    return update(z[:, 1], z[:, 0], z[:, -1], z[:, 2], c)


@ry.function
def activated_together(x, h, c):
    z = x @ W + h @ U
    i, f, o = ops.split(1 / (1 + ops.exp(-z[:, : 3 * N])), 3, axis=-1)
    c = ops.tanh(z[:, 3 * N :]) * i + c * f
    return ops.tanh(c) * o, c


LSTM_STEPS = [
    one_split, slices, interleaved, four_products, concatenated, reshaped, activated_together,
]  # fmt: skip


def last_of(step):
    @ry.function
    def run(xs, h, c):
        for x in xs:
            h, c = step(x, h, c)
        return h, c

    return run


@pytest.mark.parametrize("step", LSTM_STEPS, ids=lambda f: f.name)
def test_each_way_to_cut_the_gates(step):
    fused(last_of(step), XS, H, C, kinds=["lstm"], return_sequences=False, activation="tanh")


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_each_gate_order(order):
    a, b, c_, d = order

    @ry.function
    def step(x, h, c):
        z = ops.split(x @ W + h @ U + B, 4, axis=-1)
        return update(z[a], z[b], z[c_], z[d], c)

    program = with_recurrence(core(last_of(step), XS, H, C), "fused")
    assert len(composites(program)) == 1 and not loops(program)
    assert_close(ry.interpret(ry.Module(program))(XS, H, C), last_of(step)(XS, H, C))


@ry.function
def recursive(xs, h, c, w, u, b):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            i, f, g, o = ops.split(x @ w + h @ u + b, 4, axis=-1)
            c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
            h = ops.sigmoid(o) * ops.tanh(c)
            return Cons(h, recursive(rest, h, c, w, u, b))


def test_a_recursion_with_weights_as_parameters_matches_torch():
    module = fused(recursive, XS, H, C, W, U, B, kinds=["lstm"], return_sequences=True)
    layer = torch.nn.LSTM(N, N)
    values = {"weight_ih": W.T, "weight_hh": U.T, "bias_ih": B, "bias_hh": 0 * B}
    layer.load_state_dict({f"{k}_l0": torch.tensor(v) for k, v in values.items()})
    expected = layer(torch.tensor(XS), (torch.tensor(H)[None], torch.tensor(C)[None]))[0]
    assert_close(np.asarray(ry.interpret(module)(XS, H, C, W, U, B)), expected.detach().numpy())
    assert len(ry.interpret(module)(XS[:0], H, C, W, U, B)) == 0


@ry.function
def indexed(xs, h, c):
    ys = Nil()
    for t in range(len(xs)):
        h, c = one_split(xs[t], h, c)
        ys = Cons(h, ys)
    return ops.stack(prelude.reverse(ys)), c


@ry.function
def backwards(xs, h, c):
    ys = Nil()
    for t in reversed(range(xs.shape[0])):
        h, c = one_split(xs[t], h, c)
        ys = Cons(h, ys)
    return ops.stack(ys)


@ry.function
def from_the_end(xs, h, c):
    t = 0
    while True:
        if t >= len(xs):
            return c
        h, c = one_split(xs[-1 - t], h, c)
        t += 1


@ry.function
def batch_first(xs, h, c):
    ys = Nil()
    for t in range(xs.shape[1]):
        h, c = one_split(xs[:, t], h, c)
        ys = Cons(h, ys)
    return ops.stack(prelude.reverse(ys), axis=1)


@ry.function
def folded(xs, h, c):
    return prelude.foldl(lambda state, x: one_split(x, state[0], state[1]), (h, c), xs)


@ry.function
def folded_right(xs, h, c):
    return prelude.foldr(lambda x, state: one_split(x, state[0], state[1]), (h, c), xs)


@ry.function
def with_state(xs, state):
    match xs:
        case Nil():
            return xs, state
        case Cons(x, rest):
            h, c = one_split(x, state[0], state[1])
            ys, last = with_state(rest, (h, c))
            return Cons(h, ys), last


@ry.function
def threaded(xs, h, c):
    return with_state(xs, (h, c))


@ry.function
def buffered(xs, h, c):
    """As Keras writes it: two counters, two tests and an output buffer."""
    xs = ops.transpose(xs, (1, 0, 2))
    ys, t, passes = ops.zeros((len(xs), h.shape[0], N)), 0, 0
    while (t < len(xs)) & (passes < len(xs)):
        h, c = one_split(ops.take(xs, t, axis=0), h, c)
        ys, t, passes = ops.scatter(ys, t, h), t + 1, passes + 1
    return ops.transpose(ys, (1, 0, 2))


@ry.function
def projected_first(xs, h, c):
    for z in xs @ W + B:
        i, f, g, o = ops.split(z + h @ U, 4, axis=-1)
        h, c = update(i, f, g, o, c)
    return h


@pytest.mark.parametrize(
    ("f", "sequences", "time_major", "reverse"),
    [
        (indexed, True, True, False),
        (backwards, True, True, True),
        (from_the_end, False, True, True),
        (batch_first, True, False, False),
        (folded, False, True, False),
        (folded_right, False, True, True),
        (threaded, True, True, False),
        (buffered, True, False, False),
        (projected_first, False, True, False),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_way_to_loop(f, sequences, time_major, reverse):
    xs = XS if time_major else XS.swapaxes(0, 1)
    attrs = {"return_sequences": sequences, "time_major": time_major, "reverse": reverse}
    fused(f, xs, H, C, kinds=["lstm"], **attrs)
    fixed = with_recurrence(core(f, xs, H, C), "fused")
    assert attrs.items() <= composites(fixed)[0].items() and not loops(fixed)
    assert_same(fixed, f, xs, H, C)


def gru_of(step):
    @ry.function
    def run(xs, h):
        return ops.stack(prelude.scanl(step, h, xs))

    return run


@ry.function
def reset_after(h, x):
    xz, xr, xn = ops.split(x @ GW + GB, 3, axis=-1)
    hz, hr, hn = ops.split(h @ GU + GR, 3, axis=-1)
    z, r = ops.sigmoid(xz + hz), ops.sigmoid(xr + hr)
    return z * h + (1 - z) * ops.tanh(xn + r * hn)


@ry.function
def reset_before(h, x):
    given = x @ GW + GB
    r, z = ops.split(ops.sigmoid(given[:, : 2 * N] + h @ GU[:, : 2 * N]), 2, axis=-1)
    n = ops.tanh(given[:, 2 * N :] + (h * r) @ GU[:, 2 * N :])
    return n + z * (h - n)


@ry.function
def z_lets_in(h, x):
    both = ops.concatenate([x, h], axis=-1)
    z, r = ops.sigmoid(both @ BOTH[:, :N] + 0.25), ops.sigmoid(both @ BOTH[:, N : 2 * N])
    n = ops.relu(ops.concatenate([x, r * h], axis=-1) @ BOTH[:, -N:])
    return (1 - z) * h + z * n


@ry.function
def hard(h, x):
    xz, xr, xn = ops.split(x @ GW + GB, 3, axis=-1)
    hz, hr, hn = ops.split(h @ GU, 3, axis=-1)
    z, r = ops.clip(0.2 * (xz + hz) + 0.5, 0, 1), ops.clip((xr + hr) * 0.2 + 0.5, 0, 1)
    return z * h + (1 - z) * ops.tanh(xn + r * hn)


@pytest.mark.parametrize(
    ("step", "attrs"),
    [
        (reset_after, {"reset_after": True, "activation": "tanh"}),
        (reset_before, {"reset_after": False}),
        (z_lets_in, {"reset_after": False, "activation": "relu"}),
        (hard, {"recurrent_activation": ("hard_sigmoid", 0.2, 0.5)}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_grus(step, attrs):
    fused(gru_of(step), XS, H, kinds=["gru"], **attrs)


def test_vectors_with_the_matrix_on_the_left():
    step = ry.function(lambda h, x: ops.tanh(SQUARE @ h + W4[0] @ x))
    fused(gru_of(step), XS[:, 0], H[0], kinds=["rnn"])


def test_two_layers_in_one_loop_between_a_lookup_and_a_dense_layer():
    @ry.function
    def f(tokens, h, c):
        g, ys = h, Nil()
        for token in tokens:
            h, c = one_split(SQUARE[token], h, c)
            g = reset_after(g, h)
            ys = Cons(g @ W, ys)
        return ys, c

    tokens = np.random.default_rng(0).integers(0, N, (6, N))
    module = fused(f, tokens, H, C, kinds=["lstm", "gru"], left=2)
    with pytest.raises(ry.Error, match="out of range"):
        ry.interpret(module)(tokens + N, H, C)


def test_both_directions_in_one_loop():
    @ry.function
    def f(xs, h):
        g = h
        for t in range(len(xs)):
            h, g = reset_after(h, xs[t]), reset_before(g, xs[len(xs) - 1 - t])
        return h + g

    found = composites(fused(f, XS, H, kinds=["gru", "gru"]))
    assert {(a["reverse"], a["reset_after"]) for a in found} == {(False, True), (True, False)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reverse": True, "time_major": False},
        {"return_sequences": False, "activation": "relu"},
        {"cell_clip": 0.3, "output_activation": "sigmoid"},
        {"coupled": "f=1-i"},
        {"coupled": "i=1-f"},
    ],
    ids=str,
)
def test_a_decomposed_layer_is_found_again(options):
    weights = {"weight_ih": W.T, "weight_hh": U.T, "bias_ih": B, "bias_hh": B[::-1]}
    layer = ry.Module(nn.lstm, {"w": weights, **options})
    loop = decompose(layer, XS)
    assert not composites(loop) and loops(loop) == 1
    fused(loop, XS, kinds=["lstm"], **options)
    again = recognise(loop)
    assert_same(again, layer, XS)
    assert not any(isinstance(let.expr, ir.Prim) for let in own_lets(again))


def near_miss(mistake):
    @ry.function
    def run(xs, h, *, mistake=mistake):
        extra = h
        for t in range(
            int(mistake == "late"), len(xs) - int(mistake == "short"), 1 + (mistake == "step")
        ):
            xz, xr, xn = ops.split(xs[0 if mistake == "row" else t] @ GW + GB, 3, axis=-1)
            hz, hr, hn = ops.split(h @ GU + GR, 3, axis=-1)
            z, r = ops.sigmoid(xz + hz), ops.sigmoid(xr + hr)
            if mistake == "gate":
                r = ops.tanh(xr + hr)
            n = ops.tanh(xn + r * hn)
            if mistake == "reset input":
                n = ops.tanh(r * xn + hn)
            if mistake == "reset half":
                n = ops.tanh(xn + r * hn + hz)
            if mistake == "rows":
                n = ops.tanh(xn + r * hn[::-1])
            if mistake == "columns":
                n = ops.tanh(xn + r * hn[:, ::-1])
            if mistake == "batch bias":
                n = ops.tanh(xn + r * hn + SQUARE)
            if mistake == "feedback":
                n = ops.tanh(xn + r * hn + ops.tanh(h) @ SQUARE)
            if mistake == "intermediate":
                extra = extra + z
            h = z * h + ((2 if mistake == "two" else 1) - (r if mistake == "other" else z)) * n
            if mistake == "exit":
                if ops.sum(h) > 0:
                    break
        return h, extra

    return run


@pytest.mark.parametrize(
    "mistake",
    ["late", "short", "step", "row", "gate", "reset input", "reset half", "rows", "columns",
     "batch bias", "feedback", "intermediate", "two", "other", "exit"],
)  # fmt: skip
def test_near_misses_are_left_alone(mistake):
    for general in (False, True):
        program = core(near_miss(mistake), XS, H, general=general)
        assert with_recurrence(program, "fused") is program


def test_the_loop_that_the_near_misses_miss_is_found():
    fused(near_miss("none"), XS, H, kinds=["gru"])


def test_swapped_slices_keep_their_values():
    @ry.function
    def step(h, x):
        xz, xr, xn = ops.split(x @ GW + GB, 3, axis=-1)
        hn, hz, hr = ops.split(h @ GU + GR, 3, axis=-1)
        z, r = ops.sigmoid(xz + hz), ops.sigmoid(xr + hr)
        return z * h + (1 - z) * ops.tanh(xn + r * hn)

    module = fused(gru_of(step), XS, H, kinds=["gru"])
    assert np.abs(module(XS, H) - gru_of(reset_after)(XS, H)).max() > 0.1


def test_an_lstm_that_shows_its_old_cell_or_lists_its_cells_is_left_alone():
    @ry.function
    def stale(x, h, c):
        i, f, g, o = ops.split(x @ W + h @ U, 4, axis=-1)
        return ops.sigmoid(o) * ops.tanh(c), update(i, f, g, o, c)[1]

    @ry.function
    def cells(xs, h, c):
        return prelude.scanl(lambda s, x: one_split(x, s[0], s[1]), (h, c), xs)

    for f in (last_of(stale), cells):
        program = core(f, XS, H, C)
        assert with_recurrence(program, "fused") is program


def test_a_check_inside_the_loop_still_runs():
    @ry.function
    def f(xs, h):
        for x in xs:
            h = reset_after(h, x)
            assert ops.max(h) < 5, "too large"
        return h

    module = fused(f, XS, H, kinds=["gru"], left=1)
    with pytest.raises(ry.Error, match="too large"):
        module(XS, H * 0 + np.float32(1e4) * np.eye(N, dtype=np.float32))
