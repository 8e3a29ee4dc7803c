"""Each workload in torch's own modules, in float64, written plainly and apart from the peers."""

import itertools

import numpy as np
import torch
from torch import nn

import relayish as ry

# All different, so that a swapped axis shows.
SMALL = {
    "lstm": {"steps": 5, "batch": 3, "input": 7, "hidden": 6, "outputs": 2},
    "gru": {"steps": 5, "batch": 3, "input": 7, "hidden": 6, "outputs": 2},
    "bilstm": {"steps": 5, "batch": 3, "input": 7, "hidden": 6},
    "crnn": {"steps": 9, "batch": 2, "height": 17, "channels": 3, "hidden": 5, "classes": 4},
    "tree_lstm": {"leaves": 9, "trees": 3, "input": 7, "hidden": 6, "classes": 4},
    "char_rnn": {"steps": 9, "batch": 3, "vocabulary": 11, "input": 7, "hidden": 6},
    "seq2seq": {"steps": 4, "length": 8, "beam": 3, "vocabulary": 5, "input": 7, "hidden": 6},
    "attention": {"steps": 5, "batch": 3, "vocabulary": 11, "hidden": 8, "heads": 4, "layers": 2},
    "layernorm_lstm": {"steps": 5, "batch": 3, "input": 7, "hidden": 6},
    "mlp": {"batch": 3, "input": 7, "hidden": 6, "layers": 2, "classes": 4},
    "resnet": {"batch": 2, "image": 9, "channels": 3, "blocks": 2, "classes": 4},
    "mamba": {"steps": 5, "batch": 3, "hidden": 7, "state": 4},
    "min_gru": {"steps": 5, "batch": 3, "input": 7, "hidden": 6},
    "mlstm": {"steps": 5, "batch": 3, "input": 7, "hidden": 8, "heads": 2},
}


def tensor(array):
    value = torch.tensor(array)
    return value.double() if value.is_floating_point() else value


def flat(weights, prefix=""):
    if isinstance(weights, ry.Record):
        return {k: v for n in weights.keys() for k, v in flat(weights[n], f"{prefix}{n}.").items()}
    return {prefix[:-1]: tensor(weights)}


def loaded(module, weights):
    module.double().load_state_dict(weights if isinstance(weights, dict) else flat(weights))
    return module.eval()


def linear(w):
    return loaded(nn.Linear(*w.weight.shape[::-1]), w)


def embedding(w):
    return loaded(nn.Embedding(*w.weight.shape), w)


def layer_norm(w):
    return loaded(nn.LayerNorm(w.weight.shape), w)


def conv(w, **options):
    outputs, inputs, kernel, _ = w.weight.shape
    return loaded(nn.Conv2d(inputs, outputs, kernel, **options), w)


def layer(kind, forward, backward=None):
    weights = {f"{name}_l0": value for name, value in flat(forward).items()}
    if backward is not None:
        weights |= {f"{name}_l0_reverse": value for name, value in flat(backward).items()}
    sizes = forward.weight_ih.shape[1], forward.weight_hh.shape[1]
    return loaded(kind(*sizes, bidirectional=backward is not None), weights)


def lstm(w, sizes, xs):
    return [linear(w.head)(layer(nn.LSTM, w.cell)(xs)[0][-1])]


def gru(w, sizes, xs):
    return [linear(w.head)(layer(nn.GRU, w.cell)(xs)[0][-1])]


def bilstm(w, sizes, xs):
    return [layer(nn.LSTM, w.cells.forward, w.cells.backward)(xs)[0]]


