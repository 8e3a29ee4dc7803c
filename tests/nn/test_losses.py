"""The losses against torch's, in float64. test_training.py has their gradients."""

import functools

import numpy as np
import pytest
import torch
from torch.nn import functional

import relayish as ry
from relayish import nn
from tests.compare import assert_same, every_way

REDUCTIONS = ("mean", "sum", "none")
RNG = np.random.default_rng(0)
T = torch.from_numpy


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy(reduction, smoothing):
    logits, labels = 30 * RNG.standard_normal((4, 3, 5)), RNG.integers(5, size=(4, 3))
    mask = RNG.random((4, 3)) < 0.7
    labels[0, 0] = -100
    options = {"reduction": reduction, "label_smoothing": smoothing}
    kept = T(np.where(mask, labels, -100))
    expected = functional.cross_entropy(T(logits).transpose(1, 2), kept, **options).numpy()
    logits[~mask], labels[~mask] = np.nan, 99
    assert_same(nn.cross_entropy(logits, labels, mask, **options), expected, 1e-12)


def test_cross_entropy_of_one_row_of_no_rows_and_of_a_ruled_out_class():
    assert_same(nn.cross_entropy(np.float32([0, 0, -np.inf]), 1), np.float32(np.log(2)))
    assert nn.cross_entropy(np.zeros((0, 3)), np.zeros(0, int)) == 0
    assert nn.cross_entropy(np.zeros((2, 3)), [0, 0], ignore_index=0) == 0


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_mse_loss(reduction):
    a, b = RNG.standard_normal((2, 4, 3, 2))
    expected = functional.mse_loss(T(a), T(b), reduction=reduction).numpy()
    assert_same(nn.mse_loss(a, b, reduction=reduction), expected, 1e-12)


def test_mse_loss_leaves_out_what_is_masked():
    (a, b), mask = RNG.standard_normal((2, 4, 4, 2)), RNG.random((4, 4)) < 0.5
    b[~mask] = np.nan
    assert_same(nn.mse_loss(a, b, mask), np.mean((a[mask] - b[mask]) ** 2), 1e-12)


def ctc_case(seed, blank=0):
    """Few classes, so that labels repeat; some rows are empty, and some cannot be aligned."""
    rng = np.random.default_rng(seed)
    labels = (rng.integers(1, 4, (6, 5)) + blank) % 4
    return 2 * rng.standard_normal((9, 6, 4)), labels, rng.integers(1, 10, 6), rng.permutation(6)


def torch_ctc(logits, labels, lengths, counts, **options):
    return functional.ctc_loss(logits.log_softmax(-1), T(labels), T(lengths), T(counts), **options)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("blank", "zero_infinity"), [(0, False), (3, True)])
def test_ctc_loss(reduction, blank, zero_infinity):
    options = {"reduction": reduction, "blank": blank, "zero_infinity": zero_infinity}
    run = ry.interpret(nn.ctc_loss, options)
    for seed in range(8):
        logits, *rest = ctc_case(seed, blank)
        assert_same(run(logits, *rest), torch_ctc(T(logits), *rest, **options).numpy(), 1e-12)


def test_ctc_loss_ignores_padding_and_finds_the_labels_lengths():
    logits, labels, _, counts = ctc_case(1)
    lengths = np.array([9, 8, 9, 7, 9, 9])
    expected = torch_ctc(T(logits), labels, lengths, counts, reduction="none").numpy()
    labels[np.arange(5) >= counts[:, None]] = -1
    logits[np.arange(9)[:, None] >= lengths] = np.nan
    loss = functools.partial(nn.ctc_loss, reduction="none")
    assert_same(loss(logits.swapaxes(0, 1), labels, lengths, time_major=False), expected, 1e-12)
    assert_same(loss(logits[:, 0], labels[0]), expected[0], 1e-12)


def test_ctc_loss_of_no_steps_and_of_no_labels():
    assert list(nn.ctc_loss(np.zeros((0, 2, 3)), [[1], [-1]], reduction="none")) == [np.inf, 0]
    assert_same(nn.ctc_loss(np.zeros((4, 2, 3)), np.zeros((2, 0), int)), np.log(81))


def test_native_code_agrees():
    @ry.function
    def losses(logits, labels, lengths, counts):
        best = nn.cross_entropy(logits[0], labels[:, 0], lengths > 3, label_smoothing=0.2)
        squares = nn.mse_loss(logits[1], logits[2], lengths > 3)
        return best, squares, nn.ctc_loss(logits, labels, lengths, counts, reduction="none")

    logits, *rest = ctc_case(2)
    every_way(losses, logits.astype(np.float32), *rest)


LOGITS = np.zeros((3, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("loss", "args", "message"),
    [
        (nn.cross_entropy, (LOGITS[0], [0, 1, 4]), "not one of the classes"),
        (nn.cross_entropy, (LOGITS[0], [0, 1, -1]), "not one of the classes"),
        (nn.cross_entropy, (LOGITS[0], [1]), "labels and the logits"),
        (nn.cross_entropy, (LOGITS[0], [[0], [1], [2]]), "labels and the logits"),
        (nn.cross_entropy, (LOGITS[0], np.float32([0, 1, 2])), "float32"),
        (nn.cross_entropy, (LOGITS, np.eye(3, dtype=int), [True] * 3), "mask and the labels"),
        (nn.mse_loss, (LOGITS[0, :, :1], LOGITS[0, :, 0]), "target and the prediction"),
        (nn.ctc_loss, (LOGITS, [[1], [0], [2]]), "a label is the blank"),
        (nn.ctc_loss, (LOGITS, [[1], [4], [2]]), "not one of the classes"),
        (nn.ctc_loss, (LOGITS, np.float32([[1], [1.5], [2]])), "float32"),
        (nn.ctc_loss, (LOGITS, [1, 1, 2], None, [1, 1, 1]), "labels and the batch"),
        (nn.ctc_loss, (LOGITS, [[1], [1], [2]], [3, 4, 3]), "number of steps"),
        (nn.ctc_loss, (LOGITS, [[1], [1], [2]], None, [1, 2, 1]), "a label length"),
        (functools.partial(nn.mse_loss, reduction="avg"), (LOGITS, LOGITS), "'mean' or 'sum'"),
    ],
)
def test_a_mistake_is_refused(loss, args, message):
    with pytest.raises(ry.Error, match=message):
        loss(*args)
