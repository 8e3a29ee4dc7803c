import shutil
import sys
from xml.etree import ElementTree

import pytest

import relayish as ry
from relayish.display.graph import as_dot, as_svg
from tests.repl import sample

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
SVG = "{http://www.w3.org/2000/svg}"


def texts(svg, kind):
    groups = [g for g in ElementTree.fromstring(svg).iter(SVG + "g") if g.get("class") == kind]
    return [text.text for group in groups for text in group.iter(SVG + "text")]


@needs_dot
def test_functions_loops_and_branches_are_boxes():
    svg = as_svg(ry.Module(sample.logs)._program)
    assert texts(svg, "cluster") == ["logs", "loop", "match", "case Nil()", "case Cons(x, _)"]
    assert {"shifted = subtract", "log", "return"} <= set(texts(svg, "node"))
    svg = as_svg(ry.Module(sample.rnn)._program)
    assert {"W", "Tensor[2, 2]", "h = call cell"} <= set(texts(svg, "node"))


@needs_dot
def test_names_stay_text():
    names = ["a/b:0", '"];x[label="', "<b>&amp;</b>", "\\N\\", "größe", "{a|b}", "new\nline"]
    inputs = [ry.var(name) for name in names]
    svg = as_svg(ry.Module(ry.Function(inputs, tuple(inputs)))._program)
    assert set(texts(svg, "node")) == {*names[:-1], "new\\nline", "pack", "return"}


def test_what_is_missing_is_named(monkeypatch):
    program = ry.Module(sample.cell)._program
    monkeypatch.setenv("PATH", "")
    assert "matmul" in as_dot(program)
    with pytest.raises(ry.Error, match="(?s)missing-dependency.*`dot`"):
        as_svg(program)
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(ry.Error, match=r'pip install ".\[graphviz\]"'):
        as_svg(program)


def test_a_huge_graph_is_refused_before_dot_hangs():
    x = total = ry.var("x")
    for _ in range(3000):
        total = total + 1
    with pytest.raises(ry.Error, match="too many to lay out"):
        as_svg(ry.Module(ry.Function([x], total))._program)
