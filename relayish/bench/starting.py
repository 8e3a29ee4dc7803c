"""The `start` and `growth` suites: a process to its first result, and ten times the work."""

from __future__ import annotations

import atexit
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import relayish as ry
from relayish import workloads
from relayish.bench import cases, published, recursion, suite
from relayish.bench.cases import Case
from relayish.workloads.workload import Seeded

_MINILM = "minilm/model.onnx"
_TOKENS, _LAYERS, _WIDTH = 16, 24, 2048


def start(folder: Path, seed: int, say: Callable[[str], None]) -> Iterator[Case]:
    lstm = cases.of_workload(suite.recursive_lstm(*suite.LSTM_SIZES[0], seed))
    yield replace(lstm, build=recursion.model)
    for name, frame, states, constants in published.ROWS:
        if name.endswith(("/silero_vad.onnx", "/gtcrn.onnx")) and (folder / name).is_file():
            yield published.per_frame(folder / name, frame, states, constants, seed)
    if (path := folder / _MINILM).is_file():
        ones = np.ones((1, _TOKENS), np.int64)
        example = (np.random.default_rng(seed).integers(1000, 2000, ones.shape), ones, 0 * ones)
        yield cases.of_file(_MINILM, path, ry.load(path), [example])
    else:
        say(f"skipped: there is no {path}; it is onnx/model.onnx of Xenova/all-MiniLM-L6-v2")
    yield _large_file(seed)


def _large_file(seed: int) -> Case:
    random, x = Seeded(seed), ry.var("x", ry.Tensor["batch", _WIDTH])
    y = x
    for _ in range(_LAYERS):
        y = ry.ops.tanh(y @ random.uniform((_WIDTH, _WIDTH), _WIDTH**-0.5))
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="relayish-bench-"))
    ry.save(module := ry.Module(ry.Function([x], y)), path := Path(folder, "large.onnx"))
    name = f"{4 * _LAYERS * _WIDTH**2 / 1e6:.0f} MB of weights"
    return cases.of_file(name, path, module, [(random.normal(1, _WIDTH),)])


def growth(seed: int) -> Iterator[Case]:
    """Depth shows in the cold start, and length in the call."""
    made = [
        *(workloads.mlp(layers=25 * times, hidden=16, seed=seed) for times in (1, 10)),
        *(workloads.lstm(steps=2000 * times, batch=1, seed=seed) for times in (1, 10)),
        *(workloads.tree_lstm(leaves=1000 * times, seed=seed) for times in (1, 10)),
    ]
    return (replace(cases.of_workload(workload), peer_job=None) for workload in made)
