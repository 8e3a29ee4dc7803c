"""The networks on images, each against a twin made of torch's modules, in float64."""

import os

import numpy as np
import pytest
import torch
from torch import nn

import relayish as ry
from relayish import workloads
from relayish.ir import types as ty
from tests.workloads.oracles import linear, loaded, tensor

THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))
SMALL = {
    "dqn": {"batch": 2, "image": 45, "channels": 3, "actions": 5},
    "dcgan": {"batch": 2, "input": 5, "channels": 2},
    "mobilenet": {"batch": 2, "image": 37, "channels": 3, "classes": 5},
    "squeezenet": {"batch": 2, "image": 47, "channels": 7, "classes": 5},
    "vgg": {"batch": 2, "image": 67, "channels": 2, "layers": 13, "classes": 5},
    "densenet": {"batch": 2, "image": 61, "channels": 5, "blocks": 1, "classes": 3},
    "inception_v3": {"batch": 2, "image": 79, "channels": 1, "classes": 5},
    "resnet_3d": {"batch": 2, "frames": 5, "image": 19, "channels": 2, "blocks": 2, "classes": 3},
}


def conv(w, groups=1, **options):
    outputs, inputs, *kernel = w.weight.shape
    kind = nn.Conv2d if len(kernel) == 2 else nn.Conv3d
    return loaded(kind(inputs * groups, outputs, kernel, groups=groups, **options), w)


def norm(w, kind=nn.BatchNorm2d):
    return loaded(kind(len(w.weight)), w)


def unit(w, **options):
    kind = nn.BatchNorm2d if w.conv.weight.ndim == 4 else nn.BatchNorm3d
    return nn.Sequential(conv(w.conv, **options), norm(w.norm, kind))


def classified(x, head):
    return linear(head)(x.flatten(2).mean(2)).softmax(1)


def dqn(w, x):
    for weights, stride in zip(w.convs, (4, 2, 1), strict=True):
        x = conv(weights, stride=stride)(x).relu()
    return linear(w.head)(linear(w.hidden)(x.flatten(1)).relu())


def dcgan(w, code):
    def doubling(w):
        return loaded(nn.ConvTranspose2d(*w.weight.shape[:2], 4, 2, 1), w)

    x = linear(w.first)(code).relu().unflatten(1, (-1, 4, 4))
    for block in w.blocks:
        x = norm(block.norm)(doubling(block.conv)(x)).relu()
    return doubling(w.last)(x).tanh()


def mobilenet(w, x):
    x = unit(w.stem, stride=2, padding=1)(x).relu()
    for index, block in enumerate(w.blocks):
        stride = 2 if index in (1, 3, 5, 11) else 1
        x = unit(block.depthwise, groups=x.shape[1], stride=stride, padding=1)(x).relu()
        x = unit(block.pointwise)(x).relu()
    return classified(x, w.head)


def squeezenet(w, x):
    x = conv(w.stem, stride=2, padding=3)(x).relu()
    for stage in w.stages:
        x = nn.MaxPool2d(3, 2)(x)
        for fire in stage:
            x = conv(fire.squeeze)(x).relu()
            x = torch.cat([conv(fire.point)(x).relu(), conv(fire.square, padding=1)(x).relu()], 1)
    return conv(w.head)(x).relu().mean((2, 3)).softmax(1)


def vgg(w, x):
    layers = []
    for stage in w.stages:
        layers += [part for weights in stage for part in (conv(weights, padding=1), nn.ReLU())]
        layers.append(nn.MaxPool2d(2))
    dense = [part for weights in w.hidden for part in (linear(weights), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), *dense, linear(w.head), nn.Softmax(1))(x)


def densenet(w, x):
    def step(w, padding=0):
        return nn.Sequential(norm(w.norm), nn.ReLU(), conv(w.conv, padding=padding))

    x = nn.MaxPool2d(3, 2, 1)(unit(w.stem, stride=2, padding=3)(x).relu())
    for index, stage in enumerate(w.stages):
        features = [x]
        for layer in stage.layers:
            features.append(step(layer.grow, 1)(step(layer.narrow)(torch.cat(features, 1))))
        x = torch.cat(features, 1)
        x = nn.AvgPool2d(2)(step(stage.transition)(x)) if index < 3 else x
    return linear(w.head)(norm(w.norm)(x).relu().mean((2, 3)))


def inception_v3(w, x):
    def same(w, x):
        if "fork" in w:
            return torch.cat([same(side, x) for side in w.fork], 1)
        return unit(w, padding=[side // 2 for side in w.conv.weight.shape[2:]])(x).relu()

    halve = nn.MaxPool2d(3, 2)
    x = same(w.stem[2], unit(w.stem[1])(unit(w.stem[0], stride=2)(x).relu()).relu())
    x = halve(unit(w.stem[4])(same(w.stem[3], halve(x))).relu())
    for index, block in enumerate(w.blocks):
        reduces, parts = index in (3, 8), []
        for *first, last in block.paths:
            y = x
            for layer in first:
                y = same(layer, y)
            parts.append(unit(last, stride=2)(y).relu() if reduces else same(last, y))
        rest = halve(x) if reduces else same(block.pooled, nn.AvgPool2d(3, 1, 1)(x))
        x = torch.cat([*parts, rest], 1)
    return classified(x, w.head)


def resnet_3d(w, x):
    x = unit(w.stem, stride=(1, 2, 2), padding=(1, 3, 3))(x).relu()
    for index, block in enumerate(w.blocks):
        stride = 2 if index in (2, 4, 6) else 1
        y = unit(block.second, padding=1)(unit(block.first, stride=stride, padding=1)(x).relu())
        x = (y + (unit(block.shortcut, stride=2)(x) if stride == 2 else x)).relu()
    return classified(x, w.head)


def test_every_other_workload_is_here():
    assert set(SMALL) == set(workloads.NAMES) - set(workloads.WITH_PEERS)


@pytest.mark.parametrize("name", SMALL)
def test_matches_torch(name):
    module, params, (x,) = getattr(workloads, name)(**SMALL[name])
    with torch.no_grad():
        expected = globals()[name](ry.Record(**params), tensor(x)).numpy()
    assert not np.allclose(expected[0], expected[1], 0, 1e-6)  # The input reaches the result.
    native = THOROUGH or name in ("dqn", "dcgan")
    for backend in (ry.interpret, ry.compile)[: 1 + native]:
        np.testing.assert_allclose(backend(module, params)(x), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "millions"),
    [("mobilenet", 4.2), ("squeezenet", 1.2), ("densenet", 8.0), ("inception_v3", 23.8)],
)
def test_default_sizes_have_the_published_number_of_weights(name, millions):
    module, params, inputs = getattr(workloads, name)()
    assert sum(x.size for x in ry.leaves(params)) / 1e6 == pytest.approx(millions, abs=0.11)
    result = ry.infer(module, *inputs, **params).result
    assert isinstance(result, ty.TensorType) and str(result) == "Tensor[1, 1000]"


@pytest.mark.parametrize(
    ("name", "least"),
    [("dqn", 36), ("squeezenet", 29), ("vgg", 32), ("densenet", 29), ("inception_v3", 75)],
)
def test_the_smallest_image(name, least):
    factory, sizes = getattr(workloads, name), SMALL[name]
    assert factory(**sizes | {"image": least}).inputs[0].shape[-1] == least
    with pytest.raises(ry.Error, match=f"at least {least}"):
        factory(**sizes | {"image": least - 1})
