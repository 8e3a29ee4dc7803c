from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import relayish as ry

STRUCTURES = """
import relayish as ry
from relayish import Record, Some

@ry.function
def f(x, p, state):
    h, c = state
    return Record(y=x * p.scale + p.shift, state=(c, h)), Some(x[0])
"""


def expected_states():
    h, found = np.load("h.npy"), []
    for x in np.load("xs.npy"):
        found.append(h := np.tanh(x @ np.float32([[0.5, -1.0], [2.0, 0.25]]) + h))
    return found


@pytest.mark.parametrize(
    "inputs",
    [
        ["xs.npy", "h.npy"],
        ["xs.npy", "--interpret", "h.npy"],
        ["h=h.npy", "xs=xs.npy", "--interpret"],
        ["named.npz", "--interpret"],
        ["ordered.npz", "--interpret"],
        ["xs.npy", "[0.5, -0.5]", "--interpret"],
        ["xs.npy", "--params", "h.safetensors", "--threads", "1"],
    ],
    ids=" ".join,
)
def test_ways_to_give_inputs(relayish, inputs):
    xs, h = np.load("xs.npy"), np.load("h.npy")
    np.savez_compressed("named.npz", h=h, xs=np.asfortranarray(xs.astype(">f8")))
    np.savez("ordered.npz", xs, h)
    safetensors.numpy.save_file({"h": h}, "h.safetensors")
    done = relayish("run", "model.py:rnn", *inputs, "-o", "ys.npy")
    assert done.status == 0 and done.out.startswith("output: List of 4 float32[2]"), done.err
    np.testing.assert_allclose(np.load("ys.npy"), expected_states(), atol=1e-6)


def test_structures_go_in_and_out_by_dotted_names(relayish):
    Path("s.py").write_text(STRUCTURES)
    np.savez("in.npz", **{"p.scale": 2.0, "p.shift": 1.0, "state.0": 3, "state.1": 4})
    assert relayish("run", "s.py", "h.npy", "in.npz", "--interpret", "-o", "out.npz").status == 0
    with np.load("out.npz") as out:
        assert {name: array.tolist() for name, array in out.items()} == {
            "output.0.y": [2, 0], "output.0.state.0": 4, "output.0.state.1": 3,
            "output.1": "Some", "output.1.value": 0.5,
        }  # fmt: skip


def test_a_whole_file_as_one_record(relayish):
    Path("s.py").write_text(STRUCTURES)
    np.savez("p.npz", scale=2.0, shift=1.0)
    done = relayish("run", "s.py", "h.npy", "p=p.npz", "state=(3, 4)", "--interpret")
    assert done.out.startswith("output.0.y: float32[2] [2, 0]\n")


def test_a_saved_model_with_odd_input_names(relayish):
    a, b = ry.var("a.b"), ry.var("x=y:0")
    ry.save(ry.Function([a, b], a - b), "m.rly")
    np.savez("in.npz", **{"a.b": 5})
    assert relayish("run", "m.rly", "in.npz", "x=y:0=-2", "--interpret").out == "output: 7\n"


