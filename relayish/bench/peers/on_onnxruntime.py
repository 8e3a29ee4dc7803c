"""onnxruntime, with every graph optimisation on."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from . import Job
from .numerics import with_labels


def version() -> str:
    return str(onnxruntime.__version__)


def export(job: Job) -> Job:
    if job["model"] == "file":
        return {**job, "onnx": job["path"]}
    if job["model"] == "transformers":
        from .decoder_graphs import exported

        return {**job, "graphs": exported(job)}
    from .onnx_models import export

    job = export(job)
    return {**job, "onnx": _int8(job["onnx"])} if job.get("int8") else job


def _int8(model: bytes) -> bytes:
    """With `quantize_dynamic`'s defaults."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(onnx.load_from_string(model), path := Path(folder, "int8.onnx"))
        return path.read_bytes()


def arrays(result: Any) -> list[np.ndarray]:
    """A sequence is stacked if it can be, as relayish's lists are."""
    found: list[np.ndarray] = []
    for output in result:
        ragged = isinstance(output, list) and len({item.shape for item in output}) > 1
        found += output if ragged else [np.asarray(output)]
    return found


def load(job: Job, threads: int, cache: str | None) -> tuple[Callable[..., Any], list[Any]]:
    if job["model"] == "transformers":
        from .decoder_loops import LOOPS

        graphs = [_session(path, threads) for path in job["graphs"]]
        return LOOPS[job["kind"]](job, *graphs), job["examples"]
    return with_labels(job, _session(job["onnx"], threads)), job["examples"]


def _session(model: bytes | str, threads: int) -> Callable[..., tuple[np.ndarray, ...]]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    inputs = [value.name for value in session.get_inputs()]
    outputs = [value.name for value in session.get_outputs()]

    def call(*args: Any) -> tuple[np.ndarray, ...]:
        return tuple(session.run(outputs, dict(zip(inputs, args, strict=False))))

    return call
