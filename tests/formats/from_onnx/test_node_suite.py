"""ONNX's own node tests: all whose operators have a converter and whose dtypes relayish has."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import relayish as ry
from relayish.formats.from_onnx import model  # noqa: F401  (registers the converters)
from relayish.formats.from_onnx.file import HELD
from relayish.formats.from_onnx.node import CONVERTERS
from relayish.formats.from_onnx.structure import graphs
from tests.conftest import ROOT
from tests.formats.from_onnx.models import THOROUGH

NAMES = """Add And ArgMax BatchNormalization Cast Concat Constant ConstantOfShape Conv ConvTranspose
    Div Equal Expand GRU Gather Gemm Identity If LSTM Less LogSoftmax Loop MatMul MaxPool Mul Neg
    Not PRelu Pad Pow RNN Range ReduceMean Relu Reshape Scan ScatterElements ScatterND Shape
    Sigmoid Size Slice Softmax Split Sqrt Squeeze Sub Tanh TopK Transpose Unsqueeze Where"""
CORE = set(NAMES.split())
FAILING = {
    r"(logsoftmax_small_log_probability|sce_small_loss)_(?!b?float16).*": (
        "wants 3e-8 where log(1 + x) is 0"
    ),
    r"resize_.*(cubic|tf_crop|antialias|not_larger|not_smaller).*": "is a refused form of Resize",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts the overhang of a window, which onnxruntime does not"
    ),
    r"training_dropout(_default)?(_mask)?|bernoulli.*": "is random",
    r"if_opt|optional_has_element_empty_optional_input": "has an optional with no value",
    r"loop16_seq_none": "has a sequence with items of two ranks",
}


def element_type(value):
    type_ = value.type
    while not type_.HasField("tensor_type"):
        type_ = getattr(type_, type_.WhichOneof("value")).elem_type
    return type_.tensor_type.elem_type


def operators(case):
    return {node.op_type for _, graph in graphs(case.model.graph) for node in graph.node}


@pytest.fixture(scope="module")
def cases():
    state = np.random.get_state()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = load_model_tests(kind="node")
    np.random.set_state(state)
    return [
        case
        for case in found
        if operators(case) <= CONVERTERS.keys()
        and all(
            element_type(v) in HELD for v in (*case.model.graph.input, *case.model.graph.output)
        )
        # The expanded forms only repeat the simple operators.
        and (THOROUGH or "_expanded" not in case.name)
    ]


def plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def compare(actual, expected, case):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            compare(*pair, case)
    elif plain(expected).dtype.name == "bfloat16":
        # ONNX's own runner allows this, since the case's tolerance is less than one step.
        assert actual.dtype == plain(expected).dtype
        wide = (x.astype(np.float32) for x in (actual, plain(expected)))
        np.testing.assert_allclose(*wide, 2**-6, case.atol, strict=True)
    else:
        np.testing.assert_allclose(actual, plain(expected), case.rtol, case.atol, strict=True)


def failure(case, load, runner):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run = runner(load(case.model))
        for inputs, outputs in case.data_sets:
            results = run(*map(plain, inputs))
            compare(results if len(outputs) > 1 else [results], list(outputs), case)
    except (ry.Error, AssertionError) as cause:
        return str(cause)
    return None


def is_listed(case):
    return any(re.fullmatch(f"test_({pattern})", case.name) for pattern in FAILING)


def test_all_pass_but_those_listed(cases, load):
    failures = {case.name: failure(case, load, ry.interpret) for case in cases}
    surprises = {c.name: failures[c.name] for c in cases if bool(failures[c.name]) != is_listed(c)}
    assert not surprises
    core = [case for case in cases if operators(case) <= CORE]
    assert len(core) >= 315
    assert sum(not failures[case.name] for case in core) >= 0.95 * len(core)


def test_the_manual_lists_every_operator():
    manual = (ROOT / "docs/onnx.md").read_text().split("## Operators")[1].split("\n\n")[1]
    listed = [name for row in manual.splitlines()[2:] for name in row.split("|")[2].split()]
    assert sorted(listed) == sorted(CONVERTERS)


def test_natively(cases, load):
    """Sizes that come from data are what the native code of an import has of its own."""
    some = {"test_reshape_negative_dim", "test_slice_neg_steps", "test_loop11"}
    some |= {"test_qlinearconv", "test_dynamicquantizelinear", "test_cast_FLOAT_to_FLOAT16"}
    chosen = [c for c in cases if not is_listed(c) and (THOROUGH or c.name in some)]
    assert len(chosen) >= len(some)
    assert not {c.name: why for c in chosen if (why := failure(c, load, ry.compile))}
