"""The Tree-LSTM workload, on random trees or on those of a treebank."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from relayish import nn
from relayish.diagnostics import error
from relayish.ir.data import Record
from relayish.workloads import models
from relayish.workloads.treebank import Phrase, read_treebank
from relayish.workloads.weights import Weights
from relayish.workloads.workload import Workload, checked, factory

_LEAVES = 19  # The mean sentence of the Stanford Sentiment Treebank.


def binary_tree(phrase: Phrase, leaf: Callable[[str], Any]) -> nn.BinaryTree[Any]:
    """A parse as the input of `tree_lstm`, with `leaf(word)` at each leaf.

    A node with one child becomes that child, and one with more than two branches to the right.
    """
    if not isinstance(phrase, Phrase) or not callable(leaf):
        raise error("bad-argument", "binary_tree takes one Phrase, and a function of a word")

    def combine(node: Phrase, children: list[nn.BinaryTree[Any]]) -> nn.BinaryTree[Any]:
        tree = children.pop() if node.word is None else nn.Leaf(leaf(node.word))
        while children:
            tree = nn.Branch(children.pop(), tree)
        return tree

    return phrase.fold(combine)


def _random_tree(vectors: np.ndarray, choices: np.random.Generator) -> nn.BinaryTree[Any]:
    """Made as a shift-reduce parser would, tossing a coin wherever it has a choice."""
    stack: list[nn.BinaryTree[Any]] = []
    for count, vector in enumerate(vectors, 1):
        stack.append(nn.Leaf(vector))
        while len(stack) > 1 and (count == len(vectors) or choices.random() < 0.5):
            stack[-2:] = [nn.Branch(*stack[-2:])]
    return stack[0]


@factory
def tree_lstm(
    *, leaves: int = _LEAVES, trees: int = 32, input: int = 300, hidden: int = 150,
    classes: int = 5, treebank: str | os.PathLike[str] | None = None, seed: int = 0,
) -> Workload:  # fmt: skip
    """A binary Tree-LSTM on one tree of word vectors. Gives the root's logits [classes].

    Its `examples` are `trees` random trees of `leaves` words, or the first `trees` of the file
    `treebank`, with a seeded vector for each word.
    """
    random = Weights(seed)
    cell = Record(
        leaf=random.dense(input, 3 * hidden), branch=random.dense(2 * hidden, 5 * hidden, 2)
    )
    params = {"cell": cell, "head": random.dense(hidden, classes)}
    if treebank is None:
        found = [_random_tree(rows, random.inputs) for rows in random.normal(trees, leaves, input)]
        sizes = {}
    elif leaves != _LEAVES:
        raise error("bad-argument", "`leaves` is for random trees: a treebank's have their own")
    else:
        phrases = read_treebank(treebank)[:trees]
        if not phrases:
            raise error("bad-file", f"{os.fspath(treebank)} holds no trees")
        vector = functools.cache(lambda word: random.normal(input))
        found = [binary_tree(phrase, vector) for phrase in phrases]
        mean = round(sum(len(phrase.words) for phrase in phrases) / len(phrases))
        sizes = {"leaves": mean, "trees": len(phrases)}
    return checked(models.tree_lstm, params, *[(tree,) for tree in found], sizes=sizes)
