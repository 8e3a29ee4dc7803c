"""The `quantized` suite: `ry.quantize` beside int8 peers and float32, and integer model files."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import relayish as ry
from relayish import workloads
from relayish.bench import cases, spellings, suite
from relayish.bench.cases import Case
from relayish.workloads.samples import sample_inputs

# Steps, batch, input, hidden.
LSTM_SIZES = (
    (100, 1, 128, 128), (100, 1, 256, 256), (26, 1, 300, 512), (50, 1, 512, 1024),
    (50, 32, 256, 256),
)  # fmt: skip
_CELLS = {"steps": 100, "batch": 1, "input": 256, "hidden": 256}
_MINILM = "minilm/model_quantized.onnx"
FILES: tuple[tuple[str, tuple[int, ...]], ...] = (
    ("text2tashkeel/bilstm.int8.onnx", (1, 100)),
    (_MINILM, (1, 16)),
    (_MINILM, (16, 64)),
    ("dtln_int8/dtln_noise_suppression.tflite", ()),
    ("micro_speech_lstm/micro_speech_lstm.tflite", ()),
    ("mnist_lstm/trained_lstm_int8.tflite", ()),
    ("microwakeword/okay_nabu.tflite", ()),
    ("mlperf_kws/kws_ref_model.tflite", ()),
)
"""Each with the shape of its token ids, if it takes those."""


def cells(seed: int) -> Iterator[Case]:
    for sizes in LSTM_SIZES:
        wide = cases.of_workload(suite.recursive_lstm(*sizes, seed))
        yield replace(
            cases.quantized(wide, "int8"), peer_job={**(wide.peer_job or {}), "int8": True}
        )
    for make in (workloads.gru, workloads.layernorm_lstm, spellings.invented):
        yield cases.quantized(cases.of_workload(make(**_CELLS, seed=seed)), "int8")
    yield cases.quantized(cases.of_workload(suite.recursive_lstm(*LSTM_SIZES[2], seed)), "float16")


def files(folder: Path, seed: int, say: Callable[[str], None]) -> Iterator[Case]:
    for name, shape in FILES:
        if not (path := folder / name).is_file():
            say(f"skipped: there is no {path}")
            continue
        module, ones = ry.load(path), np.ones(shape, np.int64)
        if not shape:
            example = tuple(sample_inputs(module, {}, {}, seed).values())
        else:
            low, high = (1000, 2000) if name == _MINILM else (2, 40)
            example = (np.random.default_rng(seed).integers(low, high, shape), ones, 0 * ones)
        yield cases.of_file(name, path, module, [example[: len(module.inputs)]])
