import ast
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import relayish as ry
from relayish.passes.pipeline import STAGES

SMALL = "lstm:steps=3,batch=2,input=5,hidden=4"


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_reads_back_and_runs(relayish, stage):
    done = relayish("show", "model.py:logs", "Tensor[T, 2]", "--stage", stage)
    xs = np.load("xs.npy").astype(np.float32) + 2
    np.testing.assert_allclose(ry.parse(done.out)(xs), np.log(xs - 1).sum(), 1e-6)


def test_types_on_and_off(relayish):
    assert "row = table[i]" in relayish("show", "model.py:lookup").out
    assert "row: Tensor[2] = table[i]" in relayish("show", "model.py:lookup", "--types").out
    assert "def lookup(table, i):" in relayish("show", "model.py:lookup", "--no-types").out


def test_recursion_becomes_a_loop(relayish):
    assert "while True" not in relayish("show", "model.py:rnn", "--stage", "core").out
    assert "while True" in relayish("show", "model.py:rnn", "--stage", "loops").out


def test_source_and_explain(relayish):
    words = ("show", "model.py:rnn", "xs.npy", "h.npy")
    assert relayish(*words, "--source", "-o", "code.py").out == "wrote code.py\n"
    assert any(
        isinstance(node, ast.FunctionDef) for node in ast.parse(Path("code.py").read_text()).body
    )
    assert "model.py" in relayish(*words, "--explain").out


def test_recurrence(relayish):
    fused, loop, unrolled = (
        relayish("show", SMALL, "--recurrence", form).out for form in ("fused", "loop", "unrolled")
    )
    assert "composite=" in fused and "composite=" not in loop + unrolled
    assert "while True" in loop and "while True" not in unrolled
    assert unrolled.count("tanh(") == 2 * 3
    words = ("show", "model.py:rnn", "--recurrence", "unrolled")
    assert relayish(*words, "h=h.npy", "xs=xs.npy", "--stage", "core").out.count("tanh(") == 4
    assert relayish(*words, "List[Tensor[2]]", "h.npy", "--length", "5").out.count("tanh(") == 5
    assert "cannot-unroll" in relayish(*words, "List[Tensor[2]]", "h.npy").err


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
@pytest.mark.parametrize("words", [("-o", "g.svg"), ("--svg", "g.svg")])
def test_svg(relayish, words):
    assert relayish("show", SMALL, "--stage", "optimised", *words).status == 0
    assert "loop" in ElementTree.parse("g.svg").getroot().itertext()


def test_options_that_do_not_apply_are_refused(relayish):
    assert relayish("show", "model.py:rnn", "--source", "--stage", "core").status == 1
    assert relayish("show", "model.py:rnn", "--length", "3").status == 1


@pytest.mark.parametrize("name", ry.workloads.WITH_PEERS)
def test_every_workload_is_checked_and_drawn(relayish, name):
    assert relayish("check", name).out.startswith(f"ok: {name}(")
    assert relayish("show", name, "--dot").out.startswith("digraph")


def test_bench_is_a_command(relayish):
    done = relayish("bench", "model.py:nothing")
    assert done.status == 1 and "has no `nothing`" in done.err


def test_the_program_after_a_pass_and_the_time_of_each(relayish):
    assert "while True" not in relayish("show", "model.py:rnn", "--after", "expand").out
    assert "while True" in relayish("show", "model.py:rnn", "--after", "make_loops").out
    times = relayish("show", "model.py:rnn", "--passes").out
    assert all(re.search(rf"^{name} .*\d", times, re.M) for name in ("make_loops", "hoist", "fuse"))
    assert relayish("show", "model.py:rnn", "--after", "fuse", "--source").status
