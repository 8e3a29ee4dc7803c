"""Columns, colour and tracebacks."""

import io
import os
import pickle
import runpy
import subprocess
import sys

import pytest

import relayish as ry
from relayish.diagnostics import render
from tests.dsl.oracles import define, marked, mistake

MODEL = """\
import relayish as ry
@ry.function
def f(größe: ry.Tensor[2], 幅: ry.Tensor[3]):
\treturn größe, 幅, größe + 幅
"""


def diagnose(path, data):
    path.write_bytes(data)
    return mistake(ry.infer, runpy.run_path(str(path))["f"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_columns_count_characters_and_carets_count_cells(tmp_path, encoding, newline):
    found = diagnose(tmp_path / "model.py", MODEL.replace("\n", newline).encode(encoding))
    span = found.labels[0].span
    assert (span.line, span.column, marked(found.labels[0])) == (4, 19, "größe + 幅")
    assert str(found).splitlines()[2:4] == [
        " 4 |     return größe, 幅, größe + 幅",
        "   |                       ^^^^^^^^^^ Tensor[2] + Tensor[3]",
    ]


@pytest.mark.parametrize(
    ("first", "encoding"),
    [("", "utf-8-sig"), ("# coding: latin-1\n", "latin-1"), ("\f\n", "utf-8")],
)
def test_the_first_line_and_other_encodings(tmp_path, first, encoding):
    line = "import relayish as ry; f = ry.function(lambda: ry.Record(é=1).é + missing)\n"
    found = diagnose(tmp_path / "model.py", (first + line).encode(encoding))
    assert found.labels[0].span.column == line.index("missing") + 1


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "variables", "coloured"),
    [
        (Terminal, {}, True),
        (Terminal, {"NO_COLOR": "1"}, False),
        (Terminal, {"NO_COLOR": ""}, True),
        (Terminal, {"TERM": "dumb"}, False),
        (io.StringIO, {}, False),
    ],
)
def test_colour_only_on_a_terminal_that_wants_it(stream, variables, coloured, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    failure, output = ry.Error("no"), stream()
    render.show(failure.diagnostics, output)
    assert ("\x1b[" in output.getvalue()) == coloured
    assert "\x1b" not in str(failure)


def test_source_text_cannot_drive_a_terminal_or_a_browser():
    found = mistake(ry.infer, define("f = ry.function(lambda: missing)  # \x1b[2J <script>").f)
    assert "\x1b" not in str(found) and "<script>" not in ry.Error(found)._repr_html_()


def test_a_long_line_is_cut_around_its_mark():
    found = mistake(ry.infer, define(f"f = ry.function(lambda: ({'1, ' * 500}missing))").f)
    text, carets = str(found).splitlines()[2:4]
    assert len(text) < 200 and text.index("missing") == carets.index("^")


def test_an_error_crosses_processes():
    failure = ry.Error(mistake(ry.infer, define("f = ry.function(lambda: missing)").f))
    assert str(pickle.loads(pickle.dumps(failure))) == str(failure)


def test_an_uncaught_error_shows_no_library_frame(tmp_path):
    script = tmp_path / "model.py"
    script.write_text(MODEL + "ry.infer(f)\n", "utf-8")
    root = os.path.dirname(os.path.dirname(ry.__file__))
    variables = os.environ | {"PYTHONPATH": root, "PYTHONUTF8": "1"}
    done = subprocess.run(
        [sys.executable, script], capture_output=True, encoding="utf-8", env=variables
    )
    assert done.returncode == 1 and "error[shape-mismatch]" in done.stderr
    assert done.stderr.count("File ") == 1 and root not in done.stderr and "\x1b" not in done.stderr
