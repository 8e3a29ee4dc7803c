import numpy as np
import pytest

import relayish as ry
from relayish import Tensor, internal, ops
from tests.compare import every_way


@pytest.mark.parametrize("axis", [0, -1])
def test_a_size_of_one_stretches_as_the_model_runs(axis, normal):
    @ry.function
    def added(x: Tensor[None, None], y: Tensor[None, None]):
        wide = internal.stretch(x, y.shape[axis], axis=axis)
        return ops.tanh(wide) + y, ops.softmax(wide + y), wide @ y.T, wide.reshape(-1)

    for own in (19, 1):
        x, y = normal(*[(own, 19), (19, own)][axis]), normal(19, 19)
        wide, raised = np.broadcast_to(x, y.shape), np.exp(x + y)
        rows = raised / raised.sum(-1, keepdims=True)
        run = every_way(added, x, y, expected=(np.tanh(wide) + y, rows, wide @ y.T, wide.ravel()))
    assert "arange" not in run.source()
    with pytest.raises(ry.Error, match="differ: 2 and 19"):
        run(normal(*[(2, 19), (19, 2)][axis]), y)
