"""torch, eager, under `inference_mode`: its fused recurrent layers, cells and attention.

Batch norm is folded into the convolutions, which run channels last.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from . import Job, by_level, choose
from .numerics import END, START, as_cell, folded, map_leaves, with_labels

Model = Callable[..., Any]


def version() -> str:
    return str(torch.__version__)


def _tensors(value: Any) -> Any:
    return map_leaves(lambda x: x if torch.is_tensor(x) else torch.from_numpy(np.array(x)), value)


def _dense(w: Any) -> Model:
    return functools.partial(functional.linear, **_tensors(w))


def _norm(w: Any) -> Model:
    shape = w["weight"].shape
    return functools.partial(functional.layer_norm, normalized_shape=shape, **_tensors(w))


def _conv(weight: np.ndarray, bias: np.ndarray, stride: int = 1) -> Model:
    kernel = _tensors(weight).contiguous(memory_format=torch.channels_last)
    options = {"stride": stride, "padding": weight.shape[-1] // 2}
    return functools.partial(functional.conv2d, weight=kernel, bias=_tensors(bias), **options)


def _loaded(kind: Any, cell: Any, weights: Any, **options: Any) -> Any:
    module = kind(cell["weight_ih"].shape[1], cell["weight_hh"].shape[1], **options)
    module.load_state_dict(_tensors(weights), assign=True)
    return module.eval()


def _layer(kind: Any, cell: Any) -> Any:
    return _loaded(kind, cell, {f"{name}_l0": value for name, value in cell.items()})


def _both_ways(*layers: Any) -> Any:
    weights = {
        f"{name}_l{number}{suffix}": value
        for number, layer in enumerate(layers)
        for direction, suffix in (("forward", ""), ("backward", "_reverse"))
        for name, value in layer[direction].items()
    }
    options = {"num_layers": len(layers), "bidirectional": True}
    return _loaded(torch.nn.LSTM, layers[0]["forward"], weights, **options)


def recursive_lstm(w: Any, sizes: Any) -> Model:
    if sizes["steps"] == 1:
        cell = _loaded(torch.nn.LSTMCell, as_cell(w), as_cell(w))
        return lambda xs, h, c: (cell(xs[0], (h, c))[0][None],)
    layer = _layer(torch.nn.LSTM, as_cell(w))
    return lambda xs, h, c: (layer(xs, (h[None], c[None]))[0],)


def _last_step(kind: Any, w: Any, sizes: Any) -> Model:
    layer, head = _layer(kind, w["cell"]), _dense(w["head"])
    return lambda xs: (head(layer(xs)[0][-1]),)


def bilstm(w: Any, sizes: Any) -> Model:
    layer = _both_ways(w["cells"])
    return lambda xs: (layer(xs)[0],)


def layernorm_lstm(w: Any, sizes: Any) -> Model:
    w_ih, w_hh = _tensors((w["cell"]["weight_ih"], w["cell"]["weight_hh"]))
    norm_ih, norm_hh, norm_c = (_norm(w["cell"][f"norm_{name}"]) for name in ("ih", "hh", "c"))

    def run(xs: Any) -> Any:
        h = c = torch.zeros(xs.shape[1], sizes["hidden"])
        ys = []
        for projected in norm_ih(functional.linear(xs, w_ih)):
            i, f, g, o = norm_hh(functional.linear(h, w_hh)).add_(projected).chunk(4, -1)
            c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
            ys.append(h := o.sigmoid() * norm_c(c).tanh())
        return (torch.stack(ys),)

    return run


def crnn(w: Any, sizes: Any) -> Model:
    convs = [_conv(**conv) for conv in w["convs"]]
    layers, head = _both_ways(*w["lstms"]), _dense(w["head"])

    def run(x: Any) -> Any:
        for conv, window in zip(convs, (2, 2, (2, 1)), strict=True):
            x = functional.max_pool2d(conv(x), window).relu_()
        return (head(layers(x.permute(3, 0, 1, 2).flatten(2))[0]),)

    return run


def tree_lstm(w: Any, sizes: Any) -> Model:
    leaf, branch, head = _dense(w["cell"]["leaf"]), _dense(w["cell"]["branch"]), _dense(w["head"])

    def state(tree: Any) -> Any:
        if len(tree) == 1:
            i, g, o = leaf(torch.from_numpy(tree[0])).chunk(3)
            c = i.sigmoid() * g.tanh()
            return o.sigmoid() * c.tanh(), c
        (left_h, left_c), (right_h, right_c) = state(tree[0]), state(tree[1])
        gates = branch(torch.cat([left_h, right_h])).view(5, -1)
        i, left_f, right_f, _, o = gates.sigmoid().unbind()
        c = (i * gates[3].tanh()).addcmul_(left_f, left_c).addcmul_(right_f, right_c)
        return o * c.tanh(), c

    return lambda tree: (head(state(tree)[0]),)


def child_sum_forest(w: Any, sizes: Any) -> Model:
    weights = _tensors(w)
    return lambda trees: (by_level.forest(trees, **weights),)


def ragged_lstm(w: Any, sizes: Any) -> Model:
    layer = _layer(torch.nn.LSTM, w["cell"])

    def run(sequences: Any) -> Any:
        rows = [torch.from_numpy(xs) for xs in sequences]
        return (layer(torch.nn.utils.rnn.pack_sequence(rows, enforce_sorted=False))[1][0][0],)

    return run


def char_rnn(w: Any, sizes: Any) -> Model:
    table, head = _tensors(w["embedding"]["weight"]), _dense(w["head"])
    cell = _loaded(torch.nn.LSTMCell, w["cell"], w["cell"])

    def run(token: Any, noise: Any) -> Any:
        h = c = torch.zeros(len(token), sizes["hidden"])
        tokens = []
        for gumbel in noise:
            h, c = cell(table.index_select(0, token), (h, c))
            tokens.append(token := head(h).add_(gumbel).argmax(-1))
        return torch.stack(tokens), h

    return run


def seq2seq(w: Any, sizes: Any) -> Model:
    encoder, decoder, beam, count = w["encoder"], w["decoder"], sizes["beam"], sizes["vocabulary"]
    sources, targets = _tensors((encoder["embedding"]["weight"], decoder["embedding"]["weight"]))
    reader = _layer(torch.nn.GRU, encoder["cell"])
    cell = _loaded(torch.nn.GRUCell, decoder["cell"], decoder["cell"])
    mix, head = _dense(decoder["mix"]), _dense(decoder["head"])
    ended = torch.where(torch.arange(count) == END, 0.0, -torch.inf)

    def run(source: Any, length: Any) -> Any:
        memory, h = reader(sources[source])
        memory, h = memory[None, None], h.expand(beam, -1)
        token, history = torch.full((beam,), START), torch.full((beam, int(length)), END)
        scores, done = torch.where(torch.arange(beam) == 0, 0.0, -torch.inf), token == END
        for step in range(int(length)):
            h = cell(targets.index_select(0, token), h)
            context = functional.scaled_dot_product_attention(h[None, None], memory, memory)[0, 0]
            gains = head(mix(torch.cat([h, context], -1)).tanh_()).log_softmax(-1)
            totals = torch.where(done[:, None], ended, gains).add_(scores[:, None])
            scores, picks = totals.view(-1).topk(beam)
            parents, token = picks // count, picks % count
            h, history = h.index_select(0, parents), history.index_select(0, parents)
            history[:, step], done = token, token == END
            if done.all():
                break
        return history, scores

    return run


def attention(w: Any, sizes: Any) -> Model:
    table, position = _tensors((w["embedding"]["weight"], w["position"]))
    norm, head, heads = _norm(w["norm"]), _dense(w["head"]), sizes["heads"]

    def block(w: Any) -> Model:
        inner = w["self_attn"]
        project = _dense({"weight": inner["in_proj_weight"], "bias": inner["in_proj_bias"]})
        out, norm1, norm2 = _dense(inner["out_proj"]), _norm(w["norm1"]), _norm(w["norm2"])
        linear1, linear2 = _dense(w["linear1"]), _dense(w["linear2"])

        def apply(x: Any, cache: Any, step: int) -> Any:
            parts = project(norm1(x)).view(len(x), 3, heads, -1)
            cache[:, :, :, step] = parts[:, 1:]
            keys, values = cache[:, :, :, : step + 1].unbind(1)
            seen = functional.scaled_dot_product_attention(parts[:, 0, :, None], keys, values)
            x = out(seen.reshape(x.shape)).add_(x)
            return linear2(linear1(norm2(x)).relu_()).add_(x)

        return apply

    blocks = [block(weights) for weights in w["blocks"]]

    def run(token: Any, noise: Any) -> Any:
        shape = (len(token), 2, heads, len(noise), sizes["hidden"] // heads)
        caches, tokens = [torch.empty(shape) for _ in blocks], []
        angles = torch.arange(len(noise))[:, None] * position["frequency"] + position["phase"]
        for step, (wave, gumbel) in enumerate(zip(angles.sin(), noise, strict=True)):
            x = table.index_select(0, token).add_(wave)
            for apply, cache in zip(blocks, caches, strict=True):
                x = apply(x, cache, step)
            x = norm(x)
            tokens.append(token := head(x).add_(gumbel).argmax(-1))
        return torch.stack(tokens), x

    return run


def mlp(w: Any, sizes: Any) -> Model:
    layers, head = [_dense(layer) for layer in w["hidden"]], _dense(w["head"])

    def run(x: Any) -> Any:
        for layer in layers:
            x = layer(x).relu_()
        return (head(x).softmax(-1),)

    return run


def resnet(w: Any, sizes: Any) -> Model:
    def block(w: Any) -> Model:
        halves = "shortcut" in w
        first, second = _conv(*folded(w["first"]), 1 + halves), _conv(*folded(w["second"]))
        shortcut = _conv(*folded(w["shortcut"]), 2) if halves else lambda x: x
        return lambda x: second(first(x).relu_()).add_(shortcut(x)).relu_()

    stem, head = _conv(*folded(w["stem"])), _dense(w["head"])
    blocks = [block(weights) for stage in w["stages"] for weights in stage]

    def run(images: Any) -> Any:
        x = stem(images.contiguous(memory_format=torch.channels_last)).relu_()
        for apply in blocks:
            x = apply(x)
        return (head(x.mean((2, 3))),)

    return run


MODELS: dict[str, Callable[[Any, Any], Model]] = {
    "lstm": functools.partial(_last_step, torch.nn.LSTM),
    "gru": functools.partial(_last_step, torch.nn.GRU),
    "softmax": lambda w, sizes: lambda x: (x.softmax(-1),),
    **{
        model.__name__: model
        for model in (
            recursive_lstm, bilstm, layernorm_lstm, crnn, tree_lstm, char_rnn, seq2seq, attention,
            mlp, resnet, child_sum_forest, ragged_lstm,
        )
    },
}  # fmt: skip


def load(job: Job, threads: int, cache: str | None) -> tuple[Model, list[Any]]:
    torch.set_num_threads(threads)
    model = choose(MODELS, job)(job["weights"], job["options"])

    def call(*args: Any) -> tuple[np.ndarray, ...]:
        with torch.inference_mode():
            results = model(*[torch.from_numpy(a) if type(a) is np.ndarray else a for a in args])
            return tuple([result.numpy() for result in results])

    return with_labels(job, call, pads=False), job["examples"]
