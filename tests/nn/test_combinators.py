import functools

import numpy as np
import pytest
import torch

import relayish as ry
from relayish import nn, ops
from tests.nn.oracles import cell_weights, run_torch, seeded
from tests.ops.expansions import assert_close, check, refusal


@ry.function
def leaky(x, state, w):
    """An invented cell, whose state is a record with a matrix and a counter in it."""
    h = ops.tanh(x @ w.inner + ops.sum(state.trace, axis=-1) * 0.1)
    return ry.Record(h=h, trace=state.trace * 0.5 + h[..., None], count=state.count + 1)


def leaky_row(xs, w, state):
    ys, (h, trace, count) = [], state
    for x in xs:
        ys.append(h := np.tanh(x @ w["inner"] + trace.sum(-1) * 0.1))
        trace, count = trace * 0.5 + h[..., None], count + 1
    return np.stack(ys), (h, trace, count)


@pytest.mark.parametrize(
    ("merge", "function"),
    [
        ("concatenate", lambda a, b: np.concatenate([a, b], -1)),
        ("sum", np.add),
        ("product", np.multiply),
        ("mean", lambda a, b: (a + b) / 2),
    ],
)
def test_a_users_cell_in_both_directions_with_lengths(merge, function, normal):
    xs, lengths = normal(5, 3, 4), np.array([5, 2, 3])
    w = {"forward": {"inner": normal(4, 6)}, "backward": {"inner": normal(4, 6)}}
    state = ry.Record(h=normal(3, 6), trace=normal(3, 6, 2), count=np.arange(3))
    rows, finals = [], []
    for row, n in enumerate(lengths):
        start = [part[row] for part in state]
        ahead, first = leaky_row(xs[:n, row], w["forward"], start)
        back, second = leaky_row(xs[:n, row][::-1], w["backward"], start)
        rows.append(np.pad(function(ahead, back[::-1]), ((0, 5 - n), (0, 0))))
        finals.append((*first, *second))
    expected = np.stack(rows, 1), *map(np.stack, zip(*finals, strict=True))
    check(nn.bidirectional(leaky, merge), [xs, w, (state, state), lengths], expected)


def test_combinators_over_a_cell_rebuild_torchs_lstm(normal):
    theirs, xs = seeded(torch.nn.LSTM, 4, 6, num_layers=2, bidirectional=True), normal(5, 3, 4)
    saved = theirs.state_dict()

    def part(suffix):
        return {name.removesuffix(suffix): saved[name] for name in saved if name.endswith(suffix)}

    w = tuple({"forward": part(f"_l{k}"), "backward": part(f"_l{k}_reverse")} for k in range(2))
    level = nn.bidirectional(nn.recurrent(nn.lstm_cell, state_size=(6, 6)))
    ys, _ = nn.stacked(level, level)(xs, w, lengths=[5, 2, 3])
    assert_close(ys, run_torch(theirs, xs, None, [5, 2, 3])[0])


def test_a_stack_may_mix_kinds_sizes_and_options(normal):
    xs, h = normal(3, 5, 4), normal(3, 2)
    w = cell_weights(normal, "gru", 4, 6), cell_weights(normal, "rnn", 6, 2)
    stack = nn.stacked(functools.partial(nn.gru, reset_after=False), nn.rnn_cell)
    ys, first = nn.gru(xs, w[0], reset_after=False, time_major=False)
    _, second = nn.rnn(ys, w[1], h, time_major=False)
    result = stack(xs, w, (0 * first, h), time_major=False, return_sequences=False)
    assert_close(result, (second, (first, second)))


def test_a_cell_may_use_the_variables_around_it(normal):
    @ry.function
    def model(xs, gain, first, second):
        def cell(x, h, w):
            return ops.tanh(x @ w + gain * h)

        layer = nn.stacked(nn.recurrent(cell, 6), nn.recurrent(cell, 2))
        return layer(xs, (first, second))[0]

    xs, gain, matrices = normal(5, 3, 4), np.float32(0.3), (normal(4, 6), normal(6, 2))
    ys = xs
    for w in matrices:
        h = 0
        ys = np.stack([h := np.tanh(x @ w + gain * h) for x in ys])
    assert_close(model(xs, gain, *matrices), ys)


def test_mistakes(normal):
    xs, w = normal(5, 3, 4), cell_weights(normal, "rnn", 4, 4)
    assert "@ry.function" in refusal(lambda: nn.bidirectional(lambda x, h, w: h))
    assert "'sum'" in refusal(lambda: nn.bidirectional(nn.rnn, "add"))
    assert "at least one" in refusal(lambda: nn.stacked())
    assert "this is a layer" in refusal(lambda: nn.recurrent(nn.rnn))
    assert "sets `reverse`" in refusal(lambda: nn.stacked(functools.partial(nn.rnn, reverse=True)))
    assert "is missing `state`" in refusal(nn.recurrent(nn.rnn_cell), xs, w)
    assert "lack `forward`" in refusal(nn.bidirectional(nn.rnn), xs, w)

    @ry.function
    def swapping(x, state, w):
        return ry.Record(b=state.b, a=state.a)

    state, layer = ry.Record(a=xs[0], b=xs[1]), nn.recurrent(swapping)
    assert "not built like" in refusal(layer, xs, w, state, np.array([1, 2, 3]))
    assert "2 names" in refusal(nn.stacked(nn.rnn, nn.rnn), xs, (w, w, w))
