"""Quantized modules in onnxruntime and LiteRT, and loaded back."""

import numpy as np
import pytest
import torch
from torch import nn

import relayish as ry
from relayish import ops
from tests.formats.exporting.runtimes import flat, operators, runner, write
from tests.formats.from_tflite.writing import litert

pytestmark = pytest.mark.filterwarnings("ignore:.*(keeps its state|integer weights|fused)")
SHARES = {"int8": 0.4, "int8-weights": 0.4, "float16": 0.6, "bfloat16": 0.6}


class Tagger(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.table, self.conv = nn.Embedding(200, 48), nn.Conv1d(48, 64, 3, padding=1)
        self.layer = kind(64, 96, batch_first=True, **options)
        self.head = nn.Linear(96 * (1 + self.layer.bidirectional), 40)

    def forward(self, tokens):
        return self.head(self.layer(self.conv(self.table(tokens).mT).mT)[0])


def tagger(kind, **options):
    torch.manual_seed(0)
    net, tokens = Tagger(kind, **options).eval(), torch.randint(200, (2, 9))
    return ry.from_torch(net, tokens), tokens.numpy(), net(tokens).detach().numpy()


def invented():
    rng = np.random.default_rng(0)
    w, u = (rng.normal(0, 0.1, (96, 192)).astype(np.float32) for _ in range(2))

    @ry.function
    def cell(xs: ry.Tensor[9, 2, 96]):
        h = ops.zeros_like(xs[0])
        for x in xs:
            a, b = ops.split(x @ w + h @ u, 2, -1)
            h = ops.sin(a) * ops.sigmoid(b)
        return h

    xs = rng.normal(0, 1, (9, 2, 96)).astype(np.float32)
    return ry.Module(cell), xs, ry.interpret(cell)(xs)


MODELS = {
    "lstm": lambda: tagger(nn.LSTM),
    "two_way_lstm": lambda: tagger(nn.LSTM, bidirectional=True),
    "gru": lambda: tagger(nn.GRU),
    "rnn": lambda: tagger(nn.RNN),
    "invented": invented,
}


def relative_error(got, exact):
    return np.linalg.norm(flat(tuple(got))[0] - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("extension", [".onnx", ".tflite"])
@pytest.mark.parametrize(
    ("name", "scheme", "recurrence"),
    [(name, scheme, "fused") for name in MODELS for scheme in SHARES]
    + [("lstm", "int8", "loop"), ("lstm", "int8", "unrolled")],
)
def test_the_file_is_narrow_and_as_fused(tmp_path, name, scheme, recurrence, extension):
    module, x, exact = MODELS[name]()
    wide, path = tmp_path / f"a{extension}", tmp_path / f"b{extension}"
    write(module, wide, x, recurrence=recurrence)
    write(small := ry.quantize(module, scheme), path, x, recurrence=recurrence)
    assert path.stat().st_size < SHARES[scheme] * wide.stat().st_size

    def layers(file):
        return sum(n for op, n in operators(file).items() if op.endswith(("LSTM", "GRU", "RNN")))

    assert layers(path) == layers(wide)
    back, got = ry.load(path), runner(path)(x)
    assert max(w.nbytes for w in back.weights.values() if w.dtype == np.float32) < 4096
    if scheme == "int8":
        for result in (got, [ry.interpret(back)(x)]):
            assert 1e-3 < relative_error(result, exact) < 0.025
    else:
        for result in (got[0], ry.interpret(back)(x)):
            np.testing.assert_allclose(result, ry.interpret(small)(x), atol=2e-5)


def test_int8_products_are_on_integers(tmp_path):
    module, x, _ = tagger(nn.LSTM, bidirectional=True)
    write(ry.quantize(module), tmp_path / "m.onnx", x)
    found = operators(tmp_path / "m.onnx")
    assert found["DynamicQuantizeLSTM"] == found["MatMulInteger"] == 1
    report = write(ry.quantize(module), tmp_path / "m.tflite", x)
    assert "DEQUANTIZE" not in operators(tmp_path / "m.tflite")
    assert any("one scale for each gate" in warning for warning in report.warnings)


@pytest.mark.parametrize("name", ["mlperf_kws", "mnist_lstm", "microwakeword"])
def test_an_integer_model_keeps_its_dtypes_and_bits_in_onnx(assets, tmp_path, name):
    source = sorted((assets / "models" / name).glob("*.tflite"))[-1]
    module = ry.load(source)
    shape = [size.value or 1 for size in ry.infer(module).params[0].shape]
    x = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    write(module, tmp_path / "m.onnx", x)
    (got,) = runner(tmp_path / "m.onnx")(x)
    np.testing.assert_array_equal(got, litert(source, x, kernels="BUILTIN_REF"), strict=True)
    with pytest.raises(ry.Error, match="fully integer"):
        write(module, tmp_path / "m.tflite", x)


@pytest.mark.parametrize("extension", [".onnx", ".tflite"])
def test_a_half_precision_result(tmp_path, extension):
    net, x = nn.Linear(40, 30).half(), torch.ones(2, 40).half()
    write(ry.from_torch(net, x), tmp_path / f"m{extension}", x.numpy())
    (got,) = runner(tmp_path / f"m{extension}")(x.numpy())
    np.testing.assert_allclose(got, net(x).detach().numpy(), rtol=1e-3, strict=True)
