import itertools

import numpy as np
import pytest
from scipy.special import log_softmax

import relayish as ry
from relayish import nn, ops
from tests.ops.expansions import assert_close, check, refusal

RNG = np.random.default_rng(3)
TABLE, MIX, OUT = (RNG.standard_normal(s).astype(np.float32) for s in [(4, 5), (5, 5), (5, 4)])
START, END = 0, 2


@ry.function
def step(token, state):
    h = ops.tanh(TABLE[token] + state.h @ MIX)
    return h @ OUT, ry.Record(h=h)


def plain_step(token, h):
    h = np.tanh(TABLE[token] + h @ MIX)
    return log_softmax(h @ OUT), h


def plain_beams(h, limit, width):
    """(score, tokens, state), best first. Width 1 is greedy."""
    beams = [(0.0, [START], h)]
    for _ in range(limit):
        grown = [beam for beam in beams if beam[1][-1] == END]
        for score, tokens, h in (beam for beam in beams if beam[1][-1] != END):
            gains, h = plain_step(tokens[-1], h)
            grown += [(score + gain, [*tokens, token], h) for token, gain in enumerate(gains)]
        beams = sorted(grown, key=lambda beam: -beam[0])[:width]
    return [(score, tokens[1:]) for score, tokens, _ in beams]


def padded(rows, fill, width=None):
    width = max(map(len, rows)) if width is None else width
    return np.array([[*row, *[fill] * (width - len(row))] for row in rows], np.int64)


def without_end(tokens):
    return [token for token in tokens if token != END]


@pytest.mark.parametrize("limit", [0, 7])
def test_greedy_alone_and_in_a_batch(limit, normal):
    hs = 2 * normal(12, 5)
    rows = [without_end(plain_beams(h, limit, 1)[0][1]) for h in hs]
    assert not limit or len(set(map(len, rows))) > 2

    def decode(h, start):
        return nn.greedy_decode(step, ry.Record(h=h), start, END, limit)

    check(decode, [hs, np.full(12, START)], padded(rows, END))
    alone = ry.interpret(nn.greedy_decode)
    for h, row in zip(hs, rows, strict=True):
        assert alone(step, {"h": h}, START, END, limit).tolist() == row


@pytest.mark.parametrize(("width", "limit", "penalty"), [(1, 6, 0), (3, 6, 0), (6, 4, 0.8)])
def test_beam_search(width, limit, penalty, normal):
    h = normal(1, 5)
    beams = [(s / len(t) ** penalty, t) for s, t in plain_beams(h[0], limit, width)]
    scores, sequences = zip(*sorted(beams, reverse=True), strict=True)
    rows = list(map(without_end, sequences))

    def decode(h):
        options = {"width": width, "length_penalty": penalty}
        return nn.beam_search(step, ry.Record(h=h), START, END, limit, **options)

    check(decode, [h], (padded(rows, END), list(map(len, rows)), list(scores)))


def test_a_beam_wider_than_the_sequences_that_exist(normal):
    h = normal(1, 5)
    _, lengths, scores = nn.beam_search(step, {"h": h}, START, END, 1, width=6)
    assert_close(scores, [*sorted(plain_step(START, h[0])[0], reverse=True), -np.inf, -np.inf])
    assert lengths.sum() == 3


def test_beam_mistakes(normal):
    def decode(end):
        return lambda h: nn.beam_search(step, ry.Record(h=h), START, end, 3)

    assert "`end` is not one of" in refusal(decode(9), normal(1, 5))
    assert "batch of one" in refusal(decode(END), normal(2, 5))


@pytest.mark.parametrize("blank", [0, -1])
def test_ctc(blank, normal):
    logits, lengths = normal(9, 4, 3), np.array([9, 0, 4, 1])
    paths = [logits[:n, row].argmax(-1) for row, n in enumerate(lengths)]
    rows = [[k for k, _ in itertools.groupby(path) if k != blank % 3] for path in paths]
    expected = padded(rows, -1, 9), list(map(len, rows))
    check(lambda *a: nn.ctc_decode(*a, blank=blank), [logits, lengths], expected)
    turned = nn.ctc_decode(logits.swapaxes(0, 1), lengths, blank=blank, time_major=False)
    assert_close(turned, expected)


def test_ctc_keeps_a_repeat_across_a_blank():
    logits = np.eye(3, dtype=np.float32)[[1, 1, 0, 1, 2, 2]]
    assert_close(nn.ctc_decode(logits), ([1, 1, 2, -1, -1, -1], 3))
    assert_close(nn.ctc_decode(logits[:0]), (np.zeros(0, int), 0))
    assert "`blank`" in refusal(lambda x: nn.ctc_decode(x, blank=3), logits)
