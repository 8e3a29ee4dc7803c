import json
import subprocess
import sys
from pathlib import Path

import pytest

HEADER = "import relayish as ry\nfrom relayish import Tensor, ops\n"
WRONG = """
@ry.function
def inner(é: Tensor[2, 3], w: Tensor[4, 5]):
    return é @ w

@ry.function
def outer(x, w):
    return inner(x, w)

@ry.function
def other(x):
    return ops.tanhh(x)

@ry.function
def needs_option(x, *, axis):
    return ops.sum(x, axis=axis)
print("loading")
"""


def test_a_good_model_prints_its_type(relayish):
    done = relayish("check", "model.py:lookup")
    assert (done.status, done.out) == (0, "ok: lookup(table: Tensor[3, 2], i: int) -> Tensor[2]\n")
    assert relayish("check", "model.py").out.count("ok: ") == 5


def test_inputs_may_be_files_or_types(relayish):
    done = relayish("check", "model.py:cell", "Tensor[B, 2]", "h=h.npy")
    assert done.out.endswith("-> Tensor[B, 2]\n")
    done = relayish("check", "model.py:cell", "Tensor[7]", "h.npy")
    assert done.status == 1 and "7" in done.err and "x @ W" in done.err


def test_a_whole_file_reports_each_mistake_once(relayish):
    Path("wrong.py").write_text(HEADER + WRONG, "utf-8")
    done = relayish("check", "wrong.py")
    assert done.status == 1 and done.out == "" and done.err.endswith("\n2 errors\n")


def test_json(relayish):
    Path("wrong.py").write_text(HEADER + WRONG, "utf-8")
    done = relayish("check", "--json", "wrong.py:outer")
    (problem,) = json.loads(done.out)["diagnostics"]
    assert (done.status, problem["code"]) == (1, "shape-mismatch")
    assert problem["labels"][0]["span"] == {
        "file": str(Path("wrong.py").absolute()),
        "line": 6, "column": 12, "end_line": 6, "end_column": 17,
    }  # fmt: skip
    assert json.loads(relayish("check", "model.py", "--json").out)["ok"] is True
    missing = json.loads(relayish("check", "nope.py", "--json").out)
    assert missing["ok"] is False and missing["diagnostics"][0]["code"] == "bad-file"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"x = 1\ndef f(:\n", ["error[syntax]", "user.py:2:7", "def f(:"]),
        (b"if x:\n\ty = 1\n        z = 2\n", ["error[syntax]", "user.py:3"]),
        (b"import json\ndef g():\n    return json.loads('{')\ng()\n",
         ["JSONDecodeError", "user.py:3:12", "called from user.py:4"]),
        (b"import relayish as ry\nry.funtion\n", ["AttributeError", "did you mean `function`"]),
        (b"import no_such_package\n", ["ModuleNotFoundError", "user.py:1:1"]),
        (b"import sys\nsys.exit(0)\n", ["exits", "__main__"]),
        (b"x = 1\n# caf\xe9\n", ["not Python text", "UTF-8"]),
        ("x = 1\n".encode("utf-16"), ["not Python text", "UTF-8"]),
        (b"x = 1\n", ["has no `f`", "@ry.function"]),
        (b"def f(x):\n    return x\n", ["decorate it with @ry.function"]),
    ],
)  # fmt: skip
def test_trouble_in_the_users_python_is_a_report(relayish, text, expected):
    Path("user.py").write_bytes(text)
    done = relayish("check", "user.py:f")
    assert done.status == 1 and all(part in done.err for part in expected), done.err
    assert "relayish/" not in done.err and "decoder.py" not in done.err


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("model.py:rn", "did you mean `rnn`"),
        ("modle.py:rnn", "did you mean `model.py`"),
        ("model:rnn", "did you mean `model.py:rnn`"),
        ("lstmm", "did you mean `lstm`"),
        ("lstm:hiden=3", "did you mean `hidden`"),
        ("lstm:hidden=big", "needs a number"),
        ("m.onnx", "no such file"),
        ("xs.npy", "not the extension of a model file"),
    ],
)
def test_a_model_that_cannot_be_found(relayish, model, expected):
    done = relayish("check", model)
    assert done.status == 1 and expected in done.err and f"relayish check {model}" in done.err


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r"), ("latin-1", "\r\n")])
def test_encodings_line_ends_and_neighbouring_modules(relayish, encoding, newline):
    Path("sub").mkdir()
    Path("sub/neighbour_of_user.py").write_text("SCALE = 3")
    text = "# coding: latin-1\n" * (encoding == "latin-1") + HEADER
    text += "from neighbour_of_user import SCALE\n@ry.function\ndef f(é):\n\treturn é * SCALE\n"
    Path("sub/user.py").write_text(text, encoding, newline=newline)
    assert relayish("run", "sub/user.py", "é=2", "--interpret").out == "output: 6\n"


def test_as_a_process(relayish):
    def process(*words):
        command = [sys.executable, "-m", "relayish", *words]
        return subprocess.run(
            command, capture_output=True, text=True, cwd=Path(__file__).parents[2]
        )

    done = process("check", f"{Path.cwd()}/model.py:cell", "1", "2", "3")
    assert done.returncode == 1 and "error[arity]" in done.stderr
    assert "runpy" not in done.stderr and "\x1b" not in done.stderr
    assert process("chekc").returncode == 2
