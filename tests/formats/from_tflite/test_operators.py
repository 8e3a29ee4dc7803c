"""Each operator alone in a file, against LiteRT."""

import os
from pathlib import Path

import numpy as np
import pytest

import relayish as ry
from relayish.formats.from_tflite import RULES, control, recurrent, signals
from tests.compare import assert_same
from tests.formats.from_tflite.writing import RELU, RELU6, RELU_N1_TO_1, Graph, agrees, normal


class In:
    """An operand that is an input of the model. `open` are the axes whose size it leaves open."""

    def __init__(self, array, open=()):
        array = np.asarray(array)
        self.array = array.astype(np.int32) if array.dtype == np.int64 else array
        self.shape = [None if i in open else size for i, size in enumerate(array.shape)]


X, ROW = In(normal(2, 5, 3) * 4, open=[1]), In(normal(3, seed=1))
FIXED, POSITIVE = In(normal(2, 6, 3)), In(np.abs(normal(2, 3)) + 0.1)
IMAGE, FLAGS = In(normal(2, 7, 6, 4), open=[0, 1]), In(normal(2, 5, 3) > 0, open=[1])
INTS, DIVISORS = In([[7, -7, 6], [-6, 1, 0]]), In([2, 2, -4])
CASES = []


def case(kind, *operands, **fields):
    CASES.append(pytest.param(kind, operands, fields, id=kind))


UNARY = """ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1
RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH ZEROS_LIKE"""
for kind in UNARY.split():
    case(kind, X)
for kind in ("LOG", "SQRT", "RSQRT"):
    case(kind, POSITIVE)
for kind in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU", "FLOOR_DIV", "FLOOR_MOD"):
    case(kind, X, ROW)
for kind, activation in (("Add", RELU), ("Sub", RELU6), ("Mul", RELU_N1_TO_1), ("Div", 0)):
    case(kind.upper(), X, ROW, options=kind, fusedActivationFunction=activation)
    case(kind.upper(), INTS, DIVISORS, options=kind, gives="int32")
for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    case(kind, INTS, [7, 0, 1], gives="bool")
for kind in ("FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR"):
    case(kind, INTS, DIVISORS, gives="int32")
for kind in ("LOGICAL_AND", "LOGICAL_OR"):
    case(kind, FLAGS, np.array([True, False, True]), gives="bool")
for kind in ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"):
    case(kind, X, [1, -2], options="Reducer", keepDims=True)
    case(kind, INTS, 1, options="Reducer", gives="int32")
for kind in ("REDUCE_ANY", "REDUCE_ALL"):
    case(kind, FLAGS, [2], options="Reducer", gives="bool")
case("ADD", X, In(normal(2, 1, 3), open=[1]), options="Add")
case("MUL", ROW, np.full((1, 1), 2, np.float32), options="Mul")
case("ADD_N", X, X, X)
case("POW", POSITIVE, ROW)
case("LOGICAL_NOT", FLAGS, gives="bool")
case("LEAKY_RELU", X, options="LeakyRelu", alpha=0.3)
case("GELU", X, options="Gelu")
case("GELU", X, options="Gelu", approximate=True)
case("CAST", X, gives="int32")
case("CAST", INTS, gives="bool")
case("CAST", FLAGS)
case("ARG_MAX", X, -1, options="ArgMax", outputType=4, gives="int64")
case("ARG_MIN", X, [1], options="ArgMin", outputType=2, gives="int32")
case("TOPK_V2", X, 2, gives=["float32", "int32"])
case("CUMSUM", X, 1, options="Cumsum")
case("CUMSUM", X, -2, options="Cumsum", exclusive=True, reverse=True)
case("SELECT", In([True, False]), X, In(-X.array, open=[1]))
case("SELECT_V2", FLAGS, ROW, 0.5)

