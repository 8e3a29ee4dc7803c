"""Layers are ordinary models: they print, save, load and report mistakes as any other does."""

import inspect

import pytest
import torch

import relayish as ry
from relayish import nn, ops
from relayish.formats import rly
from tests.nn.oracles import seeded
from tests.ops.expansions import assert_close

W = nn.load_weights(
    {
        "conv": seeded(torch.nn.Conv1d, 3, 4, 3).state_dict(),
        "rnn": seeded(torch.nn.LSTM, 4, 3, bidirectional=True).state_dict(),
        "norm": seeded(torch.nn.LayerNorm, 6).state_dict(),
    }
)


@ry.function
def recogniser(x, lengths):
    x = ops.max_pool(nn.conv(ops.pad(x, ((0, 0), (0, 0), (2, 1)), "reflect"), W.conv), 2)
    ys, _ = nn.LSTM(bidirectional=True, batch_first=True, clip=2.0)(x.mT, W.rnn, None, lengths)
    scores = ops.log_softmax(nn.layer_norm(ys, W.norm))
    return ops.top_k(scores, 2), nn.ctc_decode(scores, lengths, time_major=False)


def test_a_model_of_layers_survives_a_file(tmp_path, normal):
    args = normal(2, 3, 11), [6, 3]
    rly.save(ry.Module(recogniser), tmp_path / "m.rly", "fused")
    assert_close(ry.interpret(rly.load(tmp_path / "m.rly"))(*args), recogniser(*args), 0)


def test_a_bad_option_is_shown_where_it_is_written():
    @ry.function
    def model(xs, w):
        ys, _ = nn.gru(xs, w, activation="tahn")
        zs, _ = nn.bidirectional(nn.gru)(xs, w, fill="hold")
        return nn.layer_norm(xs, eps=-1), ys, zs

    with pytest.raises(ry.Error) as caught:
        ry.infer(model)
    first = model.__wrapped__.__code__.co_firstlineno
    assert [d.labels[0].span.line - first for d in caught.value.diagnostics] == [2, 3, 4]


def test_help_shows_the_options_that_are_passed_on():
    assert inspect.signature(nn.gru).parameters["reset_after"].default is True
    assert all(inspect.getdoc(getattr(nn, name)) for name in nn.__all__)
