"""Modules in half precision, and dynamically quantized ones."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization

import relayish as ry

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(50, 32), nn.Conv1d(32, 32, 3, padding=1)
        self.lstm = nn.LSTM(32, 24, 2, batch_first=True, bidirectional=True)
        self.gru, self.norm = nn.GRU(48, 32, batch_first=True), nn.LayerNorm(32)
        self.cells = nn.ModuleList(kind(32, 32) for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell))
        self.head = nn.Linear(32, 40, bias=False)

    def forward(self, tokens):
        x = self.conv(self.table(tokens).mT).mT
        ys = self.norm(self.gru(self.lstm(x)[0])[0])
        last = self.cells[2](self.cells[1](self.cells[0](ys[:, -1])[0]))
        return {"tags": self.head(ys), "count": tokens.sum(), "last": last}


def tokens(*shape):
    return torch.randint(50, shape, generator=torch.Generator().manual_seed(len(shape)))


def error_of(got, exact):
    return np.sqrt(np.mean((torch.as_tensor(got).double() - exact.double()).numpy(force=True) ** 2))


def matrix_dtypes(module):
    return {str(x.dtype) for x in module.weights.values() if x.ndim > 1 and min(x.shape) > 1}


@pytest.mark.parametrize("run", [ry.interpret, ry.compile])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_no_further_from_exact_than_torch(dtype, run):
    half = Tagger().eval().to(getattr(torch, dtype))
    module, x = ry.from_torch(half, tokens(1, 4)), tokens(3, 9)
    got, theirs, exact = run(module)(x), half(x), copy.deepcopy(half).double()(x)
    assert matrix_dtypes(module) == {dtype} and got.count == x.sum()
    for name in ("tags", "last"):
        assert got[name].dtype == dtype.replace("bfloat16", "float32")
        assert error_of(got[name], exact[name]) <= error_of(theirs[name], exact[name])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_inputs_and_attention(dtype):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval().to(dtype)
    x = torch.randn(2, 6, 32).to(dtype)
    got, exact = ry.interpret(ry.from_torch(layer, x))(x), copy.deepcopy(layer).double()(x.double())
    assert error_of(got, exact) <= error_of(layer(x), exact)


class Casts(nn.Module):
    def forward(self, x):
        return x.half().float(), x.to(torch.bfloat16).float()


def test_a_cast_rounds():
    x = torch.tensor([1e-7, 0.1, -1 / 3, 2049, 70000])
    np.testing.assert_array_equal(ry.compile(ry.from_torch(Casts(), x))(x), Casts()(x))


CONFIGS = {
    "one_scale": (quantization.default_dynamic_qconfig, "int8"),
    "each_channel": (quantization.per_channel_dynamic_qconfig, "int8"),
    "float16": (quantization.float16_dynamic_qconfig, "float16"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_dynamic_quantization(name):
    (config, dtype), net, x = CONFIGS[name], Tagger().eval(), tokens(3, 9)
    kinds = [nn.Linear, nn.LSTM, nn.GRU, *map(type, net.cells[: 3 * (dtype == "int8")])]
    configs = dict.fromkeys(kinds, config)
    configs[nn.Embedding] = quantization.float_qparams_weight_only_qconfig
    small = quantization.quantize_dynamic(net, configs)
    before = list(small.modules())
    module = ry.from_torch(small, tokens(1, 4))
    assert list(small.modules()) == before
    stored = module.weights
    assert stored["head.weight"].dtype == dtype and stored["table.weight"].dtype == np.uint8
    assert matrix_dtypes(module) == {dtype, "uint8", "float32"}
    compiled = ry.compile(module)
    got, theirs, exact = compiled(x), small(x), net(x)
    assert compiled.explain(x).count("as integers") >= 9 * (dtype == "int8")
    for name in ("tags", "last"):
        assert error_of(got[name], exact[name]) <= 1.05 * error_of(theirs[name], exact[name])


def test_a_quantized_layer_alone_and_one_with_a_relu():
    fused = quantization.fuse_modules(nn.Sequential(nn.Linear(8, 6), nn.ReLU()).eval(), ["0", "1"])
    small, x = quantization.quantize_dynamic(fused, {type(fused[0])}), torch.randn(4, 8)
    np.testing.assert_allclose(ry.interpret(ry.from_torch(small[0], x))(x), small(x), atol=0.03)


def test_a_quantized_bag():
    config = {"0": quantization.float_qparams_weight_only_qconfig}
    small = quantization.quantize_dynamic(nn.Sequential(nn.EmbeddingBag(50, 8, mode="sum")), config)
    args = tokens(7), torch.tensor([0, 2, 3])
    got = ry.interpret(ry.from_torch(small[0], args))(*args)
    np.testing.assert_allclose(got, small[0](*args), atol=1e-5)


def test_static_quantization_is_refused_by_name():
    net = nn.Sequential(nn.Linear(3, 3), torch.ao.nn.quantized.Quantize(0.1, 0, torch.quint8))
    with pytest.raises(ry.Error, match="`1` is a quantized Quantize"):
        ry.from_torch(net, torch.ones(3))
