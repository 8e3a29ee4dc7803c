"""Whole models, as people write them."""

import dataclasses
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import relayish as ry
from tests.compare import assert_same
from tests.formats.from_torch.checks import Forward, agree, composites, plain, seeded


class CRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2),
            nn.Conv2d(4, 6, 3, padding=(0, 1)), nn.LeakyReLU(0.2, True), nn.MaxPool2d((2, 1)),
        )  # fmt: skip
        self.rnn = nn.LSTM(6, 5, 2, bidirectional=True)
        self.head = nn.Linear(10, 7)

    def forward(self, image):
        features = self.features(image)
        batch, channels, height, width = features.size()
        assert height == 1, "the features must be one row"
        self.rnn.flatten_parameters()
        ys, _ = self.rnn(features.squeeze(2).permute(2, 0, 1))
        return F.log_softmax(self.head(ys.view(width * batch, -1)).view(width, batch, -1), dim=2)


def test_a_crnn_reads_any_width_and_needs_no_torch_afterwards(tmp_path):
    module, image = CRNN(), torch.randn(3, 1, 8, 21)
    model = agree(module, torch.randn(1, 1, 8, 10), image)
    assert_same(ry.compile(model)(image), plain(module(image)))
    assert composites(model) == ["lstm"] * 4 + ["log_softmax"]
    with pytest.raises(ry.Error, match="squeezed axis"):
        model(torch.randn(1, 1, 16, 10))

    ry.save(model, tmp_path / "crnn.rly")
    np.save(tmp_path / "image.npy", image.numpy())
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "import numpy as np, relayish as ry\n"
        "here = sys.argv[1]\n"
        "np.save(here + '/y.npy', ry.load(here + '/crnn.rly')(np.load(here + '/image.npy')))\n"
        "try: ry.from_torch(None, ())\n"
        "except ry.Error as failure: print(failure)"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert "missing-dependency" in done.stdout and "[torch]" in done.stdout, done.stderr
    assert_same(np.load(tmp_path / "y.npy"), plain(module(image)))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.register_buffer("positions", torch.randn(1, 50, 8))
        self.core = nn.Transformer(8, 2, 1, 1, 12, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, source, target):
        x, y = (
            self.embed(ids) * math.sqrt(8) + self.positions[:, : ids.size(1)]
            for ids in (source, target)
        )
        causal = nn.Transformer.generate_square_subsequent_mask(target.size(1))
        padding = source == 0
        y = self.core(
            x, y, tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding
        )
        return self.head(y)


def test_a_transformer_with_masks():
    def call(batch, source, target):
        ids = torch.randint(1, 11, (batch, source))
        ids[0, 2:] = 0
        return ids, torch.randint(1, 11, (batch, target))

    model = agree(Translator(), call(1, 4, 4), call(3, 6, 2), call(2, 3, 1))
    assert "embed.weight" in model.weights and "head.weight" not in model.weights
    with pytest.raises(ry.Error, match="out of range"):
        model([[1, -1]], [[1]])


@dataclasses.dataclass
class Tagged:
    scores: torch.Tensor
    loss: torch.Tensor | None
    extra: dict


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(9, 4), nn.GRU(4, 5, batch_first=True)
        self.start, self.look = nn.Parameter(torch.zeros(1, 1, 5)), nn.Linear(5, 1)

    def forward(self, batch, hidden=None, *, temperature=1.0, pool="attention", scaled=False):
        hidden = self.start.expand(-1, len(batch["ids"]), -1) if hidden is None else hidden
        ys, hidden = self.gru(self.embed(batch["ids"]), hidden.contiguous())
        scores = self.look(ys).squeeze(-1).masked_fill(~batch["mask"], -1e9) / temperature
        weights = scores.softmax(1) if pool == "attention" else torch.ones_like(scores)
        pooled = torch.bmm(weights.unsqueeze(1), ys)[:, 0]
        return Tagged(pooled * 2 if scaled is True else pooled, None, {"h": hidden})


