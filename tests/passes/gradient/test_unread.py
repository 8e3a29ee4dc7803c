"""What the loss never reads adds nothing to a gradient, and a NaN that it does read shows."""

import os

import numpy as np
import pytest
import torch

import relayish as ry
from relayish import nn, ops
from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.passes import traits
from tests.compare import assert_same
from tests.passes.gradient.checks import batched, check_gradient, mapped

THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))
LENGTHS = np.array([4, 2, 0])
LIVE = np.arange(4)[:, None] < LENGTHS
KEPT = np.array([True, False, True])
WORK = (traits.Family.ELEMENTWISE, traits.Family.REDUCTION)
random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape)


def cell_weights(gates):
    return ry.Record(weight_ih=normal(2 * gates, 3), weight_hh=normal(2 * gates, 2))


@ry.function
def lstm(w, xs):
    ys, (h, c) = nn.lstm(xs, w, lengths=LENGTHS)
    return ops.sum(ys * ys) + ops.sum(h * c)


@ry.function
def masked_gru(w, xs):
    return ops.sum(nn.gru(xs, w, mask=LIVE, reverse=True)[0] ** 2)


@ry.function
def own_cell(w, xs):
    h = ops.zeros((3, 2), xs.dtype)
    for t, x in enumerate(xs):
        z = nn.layer_norm(nn.activate(x, "softplus")) @ w.weight_ih.T + h @ w.weight_hh
        h = ops.where(LIVE[t][:, None], ops.sin(z) / ops.sqrt(1 + ops.exp(z)), h)
    return ops.sum(h)


@ry.function
def past_an_exit(w, xs):
    zs, total = ops.tanh(xs @ w), ops.sum(w)
    for t, z in enumerate(zs):
        if t == 2:
            break
        total += ops.prod(z) + ops.max(z)
    return total


@ry.function
def untaken_branch(w, xs):
    h = w[0]
    for t, x in enumerate(xs):
        z = ops.tanh(w @ x + h)
        if t != 1:
            h = z
    return ops.sum(h)


@ry.function
def unused_classes(x, table):
    return ops.sum(ops.softmax(x @ table.T, mask=KEPT) ** 2)


@ry.function
def memory_in_a_loop(h, memory):
    for _ in range(3):
        scores = memory @ h + (memory @ ops.outer(h, h))[:, 0] + h @ memory.T
        h = ops.tanh(h + ops.sum(ops.where(KEPT, scores, 0)) / 9)
    return ops.sum(h)


@ry.function
def batched_memory_in_a_loop(h, memory):
    for _ in range(2):
        scores = (memory @ h[..., None])[..., 0] + (h[:, None] @ memory.mT)[:, 0]
        h = ops.tanh(h + ops.sum(ops.where(KEPT, scores, 0)) / 9)
    return ops.sum(h)


@ry.function
def attention(query, memory):
    return ops.sum(nn.attention(query, memory, memory, KEPT) ** 2)


@ry.function
def convolution(w, x):
    return ops.sum(ops.max_pool(ops.conv(x, w), 2, 1)[..., :2] ** 2)


@ry.function
def embedding(w, table):
    h = w[0]
    for token in ops.array([0, 2, 2]):
        h = ops.tanh(table[token] @ w + h)
    return ops.sum(h)


# The function, its arguments, the part of the second that is never read, and a part that is read.
CASES = {
    f.name: (f, first, second, unread, read)
    for f, first, second, unread, read in [
        (lstm, cell_weights(4), normal(4, 3, 3), ~LIVE, (1, 1, 0)),
        (masked_gru, cell_weights(3), normal(4, 3, 3), ~LIVE, (1, 1, 0)),
        (own_cell, cell_weights(1), normal(4, 3, 3), ~LIVE, (1, 1, 0)),
        (past_an_exit, normal(3, 2), normal(4, 3), np.s_[2:], (1, 0)),
        (untaken_branch, normal(3, 3), normal(4, 3), 1, (2, 0)),
        (unused_classes, normal(2, 4), normal(3, 4), 1, (2, 0)),
        (memory_in_a_loop, normal(4), normal(3, 4), 1, (2, 0)),
        (batched_memory_in_a_loop, normal(2, 4), normal(2, 3, 4), np.s_[:, 1], (0, 2, 0)),
        (attention, normal(2, 5, 4), normal(2, 3, 4), np.s_[:, 1], (0, 2, 0)),
        (convolution, normal(2, 3, 2), normal(2, 3, 7), np.s_[..., 4:], (0, 0, 1)),
        (embedding, normal(2, 2), normal(3, 2), 1, (2, 0)),
    ]
}


