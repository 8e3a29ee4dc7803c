"""The workloads' models, in the DSL. The factories give their sizes and weights."""

# A DSL function's types are inferred, so it carries no Python annotations.
# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

from typing import Any

from relayish import nn, ops, prelude
from relayish.dsl.functions import function
from relayish.dsl.statics import at_read_time
from relayish.ir.lists import Cons, Nil

START, END = 0, 1
"""The tokens that begin and finish a sequence of `seq2seq`."""

both_ways = nn.bidirectional(nn.lstm)


@function
def lstm(xs, cell, head):
    last, _ = nn.lstm(xs, cell, return_sequences=False)
    return nn.dense(last, head)


@function
def gru(xs, cell, head):
    last, _ = nn.gru(xs, cell, return_sequences=False)
    return nn.dense(last, head)


@function
def bilstm(xs, cells):
    ys, _ = both_ways(xs, cells)
    return ys


@function
def layernorm_cell(x, state, w):
    h, c = state
    from_input = nn.layer_norm(ops.dense(x, w.weight_ih), w.norm_ih)
    from_state = nn.layer_norm(ops.dense(h, w.weight_hh), w.norm_hh)
    i, f, g, o = ops.split(from_input + from_state, 4, axis=-1)
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o) * ops.tanh(nn.layer_norm(c, w.norm_c)), c


layernorm_layer = nn.recurrent(layernorm_cell)


@function
def layernorm_lstm(xs, cell):
    zeros = ops.zeros((xs.shape[1], cell.weight_hh.shape[1]))
    ys, _ = layernorm_layer(xs, cell, (zeros, zeros))
    return ys


@function
def crnn(images, convs, lstms, head):
    x = ops.max_pool(ops.relu(nn.conv(images, convs[0], padding=1)), 2)
    x = ops.max_pool(ops.relu(nn.conv(x, convs[1], padding=1)), 2)
    x = ops.max_pool(ops.relu(nn.conv(x, convs[2], padding=1)), (2, 1))
    batch, channels, rows, steps = x.shape
    columns = ops.reshape(ops.moveaxis(x, 3, 0), (steps, batch, channels * rows))
    ys, _ = both_ways(columns, lstms[0])
    ys, _ = both_ways(ys, lstms[1])
    logits = nn.dense(ys, head)
    labels, counts = nn.ctc_decode(logits)
    return logits, labels, counts


@function
def tree_lstm(tree, cell, head):
    h, _ = nn.tree_lstm(tree, cell)
    return nn.dense(h, head)


@function
def char_rnn(token, noise, embedding, cell, head):
    h = ops.zeros((len(token), cell.weight_hh.shape[1]))
    c, tokens = h, Nil()
    for gumbel in noise:
        h, c = nn.lstm_cell(nn.embedding(token, embedding), (h, c), cell)
        token = ops.argmax(nn.dense(h, head) + gumbel, axis=-1)
        tokens = Cons(token, tokens)
    return ops.stack(prelude.reverse(tokens)), h


@function
def seq2seq(source, length, encoder, decoder, *, beam):
    ys, h = nn.gru(nn.embedding(source[:, None], encoder.embedding), encoder.cell)
    memory = ys[:, 0]

    def step(token, h):
        h = nn.gru_cell(nn.embedding(token, decoder.embedding), h, decoder.cell)
        context = nn.attention(h, memory, memory)
        mixed = ops.tanh(nn.dense(ops.concatenate([h, context], axis=-1), decoder.mix))
        return nn.dense(mixed, decoder.head), h

    return nn.beam_search(step, h, START, END, length, width=beam)


@function
def decoder_block(x, cache, w, *, heads):
    seen, cache = nn.cached_attention(nn.layer_norm(x, w.norm1), cache, w.self_attn, heads=heads)
    x = x + seen
    inner = ops.relu(nn.dense(nn.layer_norm(x, w.norm2), w.linear1))
    return x + nn.dense(inner, w.linear2), cache


@at_read_time
def _through_blocks(x: Any, caches: Any, blocks: Any, layers: int, heads: int) -> Any:
    """Layers are written out, since each has its own weights. Only time is a loop."""
    longer = []
    for layer in range(layers):
        result = decoder_block(x, caches[layer], blocks[layer], heads=heads)
        x = result[0]
        longer.append(result[1])
    return x, tuple(longer)


@at_read_time
def _copies(value: Any, count: int) -> Any:
    return (value,) * count


@function
def attention(token, noise, embedding, position, blocks, norm, head, *, layers, heads):
    x = nn.embedding(token, embedding)
    caches, tokens = _copies(nn.empty_cache(x), layers), Nil()
    for t, gumbel in enumerate(noise):
        wave = ops.sin(ops.astype_like(t, x) * position.frequency + position.phase)
        x = nn.embedding(token, embedding) + wave
        x, caches = _through_blocks(x, caches, blocks, layers, heads)
        x = nn.layer_norm(x, norm)
        token = ops.argmax(nn.dense(x, head) + gumbel, axis=-1)
        tokens = Cons(token, tokens)
    return ops.stack(prelude.reverse(tokens)), x


@at_read_time
def _chain(layer: Any, x: Any, weights: Any, first: int, stop: int) -> Any:
    for index in range(first, stop):
        x = layer(x, weights[index])
    return x


@function
def dense_relu(x, w):
    return ops.relu(nn.dense(x, w))


@function
def mlp(x, hidden, head, *, layers):
    return ops.softmax(nn.dense(_chain(dense_relu, x, hidden, 0, layers), head))


@function
def conv_norm(x, w, *, stride=1, padding=1):
    return nn.batch_norm(nn.conv(x, w.conv, stride=stride, padding=padding), w.norm)


@function
def residual(x, w):
    return ops.relu(x + conv_norm(ops.relu(conv_norm(x, w.first)), w.second))


@function
def halving_residual(x, w):
    y = conv_norm(ops.relu(conv_norm(x, w.first, stride=2)), w.second)
    return ops.relu(y + conv_norm(x, w.shortcut, stride=2, padding=0))


@function
def resnet(images, stem, stages, head, *, blocks):
    x = _chain(residual, ops.relu(conv_norm(images, stem)), stages[0], 0, blocks)
    x = _chain(residual, halving_residual(x, stages[1][0]), stages[1], 1, blocks)
    x = _chain(residual, halving_residual(x, stages[2][0]), stages[2], 1, blocks)
    return nn.dense(ops.mean(x, axis=(2, 3)), head)
