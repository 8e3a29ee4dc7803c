import os
import re
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import relayish as ry
from relayish import Cons, Nil, Tensor, nn, ops
from relayish.storage import container


@ry.function
def rnn(xs, h, w, u):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            h = ops.tanh(x @ w + h @ u)
            return Cons(h, rnn(rest, h, w, u))


class Tree(ry.Data): ...


class Leaf(Tree):
    x: Tensor[2]


class Node(Tree):
    left: Tree
    right: Tree


@ry.function
def total(tree):
    match tree:
        case Leaf(x):
            return x
        case Node(left, right):
            return total(left) - total(right)


@pytest.fixture
def module(normal):
    return ry.Module(rnn, {"w": normal(3, 4), "u": normal(4, 4)})


@pytest.fixture
def saved(module, tmp_path):
    ry.save(module, tmp_path / "m.rly")
    return tmp_path / "m.rly"


def refusal(action, *args, **kwargs):
    with pytest.raises(ry.Error) as caught:
        action(*args, **kwargs)
    return str(caught.value)


def rewrite(path, **changes):
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata() | changes
    weights = safetensors.numpy.load(path.read_bytes())
    metadata["checksum"] = container.checksum(metadata["text"], weights)
    path.write_bytes(safetensors.numpy.save(weights, metadata))


def test_a_module_comes_back_equal_and_runs(module, saved, normal):
    loaded = ry.load(str(saved))
    assert loaded == module and loaded.inputs == ("xs", "h")
    xs, h = normal(5, 2, 3), normal(2, 4)
    w, u = module.weights["w"], module.weights["u"]
    got = np.asarray(loaded(xs, h=h))
    for x, row in zip(xs, got, strict=True):
        h = np.tanh(x @ w + h @ u)
        np.testing.assert_allclose(row, h, atol=1e-6)


def test_a_function_on_a_data_type_is_saved(tmp_path):
    ry.save(total, tmp_path / "größe tree.RLY")
    loaded = ry.load(tmp_path / "größe tree.RLY")
    assert loaded(Node(Leaf(np.float32([5, 7])), Leaf(np.float32([1, 2])))).tolist() == [4, 5]


@pytest.mark.parametrize(
    "value",
    [
        np.uint32([0x7FC01234, 0xFF800000, 0x80000000, 1]).view(np.float32),
        np.float64([np.pi, 5e-324]),
        np.int64([-(2**63), 2**63 - 1]),
        np.asfortranarray(np.arange(6, dtype=np.int32).reshape(2, 3)),
        np.array([True, False]),
        np.zeros((0, 3), np.float32),
        np.uint32(0xFFC00001).view(np.float32),
    ],
)
def test_weights_are_bit_exact(value, tmp_path):
    ry.save(ry.function(lambda: value), tmp_path / "m.rly")
    got = ry.load(tmp_path / "m.rly")()
    assert (got.dtype, got.shape, got.tobytes()) == (value.dtype, value.shape, value.tobytes())


def test_odd_input_names_survive(tmp_path):
    names = ("a/b:0", "a.b", "a_b", "0", "def", "größe", 'q"\n')
    inputs = [ry.var(name) for name in names]
    ry.save(ry.Function(inputs, tuple(inputs[::-1])), tmp_path / "m.rly")
    loaded = ry.load(tmp_path / "m.rly")
    assert loaded.inputs == names
    assert loaded(**{name: i for i, name in enumerate(names)}) == (6, 5, 4, 3, 2, 1, 0)


@pytest.mark.parametrize(
    ("form", "named", "loops"),
    [("fused", True, True), ("loop", False, True), ("unrolled", False, False)],
)
def test_each_form_of_recurrence_gives_the_same_numbers(form, named, loops, normal, tmp_path):
    layer = {"weight_ih": normal(12, 5), "weight_hh": normal(12, 4)}

    @ry.function
    def main(xs: Tensor[3, 2, 5]):
        return nn.gru(xs, layer)[0]

    ry.save(main, tmp_path / "m.rly", recurrence=form)
    loaded, xs = ry.load(tmp_path / "m.rly"), normal(3, 2, 5)
    assert ("composite=" in str(loaded), bool(re.search("while |for ", str(loaded)))) == (
        named,
        loops,
    )
    np.testing.assert_allclose(loaded(xs), main(xs), atol=1e-6)


def test_unrolling_an_open_length_is_refused(module, saved):
    assert "ry.unroll(model" in refusal(ry.save, module, saved, recurrence="unrolled")
    assert ry.load(saved) == module


