"""Files that TensorFlow's converter wrote."""

import os

import numpy as np
import pytest

import relayish as ry
from relayish.formats.flatbuffer import packed, schema
from tests.compare import assert_same
from tests.formats.from_tflite.writing import agrees, litert, normal
from tests.passes.forms.checks import composites, loops, own_lets

LAST = {"return_sequences": False}
LAYERS = {
    "bilstm_last": [LAST | {"reverse": True}, LAST],
    "bilstm_seq": [{"reverse": True}, {}],
    "gru_dynT": [{}],
    "gru_last": [LAST],
    "gru_reset_before": [LAST | {"reset_after": False}],
    "gru_seq": [{}],
    "gru_zero_bias": [LAST | {"b_ih": None, "b_hh": None}],
    "lstm_cellclip": [{}],
    "lstm_seq": [{}],
    "lstm_state": [{}],
}
CASES = [f"{version}_{name}" for version in ("k2", "k3") for name in LAYERS]
COMPILED = CASES if os.environ.get("RELAYISH_THOROUGH") else ["k3_gru_dynT", "k3_lstm_cellclip"]


def case(assets, name):
    """The module, its input, and the outputs in signature order."""
    arrays = np.load(assets / "keras_cases" / f"{name}.npz")
    # Only in this case does the converter change the model: it clips the cell.
    prefix = "litert" if name == "k2_lstm_cellclip" else "y"
    ys = tuple(arrays[key] for key in sorted(arrays) if key.startswith(prefix))
    module = ry.load(assets / "keras_cases" / f"{name}.tflite")
    return module, arrays["x"], ys if ys[1:] else ys[0]


def assert_within(actual, expected):
    pairs = zip(*(ys if isinstance(ys, tuple) else [ys] for ys in (actual, expected)), strict=True)
    for a, e in pairs:
        np.testing.assert_allclose(a, e, rtol=0, atol=1e-5, strict=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", LAYERS)
def test_both_forms_of_a_model_give_its_numbers_and_one_composite(assets, name):
    found = []
    for version in ("k2", "k3"):
        module, x, expected = case(assets, f"{version}_{name}")
        fused = ry.recognise(module)
        assert_within(ry.interpret(module)(x), expected)
        assert_within(ry.interpret(fused)(x), expected)
        assert not loops(fused) and len(own_lets(fused)) <= 6
        found.append([dict(attrs, cell_clip=None) for attrs in composites(fused)])
    assert found[0] == found[1]
    plain = {"time_major": False, "reverse": False, "return_sequences": True}
    for attrs, wanted in zip(found[0], LAYERS[name], strict=True):
        assert attrs["composite"] in name and attrs.items() >= (plain | wanted).items()


@pytest.mark.parametrize("name", COMPILED)
def test_a_case_compiled(assets, name):
    module, x, expected = case(assets, name)
    assert_within(ry.compile(module)(x), expected)


@pytest.mark.parametrize("steps", [1, 7, 1000])
def test_an_open_length(assets, steps):
    path, xs = assets / "keras_cases" / "k3_gru_dynT.tflite", normal(1, steps, 3)
    assert_same(ry.interpret(ry.recognise(agrees(path, xs)))(xs), litert(path, xs))


@pytest.mark.parametrize("name", ["k2_bilstm_last", "k3_gru_dynT", "k3_lstm_state"])
def test_a_loaded_model_survives_a_save(assets, tmp_path, name):
    module, x, expected = case(assets, name)
    ry.save(module, tmp_path / "m.rly")
    assert_within(ry.interpret(ry.load(tmp_path / "m.rly"))(x), expected)


@pytest.mark.parametrize("run", [ry.interpret, ry.compile])
def test_mnist_lstm_reads_all_ten_digits(assets, run):
    folder = assets / "models" / "mnist_lstm"
    model, arrays = run(ry.load(folder / "trained_lstm.tflite")), np.load(folder / "expected.npz")
    probs = np.concatenate([model(image.reshape(1, 28, 28)) for image in arrays["images"]])
    assert probs.argmax(1).tolist() == list(range(10))
    assert_within(probs, arrays["probs"].reshape(10, 10))


@pytest.mark.parametrize(
    "name", ["dtln_int8", "micro_speech_lstm", "mnist_lstm", "microwakeword", "mlperf_kws"]
)
def test_a_fully_integer_model_gives_the_bits_of_the_reference_kernels(assets, tmp_path, name):
    paths = sorted((assets / "models" / name).glob("*.tflite"))
    ry.save(ry.load(paths[-1]), tmp_path / "m.rly")
    module, rng = ry.load(tmp_path / "m.rly"), np.random.default_rng(0)
    assert any(weight.dtype == np.int8 for weight in module.weights.values())
    graph = schema("ModelT").InitFromPackedBuf(paths[-1].read_bytes(), 0).subgraphs[0]
    shape, compiled = graph.tensors[graph.inputs[0]].shape, ry.compile(module)
    for run, spread in ((ry.interpret(module), 30), *((compiled, n) for n in (3, 10, 30, 80))):
        x = rng.normal(0, spread, shape).clip(-128, 127).astype(np.int8)
        expected = litert(paths[-1], x, kernels="BUILTIN_REF")
        np.testing.assert_array_equal(run(x), expected, strict=True)


@pytest.mark.parametrize(("number", "width"), [(1, 257), (2, 512)])
def test_dtln(assets, number, width):
    path = assets / "models" / "dtln" / f"model_{number}.tflite"
    args = np.abs(normal(1, 1, width)) / 8, normal(1, 2, 128, 2) / 4
    agrees(path, *args)
    if number == 2 or os.environ.get("RELAYISH_THOROUGH"):
        agrees(path, *args, run=ry.compile)


def test_dtln_with_int8_weights_is_the_float_model_of_those_weights(assets, tmp_path):
    path = assets / "models" / "dtln" / "model_quant_1.tflite"
    model = schema("ModelT").InitFromPackedBuf(path.read_bytes(), 0)
    for tensor in model.subgraphs[0].tensors:
        if tensor.type == schema("TensorType").INT8:
            buffer = model.buffers[tensor.buffer]
            buffer.data = (buffer.data.view(np.int8) * tensor.quantization.scale).view(np.uint8)
            tensor.type, tensor.quantization = 0, None
    (floats := tmp_path / "floats.tflite").write_bytes(packed(model, ".tflite"))
    args = np.abs(normal(1, 1, 257)), normal(1, 2, 128, 2)
    with pytest.warns(UserWarning, match="integer weights"):
        assert_same(ry.interpret(ry.load(path))(*args), litert(floats, *args))