case("SOFTMAX", X, options="Softmax", beta=1.0)
case("SOFTMAX", X, options="Softmax", beta=0.25)
case("SOFTMAX", X, options="Softmax")
case("L2_NORMALIZATION", In(normal(2, 3) * np.float32([[0], [1]])), options="L2Norm")
case("FULLY_CONNECTED", X, normal(4, 3), normal(4), options="FullyConnected", keepNumDims=True)
case("FULLY_CONNECTED", X, normal(4, 3), None, options="FullyConnected", fusedActivationFunction=1)
case("FULLY_CONNECTED", FIXED, In(normal(4, 9)), normal(4), options="FullyConnected")
case("BATCH_MATMUL", X, normal(3, 4), options="BatchMatMul")
case("BATCH_MATMUL", FIXED, In(normal(1, 4, 6)), options="BatchMatMul", adjointLhs=1, adjointRhs=1)
for padding in (0, 1):
    window = {"padding": padding, "strideH": 2, "strideW": 1, "fusedActivationFunction": RELU}
    dilated = window | {"strideH": 1, "dilationHFactor": 2, "dilationWFactor": 1}
    case("CONV_2D", IMAGE, normal(5, 2, 3, 4), normal(5), options="Conv2D", **window)
    case("CONV_2D", IMAGE, normal(6, 3, 2, 2), normal(6), options="Conv2D", **dilated)
    case("CONV_2D", IMAGE, normal(5, 1, 1, 4), normal(5), options="Conv2D", **dilated)
    case("CONV_2D", IMAGE, normal(5, 1, 1, 4), normal(5), options="Conv2D", **window)
    depthwise = window | {"options": "DepthwiseConv2D", "depthMultiplier": 2}
    case("DEPTHWISE_CONV_2D", IMAGE, normal(1, 2, 3, 8), normal(8), **depthwise)
    volume = window | {"options": "Conv3D", "strideD": 1}
    case("CONV_3D", In(normal(1, 4, 5, 3, 2)), normal(2, 3, 2, 2, 3), normal(3), **volume)
    for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D"):
        case(kind, IMAGE, options="Pool2D", filterHeight=3, filterWidth=2, **window)
    for size in ([2, 14, 6, 5], [2, 13, 6, 5]) if not padding else ([2, 15, 7, 5], [2, 16, 7, 5]):
        operands = size, normal(5, 3, 2, 4), In(IMAGE.array), normal(5)
        case("TRANSPOSE_CONV", *operands, options="TransposeConv", **window)

case("RESHAPE", X, [-1, 6])
case("RESHAPE", X, In([3, 10]))
case("RESHAPE", FIXED, options="Reshape", newShape=[4, -1])
case("SQUEEZE", In(normal(1, 3, 1)), options="Squeeze")
case("SQUEEZE", In(normal(1, 3, 1)), options="Squeeze", squeezeDims=[-1])
case("EXPAND_DIMS", X, -1)
case("TRANSPOSE", X, [2, 0, 1])
case("REVERSE_V2", X, [1])
case("SHAPE", X, options="Shape", outType=2, gives="int32")
case("RANK", X, gives="int32")
case("FILL", In([2, 3]), 1.5)
case("RANGE", In(7), 1, -2, gives="int32")
case("RANGE", 0.5, In(np.float32(3)), 0.75)
case("TILE", X, [1, 2, 3])
case("BROADCAST_TO", In(normal(1, 3), open=[0]), [2, 4, 3])
case("BROADCAST_ARGS", In([2, 1, 3]), [4, 1], gives="int32")
case("CONCATENATION", X, FIXED, options="Concatenation", axis=-2)
case("PACK", ROW, normal(3), options="Pack", valuesCount=2, axis=-1)
case("UNPACK", X, options="Unpack", num=3, axis=-1, gives=["float32"] * 3)
case("SPLIT", 1, FIXED, options="Split", numSplits=2, gives=["float32"] * 2)
case("SPLIT_V", X, [1, -1, 2], 1, options="SplitV", numSplits=3, gives=["float32"] * 3)
case("PAD", X, [[0, 0], [2, 1], [0, 1]])
case("PAD", X, In([[0, 0], [2, 1], [0, 1]]))
case("PADV2", X, [[1, 0], [2, 1], [0, 0]], 0.5)
case("MIRROR_PAD", X, [[0, 0], [2, 1], [0, 1]], options="MirrorPad", mode=0)
case("MIRROR_PAD", X, [[0, 0], [2, 1], [0, 1]], options="MirrorPad", mode=1)
case("SPACE_TO_BATCH_ND", X, [2], [[2, 1]])
case("SPACE_TO_BATCH_ND", IMAGE, [2, 3], [[1, 0], [0, 0]])
case("BATCH_TO_SPACE_ND", X, [2], [[0, 1]])
case("BATCH_TO_SPACE_ND", In(normal(12, 2, 3, 2)), [2, 3], [[1, 0], [0, 2]])
case("ONE_HOT", INTS, 7, 1.0, -1.0, options="OneHot", axis=-1)
case("ONE_HOT", INTS, 7, 1.0, 0.0, options="OneHot", axis=1)

