"""What onnxruntime's quantizer and its float16 converter write."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.transformers.float16 import convert_float_to_float16

import relayish as ry
from tests.formats.from_onnx.models import by_onnxruntime, parse


def normal(*shape, spread=1.0):
    return np.random.default_rng(shape).normal(0, spread, shape).astype(np.float32)


IMAGE, XS = normal(2, 3, 6, 6), normal(30, 8, 20)


def small():
    return parse(
        """(float[N, 3, 6, 6] x) => (float[N, 5] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, k, c)  b = Relu(a)
            d = Conv <group = 8, pads = [1, 1, 1, 1]> (b, each)  e = Add(b, d)
            f = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (e)  s = Sigmoid(f)  g = Mul(f, s)
            h = Flatten(g)  i = MatMul(h, w)  y = Gemm <transB = 1> (i, v, u)
        }""",
        k=normal(8, 3, 3, 3, spread=0.2), c=normal(8), each=normal(8, 1, 3, 3, spread=0.3),
        w=normal(72, 9, spread=0.1), v=normal(5, 9, spread=0.3), u=normal(5),
    )  # fmt: skip


def recurrent():
    return parse(
        """(float[T, N, 20] x) => (float[T, 2, N, 9] y) {
            ys = LSTM <hidden_size = 16, direction = "bidirectional"> (x, w, r, b)
            y = MatMul(ys, v)
        }""",
        w=normal(2, 64, 20, spread=0.2), r=normal(2, 64, 16, spread=0.2), b=normal(2, 128),
        v=normal(16, 9),
    )  # fmt: skip


def plain(model):
    del model.opset_import[1:]
    return model


def statically(model, path, form, **options):
    class Samples(quantization.CalibrationDataReader):
        left = iter([{"x": IMAGE}])

        def get_next(self):
            return next(self.left, None)

    if form == "QOperator":
        options.setdefault("activation_type", QuantType.QUInt8)
    quantization.quantize_static(plain(model), path, Samples(), QuantFormat[form], **options)
    return path


def as_written(path, x):
    """Unfused, so that no kernel of onnxruntime's saturates."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]


def bytes_in(module):
    return sum(x.size for x in module.weights.values() if x.dtype.itemsize == 1)


@pytest.mark.parametrize(
    ("form", "activations", "weights", "per_channel"),
    [
        ("QDQ", "QInt8", "QInt8", True),
        ("QDQ", "QUInt8", "QUInt8", False),
        ("QOperator", "QUInt8", "QUInt8", False),
        ("QOperator", "QUInt8", "QUInt8", True),
    ],
)
def test_static_quantization(tmp_path, form, activations, weights, per_channel):
    types = {"activation_type": QuantType[activations], "weight_type": QuantType[weights]}
    path = statically(small(), tmp_path / "m.onnx", form, per_channel=per_channel, **types)
    module, expected = ry.load(path), as_written(path, IMAGE)
    (step,) = (x for x in onnx.load(path).graph.initializer if x.name == "y_scale")
    assert bytes_in(module) >= 216 + 72 + 648 + 45
    for run in (ry.interpret(module), compiled := ry.compile(module)):
        np.testing.assert_allclose(run(IMAGE), expected, atol=1.01 * numpy_helper.to_array(step))
    assert compiled.explain().count("as integers") == 3


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization_of_products(tmp_path, per_channel):
    options = {"per_channel": per_channel, "weight_type": QuantType.QUInt8}
    quantization.quantize_dynamic(plain(small()), path := tmp_path / "m.onnx", **options)
    for run in (ry.interpret(ry.load(path)), compiled := ry.compile(ry.load(path))):
        np.testing.assert_allclose(run(IMAGE), as_written(path, IMAGE), atol=1e-5)
    assert compiled.explain().count("as integers") == 3


@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamic_lstm_is_as_near_its_source_as_onnxruntime(tmp_path, weights, per_channel):
    options = {"per_channel": per_channel, "weight_type": QuantType[weights]}
    quantization.quantize_dynamic(plain(recurrent()), path := tmp_path / "m.onnx", **options)
    module, (exact,) = ry.load(path), by_onnxruntime(recurrent(), [XS])
    assert bytes_in(module) == 2 * 64 * 36 + 144 and str(module).count("composite='lstm'") == 2
    theirs = np.linalg.norm(as_written(path, XS) - exact)
    for run in (ry.interpret, ry.compile):
        assert np.linalg.norm(run(module)(XS) - exact) <= 1.05 * theirs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("keep", [False, True])
def test_float16(load, keep):
    module = load(half := convert_float_to_float16(plain(recurrent()), keep_io_types=keep))
    xs = XS.astype(np.float32 if keep else np.float16)
    assert sum(x.size for x in module.weights.values() if x.dtype == np.float16) >= 2 * 64 * 36
    for run in (ry.interpret, ry.compile):
        (expected,) = by_onnxruntime(half, [xs])
        np.testing.assert_allclose(run(module)(xs), expected, atol=4e-3, strict=True)


def test_text2tashkeel_chooses_as_onnxruntime_does(assets):
    path = assets / "models" / "text2tashkeel" / "bilstm.int8.onnx"
    ids, module = np.random.default_rng(0).integers(2, 40, (2, 60)), ry.load(path)
    (expected,) = by_onnxruntime(str(path), [ids])
    assert bytes_in(module) > 0.95 * path.stat().st_size
    assert np.mean(ry.compile(module)(ids).argmax(-1) == expected.argmax(-1)) > 0.95


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_each_bad_scale_is_refused(tmp_path, form, scale):
    if form == "dynamic":
        quantization.quantize_dynamic(plain(recurrent()), path := tmp_path / "m.onnx")
    else:
        path = statically(small(), tmp_path / "m.onnx", form)
    model = onnx.load(path)
    read = {name for node in model.graph.node for name in node.input}
    scales = [x for x in model.graph.initializer if x.name.endswith("_scale") and x.name in read]
    assert len(scales) >= 3
    for tensor in scales:
        sound = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(np.full_like(sound, scale), tensor.name))
        onnx.save(model, path)
        with pytest.raises(ry.Error, match="scale must be positive and finite"):
            ry.load(path)
        tensor.CopyFrom(numpy_helper.from_array(sound, tensor.name))


def test_a_bad_scale_that_is_an_input_fails_the_call(load):
    model = parse("(float[T, N, 20] x, float s) => (uint8[T, N, 20] y) {y = QuantizeLinear(x, s)}")
    run = ry.compile(load(model))
    assert run(XS, np.float32(0.01)).dtype == np.uint8
    with pytest.raises(ry.Error, match="scale must be positive"):
        run(XS, np.float32(0))
