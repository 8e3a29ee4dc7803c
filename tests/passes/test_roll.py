"""Steps that were written out become a loop again, and then a layer."""

import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import relayish as ry
from relayish import cli, ops
from tests.formats.exporting import runtimes
from tests.passes.forms.checks import assert_close, composites, count, loops, normal, own_lets

CONVERTED = Path(__file__).parents[1] / "formats" / "converted"
"""`unrolled_*` are from litert-torch 0.10,
and `keras_*` from TensorFlow 2.22, with `unroll=True`."""


def layers(module):
    return sorted(attrs["composite"] for attrs in composites(module))


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("unrolled_lstm", ["lstm"]),
        ("unrolled_gru_batch_first", ["gru"]),
        ("keras_lstm", ["lstm"]),
        ("keras_lstm_last", ["lstm"]),
        ("keras_lstm_any_batch", ["lstm"]),
        ("keras_gru", ["gru"]),
        ("keras_stack", ["gru", "lstm"]),
        ("keras_two_ways", ["lstm"] * 3),
    ],
)
def test_a_converted_file_gives_its_layers_back(name, found):
    data, fused = (
        np.load(CONVERTED / f"{name}.npz"),
        ry.recognise(ry.load(CONVERTED / f"{name}.tflite")),
    )
    assert layers(fused) == found
    assert not loops(fused) and not count(fused, "tanh")
    runtimes.assert_gives(runtimes.flat(ry.interpret(fused)(data["x"])), data["y0"])


def test_convert_writes_one_lstm_and_its_dense_layer(tmp_path):
    path, data = tmp_path / "out.tflite", np.load(CONVERTED / "unrolled_lstm.npz")
    assert not cli.main(["convert", str(CONVERTED / "unrolled_lstm.tflite"), str(path)])
    assert runtimes.operators(path) == {"UNIDIRECTIONAL_SEQUENCE_LSTM": 1, "FULLY_CONNECTED": 1}
    runtimes.assert_gives(runtimes.runner(path)(data["x"]), data["y0"])


def test_convert_writes_one_circle_gru(tmp_path):
    path, data = tmp_path / "out.circle", np.load(CONVERTED / "unrolled_gru_batch_first.npz")
    assert not cli.main(["convert", str(CONVERTED / "unrolled_gru_batch_first.tflite"), str(path)])
    found = runtimes.operators(path)
    assert found["GRU"] == found["FULLY_CONNECTED"] == 1
    assert set(found) == {"GRU", "FULLY_CONNECTED", "RESHAPE", "TRANSPOSE"}
    runtimes.assert_gives(runtimes.flat(ry.interpret(ry.load(path))(data["x"])), data["y0"])


class Stepped(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.gru, self.above = nn.LSTMCell(3, 4), nn.GRUCell(3, 4), nn.GRUCell(4, 4)
        self.a, self.b, self.head = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 5)
        self.other, self.norm, self.table = nn.Linear(4, 4), nn.LayerNorm(4), nn.Embedding(9, 3)
        self.h0, self.steps = nn.Parameter(torch.randn(2, 4)), forward

    def forward(self, x):
        return self.steps(self, x, torch.zeros(x.size(0), 4))


def scanned(step, x, h, order=range(9)):
    ys = {}
    for t in order:
        ys[t] = h = step(x[:, t], h, t)
    return [ys[t] for t in sorted(ys)]


def lstm(m, x, h):
    states = scanned(lambda x, state, t: m.lstm(x, state), x, (h, h))
    return torch.stack([h for h, _ in states], 1), *states[-1]


def only_the_cell_state(m, x, h):
    return scanned(lambda x, state, t: m.lstm(x, state), x, (h, h))[-1][1]


def gru(m, x, h, order=range(9)):
    return torch.stack(scanned(lambda x, h, t: m.gru(x, h), x, h, order))


def two_ways(m, x, h):
    ways = (scanned(lambda x, h, t: m.gru(x, h), x, h, o) for o in (range(9), range(8, -1, -1)))
    return torch.stack([torch.cat(pair, -1) for pair in zip(*ways, strict=True)], 1)


def interleaved(m, x, h):
    def step(x, state, t):
        return (below := m.gru(x, state[0])), m.above(below, state[1])

    return torch.stack([m.head(top) for _, top in scanned(step, x, (h, h))], 1)


