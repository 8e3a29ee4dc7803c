"""The fused operators with each of their options."""

import numpy as np
import pytest
import torch

import relayish as ry
from tests.compare import assert_same
from tests.formats.from_tflite.writing import RELU, RELU6, RELU_N1_TO_1, TANH, Graph, agrees, normal
from tests.passes.forms.checks import composites

# Steps, batch, input and hidden: all different, and then so that shapes cannot reveal a swap.
sizes = pytest.mark.parametrize(("t", "b", "i", "h"), [(5, 2, 3, 4), (3, 3, 4, 4)])


def gates(seed, *shape, count=4, coupled=False):
    made = [normal(*shape, seed=seed + gate) for gate in range(count)]
    return [None, *made[1:]] if coupled else made


def lstm_weights(i, h, seed=0, coupled=False, peepholes=False, projection=0, diagonal=False):
    """The 17 operands."""
    return [
        *gates(seed, h, i, coupled=coupled),
        *gates(seed + 4, *[h] if diagonal else [h, projection or h], coupled=coupled),
        *(gates(seed + 8, h, count=3, coupled=coupled) if peepholes else [None] * 3),
        *gates(seed + 11, h, coupled=coupled),
        *([normal(projection, h), normal(projection)] if projection else [None] * 2),
    ]


LSTMS = {
    "plain": ({}, {}),
    "time_major": ({}, {"timeMajor": True}),
    "relu": ({}, {"fusedActivationFunction": RELU}),
    "relu6": ({}, {"fusedActivationFunction": RELU6}),
    "relu1": ({}, {"fusedActivationFunction": RELU_N1_TO_1}),
    "cell_clip": ({}, {"cellClip": 0.2}),
    "coupled": ({"coupled": True}, {}),
    "peepholes": ({"peepholes": True}, {"cellClip": 0.3}),
    "projection": ({"projection": 2}, {"projClip": 0.3}),
    "unused_projection_clip": ({}, {"projClip": 0.1}),
    "diagonal": ({"diagonal": True}, {"diagonalRecurrentTensors": True}),
    "layer_norm": ({"norm": True}, {}),
    "all": ({"coupled": True, "peepholes": True, "projection": 2, "norm": True}, {"cellClip": 1}),
}


def fused_lstm(g, x, b, i, h, parts, options, kind="UNIDIRECTIONAL_SEQUENCE_LSTM", states=None):
    parts, options = dict(parts), {"fusedActivationFunction": TANH} | options
    gains = gates(20, h, coupled=parts.get("coupled")) if parts.pop("norm", False) else [None] * 4
    states = states or (g.variable(b, parts.get("projection", h)), g.variable(b, h))
    name = "LSTM" if kind == "LSTM" else "UnidirectionalSequenceLSTM"
    return g.op(kind, x, *lstm_weights(i, h, **parts), *states, *gains, options=name, **options)


@sizes
@pytest.mark.parametrize("name", LSTMS)
def test_the_fused_lstm(tmp_path, name, t, b, i, h):
    g, (parts, options) = Graph(), LSTMS[name]
    xs = normal(t, b, i) if options.get("timeMajor") else normal(b, t, i)
    g.returns(fused_lstm(g, g.input(xs.shape), b, i, h, parts, options))
    (found,) = composites(agrees(g.save(tmp_path), xs))
    assert found["composite"] == "lstm" and found["time_major"] == (name == "time_major")


def test_an_lstm_with_no_activation_is_linear_and_says_that_litert_differs(tmp_path):
    g, xs, w = Graph(), normal(2, 1, 3), lstm_weights(3, 4)
    g.returns(fused_lstm(g, g.input(xs.shape), 2, 3, 4, {}, {"fusedActivationFunction": 0}))
    with pytest.warns(UserWarning, match="LiteRT's kernel"):
        ys = ry.interpret(ry.load(g.save(tmp_path)))(xs)
    i, _, value, o = (xs @ w[gate].T + w[11 + gate] for gate in range(4))
    assert_same(ys, value / (1 + np.exp(-i)) / (1 + np.exp(-o)))


def test_the_older_form_with_20_operands_and_any_length(tmp_path):
    g = Graph()
    g.returns(fused_lstm(g, g.input((2, None, 3)), 2, 3, 4, {}, {}))
    del g.table.operators[0].inputs[20:]
    for steps in (1, 7):
        agrees(g.save(tmp_path), normal(2, steps, 3))


def test_the_same_input_twice_gives_the_same_result(tmp_path):
    g, xs = Graph(), normal(2, 5, 3)
    g.returns(fused_lstm(g, g.input(xs.shape), 2, 3, 4, *LSTMS["all"]))
    run = ry.compile(agrees(path := g.save(tmp_path), xs))
    np.testing.assert_array_equal(run(xs), run(xs))
    agrees(path, xs, run=lambda _: run)


@pytest.mark.parametrize("name", ["plain", "all"])
def test_single_steps_that_share_their_variables(tmp_path, name):
    g, (parts, options) = Graph(), LSTMS[name]
    states = g.variable(2, parts.get("projection", 4)), g.variable(2, 4)
    ys = [fused_lstm(g, g.input((2, 3)), 2, 3, 4, parts, options, "LSTM", states) for _ in "ab"]
    agrees(g.returns(*ys).save(tmp_path), normal(2, 3), normal(2, 3, seed=1))


