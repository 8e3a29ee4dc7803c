"""One model of each kind as native code, at more than one size."""

import linecache
import re
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import relayish as ry
from relayish import nn, ops
from tests.nn.oracles import cell_weights, run_onnx, run_torch, seeded, to_torch
from tests.nn.test_attending import stepwise
from tests.nn.test_decoding import END, START, step
from tests.ops.expansions import assert_close, check
from tests.ops.test_softmaxes import ROWS


def test_the_examples_in_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "nn.md").read_text(encoding="utf-8")
    code, names = "".join(re.findall(r"```python\n(.*?)```", page, re.S)), {}
    linecache.cache["nn.md"] = (len(code), None, code.splitlines(True), "nn.md")
    exec(compile(code, "nn.md", "exec"), names)
    trained, rng = names["trained"], np.random.default_rng(0)
    for lengths in ([7, 2, 5], [2, 1, 2], [40]):
        xs = rng.standard_normal((max(*lengths, 4), len(lengths), 8), np.float32)
        expected = trained["head"](run_torch(trained["encoder"], xs, None, lengths)[0])
        assert_close(names["run"](xs, lengths), expected)


def test_recurrent_options(normal):
    first = cell_weights(normal, "lstm", 4, 6) | {"peephole": normal(18)}
    second = cell_weights(normal, "gru", 6, 5)

    @ry.function
    def model(xs, state, h):
        ys, _ = nn.lstm(xs, first, state, peepholes=True, clip=0.6, coupled="f=1-i")
        return nn.gru(ys, second, h, reset_after=False, reverse=True)

    run, xs, state, h = (
        ry.compile(model),
        normal(5, 3, 4),
        (normal(3, 6), normal(3, 6)),
        normal(3, 5),
    )
    ys, _ = run_onnx("lstm", xs, first, state, clip=0.6, input_forget=1)
    assert_close(run(xs, state, h), run_onnx("gru", ys, second, h, direction="reverse"))
    assert_close(run(xs[:0], state, h), (np.zeros((0, 3, 5)), h))


def test_convolution_and_pooling(normal):
    a, b, c, d = (normal(*s) / 3 for s in [(4, 3, 3, 2), (4, 1, 3, 3), (6, 2, 2, 2), (6, 2, 3, 3)])

    @ry.function
    def model(x):
        x = ops.conv(ops.pad(x, ((0, 0), (0, 0), (1, 2), (2, 0)), "reflect"), a, stride=(1, 2))
        x = ops.max_pool(ops.conv(x, b, padding=1, groups=4), 3, 2, 1, ceil_mode=True)
        x = ops.conv_transpose(ops.conv(x, c, dilation=2, groups=2), d, stride=2, padding=1)
        return ops.avg_pool(x, 2, 1, 1, count_include_pad=False)

    run = ry.compile(model)
    for x in (normal(2, 3, 9, 14), normal(1, 3, 12, 17)):
        y = F.conv2d(F.pad(to_torch(x), (2, 0, 1, 2), "reflect"), to_torch(a), stride=(1, 2))
        y = F.max_pool2d(F.conv2d(y, to_torch(b), padding=1, groups=4), 3, 2, 1, ceil_mode=True)
        y = F.conv2d(y, to_torch(c), dilation=2, groups=2)
        y = F.conv_transpose2d(y, to_torch(d), stride=2, padding=1)
        assert_close(run(x), F.avg_pool2d(y, 2, 1, 1, count_include_pad=False))


def test_softmax_special_values():
    x, expected = np.array(ROWS, np.float32).transpose(1, 0, 2)
    check(ops.softmax, [x], expected, compiled=True)
    check(ops.softmax, [x[:, :0]], expected[:, :0], compiled=True)


def test_cached_attention(normal):
    theirs, xs = seeded(torch.nn.MultiheadAttention, 6, 2), normal(5, 3, 6)
    expected, _ = theirs(*to_torch((xs, xs, xs)), attn_mask=torch.ones(5, 5, dtype=bool).triu(1))
    assert_close(ry.compile(stepwise, {"w": nn.load_weights(theirs)})(xs), expected)


def test_decoders_agree_with_the_interpreter(normal):
    @ry.function
    def model(h, logits):
        greedy = nn.greedy_decode(step, ry.Record(h=h[0]), START, END, 6)
        beams = nn.beam_search(step, ry.Record(h=h), START, END, 6, width=3, length_penalty=0.5)
        return greedy, beams, nn.ctc_decode(logits)

    args = normal(1, 5), normal(9, 2, 3)
    assert_close(ry.compile(model)(*args), model(*args))


def test_weights_without_a_bias_given_at_each_call(normal):
    theirs, x = seeded(torch.nn.Linear, 5, 3, bias=False), normal(8, 5)
    check(nn.dense, [x, nn.load_weights(theirs)], theirs(to_torch(x)), compiled=True)
