import numpy as np
import pytest
import torch

import relayish as ry
from relayish import nn
from tests.nn.oracles import run_torch, seeded
from tests.ops.expansions import Expanded, assert_close, refusal

KINDS = ["LSTM", "GRU", "RNN"]
# Steps, batch, input, hidden: all different, then such that shapes cannot reveal a swap.
SIZES = [(5, 3, 4, 6), (3, 3, 4, 4)]


def first_state(normal, kind, *shape):
    return (normal(*shape), normal(*shape)) if kind == "LSTM" else normal(*shape)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 3, "bias": False},
        {"num_layers": 2, "bidirectional": True, "batch_first": True},
    ],
)
def test_matches_torch(kind, sizes, options, normal):
    steps, batch, inputs, hidden = sizes
    theirs = seeded(getattr(torch.nn, kind), inputs, hidden, **options)
    ours = ry.interpret(getattr(nn, kind)(**options), {"w": theirs.state_dict()})
    xs = normal(batch, steps, inputs) if theirs.batch_first else normal(steps, batch, inputs)
    count = theirs.num_layers * (1 + theirs.bidirectional)
    state, lengths = first_state(normal, kind, count, batch, hidden), [steps, 2, 3]
    assert_close(ours(xs), run_torch(theirs, xs))
    assert_close(ours(xs, state, lengths), run_torch(theirs, xs, state, lengths))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("general", [False, True])
def test_the_passes_keep_the_numbers(kind, general, normal):
    options = {"bidirectional": True, "batch_first": True}
    theirs, xs = seeded(getattr(torch.nn, kind), 4, 6, **options), normal(3, 5, 4)
    result = Expanded(getattr(nn, kind)(**options), general)(
        xs, theirs.state_dict(), None, [5, 2, 3]
    )
    assert_close(result, run_torch(theirs, xs, None, [5, 2, 3]))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_projection(normal):
    theirs = seeded(torch.nn.LSTM, 4, 6, num_layers=2, bidirectional=True, proj_size=2)
    ours = nn.LSTM(num_layers=2, bidirectional=True, projection=True)
    xs = normal(5, 3, 4)
    for state in (None, (normal(4, 3, 2), normal(4, 3, 6))):
        assert_close(ours(xs, theirs.state_dict(), state), run_torch(theirs, xs, state))


@pytest.mark.parametrize("batch_first", [False, True])
def test_unbatched_relu_in_float64(batch_first, normal):
    theirs = seeded(torch.nn.RNN, 4, 6, nonlinearity="relu", batch_first=batch_first).double()
    xs = normal(5, 4).astype(np.float64)
    ours = nn.RNN(activation="relu", batch_first=batch_first)
    assert_close(ours(xs, theirs.state_dict()), run_torch(theirs, xs), 1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_each_padded_row_equals_its_own_run(kind, normal):
    w = seeded(getattr(torch.nn, kind), 4, 6, bidirectional=True).state_dict()
    run, xs = ry.interpret(getattr(nn, kind)(bidirectional=True), {"w": w}), normal(5, 3, 4)
    ys, _ = run(xs, lengths=[5, 2, 3])
    for row, length in enumerate([5, 2, 3]):
        alone, _ = run(xs[:length, row : row + 1])
        assert_close(ys[:length, row : row + 1], alone)
        assert_close(run(xs[:, row : row + 1], lengths=[length])[0][:length], alone)


def test_padding_is_zero_whatever_the_input_holds_there(normal):
    theirs, xs = seeded(torch.nn.LSTM, 4, 6, bias=False), normal(4, 3, 4)
    xs[2:], xs[1, 1] = np.nan, np.nan
    ys, state = nn.LSTM(bias=False)(xs, theirs.state_dict(), lengths=[2, 1, 2])
    assert_close((ys, state), run_torch(theirs, xs, None, [2, 1, 2]))
    assert np.isfinite(ys).all() and not ys[2:].any() and not ys[1, 1].any()


def test_the_last_step_of_two_directions_joins_their_final_states(normal):
    theirs, xs = seeded(torch.nn.GRU, 4, 6, num_layers=2, bidirectional=True), normal(5, 3, 4)
    ours = nn.GRU(num_layers=2, bidirectional=True, return_sequences=False)
    _, h = run_torch(theirs, xs)
    assert_close(ours(xs, theirs.state_dict())[0], torch.cat([h[2], h[3]], -1))


def test_it_can_be_made_inside_a_model(normal):
    @ry.function
    def model(xs, w):
        ys, _ = nn.LSTM(num_layers=2, batch_first=True)(xs, w.encoder)
        return nn.dense(ys, w.head)

    encoder = seeded(torch.nn.LSTM, 4, 6, num_layers=2, batch_first=True)
    whole = torch.nn.ModuleDict({"encoder": encoder, "head": seeded(torch.nn.Linear, 6, 1)})
    xs = normal(3, 5, 4)
    assert_close(model(xs, nn.load_weights(whole)), whole["head"](run_torch(encoder, xs)[0]))


def test_mistakes(normal):
    xs, deep = normal(5, 3, 4), dict(seeded(torch.nn.GRU, 4, 6, num_layers=2).state_dict())
    assert "unused `weight_ih_l1`" in refusal(nn.GRU(), xs, deep)
    assert "lack `weight_ih_l2`" in refusal(nn.GRU(num_layers=3), xs, deep)
    assert "differ" in refusal(nn.GRU(num_layers=2), xs, deep, normal(4, 3, 6))
    assert "takes no sizes" in refusal(lambda: nn.LSTM(256, 64))
    assert "takes no `dropout`" in refusal(lambda: nn.LSTM(dropout=0.1))
    assert "a positive integer" in refusal(lambda: nn.RNN(num_layers=0))
