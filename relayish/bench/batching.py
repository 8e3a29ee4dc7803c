"""The `batching` suite: models written for one example, and run on many."""

# A DSL function's types are inferred, so it carries no Python annotations.
# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import relayish as ry
from relayish import nn, ops, workloads
from relayish.bench import cases, training
from relayish.bench.peers.numerics import END, START
from relayish.workloads import models
from relayish.workloads.weights import Weights
from relayish.workloads.workload import checked

_LONGEST = 60


class Tree(ry.Data): ...


class Node(Tree):
    x: ry.Tensor[None]
    children: ry.List[Tree]


@ry.function
def child_sum(tree, w, u, u_f, b):
    match tree:
        case Node(x, children):
            x_iog, x_f = ops.split(x @ w + b, [3 * len(u)])
            h_sum = kept = ops.zeros(len(u))
            for child in children:
                h, c = child_sum(child, w, u, u_f, b)
                h_sum, kept = h_sum + h, kept + ops.sigmoid(x_f + h @ u_f) * c
            i, o, g = ops.split(x_iog + h_sum @ u, 3)
            c = ops.sigmoid(i) * ops.tanh(g) + kept
            return ops.sigmoid(o) * ops.tanh(c), c


@ry.function
def child_sum_forest(trees, w, u, u_f, b):
    return ops.stack([child_sum(tree, w, u, u_f, b)[0] for tree in trees])


@ry.function
def binary_forest(trees, cell, head):
    return ops.stack([models.tree_lstm(tree, cell, head) for tree in trees])


@ry.function
def last_state(xs, cell):
    h = c = ops.zeros(cell["weight_hh"].shape[1])
    for x in xs:
        h, c = nn.lstm_cell(x, (h, c), cell)
    return h


@ry.function
def ragged_lstm(sequences, cell):
    return ops.stack([last_state(xs, cell) for xs in sequences])


@ry.function
def greedy(h, table, cell, head):
    c, token, tokens = ops.zeros_like(h), START, []
    while token != END and len(tokens) < _LONGEST:
        h, c = nn.lstm_cell(table[token], (h, c), cell)
        token = ops.argmax(nn.dense(h, head))
        tokens.append(token)
    return tokens


@ry.function
def decoders(hs, table, cell, head):
    return ry.vmap(lambda h: greedy(h, table, cell, head))(hs)


@ry.function
def example_gradients(cell, xs):
    return ry.vmap(ry.grad(lambda cell, xs: (last_state(xs, cell) ** 2).sum()), (None, 0))(cell, xs)


def _tree(random: Weights, size: int, width: int) -> Any:
    """Each node hangs from one of those before it."""
    children: list[list[Any]] = [[] for _ in range(size)]
    for at in range(size - 1, 0, -1):
        children[random.inputs.integers(at)].append(Node(random.normal(width), children[at]))
    return Node(random.normal(width), children[0])


def child_sums(seed: int, count: int = 32, width: int = 128) -> cases.Case:
    random, bound = Weights(seed), width**-0.5
    shapes = {"w": (width, 4 * width), "u": (width, 3 * width), "u_f": (width, width)}
    params = {k: random.uniform(v, bound) for k, v in {**shapes, "b": (4 * width,)}.items()}
    trees = [_tree(random, size, width) for size in random.inputs.integers(10, 41, count)]
    sizes = {"trees": count, "width": width}
    return cases.of_workload(checked(child_sum_forest, params, (trees,), sizes=sizes))


def binary_trees(seed: int, treebank: str | os.PathLike[str] | None = None) -> cases.Case:
    one = workloads.tree_lstm(treebank=treebank, seed=seed)
    forest = [tree for (tree,) in one.examples]
    case = cases.of_workload(checked(binary_forest, one.params, (forest,), sizes=one.sizes))
    return replace(case, peer_job=None, each=one._build)


def sequences(seed: int, count: int = 32, width: int = 256) -> cases.Case:
    random = Weights(seed)
    given = [random.normal(steps, width) for steps in random.inputs.integers(5, 101, count)]
    params, sizes = {"cell": random.cell(4, width, width)}, {"sequences": count, "hidden": width}
    return cases.of_workload(checked(ragged_lstm, params, (given,), sizes=sizes))


def requests(seed: int, count: int = 16, width: int = 512, words: int = 1000) -> cases.Case:
    """The word that ends a request is made likelier, so that they stop after 2 to 40 steps."""
    random = Weights(seed)
    cell, head = random.cell(4, width, width), random.dense(width, words)
    params = {"table": 4 * random.normal(words, width), "cell": cell, "head": head}
    head["weight"][END] *= 2.2
    sizes = {"requests": count, "hidden": width}
    case = cases.of_workload(checked(decoders, params, (random.normal(count, width),), sizes=sizes))
    return replace(case, peer_job=None, each=functools.partial(ry.Module, greedy))


def gradients(seed: int, count: int = 32, steps: int = 43, width: int = 128) -> cases.Case:
    random = Weights(seed)
    inputs = random.cell(4, width, width), random.normal(count, steps, width)
    sizes = {"examples": count, "steps": steps, "hidden": width}
    case = cases.of_workload(checked(example_gradients, {}, inputs, sizes=sizes))
    return replace(case, tolerance=training.TOLERANCE)


def batching(seed: int, treebank: str | os.PathLike[str] | None = None) -> Iterator[cases.Case]:
    yield (forest := child_sums(seed))
    yield replace(training.of_case(forest), name=f"{forest.name}, gradient")
    yield from (binary_trees(seed, treebank), sequences(seed), requests(seed), gradients(seed))
