"""OpenVINO, on static shapes, tuned for latency, with one request that shares its inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import openvino

from . import Job
from .numerics import with_labels


def version() -> str:
    return str(openvino.__version__).partition("-")[0]


def export(job: Job) -> Job:
    if job["model"] == "file":
        return {**job, "onnx": job["path"]}
    from .onnx_models import export

    return export(job)


def load(job: Job, threads: int, cache: str | None) -> tuple[Callable[..., Any], list[Any]]:
    core = openvino.Core()
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        # The default is bfloat16 or float16 where the processor has it.
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        **({"CACHE_DIR": cache} if cache else {}),
    }
    model = core.read_model(job["onnx"])
    if job["model"] == "file" and model.is_dynamic():
        first, *others = (x.shape for x in job["examples"][0])
        model.reshape(
            dict(enumerate(map(list, [first[1:] if "carried" in job else first, *others])))
        )
    request = core.compile_model(model, "CPU", config).create_infer_request()

    def call(*args: Any) -> tuple[np.ndarray, ...]:
        return tuple(request.infer(args, share_inputs=True).values())

    return with_labels(job, call), job["examples"]
