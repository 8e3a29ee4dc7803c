import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import relayish as ry
from tests.compare import assert_same
from tests.formats.from_torch.checks import THOROUGH, Forward, agree, composites, plain, seeded

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
KINDS = [nn.LSTM, nn.GRU, nn.RNN]
OPTIONS = [
    {},
    {"num_layers": 2, "bidirectional": True, "batch_first": True},
    {"num_layers": 3, "bias": False, "dropout": 0.5},
]
CASES = [
    *itertools.product(KINDS, OPTIONS),
    (nn.LSTM, {"proj_size": 2, "num_layers": 2, "bidirectional": True}),
    (nn.LSTM, {"proj_size": 2, "bias": False}),
    (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
]


def inputs(layer, steps, *batch):
    """A sequence and a state."""
    shape = (*batch, steps) if layer.batch_first else (steps, *batch)
    rows = layer.num_layers * (1 + layer.bidirectional)
    h = torch.randn(rows, *batch, layer.proj_size or layer.hidden_size)
    state = (h, torch.randn(rows, *batch, layer.hidden_size)) if layer.mode == "LSTM" else h
    return torch.randn(*shape, layer.input_size), state


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_a_bare_layer_is_one_composite_for_each_direction(kind, options):
    layer = kind(4, 6, **options)
    model = agree(layer, inputs(layer, 5, 1), inputs(layer, 1, 3), inputs(layer, 7, 3))
    count = layer.num_layers * (1 + layer.bidirectional)
    assert composites(model) == [kind.__name__.lower()] * count
    assert model.weights.keys() == layer.state_dict().keys()
    agree(layer, inputs(layer, 1, 1)[0], inputs(layer, 7, 3)[0])
    agree(layer, inputs(layer, 5), inputs(layer, 2))


@pytest.mark.parametrize("kind", KINDS)
def test_equal_sizes_in_the_example_are_not_confused(kind):
    layer = kind(3, 3, 3, batch_first=True)
    agree(layer, inputs(layer, 3, 3), inputs(layer, 5, 2))


@pytest.mark.parametrize("kind", KINDS)
def test_the_program_does_not_depend_on_the_examples_length(kind):
    layer = seeded(kind(4, 6))
    short, long = (ry.from_torch(layer, inputs(layer, steps, 1)) for steps in (5, 50))
    assert str(short).count("\n") == str(long).count("\n")
    run, args = ry.compile(short), inputs(layer, 1000, 3)
    assert_same(run(*args), plain(layer(*args)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_continues_a_sequence_and_starts_at_zero(kind):
    layer = seeded(kind(4, 6, 2))
    xs, state = inputs(layer, 4, 3)
    model = ry.from_torch(layer, (xs, state))
    first, middle = model(xs[:2], state)
    rest, final = model(xs[2:], middle)
    assert_same((np.concatenate([first, rest]), final), model(xs, state))
    zeros = tuple(map(torch.zeros_like, state)) if kind is nn.LSTM else torch.zeros_like(state)
    assert_same(ry.from_torch(layer, (xs,))(xs), model(xs, zeros))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind, bias):
    def call(*batch):
        h, c = torch.randn(2, *batch, 6)
        return torch.randn(*batch, 4), (h, c) if kind is nn.LSTMCell else h

    cell = kind(4, 6, bias, **({"nonlinearity": "relu"} if kind is nn.RNNCell and bias else {}))
    agree(cell, call(1), call(3))
    agree(cell, call(2)[0], call(3)[0])
    agree(cell, call(), call())


def test_an_imported_cell_streams_as_its_layer_runs():
    layer, cell = seeded(nn.GRU(4, 6)), nn.GRUCell(4, 6)
    cell.load_state_dict({name[:-3]: w for name, w in layer.state_dict().items()})
    xs, h = inputs(layer, 7, 3)
    streamed = ry.stream(ry.from_torch(cell, (xs[0], h[0])), state={"hx": 0})
    assert_same(streamed(xs, h[0]), plain(layer(xs, h)[1][0]))


def padded(lengths, steps=5):
    """Batch first, with NaN where nothing may be read."""
    xs = torch.randn(len(lengths), steps, 4)
    xs[torch.arange(steps) >= torch.tensor(lengths)[:, None]] = torch.nan
    return xs, torch.tensor(lengths)


@pytest.mark.parametrize("kind", KINDS)
def test_packed_sequences_become_lengths(kind):
    def forward(self, xs, lengths):
        packed = pack_padded_sequence(xs, lengths.cpu(), batch_first=True, enforce_sorted=False)
        ys, state = self.layer(packed)
        whole, _ = pad_packed_sequence(ys, padding_value=-1.0, total_length=xs.size(1))
        return pad_packed_sequence(ys, batch_first=True), whole, state

    module = Forward(forward, layer=kind(4, 6, 2, bias=kind is not nn.GRU, bidirectional=True))
    calls = padded([5, 2, 3]), padded([2, 1, 2], 4), padded([3]), padded([1, 7], 7)
    model = agree(module, *calls, native=THOROUGH)
    assert composites(model) == [kind.__name__.lower()] * 4
    with pytest.raises(ry.Error, match="greater than the number of steps"):
        model(calls[0][0], [6, 2, 3])


def test_a_packed_sequences_data_can_be_used():
    def forward(self, xs, lengths, h):
        packed = pack_padded_sequence(xs, lengths, batch_first=True)
        ys, h = self.layer(PackedSequence(self.dense(packed.data), packed.batch_sizes), h)
        return ys.data, ys.batch_sizes, pad_packed_sequence(ys, total_length=6)[0], h

    module = Forward(forward, dense=nn.Linear(4, 3), layer=nn.GRU(3, 6))
    calls = [(*padded(n, 7), torch.randn(1, len(n), 6)) for n in ([5, 3, 3], [4, 1], [7])]
    with pytest.raises(ry.Error, match="`total_length` is less than the longest"):
        agree(module, *calls[:2])(*calls[2])
