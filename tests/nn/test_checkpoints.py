import json
import pickle

import numpy as np
import pytest
import torch

import relayish as ry
from relayish import nn, ops
from relayish.nn import checkpoints


class Shape(ry.Data): ...


class Dot(Shape): ...


class Line(Shape):
    ends: ry.Tensor[2]
    rest: Shape


def test_a_value_comes_back_as_it_was(tmp_path, normal):
    odd = np.float32([np.nan, -0.0, 1e-45, np.inf])
    value = {
        "w": ry.Record(z=normal(2, 3), a=(odd, np.zeros((0, 2), np.int32), np.array(True))),
        "w.z": [np.int64(3), np.float64(0.1), 0.1, -np.inf, 2**100, None, True, "größe\n\ud800"],
        "__metadata__": np.ones(1),
        "random": np.random.default_rng(1).bit_generator.state,
        5: ({}, (), [], ry.Some(nn.Leaf(1)), Line(np.ones(2), Dot())),
        "lists": (ops.unstack(normal(3, 2)), ry.Cons(1, ry.Nil())),
    }
    nn.save_checkpoint(path := tmp_path / "run.ckpt", value)
    loaded = nn.load_checkpoint(path, Shape)
    assert repr(loaded) == repr(value)
    assert pickle.dumps(loaded["w"].z) == pickle.dumps(value["w"].z)
    assert loaded["w"].a[0].tobytes() == odd.tobytes()
    with pytest.raises(ry.Error, match=r"types=\[Shape\]"):
        nn.load_checkpoint(path)


def test_any_layout_is_stored_by_value_under_its_dotted_name(tmp_path, normal):
    x = normal(4, 3)
    w = {"turned": x.T, "strided": x[::-2], "torch": torch.tensor(x, requires_grad=True)}
    nn.save_checkpoint(path := tmp_path / "run.ckpt", {"w": w})
    for loaded in (nn.load_checkpoint(path)["w"], nn.load_weights(path, "w")):
        for name, expected in zip(w, (x.T, x[::-2], x), strict=True):
            np.testing.assert_array_equal(loaded[name], expected)


def test_a_deep_tree(tmp_path):
    tree = Dot()
    for i in range(3000):
        tree = Line(np.float32([i, 0]), tree)
    nn.save_checkpoint(tmp_path / "tree", tree)
    assert nn.load_checkpoint(tmp_path / "tree", [Shape]) == tree


def test_a_failed_save_names_the_part_and_keeps_the_old_file(tmp_path):
    nn.save_checkpoint(path := tmp_path / "run.ckpt", 1)
    (loop := []).append(loop)
    for part in (np.random.default_rng(), np.array(["a"]), loop, {(1, 2): 3}, nn.Adam()):
        with pytest.raises(ry.Error, match="cannot hold `a.0"):
            nn.save_checkpoint(path, {"a": (part,)})
    with pytest.raises(ry.Error, match="path is needed"):
        nn.save_checkpoint({"a": 1}, path)
    assert nn.load_checkpoint(path) == 1 and list(tmp_path.iterdir()) == [path]


def test_a_bad_file_is_named(tmp_path):
    nn.save_checkpoint(path := tmp_path / "run.ckpt", np.ones(9))
    whole = path.read_bytes()
    for data, cause in [
        (whole[:-5], "cut off"),
        (whole[:-1] + b"\0", "checksum"),
        (pickle.dumps(np.ones(9)), "not a checkpoint"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ry.Error, match=cause):
            nn.load_checkpoint(path)
    for entries in ([], [["tuple", 2]], [["array", "x"]], [["eval", "1"]], {"a": 1}):
        checkpoints._FILE.write(path, json.dumps(entries), {})
        with pytest.raises(ry.Error, match="damaged"):
            nn.load_checkpoint(path)
    ry.save(ry.function(lambda x: x), tmp_path / "model.rly")
    with pytest.raises(ry.Error, match="holds no relayish checkpoint"):
        nn.load_checkpoint(tmp_path / "model.rly")


def test_a_file_of_the_first_version_opens():
    loaded = nn.load_checkpoint(__file__.replace("test_checkpoints.py", "version1.ckpt"))
    assert loaded["w"] == ry.Record(a=np.float32([1, 2]), b=(ry.Some(np.int64(3)), [0.5, None]))
    assert np.asarray(loaded["rows"]).tolist() == [[1, 0], [0, 1]] and loaded["list"][0] == "a"