def holding(x, place, value):
    x = x.copy()
    x[place] = value
    return x


def has_nan(gradient):
    found = []
    mapped(lambda x: found.append(np.isnan(x).any()), gradient)
    return any(found)


@pytest.mark.parametrize("name", CASES)
def test_only_what_is_read_reaches_the_gradient(name):
    f, first, second, unread, read = CASES[name]
    expected, slope = check_gradient(f, first, second, optimised=False), ry.grad(f, (0, 1))
    engines = [ry.interpret(slope)]
    if THOROUGH or name in ("own_cell", "memory_in_a_loop"):
        engines.append(ry.compile(slope))
    for run in engines:
        for poison in (np.nan, np.inf, -1e300):
            assert_same(run(first, holding(second, unread, poison)), expected, 1e-9)
        assert has_nan(run(first, holding(second, read, np.nan))[0])
    if len(engines) == 1:
        assert_same(batched(slope, first, holding(second, unread, np.nan)), expected, 1e-9)


def test_an_imported_lstm_on_a_padded_batch():
    torch.manual_seed(0)
    layer, xs = torch.nn.LSTM(3, 2), torch.randn(4, 2, 3)
    xs[2:, 1] = torch.nan
    packed = torch.nn.utils.rnn.pack_padded_sequence(xs, [4, 2])
    layer(packed)[0].data.square().sum().backward()
    loss = ry.function(lambda w, xs, n: ops.sum(nn.LSTM()(xs, w, lengths=n)[0] ** 2))
    gradient = ry.grad(loss)(nn.load_weights(layer), xs, LENGTHS[:2])
    for name, weight in layer.named_parameters():
        np.testing.assert_allclose(gradient[name], weight.grad, atol=1e-6)


@pytest.mark.parametrize(
    "through",
    [ops.relu, ops.abs, ops.max, lambda z: ops.maximum(z, 0), lambda z: ops.clip(z, 0, 1)],
)
def test_a_kink_does_not_hide_a_nan(through):
    loss = ry.Function([w := ry.var("w"), x := ry.var("x")], ops.sum(through(x @ w)))
    assert np.isnan(ry.grad(loss)(np.ones((2, 2)), np.array([[np.nan, 1], [1, 1]]))[0]).all()


def test_second_derivatives_where_the_first_is_zero_or_the_value_is_unread():
    @ry.function
    def loss(w, xs):
        return ops.sum(ops.where(KEPT[:, None], ops.sin(xs @ w), 0) ** 2)

    xs = normal(3, 2)
    curvature = ry.grad(ry.function(lambda w, xs: ry.grad(loss)(w, xs)[0, 0]))
    found = curvature(np.zeros((2, 1)), holding(xs, 1, np.nan))
    np.testing.assert_allclose(found[:, 0], 2 * xs[KEPT].T @ xs[KEPT, 0])


def test_a_step_does_no_work_on_a_whole_matrix():
    w = ry.Record(weight_ih=normal(20, 3), weight_hh=normal(20, 5))
    program = ry.compile(ry.grad(lstm, (0, 1))).program(w, normal(4, 3, 3))
    lets = (let for function in program.functions.values() for let in walk.all_lets(function.body))
    steps = [
        x for let in lets if isinstance(let.expr, ir.Loop) for x in walk.all_lets(let.expr.body)
    ]
    work = [x for x in steps if isinstance(x.expr, ir.Call) or traits.family(x) in WORK]
    sizes = {
        tuple(d.value for d in getattr(a.type, "shape", ())) for x in work for a in x.expr.args
    }
    assert (3, 5) in sizes and not sizes & {(20, 5), (5, 20)}
