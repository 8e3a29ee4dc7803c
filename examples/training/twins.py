"""The three models in torch. Each starts from the same weights, and is trained on the same data."""

import collections
import itertools

import runs
import torch
from torch import nn
from torch.nn import functional

import relayish as ry


def train(twin, optimiser, batch, args):
    """Each update's loss. `optimiser` is the relayish one, whose settings are copied."""
    adam, losses = torch.optim.Adam(twin.parameters(), optimiser.lr), []
    with runs.bar("torch", losses, args.steps) as record:
        for number in range(args.steps):
            adam.param_groups[0]["lr"] = runs.rate(optimiser, number, args.steps)
            adam.zero_grad()
            (loss := twin(batch(number))).backward()
            nn.utils.clip_grad_norm_(twin.parameters(), optimiser.clip_norm)
            adam.step()
            record(loss.item())
    return losses


class Twin(nn.Module):
    def __init__(self, w, **kinds):
        """One layer of each kind, with the sizes and the values of the weights of its name."""
        super().__init__()
        for name, kind in kinds.items():
            weights = {key: torch.tensor(array) for key, array in dict(w[name]).items()}
            if kind is nn.LSTM:
                sizes = weights["weight_ih_l0"].shape[1], weights["weight_hh_l0"].shape[1]
                layer = kind(*sizes, bidirectional="weight_ih_l0_reverse" in weights)
            else:
                rows, columns, *kernel = weights["weight"].shape
                sizes = (rows, columns) if kind is nn.Embedding else (columns, rows)
                layer = kind(*sizes, kernel, padding=1) if kernel else kind(*sizes)
            layer.load_state_dict(weights)
            self.add_module(name, layer)


class Sentiment(Twin):
    """A call for each node would be slow, so a batch's nodes of one height go together."""

    def __init__(self, w, dropout):
        super().__init__(
            w, embedding=nn.Embedding, leaf=nn.Linear, branch=nn.Linear, head=nn.Linear
        )
        self.rate, self.drop = dropout, ry.compile(ry.nn.dropout)

    def encode(self, trees, vectors):
        """Every node's logits and label, and where the roots are among them."""
        levels = collections.defaultdict(list)

        def visit(tree):
            children = [] if hasattr(tree, "place") else [visit(tree.left), visit(tree.right)]
            height = max((below + 1 for below, _ in children), default=0)
            levels[height].append((tree, children))
            return height, len(levels[height]) - 1

        roots = [visit(tree) for tree in trees]
        starts = [0, *itertools.accumulate(map(len, levels.values()))]
        i, g, o = self.leaf(vectors[[word.place for word, _ in levels[0]]]).chunk(3, 1)
        c = i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        for level in list(levels.values())[1:]:
            rows = torch.tensor([[starts[k] + at for k, at in children] for _, children in level])
            i, left, right, g, o = self.branch(h[rows].flatten(1)).chunk(5, 1)
            left_c, right_c = c[rows].unbind(1)
            new = i.sigmoid() * g.tanh() + left.sigmoid() * left_c + right.sigmoid() * right_c
            h, c = torch.cat([h, o.sigmoid() * new.tanh()]), torch.cat([c, new])
        labels = torch.tensor([tree.label for level in levels.values() for tree, _ in level])
        return self.head(h), labels, [starts[k] + at for k, at in roots]

    def forward(self, batch):
        trees, words, seed = batch
        vectors = self.embedding(torch.from_numpy(words))
        # relayish draws the lots, so that both models lose the same elements.
        kept = torch.from_numpy(self.drop(torch.ones(vectors.shape), self.rate, seed))
        return functional.cross_entropy(*self.encode(trees, vectors * kept)[:2])

    @torch.no_grad()
    def classify(self, trees, words):
        logits, _, roots = self.encode(trees, self.embedding(torch.from_numpy(words)))
        return logits[roots].argmax(1).numpy()


class Characters(Twin):
    def __init__(self, w):
        super().__init__(w, embedding=nn.Embedding, lstm=nn.LSTM, head=nn.Linear)

    def forward(self, text):
        text = torch.from_numpy(text)
        logits = self.head(self.lstm(self.embedding(text[:-1]))[0])
        return functional.cross_entropy(logits.flatten(0, 1), text[1:].flatten())


class Digits(Twin):
    def __init__(self, w):
        super().__init__(w, first=nn.Conv2d, second=nn.Conv2d, lstm=nn.LSTM, head=nn.Linear)
        self.blank = self.head.out_features - 1

    def scores(self, images):
        x = functional.max_pool2d(self.first(torch.from_numpy(images)), 2).relu()
        x = functional.max_pool2d(self.second(x), 2).relu()
        return self.head(self.lstm(x.permute(3, 0, 1, 2).flatten(2))[0])

    def forward(self, batch):
        scores, labels = self.scores(batch[0]).log_softmax(-1), torch.from_numpy(batch[1])
        lengths = torch.full((len(labels),), len(scores))
        counts = (labels >= 0).sum(1)
        return functional.ctc_loss(scores, labels.clamp(min=0), lengths, counts, self.blank)

    @torch.no_grad()
    def read(self, images):
        paths = self.scores(images).argmax(-1).T.tolist()
        return [[d for d, _ in itertools.groupby(path) if d != self.blank] for path in paths]