def test_keyword_arguments_records_and_options():
    def batch(*shape):
        return {"ids": torch.randint(9, shape), "mask": torch.rand(shape) < 0.8}

    module, other = seeded(Tagger()), batch(3, 6)
    options = {"hidden": None, "pool": "attention", "scaled": True}
    model = ry.from_torch(module, {"batch": batch(1, 4), "temperature": 2.0, **options})
    assert model.inputs == ("batch", "temperature", "scaled")
    result = model(other, scaled=True, temperature=0.5)
    assert list(result.keys()) == ["scores", "extra"] and list(result.extra.keys()) == ["h"]
    assert_same(result, plain(module(other, temperature=0.5, **options)))
    with pytest.raises(ry.Error, match="tracing fixed `scaled` at True"):
        model(other, 0.5, False)


def test_an_example_may_be_bare_or_numpy_and_doubles_stay_doubles():
    module, x = seeded(nn.Linear(3, 2)), torch.randn(4, 3)
    for example in (x, [x], x.numpy(), (x.double().numpy(),)):
        assert_same(ry.from_torch(module, example)(x), plain(module(x)))
    agree(nn.GRU(3, 2).double(), x.double(), torch.randn(6, 3).double())


def test_sizes_of_different_inputs_may_be_related():
    module = Forward(lambda self, x, y: x.reshape(y.shape) + y)
    agree(module, (torch.randn(2, 6), torch.randn(3, 4)), (torch.randn(5, 2), torch.randn(1, 10)))


def test_a_size_of_one_in_the_example_may_broadcast_or_not():
    shapes = [((1, 4), (1, 4)), ((3, 4), (1, 4)), ((1, 4), (3, 4)), ((3, 2), (3, 2))]
    agree(Forward(lambda self, x, y: x * y), *(tuple(map(torch.randn, pair)) for pair in shapes))


def test_the_module_and_the_example_are_left_as_they_were():
    module = nn.Sequential(nn.ReLU(True), nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Linear(3, 2))
    x, chance = torch.randn(4, 3), torch.get_rng_state()
    before = x.clone(), {name: w.clone() for name, w in module.state_dict().items()}
    with pytest.warns(UserWarning, match="training mode"):
        model = ry.from_torch(module, (x,))
    assert all(part.training for part in module.modules()) and torch.equal(x, before[0])
    assert all(torch.equal(w, before[1][name]) for name, w in module.state_dict().items())
    assert torch.equal(chance, torch.get_rng_state())
    expected = plain(module.eval()(x.clone()))
    module[3].weight.data.zero_()
    assert_same(model(x), expected)


def test_an_assigned_attribute_is_reported_and_restored():
    def forward(self, x):
        ys, self.hidden = self.gru(x, self.hidden)
        return ys

    module, x = Forward(forward, gru=nn.GRU(3, 2), hidden=torch.ones(1, 2)), torch.randn(4, 3)
    with pytest.warns(UserWarning, match="assigns `self.hidden`"):
        model = ry.from_torch(module, (x,))
    assert "len" not in globals() and module.hidden.eq(1).all()
    assert_same(model(x), plain(module(x)))


def test_what_forward_stores_in_a_container_is_not_seen_by_a_later_trace():
    def forward(self, x):
        self.seen.append(x * 2)
        return sum(self.seen) + self.cache.setdefault("first", sum(x))

    module = Forward(forward, seen=[], cache={})
    with pytest.warns(UserWarning, match="assigns `self.seen`, `self.cache.first`"):
        model = ry.from_torch(module, (torch.ones(2),))
    assert (module.seen, module.cache) == ([], {})
    assert model([1, 2]).tolist() == [5, 7]


def test_hooks_and_custom_functions_are_traced():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

    module = Forward(lambda self, x: Doubled.apply(self.dense(x)), dense=nn.Linear(3, 2))
    module.dense.register_forward_hook(lambda part, args, y: y + 1)
    agree(module, torch.randn(1, 3), torch.randn(4, 3))


def test_layers_that_are_imported_twice_are_held_once():
    net = torch.nn.Linear(8, 8, bias=False).eval()
    first, step = (ry.from_torch(net, (torch.randn(*shape),)) for shape in [(1, 3, 8), (1, 8)])
    assert len(ry.Module(ry.function(lambda x: step(first(x)[:, -1]))).weights) == 1
