import numpy as np
import pytest
import torch

import relayish as ry
from relayish import Tensor, nn
from relayish.ir.linker import link
from relayish.nn import composites
from tests.nn.oracles import GATES, cell_weights, run_onnx, seeded, sigmoid, to_torch
from tests.ops.expansions import Expanded, assert_close, check, refusal


@pytest.fixture
def case(normal):
    def make(kind, steps=5, batch=3, inputs=4, hidden=6):
        h, c = normal(batch, hidden), normal(batch, hidden)
        w = cell_weights(normal, kind, inputs, hidden)
        return normal(steps, batch, inputs), w, (h, c) if kind == "lstm" else h

    return make


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("bias", [True, False])
def test_one_step_matches_torch(name, bias, case):
    theirs = seeded(getattr(torch.nn, f"{name}Cell"), 4, 6, bias=bias)
    xs, _, state = case(name.lower())
    args = [xs[0], state, dict(theirs.state_dict())]
    check(getattr(nn, f"{name.lower()}_cell"), args, theirs(to_torch(xs[0]), to_torch(state)))


AFTER = {"linear_before_reset": 1}
ONNX_ACTIVATIONS = [
    ("relu", "Relu"),
    ("softsign", "Softsign"),
    ("softplus", "Softplus"),
    (("affine", 0.5, 0.25), "Affine"),
    (("leaky_relu", 0.5), "LeakyRelu"),
    (("thresholded_relu", 0.5), "ThresholdedRelu"),
    (("scaled_tanh", 0.5, 0.25), "ScaledTanh"),
    (("hard_sigmoid", 0.5, 0.25), "HardSigmoid"),
    (("elu", 0.5), "Elu"),
]
NUMBERS = {"activation_alpha": [0.5], "activation_beta": [0.25]}
OPTIONS = [
    ("lstm", {"peepholes": True}, {}),
    ("lstm", {"clip": 0.6}, {"clip": 0.6}),
    ("lstm", {"coupled": "f=1-i"}, {"input_forget": 1}),
    (
        "lstm",
        {"peepholes": True, "clip": 0.6, "coupled": "f=1-i"},
        {"clip": 0.6, "input_forget": 1},
    ),
    ("lstm", {"reverse": True}, {"direction": "reverse"}),
    ("lstm", {"activation": "softsign"}, {"activations": ["Sigmoid", "Softsign", "Softsign"]}),
    ("lstm", {"output_activation": "relu"}, {"activations": ["Sigmoid", "Tanh", "Relu"]}),
    (
        "lstm",
        {"recurrent_activation": ("hard_sigmoid", 0.5, 0.25)},
        {"activations": ["HardSigmoid", "Tanh", "Tanh"], **NUMBERS},
    ),
    ("gru", {"reset_after": False}, {}),
    ("gru", {"reset_after": False, "clip": 0.6}, {"clip": 0.6}),
    ("gru", {"clip": 0.6}, {"clip": 0.6, **AFTER}),
    (
        "gru",
        {"recurrent_activation": "softsign", "activation": "sigmoid"},
        {"activations": ["Softsign", "Sigmoid"], **AFTER},
    ),
    ("rnn", {"clip": 0.6}, {"clip": 0.6}),
    *(("rnn", {"activation": a}, {"activations": [b], **NUMBERS}) for a, b in ONNX_ACTIVATIONS),
]


@pytest.mark.parametrize(("kind", "options", "attributes"), OPTIONS)
def test_each_option_changes_the_output_and_matches_onnxruntime(
    kind, options, attributes, case, normal
):
    layer = getattr(nn, kind)
    for sizes in [(5, 3, 4, 6), (3, 3, 4, 4)]:
        xs, w, state = case(kind, *sizes)
        lengths = [len(xs), 1, 2]
        plain, _ = layer(xs, w, state, lengths)
        w |= {"peephole": normal(3 * sizes[3])} if options.get("peepholes") else {}
        result = layer(xs, w, state, lengths, **options)
        assert_close(result, run_onnx(kind, xs, w, state, lengths, **attributes))
        assert np.abs(result[0] - plain).max() > 0.01


