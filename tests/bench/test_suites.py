"""The suites, at sizes that cost little. Nothing here asserts how long anything takes."""

import contextlib
import json

import numpy as np
import pytest

from relayish.bench import cases, quantized, reference, spellings, starting
from relayish.bench.measure import Settings, measure
from relayish.bench.peers import PEERS
from relayish.bench.processes import Worker, usable_cores
from relayish.bench.results import Entry, Result
from tests.bench.test_command import QUICK, bench

SMALL = 5, 3, 7, 6


def test_every_spelling_is_the_same_lstm():
    case = spellings.spelt(*SMALL)
    expected, flops = reference.interpret(case.module, case.params, case.examples)
    assert {"concatenate", "fold", "nn", "einsum", "columns"} < case.variants.keys()
    for variant in case.variants.values():
        got, its_flops = reference.interpret(variant.module, variant.params, case.examples)
        assert reference.compare(got, expected, 1e-5)[1] == "" and its_flops == flops


def test_spellings_are_timed_in_one_case_and_are_not_peers():
    case = spellings.spelt(*SMALL)
    for name in case.variants.keys() - {"fold"}:
        del case.variants[name]
    (result,) = measure([case], Settings(rounds=2, startup=False, peers=[])).results
    assert [(e.engine, len(e.samples)) for e in result.entries] == [
        ("relayish", 2),
        ("relayish: fold", 2),
    ]
    assert result.fastest_peer is None and "slowest spelling" in result.note


def test_a_faster_spelling_does_not_lower_the_speed():
    entries = [Entry("a", samples=[2.0]), Entry("b", samples=[1.0], variant=True)]
    result = Result("m", "", 0, [*entries, Entry("peer", samples=[4.0])])
    assert [result.ratio(entry) for entry in result.spellings] == [2, 4]


def test_jax_computes_the_invented_cell():
    case = cases.of_workload(spellings.invented(*SMALL))
    expected, _ = reference.interpret(case.module, case.params, case.examples)
    assert np.abs(expected[0][0]).max() > 0.1
    with contextlib.closing(Worker(next(p for p in PEERS if p.name == "jax"), 1)) as worker:
        worker.ask("load", case.peer_job)
        assert reference.compare(worker.ask("outputs"), expected, 1e-5)[1] == ""


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_two_threads_beside_one(capsys):
    assert bench(f"scaled --scaling --json {QUICK}") == 0
    report = json.loads(capsys.readouterr().out)
    two, one = report["results"][0]["entries"]
    assert report["threads"] == 2 and one["engine"] == "relayish, 1 thread"
    assert report["results"][0]["ratio"] == one["median"] / two["median"]


def test_a_start_is_timed_cold_and_warm_beside_onnxruntime(tmp_path):
    case = next(starting.start(tmp_path, 0, print))
    peers = [peer for peer in PEERS if peer.name == "onnxruntime"]
    (result,) = measure([case], Settings(rounds=1, warm_starts=2, peers=peers)).results
    assert [entry.status for entry in result.entries] == ["ok", "ok"]
    assert all(e.cold_start and e.warm_start and e.peak_memory for e in result.entries)


def test_the_quantized_suite_has_int8_peers_and_measures_errors(monkeypatch, assets):
    monkeypatch.setattr(quantized, "LSTM_SIZES", [(3, 1, 32, 32)] * 3)
    monkeypatch.setattr(quantized, "_CELLS", {"steps": 3, "batch": 1, "input": 32, "hidden": 32})
    cells = list(quantized.cells(0))
    report = measure([cells[0], cells[3]], Settings(rounds=1, startup=False))
    assert [r.fastest_peer.engine for r in report.results] == ["onnxruntime", "relayish, float32"]
    assert all(1e-4 < entry.error < 0.05 for entry in report.results[0].entries)
    assert report.instructions
    skipped = []
    files = list(quantized.files(assets / "models", 0, skipped.append))
    assert len(files) + len(skipped) == len(quantized.FILES) and len(files) >= 6


def test_onnxruntimes_loops_give_the_tokens_of_ours(tmp_path, normal):
    from relayish.bench import decoders
    from relayish.bench.peers import on_onnxruntime
    from tests.examples.test_decoders import tiny_gpt2, tiny_whisper

    tiny_gpt2(tmp_path / "gpt2", positions=40)
    tiny_whisper(tmp_path / "whisper")
    for case in (
        next(decoders.gpt2(tmp_path, 0, str(tmp_path / "gpt2"), prompts=[5])),
        next(decoders.whisper(tmp_path, normal(9000) / 8, str(tmp_path / "whisper"))),
    ):
        expected, _ = reference.interpret(case.module, {}, case.examples)
        run, (example,) = on_onnxruntime.load(on_onnxruntime.export(case.peer_job), 1, None)
        assert len(expected[0][0]) > 3 and reference.compare([run(*example)], expected, 0)[1] == ""


def test_rounding_may_change_how_many_tokens_there_are():
    got, expected = [[np.arange(2)]], [[np.arange(3)]]
    assert reference.compare(got, expected, 0, floats_only=True)[1] == ""
    assert "shape" in reference.compare(got, expected, 0)[1]
