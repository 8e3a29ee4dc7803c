"""torch's own control flow stays in the model. The expected results come from plain Python."""

import pytest
import torch
from torch import nn

import relayish as ry
from tests.compare import assert_same
from tests.formats.from_torch.checks import Forward, plain, seeded


def test_cond_keeps_both_sides():
    def sides(self):
        return (lambda x: (self.gru(x)[0], {"n": x.sum()})), lambda x: (-x[:1], {"n": x.max()})

    def forward(self, x):
        y, extra = torch.cond(x.sum() > 0, *sides(self), (x,))
        return y.relu_().mean(0), extra["n"]

    module, x = seeded(Forward(forward, gru=nn.GRU(3, 3))), torch.rand(5, 3)
    run = ry.compile(ry.from_torch(module, (x[:2],)))
    for given, side in zip((x, -x), sides(module), strict=True):
        y, extra = side(given)
        assert_same(run(given), plain((y.relu().mean(0), extra["n"])))


def test_cond_on_a_size_and_inside_a_cond():
    def long(x):
        return torch.cond(x[0] > 0, lambda: x[3:].sum(), lambda: x.prod())

    module = Forward(lambda self, x: torch.cond(x.shape[0] > 3, long, torch.sum, (x,)))
    model = ry.from_torch(module, (torch.ones(5),))
    assert [model(x) for x in ([1, 2], [1, 2, 3, 4], [-1, 2, 3, 4])] == [3, 4, -24]


def test_while_loop_runs_a_cell_over_any_length():
    def forward(self, xs):
        def step(t, state, ys):
            h, c = self.cell(xs[t.item()], state)
            ys = ys.clone()
            ys[t] = h
            return t + 1, (h, c), ys

        zeros, ys = xs.new_zeros(xs.size(1), 6), xs.new_zeros(*xs.shape[:2], 6)
        start = (torch.tensor(0), (zeros, zeros.clone()), ys)
        _, (h, c), ys = torch.while_loop(lambda t, *rest: t < xs.size(0), step, start)
        return ys, (h[None], c[None])

    layer, cell = seeded(nn.LSTM(4, 6)), nn.LSTMCell(4, 6)
    cell.load_state_dict({name[:-3]: w for name, w in layer.state_dict().items()})
    short, long = (ry.from_torch(Forward(forward, cell=cell), torch.randn(n, 1, 4)) for n in (5, 9))
    assert str(short).count("\n") == str(long).count("\n")
    run = ry.compile(short)
    for xs in (torch.randn(steps, 3, 4) for steps in (1, 7, 1000)):
        assert_same(run(xs), plain(layer(xs)))


def test_while_loop_stops_on_data_and_may_not_run_at_all():
    def halve(self, x):
        return torch.while_loop(lambda n, x: x.sum() > 1, lambda n, x: (n + 1, x / 2), (0, x))

    model = ry.from_torch(Forward(halve), (torch.ones(2),))
    assert_same(model(torch.ones(8)), plain((3, torch.ones(8) / 8)))
    assert_same(model(torch.zeros(3)), plain((0, torch.zeros(3))))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.cond(x[0] > 0, torch.sum, torch.sin, (x,)), "one rank and dtype"),
        (lambda x: torch.cond(x[0] > 0, lambda: (x,), lambda: x), "differ in structure"),
        (lambda x: torch.cond(x[0] > 0, torch.relu_, torch.sin, (x,)), "outer tensor in place"),
        (lambda x: torch.cond(x[0] > 0, torch.sin, torch.lgamma, (x,)), "`lgamma` is not"),
        (lambda x: torch.while_loop(torch.any, lambda x: (x, x), (x,)), "carries 1 values"),
        (lambda x: torch.while_loop(torch.any, lambda x: (x[None],), (x,)), "changes from"),
    ],
)
def test_mistakes_point_at_the_call(function, message):
    with pytest.raises(ry.Error, match=message) as caught:
        ry.from_torch(Forward(lambda self, x: function(x)), (torch.ones(3),))
    span = caught.value.diagnostics[0].labels[0].span
    assert (span.file, span.line) == (__file__, function.__code__.co_firstlineno)
