import re

import pytest

import relayish as ry
from relayish import nn, workloads
from relayish.workloads import binary_tree, parse_treebank, read_treebank
from tests.workloads.oracles import assert_matches

FIRST, SECOND = "(3 (2 It) (4 (2 's) (4 naïve)))", "(1 (2 8\xa01/2) (0 fails))"
TEXT = f"{FIRST}\n{SECOND}\n"


def test_labels_words_and_structure():
    first, second = parse_treebank(TEXT)
    assert [node.label for node in first] == ["2", "2", "4", "4", "3"]
    assert first.words == ["It", "'s", "naïve"] and second.words == ["8\xa01/2", "fails"]
    assert first.children[0].word == "It" and first.word is None


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "").encode(),
        TEXT.replace(" (", "\n\t(").encode(),
        TEXT.replace("(", "( ").replace(")", " )").encode(),
        f"\n\n{TEXT}  \n\x1a".encode(),
        FIRST.encode("utf-8-sig") + SECOND.encode("utf-8-sig"),
    ],
)
def test_layout_and_encoding_do_not_matter(tmp_path, data):
    (tmp_path / "trees.txt").write_bytes(data)
    assert list(map(str, read_treebank(tmp_path / "trees.txt"))) == [FIRST, SECOND]


@pytest.mark.parametrize(
    ("text", "words", "line", "column"),
    [
        ("(2 a)\n(2 (2 é) (2 b)\n(2 c)", "never closed", 2, 1),
        ("(2 é))", "closes nothing", 1, 6),
        ("trees\n(2 a)", "outside any tree", 1, 1),
        ("(2 (2 a) ())", "no word and no children", 1, 10),
        ("(2 a)\r\n (2)", "no word and no children", 2, 2),
        ("(2 a b)", "second word", 1, 6),
        ("(2 (2 a) b)", "follows a child", 1, 10),
        ("(2 (2 a (2 b))", "not closed before", 1, 9),
    ],
)
def test_mistakes_have_a_line_and_a_column(text, words, line, column):
    with pytest.raises(ry.Error, match=words) as caught:
        parse_treebank(text, "trees.txt")
    span = caught.value.diagnostics[0].labels[0].span
    assert (span.file, span.line, span.column) == ("trees.txt", line, column)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (TEXT.encode("latin-1"), "trees.txt: line 1 is not UTF-8"),
        (b"\n", "holds no trees"),
        (None, "cannot read"),
    ],
)
def test_bad_files(tmp_path, data, words):
    if data is not None:
        (tmp_path / "trees.txt").write_bytes(data)
    with pytest.raises(ry.Error, match=words):
        workloads.tree_lstm(treebank=tmp_path / "trees.txt")


def test_any_depth():
    text = "(1 (2 a) " * 20_000 + "(2 b)" + ")" * 20_000
    (tree,) = parse_treebank(text)
    assert str(tree) == text and len(tree.words) == 20_001
    assert binary_tree(tree, str.upper).right.left == nn.Leaf("A")


def test_penn_trees_become_binary():
    (tree,) = parse_treebank("( (S (NP (PRP a)) (VP (V b) (N c) (P d))) )")
    a, b, c, d = map(nn.Leaf, "abcd")
    assert binary_tree(tree, str) == nn.Branch(a, nn.Branch(b, nn.Branch(c, d)))


def test_the_sentiment_treebank(assets):
    for part, count in {"train": 8544, "dev": 1101, "test": 2210}.items():
        path = assets / "data" / "sst" / f"{part}.txt"
        trees = read_treebank(path)
        assert len(trees) == count
        lines = path.read_text("utf-8").strip().split("\n")
        assert [tree.words for tree in trees] == [re.findall(r" ([^ ()]+)\)", s) for s in lines]


def test_tree_lstm_on_real_trees(assets):
    workload = workloads.tree_lstm(treebank=assets / "data/sst/dev.txt", trees=3, input=7, hidden=6)
    run = ry.interpret(workload.module, workload.params)
    assert len(workload.examples) == 3
    for inputs in workload.examples:
        assert_matches(run(*inputs), workload, inputs)
