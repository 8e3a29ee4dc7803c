"""`jvp`, `vjp`, `custom_vjp` and `checkpoint`, against JAX's and against finite differences."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import relayish as ry
from relayish import ops, prelude
from relayish.prelude import Rose
from tests.compare import assert_same, every_way
from tests.dsl.oracles import mistake
from tests.passes.gradient.checks import check_gradient, mapped

RNG = np.random.default_rng(0)
U, XS, V, DU = (RNG.standard_normal(s).astype(np.float32) for s in ((3, 3), (4, 3), 3, (3, 3)))


def programs(lib, xp):
    """Each is the same source for `ry` and for JAX, and takes `(u, xs, v, du)`."""

    def rnn(u, xs):
        h = xs[0]
        for x in xs:
            h = xp.tanh(h @ u + x)
        return h

    @functools.partial(lib.custom_vjp, nondiff_argnums=(0,))
    def clipped(limit, x, scale):
        return x * scale

    def forward(limit, x, scale):
        return clipped(limit, x, scale), scale

    def backward(limit, scale, g):
        return xp.clip(g * scale, -limit, limit), None

    clipped.defvjp(forward, backward)

    @lib.custom_vjp
    def sine(x):
        return xp.sin(x)

    sine.defvjp(lambda x: (sine(x), xp.cos(x)), lambda slope, g: (2 * slope * g,))

    def vjp(u, xs, v, du):
        y, pull = lib.vjp(rnn, u, xs)
        return y, pull(v), pull(2 * v)[0]

    def vjp_with_aux(u, xs, v, du):
        y, pull, aux = lib.vjp(
            lambda w: ({"h": rnn(w["u"], xs)}, w["u"][0]), {"u": u}, has_aux=True
        )
        return y["h"], pull({"h": v})[0]["u"], aux

    def jvp(u, xs, v, du):
        return lib.jvp(rnn, (u, xs), (du, xs[::-1]))

    def hessian_times_a_vector(u, xs, v, du):
        return lib.jvp(lib.grad(lambda w: rnn(w, xs) @ v), (u,), (du,))[1]

    def gradient_of_a_jvp(u, xs, v, du):
        return lib.grad(lambda w: lib.jvp(lambda z: xp.tanh(z @ w), (v,), (xs[0],))[1] @ v)(u)

    def gradient_of_a_vjp(u, xs, v, du):
        return lib.grad(lambda w: (lib.vjp(lambda z: rnn(w, z), xs)[1](v)[0] ** 2).sum())(u)

    def custom_rule_in_a_loop(u, xs, v, du):
        def loss(w):
            h = v
            for x in xs:
                h = xp.tanh(clipped(0.1, h @ w, x))
            return h.sum()

        return loss(u), lib.grad(loss)(u)

    def second_derivative_of_a_custom_rule(u, xs, v, du):
        return lib.grad(lambda z: (lib.grad(lambda y: (sine(y) ** 2).sum())(z) ** 2).sum())(v)

    def checkpoints(u, xs, v, du):
        def loss(w, zs):
            @lib.checkpoint
            def chunk(h, rows):
                for x in rows:
                    h = lib.checkpoint(lambda z: sine(z @ w))(h) + x
                return h, h.sum()

            h, total = v, 0.0
            for rows in zs.reshape(2, 2, 3):
                h, part = chunk(h, rows)
                total = total + part
            return total

        return lib.grad(loss, (0, 1))(u, xs)

    def jvp_of_a_checkpoint(u, xs, v, du):
        return lib.jvp(lambda w: lib.checkpoint(rnn)(w, xs), (u,), (du,))

    return SimpleNamespace(**locals())


NAMES = [
    "vjp",
    "vjp_with_aux",
    "jvp",
    "hessian_times_a_vector",
    "gradient_of_a_jvp",
    "gradient_of_a_vjp",
    "custom_rule_in_a_loop",
    "second_derivative_of_a_custom_rule",
    "checkpoints",
    "jvp_of_a_checkpoint",
]
OURS, THEIRS = programs(ry, ops), programs(jax, jax.numpy)


@pytest.mark.parametrize("name", NAMES)
def test_it_gives_what_jax_gives(name):
    expected = jax.tree.map(np.asarray, jax.jit(getattr(THEIRS, name))(U, XS, V, DU))
    model = ry.function(getattr(OURS, name))
    assert_same(every_way(model, U, XS, V, DU)(U, XS, V, DU), expected, 1e-4)
    module = ry.Module(model)
    assert_same(ry.parse(str(module))(U, XS, V, DU), expected, 1e-4)


def test_they_work_on_plain_values():
    y, pull = ry.vjp(OURS.rnn, U, XS)
    assert_same((y, pull(V)), jax.tree.map(np.asarray, THEIRS.vjp(U, XS, V, DU)[:2]))
    expected = jax.tree.map(np.asarray, THEIRS.jvp(U, XS, V, DU))
    assert_same(ry.jvp(OURS.rnn, (U, XS), (DU, XS[::-1])), expected)
    assert ry.grad(OURS.sine)(0.0) == 2 and OURS.sine(0.0) == 0
    assert ry.jvp(lambda x, n: (x * n, n + 1), (2.0, 3), (1.0, 0)) == ((6, 4), (3, 0))


@ry.checkpoint
def encode(u, tree):
    match tree:
        case Rose(x, children):
            for child in children:
                x = x + encode(u, child) @ u
            return ops.tanh(x)


def tree_of(depth):
    return Rose(RNG.standard_normal(3), [tree_of(depth - 1) for _ in range(depth)])


def test_a_checkpoint_in_a_recursion_over_a_tree():
    check_gradient(
        ry.function(lambda u, t: encode(u, t).sum()), np.float64(U), tree_of(2), native=True
    )


def test_a_jvp_from_a_tree_to_a_tree():
    @ry.function
    def f(tree):
        return prelude.tree_map(lambda x: ops.tanh(x * x), tree)

    tree, tangent = tree_of(2), tree_of(2)
    expected = mapped(lambda x, d: 2 * x * d * (1 - np.tanh(x * x) ** 2), tree, tangent)
    assert_same(ry.jvp(f, (tree,), (tangent,))[1], expected)


def with_backward(backward):
    f = ry.custom_vjp(lambda x: x.sum())
    f.defvjp(lambda x: (x.sum(), x), backward)
    return ry.grad(f)


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: ry.custom_vjp(OURS.rnn)(U, XS), "defvjp"),
        (lambda: with_backward(lambda x, g: x * g)(V), "tuple of 1"),
        (lambda: with_backward(lambda x, g: (x[:2] * g,))(V), "2 and 3"),
        (lambda: ry.jvp(OURS.rnn, (U, XS), (DU, XS[1:])), "4 and 3"),
        (lambda: ry.jvp(OURS.rnn, (U, XS), (DU,)), "1 tangents"),
        (lambda: ry.jvp(OURS.sine, V, V), "(x,)"),
        (lambda: ry.vjp(OURS.rnn, U, XS)[1](XS), "ranks"),
    ],
)
def test_mistakes(action, words):
    assert words in str(mistake(action))