case("SLICE", X, [0, 1, 1], [-1, 3, 2])
case("SLICE", X, In([1, 1, 0]), In([1, -1, 2]))
for masks in (
    {},
    {"beginMask": 2, "endMask": 5},
    {"shrinkAxisMask": 2},
    {"shrinkAxisMask": 1, "beginMask": 1},
    {"newAxisMask": 1},
    {"ellipsisMask": 1},
):
    case("STRIDED_SLICE", X, [1, -2, 2], [2, 5, 0], [1, 1, -1], options="StridedSlice", **masks)
case("STRIDED_SLICE", X, In([0, 1]), In([9, -1]), [1, 2], options="StridedSlice")
case("STRIDED_SLICE", X, [0, 1, 1], [1, 2, 2], [1, 1, 1], options="StridedSlice", offset=True)
case("GATHER", X, In([[4, 0], [1, 1]]), options="Gather", axis=1)
case("GATHER", X, In([[4, 0], [1, 2]]), options="Gather", axis=1, batchDims=1)
case("GATHER", X, In([2, 0]), options="Gather", axis=-1, batchDims=1)
case("GATHER_ND", X, In([[1, 4], [0, 2]]))
case("SCATTER_ND", In([[1, 2], [1, 2]]), In(normal(2, 3)), [2, 4, 3])
case("EMBEDDING_LOOKUP", In([3, 0, 3]), normal(4, 3))
case("REVERSE_SEQUENCE", X, In([3, 5]), options="ReverseSequence", seqDim=1, batchDim=0)
case("DYNAMIC_UPDATE_SLICE", X, In(normal(2, 1, 3)), In([0, 9, 0]))
case("DYNAMIC_UPDATE_SLICE", X, In(normal(1, 2, 2)), In([1, 2, -1]))


def alone(folder, kind, operands, fields):
    g = Graph()
    given = [g.input(x.shape, x.array.dtype) if isinstance(x, In) else x for x in operands]
    results = g.op(kind, *given, **fields)
    g.returns(*results) if isinstance(results, list) else g.returns(results)
    return g.save(folder), [x.array for x in operands if isinstance(x, In)]


@pytest.mark.parametrize(("kind", "operands", "fields"), CASES)
def test_an_operator_gives_what_litert_gives(tmp_path, kind, operands, fields):
    path, args = alone(tmp_path, kind, operands, fields)
    agrees(path, *args)
    if os.environ.get("RELAYISH_THOROUGH"):
        agrees(path, *args, run=ry.compile)


def test_every_plain_operator_has_a_case():
    elsewhere = {*control.RULES, *recurrent.RULES, "DEQUANTIZE", "QUANTIZE", "RMS_NORM"}
    elsewhere |= signals.RULES.keys()  # in ../test_signals.py and ../test_chance.py
    assert {found.id for found in CASES} == RULES.keys() - elsewhere


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[3] / "docs" / "tflite.md").read_text()
    assert [name for name in RULES if f"`{name}`" not in manual] == []


def test_circles_rms_norm(tmp_path):
    g, x, gain = Graph(), normal(2, 3), normal(3)
    g.returns(g.op("RMS_NORM", g.input((2, 3)), gain, options="RmsNorm", epsilon=0.5))
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * gain
    assert_same(ry.interpret(ry.load(g.save(tmp_path, ".circle")))(x), expected)


@pytest.mark.parametrize(("token", "message"), [(-1, "negative"), (4, "out of range")])
def test_a_token_outside_the_embedding_is_an_error_at_its_operator(tmp_path, token, message):
    path, _ = alone(tmp_path, "GATHER", (normal(4, 3), In([0, 0])), {"options": "Gather"})
    with pytest.raises(ry.Error, match=message) as caught:
        ry.interpret(ry.load(path))(np.int32([1, token]))
    assert "operator 0: GATHER" in str(caught.value)


def test_sizes_that_the_file_computes_stay_known(tmp_path):
    g = Graph()
    x = g.input((None, None, 3))
    shape = g.op("SHAPE", x, options="Shape", outType=2, gives="int32")
    leading = g.op("GATHER", shape, [0, 1], options="Gather", gives="int32")
    rows = g.op("REDUCE_PROD", leading, [0], options="Reducer", keepDims=True, gives="int32")
    flat = g.op(
        "RESHAPE", x, g.op("CONCATENATION", rows, [3], options="Concatenation", gives="int32")
    )
    y = g.op("FULLY_CONNECTED", flat, normal(4, 3), None, options="FullyConnected")
    again = g.op("CONCATENATION", leading, [4], options="Concatenation", gives="int32")
    module = agrees(g.returns(g.op("RESHAPE", y, again)).save(tmp_path), normal(2, 5, 3))
    signature = ry.infer(module)
    assert signature.result.shape == (*signature.params[0].shape[:2], 4)
    assert "concatenate" not in str(module)
