"""Each operator against onnxruntime, with operands that are constant and that are computed."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import relayish as ry
from tests.formats.from_onnx.models import by_onnxruntime, one_node, parse

RNG = np.random.default_rng(0)
END = 2**63 - 1


def f(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def i(*numbers):
    return np.array(numbers, np.int64)


X, IMAGE = f(2, 3, 4), f(2, 4, 7, 6)
INTS = i(-7, 7, -6, 0, 5, -1).reshape(2, 3)
NORM = f(4), f(4), f(4), np.abs(f(4))
CASES = [
    ("Div", [INTS, i(2, -2, 3)], {}),
    ("Mod", [INTS, i(2, -2, 3)], {}),
    ("Mod", [INTS, i(2, -2, 3)], {"fmod": 1}),
    ("Pow", [X, i(3)], {}),
    ("Pow", [INTS, i(2, 0, 3)], {}),
    ("Add", [f(1, 3, 1), X], {}),
    ("Where", [X > 0, f(3, 1), f(4)], {}),
    ("PRelu", [X, f(3, 1)], {}),
    ("Clip", [X, None, np.float32(0.2)], {}),
    ("Clip", [X], {"min": -0.1, "opset": 7}),
    ("Cast", [X * 3], {"to": 6}),
    ("Reshape", [X, i(0, -1, 2)], {}),
    ("Reshape", [f(0, 3), i(3, 0)], {"allowzero": 1}),
    ("Reshape", [X, i(0, 12)], {}),
    *(
        ("Resize", [IMAGE, None, *how], {"mode": mode, "coordinate_transformation_mode": source})
        for how in ([np.float32([1, 1, 2, 0.6])], [None, i(2, 4, 5, 13)])
        for mode, source in (("nearest", "asymmetric"), ("linear", "pytorch_half_pixel"))
    ),
    ("Resize", [IMAGE, np.float32([1, 1, 0.6, 1.7])], {"opset": 10}),
    ("Upsample", [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear", "opset": 7}),
    ("Attention", [IMAGE, f(2, 2, 5, 6), f(2, 2, 5, 3)], {"is_causal": 1, "opset": 23}),
    ("Flatten", [X], {"axis": -1}),
    ("Squeeze", [f(1, 3, 1, 2), i(-2, 0)], {}),
    ("Squeeze", [f(1, 3, 1)], {"axes": [2], "opset": 11}),
    ("Unsqueeze", [X, i(-1, 1)], {}),
    ("Expand", [f(3, 1), i(2, 1, 4)], {}),
    ("Expand", [X, i(1)], {}),
    ("Tile", [X, i(2, 1, 3)], {}),
    ("Slice", [X, i(1, -3), i(END, -1), i(0, 2)], {}),
    ("Slice", [X, i(-1, 9), i(-END, 0), i(-1, 1), i(-2, -1)], {}),
    ("Slice", [X, i(-9), i(-END - 1), i(2), i(-1)], {}),
    ("Slice", [X, i(2), i(END), i(2), i(-1)], {}),
    ("Slice", [X, i(3), i(1), i(2), i(1)], {}),
    ("Slice", [X], {"starts": [0, 1], "ends": [1, 99], "opset": 9}),
    ("Split", [X, i(1, 0, 3)], {"axis": -1, "outputs": 3}),
    ("Split", [f(7)], {"num_outputs": 3, "outputs": 3}),
    ("Split", [X], {"axis": 2, "outputs": 2, "opset": 11}),
    *(("Pad", [X, i(0, 2, 1, 1, 0, -1)], {"mode": m}) for m in ("constant", "edge", "reflect")),
    ("Pad", [X, i(1, 2), np.float32(7), i(-1)], {}),
    ("Pad", [X, i(0, 2, 1, 1, 0, 3)], {"mode": "wrap", "opset": 19}),
    ("Pad", [X], {"pads": [1, 0, 0, 0, 0, 2], "value": 1.5, "opset": 7}),
    *(
        ("Gather", [IMAGE, np.array(at)], {"axis": 2})
        for at in (
            -1,
            [3],
            [[2]],
            [1, 3, 5],
            [2, 2],
            [0, -1],
            [[0, 2], [1, 3]],
            [[[1, 2]], [[4, 5]]],
        )
    ),
    ("GatherElements", [X, i(2, -1, 0).reshape(1, 1, 3)], {"axis": 1}),
    ("GatherND", [X, i(1, -1, 0, 2).reshape(2, 1, 2)], {"batch_dims": 1}),
    *(
        (
            "ScatterElements",
            [X, i(2, -1, 0, 1).reshape(1, 2, 2), f(1, 2, 2)],
            {"axis": 1, "reduction": r},
        )
        for r in ("none", "add", "mul", "max")
    ),
    *(
        ("ScatterND", [X, i(1, 1, -1, 1).reshape(2, 2), f(2, 4)], {"reduction": r})
        for r in ("add", "min")
    ),
    ("ScatterND", [X, np.moveaxis(np.mgrid[:2, 1:3, :4], 0, -1), f(2, 2, 4)], {}),
    ("ScatterND", [X, np.moveaxis(np.mgrid[:2, :3], 0, -1), f(2, 3, 4)], {}),
    ("TopK", [np.round(X), i(2)], {"axis": 1, "largest": 0, "outputs": 2}),
    ("TopK", [X], {"k": 3, "outputs": 2, "opset": 9}),
    ("ArgMax", [np.round(X)], {"axis": -1, "select_last_index": 1, "keepdims": 0}),
    ("NonZero", [X > 0.5], {}),
    ("ReduceMean", [X, i(-1, 0)], {"keepdims": 0}),
    ("ReduceMean", [np.int32(INTS), i(1)], {}),
    ("ReduceSum", [np.int32(INTS)], {"axes": [0], "opset": 11}),
    ("ReduceMin", [INTS, i(1)], {}),
    ("ReduceLogSumExp", [X * 100, i(1)], {}),
    ("CumSum", [X, np.int64(1)], {"exclusive": 1, "reverse": 1}),
    *((op, [X], {"opset": v}) for op in ("Softmax", "LogSoftmax", "Hardmax") for v in (11, 13)),
    ("MatMul", [f(2, 1, 3, 4), f(5, 4, 2)], {}),
    ("MatMul", [f(4), f(5, 4, 2)], {}),
    ("Gemm", [f(4, 3), f(5, 4), f(3, 1)], {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 2.0}),
    ("Einsum", [X, f(2, 4, 5), f(5)], {"equation": "bij,bjk,k->ib"}),
    ("BatchNormalization", [IMAGE, *NORM], {"epsilon": 0.1}),
    ("BatchNormalization", [X, *(np.abs(f(3, 4)) for _ in NORM)], {"spatial": 0, "opset": 7}),
    ("InstanceNormalization", [IMAGE, f(4), f(4)], {}),
    ("LayerNormalization", [X, f(3, 4), f(3, 4)], {"axis": 1, "outputs": 3}),
    ("Conv", [IMAGE, f(6, 2, 3, 2), f(6)], {"group": 2, "pads": [1, 0, 2, 1], "dilations": [2, 1]}),
    ("Conv", [IMAGE, f(3, 4, 2, 3)], {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    (
        "ConvTranspose",
        [IMAGE, f(4, 3, 3, 2), f(6)],
        {"group": 2, "strides": [2, 3], "pads": [1, 0, 0, 1]},
    ),
    ("ConvTranspose", [IMAGE, f(4, 1, 3, 3)], {"strides": [2, 2], "output_shape": [14, 12]}),
    ("ConvTranspose", [IMAGE, f(4, 1, 3, 3)], {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1, "outputs": 2}),
    (
        "MaxPool",
        [IMAGE],
        {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1], "storage_order": 1, "outputs": 2},
    ),
    ("AveragePool", [IMAGE], {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    (
        "AveragePool",
        [IMAGE],
        {
            "kernel_shape": [2, 2],
            "strides": [3, 3],
            "dilations": [2, 2],
            "ceil_mode": 1,
            "count_include_pad": 1,
            "opset": 19,
        },
    ),
]


@pytest.mark.parametrize(("op", "operands", "options"), CASES, ids=[case[0] for case in CASES])
def test_an_operator(agree, op, operands, options):
    x, rest = {"x": operands[0]}, {f"operand{k}": v for k, v in enumerate(operands[1:])}
    agree(one_node(op, x, rest, **options), [operands[0]])
    agree(one_node(op, x, rest, open_sizes=True, **options), [operands[0]])
    if rest:
        agree(one_node(op, x | rest, **options), [v for v in operands if v is not None])


@pytest.mark.parametrize(("opset", "expected"), [(11, 1 / 12), (12, 1 / 12), (13, 1 / 4)])
def test_the_default_axis_of_softmax(load, opset, expected):
    x = np.zeros((2, 3, 4), np.float32)
    y = ry.interpret(load(one_node("Softmax", {"x": x}, opset=opset)))(x)
    np.testing.assert_allclose(y, np.full(x.shape, expected), rtol=1e-6)


def test_shape_arithmetic_folds_and_named_sizes_stay(agree, load):
    model = parse("""(float[batch, steps, 6] x) => (y) {
        shape = Shape(x)
        width = Gather(shape, last)
        half = Div(width, two)
        front = Slice(shape, zero, two)
        wanted = Concat <axis = 0> (front, two, half)
        y = Reshape(x, wanted)
    }""", last=i(-1), two=i(2), zero=i(0))  # fmt: skip
    agree(model, [f(2, 5, 6)], [f(1, 1, 6)])
    module = load(model)
    assert "Tensor[batch, steps, 2, 3]" in str(ry.infer(module))
    assert not module.weights and "concatenate" not in str(module)


def test_a_shape_that_depends_on_data(agree):
    model = parse("""(float[N] x) => (y) {
        positive = Greater(x, zero)
        kept = Compress(x, positive)
        count = Size(kept)
        steps = Range(first, count, one)
        column = Unsqueeze(steps, axes)
        real = Cast <to = 1> (column)
        y = Mul(real, kept)
    }""", zero=np.float32(0), first=np.int64(0), one=np.int64(1), axes=i(1))  # fmt: skip
    agree(model, [f(9)], [np.float32([-1, 2])], [np.float32([-1])], native=True)


def test_an_open_size_of_one_broadcasts(agree):
    model = parse("(float[A, 3] x, float[B, C] z) => (y) { y = Sub(x, z) }")
    agree(model, [f(4, 3), f(4, 3)], [f(1, 3), f(4, 1)], [f(4, 3), f(1, 3)])


@pytest.mark.parametrize(
    ("op", "weight"), [("Conv", f(4, 2, 3, 3)), ("ConvTranspose", f(4, 2, 3, 3))]
)
def test_batch_norm_goes_into_the_convolution_before_it(agree, load, op, weight):
    graph = f"""(float[N, 4, 7, 6] x) => (OUTPUTS) {{
        z = {op} <group = 2> (x, w, b)
        y = BatchNormalization(z, gain, bias, mean, variance)
    }}"""
    weights = dict(zip(("gain", "bias", "mean", "variance"), NORM, strict=True), w=weight, b=f(4))
    for outputs, stored in (("y", 2), ("y, z", 4)):
        agree(model := parse(graph.replace("OUTPUTS", outputs), **weights), [IMAGE])
        assert len(load(model).weights) == stored


def test_batch_sizes_with_a_name_for_each_input(agree):
    graph = """(float[a, 4] flat, float[1, b, 2] h, float[1, c, 2] cell) => (float[S, 1, d, 2] y)
        <int64[3] shape = {-1, 1, 2}> {
        steps = Reshape(flat, shape)
        y = LSTM<hidden_size = 2>(steps, w, r, , , h, cell)
    }"""
    model = parse(graph, w=f(1, 8, 2), r=f(1, 8, 2))
    agree(model, *([f(rows, 4), f(1, 1, 2), f(1, 1, 2)] for rows in (1, 3)), native=True)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    ("auto_pad", "stride", "dilation", "pads"),
    [("SAME_UPPER", 2, 2, [0, 1]), ("SAME_LOWER", 2, 2, [1, 0]), ("SAME_UPPER", 4, 1, [0, 0])],
)
def test_same_padding_of_a_pool_is_the_specifications(load, op, auto_pad, stride, dilation, pads):
    x, window = f(1, 2, 8), {"kernel_shape": [2], "strides": [stride], "dilations": [dilation]}
    got = load(one_node(op, {"x": x}, opset=19, auto_pad=auto_pad, **window))(x)
    (padded,) = by_onnxruntime(one_node(op, {"x": x}, opset=19, pads=pads, **window), [x])
    assert got.shape[-1] == 8 // stride
    np.testing.assert_allclose(got, padded, atol=1e-6)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_of_a_short_transposed_kernel_gives_the_specified_size(load, auto_pad):
    x, weights = f(1, 1, 5), {"w": f(1, 1, 2), "b": f(1)}
    model = one_node("ConvTranspose", {"x": x}, weights, auto_pad=auto_pad, strides=[4])
    (short,) = by_onnxruntime(model, [x])
    np.testing.assert_allclose(load(model)(x)[0, 0], [*short.flat, *weights["b"].repeat(2)], 1e-5)


def test_a_scale_that_keeps_the_size_still_resamples(load):
    x, scales = f(1, 1, 4, 3), {"roi": None, "scales": np.float32([1, 1, 1.2, 1])}
    model = one_node("Resize", {"x": x}, scales, mode="linear")
    (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    assert not np.allclose(expected, x)
    np.testing.assert_allclose(load(model)(x), expected, atol=1e-6)


def test_an_open_size_that_is_resized_to_itself_is_left_alone(agree):
    sizes = {"roi": f(0), "scales": f(0), "sizes": i(2, 4, 7, 12)}
    how = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "ceil"}
    agree(one_node("Resize", {"x": IMAGE}, sizes, opset=11, open_sizes=True, **how), [IMAGE])
