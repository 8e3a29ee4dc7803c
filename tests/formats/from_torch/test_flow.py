"""Python's own loops and branches in `forward`, at other lengths and batches than the example's."""

import pytest
import torch
from torch import nn

import relayish as ry
from tests.formats.from_torch.checks import Forward, agree, seeded

pytestmark = pytest.mark.filterwarnings("error:this loop is written out")


def by_index(self, xs):
    h, ys = xs.new_zeros(xs.size(1), 6), []
    for t in range(xs.size(0)):
        h = self.cell(xs[t], h)
        ys.append(h)
    return torch.stack(ys, dim=1), h


def from_none(self, xs):
    state, total = None, 0
    for x in xs:
        state = self.lstm(x, state)
        total = total + state[0]
        y = self.head(state[0])
    return total, y


def written_in_place(self, xs):
    out, h = torch.zeros(len(xs), xs.shape[1], 6), torch.zeros(xs.shape[1], 6)
    for t, x in enumerate(xs.unbind(0)):
        h += self.cell(x, h.clone()) / 2
        out[t] = h
    return out, h


def both_ways(self, xs):
    steps, ys, h = xs.unbind(), [], torch.zeros(xs.size(1), 6)
    for t in reversed(range(len(steps))):
        h = self.cell(steps[t], h)
        ys.insert(0, h)
    return torch.cat([y[None] * x[:, :1] for x, y in zip(xs.flip(0), ys)])  # noqa: B905


def in_pieces(self, xs):
    h, ys = torch.zeros(xs.size(1), 6), []
    for x in xs.split(1):
        h = self.cell(x.squeeze(0), h)
    for x in xs.chunk(xs.size(0), dim=0):
        ys += [self.cell(x[0], h)]
    for block in torch.split(xs, 3):
        h = h + self.cell(block.mean(0), h)
    return torch.stack(ys[::-1])[0], ys[-1], h


def layer_by_layer(self, xs):
    hs, ys = [xs.new_zeros(xs.size(1), 6) for _ in self.layers], {"top": []}
    for t in range(xs.shape[0]):
        x = self.cell(xs[t])
        for i, layer in enumerate(self.layers):
            x = hs[i] = layer(x, hs[i])
        if t % 2 == 1:
            continue
        ys["top"].append(x if t > 0 else -x)
    return torch.stack(ys["top"]), hs[0]


def viterbi(self, xs):
    emissions, moves = self.cell(xs[:, 0]), self.head.weight
    score, pointers = emissions[0], []
    for t in range(1, emissions.size(0)):
        score, best = (score[:, None] + moves).max(0)
        score = score + emissions[t]
        pointers.append(best)
    path = [int(score.argmax())]
    for best in reversed(pointers):
        path.append(best[path[-1]].item())
    path.reverse()
    return torch.tensor(path), score.max()


def greedy(self, xs):
    h, token, tokens = self.cell(xs.sum(0)), torch.zeros(xs.size(1), dtype=torch.int64), []
    for _ in range(20):
        h = self.cell(self.embed(token), h)
        token = self.head(h).argmax(-1)
        tokens.append(token)
        if (token == 4).any() or h.sum() < -9:
            break
    return torch.stack(tokens, 1)


def grown_until(self, xs):
    ids = xs[:, :, 0].T.gt(0).long()
    while ids.size(1) < 9 and not (ids[:, -1] == 3).all():
        ids = torch.cat([ids, self.head(self.cell(self.embed(ids).mean(1))).argmax(-1)[:, None]], 1)
    return ids


def policy(self, xs):
    h, resets = torch.zeros(xs.size(1), 6), 0
    for x in xs:
        if x.sum() > 0.5:
            h, resets = torch.zeros_like(h), resets + 1
        elif x.mean().item() < -0.3:
            return -h, resets
        h = self.cell(x, h)
    else:
        h = h * 2
    return h, resets


def early_exit(self, xs):
    h = self.cell(xs[-1])
    for layer in self.layers:
        if h.sum() > 0:
            break
        h = layer(h)
    if h[0, 0] > 0:
        return h
    return torch.stack([h.tanh() + x.sum() for x in xs]).mean(0)


FORWARDS = [
    by_index, from_none, written_in_place, both_ways, in_pieces, layer_by_layer, viterbi, greedy,
    grown_until, policy, early_exit,
]  # fmt: skip


def module_of(forward):
    layers = nn.ModuleList([nn.GRUCell(6, 6), nn.RNNCell(6, 6)])
    parts = {"head": nn.Linear(6, 6), "embed": nn.Embedding(6, 4), "layers": layers}
    return Forward(forward, cell=nn.GRUCell(4, 6), lstm=nn.LSTMCell(4, 6), **parts)


