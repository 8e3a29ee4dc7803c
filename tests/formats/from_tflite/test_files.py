"""Signatures, stored weights, refusals and damage."""

import warnings

import numpy as np
import pytest

import relayish as ry
from relayish.formats.flatbuffer import packed
from tests.compare import assert_same
from tests.formats.from_tflite.writing import SIGN_BIT, Graph, litert, normal, table

X, W = normal(2, 3), normal(4, 3)


def dense(weight=lambda g: W):
    g = Graph()
    x = g.input((2, 3), name="x")
    return g.returns(g.op("FULLY_CONNECTED", x, weight(g), None, options="FullyConnected"))


def signature(key, inputs, outputs, graph=0):
    def maps(named):
        return [table("TensorMap", name=name, tensorIndex=at) for name, at in named.items()]

    sides = {"inputs": maps(inputs), "outputs": maps(outputs)}
    return table("SignatureDef", signatureKey=key, subgraphIndex=graph, **sides)


def test_the_first_signature_names_and_orders_inputs_and_outputs(tmp_path):
    other = Graph()
    other.returns(other.op("EXP", other.input()))
    g = Graph(other)
    b, a = g.input((3,)), g.input((3,))
    g.returns(low := g.op("MINIMUM", a, b), gap := g.op("SUB", a, b, options="Sub"))
    g.model.signatureDefs = [
        signature("first", {"a/b:0": a, "größe": b}, {"gap": gap, "low": low}, 1),
        signature("second", {"x": 0}, {"y": 1}),
    ]
    with pytest.warns(UserWarning, match="`first` is loaded, and not `second`"):
        run = ry.interpret(ry.load(g.save(tmp_path)))
    expected = X[0] - X[1], np.minimum(*X)
    assert_same(run(*X), expected)
    assert_same(run(**{"größe": X[1], "a/b:0": X[0]}), expected)


def test_a_wrong_declared_shape_loses_with_a_notice(tmp_path):
    g = dense()
    g.table.tensors[g.table.outputs[0]].shape = [2, 5]
    with pytest.warns(UserWarning, match=r"declares the shape \[2, 5\]"):
        assert ry.infer(ry.load(g.save(tmp_path))).result.shape == (2, 4)


def test_a_size_that_the_file_fixes_is_a_located_error(tmp_path):
    with pytest.raises(ry.Error, match="input `x`"):
        ry.interpret(ry.load(dense().save(tmp_path)))(normal(5, 3))


def quantized(g, values, dtype, scale, zero=0, data=None):
    scale = np.ravel(scale).astype(np.float32)
    numbers = table("QuantizationParameters", scale=scale, zeroPoint=np.full(scale.size, zero))
    data = values.astype(dtype) if data is None else data
    return g.tensor(values.shape, dtype, data, quantization=numbers)


STEPS, SCALES = np.arange(12).reshape(4, 3) - 6, np.float32([[0.1], [0.2], [0.3], [0.4]])
NIBBLES = (STEPS.ravel()[::2] & 15 | STEPS.ravel()[1::2] << 4).astype(np.uint8)
STORED = {
    "float16": (lambda g: g.operand(W.astype(np.float16)), W.astype(np.float16)),
    "int8": (lambda g: quantized(g, STEPS, "int8", SCALES), STEPS * SCALES),
    "uint8": (lambda g: quantized(g, STEPS + 130, "uint8", 0.5, 128), (STEPS + 2) * 0.5),
    "int4": (lambda g: quantized(g, STEPS, "int4", 0.25, data=NIBBLES), STEPS * 0.25),
}


@pytest.mark.parametrize("dtype", STORED)
@pytest.mark.filterwarnings("error")
def test_weights_stay_as_narrow_as_they_are_stored(tmp_path, dtype):
    stored, weight = STORED[dtype]
    path = dense(lambda g: g.op("DEQUANTIZE", stored(g))).save(tmp_path)
    result = ry.interpret(module := ry.load(path))(X)
    assert dtype.replace("4", "8") in {str(array.dtype) for array in module.weights.values()}
    assert_same(result, X @ weight.astype(np.float32).T)
    assert_same(result, litert(path, X))


