"""Tree-LSTMs (Tai, Socher and Manning, 2015). A node's state is `(h, c)`."""

# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

from typing import Generic, TypeVar

from relayish import ops
from relayish.ir.data import Data
from relayish.ir.lists import Rose
from relayish.nn.definitions import layer
from relayish.nn.feedforward import dense
from relayish.ops.nested import field_or, with_fields

T = TypeVar("T")


class BinaryTree(Data, Generic[T]):
    """`Leaf(value)` or `Branch(left, right)`."""


class Leaf(BinaryTree[T]):
    value: T


class Branch(BinaryTree[T]):
    left: BinaryTree[T]
    right: BinaryTree[T]


@layer
def tree_lstm_leaf(x, w):
    """A leaf's state. `w` is a dense layer [3H, I], with the gates i, g, o."""
    i, g, o = ops.split(dense(x, w), 3, axis=-1)
    c = ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o) * ops.tanh(c), c


@layer
def tree_lstm_branch(left, right, w):
    """A branch's state from its children's.

    `w` is a dense layer [5H, 2H] on the left h, then the right; the gates are i, the left f, the
    right f, g, o.
    """
    (left_h, left_c), (right_h, right_c) = left, right
    gates = dense(ops.concatenate([left_h, right_h], axis=-1), w)
    i, left_f, right_f, g, o = ops.split(gates, 5, axis=-1)
    c = ops.sigmoid(i) * ops.tanh(g) + ops.sigmoid(left_f) * left_c + ops.sigmoid(right_f) * right_c
    return ops.sigmoid(o) * ops.tanh(c), c


@layer
def tree_lstm(tree, w):
    """The root's state, for a `BinaryTree` of vectors. `w` has the layers `leaf` and `branch`."""
    match tree:
        case Leaf(x):
            return tree_lstm_leaf(x, w.leaf)
        case Branch(left, right):
            return tree_lstm_branch(tree_lstm(left, w), tree_lstm(right, w), w.branch)


@layer
def child_sum_tree_lstm(tree, w):
    """The root's state, for a `prelude.Tree` with a vector at each node.

    `w` is that of an LSTM cell, which is what this is on a chain. The forget gate sees each child's
    h, and the other gates see their sum.
    """
    fields = with_fields(w, ("weight_ih", "weight_hh"), ("bias_ih", "bias_hh"))
    zeros = ops.zeros(len(w.weight_ih), w.weight_ih.dtype)
    bias = field_or(fields, "bias_ih", zeros) + field_or(fields, "bias_hh", zeros)
    u_i, u_f, u_g, u_o = ops.split(w.weight_hh, 4)
    match tree:
        case Rose(x, children):
            i, f, g, o = ops.split(ops.dense(x, w.weight_ih, bias), 4, axis=-1)
            total, kept = ops.zeros_like(f), ops.zeros_like(f)
            for child in children:
                h, c = child_sum_tree_lstm(child, w)
                total, kept = total + h, kept + ops.sigmoid(f + ops.dense(h, u_f)) * c
            i, g = ops.sigmoid(i + ops.dense(total, u_i)), ops.tanh(g + ops.dense(total, u_g))
            c = kept + i * g
            return ops.sigmoid(o + ops.dense(total, u_o)) * ops.tanh(c), c
