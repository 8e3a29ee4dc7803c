"""ONNX files of PyTorch's layers and of a published model; sizes and dtypes."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import relayish as ry
from relayish import Tensor, nn
from tests.formats.exporting.runtimes import assert_gives, operators, runner


@pytest.mark.parametrize(
    "kind, recurrence",
    [("LSTM", "fused"), ("GRU", "fused"), ("RNN", "fused"), ("LSTM", "loop"), ("GRU", "unrolled")],
)
def test_torch_layers_in_each_form_and_back(tmp_path, kind, recurrence):
    torch.manual_seed(0)
    layer = getattr(torch.nn, kind)(4, 6, 2, batch_first=True, bidirectional=True).eval()

    def inputs(steps, batch):
        states = tuple(torch.randn(4, batch, 6) for _ in range(1 + (kind == "LSTM")))
        return torch.randn(batch, steps, 4), states if kind == "LSTM" else states[0]

    ry.save(ry.from_torch(layer, inputs(5, 3)), path := tmp_path / "m.onnx", recurrence)
    found = operators(path)
    wanted = {"fused": (2, 0), "loop": (0, 4), "unrolled": (0, 0)}[recurrence]
    assert (found[kind], found["Loop"] + found["Scan"]) == wanted
    run, again = runner(path), ry.interpret(ry.load(path))
    for args in [inputs(5, 3), *([] if recurrence == "unrolled" else [inputs(1, 1), inputs(9, 2)])]:
        assert_gives(run(*args), layer(*args))
        assert_gives(again(args[0], *(args[1] if kind == "LSTM" else args[1:])), layer(*args))


def test_named_sizes_stay_and_the_file_does_not_grow_with_them(tmp_path, normal):
    steps, batch = ry.dims("steps batch")
    w = {"weight_ih": normal(18, 4), "weight_hh": normal(18, 6)}

    @ry.function
    def model(xs: Tensor[steps, batch, 4]):
        return nn.gru(xs, w)[0]

    ry.save(model, path := tmp_path / "m.onnx", "loop")
    graph = onnx.load(path).graph
    for port, last in ((graph.input[0], 4), (graph.output[0], 6)):
        dims = [d.dim_param or d.dim_value for d in port.type.tensor_type.shape.dim]
        assert dims == ["steps", "batch", last]
    assert_gives(runner(path)(xs := normal(0, 2, 4)), model(xs))


def test_float64_stays_float64(tmp_path):
    w = np.random.default_rng(0).standard_normal((24, 10)) / 2
    layer = {"weight_ih": w[:, :4], "weight_hh": w[:, 4:]}

    @ry.function
    def model(xs: Tensor[None, 2, 4, ry.float64], layer):
        return nn.lstm(xs, layer)[0]

    bound, xs = ry.Module(model, {"layer": layer}), np.linspace(-1, 1, 24).reshape(3, 2, 4)
    with pytest.warns(UserWarning, match="Loop, because .* only in float32"):
        ry.save(bound, path := tmp_path / "m.onnx")
    assert_gives(runner(path)(xs), ry.interpret(bound)(xs), 1e-12)
    with pytest.raises(ry.Error, match="float64"):
        ry.save(bound, tmp_path / "m.tflite")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("extension", [".onnx", ".tflite"])
def test_a_published_model_keeps_its_names_and_numbers(assets, tmp_path, normal, extension):
    source = assets / "models" / "dtln" / "model_1.onnx"
    ry.save(ry.load(source), path := tmp_path / f"m{extension}")
    args = np.abs(normal(1, 1, 257)), normal(1, 2, 128, 2) / 4
    session = onnxruntime.InferenceSession(source)
    feed = {port.name: x for port, x in zip(session.get_inputs(), args, strict=True)}
    assert_gives(runner(path)(*args), tuple(session.run(None, feed)), 1e-4)
    assert ry.load(path).inputs == tuple(feed)