def test_a_file_of_version_1_still_loads():
    """The file must never be written again: it stands for those that users have."""
    loaded = ry.load(Path(__file__).with_name("version1.rly"))
    leaf, node = loaded.types.Leaf, loaded.types.Node
    xs, w = np.float32([[1, 2], [-3, 0.5]]), np.float32([[0.5, -1.0], [2.0, 0.25]])
    states, count = loaded(xs, node(leaf(xs[0]), leaf(xs[1])))
    first = np.tanh(xs[0] @ w + (xs[0] - xs[1]) @ w)
    np.testing.assert_allclose(np.asarray(states), [first, np.tanh(xs[1] @ w + first @ w)], 1e-6)
    assert count == 1


def test_a_file_of_version_2_still_loads():
    """Nor must this one. It has each kind of narrow weight, input and output, and of rounding."""
    loaded = ry.load(Path(__file__).with_name("version2.rly"))
    assert {str(x.dtype) for x in loaded.weights.values()} >= {
        "int8",
        "uint8",
        "float16",
        "bfloat16",
    }
    codes, w = np.int8([[-128, 0, 5, 127]]), np.arange(16).reshape(4, 4) - 8
    products, fixed = loaded(codes)
    assert (products.dtype, fixed.dtype) == (np.float16, np.int16)
    np.testing.assert_array_equal(products, np.float16(codes @ (w * 0.5 + (w + 1) * 0.25 + w + w)))
    x = np.rint(codes * 40.25) / 2**12
    np.testing.assert_allclose(fixed / 2**15, np.tanh(x) - 1 / (1 + np.exp(-x)) + 0.5, atol=1e-3)


def test_the_file_is_plain_safetensors(module, saved):
    with safetensors.safe_open(saved, "np") as file:
        assert file.metadata()["version"] == "1" and file.metadata()["text"] == str(module)
        np.testing.assert_array_equal(file.get_tensor("w"), module.weights["w"])


def test_every_truncation_is_named(saved):
    data = saved.read_bytes()
    for length in [*range(1, 12), *range(12, len(data), 37), len(data) - 1]:
        saved.write_bytes(data[:length])
        assert "cut off" in refusal(ry.load, saved), length


def test_a_flipped_bit_never_gives_another_model(saved):
    data = saved.read_bytes()
    for position in range(0, len(data), 3):
        damaged = bytearray(data)
        damaged[position] ^= 1 << position % 7
        saved.write_bytes(damaged)
        assert "error[bad-file]" in refusal(ry.load, saved), position


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"PK\x03\x04" + bytes(40), "not a .rly file"),
        (b"def main(x):\n    return x\n", "not a .rly file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (safetensors.numpy.save({"w": np.ones(2)}), "holds no relayish program"),
    ],
)
def test_foreign_files(content, cause, tmp_path):
    (tmp_path / "m.rly").write_bytes(content)
    report = refusal(ry.load, tmp_path / "m.rly")
    assert cause in report and "m.rly" in report


def test_a_newer_file_says_to_upgrade(saved):
    rewrite(saved, version="3")
    assert "upgrade relayish" in refusal(ry.load, saved)


def test_loading_runs_no_code(saved, tmp_path):
    marker = tmp_path / "ran"
    rewrite(saved, text=f"x = open({str(marker)!r}, 'w')\ndef main(x):\n    return x\n")
    assert "the program in it is not valid" in refusal(ry.load, saved)
    assert not marker.exists()


def test_paths_that_cannot_be_used(module, saved, tmp_path):
    (tmp_path / "folder.rly").mkdir()
    assert "did you mean `m.rly`" in refusal(ry.load, tmp_path / "n.rly")
    assert "a folder" in refusal(ry.load, tmp_path / "folder.rly")
    assert "a folder" in refusal(ry.save, module, tmp_path / "folder.rly")
    assert "folder does not exist" in refusal(ry.save, module, tmp_path / "no" / "m.rly")
    assert "no such file" in refusal(ry.load, tmp_path / "m.onnx")
    assert "does not write them" in refusal(ry.save, module, tmp_path / "m.keras")
    assert "`.txt` is not" in refusal(ry.save, module, tmp_path / "m.txt")
    assert "no extension" in refusal(ry.load, "m")
    assert "path is needed" in refusal(ry.load, module)
    assert "not a str" in refusal(ry.save, "m.rly", module)
    assert "did you mean `unrolled`" in refusal(ry.save, module, saved, recurrence="unroll")


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    assert "no space left" in refusal(ry.save, total, saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_saving_again_keeps_links_and_permissions(saved):
    link = Path(saved.parent / "link.rly")
    link.symlink_to(saved)
    saved.chmod(0o640)
    ry.save(total, link)
    assert link.is_symlink() and ry.load(saved).inputs == ("tree",)
    assert stat.S_IMODE(saved.stat().st_mode) == 0o640
