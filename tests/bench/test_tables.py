"""The figures and their presentation, on samples that are made up."""

import io
import json
from xml.etree import ElementTree

import pytest
from rich.console import Console

from relayish.bench import chart, tables
from relayish.bench.results import Entry, Report, Result

NAME = "a|b [/red] $x^$ <i>"


@pytest.fixture
def report():
    own = Entry("relayish", samples=[1e-3, 2e-3, 2e-3, 3e-3, 9e-3])
    own.cold_start, own.warm_start, own.peak_memory = 4.0, 0.5, 3 * 2**20
    entries = [
        own,
        Entry("onnxruntime", samples=[1e-3]),
        Entry("openvino", "wrong", "it is off", samples=[1e-9]),
        Entry("torch", samples=[4e-3]),
        Entry("jax", "unsupported", "no trees"),
    ]
    alone = Result(NAME, "x [2]", 0, [Entry("relayish", samples=[5e-6])], "Timed alone.")
    results = [Result("tree_lstm", "leaves 3", 1e7, entries), alone]
    return Report("A processor", 2, 1, 5, 1e10, None, {"relayish": "1"}, results)


def test_figures(report):
    first, alone = json.loads(json.dumps(report.as_json(), allow_nan=False))["results"]
    assert first["fastest_peer"] == "onnxruntime" and first["ratio"] == 0.5
    own = first["entries"][0]
    assert [own["median"], own["spread"], own["share_of_peak"]] == pytest.approx([2e-3, 0.5, 0.5])
    assert first["entries"][2]["median"] is None
    assert alone["ratio"] is None and alone["entries"][0]["share_of_peak"] is None


def test_terminal(report):
    console = Console(file=io.StringIO(), width=80)
    tables.show(report, console)
    lines = [" ".join(line.split()) for line in console.file.getvalue().splitlines()]
    assert "relayish 2.00 ms 50% 0.50x 50% 4.00 s 500 ms 3 MiB" in lines
    assert {"jax: cannot run: no trees", "Timed alone.", f"{NAME} x [2]"} <= set(lines)


def test_markdown(report):
    lines = tables.markdown(report).splitlines()
    cells = "0.50x | 50% | 2.00 ms (50%) | 1.00 ms | wrong result | 4.00 ms | cannot run"
    assert f"| tree_lstm | leaves 3 | {cells} |" in lines
    assert "| tree_lstm | leaves 3 | 4.00 s / 500 ms / 3 MiB | - | - | - | - |" in lines
    assert any(line.startswith(r"| a\|b \[/red\] $x^$ \<i\> | x \[2\] | - |") for line in lines)


def test_chart(report, tmp_path):
    (axes,) = chart.draw(report).axes
    assert [bar.get_width() for bar in axes.patches] == [0.5, 1, 0.25, 1]
    chart.save(report, tmp_path / "chart.svg")
    assert ElementTree.parse(tmp_path / "chart.svg").getroot().tag.endswith("svg")


def test_durations():
    shown = map(tables.duration, [1.234e-6, 9.9996e-4, 0.0123, 123.4])
    assert list(shown) == ["1.23 µs", "1.00 ms", "12.3 ms", "123 s"]
