"""A binary Tree-LSTM over a data type of its own. The arrays that it names become its weights."""

import numpy as np

import relayish as ry
from relayish import Tensor, ops

EMBEDDING, HIDDEN, CLASSES = 9, 12, 5
rng = np.random.default_rng(0)


def normal(*shape):
    return 0.3 * rng.standard_normal(shape, np.float32)


leaf_w = normal(EMBEDDING, 3 * HIDDEN)
leaf_b = normal(3 * HIDDEN)
node_w = normal(2 * HIDDEN, 5 * HIDDEN)
node_b = normal(5 * HIDDEN)
readout = normal(HIDDEN, CLASSES)


class Tree(ry.Data): ...


class Leaf(Tree):
    x: Tensor[EMBEDDING]


class Node(Tree):
    left: Tree
    right: Tree


@ry.function
def encode(tree):
    match tree:
        case Leaf(x):
            i, o, g = ops.split(x @ leaf_w + leaf_b, 3)
            c = ops.sigmoid(i) * ops.tanh(g)
        case Node(left, right):
            h_left, c_left = encode(left)
            h_right, c_right = encode(right)
            both = ops.concatenate([h_left, h_right])
            i, f_left, f_right, o, g = ops.split(both @ node_w + node_b, 5)
            kept = ops.sigmoid(f_left) * c_left + ops.sigmoid(f_right) * c_right
            c = kept + ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o) * ops.tanh(c), c


@ry.function
def classify(tree: Tree) -> Tensor[CLASSES]:
    h, _ = encode(tree)
    return ops.softmax(h @ readout)


def main():
    words = [Leaf(x) for x in normal(3, EMBEDDING)]
    sentence = Node(words[0], Node(words[1], words[2]))
    print("class probabilities:", ry.compile(classify)(sentence))


if __name__ == "__main__":
    main()
