"""Operators on integer activations, against LiteRT's reference kernels."""

import numpy as np
import pytest

import relayish as ry
from tests.formats.from_tflite.writing import RELU, RELU6, TANH, Graph, litert, table

DTYPES = ["int8", "uint8", "int16"]
SAME, VALID = 0, 1


def codes(dtype, *shape, seed=0):
    limits, rng = np.iinfo(dtype), np.random.default_rng([seed, *shape])
    return rng.integers(limits.min + (dtype != "uint8"), limits.max, shape, dtype, endpoint=True)


def grid(scale, zero=0, axis=0):
    scale = np.ravel(scale).astype(np.float32)
    zero = np.broadcast_to(zero, scale.shape).astype(np.int64)
    return table("QuantizationParameters", scale=scale, zeroPoint=zero, quantizedDimension=axis)


class Integers(Graph):
    """Activations are described by the largest size that they hold."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.args = dtype, []

    def over(self, reach, shift=0):
        if self.dtype == "int16":
            return grid(reach / 2**15)
        return grid(reach / 2**7, shift + 128 * (self.dtype == "uint8"))

    def given(self, *shape, reach=4.0, shift=7):
        self.args.append(codes(self.dtype, *shape, seed=len(self.args)))
        return self.input(shape, self.dtype, quantization=self.over(reach, shift))

    def result(self, reach=4.0, shift=7):
        return self.tensor((), self.dtype, quantization=self.over(reach, shift))

    def weights(self, *shape, axis=0, each=True, reach=4.0):
        """A weight and its bias, for an input of that reach."""
        if self.dtype == "uint8":
            dtype, scale = "uint8", grid(0.003, 120)
        else:
            dtype, scale = "int8", grid(np.linspace(0.002, 0.004, each * shape[axis] or 1), 0, axis)
        weight = self.tensor(shape, dtype, codes(dtype, *shape), quantization=scale)
        bias = codes("int16", shape[axis]).astype("int64" if self.dtype == "int16" else "int32")
        product = grid(scale.scale * self.over(reach).scale)
        return weight, self.tensor(bias.shape, bias.dtype, bias, quantization=product)


def dense(g, **how):
    operands = g.given(5, 70), *g.weights(9, 70, **how)
    return g.op("FULLY_CONNECTED", *operands, options="FullyConnected", gives=g.result(16, -3))


def convolution(g, size=3, stride=2, **more):
    operands = g.given(2, 7, 6, 5), *g.weights(6, size, size, 5)
    window = {"strideH": stride, "strideW": 1, "padding": SAME}
    return g.op("CONV_2D", *operands, options="Conv2D", gives=g.result(12, -9), **window, **more)


def depthwise(g, times=1):
    operands = g.given(2, 7, 6, 5), *g.weights(1, 3, 3, 5 * times, axis=3)
    window = {"strideH": 1, "strideW": 2, "depthMultiplier": times, "fusedActivationFunction": RELU}
    return g.op(
        "DEPTHWISE_CONV_2D", *operands, options="DepthwiseConv2D", gives=g.result(6), **window
    )


def transposed(g):
    weight, bias = g.weights(4, 3, 3, 5)
    operands = [1, 8, 6, 4], weight, g.given(1, 4, 3, 5), bias
    window = {"strideH": 2, "strideW": 2}
    return g.op("TRANSPOSE_CONV", *operands, options="TransposeConv", gives=g.result(8), **window)


def pool(kind):
    window = {"strideH": 2, "strideW": 2, "filterHeight": 3, "filterWidth": 2, "padding": SAME}
    return lambda g: g.op(kind, g.given(2, 7, 6, 5), options="Pool2D", gives=g.result(), **window)


def binary(kind, reach, options=None, **more):
    def build(g):
        operands = g.given(40, 30), g.given(30, reach=3, shift=-20)
        return g.op(kind, *operands, options=options, gives=g.result(reach), **more)

    return build


def unary(kind, reach=4.0, shift=7, *operands, **more):
    return lambda g: g.op(kind, g.given(40, 30), *operands, gives=g.result(reach, shift), **more)


def squashing(kind, **more):
    def build(g):
        lopsided = kind != "TANH" and g.dtype != "int16"
        result = g.result(0.5, -128) if lopsided else g.result(1, 0)
        return g.op(kind, g.given(400, 10, reach=5), gives=result, **more)

    return build


def between_floats(g):
    g.args.append(np.linspace(-5, 5, 2561, dtype=np.float32))
    inner = g.op("QUANTIZE", g.input([2561]), gives=g.result())
    return g.op("DEQUANTIZE", inner)


CASES = {
    "dense": dense,
    "dense_with_one_scale": lambda g: dense(g, each=False),
    "convolution": convolution,
    "convolution_with_relu6": lambda g: convolution(g, fusedActivationFunction=RELU6),
    "pointwise": lambda g: convolution(g, 1, 1),
    "depthwise": depthwise,
    "depthwise_twice": lambda g: depthwise(g, 2),
    "transposed": transposed,
    "product_of_two": lambda g: g.op(
        "BATCH_MATMUL", g.given(2, 5, 9), g.given(2, 9, 6), options="BatchMatMul",
        gives=g.result(64),
    ),
    "average": pool("AVERAGE_POOL_2D"),
    "largest": pool("MAX_POOL_2D"),
    "add": binary("ADD", 6, "Add", potScaleInt16=False),
    "add_with_relu": binary("ADD", 6, "Add", fusedActivationFunction=RELU, potScaleInt16=False),
    "subtract": binary("SUB", 6, "Sub", potScaleInt16=False),
    "multiply": binary("MUL", 9, "Mul"),
    "mean": unary("MEAN", 1, 0, [1], options="Reducer"),
    "sum": unary("SUM", 30, 0, [0], options="Reducer", keepDims=True),
    "relu": unary("RELU", 3, -100),
    "relu6": unary("RELU6", 3, -100),
    "leaky_relu": unary("LEAKY_RELU", options="LeakyRelu", alpha=0.2),
    "requantize": unary("QUANTIZE", 3, -2),
    "pad": unary("PAD", 4, 7, [[1, 2], [0, 3]]),
    "transpose": unary("TRANSPOSE", 4, 7, [1, 0]),
    "concatenate": lambda g: g.op(
        "CONCATENATION", g.given(2, 3), g.given(4, 3), options="Concatenation", gives=g.result()
    ),
    "argmax": lambda g: g.op(
        "ARG_MAX", g.given(30, 5), [1], options="ArgMax", gives="int32", outputType=2
    ),
    "tanh": squashing("TANH"),
    "logistic": squashing("LOGISTIC"),
    "softmax": squashing("SOFTMAX", options="Softmax", beta=1.0),
    "between_floats": between_floats,
}  # fmt: skip
NOT_IN_LITERT = {("product_of_two", "uint8"), ("argmax", "int16")}
ALL = [(name, dtype) for name in CASES for dtype in DTYPES if (name, dtype) not in NOT_IN_LITERT]
COMPILED = [(name, "int8") for name in ("convolution", "depthwise", "add", "multiply")]
COMPILED += [("dense", "uint8"), ("dense", "int16"), ("pointwise", "int16")]


def assert_same_codes(path, args, run):
    got, expected = run(ry.load(path))(*args), litert(path, *args, kernels="BUILTIN_REF")
    assert len(np.unique(expected)) > 3
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    ("name", "dtype", "run"),
    [(*case, ry.interpret) for case in ALL] + [(*case, ry.compile) for case in COMPILED],
)
def test_an_operator(tmp_path, name, dtype, run):
    g = Integers(dtype)
    assert_same_codes(g.returns(CASES[name](g)).save(tmp_path), g.args, run)


def test_circle_holds_the_same_integers(tmp_path):
    g = Integers("int8")
    expected = litert(g.returns(convolution(g)).save(tmp_path), *g.args, kernels="BUILTIN_REF")
    got = ry.interpret(ry.load(g.save(tmp_path, ".circle")))(*g.args)
    np.testing.assert_array_equal(got, expected, strict=True)


def lstm(g, coupled=False, peepholes=False, projection=0, norm=False, **options):
    (batch, width, hidden), count = (2, 5, 6), iter(range(99))

    def weight(dtype, scale, *shape):
        stored = codes(dtype.replace("32", "16"), *shape, seed=next(count)).astype(dtype)
        return g.tensor(shape, dtype, stored, quantization=grid(scale))

    def gates(*described, count=4):
        return [None if coupled and not at else weight(*described) for at in range(count)]

    h, c = g.over(1 + bool(projection), -3), grid(2.0**-11)
    operands = [
        g.given(*[7, batch] if options.get("timeMajor") else [batch, 7], width, reach=2),
        *gates("int8", 0.006, hidden, width),
        *gates("int8", 0.004, hidden, projection or hidden),
        *(gates("int16", 2e-5, hidden, count=3) if peepholes else [None] * 3),
        *gates("int32", 0.006 / 64, hidden),
        weight("int8", 0.005, projection, hidden) if projection else None,
        weight("int32", 0.005 / 128, projection) if projection else None,
        g.tensor((batch, projection or hidden), "int8", isVariable=True, quantization=h),
        g.tensor((batch, hidden), "int16", isVariable=True, quantization=c),
        *(gates("int16", 4e-5, hidden) if norm else [None] * 4),
    ]
    result = g.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, options="UnidirectionalSequenceLSTM",
        gives=g.tensor((), "int8", quantization=h), fusedActivationFunction=TANH, **options,
    )  # fmt: skip
    inner = [g.tensor((), "int16", quantization=grid(2e-4)) for _ in range(4)]
    inner.append(g.tensor((), "int8", quantization=g.over(1, -3)))
    g.table.operators[-1].intermediates = inner
    return result


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"timeMajor": True, "cellClip": 0.7},
        {"coupled": True},
        {"peepholes": True},
        {"projection": 4},
        {"projection": 6, "projClip": 1.0, "peepholes": True, "coupled": True},
        {"norm": True},
        {"norm": True, "projection": 6, "peepholes": True, "coupled": True},
    ],
    ids=str,
)
def test_the_integer_lstm(tmp_path, options):
    g = Integers("int8")
    path = g.returns(lstm(g, **options)).save(tmp_path)
    assert_same_codes(path, g.args, ry.compile if len(options) > 3 else ry.interpret)


def test_where_litert_misreads_peepholes_a_warning_says_so(tmp_path):
    g = Integers("int8")
    with pytest.warns(UserWarning, match="peepholes"):
        ry.load(g.returns(lstm(g, peepholes=True, projection=4)).save(tmp_path))


@pytest.mark.parametrize("scale", [0, -0.5, np.nan, np.inf])
@pytest.mark.parametrize("tensor", [0, 1, 3])
def test_a_bad_scale_names_its_tensor(tmp_path, tensor, scale):
    g = Integers("int8")
    g.returns(dense(g)).table.tensors[tensor].quantization.scale[-1] = scale
    with pytest.raises(ry.Error, match=f"`t{tensor}`, a scale must be positive and finite"):
        ry.load(g.save(tmp_path))


def test_an_input_of_another_dtype_is_refused(tmp_path):
    g = Integers("int8")
    run = ry.interpret(ry.load(g.returns(dense(g)).save(tmp_path)))
    for wrong in (g.args[0].astype(np.float32), np.full((5, 70), 200)):
        with pytest.raises(ry.Error, match="int8"):
            run(wrong)
