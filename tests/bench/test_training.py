"""`relayish bench --train`. Nothing here asserts how long anything takes."""

import contextlib
import json
import os

import numpy as np
import pytest

import relayish as ry
from relayish import workloads
from relayish.bench import cases, reference, training
from relayish.bench.peers import TRAINING_PEERS
from relayish.bench.processes import Refused, Worker
from relayish.bench.results import Entry, Report, Result
from relayish.cli import main
from relayish.loading.models import Subject
from tests.workloads.oracles import SMALL

OTHERS = ("gru", "mlp") if os.environ.get("RELAYISH_THOROUGH") else ()


def test_every_peer_gives_the_interpreters_loss_and_gradient():
    ran = {}
    with contextlib.ExitStack() as stack:
        workers = {p: stack.enter_context(contextlib.closing(Worker(p, 1))) for p in TRAINING_PEERS}
        for name in (*training.WORKLOADS, *OTHERS):
            case = training.of_case(cases.of_workload(getattr(workloads, name)(**SMALL[name])))
            expected, _ = reference.interpret(case.module, case.params, case.examples)
            for peer, worker in workers.items():
                try:
                    worker.ask("load", case.peer_job)
                except Refused as refusal:
                    assert refusal.status == "unsupported", refusal.reason
                    continue
                assert reference.compare(worker.ask("outputs"), expected, 1e-5)[1] == ""
                ran.setdefault(name, []).append(peer.name)
    assert ran.pop("layernorm_lstm") == ["torch", "torchscript", "jax"]
    assert ran.pop("tree_lstm") == ["torch"]
    assert [ran.pop(name) for name in ("mamba", "min_gru", "mlstm")] == [["jax"]] * 3
    assert list(ran.values()) == [["torch", "jax"]] * (2 + len(OTHERS))


def test_the_command(capsys):
    line = "bench --train mlp:layers=1,batch=2,input=5,hidden=4 --rounds 2 --no-startup --json"
    assert main([*line.split(), "--peers", "none"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert [entry["status"] for entry in result["entries"]] == ["ok"]
    assert result["note"].startswith("Forward plus backward.")


def test_each_peer_is_compared_and_torchs_memory():
    figures = {"relayish": (1.0, 50), "torch": (3.0, 200), "jax": (0.5, 10)}
    entries = [Entry(name, samples=[t], peak_memory=m) for name, (t, m) in figures.items()]
    training.add_notes(Report("", 1, 1, 1, results=[result := Result("lstm", "", 0, entries)]))
    assert result.note.endswith("3.00x torch, 0.50x jax. Peak memory is 25% of torch's.")


def test_a_model_of_your_own_trains_the_weights_that_it_holds():
    def case(module):
        subject = Subject(name="own", module=module, params={}, inputs=None)
        return training.of_case(cases.of_model(subject, {}, {"x": np.float32([1, 2])}, 0))

    scale = ry.function(lambda x, w: x * w)
    found = case(ry.Module(scale, {"w": np.float32([3, 1])}))
    loss, (gradient,) = found.module(*found.examples[0])
    assert (loss, gradient.tolist()) == (13, [6, 8])
    with pytest.raises(ry.Error, match="no weights to train"):
        case(ry.Module(ry.function(lambda x: x)))
