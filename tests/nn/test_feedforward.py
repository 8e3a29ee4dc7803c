import numpy as np
import pytest
import torch
from torch import nn as tnn

from relayish import nn
from tests.nn.oracles import seeded, to_torch
from tests.ops.expansions import assert_close, check, refusal

WINDOW = {"stride": 2, "padding": 1, "groups": 2}


@pytest.mark.parametrize(
    ("layer", "options", "theirs"),
    [
        (nn.dense, {}, seeded(tnn.Linear, 5, 3)),
        (nn.dense, {}, seeded(tnn.Linear, 5, 3, bias=False)),
        (nn.conv, WINDOW, seeded(tnn.Conv2d, 4, 6, 3, **WINDOW)),
        (nn.conv, {}, seeded(tnn.Conv2d, 4, 6, 3, bias=False)),
        (nn.conv_transpose, WINDOW, seeded(tnn.ConvTranspose2d, 4, 6, 3, bias=False, **WINDOW)),
        (nn.layer_norm, {"eps": 0.1}, seeded(tnn.LayerNorm, 5, eps=0.1)),
        (nn.layer_norm, {"axes": 2}, seeded(tnn.LayerNorm, (6, 5), bias=False)),
    ],
)
def test_matches_torch(layer, options, theirs, normal):
    x = normal(2, 4, 6, 5)
    check(lambda x, w: layer(x, w, **options), [x, nn.load_weights(theirs)], theirs(to_torch(x)))


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("shape", [(3, 4), (2, 4, 4), (2, 4, 3, 5)])
def test_batch_norm(affine, shape, normal):
    theirs = seeded(tnn.BatchNorm2d if len(shape) == 4 else tnn.BatchNorm1d, 4, affine=affine)
    theirs.running_mean, theirs.running_var = to_torch((normal(4), np.exp(normal(4))))
    x = normal(*shape)
    check(nn.batch_norm, [x, nn.load_weights(theirs)], theirs(to_torch(x)))


def test_layer_norm_without_weights_keeps_its_digits_far_from_zero(normal):
    x = np.round(normal(3, 8) * 8) + 4096
    assert_close(nn.layer_norm(x), torch.layer_norm(to_torch(x).double(), (8,)))


def test_embedding():
    theirs, ids = seeded(tnn.Embedding, 7, 3), np.array([[6, 0], [2, 2]])
    check(nn.embedding, [ids, nn.load_weights(theirs)], theirs(to_torch(ids)))
    assert "out of range" in refusal(nn.embedding, ids + 1, nn.load_weights(theirs))


def test_mistakes(normal):
    x = normal(2, 6, 5)
    assert "did you mean `bias`" in refusal(nn.dense, x, {"weight": normal(3, 5), "bais": x})
    assert "transposed" in refusal(nn.dense, x, {"weight": normal(5, 3)})
    assert "rank 2" in refusal(nn.layer_norm, x, {"weight": normal(6, 5)})
