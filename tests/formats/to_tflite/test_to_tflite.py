"""The fused LSTM from PyTorch, and converted Keras models, in LiteRT."""

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter

import relayish as ry
from tests.formats.exporting.runtimes import assert_gives, flatbuffer, operators, runner

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"


class Tagger(torch.nn.Module):
    def __init__(self, width, hidden, **options):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = torch.nn.LSTM(width, hidden, **options)
        self.head = torch.nn.Linear(hidden * (1 + self.lstm.bidirectional), 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


@pytest.mark.parametrize("batch_first", [True, False])
def test_an_lstm_and_a_linear_layer_are_two_operators(tmp_path, batch_first):
    net, x = Tagger(256, 64, batch_first=batch_first), torch.randn(16, 43, 256)
    with pytest.warns(UserWarning, match="keeps its state between calls"):
        ry.save(ry.from_torch(net, (x,)), path := tmp_path / "m.tflite")
    assert operators(path) == {LSTM: 1, "FULLY_CONNECTED": 1}
    options = flatbuffer(path).subgraphs[0].operators[0].builtinOptions
    assert (options.cellClip, options.projClip, options.timeMajor) == (0, 0, not batch_first)
    interpreter = Interpreter(str(path))
    assert list(interpreter.get_input_details()[0]["shape"]) == [16, 43, 256]
    call = interpreter.get_signature_runner()
    assert_gives(call(x=x.numpy()).values(), net(x))
    assert np.abs(call(x=x.numpy())["output"] - net(x).detach().numpy()).max() > 1e-3
    interpreter.reset_all_variables()
    assert_gives(call(x=x.numpy()).values(), net(x))


@pytest.mark.filterwarnings("ignore:.*keeps its state")
@pytest.mark.parametrize(
    "recurrence, fused, loops", [("fused", 4, 0), ("loop", 0, 4), ("unrolled", 0, 0)]
)
def test_stacked_and_bidirectional(tmp_path, recurrence, fused, loops):
    net = Tagger(4, 6, num_layers=2, bidirectional=True, batch_first=True)
    x = torch.randn(3, 5, 4)
    ry.save(ry.from_torch(net, (x,)), path := tmp_path / "m.tflite", recurrence)
    assert (operators(path)[LSTM], operators(path)["WHILE"]) == (fused, loops)
    for given in [x] if recurrence == "unrolled" else [x, torch.randn(3, 11, 4)]:
        assert_gives(runner(path)(given), net(given))
        assert_gives([ry.interpret(ry.load(path))(given)], net(given))


@pytest.mark.parametrize(
    "kind, states, why",
    [
        ("LSTM", 0, "cannot give its final cell state"),
        ("LSTM", 2, "cannot take an initial state"),
        ("GRU", 0, "TFLite has no fused GRU"),
    ],
)
def test_a_while_says_why(tmp_path, kind, states, why):
    layer = getattr(torch.nn, kind)(4, 6)
    args = torch.randn(5, 3, 4), *[tuple(torch.randn(2, 1, 3, 6))] * bool(states)
    with pytest.warns(UserWarning, match=f"written as WHILE, because .*{why}"):
        ry.save(ry.from_torch(layer, args), path := tmp_path / "m.tflite")
    assert (operators(path)[LSTM], operators(path)["WHILE"]) == (0, 1)
    assert_gives(runner(path)(*args), layer(*args))


@pytest.mark.filterwarnings("ignore:.*keeps its state")
@pytest.mark.parametrize("last", [lambda y, h: y[:, -1], lambda y, h: h[-1]])
def test_the_last_step_and_zero_states_need_no_loop(tmp_path, last):
    class Classifier(Tagger):
        def forward(self, x):
            zeros = torch.zeros(2, x.size(0), 6)
            y, (h, _) = self.lstm(x, (zeros, zeros))
            return self.head(last(y, h))

    net, x = Classifier(4, 6, num_layers=2, batch_first=True), torch.randn(3, 5, 4)
    ry.save(ry.from_torch(net, (x,)), path := tmp_path / "m.tflite")
    assert operators(path) == {LSTM: 2, "STRIDED_SLICE": 1, "FULLY_CONNECTED": 1}
    assert_gives(runner(path)(x), net(x))


def test_weights_are_aligned(tmp_path):
    ry.save(
        ry.from_torch(Tagger(3, 5), (torch.randn(2, 2, 3),)), path := tmp_path / "m.tflite", "loop"
    )
    data = path.read_bytes()
    weights = [b.data.tobytes() for b in flatbuffer(path).buffers if b.data is not None]
    assert {data.index(w) % 16 for w in weights if len(w) > 40} == {0}


@pytest.mark.filterwarnings("ignore:.*written as WHILE")
@pytest.mark.parametrize("version", ["k2", "k3"])
def test_outputs_keep_their_signature_names_and_order(assets, tmp_path, normal, version):
    source = assets / "keras_cases" / f"{version}_lstm_state.tflite"
    ry.save(model := ry.load(source), path := tmp_path / "m.tflite")
    x = normal(*(size.value for size in ry.infer(model).params[0].shape))
    old, new = (Interpreter(str(file)).get_signature_runner() for file in (source, path))
    wanted, got = (call(**{model.inputs[0]: x}) for call in (old, new))
    assert len(wanted) == 3 and got.keys() == wanted.keys()
    assert_gives([got[name] for name in wanted], tuple(wanted.values()))
    assert_gives(runner(path)(x), ry.interpret(model)(x))


def test_litert_does_not_overwrite_what_is_read_again(tmp_path):
    @ry.function
    def twice(x: ry.Tensor[6, ry.int64], n: int):
        h, k = x * x + x, n * n + n
        return (h.reshape(2, 3) * 3).sum(0), h - 1, (k[None] * 3 + 1) + x, k - 1

    ry.save(twice, path := tmp_path / "m.tflite")
    x = np.arange(6)
    assert_gives(runner(path)(x, np.int64(2)), twice(x, 2))