def test_a_quantized_embedding_is_only_weights(tmp_path):
    g, tokens = Graph(), np.int32([3, 0])
    rows = quantized(g, STEPS[:2], "int8", 0.5)
    g.table.tensors[rows].buffer = 0
    weight = quantized(g, STEPS, "int8", 0.5)
    g.op("GATHER", weight, g.input((2,), "int32"), options="Gather", gives=rows)
    path = g.returns(g.op("DEQUANTIZE", rows)).save(tmp_path)
    assert_same(ry.interpret(ry.load(path))(tokens), litert(path, tokens))


def test_weights_that_follow_the_flatbuffer(tmp_path):
    g, path = dense(), tmp_path / "model.tflite"
    g.model.buffers[1] = table("Buffer", offset=1024, size=W.nbytes)
    path.write_bytes(packed(g.model, ".tflite").ljust(1024, b"\0") + W.tobytes())
    assert_same(ry.interpret(ry.load(path))(X), X @ W.T)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ry.Error, match="buffer 1 lies past its end"):
        ry.load(path)


def test_all_that_is_unsupported_is_named_at_once(tmp_path):
    g = Graph()
    inner, unused = Graph(g), Graph(g)
    inner.returns(inner.op("FlexTensorListStack", inner.input()))
    unused.returns(unused.op("Unreached", unused.input()))
    x = g.op("MyOp", g.op("UNIQUE", g.input(dtype="string")))
    x = g.op("ADD", x, x, options="Add", fusedActivationFunction=SIGN_BIT)
    x = g.op("QUANTIZE", x, gives=quantized(g, STEPS, "int8", SCALES))
    g.table.tensors[x].buffer = 0
    calls = {"thenSubgraphIndex": 1, "elseSubgraphIndex": 1}
    g.returns(g.op("IF", g.input((), "bool"), x, options="If", **calls))
    with pytest.raises(ry.Error) as caught:
        ry.load(g.save(tmp_path))
    (found,) = caught.value.diagnostics
    names = "`MyOp`", "`FlexTensorListStack`", "UNIQUE", "SIGN_BIT", "string", "each channel"
    assert all(name in found.message for name in names) and "Unreached" not in found.message
    assert "operator 0 of subgraph 1" in str(caught.value)


def calls_itself(g):
    g.op("WHILE", options="While", gives=[])


DAMAGE = {
    "refers to tensor 99": lambda g: g.table.operators[0].inputs.append(99),
    "refers to operator code 0": lambda g: g.model.operatorCodes.clear(),
    "refers to buffer 1": lambda g: g.model.buffers.pop(),
    "refers to subgraph 0": lambda g: g.model.subgraphs.clear(),
    "no outputs": lambda g: g.returns(),
    "needs 60 bytes, but has 48": lambda g: setattr(g.table.tensors[-1], "shape", [5, 3]),
    "nothing has written it": lambda g: g.table.operators.clear(),
    "lacks its operand 1": lambda g: setattr(g.table.operators[0], "inputs", [0]),
    "names no subgraph": lambda g: g.op("WHILE", gives=[]),
    "calls itself": calls_itself,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(tmp_path, cause):
    g = dense()
    DAMAGE[cause](g)
    with pytest.raises(ry.Error, match=cause):
        ry.load(g.save(tmp_path))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [(b"", "empty"), (b"some text", "does not start as"), (b"PK\3\4" * 9, "zip archive")],
)
def test_a_file_of_another_kind(tmp_path, contents, cause):
    (path := tmp_path / "model.tflite").write_bytes(contents)
    with pytest.raises(ry.Error, match=cause):
        ry.load(path)


@pytest.mark.parametrize("name", ["k2_lstm_seq", "k3_gru_dynT"])
def test_a_cut_file_is_refused_and_a_changed_one_loads_or_is_refused(assets, tmp_path, name):
    whole, path = (assets / "keras_cases" / f"{name}.tflite").read_bytes(), tmp_path / "m.tflite"
    for length in range(1, len(whole) - 4, len(whole) // 25):
        path.write_bytes(whole[:length])
        with pytest.raises(ry.Error, match="cannot read"):
            ry.load(path)
    rng, refused = np.random.default_rng(0), 0
    for _ in range(30):
        changed = np.frombuffer(whole, np.uint8).copy()
        changed[rng.integers(8, len(whole))] = rng.integers(256)
        path.write_bytes(changed.tobytes())
        try:
            with warnings.catch_warnings(action="ignore"):
                ry.load(path)
        except ry.Error:
            refused += 1
    assert 0 < refused < 30
