import numpy as np
import pytest

import relayish as ry
from relayish import nn
from tests.compare import every_way

ONES = np.ones((200, 250), np.float32)
dropout = ry.interpret(nn.dropout)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_it_drops_its_share_and_keeps_the_mean(rate):
    y = dropout(ONES, rate, 7)
    np.testing.assert_allclose(np.unique(y), [0, 1 / (1 - rate)], rtol=1e-6)
    assert abs(np.mean(y == 0) - rate) < 4 * np.sqrt(rate * (1 - rate) / ONES.size)


def test_lots_are_independent_across_seeds_and_places():
    seeds = [0, 1, 2, -1, 2**32, 2**63 - 1, (0, 0), (0, 1), (1, 0), (1, 1), ((1, 1), 2)]
    masks = [dropout(ONES, 0.5, seed) for seed in seeds]
    masks += [np.roll(masks[0], shift) for shift in (1, 2, 16, 250)]
    correlation = np.corrcoef(np.reshape(masks, (len(masks), -1))) - np.eye(len(masks))
    assert np.abs(correlation).max() < 4.5 / np.sqrt(ONES.size)


def test_the_lots_never_change():
    """A checkpoint resumes exactly in a later release only if they do not."""
    kept = dropout(np.ones(32), 0.5, (3, 2**40)) > 0
    assert np.packbits(kept).tobytes().hex() == "0137462b"


def test_the_rates_at_both_ends():
    x = np.float32([1.1, -np.inf, np.nan])
    assert dropout(x, 0, 1).tobytes() == x.tobytes()
    assert dropout(x, 1, 1).tolist() == [0, 0, 0]


def test_native_code_drops_the_same_places(normal):
    @ry.function
    def twice(x, step):
        return nn.dropout(x, 0.3, (step, 0)), nn.dropout(x.T, 0.5, step)

    every_way(twice, normal(9, 37), -(2**40))


@pytest.mark.parametrize(
    "args", [(ONES, 1.5, 0), (ONES, -0.1, 0), (ONES, np.nan, 0), (ONES, 0.5, 0.5), ([1, 2], 0.5, 0)]
)
def test_a_mistake_is_refused(args):
    with pytest.raises(ry.Error):
        dropout(*(np.asarray(arg) for arg in args))
