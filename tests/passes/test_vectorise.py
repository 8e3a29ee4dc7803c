"""Batching that nobody asked for: of forests, of lists of children and of unequal sequences."""

import numpy as np
import pytest

import relayish as ry
from relayish import ops, prelude
from relayish.bench import batching, cases, training
from tests.compare import assert_same, every_way


def test_a_forest_and_its_gradient_agree_with_torch():
    torch = pytest.importorskip("torch")
    from relayish.bench.peers import by_level

    case = batching.child_sums(0, count=3, width=64)
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in case.params.items()}
    expected = by_level.forest(cases.plain(*case.examples[0]), **weights)
    run = ry.compile(case.module, case.params)
    assert_same(run(*case.examples[0]), expected.detach().numpy())
    assert "batched over the items" in run.explain()
    expected.square().sum().backward()
    run = ry.compile((trained := training.of_case(case)).module)
    assert_same(run(*trained.examples[0])[1], tuple(x.grad.numpy() for x in weights.values()), 1e-4)
    assert "batched over the items" in run.explain()


def test_values_passed_down_one_tree(normal):
    def total(tree, h, w):
        h = np.tanh((tree.value + h) @ w)
        return sum([total(child, h, w) for child in tree.children], h)

    @ry.function
    def model(tree, h, w):
        match tree:
            case prelude.Rose(x, children):
                h = ops.tanh((x + h) @ w)
                return sum([model(child, h, w) for child in children], h)

    def made(depth):
        return prelude.Rose(normal(128), [made(depth - 1) for _ in range(depth)])

    tree, h, w = made(3), normal(128), normal(128, 128) / 12
    run = every_way(model, tree, h, params={"w": w}, expected=total(tree, h, w))
    assert "batched over the nodes of one depth" in run.explain()


def test_what_prevents_it_is_explained(normal):
    @ry.function
    def chained(sequences, h, w):
        for xs in sequences:
            for x in xs:
                h = ops.tanh((x + h) @ w)
        return h

    run = ry.compile(chained, {"w": normal(64, 64)})
    said = run.explain([normal(2, 64), normal(3, 64)], normal(64))
    assert "not run together for the steps around it: it depends on what" in said


def test_one_long_sequence_needs_no_memory_for_its_steps(normal, monkeypatch):
    @ry.function
    def model(sequences, w, u):
        hs = []
        for xs in sequences:
            h = ops.zeros(128)
            for x in xs:
                h = ops.tanh(x @ w + h @ u)
            hs.append(h)
        return hs

    monkeypatch.setenv("RELAYISH_MEMORY_LIMIT", "20M")
    w, u, given = normal(2, 128), normal(128, 128) / 30, [normal(n, 2) for n in (100_000, 50)]
    run = ry.compile(model, {"w": w, "u": u})
    assert_same(run(given), run([xs[-50:] for xs in given]), 1e-4)
