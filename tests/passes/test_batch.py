"""Per-frame work is batched however it is written, and gives the interpreter's numbers."""

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, Nil, ops
from relayish.ops.record import REGISTRY, Family
from relayish.passes.batching_rules import RULES, UNBATCHED
from tests.compare import assert_same, every_way


@ry.function
def convolved(frames, h, w):
    ys = Nil()
    for frame in frames:
        x = ops.pad(frame, ((0, 0), (0, 0), (0, 3)), "reflect")
        x = ops.relu(ops.conv(x, w.first, stride=2, padding=1))
        x = ops.conv_transpose(ops.conv(x, w.grouped, groups=2), w.wider, stride=2)
        h = ops.tanh(x.mean(-1) @ w.into + h @ w.back) * x[:, :1, 0]
        ys = Cons(h, ys)
    return ys


def batched(run):
    return str(run.explain()).count("hoisted out of the loop and batched")


def test_convolutions_are_batched_over_frames_of_any_size(normal):
    shapes = {"first": (4, 2, 3), "grouped": (6, 2, 2), "wider": (6, 3, 3), "into": (3, 5)}
    w = {name: normal(*shape) / 2 for name, shape in (shapes | {"back": (5, 5)}).items()}
    run = every_way(convolved, normal(70, 3, 2, 9), normal(3, 5), params={"w": w})
    assert batched(run) == 4
    ragged = [normal(2, 2, length) for length in (9, 9, 6, 12, 12)], normal(2, 5)
    assert_same(run(*ragged), ry.interpret(convolved, {"w": w})(*ragged))


@ry.function
def switched(xs, h, rate, w):
    for x in xs:
        if rate == 1:
            y = x @ w
        elif rate == 2:
            y = ops.tanh(x @ w.T)
        else:
            raise ry.Error("no such rate")
        h = ops.tanh(h + y)
    return h


def test_a_branch_on_an_invariant_leaves_the_loop(normal):
    xs, h, w = normal(5, 2, 3), normal(2, 3), normal(3, 3)
    run = every_way(switched, xs, h, 1, params={"w": w})
    assert batched(run) == 2 and "moved out of the loop" in str(run.explain())
    assert_same(run(xs, h, 2), switched(xs, h, 2, w))
    assert_same(run(xs[:0], h, 3), h)
    with pytest.raises(ry.Error, match="no such rate"):
        run(xs, h, 3)


@ry.function
def gated(xs, h, w, u):
    for x in xs:
        features = ops.relu(x @ w)
        h = ops.tanh(h + features @ u) * features
    return h


def test_a_product_that_the_step_also_reads_is_not_made_twice(normal):
    weights = {"w": normal(3, 4), "u": normal(4, 4)}
    run = every_way(gated, normal(5, 2, 3), np.zeros((2, 4), np.float32), params=weights)
    assert batched(run) == 2 and "not batched" not in str(run.explain())


def test_every_primitive_has_a_batching_rule_or_a_reason():
    primitives = {name for name, op in REGISTRY.items() if not op.expand}
    primitives -= {name for name, op in REGISTRY.items() if op.family is Family.MACRO}
    assert primitives - RULES.keys() == UNBATCHED.keys() & primitives
    assert {*RULES, *UNBATCHED} <= REGISTRY.keys() and not RULES.keys() & UNBATCHED.keys()
