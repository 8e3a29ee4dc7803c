"""The workloads as an expert would write them for other runtimes.

Nothing here imports relayish: workers import this folder by itself, as `peers`. A peer is given a
job, a dict of the `model`'s name, its `weights` (nested dicts of arrays), its `options` and its
`examples` (tuples of arguments), and takes and returns NumPy arrays. For a model file the `model`
is "file", and the job has its `path` and `format` in place of weights and options.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

Job = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Engine:
    """`module` is what a worker imports. An engine that `caches` keeps compiled code on disk."""

    name: str
    module: str
    needs: tuple[str, ...] = ()
    caches: bool = False
    only: tuple[str, ...] = ()
    """If not empty, the only models for which it is a peer worth showing."""
    formats: tuple[str, ...] = ()
    """The extensions of the model files that it runs."""
    threads: int | None = None
    """If set, its threads, whatever the others have."""

    def suits(self, job: Job) -> bool:
        if job["model"] == "file":
            return job["format"] in self.formats
        if job.get("int8") or job["model"] == "transformers":
            return self.name == "onnxruntime"
        return not self.only or job["model"] in self.only

    @property
    def missing(self) -> list[str]:
        return [name for name in self.needs if importlib.util.find_spec(name) is None]


PEERS = (
    Engine("onnxruntime", "peers.on_onnxruntime", ("onnxruntime", "onnx"), formats=(".onnx",)),
    Engine("openvino", "peers.on_openvino", ("openvino", "onnx"), caches=True, formats=(".onnx",)),
    Engine("litert", "peers.on_litert", ("ai_edge_litert",), only=("file",), formats=(".tflite",)),
    Engine("torch", "peers.on_torch", ("torch",)),
    Engine("jax", "peers.on_jax", ("jax",), caches=True),
    Engine("numpy", "peers.on_numpy", only=("tree_lstm",)),
    Engine(
        "keras", "peers.on_keras", ("keras",), only=("file",), formats=(".keras", ".h5", ".hdf5")
    ),
)
TRAINING_PEERS = (
    Engine("torch", "peers.train_torch", ("torch",)),
    Engine("torchscript", "peers.train_torchscript", ("torch",), only=("layernorm_lstm",)),
    Engine("jax", "peers.train_jax", ("jax",), caches=True),
)


def choose(models: Mapping[str, T], job: Job) -> T:
    if job["model"] == "tree_lstm" and "tree_lstm" not in models:
        raise NotImplementedError("its graphs cannot recurse over a tree")
    if job["model"] not in models:
        raise NotImplementedError(f"there is no version of {job['model']} for it")
    return models[job["model"]]
