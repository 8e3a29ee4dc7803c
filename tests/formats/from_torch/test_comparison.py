"""An import is compared with plain torch: a real difference is refused, and rounding is not."""

import collections
import itertools
import math
import tracemalloc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import relayish as ry
from relayish.formats.from_torch.rules import RULES
from tests.formats.from_torch.checks import Forward, agree


def imported(function, *example):
    return ry.from_torch(Forward(lambda self, *args: function(*args)), example)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sin(), r"`result\[\d\]` is .*, where PyTorch gives"),
        (lambda x: {"a": x, "b": (x, x.sin().argmax())}, r"`result.b\[1\]` is 0, where .* 3"),
        (lambda x: x[x.sin() > 0.5], r"float32\[4\], where PyTorch gives float32\[1\]"),
        (lambda x: F.pad(x.sin(), (0, 9), value=-1e9), "where PyTorch gives"),
        (lambda x: (x.sin() - 0.9).sqrt(), "where PyTorch gives nan"),
    ],
)
def test_a_wrong_rule_is_caught(monkeypatch, function, message):
    monkeypatch.setitem(RULES, "sin", RULES["cos"])
    with pytest.raises(ry.Error, match=message) as caught:
        imported(function, torch.tensor([0.1, 0.2, 0.3, 1.0]))
    assert caught.value.diagnostics[0].code == "wrong-result"


def test_a_path_that_only_tracing_takes_is_refused():
    with pytest.raises(ry.Error, match="differs from PyTorch"):
        imported(lambda x: -x if isinstance(x.size(0), torch.SymInt) else x, torch.ones(3))


CALLS = itertools.count()


def test_state_outside_the_module_is_refused():
    with pytest.raises(ry.Error, match="another result each time"):
        imported(lambda x: x + next(CALLS), torch.ones(3))


def test_chaos_is_no_difference():
    layer, xs = nn.RNN(2, 32).eval(), torch.randn(150, 1, 2)
    with torch.no_grad():
        layer.weight_hh_l0.normal_(0, 0.6)
        ys = layer(xs)[0].numpy()
    gaps = abs(ry.from_torch(layer, (xs,))(xs)[0] - ys)
    assert gaps[:3].max() < 1e-4 and gaps.max() > 0.1


def unwritten(x):
    torch.full((64,), 7.0)
    y = x.new_empty(64)
    y[0] = x[0, 0]
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 0).topk(5),
        lambda x: (x > 0).float().sort(descending=True),
        lambda x: (x.softmax(1).sum(1, True) - x.softmax(1).flip(1).sum(1, True)).sign(),
        lambda x: torch.stack([x.exp().log(), x.sigmoid().logit(), x]).argmax(0),
        lambda x: x[x.exp().log() > x],
        lambda x: F.layer_norm(x[:, :1].expand(-1, 37) * 99, (37,), eps=1e-12),
        lambda x: torch.cdist(x, x),
        lambda x: (x.log(), x / 0, x[:0], math.nan),
        unwritten,
    ],
)
def test_ties_and_what_rounding_decides_are_no_difference(function):
    x = torch.randn(30, 40)
    assert imported(function, x).inputs == ("args_0",)


def test_each_run_starts_from_the_same_state():
    def forward(self, x, cache):
        self.notes.calls += 1
        self.recent.append(x)
        cache.keys.append(x.mul_(2))
        return sum(cache.keys) * self.notes.calls * len(self.recent)

    parts = {"notes": types.SimpleNamespace(calls=0), "recent": collections.deque()}
    module, cache, x = Forward(forward, **parts), types.SimpleNamespace(keys=[]), torch.ones(2)
    assert ry.from_torch(module, (x, cache))([1, 2, 3]).tolist() == [2, 4, 6]
    assert (module.notes.calls, len(module.recent), cache.keys, x.tolist()) == (0, 0, [], [1, 1])


def test_activations_are_freed_as_forward_drops_them():
    memories, alive = [], []

    def forward(x):
        for _ in range(20):
            x = torch.zeros_like(x).add_(x.t().tanh().view(-1, 256).detach().clone())
            with torch._C.DisableTorchFunction():
                memories.append(weakref.ref(x.untyped_storage()))
            alive.append(sum(memory() is not None for memory in memories))
        return x

    imported(forward, torch.ones(256, 256))
    assert max(alive) <= 3


def test_the_interpreter_frees_them_too():
    x = torch.ones(256, 256)
    run = ry.interpret(ry.from_torch(nn.Sequential(*[nn.Tanh()] * 30), (x,)))
    tracemalloc.start()
    run(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * x.nbytes


def test_memory_outlives_the_tensor_that_first_had_it():
    def forward(self, x):
        row = torch.ones(2, 3).detach()[0]
        row += x
        return nn.Parameter(x * 2, requires_grad=False) + row, row.data

    agree(Forward(forward), torch.randn(3), torch.randn(3))
