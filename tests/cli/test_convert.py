import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import relayish as ry
from tests.formats.exporting.runtimes import assert_gives, operators, runner


def counts(text):
    return {
        name: (int(a), int(b)) for name, a, b in re.findall(r"^(\S+) +(\d+) +(\d+)$", text, re.M)
    }


def test_a_while_becomes_circles_gru(relayish, assets):
    source = assets / "keras_cases" / "k3_gru_seq.tflite"
    result = relayish("convert", str(source), "gru.circle")
    assert result.status == 0 and re.match(
        r"GRU\(3 -> 4\) from .*WHILE.*: written as GRU\n", result.out
    )
    before, after = operators(source), operators(Path("gru.circle"))
    table = {name: (before[name], after[name]) for name in before | after}
    assert counts(result.out) == table | {"total": (before.total(), after.total())}
    assert "warning: ONE's micro runtime" in result.err


@pytest.mark.parametrize(
    "form, written", [("fused", "LSTM"), ("loop", "Loop"), ("unrolled", "separate steps")]
)
def test_a_workload_in_each_form(relayish, form, written):
    result = relayish("convert", "lstm:input=4,hidden=6,steps=3", "m.onnx", "--recurrence", form)
    assert result.out.startswith(f"LSTM(4 -> 6): written as {written}\n") and not result.err
    module, params, inputs = ry.workloads.lstm(input=4, hidden=6, steps=3)
    assert_gives(runner(Path("m.onnx"))(*inputs), ry.interpret(module, params)(*inputs))


def test_a_type_fixes_the_batch_that_the_fused_lstm_needs(relayish):
    relayish("convert", "bilstm:input=4,hidden=6", "m.onnx")
    assert (
        "because UNIDIRECTIONAL_SEQUENCE_LSTM needs a fixed batch"
        in relayish("convert", "m.onnx", "m.tflite").out
    )
    result = relayish("convert", "m.onnx", "m.tflite", "Tensor[T, 2, 4]")
    assert counts(result.out)["LSTM"] == (1, 0)
    assert counts(result.out)["UNIDIRECTIONAL_SEQUENCE_LSTM"] == (0, 2)
    assert result.err.count("keeps its state between calls") == 1
    xs = np.linspace(-1, 1, 56, dtype=np.float32).reshape(7, 2, 4)
    assert_gives(runner(Path("m.tflite"))(xs), runner(Path("m.onnx"))(xs)[0])


def test_a_length_and_a_detour_through_rly(relayish):
    relayish("convert", "gru:input=4,hidden=6", "loop.onnx", "--recurrence", "loop")
    assert "GRU(4 -> 6)" in relayish("convert", "loop.onnx", "m.rly").out
    assert "cannot-unroll" in relayish("convert", "m.rly", "m.onnx", "--recurrence=unrolled").err
    assert relayish("convert", "m.rly", "m.onnx", "--recurrence=unrolled", "--length=3").status == 0
    assert (
        operators(Path("m.onnx"))["Tanh"] == 3 and onnx.load("m.onnx").graph.input[0].name == "xs"
    )
    xs = np.linspace(-1, 1, 24, dtype=np.float32).reshape(3, 2, 4)
    assert_gives(runner(Path("m.onnx"))(xs), runner(Path("loop.onnx"))(xs)[0])


@pytest.mark.parametrize(
    "words, cause",
    [
        (["lstm", "m.keras"], "does not write them"),
        (["lstm", "nowhere/m.onnx"], "its folder does not exist"),
        (["missing.onnx", "m.tflite"], "no such file"),
        (["tree_lstm", "m.onnx"], "cannot express a tree"),
        (["lstm", "m.onnx", "--length", "3"], "--length goes with"),
        (["lstm", "m.onnx", "Tensor[3, 2, 5]"], "shape-mismatch"),
    ],
)
def test_a_failure_writes_nothing(relayish, words, cause):
    before = set(Path().iterdir())
    result = relayish("convert", *words)
    assert (result.status, result.out) == (1, "") and cause in result.err
    assert set(Path().iterdir()) == before