def test_tflite_options_match_numpy(case, normal):
    xs, w, (_, c) = case("lstm")
    w_ih, w_hh, b, h = w["weight_ih"], normal(24, 2), w["bias_ih"], normal(3, 2)
    more = {"w_hr": normal(2, 6), "b_hr": normal(2), "peephole": normal(18), "gain": normal(24)}
    options = {"coupled": "i=1-f", "cell_clip": 0.4, "projection_clip": 0.9}
    result = composites.lstm(xs, w_ih, w_hh, b, h=h, c=c, **more, **options)

    def gate(number, x, peep=0):
        rows = slice(6 * number, 6 * number + 6)
        total = x @ w_ih[rows].T.astype(float) + h @ w_hh[rows].T + peep
        centred = total - total.mean(-1, keepdims=True)
        return centred / centred.std(-1, keepdims=True) * more["gain"][rows] + b[rows]

    ys = []
    for x in xs:
        f = sigmoid(gate(1, x, more["peephole"][6:12] * c))
        c = np.clip(f * c + (1 - f) * np.tanh(gate(2, x)), -0.4, 0.4)
        o = sigmoid(gate(3, x, more["peephole"][12:] * c))
        ys.append(h := np.clip((o * np.tanh(c)) @ more["w_hr"].T + more["b_hr"], -0.9, 0.9))
    assert_close(result, (np.stack(ys), (h, c)))


@pytest.mark.parametrize("kind", GATES)
class TestEveryKind:
    def test_two_halves_equal_the_whole(self, kind, case):
        layer, (xs, w, state) = getattr(nn, kind), case(kind, steps=4)
        first, middle = layer(xs[:2], w, state)
        second, last = layer(xs[2:], w, middle)
        assert_close((np.concatenate([first, second]), last), layer(xs, w, state), 0)

    def test_no_state_is_zeros(self, kind, case):
        layer, (xs, w, _) = getattr(nn, kind), case(kind)
        zeros = np.zeros((3, 6), np.float32)
        assert_close(layer(xs, w), layer(xs, w, (zeros, zeros) if kind == "lstm" else zeros), 0)

    def test_batch_first_is_the_transposed_run(self, kind, case, normal):
        layer, (xs, w, state), mask = getattr(nn, kind), case(kind), normal(5, 3) > 0
        ys, last = layer(xs, w, state, mask=mask, reverse=True)
        turned = layer(xs.swapaxes(0, 1), w, state, mask=mask.T, reverse=True, time_major=False)
        assert_close(turned, (ys.swapaxes(0, 1), last), 1e-6)

    def test_no_steps_give_the_initial_state(self, kind, case):
        layer, (xs, w, state) = getattr(nn, kind), case(kind)
        check(layer, [xs[:0], w, state], (np.zeros((0, 3, 6)), state))
        assert_close(layer(xs, w, state, [0, 0, 0]), (np.zeros((5, 3, 6)), state), 0)

    def test_the_last_step_is_each_rows_last_real_one(self, kind, case):
        layer, (xs, w, state) = getattr(nn, kind), case(kind)
        ys, final = layer(xs, w, state, [5, 2, 3])
        last = layer(xs, w, state, [5, 2, 3], return_sequences=False)
        assert_close(last, (ys[[4, 1, 2], [0, 1, 2]], final), 0)

    def test_it_is_one_composite_and_keeps_the_length_open(self, kind, case):
        T, B = ry.dims("T B")
        layer, w = getattr(nn, kind), case(kind)[1]

        @ry.function
        def model(xs: Tensor[B, T, 4]):
            return layer(xs, w, time_major=False, activation="relu")[0]

        assert str(ry.infer(model).result) == "Tensor[B, T, 6]"
        (attrs,) = (f.attrs for f in link(model, {})[0].functions.values() if f.attrs)
        wanted = {"composite": kind, "time_major": False, "activation": "relu"}
        assert attrs.items() >= {**wanted, "return_sequences": True}.items()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("fill", ["zero", "repeat"])
