"""A second process loads what the first one made, unless something that it depends on changed."""

import json
import os
import shutil

import numpy as np
import onnx
import pytest

import relayish as ry
from tests.service import processes

REPORT = """
import json
heavy = {"numba", "llvmlite", "onnx", "relayish.typeinfer.infer"} & set(sys.modules)
print(json.dumps([np.ravel(y)[0].item(), sorted(heavy)]))
"""
DSL = """
from layers import inner
GAIN = np.full((200, 200), {named}, np.float32)

@ry.function
def model(x, w, shift={default}):
    return inner(x @ w @ GAIN / 40_000) + shift

y = ry.compile(model, dict(w=np.full((200, 200), {weight}, np.float32)))(np.ones(200, np.float32))
"""
FILE = "y = ry.compile(ry.load('model.onnx'))(np.ones((1, 200), np.float32))"


def started(folder, text, **variables):
    """The first number of the result, and whether the start was a warm one."""
    (folder / "script0.py").unlink(missing_ok=True)
    variables = {
        "RELAYISH_CACHE": str(folder / "cache"),
        "PYTHONDONTWRITEBYTECODE": "1",
    } | variables
    value, heavy = json.loads(processes.run(folder, text + REPORT, **variables))
    return pytest.approx(value), not heavy


def dsl(folder, weight=1, named=1, default=0, callee=1, **variables):
    inner = f"import relayish as ry\n@ry.function\ndef inner(x):\n    return x * {callee}\n"
    (folder / "layers.py").write_text(inner)
    return started(folder, DSL.format(weight=weight, named=named, default=default), **variables)


def test_a_function_starts_warm_until_something_changes(tmp_path):
    assert [dsl(tmp_path), dsl(tmp_path)] == [(1, False), (1, True)]
    assert dsl(tmp_path, weight=2) == (2, False)
    assert dsl(tmp_path, named=3) == (3, False)
    assert dsl(tmp_path, default=3) == (4, False)
    assert dsl(tmp_path, callee=5) == (5, False)
    assert dsl(tmp_path) == (1, True)


def test_another_relayish_does_not_use_this_ones_entries(tmp_path):
    other = shutil.copytree(processes.ROOT / "relayish", tmp_path / "other" / "relayish")
    where = {"PYTHONPATH": str(other.parent)}
    assert [dsl(tmp_path, **where)[1] for _ in range(2)] == [False, True]
    with (other / "passes" / "fuse.py").open("a") as file:
        file.write("\n")
    assert dsl(tmp_path, **where) == (1, False)


def save(folder, weight, **options):
    x = ry.var("x", ry.Tensor["batch", 200])
    module = ry.Module(ry.Function([x], x @ np.full((200, 200), weight / 200, np.float32)))
    ry.save(module, path := folder / "model.onnx")
    onnx.save(onnx.load(path), path, **options)
    os.utime(path, (0, 0))


def test_a_file_starts_warm_until_its_bytes_change(tmp_path):
    save(tmp_path, 1)
    assert [started(tmp_path, FILE) for _ in range(2)] == [(1, False), (1, True)]
    save(tmp_path, 2)  # of the same size and time
    assert started(tmp_path, FILE) == (2, False)


def test_a_change_to_external_data_is_seen(tmp_path):
    save(tmp_path, 1, save_as_external_data=True, location="weights.bin")
    path, x = tmp_path / "model.onnx", np.ones((1, 200), np.float32)
    assert ry.interpret(ry.load(path))(x)[0, 0] == pytest.approx(1)
    (np.fromfile(tmp_path / "weights.bin", np.float32) * 3).tofile(tmp_path / "weights.bin")
    assert ry.interpret(ry.load(path))(x)[0, 0] == pytest.approx(3)


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:9] + bytes([b[9] ^ 1]) + b[10:]]
)
def test_a_damaged_entry_is_made_again(tmp_path, damage):
    save(tmp_path, 1)
    started(tmp_path, FILE)
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert [started(tmp_path, FILE) for _ in range(2)] == [(1, False), (1, True)]


def test_an_artefact_whose_weights_are_gone_is_made_again(tmp_path):
    dsl(tmp_path)
    assert (gone := list((tmp_path / "cache").glob("relayish_weight*")))
    for entry in gone:
        entry.unlink()
    assert [dsl(tmp_path), dsl(tmp_path)] == [(1, False), (1, True)]


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert dsl(tmp_path, RELAYISH_CACHE=str(tmp_path / "file" / "cache")) == (1, False)


TREES = """
class Tree(ry.Data): ...
class Leaf(Tree):
    i: int
class Node(Tree):
    left: Tree
    right: Tree

@ry.function
def mirrored(tree):
    match tree:
        case Leaf(i):
            assert i > 0, "a leaf is positive"
            return tree
        case Node(left, right):
            return Node(mirrored(right), mirrored(left))

run = ry.compile(mirrored)
assert type(tree := run(Node(Leaf(1), Leaf(2)))) is Node
y = tree.left.i
try:
    run(Node(Leaf(1), Leaf(0)))
    y = 0
except ry.Error as failure:
    assert 'assert i > 0, "a leaf is positive"' in str(failure)
"""


def test_a_warm_start_has_this_process_s_classes_and_the_source_for_errors(tmp_path):
    assert [started(tmp_path, TREES) for _ in range(2)] == [(2, False), (2, True)]
