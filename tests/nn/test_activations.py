import numpy as np
import pytest
import torch
import torch.nn.functional as F

from relayish import nn
from tests.ops.expansions import check

NAMES = "tanh sigmoid relu elu gelu leaky_relu relu6 selu silu softplus softsign"
TORCH = {name: getattr(F, name) for name in NAMES.split()}
TORCH |= {"hard_sigmoid": F.hardsigmoid, "clip": F.hardtanh, "linear": torch.clone}


@pytest.mark.parametrize("name", TORCH)
def test_matches_torch(name):
    x = np.array([-200, -7, -1, -0.1, 0, 0.3, 2, 7, 200, np.nan], np.float32)
    check(lambda x: nn.activate(x, name), [x], TORCH[name](torch.from_numpy(x)))


def test_both_hard_sigmoids():
    assert nn.activate(np.float32(1), "hard_sigmoid") == pytest.approx(2 / 3)
    assert nn.activate(np.float32(1), ("hard_sigmoid", 0.2)) == pytest.approx(0.7)