def with_a_softmax_of_each(m, x, h):
    return torch.stack(
        [m.head(y).log_softmax(-1) for y in scanned(lambda x, h, t: m.gru(x, h), x, h)]
    )


def invented(m, x, h):
    return torch.stack(scanned(lambda x, h, t: m.norm(m.a(x) * m.b(h).cos() + h), x, h), 1)


def masked(m, x, h):
    lengths = (x[:, :1, 0].abs() * 9).long()
    return scanned(lambda x, h, t: torch.where(t < lengths, m.gru(x, h), h), x, h)[-1]


def without_a_product(m, x, h):
    z = m.a(x).sigmoid()
    return torch.stack(scanned(lambda z, h, t: (1 - z) * h + z * z, z, h), 1)


def feeding_itself(m, x, h):
    def step(_, h, t):
        return m.gru(m.table(m.head(h).argmax(-1)), h)

    return torch.stack(scanned(step, x, m.a(x[:, 0])))


def near_miss(change, at=4):
    def step(m, x, h, t):
        return change(m, x, h) if t == at else (m.a(x) + m.b(h)).tanh()

    return lambda m, x, h: torch.stack(scanned(lambda *args: step(m, *args), x, h))


def exported(forward, path, open_batch=False):
    model, x = Stepped(forward).eval(), torch.tensor(normal(2, 9, 3))
    axes = {"x": {0: "batch"}} if open_batch else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, x, path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    x = torch.tensor(normal(3, 9, 3)) if open_batch else x
    return ry.load(path), x.numpy(), model(x)


@pytest.mark.parametrize("open_batch", [False, True])
@pytest.mark.parametrize(
    ("forward", "found", "left"),
    [
        (lstm, ["lstm"], 0),
        (only_the_cell_state, ["lstm"], 0),
        (gru, ["gru"], 0),
        (lambda m, x, h: gru(m, x, h, range(7, 0, -2)), ["gru"], 0),
        (two_ways, ["gru", "gru"], 0),
        (interleaved, ["gru", "gru"], 0),
        (with_a_softmax_of_each, ["gru", "log_softmax"], 1),
        (invented, ["layer_norm"], 1),
        (masked, [], 1),
        (without_a_product, [], 1),
        (feeding_itself, [], 1),
    ],
)
def test_torchs_export_of_a_cell_in_a_loop(forward, found, left, open_batch, tmp_path):
    module, x, expected = exported(forward, tmp_path / "steps.onnx", open_batch)
    fused = ry.recognise(module)
    runtimes.assert_gives(runtimes.flat(ry.interpret(fused)(x)), expected)
    assert (layers(fused), loops(fused)) == (found, left)
    assert len(own_lets(fused)) < 70
    ry.save(module, path := tmp_path / "out.onnx")
    runtimes.assert_gives(runtimes.runner(path)(x), expected)
    assert runtimes.operators(path)["Loop"] + runtimes.operators(path)["Scan"] == left


def test_a_learned_first_state_stays_before_the_layer(tmp_path):
    module, x, expected = exported(lambda m, x, h: gru(m, x, m.h0), tmp_path / "steps.onnx")
    assert layers(fused := ry.recognise(module)) == ["gru"]
    runtimes.assert_gives(runtimes.flat(ry.interpret(fused)(x)), expected)


CHANGES = {
    "weights": lambda m, x, h: (m.a(x) + m.other(h)).tanh(),
    "activation": lambda m, x, h: (m.a(x) + m.b(h)).sigmoid(),
    "limit": lambda m, x, h: (m.a(x) + m.b(h)).clamp(max=50).tanh(),
    "a little": lambda m, x, h: (m.a(x) + m.b(h) * 1.001).tanh(),
}


@pytest.mark.parametrize("at", [0, 4, 8])
@pytest.mark.parametrize("change", CHANGES)
def test_a_step_that_differs_keeps_its_values(change, at, tmp_path):
    module, x, expected = exported(near_miss(CHANGES[change], at), tmp_path / "steps.onnx")
    fused = ry.recognise(module)
    runtimes.assert_gives(runtimes.flat(ry.interpret(fused)(x)), expected, 1e-6)
    assert count(fused, "tanh") + count(fused, "sigmoid") >= (9 if at == 4 else 1)


