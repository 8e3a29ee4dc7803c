"""The models as ONNX graphs, for onnxruntime and OpenVINO.

Recurrent layers are the fused LSTM and GRU nodes. What has no fused node runs inside one Loop, so
that Python is entered once a call. Input shapes are static.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from . import Job, choose
from .numerics import END, EPSILON, START, as_cell, folded, padded
from .onnx_graph import FLOAT, INT, INT32, Graph

Results = list[tuple[str, int]]
# Where ONNX's gates (i, o, f, c and z, r, h) are among PyTorch's (i, f, g, o and r, z, n).
_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}


def _recurrent(g: Graph, kind: str, xs: str, cells: list[Any], *more: str, last: int = 0) -> Any:
    """The whole sequence [T, directions, B, H], or else `last` parts of the last state.

    `more` are the lengths, and then the first state.
    """

    def gathered(name: str) -> np.ndarray:
        gates = np.array([np.split(cell[name], len(_GATES[kind])) for cell in cells])
        return gates[:, _GATES[kind]].reshape(len(cells), *cells[0][name].shape)

    bias = np.concatenate([gathered("bias_ih"), gathered("bias_hh")], 1)
    outputs = getattr(g, kind)(
        xs, gathered("weight_ih"), gathered("weight_hh"), bias, *more,
        outputs=[not last] + [True] * last,
        hidden_size=cells[0]["weight_hh"].shape[1],
        direction="bidirectional" if len(cells) == 2 else "forward",
        **({"linear_before_reset": 1} if kind == "GRU" else {}),
    )  # fmt: skip
    return outputs[1:] if last else outputs[0]


def _both_ways(g: Graph, xs: str, w: Any) -> Any:
    ys = _recurrent(g, "LSTM", xs, [w["forward"], w["backward"]])
    return g.Reshape(g.Transpose(ys, perm=[0, 2, 1, 3]), [0, 0, -1])


def _dense(g: Graph, x: str, w: Any) -> Any:
    return g.Gemm(x, w["weight"], w["bias"], transB=1)


def _norm(g: Graph, x: str, w: Any) -> Any:
    return g.LayerNormalization(x, w["weight"], w["bias"], epsilon=EPSILON)


def _conv(g: Graph, x: str, weight: np.ndarray, bias: np.ndarray, stride: int = 1) -> Any:
    return g.Conv(x, weight, bias, strides=[stride] * 2, pads=[weight.shape[-1] // 2] * 4)


def _zeros(*shape: int) -> tuple[np.ndarray, int, tuple[int, ...]]:
    return np.zeros(shape, np.float32), FLOAT, shape


def _sample(g: Graph, x: str, head: Any, noise: str, step: str) -> Any:
    return g.ArgMax(g.Add(_dense(g, x, head), g.Gather(noise, step)), axis=1, keepdims=0)


def recursive_lstm(g: Graph, w: Any, sizes: Any, xs: str, h: str, c: str) -> Results:
    ys = _recurrent(g, "LSTM", xs, [as_cell(w)], "", g.Unsqueeze(h, [0]), g.Unsqueeze(c, [0]))
    return [(g.Squeeze(ys, [1]), FLOAT)]


def lstm(g: Graph, w: Any, sizes: Any, xs: str, kind: str = "LSTM") -> Results:
    (h,) = _recurrent(g, kind, xs, [w["cell"]], last=1)
    return [(_dense(g, g.Squeeze(h, [0]), w["head"]), FLOAT)]


def ragged_lstm(g: Graph, w: Any, sizes: Any, xs: str, lengths: str) -> Results:
    (h,) = _recurrent(g, "LSTM", xs, [w["cell"]], g.Cast(lengths, to=INT32), last=1)
    return [(g.Squeeze(h, [0]), FLOAT)]


def gru(g: Graph, w: Any, sizes: Any, xs: str) -> Results:
    return lstm(g, w, sizes, xs, "GRU")


def bilstm(g: Graph, w: Any, sizes: Any, xs: str) -> Results:
    return [(_both_ways(g, xs, w["cells"]), FLOAT)]


def layernorm_lstm(g: Graph, w: Any, sizes: Any, xs: str) -> Results:
    cell = w["cell"]
    projected = _norm(g, g.MatMul(xs, cell["weight_ih"].T), cell["norm_ih"])

    def body(g: Graph, step: str, h: str, c: str) -> Any:
        from_state = _norm(g, g.MatMul(h, cell["weight_hh"].T), cell["norm_hh"])
        i, f, new, o = g.Split(g.Add(g.Gather(projected, step), from_state), axis=1, outputs=4)
        c = g.Add(g.Mul(g.Sigmoid(f), c), g.Mul(g.Sigmoid(i), g.Tanh(new)))
        h = g.Mul(g.Sigmoid(o), g.Tanh(_norm(g, c, cell["norm_c"])))
        return [h, c], [(h, FLOAT)]

    state = [_zeros(sizes["batch"], sizes["hidden"])] * 2
    return [(g.loop(sizes["steps"], state, body)[-1], FLOAT)]


def crnn(g: Graph, w: Any, sizes: Any, x: str) -> Results:
    for conv, window in zip(w["convs"], ([2, 2], [2, 2], [2, 1]), strict=True):
        x = g.MaxPool(g.Relu(_conv(g, x, **conv)), kernel_shape=window, strides=window)
    x = g.Reshape(g.Transpose(x, perm=[3, 0, 1, 2]), [0, 0, -1])
    for layer in w["lstms"]:
        x = _both_ways(g, x, layer)
    return [(g.Add(g.MatMul(x, w["head"]["weight"].T), w["head"]["bias"]), FLOAT)]


def char_rnn(g: Graph, w: Any, sizes: Any, token: str, noise: str) -> Results:
    def body(g: Graph, step: str, token: str, h: str, c: str) -> Any:
        x = g.Unsqueeze(g.Gather(w["embedding"]["weight"], token), [0])
        h, c = _recurrent(g, "LSTM", x, [w["cell"]], "", h, c, last=2)
        token = _sample(g, g.Squeeze(h, [0]), w["head"], noise, step)
        return [token, h, c], [(token, INT)]

    zeros = _zeros(1, sizes["batch"], sizes["hidden"])
    _, h, _, tokens = g.loop(sizes["steps"], [(token, INT, [sizes["batch"]]), zeros, zeros], body)
    return [(tokens, INT), (g.Squeeze(h, [0]), FLOAT)]


def seq2seq(g: Graph, w: Any, sizes: Any, source: str, length: str) -> Results:
    encoder, decoder, beam, count = w["encoder"], w["decoder"], sizes["beam"], sizes["vocabulary"]
    xs = g.Unsqueeze(g.Gather(encoder["embedding"]["weight"], source), [1])
    memory = g.Squeeze(_recurrent(g, "GRU", xs, [encoder["cell"]]), [1, 2])
    keys = g.Mul(g.Transpose(memory), sizes["hidden"] ** -0.5)

    def body(g: Graph, step: str, token: str, h: str, scores: str, history: str) -> Any:
        x = g.Unsqueeze(g.Gather(decoder["embedding"]["weight"], token), [0])
        (h,) = _recurrent(g, "GRU", x, [decoder["cell"]], "", g.Unsqueeze(h, [0]), last=1)
        h = g.Squeeze(h, [0])
        context = g.MatMul(g.Softmax(g.MatMul(h, keys)), memory)
        mixed = g.Tanh(_dense(g, g.Concat(h, context, axis=1), decoder["mix"]))
        gains = g.LogSoftmax(_dense(g, mixed, decoder["head"]))
        ended = np.where(np.arange(count) == END, 0, -np.inf)
        gains = g.Where(g.Unsqueeze(g.Equal(token, END), [1]), ended, gains)
        totals = g.Reshape(g.Add(gains, g.Unsqueeze(scores, [1])), [-1])
        scores, picks = g.TopK(totals, [beam], outputs=2)
        parents, token = (
            g.Gather(part, picks) for part in np.divmod(np.arange(beam * count), count)
        )
        here = g.Equal(np.arange(sizes["length"]), step)
        history = g.Where(here, g.Unsqueeze(token, [1]), g.Gather(history, parents))
        going = g.Greater(g.ReduceMax(g.Abs(g.Sub(token, END)), keepdims=0), 0)
        return [going, token, g.Gather(h, parents), scores, history], []

    shape = (beam, sizes["length"])
    state = [
        (np.full(beam, START), INT, [beam]),
        (g.Gather(memory, [sizes["steps"] - 1] * beam), FLOAT, [beam, sizes["hidden"]]),
        (np.where(np.arange(beam) == 0, 0, -np.inf), FLOAT, [beam]),
        (np.full(shape, END), INT, shape),
    ]
    *_, scores, history = g.loop(length, state, body, stops=True)
    return [(history, INT), (scores, FLOAT)]


def attention(g: Graph, w: Any, sizes: Any, token: str, noise: str) -> Results:
    """The cache has its full length from the start, so that every shape in the loop is static."""
    batch, heads, steps = sizes["batch"], sizes["heads"], sizes["steps"]
    size, position = sizes["hidden"] // heads, w["position"]
    times = np.arange(steps, dtype=np.float32)[:, None]
    waves = np.sin(times * position["frequency"] + position["phase"])

    def block(g: Graph, x: str, cache: Any, at: str, mask: str, w: Any) -> Any:
        inner = w["self_attn"]
        projection = {"weight": inner["in_proj_weight"], "bias": inner["in_proj_bias"]}
        parts = _dense(g, _norm(g, x, w["norm1"]), projection)
        query, *new = g.Split(g.Reshape(parts, [batch, 3 * heads, 1, size]), axis=1, outputs=3)
        keys, values = (
            g.ScatterElements(old, at, row, axis=2) for old, row in zip(cache, new, strict=True)
        )
        scores = g.Mul(g.MatMul(query, g.Transpose(keys, perm=[0, 1, 3, 2])), size**-0.5)
        seen = g.Reshape(g.MatMul(g.Softmax(g.Add(scores, mask)), values), [batch, -1])
        x = g.Add(x, _dense(g, seen, inner["out_proj"]))
        wide = g.Relu(_dense(g, _norm(g, x, w["norm2"]), w["linear1"]))
        return g.Add(x, _dense(g, wide, w["linear2"])), [keys, values]

    def body(g: Graph, step: str, token: str, x: str, *caches: str) -> Any:
        x = g.Add(g.Gather(w["embedding"]["weight"], token), g.Gather(waves, step))
        at = g.Expand(step, [batch, heads, 1, size])
        mask, longer = g.Where(g.Greater(np.arange(steps), step), -1e30, 0.0), []
        for number, weights in enumerate(w["blocks"]):
            x, cache = block(g, x, caches[2 * number : 2 * number + 2], at, mask, weights)
            longer += cache
        x = _norm(g, x, w["norm"])
        token = _sample(g, x, w["head"], noise, step)
        return [token, x, *longer], [(token, INT)]

    caches = [_zeros(batch, heads, steps, size)] * (2 * len(w["blocks"]))
    state = [(token, INT, [batch]), _zeros(batch, sizes["hidden"]), *caches]
    _, x, *_, tokens = g.loop(steps, state, body)
    return [(tokens, INT), (x, FLOAT)]


def mlp(g: Graph, w: Any, sizes: Any, x: str) -> Results:
    for layer in w["hidden"]:
        x = g.Relu(_dense(g, x, layer))
    return [(g.Softmax(_dense(g, x, w["head"])), FLOAT)]


def resnet(g: Graph, w: Any, sizes: Any, images: str) -> Results:
    x = g.Relu(_conv(g, images, *folded(w["stem"])))
    for block in (block for stage in w["stages"] for block in stage):
        halves = "shortcut" in block
        y = g.Relu(_conv(g, x, *folded(block["first"]), 1 + halves))
        shortcut = _conv(g, x, *folded(block["shortcut"]), 2) if halves else x
        x = g.Relu(g.Add(_conv(g, y, *folded(block["second"])), shortcut))
    return [(_dense(g, g.Flatten(g.GlobalAveragePool(x)), w["head"]), FLOAT)]


def softmax(g: Graph, w: Any, sizes: Any, x: str) -> Results:
    return [(g.Softmax(x), FLOAT)]


MODELS: dict[str, Callable[..., Results]] = {
    model.__name__: model
    for model in (
        recursive_lstm, lstm, gru, bilstm, layernorm_lstm, crnn, char_rnn, seq2seq, attention, mlp,
        resnet, softmax, ragged_lstm,
    )
}  # fmt: skip


def export(job: Job) -> Job:
    """The job with a serialised model in place of its weights, as a user would have it on disk."""
    model, g = choose(MODELS, job), Graph()
    example = padded(*job["examples"][0]) if model is ragged_lstm else job["examples"][0]
    inputs = [g.input(FLOAT if x.dtype.kind == "f" else INT, x.shape) for x in example]
    results = model(g, job["weights"], job["options"], *inputs)
    return {**job, "weights": None, "onnx": g.serialise(results)}
