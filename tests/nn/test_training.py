"""The losses' gradients against torch's, and whole updates."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import relayish as ry
from relayish import nn, ops
from tests.compare import assert_same
from tests.dsl.oracles import define
from tests.nn.test_losses import ctc_case, torch_ctc


def torch_gradient(loss, x):
    x = torch.tensor(x, requires_grad=True)
    return torch.autograd.grad(loss(x), x)[0].numpy()


def test_the_gradient_of_ctc_loss():
    @ry.function
    def loss(logits, labels, lengths, counts):
        return nn.ctc_loss(logits, labels, lengths, counts, zero_infinity=True)

    gradient = ry.interpret(ry.grad(loss))
    for seed in range(6):
        logits, *rest = ctc_case(seed)
        expected = torch_gradient(lambda x, a=rest: torch_ctc(x, *a, zero_infinity=True), logits)
        logits[np.arange(9)[:, None] >= rest[1]] = np.nan
        assert_same(gradient(logits, *rest), expected, 1e-10)


def test_what_is_masked_stays_out_of_a_gradient(normal):
    @ry.function
    def loss(x, labels, target, mask):
        return nn.cross_entropy(x, labels, mask, label_smoothing=0.1) + nn.mse_loss(x, target, mask)

    x, target, labels = normal(5, 3), normal(5, 3), np.array([2, 0, 1, 1, 0])
    mask = np.array([True, False, True, True, False])

    def theirs(x):
        best = functional.cross_entropy(x[mask], torch.tensor(labels[mask]), label_smoothing=0.1)
        return best + functional.mse_loss(x[mask], torch.tensor(target[mask]))

    expected = torch_gradient(theirs, x)
    x[~mask] = target[~mask] = np.nan
    assert_same(ry.grad(loss)(x, labels, target, mask), expected)


def test_dropouts_gradient_drops_the_same_places(normal):
    gradient = ry.grad(ry.function(lambda x: ops.sum(nn.dropout(x, 0.5, 3))))
    assert_same(gradient(normal(4, 9)), nn.dropout(np.ones((4, 9), np.float32), 0.5, 3))


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """What the manual's examples define."""
    text = (Path(__file__).parents[2] / "docs" / "training.md").read_text("utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("manual"))
        return define("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)))


def test_a_run_resumes_bit_for_bit(page, tmp_path):
    def updates(w, state, count):
        for _ in range(count):
            w, state, _ = page.step(w, state, page.xs, page.labels)
        return w, state

    start = page.w, page.adam.init(page.w)
    nn.save_checkpoint(tmp_path / "run.ckpt", halfway := updates(*start, 3))
    resumed = updates(*nn.load_checkpoint(tmp_path / "run.ckpt"), 3)
    assert_same(resumed, updates(*start, 6), 0)
    assert resumed[0] != halfway[0] and resumed[1].step == 6