@pytest.mark.parametrize("forward", [lstm, interleaved, masked])
def test_compile_rolls(forward, tmp_path):
    module, x, expected = exported(forward, tmp_path / "steps.onnx")
    runtimes.assert_gives(runtimes.flat((compiled := ry.compile(module))(x)), expected)
    assert "9 steps that were written out run as one loop" in str(compiled.explain())


@ry.function
def over(xs, h, w, u):
    ys = []
    for x in xs:
        h = ops.tanh(x @ w + h @ u)
        ys.append(h)
    return ys


@pytest.mark.parametrize("kind", [list, np.asarray])
def test_recognise_undoes_unroll_and_save_does_not(kind, tmp_path):
    xs, h, w, u = normal(5, 2, 3), normal(2, 4), normal(3, 4), normal(4, 4)
    steps = ry.unroll(over, kind(xs), h, w, u)
    assert layers(fused := ry.recognise(steps)) == ["rnn"]
    expected = [h := np.tanh(x @ w + h @ u) for x in xs]
    assert_close(tuple(ry.interpret(fused)(kind(xs), normal(2, 4), w, u)), tuple(expected))
    for module, tanhs in ((steps, 5), (fused, 0)):
        ry.save(module, path := tmp_path / "out.onnx")
        assert runtimes.operators(path)["Tanh"] == tanhs


def test_a_short_series_is_left_alone():
    @ry.function
    def series(x):
        return (((x * x + x) * x + x) * x + x) * x + x

    assert not loops(ry.recognise(series, normal(2, 3)))


def drawn(seed):
    """A recurrence for NumPy or for the builder. One step may differ, and any value may be read."""
    r = random.Random(seed)
    batch, width, count = r.choice([1, 2, 3]), r.choice([1, 2, 3]), r.randint(4, 9)
    shape = r.choice([(batch, width), (1, batch, width), (batch, 1, width)])
    w = [normal(width, width, seed=i) for i in range(3)]
    kinds = [
        lambda np, a, b, t: a + b,
        lambda np, a, b, t: b * a,
        lambda np, a, b, t: np.tanh(a @ w[0] - b),
        lambda np, a, b, t: np.tanh(a @ w[1] + w[2][0]) * b,
        lambda np, a, b, t: np.maximum(a, b[..., ::-1]),
        lambda np, a, b, t: np.sin(a * float(t)) + b,
        lambda np, a, b, t: a - b.sum(0, keepdims=True),
        lambda np, a, b, t: (a.reshape(batch, width) @ w[2]).reshape(shape) + b,
    ]
    code = [
        (r.choice(kinds), r.randrange(3 + i), r.randrange(3 + i)) for i in range(r.randint(2, 5))
    ]
    odd, other = r.choice([None, None, 0, 1, count // 2, count - 1]), r.choice(kinds)
    order = r.choice([range(count), range(count - 1, -1, -1), range(1, count)])
    zero, carried, read = r.random() < 0.6, r.randrange(len(code) + 3), r.randrange(len(code) + 3)
    hoists, slices, some = r.random() < 0.5, r.random() < 0.5, r.randrange(len(order))

    def model(np, xs, first):
        h = c = np.zeros(shape, dtype="float32") if zero else first
        xs, seen = xs @ w[1] if hoists else xs, []
        for t in order:
            values = [(xs[t : t + 1] if slices else xs[t]).reshape(shape), h, c]
            for i, (kind, a, b) in enumerate(code):
                kind = other if (t, i) == (odd, 0) else kind
                values.append(kind(np, values[a], values[b], t))
            h, c = np.tanh(values[-1] + values[0] + h @ w[0]), values[carried]
            seen.append((h, values[read]))
        stacked = np.stack([h for h, _ in seen], 1)
        return stacked, np.concatenate([y * 2 for _, y in seen], -1), seen[some][1], c

    return model, (normal(count, batch, width), normal(*shape))


def check_drawn(seed):
    model, args = drawn(seed)
    inputs = [ry.var(name, ry.Tensor[x.shape]) for name, x in zip("xh", args, strict=True)]
    fused = ry.recognise(ry.Function(inputs, model(ops, *inputs)))
    for got, expected in zip(ry.interpret(fused)(*args), model(np, *args), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, strict=True)
    return bool(loops(fused) or layers(fused))


def test_drawn_recurrences_keep_their_values():
    assert sum(map(check_drawn, range(40))) > 20
