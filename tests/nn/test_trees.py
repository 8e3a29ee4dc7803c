import numpy as np
import torch

from relayish import nn
from relayish.prelude import Rose
from tests.nn.oracles import cell_weights, seeded, sigmoid, to_torch
from tests.ops.expansions import assert_close, check


def binary(tree, w):
    if isinstance(tree, nn.Leaf):
        i, g, o = np.split(w["leaf"]["weight"] @ tree.value + w["leaf"]["bias"], 3)
        c = sigmoid(i) * np.tanh(g)
    else:
        (h1, c1), (h2, c2) = binary(tree.left, w), binary(tree.right, w)
        i, f1, f2, g, o = np.split(w["branch"]["weight"] @ np.r_[h1, h2] + w["branch"]["bias"], 5)
        c = sigmoid(i) * np.tanh(g) + sigmoid(f1) * c1 + sigmoid(f2) * c2
    return sigmoid(o) * np.tanh(c), c


def child_sum(tree, w):
    def gates(h):
        return np.split(
            w["weight_ih"] @ tree.value + w["weight_hh"] @ h + w["bias_ih"] + w["bias_hh"], 4
        )

    children = [child_sum(child, w) for child in tree.children]
    i, _, g, o = gates(sum((h for h, _ in children), np.zeros(3)))
    c = sigmoid(i) * np.tanh(g) + sum(sigmoid(gates(h)[1]) * c for h, c in children)
    return sigmoid(o) * np.tanh(c), c


def test_binary(normal):
    a, b, c, d = (nn.Leaf(normal(4)) for _ in range(4))
    w = {
        "leaf": {"weight": normal(9, 4), "bias": normal(9)},
        "branch": {"weight": normal(15, 6), "bias": normal(15)},
    }
    for tree in (a, nn.Branch(nn.Branch(a, nn.Branch(b, c)), d)):
        check(nn.tree_lstm, [tree, w], binary(tree, w))


def test_child_sum(normal):
    def node(*children):
        return Rose(normal(4), list(children))

    tree, w = (
        node(node(), node(node(), node(), node()), node(node())),
        cell_weights(normal, "lstm", 4, 3),
    )
    check(nn.child_sum_tree_lstm, [tree, w], child_sum(tree, w))


def test_child_sum_on_a_chain_is_an_lstm(normal):
    cell, children, state = seeded(torch.nn.LSTMCell, 4, 3, bias=False), [], None
    for x in normal(6, 4):
        children, state = [Rose(x, children)], cell(to_torch(x), state)
    assert_close(nn.child_sum_tree_lstm(children[0], cell.state_dict()), state)
