"""Circle files. No runtime here has the GRU, so it is read back and computed as ONE defines it."""

import warnings

import numpy as np
import pytest
import torch

import relayish as ry
from tests.formats.exporting.runtimes import assert_gives, flatbuffer, operator_name, operators


def as_ones_kernel(path, xs):
    """Run the file's GRUs in turn: x meets operand 1, h operand 3, and the gates are z, r, n."""
    model = flatbuffer(path)
    (graph,) = model.subgraphs

    def constant(index):
        tensor = graph.tensors[index]
        return model.buffers[tensor.buffer].data.view(np.float32).reshape(tensor.shape)

    for gru in (x for x in graph.operators if operator_name(model, x) == "GRU"):
        assert list(graph.tensors[gru.inputs[0]].shape) == list(xs.shape)
        w, w_bias, u, u_bias, h = (0 if k < 0 else constant(k) for k in gru.inputs[1:])
        ys = []
        for x in xs:
            given, carried = np.split(x @ w.T + w_bias, 3, 1), np.split(h @ u.T + u_bias, 3, 1)
            z, r = (1 / (1 + np.exp(-given[k] - carried[k])) for k in range(2))
            ys.append(h := z * h + (1 - z) * np.tanh(given[2] + r * carried[2]))
        options = gru.builtinOptions
        assert (options.timeMajor, options.fusedActivationFunction) == (True, 4)
        xs = np.stack(ys if options.returnSequences else ys[-1:])
        assert list(graph.tensors[gru.outputs[0]].shape) == list(xs.shape)
    return xs


def saved(model, path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ry.save(model, path)
    assert path.read_bytes()[4:8] == b"CIR0"
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("version", ["k2", "k3"])
@pytest.mark.parametrize("case", ["last", "seq", "zero_bias"])
def test_a_keras_while_becomes_one_gru(assets, tmp_path, normal, version, case):
    source = ry.load(assets / "keras_cases" / f"{version}_gru_{case}.tflite")
    told = saved(source, path := tmp_path / "m.circle")
    assert (operators(path)["GRU"], operators(path)["WHILE"]) == (1, 0)
    x = normal(*(size.value for size in ry.infer(source).params[0].shape))
    expected = ry.interpret(source)(x)
    ys = as_ones_kernel(path, x.swapaxes(0, 1))
    assert_gives([ys.swapaxes(0, 1) if expected.ndim == 3 else ys[0]], expected)
    assert_gives([ry.interpret(ry.load(path))(x)], expected)
    assert ("not the sequence" in told, "not a batch" in told) == (expected.ndim == 3, len(x) > 1)


class Last(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(4, 4, num_layers=2)

    def forward(self, x):
        return self.gru(x)[0][-1]


def test_two_stacked_whiles_with_input_equal_to_hidden(tmp_path):
    net, x = Last(), torch.randn(4, 4, 4)
    ry.save(ry.from_torch(net, (x,)), loops := tmp_path / "m.tflite", "loop")
    assert operators(loops)["WHILE"] == 2
    saved(ry.load(loops), path := tmp_path / "m.circle")
    assert (operators(path)["GRU"], len(flatbuffer(path).subgraphs)) == (2, 1)
    told = saved(ry.from_torch(net, (x,)), path)
    grus = flatbuffer(path).subgraphs[0].operators[:2]
    assert [gru.builtinOptions.returnSequences for gru in grus] == [True, False]
    assert "not a batch of 4" in told
    assert_gives([as_ones_kernel(path, x.numpy())[-1]], net(x))


def test_states_and_both_directions_read_back(tmp_path):
    layer = torch.nn.GRU(4, 6, bidirectional=True, batch_first=True)
    args = torch.randn(3, 5, 4), torch.randn(2, 3, 6)
    saved(ry.from_torch(layer, args), path := tmp_path / "m.circle")
    assert operators(path)["GRU"] == 2
    assert_gives(ry.interpret(ry.load(path))(*args), layer(*args))


def test_a_reset_before_the_product_stays_a_while(assets, tmp_path):
    source = ry.load(assets / "keras_cases" / "k3_gru_reset_before.tflite")
    assert "reset gate after" in saved(source, path := tmp_path / "m.circle")
    assert (operators(path)["GRU"], operators(path)["WHILE"]) == (0, 1)


@pytest.mark.parametrize("case", ["k3_gru_last.tflite", "k3_bilstm_seq.keras"])
def test_loops_run_in_ones_runtime(assets, tmp_path, normal, case):
    infer = pytest.importorskip("onert.infer", reason="onert has no build for this platform")
    source = ry.load(assets / "keras_cases" / case)
    ry.save(source, path := tmp_path / "m.circle", "loop")
    x = normal(*(size.value for size in ry.infer(source).params[0].shape))
    assert_gives(infer.session(str(path), "cpu").infer([x]), ry.interpret(source)(x))
