"""The commands on imported files. Nothing here asserts how long anything takes."""

import io
import json
import re
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import relayish as ry
from relayish import Tensor, ops
from relayish.bench import cases, published, reference
from relayish.bench.measure import Settings
from relayish.bench.peers import PEERS
from relayish.bench.processes import Worker
from relayish.verify.verdict import verify
from relayish.workloads.samples import sample_inputs

TEXT = """
<ir_version: 8, opset_import: ["" : 17]>
two (float[?, ?, 3] x) => (float[?, ?, 3] file, int64[?, ?] best) {
    file = %s (x)
    best = ArgMax <axis = -1, keepdims = 0> (x)
}
"""


@pytest.fixture
def two(tmp_path):
    def write(operator="Tanh"):
        onnx.save(onnx.parser.parse_model(TEXT % operator), path := tmp_path / f"{operator}.onnx")
        return path

    return write


def test_verify_reports_each_output_and_both_speeds(relayish, two):
    done = relayish("verify", str(two()), "--rounds", "1", "--size", "steps=5", "--json")
    outcome = json.loads(done.out)
    assert done.status == 0 and outcome["against"] == f"onnxruntime {onnxruntime.__version__}"
    assert [(o["name"], o["shape"]) for o in outcome["outputs"]] == [
        ("file", [1, 5, 3]),
        ("best", [1, 5]),
    ]
    assert outcome["ratio"] == outcome["seconds"]["onnxruntime"] / outcome["seconds"]["relayish"]


def test_verify_notices_a_model_that_was_read_wrongly(two, normal):
    x = normal(2, 4, 3)
    case = cases.of_file("two", two(), ry.load(two()), [(x,)])
    case = replace(case, peer_job={**case.peer_job, "path": str(two("Relu"))})
    wrong, right = verify(case, ["file", "best"], Settings(rounds=0, startup=False)).outputs
    assert wrong.problem and not right.problem
    assert wrong.error == pytest.approx(np.abs(np.tanh(x) - np.maximum(x, 0)).max(), abs=1e-6)


def test_verify_takes_the_outputs_of_litert_in_signature_order(relayish, assets):
    done = relayish("verify", str(assets / "keras_cases/k3_lstm_state.tflite"), "--rounds", "0")
    assert done.status == 0 and done.out.count(", ok") == 3 and "matches litert" in done.out


def test_verify_names_a_missing_runtime(relayish, two, monkeypatch):
    absent = [replace(peer, needs=("no_such_runtime",)) for peer in PEERS]
    monkeypatch.setattr("relayish.verify.verdict.PEERS", absent)
    done = relayish("verify", str(two()))
    assert done.status == 1 and "needs no_such_runtime" in done.err and "[bench]" in done.err


def test_run_seeds_the_inputs_and_keeps_the_outputs_names(relayish, two):
    done = relayish("run", str(two()), "--interpret", "-o", "out.npz")
    assert "example input x: float32[1, 16, 3]" in done.out
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["file"].argmax(-1), saved["best"])


def test_a_notice_is_one_line(relayish, assets):
    done = relayish("check", str(assets / "models/dtln/model_quant_1.tflite"))
    assert done.status == 0 and "Tensor[1, 1, 257]" in done.out
    assert done.err.startswith("warning: ") and done.err.count("\n") == 1


def test_show_and_the_prompt_take_a_file(relayish, assets, monkeypatch):
    path = str(assets / "keras_cases/k2_gru_dynT.keras")
    assert "composite='gru'" in relayish("show", path).out
    monkeypatch.setattr(sys, "stdin", io.StringIO(":type\nmodel(np.ones((1, 9, 3))).shape\n"))
    out = relayish("repl", path).out
    assert "-> Tensor[1, steps, 4]" in out and "(1, 9, 4)" in out


def test_seeded_inputs_suit_silero(assets):
    module = ry.load(assets / "models/silero/silero_vad.onnx")
    x, state, rate = sample_inputs(module, {}, {"batch": 3}).values()
    assert (len(x), state.shape, rate) == (3, (2, 3, 128), 16000)


def test_floats_that_are_ids_are_seeded_as_ids():
    table = np.eye(5, dtype=np.float32)

    @ry.function
    def embed(ids: Tensor[40]):
        return ops.take(table, ids.astype(ry.int32), axis=0)

    ids = sample_inputs(ry.Module(embed), {}, {})["ids"]
    assert ids.dtype == np.float32 and {1, 2} <= set(ids) <= {1, 2, 3, 4}


def test_a_streamed_case_gives_its_peers_the_same_work(assets, monkeypatch):
    monkeypatch.setattr(published, "CLIP_FRAMES", 3)
    case = published.streamed(assets / "models/silero/silero_vad.onnx", 0)
    assert case.examples[0][0].shape == (3, 1, 576)
    expected, _ = reference.interpret(case.module, {}, case.examples)
    worker = Worker(PEERS[0], 1)
    try:
        worker.ask("load", worker.ask("export", case.peer_job))
        assert reference.compare(worker.ask("outputs"), expected, 1e-4)[1] == ""
    finally:
        worker.close()


def test_verify_shows_what_quantizing_costs_and_gains(relayish):
    words = "verify", "gru:steps=4", "--quantize", "int8", "--rounds", "1"
    done = relayish(*words)
    assert done.status == 0
    assert re.search(r"max error \d.*\nspeed.*float32.*as fast\nweights: .*2\d% of", done.out)
    strict = relayish(*words, "--tolerance", "1e-7", "--json")
    before, after = json.loads(strict.out)["weight_bytes"]
    assert strict.status == 1 and after < before / 3


def test_other_commands_quantize(relayish):
    assert relayish("convert", "gru:steps=4", "small.rly", "--quantize", "float16").status == 0
    assert "stored='float16'" in relayish("show", "small.rly").out
    assert "is int8" in relayish("show", "gru", "--quantize", "int8", "--explain").out
    assert "output: float32[1, 1]" in relayish("run", "gru", "--quantize", "int8").out


def test_verify_an_integer_file(relayish, assets):
    done = relayish(
        "verify", str(assets / "models/mlperf_kws/kws_ref_model.tflite"), "--rounds", "0"
    )
    assert done.status == 0 and "int8[1, 49, 10, 1] in [-128, 127]" in done.out
