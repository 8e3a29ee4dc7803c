"""The command end to end. Nothing here asserts how long anything takes."""

import argparse
import json
import os
from dataclasses import replace

import numpy as np
import pytest

import relayish as ry
from relayish import Tensor, ops
from relayish.bench import cases, command, suite
from relayish.bench.measure import Settings, measure
from relayish.bench.peers import Engine
from relayish.loading.models import Subject

(B,) = ry.dims("B")
QUICK = "--rounds 2 --no-startup"


@ry.function
def scaled(x: Tensor[B, 3]):
    return 2 * x


@ry.function
def bare(x):
    return ops.tanh(x)


class Shape(ry.Data): ...


class Point(Shape):
    x: Tensor[3]


class Pair(Shape):
    left: Shape
    right: Shape


@ry.function
def mirror(shape):
    match shape:
        case Point(x):
            return Point(-x)
        case Pair(left, right):
            return Pair(mirror(right), mirror(left))


def resolve(spec):
    return Subject(name=spec, module=ry.Module(globals()[spec]), params={}, inputs=None)


def bench(line):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(line.split()), resolve)


def test_a_workload_beside_a_peer(capsys, tmp_path):
    model = "mlp:input=7,hidden=6 --batch 3 --size layers=1"
    line = f"{model} --peers onnxruntime --rounds 3 --json --chart {tmp_path}/c.png"
    assert bench(line) == 0
    report = json.loads(capsys.readouterr().out)
    (result,) = report["results"]
    assert result["flops"] == 2 * 3 * (7 * 6 + 6 * 10) and report["peak_flops"]
    own, peer = result["entries"]
    assert (own["engine"], peer["engine"]) == ("relayish", "onnxruntime") == (*report["versions"],)
    for entry in own, peer:
        assert entry["status"] == "ok" and entry["error"] < 1e-5 and len(entry["samples"]) == 3
        assert entry["cold_start"] and entry["warm_start"] and entry["share_of_peak"]
    assert result["ratio"] == peer["median"] / own["median"]
    assert own["peak_memory"] > 2**24
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


def test_models_with_no_peer_are_timed_alone(capsys):
    assert bench(f"scaled mirror {QUICK}") == 0
    shown = capsys.readouterr().out
    assert shown.count("timed alone") == 2 and "x [1, 3]" in shown and "torch" not in shown


def test_a_model_takes_sizes_or_a_file_of_arguments(capsys, tmp_path):
    assert cases.of_model(resolve("scaled"), {"B": 5}, {}, 0).examples[0][0].shape == (5, 3)
    np.savez(tmp_path / "args.npz", x=np.ones((4, 2), np.float32))
    assert bench(f"bare --args {tmp_path}/args.npz --markdown {QUICK}") == 0
    assert r"| bare | x \[4, 2\] | - |" in capsys.readouterr().out


def test_params_may_hold_options(normal):
    @ry.function
    def shifted(x: Tensor[2], w, *, sign=1):
        return x + sign * w

    model = Subject(name="m", module=shifted, params={"w": normal(2), "sign": -1}, inputs=None)
    case = cases.of_model(model, {}, {}, 0)
    (x,) = case.examples[0]
    np.testing.assert_allclose(ry.interpret(case.build(), case.params)(x), x - model.params["w"])


FAKE = """
import os
import numpy as np
def version():
    return "0"
def load(job, threads, cache):
    def call(x):
        {body}
    return call, job["examples"]
"""
RIGHT = "return np.exp(x) / np.exp(x).sum(-1, keepdims=True)"


def test_faulty_peers_are_shown_and_never_timed(tmp_path, monkeypatch):
    bodies = {
        "off": RIGHT + " + 1e-4",
        "raises": "raise ValueError('no')",
        "dies": "print('last words', flush=True); os._exit(3)",
        "right": "print('noise'); " + RIGHT,
    }
    for name, body in bodies.items():
        (tmp_path / f"{name}.py").write_text(FAKE.format(body=body))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    peers = [Engine("absent", "absent", ("no_such_package",)), *(Engine(n, n) for n in bodies)]
    case = cases.of_workload(suite.row_softmax(3, 7))
    report = measure([case, case], Settings(rounds=2, startup=False, peers=peers))
    for result in report.results:
        statuses = [entry.status for entry in result.entries]
        assert statuses == ["ok", "missing", "wrong", "failed", "failed", "ok"]
        assert [len(entry.samples) for entry in result.entries] == [2, 0, 0, 0, 0, 2]
        assert "status 3: last words" in result.entries[4].reason
        assert result.fastest_peer.engine == "right"


def test_a_wrong_result_of_our_own_fails_the_command(monkeypatch, capsys):
    """The worker compiles softmax, while the interpreter is given another function."""
    case = replace(cases.of_workload(suite.row_softmax(3, 7)), module=ry.Module(bare))
    monkeypatch.setattr(command, "_cases", lambda args, resolve: [case])
    assert bench(f"--json {QUICK}") == 1
    printed = capsys.readouterr()
    (entry,) = json.loads(printed.out)["results"][0]["entries"]
    assert entry["status"] == "wrong" and not entry["samples"]
    assert "differs from the interpreter" in printed.err


def test_the_suite_runs_a_list_model_through_asarray(capsys, monkeypatch):
    monkeypatch.setattr(suite, "LSTM_SIZES", [(5, 3, 7, 6)])
    monkeypatch.setattr(suite, "SOFTMAX_SIZES", [(3, 7)])
    assert bench(f"--suite layers --peers none --json {QUICK}") == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(r["name"], r["sizes"]) for r in results] == [
        ("recursive_lstm", "steps 5, batch 3, input 7, hidden 6"),
        ("softmax", "rows 3, columns 7"),
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("lstm --size hiden=3", "did you mean `hidden`"),
        ("lstm:hidden=big", "not 'big'"),
        ("mlp --steps 3", "nothing here has a size `steps`"),
        ("--suite layers --batch 2", "fixed"),
        ("lstm --peers troch", "did you mean `torch`"),
        ("lstm --threads 100000", "cores"),
        ("lstm --chart speed.txt", ".svg"),
        ("lstm --chart no/such/folder/speed.svg", "no folder"),
        ("lstm --treebank trees.txt", "tree_lstm"),
        ("lstm --args args.npz", "model of your own"),
        ("scaled --size C=2", "no open size `C`"),
        ("bare", "--args FILE.npz"),
        ("bare --args no_such_file.npz", "cannot read"),
        (f"bare --args {os.devnull}", "not an .npz"),
    ],
)
def test_options_that_cannot_apply_are_refused(line, words):
    with pytest.raises(ry.Error, match=words):
        bench(line)


@pytest.mark.parametrize(
    "line", ["--steps 0", "--rounds x", "--size 3", "--tolerance nan", "--json --markdown"]
)
def test_malformed_options_are_usage_errors(line):
    with pytest.raises(SystemExit) as caught:
        bench(line)
    assert caught.value.code == 2