def layernorm_lstm(w, sizes, xs):
    w, ys = w.cell, []
    h = c = torch.zeros(sizes["batch"], sizes["hidden"], dtype=torch.float64)
    for x in xs:
        gates = layer_norm(w.norm_ih)(x @ tensor(w.weight_ih).T)
        i, f, g, o = (gates + layer_norm(w.norm_hh)(h @ tensor(w.weight_hh).T)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * layer_norm(w.norm_c)(c).tanh()
        ys.append(h)
    return [torch.stack(ys)]


def crnn(w, sizes, x):
    for weights, window in zip(w.convs, [2, 2, (2, 1)], strict=True):
        x = nn.Sequential(conv(weights, padding=1), nn.ReLU(), nn.MaxPool2d(window))(x)
    x = x.flatten(1, 2).permute(2, 0, 1)
    for both in w.lstms:
        x = layer(nn.LSTM, both.forward, both.backward)(x)[0]
    logits = linear(w.head)(x)
    rows = [[k for k, _ in itertools.groupby(row) if k] for row in logits.argmax(-1).T.tolist()]
    return [logits, [row + [-1] * (len(logits) - len(row)) for row in rows], list(map(len, rows))]


def tree_lstm(w, sizes, tree):
    def state(node):
        if hasattr(node, "value"):
            i, g, o = linear(w.cell.leaf)(tensor(node.value)).chunk(3)
            c = i.sigmoid() * g.tanh()
        else:
            (h1, c1), (h2, c2) = state(node.left), state(node.right)
            i, f1, f2, g, o = linear(w.cell.branch)(torch.cat([h1, h2])).chunk(5)
            c = i.sigmoid() * g.tanh() + f1.sigmoid() * c1 + f2.sigmoid() * c2
        return o.sigmoid() * c.tanh(), c

    return [linear(w.head)(state(tree)[0])]


def char_rnn(w, sizes, token, noise):
    """Reads the whole text again for each token, so that no state is carried."""
    text = token[None]
    for gumbel in noise:
        h = layer(nn.LSTM, w.cell)(embedding(w.embedding)(text))[0][-1]
        text = torch.cat([text, (linear(w.head)(h) + gumbel).argmax(-1)[None]])
    return [text[1:], h]


def seq2seq(w, sizes, source, length):
    start, end, d = 0, 1, w.decoder
    memory, first = layer(nn.GRU, w.encoder.cell)(embedding(w.encoder.embedding)(source))

    def extensions(tokens, score):
        if tokens[-1] == end:
            return [(tokens, score)]
        h = layer(nn.GRU, d.cell)(embedding(d.embedding)(torch.tensor(tokens)), first)[0][-1]
        context = (memory @ h / len(h) ** 0.5).softmax(0) @ memory
        gains = linear(d.head)(linear(d.mix)(torch.cat([h, context])).tanh()).log_softmax(0)
        return [([*tokens, token], score + gain) for token, gain in enumerate(gains.tolist())]

    beams = [([start], 0.0)]
    for _ in range(length):
        longer = [found for beam in beams for found in extensions(*beam)]
        beams = sorted(longer, key=lambda beam: -beam[1])[: sizes["beam"]]
    rows = [[token for token in tokens[1:] if token != end] for tokens, _ in beams]
    lengths = list(map(len, rows))
    padded = [row + [end] * (max(lengths) - len(row)) for row in rows]
    return [np.array(padded, np.int64), lengths, [score for _, score in beams]]


def attention(w, sizes, token, noise):
    """With no cache: every step runs torch's causal layers over the whole text."""
    hidden, text = sizes["hidden"], token[None]
    options = {"dim_feedforward": 4 * hidden, "norm_first": True}
    blocks = [
        loaded(nn.TransformerEncoderLayer(hidden, sizes["heads"], **options), weights)
        for weights in w.blocks
    ]
    for gumbel in noise:
        times = torch.arange(len(text))[:, None, None]
        waves = (times * tensor(w.position.frequency) + tensor(w.position.phase)).sin()
        x = embedding(w.embedding)(text) + waves
        for block in blocks:
            x = block(x, torch.ones(len(text), len(text), dtype=torch.bool).triu(1))
        last = layer_norm(w.norm)(x[-1])
        text = torch.cat([text, (linear(w.head)(last) + gumbel).argmax(-1)[None]])
    return [text[1:], last]


def mlp(w, sizes, x):
    layers = [part for weights in w.hidden for part in (linear(weights), nn.ReLU())]
    return [nn.Sequential(*layers, linear(w.head), nn.Softmax(1))(x)]


def resnet(w, sizes, x):
    def unit(w, stride=1, padding=1):
        norm = loaded(nn.BatchNorm2d(len(w.norm.weight)), w.norm)
        return nn.Sequential(conv(w.conv, stride=stride, padding=padding), norm)

    x = unit(w.stem)(x).relu()
    for stage, blocks in enumerate(w.stages):
        for index, block in enumerate(blocks):
            stride = 2 if stage and not index else 1
            shortcut = unit(block.shortcut, 2, 0)(x) if stride == 2 else x
            x = (unit(block.second)(unit(block.first, stride)(x).relu()) + shortcut).relu()
    return [linear(w.head)(nn.AdaptiveAvgPool2d(1)(x).flatten(1))]


def mamba(w, sizes, xs):
    w = w.w
    x, z = linear(w.in_proj)(xs).chunk(2, -1)
    taps = tensor(w.conv.weight).T[:, None]
    x = torch.conv1d(x.permute(1, 2, 0), taps, tensor(w.conv.bias), padding=3, groups=len(taps))
    x = nn.SiLU()(x[..., : len(xs)].permute(2, 0, 1))
    deltas = nn.Softplus()(linear(w.to_delta)(linear(w.to_rank)(x)))
    bs, cs = linear(w.to_state)(x).chunk(2, -1)
    # The closed form: each step's input, decayed by all the steps since.
    elapsed = deltas.cumsum(0)[:, None] - deltas.cumsum(0)[None]
    causal = torch.ones(len(xs), len(xs)).tril()[..., None, None]
    decay = (-(elapsed * causal)[..., None] * tensor(w.a_log).exp()).exp() * causal[..., None]
    ys = torch.einsum("tsbdn,sbd,sbn,tbn->tbd", decay, deltas * x, bs, cs)
    return [linear(w.out_proj)((ys + tensor(w.skip) * x) * nn.SiLU()(z))]


def min_gru(w, sizes, xs):
    zs, candidates = linear(w.w.gate)(xs).sigmoid(), linear(w.w.candidate)(xs)
    kept = (1 - zs).cumprod(0)
    return [kept * (zs * candidates / kept).cumsum(0)]


def mlstm(w, sizes, xs):
    """The parallel form, as attention with a decay, and with no stabiliser."""
    w = w.w
    q, k, v = (linear(p)(xs).unflatten(-1, (sizes["heads"], -1)) for p in (w.q, w.k, w.v))
    forgotten = nn.LogSigmoid()(linear(w.forget)(xs)).cumsum(0)
    decay = (forgotten[:, None] - forgotten[None] + linear(w.input)(xs)[None]).exp()
    causal = torch.ones(len(xs), len(xs)).tril()[..., None, None]
    scores = torch.einsum("tbhk,sbhk->tsbh", q, k) / q.shape[-1] ** 0.5 * decay * causal
    h = torch.einsum("tsbh,sbhv->tbhv", scores, v) / scores.sum(1).abs().clamp(min=1)[..., None]
    return [linear(w.output)(xs).sigmoid() * h.flatten(2)]


def assert_matches(result, workload, inputs):
    arguments = [x if isinstance(x, ry.Data) else tensor(x) for x in inputs]
    with torch.no_grad():
        wanted = globals()[workload.name](ry.Record(**workload.params), workload.sizes, *arguments)
    for got, right in zip(result if isinstance(result, tuple) else [result], wanted, strict=True):
        right = np.asarray(right.numpy() if isinstance(right, torch.Tensor) else right)
        assert got.shape == right.shape
        assert got.dtype == (np.float32 if right.dtype.kind == "f" else np.int64)
        np.testing.assert_allclose(got, right, rtol=1e-6, atol=1e-5)
