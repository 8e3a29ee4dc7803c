"""Each function is imported with one shape, and must match torch on that and on two others."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import relayish as ry
from tests.formats.from_torch.checks import THOROUGH, Forward, agree

UNARY = (
    "abs ceil cos cosh erf erfc exp exp2 expm1 floor frac isfinite isinf isnan neg relu round "
    "sigmoid sign sin sinh square tanh trunc logical_not nan_to_num"
)
POSITIVE = "log log1p log2 log10 reciprocal rsqrt sqrt"
ACTIVATIONS = (
    "celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 "
    "selu silu softplus softshrink softsign tanhshrink normalize"
)


def ids(x):
    return (x * 2).abs().long() % 3


def written(x):
    y = torch.zeros_like(x)
    y[:, 0] = x[:, -1]
    y[..., 1::2] = x[..., ::2].sin()
    y[0, :, :2] += 1
    y[y > 0.9] = 7
    y[:, 1].mul_(2).add_(x[:, 0])
    return y


def aliased(x):
    y = x.clone()
    row, whole = y[0], y.transpose(0, 1)
    y += 1
    row.relu_()
    y.unsqueeze_(0)
    y[0, -1, 0].copy_(x[0, 0])
    return y, row, whole, y.data


def constant_written(x):
    table = torch.ones(2, 6)
    before, view = x[0, 0] * table, table[1]
    table[0] = 3
    view.copy_(x[0, 0])
    return before, table, torch.add(x[0, 0], 1, out=table[0]), table.sum(0)


FUNCTIONS = [
    lambda x: [getattr(torch, name)(x) for name in UNARY.split()],
    lambda x: [getattr(x.abs() + 0.1, name)() for name in POSITIVE.split()],
    lambda x: [getattr(F, name)(x * 3) for name in ACTIVATIONS.split()],
    lambda x: (F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), F.elu(x * 1, 0.3, True)),
    lambda x: (F.threshold(x, 0.1, 5), x.sigmoid().logit(1e-2), x.clamp(-1, 1).tan()),
    lambda x: (1 - x, 2 / (x * x + 1), 2**x, x**2, x**3, x.abs() ** 1.7, -x, abs(x), x % 0.7),
    lambda x: (x // 0.3, x.fmod(0.7), torch.add(x, x[0], alpha=2), x.sub(1, alpha=3), 5 % x),
    lambda x: (ids(x) / 2, ids(x) * 0.5, ids(x) + x, (x > 0) * x, (x > 0) + (x > 1), ids(x).exp()),
    lambda x: (torch.div(ids(x) - 1, 2, rounding_mode="trunc"), (ids(x) - 1) // 2, ids(x) > 0.5),
    lambda x: (x.double() * x, x.int() + 1, x.to(torch.int64), x.bool(), x.type_as(ids(x))),
    lambda x: ((x > 0) & ~(x > 1) | (x < -1), (x > 0) ^ (x <= 1), (x > 0) > (x > 1), x != x[0]),
    lambda x: (torch.where(x > 0, x, 0.5), x.where(x > 0, -x), torch.where(x > 0, 1, 2)),
    lambda x: (x.masked_fill(x[:, :, :1] > 0, -math.inf), x.clamp(max=x[0]), x.clamp_min(0)),
    lambda x: (x.lerp(x[0], 0.3), x.addcmul(x, x, value=2), torch.logaddexp(x, x[0])),
    lambda x: (x.sum(), x.mean((0, 2)), x.prod(-1, True), x.amax(1), (x > 0).sum(axis=1)),
    lambda x: (x.max(), x.min(1), torch.max(x, x[0]), x.argmax(), x.argmin(-1, keepdim=True)),
    lambda x: (x.var(-1), x.std(), x.var(1, unbiased=False), torch.std_mean(x, (1, 2))),
    lambda x: (x.norm(), x.norm(1, -1), torch.linalg.norm(x, dim=1), x.norm(math.inf, 0)),
    lambda x: (x.logsumexp(1), x.cumsum(1), (x > 0).any(1), (x > -9).all(), x.count_nonzero()),
    lambda x: (x.softmax(1), F.log_softmax(x, dim=-1), F.softmin(x, 0), x.diff(dim=1)),
    lambda x: (x.sort(1, True), x.argsort(), x.topk(2), x.topk(x.size(1) - 1, 1, False)),
    lambda x: (
        F.cosine_similarity(x, x[:1], -1),
        torch.cdist(x, x + 1),
        F.pairwise_distance(x, -x),
    ),
    lambda x: (x.view(x.size(0), -1), x.reshape(-1, x.shape[-1]), x.flatten(1), x.flatten()),
    lambda x: (x.unflatten(-1, (2, -1)), x.view(*x.shape[:2], 3, x.shape[2] // 3), x.view_as(x)),
    lambda x: (x.permute(2, 0, 1), x.mT, x[0].T, x[0].t(), x.movedim(0, -1), x.flip(1, 2)),
    lambda x: (x.unsqueeze(1).squeeze(1), x.mean(1, True).expand_as(x), x[:, :1].squeeze(dim=1)),
    lambda x: (x[:, :1].expand(-1, x.size(1), -1), x.repeat(2, 1, 1, 2), x.tile((2,))),
    lambda x: (x.repeat_interleave(2, 1), x[0, 0].repeat_interleave(ids(x)[0, 0], 0)),
    lambda x: (torch.cat([x, ids(x), torch.tensor([])], 1), torch.stack((x, x), -1)),
    lambda x: (torch.hstack([x, x]), torch.vstack([x[0, 0], x[0, 1]]), x.roll(1, 1), x.roll(-2)),
    lambda x: (x.chunk(2, -1), x.split(4, dim=2), x.split([1, x.size(1) - 1], 1)),
    lambda x: (x.tensor_split(2, 1), x.narrow(1, 1, 2), x.select(1, -1), x.unfold(1, 2, 2)),
    lambda x: (F.pad(x, (1, 2, -1, 1), value=3), F.pad(x, (2, 1), "reflect")),
    lambda x: (F.pad(x, (0, 0, 0, 6 - x.size(1))), F.pad(x, (1, 1), "replicate")),
    lambda x: (x[-1], x[:, 1:-1], x[..., None, ::2], x[:, : x.size(1) // 2], x[:, [0, 2]]),
    lambda x: (x[torch.arange(len(x)), ids(x)[:, 0, 0]], x[0, :, [1, 2]], x[[0], :, [-1, 2]]),
    lambda x: (x[x > 0], x[x[..., 0] > 0], x.masked_select(x > 1), (x > 1).nonzero()),
    lambda x: (torch.where(x > 1), x[:, x[0, :, 0].argmax()], x[:, : ids(x).max().item()]),
    lambda x: (x.gather(1, ids(x)[:, :2, :4]), x.index_select(2, ids(x)[0, 0])),
    lambda x: (x.scatter(2, ids(x)[..., :1], 9.0), x.scatter_add(1, ids(x), x)),
    lambda x: (x.index_add(2, ids(x)[0, 0], x), x.take_along_dim(ids(x), 1), F.one_hot(ids(x), 4)),
    lambda x: (x @ x.mT, x[0] @ x[0, 0], torch.baddbmm(x[..., :1], x, x.mT, alpha=2)),
    lambda x: (torch.einsum("bti,bsi->bts", x, x), torch.einsum("...i,ji", x, x[0])),
    lambda x: (torch.einsum("bti,bt,bj->jb", x, x[..., 0], x[:, 0]), x[0, 0].outer(x[0, :, 0])),
    lambda x: (x.new_zeros(x.size(0), 2), torch.ones(x.shape[:2]), x.new_full((len(x),), 2)),
    lambda x: (torch.full_like(x, 3), x.new(x.size(0), 2).zero_(), torch.tensor([x.size(1), 2])),
    lambda x: (torch.arange(1, x.size(1), 0.5), torch.linspace(0, 1, x.size(1)), torch.eye(len(x))),
    lambda x: (x.triu(1), torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril()),
    lambda x: (x / x.size(1), x * x.size(1) ** -0.5, x[:, : math.ceil(x.size(1) / 2)], x.numel()),
    lambda x: (F.scaled_dot_product_attention(x, x, x, is_causal=True), x.size(1) > 4),
    lambda x: F.scaled_dot_product_attention(x, x, x, x[:, None, :, 0] > 0.5, scale=0.3),
    lambda x: F.scaled_dot_product_attention(x, x, x, x[0] @ x[0].T),
    lambda x: (F.max_pool1d(x.mT, x.size(1)), F.avg_pool1d(x.mT, x.size(1)), F.max_pool1d(x, 2)),
    lambda x: (F.adaptive_avg_pool1d(x.mT, 3), F.adaptive_max_pool2d(x, (2, 1))),
    lambda x: (F.interpolate(x.mT, scale_factor=2), F.interpolate(x.mT, size=7)),
    lambda x: [F.interpolate(x.mT, 9, mode="linear", align_corners=a) for a in (True, False)],
    lambda x: F.interpolate(x[None], scale_factor=1.5, mode="bilinear"),
    lambda x: nn.utils.rnn.pad_sequence([x[0], x[0, 1:]], True, -1.0),
    lambda x: torch.autograd.Variable(x * 2) + torch.autograd.Variable(torch.zeros(len(x), 1, 1)),
    lambda x: (torch.broadcast_tensors(x, x[:, :1]), torch.tensordot(x, x[0], ([2], [1]))),
    lambda x: [torch.meshgrid(x[0, 0], x[0, :, 0], indexing=way) for way in ("ij", "xy")],
    lambda x: (x.diagonal(1, 1, 2), x.diagonal(-1, 2, 1), x.cumprod(1)),
    lambda x: F.pixel_shuffle(x[:, :4, :, None], 2),
    lambda x: [F.embedding_bag(ids(x)[0], x[0, :3], mode=mode) for mode in ("sum", "max")],
    lambda x: F.embedding_bag(ids(x)[0, 0], x[0, :3], torch.tensor([0, 2, 2])),
    lambda x: (F.mse_loss(x, x.sin()), F.l1_loss(x, -x, reduction="sum")),
    lambda x: F.binary_cross_entropy_with_logits(x, x.sigmoid() / 2, pos_weight=x[0, 0].abs()),
    lambda x: F.cross_entropy(x.mT, ids(x)[..., 0], x[0, 0].abs(), ignore_index=1),
    lambda x: F.nll_loss(x[0], ids(x)[0, :, 0], reduction="none"),
    lambda x: ((x > 0).all(dim=()), x.any([], True), x[:, :1].squeeze(()), x.roll(1, ())),
    lambda x: (x[..., np.uint8([1, 0, 0, 1, 1, 0])], (x > 0).diff(), x.log().sign()),
    lambda x: [F.interpolate(x.mT, scale_factor=n, mode="linear") for n in (1.15, 2.15)],
    lambda x: [F.interpolate(x.repeat(1, 1, 1, n), scale_factor=(1.15, 2.1)) for n in (1, 12)],
    written,
    aliased,
    constant_written,
]


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_a_function(function):
    module = Forward(lambda self, x: function(x))
    agree(module, torch.randn(2, 5, 6), torch.randn(3, 8, 6), torch.randn(1, 4, 6), native=THOROUGH)


@pytest.mark.parametrize(
    ("dtype", "reach", "digits"), [(torch.float32, 9, 2e-5), (torch.float64, 26, 1e-12)]
)
def test_results_keep_their_digits_far_from_one(dtype, reach, digits):
    def forward(self, x):
        small = x * torch.finfo(dtype).tiny ** 0.75
        return x.erfc(), small.hypot(2 * small), (1 / small).hypot(x), (x * 1e6).lerp(small, 1.0)

    x = torch.linspace(-3, reach, 200, dtype=dtype)
    run = ry.interpret(ry.from_torch(Forward(forward), (x[:2],)))
    np.testing.assert_allclose(run(x), torch.stack(forward(None, x)), rtol=digits)


LAYERS = [
    nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2),
    nn.Conv1d(4, 3, 4, padding="same", bias=False),
    nn.Conv1d(4, 3, 3, padding=1, padding_mode="circular"),
    nn.ConvTranspose1d(4, 2, 3, stride=2, padding=1, output_padding=1),
    nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 3, 2)),
    nn.MaxPool1d(3, 2, 1, ceil_mode=True),
    nn.AvgPool1d(3, 2, 1, count_include_pad=False),
    nn.AdaptiveAvgPool1d(1),
    nn.BatchNorm1d(4),
    nn.BatchNorm1d(4, affine=False, track_running_stats=False),
    nn.InstanceNorm1d(4, affine=True),
    nn.GroupNorm(2, 4),
    nn.PReLU(4),
    nn.Sequential(nn.Dropout(0.5), nn.Dropout1d(), nn.AlphaDropout(), nn.Identity(), nn.Flatten()),
    Forward(lambda m, x: m.f(x.mT), f=nn.LayerNorm(4)),
    Forward(lambda m, x: m.f(x.mT), f=nn.RMSNorm(4)),
    Forward(lambda m, x: m.f(x.mT, x.mT), f=nn.Bilinear(4, 4, 3)),
    Forward(lambda m, x: m.f(ids(x)), f=nn.Embedding(3, 5, padding_idx=0)),
    Forward(lambda m, x: m.f(x[0]), f=nn.Conv1d(4, 3, 2)),
    Forward(lambda m, x: m.f(x[:, None]), f=nn.Conv2d(1, 3, (3, 2), (1, 2), (1, 0))),
    Forward(lambda m, x: m.f(x[:, None]), f=nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(2))),
    Forward(lambda m, x: m.f(x[:, None]), f=nn.ConvTranspose2d(1, 2, 2, 2)),
    Forward(lambda m, x: m.f(x.mT, x.mT, x.mT), f=nn.MultiheadAttention(4, 2, batch_first=True)),
    Forward(
        lambda m, x: m.f(x.mT, x.mT[..., :3], x.mT[..., :2], need_weights=False),
        f=nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True, kdim=3, vdim=2),
    ),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layer", LAYERS, ids=lambda m: type(getattr(m, "f", m)).__name__)
def test_a_layer(layer):
    agree(layer, torch.randn(1, 4, 7), torch.randn(3, 4, 10), torch.randn(2, 4, 5), native=THOROUGH)
