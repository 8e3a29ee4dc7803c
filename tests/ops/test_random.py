"""`ry.random` against JAX's own bits where it shares them, and against each distribution."""

import jax
import numpy as np
import pytest
from scipy import stats

import relayish as ry
from relayish import ops, random
from tests.compare import every_way
from tests.dsl.oracles import mistake
from tests.ops.expansions import Expanded

COUNT = 200_000
LOGITS = np.float32([0.5, -1, 2, -np.inf, 0])


@ry.function
def shared_with_jax(seed, logits):
    key, other = random.split(random.key(seed))
    return (
        random.uniform(key, (3, 37)),
        random.uniform(other, 5, minval=-2.0, maxval=logits[2]),
        random.gumbel(random.split(key, 3)[2], (9,)),
        random.bernoulli(key, 0.3, (40,)),
        random.categorical(other, logits, shape=(50,)),
    )


def test_the_numbers_are_those_of_threefry():
    key, other = jax.random.split(jax.random.key(42))
    expected = (
        jax.random.uniform(key, (3, 37)),
        jax.random.uniform(other, (5,), minval=-2.0, maxval=2.0),
        jax.random.gumbel(jax.random.split(key, 3)[2], (9,)),
        jax.random.bernoulli(key, 0.3, (40,)),
        np.int64(jax.random.categorical(other, LOGITS, shape=(50,))),
    )
    run = every_way(shared_with_jax, 42, LOGITS, expected=tuple(map(np.asarray, expected)))
    for engine in (run, shared_with_jax, Expanded(shared_with_jax, True)):
        np.testing.assert_array_equal(engine(42, LOGITS)[0], expected[0])


@ry.function
def samples(key):
    keys = random.split(key, 7)
    return {
        "uniform": random.uniform(keys[0], COUNT),
        "double": random.uniform(keys[1], COUNT, ry.float64),
        "norm": random.normal(keys[2], COUNT),
        "gumbel_r": random.gumbel(keys[3], COUNT),
        "bernoulli": random.bernoulli(keys[4], ops.full(COUNT, 0.2)),
        "randint": random.randint(keys[5], COUNT, -3, 4),
        "categorical": random.categorical(keys[6], ops.tile(LOGITS[:, None], COUNT), axis=0),
    }


@pytest.fixture(scope="module")
def drawn():
    return every_way(samples, random.key(1))(random.key(1))


@pytest.mark.parametrize("name", ["uniform", "double", "norm", "gumbel_r"])
def test_floats_follow_their_distribution(drawn, name):
    x = drawn[name]
    assert x.dtype == ("float64" if name == "double" else "float32")
    assert stats.kstest(x, name.replace("double", "uniform")).pvalue > 0.001
    for other in (np.roll(x, 1), np.roll(x, 16), drawn["randint"]):
        assert abs(np.corrcoef(x, other)[0, 1]) < 4 / COUNT**0.5


@pytest.mark.parametrize(
    ("name", "weights"),
    [("bernoulli", [4, 1]), ("randint", [1] * 7), ("categorical", np.exp(LOGITS))],
)
def test_counts_follow_their_distribution(drawn, name, weights):
    counts, weights = np.bincount(np.int64(drawn[name]) - drawn[name].min()), np.float64(weights)
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * COUNT
    assert stats.chisquare(counts[weights > 0], expected).pvalue > 0.001


def test_neighbouring_seeds_and_split_keys_are_unrelated():
    @ry.function
    def firsts(n):
        key, chain = random.key(0), []
        for _ in range(n):
            key, sub = random.split(key)
            chain.append(random.normal(sub))
        return ops.stack(chain), ops.stack([random.normal(random.key(k)) for k in range(n)])

    for x in ry.compile(firsts)(20_000):
        assert stats.kstest(x, "norm").pvalue > 0.001
        assert abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < 0.03


def test_a_sampler_with_temperature_and_top_k_is_one_call(normal):
    @ry.function
    def sample(key, table, temperature, count):
        tokens = [0]
        for _ in range(count):
            key, sub = random.split(key)
            logits = table[tokens[-1]] / temperature
            logits[logits < ops.top_k(logits, 2)[0][-1]] = -np.inf
            tokens.append(random.categorical(sub, logits))
        return ops.stack(tokens)

    table = normal(6, 6)
    tokens = every_way(sample, random.key(3), table, 0.8, 60)(random.key(3), table, 0.8, 4000)
    ranks = np.argsort(np.argsort(-table))[tokens[:-1], tokens[1:]]
    best, second = np.sort(table)[tokens[:-1], :-3:-1].T / 0.8
    assert set(ranks) == {0, 1}
    assert abs((ranks == 0).mean() - (1 / (1 + np.exp(second - best))).mean()) < 0.03


def test_a_key_is_one_integer():
    for key in (0.5, random.split(random.key(0))):
        assert "one key" in mistake(random.normal, key, (2,)).message
    assert "float" in str(mistake(random.uniform, 0, (2,), ry.int32))
