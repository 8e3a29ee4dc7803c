"""What tracing fixes is checked, and what it cannot follow is refused, at the user's own line."""

import copy
import logging
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import relayish as ry
from tests.formats.from_torch.checks import Forward, agree


def marked_line(caught, index=0):
    span = caught.value.diagnostics[index].labels[0].span
    assert span.file == __file__
    return span.source.line(span.line)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.size(0) > 4 else x,
        lambda x: x[: min(x.size(0), 4)],
        lambda x: x / math.sqrt(x.size(0)),
        lambda x: x / np.sqrt(x.size(0)),
        lambda x: x * int(x.size(0)),
        lambda x: x * x.shape.numel(),
        lambda x: sum(x.tolist()) * x,
        lambda x: torch.cat(x.split(2)[::-1]),
        lambda x: torch.stack([x] * x.size(0)),
        lambda x: x.squeeze(),
        lambda x: torch.FloatTensor(x.size(0)).fill_(2) * x,
    ],
)
def test_whatever_python_learns_of_a_size_is_checked(function):
    model = agree(Forward(lambda self, x: function(x)), torch.randn(5), torch.randn(5))
    with pytest.raises(ry.Error, match="tracing fixed") as caught:
        model(torch.randn(1))
    assert "size(0)" in marked_line(caught) or "lambda" in marked_line(caught)


def is_true(flag):
    return flag is True


def flagged(x):
    long = x.size(0) > 1
    return x.cumsum(0) + 1 if long is True else x * long


def matched(x):
    match x.size(0) > 1:
        case True:
            return x + 1
    return x


def same_size(x, usual=5):
    (n,) = x.shape
    return x + 1 if n is usual else x


SCALES = {"1": 2.0, "5": 3.0, 1: 2.0, 5: 3.0, False: 3.0}


@pytest.mark.parametrize(
    "function",
    [
        flagged,
        matched,
        same_size,
        lambda x: x + is_true(x.size(0) > 1),
        lambda x: x + SCALES[str(x.size(0))],
        lambda x: x + SCALES[f"{len(x):d}"],
        lambda x: x + SCALES[x.size(0)],
        lambda x: x + SCALES[x.size(0) > 1],
        lambda x: x + ("5" in repr(x.shape)),
        lambda x: x + (x.size(0) in {5, 6}),
        lambda x: x + pickle.loads(pickle.dumps(x.size(0))),
    ],
)
@pytest.mark.parametrize(("size", "other"), [(5, 1), (1, 5)])
def test_a_size_that_python_inspects_is_checked(function, size, other):
    model = agree(Forward(lambda self, x: function(x)), torch.zeros(size), torch.randn(size))
    with pytest.raises(ry.Error, match="tracing fixed"):
        model(torch.randn(other))


def test_a_size_stays_open_if_it_is_only_reported_copied_or_asked_its_type(capsys):
    def forward(self, x):
        print("shape", x.shape, f"{x.size(0)} rows", x, x.sum().item(), x.size(0) > 2)
        logging.getLogger(__name__).warning("%s rows", x.size(0))
        complaint = f"{x.shape} is empty"
        torch._assert(x.size(0) > 0, complaint)
        n = copy.deepcopy(x.size(0))
        return x * n if type(n) is int and n is not None else x

    agree(Forward(forward), torch.zeros(3), torch.randn(5))
    assert "3 rows" in capsys.readouterr().out and "type" not in globals()


def test_a_number_argument_is_fixed_only_if_python_uses_it():
    x = torch.ones(4)
    agree(Forward(lambda self, x, n: x[:n] * n), (x, 2), (x, 3))
    model = agree(Forward(lambda self, x, n: [x * i for i in range(n)]), (x, 2))
    with pytest.raises(ry.Error, match="tracing fixed this number at 2"):
        model(x, 3)


def test_a_check_of_the_data_stays_a_check():
    def forward(self, x):
        if torch.isnan(x).any():  # here
            raise ValueError("NaN")
        return x

    with pytest.raises(ry.Error, match="this check in the PyTorch model fails") as caught:
        agree(Forward(forward), torch.ones(2), torch.ones(3))(torch.tensor([math.nan]))
    assert "# here" in marked_line(caught)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: x * (1, 2, 3, 4)[x.sum().long()], "elements of a traced tensor"),
        (lambda m, x: x * float(f"{x.sum():.1f}"), "elements of a traced tensor"),
        (lambda m, x: x * len(str(x.sum().item())), "elements of a traced tensor"),
        (lambda m, x: x + is_true(x.sum().item() > 9), "use torch.cond"),
        (lambda m, x: torch.from_numpy(x.numpy()), "what NumPy does"),
        (lambda m, x: F.alpha_dropout(x, training=True), "random numbers"),
        (lambda m, x: x.to(torch.int16), "int16 is not supported"),
        (lambda m, x: x.view(torch.int32), "with a dtype"),
        (lambda m, x: m.dense.bias.add_(x[0]), "changes the module's own `dense.bias`"),
        (lambda m, x: m.dense(x[:2]), "PyTorch fails on the example"),
    ],
)
def test_what_cannot_be_followed_is_refused(function, message):
    with pytest.raises(ry.Error, match=message) as caught:
        ry.from_torch(Forward(function, dense=nn.Linear(3, 2)), (torch.ones(3),))
    assert caught.value.diagnostics[0].labels[0].span.line == function.__code__.co_firstlineno


def test_one_error_lists_everything_unsupported():
    def forward(self, x):
        spectrum = torch.digamma(x).abs()
        for _ in range(3):
            spectrum = spectrum.lgamma() * spectrum.size(0)
        return spectrum

    with pytest.raises(ry.Error) as caught:
        ry.from_torch(Forward(forward), (torch.ones(4),))
    assert len(caught.value.diagnostics) == 2
    assert "digamma" in marked_line(caught, 0) and "lgamma" in marked_line(caught, 1)


def test_a_wrong_size_points_at_the_layers_call():
    model = agree(Forward(lambda self, x: self.lstm(x), lstm=nn.LSTM(4, 6)), torch.ones(5, 2, 4))
    with pytest.raises(ry.Error, match="shape-mismatch") as caught:
        model(torch.ones(5, 2, 3))
    assert "self.lstm(x)" in marked_line(caught)


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        (nn.Linear(3, 2).state_dict(), torch.ones(3), "load the state dict"),
        (nn.Linear, torch.ones(3), "make an instance"),
        (nn.LazyLinear(2), torch.ones(3), "no weights yet"),
        (nn.Linear(3, 2), (), "does not fit `forward\\(input\\)`"),
        (nn.Linear(3, 2), {"x": torch.ones(3)}, "does not fit"),
        (nn.GRU(3, 2), nn.utils.rnn.pack_sequence([torch.ones(1, 3)]), "pack them in `forward`"),
        (Forward(lambda self, x: None), torch.ones(3), "returns nothing"),
        (Forward(lambda self, x: "text"), torch.ones(3), "returns a str"),
    ],
)
def test_bad_arguments(module, example, message):
    with pytest.raises(ry.Error, match=message):
        ry.from_torch(module, example)