def test_a_mask_with_holes_is_filled_as_keras_does(reverse, fill, case):
    xs, _, h = case("gru")
    theirs = seeded(torch.nn.GRUCell, 4, 6)
    mask = np.array([[0, 1, 0, 1, 0], [1, 0, 0, 1, 1], [0, 0, 0, 0, 0]], bool).T
    args = [xs, dict(theirs.state_dict()), h, mask]
    ys, y = np.zeros((5, 3, 6)), 0
    for t in range(5)[:: -1 if reverse else 1]:
        h = np.where(mask[t, :, None], theirs(to_torch(xs[t]), to_torch(h)), h)
        ys[t] = y = np.where(mask[t, :, None], h, y if fill == "repeat" else 0)
    check(lambda *a: nn.gru(*a[:3], mask=a[3], reverse=reverse, fill=fill), args, (ys, h))


def test_go_backwards_is_the_reverse_run_in_processing_order(case):
    xs, w, state = case("lstm")
    ys, final = nn.lstm(xs, w, state, reverse=True)
    assert_close((ys[::-1], final), run_onnx("lstm", xs[::-1].copy(), w, state))


def test_lengths_and_a_mask_both_apply(case, normal):
    (xs, w, h), mask = case("rnn"), normal(5, 3) > -0.5
    both = mask & (np.arange(5)[:, None] < [5, 2, 3])
    assert_close(nn.rnn(xs, w, h, [5, 2, 3], mask), nn.rnn(xs, w, h, mask=both), 0)


def test_reset_before_after_the_passes(case):
    xs, w, h = case("gru")
    assert_close(Expanded(nn.gru, True)(xs, w, h, reset_after=False), run_onnx("gru", xs, w, h))


@pytest.mark.parametrize(
    ("case_name", "options"),
    [
        ("k2_lstm_hardsigmoid", {"recurrent_activation": ("hard_sigmoid", 0.2)}),
        ("k3_lstm_seq", {}),
    ],
)
def test_keras_own_outputs(case_name, options, assets):
    saved = np.load(assets / "keras_cases" / f"{case_name}.npz")
    w = {"weight_ih": saved["w0"].T, "weight_hh": saved["w1"].T, "bias_ih": saved["w2"]}
    options |= {"time_major": False, "return_sequences": saved["y0"].ndim == 3}
    ys, _ = nn.lstm(saved["x"], w, **options)
    assert_close(ys @ saved["w3"] + saved["w4"] if "w3" in saved else ys, saved["y0"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"activation": "tahn"}, "did you mean `tanh`"),
        ({"activation": ("relu", 1.0)}, "takes no numbers"),
        ({"activation": ry.ops.tanh}, "write a cell"),
        ({"clip": -1}, "a positive number"),
        ({"coupled": True}, "'f=1-i'"),
        ({"fill": "hold"}, "'zero' or 'repeat'"),
        ({"reverse": "yes"}, "True or False"),
        ({"time_mayor": False}, "did you mean `time_major`"),
        ({"peepholes": True}, "lack `peephole`"),
        ({"projection_clip": 1.0}, "needs projection=True"),
        ({"lengths": np.array([6, 1, 1])}, "greater than the number of steps"),
        ({"lengths": np.array([-1, 1, 1])}, "negative"),
        ({"lengths": np.array([1, 1])}, "2 and 3"),
        ({"mask": np.ones((3, 5), bool)}, "differ"),
        ({"mask": np.ones(3, bool)}, "every axis of the input"),
        ({"state": np.zeros((3, 6), np.float32)}, "2 names"),
        ({"state": (np.zeros((2, 6), np.float32),) * 2}, "differ"),
    ],
)
def test_bad_options(options, words, case):
    xs, w, _ = case("lstm")
    assert words in refusal(lambda xs, w: nn.lstm(xs, w, **options), xs, w)


def test_no_weight_is_ever_ignored(case, normal):
    xs, w, _ = case("lstm")

    def run(xs, w):
        return nn.lstm(xs, w)

    assert "unused `peephole`" in refusal(run, xs, w | {"peephole": normal(18)})
    assert "unused `bias_hi`" in refusal(run, xs, w | {"bias_hi": normal(24)})
    assert "must be a record" in refusal(run, xs, normal(3))
    assert "5 and 4" in refusal(run, normal(5, 3, 5), w)
    assert "a Python constant" in refusal(lambda xs, w: nn.lstm(xs, w, clip=xs.max()), xs, w)