def test_a_workload_runs_on_its_examples(relayish):
    done = relayish("run", "mlp:batch=3,seed=2", "--interpret", "-o", "y.npy")
    assert done.out.startswith("example input ") and "output: float32[3, " in done.out
    w = ry.workloads.mlp(batch=3, seed=2)
    np.testing.assert_array_equal(np.load("y.npy"), ry.interpret(w.module, w.params)(*w.inputs))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["model.py:rnn"], "needs inputs: xs, h"),
        (["model.py", "xs.npy"], "has several models"),
        (["model.py:rnn", "xs.npy"], "is missing `h`"),
        (["model.py:rnn", "xs.npy", "hh=h.npy"], "has no parameter `hh`"),
        (["model.py:rnn", "xs.npy", "h=h.npy", "h=h.npy"], "given twice"),
        (["model.py:rnn", "x.npy", "h.npy"], "did you mean `xs.npy`"),
        (["model.py:rnn", "xs.csv", "h.npy"], "is not an input"),
        (["model.py:rnn", "cut.npy", "h.npy"], "cut off"),
        (["model.py:rnn", "cut.npz"], "cut off"),
        (["model.py:rnn", "text.npy", "h.npy"], "not a NumPy file"),
        (["model.py:rnn", "objects.npy", "h.npy"], "holds Python objects"),
        (["model.py:rnn", "strings.npy", "h.npy"], "cannot hold"),
        (["model.py:rnn", "xs.npy", "Tensor[2]"], "needs a value"),
        (["model.py:rnn", "xs.npy", "[1, 2, 3]"], "error[shape-mismatch]"),
        (["model.py:rnn", "xs.npy", "--params", "h.npy"], "has no names"),
        (["model.py:rnn", "xs.npy", "h.npy", "-o", "y.txt"], ".npy or .npz"),
        (["model.py:rnn", "xs.npy", "h.npy", "-o", "no/y.npy"], "folder does not exist"),
        (["model.py:twice", "table.npy", "0", "-o", "y.npy"], "write y.npz"),
        (["model.py:twice", "table.npy", "2"], "row = table[i]"),
    ],
)
def test_mistakes(relayish, words, expected):
    np.save("table.npy", np.ones((3, 2)))
    np.save("objects.npy", np.array([{}, 1]))
    np.save("strings.npy", np.array([["a", "b"]]))
    np.savez("whole.npz", xs=np.ones(9))
    Path("cut.npy").write_bytes(Path("xs.npy").read_bytes()[:-5])
    Path("cut.npz").write_bytes(Path("whole.npz").read_bytes()[:-30])
    Path("text.npy").write_text("1 2 3")
    done = relayish("run", *words, "--interpret")
    assert done.status == 1 and expected in done.err, done.err
    assert not list(Path().glob("y.*"))


def test_a_tilde_that_the_shell_left_is_the_home_folder(relayish, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    np.savez("h.npz", h=np.load("h.npy"))
    words = ["~/model.py:rnn", "xs=~/xs.npy", "--params=~/h.npz", "--output=~/ys.npy"]
    assert relayish("run", *words, "--interpret").status == 0
    np.testing.assert_allclose(np.load("ys.npy"), expected_states(), atol=1e-6)


def test_bfloat16_weights_are_widened(relayish):
    safetensors.torch.save_file({"h": torch.tensor([0.5, -0.5]).bfloat16()}, "h.safetensors")
    words = ["model.py:rnn", "xs.npy", "--params", "h.safetensors", "-o", "ys.npy"]
    assert relayish("run", *words, "--interpret").status == 0
    np.testing.assert_allclose(np.load("ys.npy"), expected_states(), atol=1e-6)


def test_a_dtype_that_cannot_be_read_is_named(relayish):
    safetensors.torch.save_file({"h": torch.ones(2).to(torch.float8_e5m2)}, "h.safetensors")
    np.save("raw.npy", np.zeros(2, "V2"))
    assert "dtype F8_E5M2" in relayish("run", "model.py:rnn", "xs.npy", "h.safetensors").err
    assert "bfloat16" in relayish("run", "model.py:rnn", "xs.npy", "raw.npy").err


def test_following_a_hint_helps(relayish):
    Path("m.py").write_text("import relayish as ry\nmain = ry.function(lambda x: x[0] + x[1])")
    hint = relayish("run", "m.py", "--seed", "1").err
    assert "x=FILE.npy" in hint and "--args" not in hint
    assert relayish("run", "m.py", "x=h.npy", "--seed", "1", "--interpret").status == 0
    assert "add --seed 0" in relayish("run", "m.py", "Tensor[2]").err
    assert relayish("run", "m.py", "Tensor[2]", "--seed", "0", "--interpret").status == 0
