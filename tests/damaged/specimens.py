"""Sound files of each format, made by the project or for it."""

import ast
import contextlib
import tarfile
from pathlib import Path

import numpy as np

import relayish as ry
from relayish import Tensor, nn, ops, workloads
from tests.formats.from_onnx import test_quantized
from tests.formats.from_tflite import test_integers

TESTS = Path(__file__).parents[1]
_IMPORTS = """\
import math
from functools import partial
import relayish as ry
from relayish import Cons, List, Nil, Nothing, Option, Record, Some, Tensor, ops

"""
_rng = np.random.default_rng(0)
W, U, K = (_rng.standard_normal(s).astype(np.float32) for s in [(16, 3), (16, 4), (2, 5, 3)])
LSTM, GRU = ({"weight_ih": W[:rows], "weight_hh": U[:rows]} for rows in (16, 12))


@ry.function
def recurrent(xs: Tensor[5, 1, 3]):
    return nn.lstm(xs, LSTM)[0], nn.gru(xs, GRU, reverse=True)[0]


@ry.function
def control(x: Tensor[3], n: int):
    for i in range(n):
        x = ops.tanh(x + W[i]) if x.sum() > 0 else x[::-1] * 2
    return x


@ry.function
def layers(x: Tensor[1, 5, 8]):
    y = ops.max_pool(ops.relu(ops.conv(x, K, padding=1)), 2)
    a, b = ops.split(ops.pad(y, 1).transpose(2, 0, 1).reshape(6, -1), 2, axis=1)
    return ops.softmax(ops.concatenate([a[1:, :4], b[:2, 2:]]) @ U.T), ops.top_k(a.mean(0), 2)[1]


TABLE = _rng.standard_normal((128, 32)).astype(np.float32)
WIDE_LSTM = {"weight_ih": TABLE, "weight_hh": TABLE[::-1].copy()}
_INTEGER_GRAPHS = [
    getattr(test_integers, name)
    for name in ("lstm", "convolution", "dense", "depthwise", "transposed", "between_floats")
]


@ry.function
def narrow(tokens: Tensor[5, 1, ry.int64]):
    return nn.lstm(TABLE[tokens], WIDE_LSTM)[0] @ TABLE.T


def write(folder):
    """Fills `folder`."""
    for function in (recurrent, control, layers):
        for suffix in (".rly", ".onnx", ".tflite", ".circle"):
            ry.save(function, folder / f"{function.name}{suffix}")
    for suffix in (".onnx", ".tflite"):
        ry.save(recurrent, folder / f"looped{suffix}", recurrence="loop")
    for suffix in (".rly", ".onnx", ".tflite"):
        for scheme in ("int8", "float16"):
            ry.save(ry.quantize(narrow, scheme), folder / f"{scheme}{suffix}")
    for dtype, build in zip(test_integers.DTYPES * 2, _INTEGER_GRAPHS, strict=True):
        g = test_integers.Integers(dtype)
        g.returns(build(g)).save(folder).rename(folder / f"{dtype}_{build.__name__}.tflite")
    for form in ("QDQ", "QOperator"):
        test_quantized.statically(test_quantized.small(), folder / f"{form}.onnx", form)
    (folder / "version2.rly").write_bytes((TESTS / "formats/version2.rly").read_bytes())
    (folder / "trees.py").write_text(str(workloads.tree_lstm().module))
    (folder / "version1.rly").write_bytes((TESTS / "formats/version1.rly").read_bytes())
    source = (TESTS / "dsl/programs.py").read_text()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            node.decorator_list.clear()
            with contextlib.suppress(ry.Error):  # it names something else in its file
                ry.parse(text := _IMPORTS + ast.unparse(node))
                (folder / f"{node.name}.py").write_text(text)
    with tarfile.open(TESTS / "formats/from_keras/recorded.tar.xz") as archive:
        for member in archive:
            if member.name.endswith((".keras", ".h5")):
                (folder / member.name).write_bytes(archive.extractfile(member).read())