def calls():
    return [torch.randn(*sizes, 4) for sizes in ((5, 2), (1, 1), (8, 3), (2, 1), (7, 2), (4, 1))]


@pytest.mark.parametrize("forward", FORWARDS)
def test_any_length_and_batch(forward):
    code = forward.__code__
    agree(module_of(forward), *calls(), native=forward in (by_index, written_in_place, greedy))
    assert forward.__code__ is code


def test_the_model_does_not_grow_with_the_example():
    module = seeded(module_of(by_index))
    short, long = (ry.from_torch(module, torch.randn(n, 2, 4)) for n in (1, 300))
    assert str(short).replace("(1, 2, 4)", "(300, 2, 4)") == str(long)


def a_layer_for_each_step(self, xs):
    h = self.cell(xs[0])
    for t in range(xs.size(0)):  # here
        h = self.layers[t % 2](h)
    return h


def read_whole(self, xs):
    ys = []
    for x in xs:  # here
        ys.append(self.cell(x))
    return max(enumerate(ys), key=lambda pair: pair[0])[1]


def under_two_names(self, xs):
    ys = kept = []
    for x in xs:  # here
        ys.append(self.cell(x))
    return torch.stack(kept)


def returned(self, xs):
    return [self.cell(x) for x in xs]  # here


def with_a_walrus(self, xs):
    h = None
    for x in xs:  # here
        _ = (h := self.cell(x, h))
    return h


@pytest.mark.parametrize(
    "forward", [a_layer_for_each_step, read_whole, under_two_names, returned, with_a_walrus]
)
def test_a_loop_that_cannot_be_kept_says_so(forward):
    with pytest.warns(match="this loop is written out") as told:
        model = agree(module_of(forward), torch.randn(5, 1, 4), torch.randn(5, 3, 4))
    with open(__file__, encoding="utf-8") as file:
        assert file.readlines()[told[0].lineno - 1].endswith("# here\n")
    with pytest.raises(ry.Error, match="tracing fixed the length of axis 0 .* 5"):
        model(torch.randn(7, 3, 4))


def test_sides_that_differ_in_rank_are_refused():
    def forward(self, x):
        if x.sum() > 0:
            x = x[0]
        return x

    with pytest.raises(ry.Error, match="`x` is a float32 tensor of rank 1 and then .* rank 2"):
        ry.from_torch(Forward(forward), torch.ones(2, 3))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm = nn.LSTMCell(4, 6), nn.LayerNorm(6)

    def forward(self, xs, scale: float = 2.0):
        inputs, outputs = xs.unbind(0), torch.jit.annotate(list[torch.Tensor], [])
        state = torch.zeros(xs.size(1), 6), torch.zeros(xs.size(1), 6)
        for i in range(len(inputs)):
            state = self.cell(inputs[i], state)
            outputs += [self.norm(state[0]) * scale]
        return torch.stack(outputs), state


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.embed = nn.GRU(4, 6), nn.Embedding(6, 6)
        self.cell, self.head = nn.GRUCell(6, 6), nn.Linear(6, 6)

    def forward(self, xs):
        h = self.encoder(xs)[1][0]
        out, n = torch.zeros(9, xs.size(1), dtype=torch.int64), 0
        while n < 8:
            h = self.cell(self.embed(out[n]), h)
            token = self.head(h).log_softmax(-1).argmax(-1)
            if bool((token == 4).any()):
                break
            n += 1
            out[n] = token
        return out[: n + 1]


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, bidirectional=True)
        parts = nn.Conv1d(12, 5, 3, padding=1), nn.BatchNorm1d(5), nn.ReLU(), nn.Dropout()
        self.rest = nn.Sequential(*parts)

    def forward(self, xs):
        ys = self.rest(self.lstm(xs)[0].permute(1, 2, 0))
        return ys.view(xs.size(1), -1).softmax(1).to(torch.float64), ys[:, 1:, -1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("kind", "how"),
    [(Layer, "script"), (Decoder, "script"), (Convolving, "script"), (Convolving, "trace")],
)
def test_torchscript(kind, how, tmp_path):
    module, example = seeded(kind()), calls()[0]
    made = torch.jit.script(module) if how == "script" else torch.jit.trace(module, example)
    made.save(tmp_path / "m.pt")
    model = agree(torch.jit.load(tmp_path / "m.pt"), *calls())
    assert any(name.startswith(("cell.", "lstm.")) for name in model.weights)
    agree(Forward(lambda self, xs: self.inner(xs + 1), inner=made), *calls()[:3])