def test_the_basic_lstm_kernel(tmp_path):
    g = Graph()
    x, h, c = (g.input((2, size)) for size in (3, 4, 4))
    options = {"options": "LSTM", "kernelType": 1, "fusedActivationFunction": TANH}
    results = g.op("LSTM", x, h, normal(16, 7), normal(16), c, gives=["float32"] * 4, **options)
    agrees(g.returns(*results[:2]).save(tmp_path), normal(2, 3), normal(2, 4), normal(2, 4, seed=1))


def rnn_operands(g, b, i, h, seed=0):
    return normal(h, i, seed=seed), normal(h, h, seed=seed + 1), normal(h), g.variable(b, h)


@sizes
@pytest.mark.parametrize(("time_major", "activation"), [(False, TANH), (True, RELU), (True, 0)])
def test_the_fused_rnn(tmp_path, time_major, activation, t, b, i, h):
    g, xs = Graph(), normal(t, b, i) if time_major else normal(b, t, i)
    options = {"fusedActivationFunction": activation}
    operands = g.input(xs.shape), *rnn_operands(g, b, i, h)
    ys = g.op(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        *operands,
        options="SequenceRNN",
        timeMajor=time_major,
        **options,
    )
    y = g.op("RNN", g.input((b, i)), *operands[1:], options="RNN", **options)
    agrees(g.returns(ys, y).save(tmp_path), xs, normal(b, i))


@pytest.mark.parametrize("cell", ["LSTM", "RNN"])
@pytest.mark.parametrize(
    ("extra", "time_major", "merged"),
    [
        (None, True, False), (None, True, True), (None, False, True),
        ("weighted", True, False), ("weighted", False, True), ("backward", True, True),
    ],
)  # fmt: skip
def test_the_bidirectional_operators(tmp_path, cell, extra, time_major, merged):
    # With the batch first, LiteRT's kernels lose their place after its first row.
    b, shape = (2, (5, 2, 3)) if time_major else (1, (1, 5, 3))
    g, weighted = Graph(), extra == "weighted"
    x, other = g.input(shape), g.input(shape) if extra else None
    if cell == "LSTM":
        operands = [*lstm_weights(3, 4), *lstm_weights(3, 4, 30, peepholes=True)]
        operands += [*(g.variable(b, 4) for _ in range(4)), other]
        operands += gates(60, 4, 3, count=8) if weighted else [None] * 8
    else:
        operands = [*rnn_operands(g, b, 3, 4), *rnn_operands(g, b, 3, 4, 5), other]
        operands += gates(60, 4, 3, count=2) if weighted else [None] * 2
    results = g.op(
        f"BIDIRECTIONAL_SEQUENCE_{cell}", x, *operands, gives=["float32"] * (2 - merged),
        options=f"BidirectionalSequence{cell}", fusedActivationFunction=TANH,
        timeMajor=time_major, mergeOutputs=merged,
    )  # fmt: skip
    args = [normal(*shape, seed=seed) for seed in range(1 + bool(extra))]
    agrees(g.returns(*results).save(tmp_path), *args)


def torch_gru(i, h, bias=True):
    """The layer, and its tensors as Circle's operands 1 to 4."""
    torch.manual_seed(0)
    layer = torch.nn.GRU(i, h, bias=bias).requires_grad_(False)
    order = np.r_[h : 2 * h, :h, 2 * h : 3 * h]
    names = ("weight_ih_l0", "bias_ih_l0", "weight_hh_l0", "bias_hh_l0")
    return layer, [getattr(layer, n).numpy()[order] if hasattr(layer, n) else None for n in names]


@sizes
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("rank", ["sequence", 2, 3])
def test_circles_gru_is_torchs(tmp_path, time_major, rank, t, b, i, h):
    (layer, weights), xs, state = torch_gru(i, h), normal(t, b, i), normal(b, h)
    ys, last = (y.numpy() for y in layer(torch.tensor(xs), torch.tensor(state[None])))
    expected = {"sequence": ys, 2: last[0], 3: last}[rank]
    if not time_major:
        xs, expected = xs.swapaxes(0, 1), expected if rank == 2 else expected.swapaxes(0, 1)
    g, options = Graph(), {"timeMajor": time_major, "returnSequences": rank == "sequence"}
    y = g.tensor(expected.shape)
    g.op("GRU", g.input(xs.shape), *weights, state, options="GRU", gives=y, **options)
    assert_same(ry.interpret(ry.load(g.returns(y).save(tmp_path, ".circle")))(xs), expected)


@pytest.mark.parametrize("form", ["six", "four", "four_swapped"])
def test_circles_gru_as_ones_own_tools_write_it(tmp_path, form):
    """Time is on axis 0 though the options are all defaults."""
    (layer, weights), xs, g = torch_gru(3, 4, bias=False), normal(5, 1, 3), Graph()
    weights = {"six": weights, "four": weights[::2], "four_swapped": weights[2::-2]}[form]
    y, state = g.tensor((1, 1, 4)), np.zeros((1, 4), np.float32)
    g.op("GRU", g.input(xs.shape), *weights, state, options="GRU", gives=y)
    module = ry.load(g.returns(y).save(tmp_path, ".circle"))
    assert_same(ry.interpret(module)(xs), layer(torch.tensor(xs))[1].numpy())
