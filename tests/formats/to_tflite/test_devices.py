"""Ordinary networks in onert and tflite-micro: torch's values, or else a warning by name."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import relayish as ry
from relayish import Tensor, ops
from tests.formats.exporting import devices
from tests.formats.exporting.runtimes import flatbuffer, on_device, operator_name
from tests.formats.from_torch.checks import Forward, seeded


def updated(self, x):
    x = x.clone()
    x[0, 1] = x[0, 2] * 2
    return x


def layer(module, then=lambda y: y):
    return Forward(lambda self, x: then(self.layer(x)), layer=module)


ROWS, IMAGES = torch.randn(1, 5, 4), torch.randn(1, 4, 7, 7)
NETWORKS = {
    "dense": (layer(nn.Linear(4, 5), lambda y: y.mean(1)), ROWS),
    "dense of a vector": (nn.Linear(4, 5), ROWS[0, 0]),
    "grouped": (nn.Conv2d(4, 6, 3, groups=2), IMAGES),
    "depthwise": (nn.Conv2d(4, 8, 3, groups=4, padding=1), IMAGES),
    "transposed": (nn.ConvTranspose2d(4, 3, 3, stride=2), IMAGES),
    "pooled": (nn.Sequential(nn.MaxPool2d(2), nn.AvgPool2d(2), nn.Flatten(), nn.LogSoftmax(1)),
               IMAGES),
    "reflected": (nn.ReflectionPad2d(2), IMAGES),
    "embedding": (nn.Embedding(9, 4), torch.tensor([[1, 8, 3]])),
    "update": (Forward(updated), ROWS),
    "lstm": (layer(nn.LSTM(4, 6, batch_first=True), lambda y: y[0].tanh()[:, -1]), ROWS),
    "gru": (layer(nn.GRU(4, 6, batch_first=True), lambda y: y[0]), ROWS),
    "rnn": (layer(nn.RNN(4, 6, batch_first=True), lambda y: y[0]), ROWS),
    "attention": (nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True), ROWS),
    "cumsum": (Forward(lambda self, x: x.cumsum(1)), ROWS),
    "topk": (Forward(lambda self, x: x.topk(2)[0]), ROWS),
    "masked": (Forward(lambda self, x: F.pad(x.masked_fill(x >= 0, 1.0), (1, 1), value=2.0)), ROWS),
    "waves": (Forward(lambda self, x: x.sin() * x.cos() + x.floor() + x.round() + x.amin(1)), ROWS),
}  # fmt: skip
WARNED = {
    "onert": {"lstm", "gru", "rnn", "cumsum", "topk"},
    "tflite-micro": {"gru", "rnn", "topk", "embedding"},
}


@pytest.mark.parametrize("runtime", devices.PACKAGES)
@pytest.mark.parametrize("name", NETWORKS)
def test_it_runs_there_or_says_so(name, runtime, tmp_path):
    pytest.importorskip(devices.PACKAGES[runtime], reason="it has no build for this platform")
    module, x = NETWORKS[name]
    model = ry.from_torch(seeded(module), (x,))
    said = on_device(runtime, model, tmp_path / "m", (x.numpy(),), expected=module(x))
    assert bool(said) == (name in WARNED[runtime]), said


def test_saving_warns_by_name(tmp_path):
    with pytest.warns(match="onert does not run CUMSUM"):
        ry.save(ry.from_torch(NETWORKS["cumsum"][0], (ROWS,)), tmp_path / "m.circle")


def test_operators_have_tensorflow_s_versions(tmp_path, normal):
    weight = normal(4, 2, 1, 1)

    @ry.function
    def model(x: Tensor[1, 4, 3, 3], n: Tensor[2, 2, 2, 2, 2, 2, ry.int64]):
        return ops.conv(x, weight, groups=2), (n * n).T

    ry.save(model, tmp_path / "m.tflite")
    file = flatbuffer(tmp_path / "m.tflite")
    operators = file.subgraphs[0].operators
    found = {operator_name(file, x): file.operatorCodes[x.opcodeIndex].version for x in operators}
    assert found == {"CONV_2D": 6, "MUL": 5, "TRANSPOSE": 6}
