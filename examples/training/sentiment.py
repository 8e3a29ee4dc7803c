"""Trains a Tree-LSTM on the Stanford Sentiment Treebank, from random embeddings.

    python examples/training/sentiment.py FOLDER

FOLDER has train.txt and test.txt: the trees that Socher and others (2013) publish at
https://nlp.stanford.edu/sentiment/. Every phrase has one of five labels, and all are trained on.
The figure is the share of test sentences whose label, at the root, is right.
"""

import collections
import functools
import sys
from pathlib import Path

import numpy as np
import runs

import relayish as ry
from relayish import Cons, Nil, nn, ops, prelude, workloads

CLASSES, DROPOUT = 5, 0.5
OPTIMISER = nn.Adam(5e-3, clip_norm=5.0)


class Tree(ry.Data): ...


class Word(Tree):
    label: int
    place: int  # among the words of its batch


class Pair(Tree):
    label: int
    left: Tree
    right: Tree


@ry.function
def encode(tree, vectors, w):
    """The root's state, and the sum of every node's loss."""
    match tree:
        case Word(label, place):
            h, c = nn.tree_lstm_leaf(vectors[place], w.leaf)
            return h, c, nn.cross_entropy(nn.dense(h, w.head), label)
        case Pair(label, left, right):
            left_h, left_c, left_loss = encode(left, vectors, w)
            right_h, right_c, right_loss = encode(right, vectors, w)
            h, c = nn.tree_lstm_branch((left_h, left_c), (right_h, right_c), w.branch)
            return h, c, left_loss + right_loss + nn.cross_entropy(nn.dense(h, w.head), label)


@ry.function
def loss(w, batch):
    """The mean over the batch's phrases."""
    trees, words, seed = batch
    vectors, total = nn.dropout(nn.embedding(words, w.embedding), DROPOUT, seed), 0.0
    for tree in trees:
        total += encode(tree, vectors, w)[2]
    return total / (2 * len(words) - len(trees))


@ry.function
def classify(w, trees, words):
    vectors, labels = nn.embedding(words, w.embedding), Nil()
    for tree in trees:
        labels = Cons(ops.argmax(nn.dense(encode(tree, vectors, w)[0], w.head)), labels)
    return prelude.reverse(labels)


def read(path):
    phrases = workloads.read_treebank(path)
    nodes = (node for phrase in phrases for node in phrase)
    if not phrases or any(
        n.label not in set("01234") or len(n.children) not in (0, 2) for n in nodes
    ):
        sys.exit(f"{path} does not hold binary trees with labels from 0 to 4")
    return phrases


def as_batch(phrases, vocabulary):
    """The trees, and the numbers of their words. A word that is not known is 0."""
    words = []

    def node(phrase, children):
        if children:
            return Pair(int(phrase.label), *children)
        words.append(vocabulary.get(phrase.word.lower(), 0))
        return Word(int(phrase.label), len(words) - 1)

    return [phrase.fold(node) for phrase in phrases], np.array(words)


def main(argv=None):
    parser = runs.parser(__doc__, steps=3 * 267, batch=32, hidden=128)
    parser.add_argument("folder", type=Path, help="with train.txt and test.txt")
    parser.add_argument(
        "--quantize", nargs="+", default=[], metavar="SCHEME", help="test these too"
    )
    args = parser.parse_args(argv)
    training, test = read(args.folder / "train.txt"), read(args.folder / "test.txt")
    counts = collections.Counter(word.lower() for phrase in training for word in phrase.words)
    common = (word for word, count in counts.items() if count > 1)
    vocabulary = {word: number for number, word in enumerate(common, 1)}

    @functools.cache
    def order(epoch):
        return np.random.default_rng((args.seed, epoch)).permutation(len(training))

    def batch(number):
        places = range(number * args.batch, (number + 1) * args.batch)
        picked = [training[order(i // len(training))[i % len(training)]] for i in places]
        return *as_batch(picked, vocabulary), (args.seed, number)

    init, size = runs.Init(args.seed), args.hidden
    first = ry.Record(
        embedding=init.embedding(len(vocabulary) + 1, size, scale=0.1),
        leaf=init.dense(size, 3 * size),
        branch=init.dense(2 * size, 5 * size),
        head=init.dense(size, CLASSES),
    )
    tests = [as_batch(test[i : i + 100], vocabulary) for i in range(0, len(test), 100)]

    def accuracy(predict):
        labels = np.concatenate([np.asarray(predict(*part)) for part in tests])
        return float(np.mean(labels == [int(phrase.label) for phrase in test]))

    losses, right = {}, {}
    w, losses["relayish"] = runs.train(loss, OPTIMISER, first, batch, args)
    right["relayish"] = accuracy(ry.compile(classify, {"w": w}))
    for scheme in args.quantize:
        right[scheme] = accuracy(ry.compile(ry.quantize(ry.Module(classify, {"w": w}), scheme)))
    if twins := runs.twins(args):
        twin = twins.Sentiment(first, DROPOUT)
        losses["torch"] = twins.train(twin, OPTIMISER, batch, args)
        right["torch"] = accuracy(twin.classify)
    result = runs.report(args, "Tree-LSTM", losses, {"test accuracy at the root": right})
    error = np.sqrt(right["relayish"] * (1 - right["relayish"]) / len(test))
    print(f"The standard error of an accuracy on {len(test)} sentences is {error:.4f}.")
    return result


if __name__ == "__main__":
    runs.command(main)
