"""Every peer computes what the interpreter does, and what a comparison accepts."""

import contextlib
import sys

import numpy as np
import pytest

from relayish import workloads
from relayish.bench import cases, reference, suite
from relayish.bench.peers import PEERS, Engine
from relayish.bench.processes import Refused, Worker, current_core
from tests.workloads.oracles import SMALL

BUILT = [peer for peer in PEERS if peer.only != ("file",)]
MAKERS = {
    **{name: lambda n=name: getattr(workloads, n)(**SMALL[n]) for name in workloads.WITH_PEERS},
    "beams that all end": lambda: workloads.seq2seq(**SMALL["seq2seq"], seed=1),
    "recursive_lstm": lambda: suite.recursive_lstm(5, 3, 7, 6),
    "one step": lambda: suite.recursive_lstm(1, 1, 7, 6),
    "softmax": lambda: suite.row_softmax(3, 7),
}


@pytest.fixture(scope="module")
def workers():
    with contextlib.ExitStack() as stack:
        yield {p.name: stack.enter_context(contextlib.closing(Worker(p, 1))) for p in BUILT}


@pytest.mark.parametrize("name", MAKERS)
def test_peers_agree_with_the_interpreter(name, workers):
    case = cases.of_workload(MAKERS[name]())
    expected, _ = reference.interpret(case.module, case.params, case.examples)
    ran = []
    for peer, worker in workers.items():
        try:
            worker.ask("load", worker.ask("export", case.peer_job))
        except Refused as refusal:
            assert refusal.status == "unsupported", refusal.reason
            continue
        assert reference.compare(worker.ask("outputs"), expected, 1e-5)[1] == "", peer
        ran.append(peer)
    graphs = ["onnxruntime", "openvino", "torch", "jax"]
    few = {"tree_lstm": ["torch", "numpy"]} | {n: ["jax"] for n in ("mamba", "min_gru", "mlstm")}
    assert ran == few.get(name, graphs)


PROBE = """
import os, sys
import numpy, peers.on_numpy, peers.numerics
def version():
    numpy.ones((400, 400)) @ numpy.ones((400, 400))
    threads, cores = len(os.listdir("/proc/self/task")), len(os.sched_getaffinity(0))
    return threads, cores, "relayish" in sys.modules, os.environ["ORT_DISABLE_TELEMETRY"]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_worker_has_one_thread_one_core_and_no_relayish(tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text(PROBE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    with contextlib.closing(Worker(Engine("probe", "probe"), 1, current_core())) as worker:
        assert worker.ask("version") == "(1, 1, False, '1')"


@pytest.mark.parametrize(
    ("got", "right", "words"),
    [
        ([[1.0, np.nan, -np.inf]], [[1.000001, np.nan, -np.inf]], None),
        ([[1000.001, 0.0]], [[1000.0, 0.0]], None),
        ([[0.0001]], [[0.0]], "off by 1.0e-04"),
        ([[np.nan]], [[0.0]], "not finite"),
        ([[0.0]], [[np.nan]], "must be equal"),
        ([[10**9 + 1]], [[10**9]], "must be equal"),
        ([[[1.0]]], [[1.0]], "shape"),
        ([1.0, 1.0], [1.0], "2 outputs"),
    ],
)
def test_comparison(got, right, words):
    _, problem = reference.compare([got], [list(map(np.array, right))], 1e-5)
    assert words in problem if words else not problem


def test_work_is_counted_from_the_products():
    def flops(workload):
        return reference.interpret(workload.module, workload.params, workload.examples)[1]

    assert flops(suite.recursive_lstm(5, 3, 7, 6)) == 2 * 5 * 3 * (7 + 6) * 4 * 6
    convolutions = 9 * (64 * 1 * 1 + 16 * 1 * 2 + 4 * 2 * 4)
    lstms, head = 2 * 2 * 4 * ((4 + 1) + (2 + 1)), 2 * 2 * 3
    crnn = workloads.crnn(steps=2, height=8, channels=1, hidden=1, classes=3)
    assert flops(crnn) == 2 * (convolutions + lstms + head)
