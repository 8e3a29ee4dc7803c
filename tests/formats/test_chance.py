"""Random operators in imported models."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from scipy import stats

import relayish as ry
from tests.formats.exporting import runtimes
from tests.formats.from_onnx.models import parse
from tests.formats.from_torch.checks import Forward

ENGINES = pytest.mark.parametrize("engine", [ry.interpret, ry.compile])
COUNT = 4000


def assert_drawn(x, distribution):
    """A sound sampler fails this once in a hundred million times."""
    x = np.ravel(x)
    if hasattr(distribution, "pmf"):
        values, counts = np.unique(x, return_counts=True)
        assert np.abs(counts / x.size - distribution.pmf(values)).max() < 3.2 / x.size**0.5
    else:
        assert stats.kstest(x, distribution.cdf).pvalue > 1e-8


@pytest.fixture
def loaded(tmp_path):
    def loaded(graph):
        onnx.save(parse(graph), path := tmp_path / "m.onnx")
        return ry.load(path)

    return loaded


EVERY = """(float[N] x, float[1, 2] scores)
    => (float[N] a, float[N] b, double[4000] c, float[4000] d,
        float[N] e, int32[1, 4000] f, float[N] g) {
    a = RandomNormalLike<mean = 1.0, scale = 2.0 SEED>(x)
    b = RandomUniformLike<low = -1.0 SEED>(x)
    c = RandomNormal<shape = [4000], dtype = 11 SEED>()
    d = RandomUniform<shape = [4000] SEED>()
    e = Bernoulli<dtype = 1 SEED>(x)
    f = Multinomial<sample_size = 4000 SEED>(scores)
    g = RandomNormalLike<mean = 1.0, scale = 2.0 SEED>(x)
}"""
ARGS = np.full(COUNT, 0.3, np.float32), np.log(np.float32([[2, 8]]))
KINDS = (
    stats.norm(1, 2),
    stats.uniform(-1, 2),
    stats.norm(),
    stats.uniform(),
    stats.bernoulli(0.3),
    stats.bernoulli(0.8),
    stats.norm(1, 2),
)


@ENGINES
def test_onnxs_calls_differ(engine, loaded):
    run = engine(loaded(EVERY.replace("SEED", "")))
    first, second = run(*ARGS), run(*ARGS)
    assert [x.dtype for x in first[1:6]] == ["f4", "f8", "f4", "f4", "i4"]
    for x, again, kind in zip(first, second, KINDS, strict=True):
        assert_drawn(x, kind)
        assert (x != again).any()
    assert (first[0] != first[-1]).any()


def test_a_seed_fixes_them(loaded):
    module = loaded(EVERY.replace("SEED", ", seed = 3.0"))
    for x, again, kind in zip(module(*ARGS), ry.compile(module)(*ARGS), KINDS, strict=True):
        assert_drawn(x, kind)
        np.testing.assert_allclose(x, again, atol=1e-5)


def test_they_are_saved_and_exported(loaded, tmp_path):
    module = loaded("(float[N] x) => (float[N] y) { y = RandomNormalLike(x) }")
    ry.save(module, tmp_path / "m.rly")
    ry.save(module, tmp_path / "out.onnx")
    for run in (ry.load(tmp_path / "m.rly"), runtimes.runner(tmp_path / "out.onnx")):
        assert_drawn(run(ARGS[0]), stats.norm())
        assert not np.array_equal(run(ARGS[0]), run(ARGS[0]))
    with pytest.raises(ry.Error, match="random numbers that differ"):
        ry.save(module, tmp_path / "out.tflite")


@pytest.mark.parametrize("seed", ["", ", seed = 1.0"])
def test_each_pass_of_a_loop_draws_its_own(seed, loaded):
    module = loaded(
        f"""(int64 n, float[8, 8] w) => (float[T, 8] ys) {{
        ys = Loop<body = step(int64 i, bool go) => (bool again, float[8] y) {{
            again = Identity(go)
            noise = RandomNormal<shape = [8]{seed}>()
            y = MatMul(noise, w)
        }}>(n, )
    }}""".replace("(n, )", '(n, "")')
    )
    assert_drawn(ry.compile(module)(500, np.eye(8, dtype=np.float32)), stats.norm())


def test_each_item_and_frame_draws_its_own(loaded):
    module = loaded("""(float[8] x, float[8, 8] w) => (float[8] y) {
        noise = RandomNormal<shape = [8]>()
        mixed = MatMul(noise, w)
        y = Add(mixed, x)
    }""")
    module, xs = ry.Module(module, {"w": np.eye(8, dtype=np.float32)}), np.zeros((500, 8), "f4")
    for many in (ry.vmap(module), ry.stream(module, {})):
        assert_drawn(ry.compile(many)(xs), stats.norm())
    with pytest.raises(ry.Error, match="other random numbers"):
        ry.jvp(module, (xs[0],), (xs[0],))


def test_tflite():
    """TensorFlow 2.22 made the file of `tf.random.normal`, `uniform` and `categorical`."""
    run = ry.load(Path(__file__).with_name("converted") / "noise.tflite")
    kinds = stats.norm(), stats.uniform(), stats.bernoulli(0.8)
    for x, kind in zip(run(np.zeros(1, np.float32)), kinds, strict=True):
        assert_drawn(x, kind)


TORCHS = {
    "randn": (lambda x: torch.randn(x.size(0)), stats.norm()),
    "of no size": (lambda x: torch.rand(COUNT) + x[0] - 0.3, stats.uniform()),
    "like": (lambda x: torch.randn_like(x) + torch.randn_like(x), stats.norm(0, 2**0.5)),
    "normal": (lambda x: torch.normal(x, 2.0), stats.norm(0.3, 2)),
    "randint": (lambda x: torch.randint(2, 5, x.shape), stats.randint(2, 5)),
    "randperm": (lambda x: torch.randperm(len(x))[: len(x) // 2] / len(x), stats.uniform()),
    "bernoulli": (torch.bernoulli, stats.bernoulli(0.3)),
    "in place": (lambda x: torch.empty_like(x).uniform_(-1, 1), stats.uniform(-1, 2)),
    "exponential": (lambda x: x.clone().exponential_(2), stats.expon(0, 0.5)),
    "multinomial": (lambda x: torch.stack([1 - x, x], 1).multinomial(1), stats.bernoulli(0.3)),
    "replaced": (
        lambda x: torch.multinomial(torch.stack([x[0], x[0] * 3]), COUNT, True),
        stats.bernoulli(0.75),
    ),
    "dropout": (lambda x: torch.nn.functional.dropout(x, 0.7).round().long(), stats.bernoulli(0.3)),
    "a distribution": (lambda x: torch.distributions.Normal(x, 2.0).rsample(), stats.norm(0.3, 2)),
    "a category": (
        lambda x: torch.distributions.Categorical(torch.stack([1 - x, x], 1)).sample(),
        stats.bernoulli(0.3),
    ),
}


@pytest.mark.parametrize("name", TORCHS)
def test_torch(name):
    draw, kind = TORCHS[name]
    run = ry.from_torch(Forward(lambda self, x: draw(x)), torch.full((6,), 0.3))
    assert_drawn(first := run(ARGS[0]), kind)
    assert (first != run(ARGS[0])).any()


def test_a_seed_in_forward_fixes_the_numbers():
    def forward(self, x):
        own = torch.Generator().manual_seed(4)
        first = torch.randn(x.shape, generator=own)
        torch.manual_seed(5)
        return first, torch.randn(x.shape, generator=own), torch.randn_like(x)

    before = torch.get_rng_state()
    run = ry.from_torch(Forward(forward), torch.zeros(3))
    assert torch.equal(before, torch.get_rng_state())
    np.testing.assert_array_equal(run(ARGS[0]), run(ARGS[0]))
    assert_drawn(run(ARGS[0]), stats.norm())


def test_a_sampler_keeps_its_loop():
    def forward(self, xs):
        h, ys = xs[0], []
        for x in xs:
            h = 0.6 * h + 0.8 * torch.randn_like(x)
            ys.append(h)
        return torch.stack(ys)

    run = ry.compile(ry.from_torch(Forward(forward), torch.zeros(3, 2)))
    ys = run(np.zeros((COUNT, 2), np.float32))
    assert_drawn((ys[1:] - 0.6 * ys[:-1]) / 0.8, stats.norm())
