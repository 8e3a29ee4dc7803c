"""Keras itself, on the backend that the user has set up. It runs only Keras's files."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import zipfile
from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy as np

from . import Job

_loaded: list[Any] = []


def version() -> str:
    return str(_loaded[-1].__version__ if _loaded else metadata.version("keras"))


def _release(path: str) -> str:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return str(json.loads(archive.read("metadata.json"))["keras_version"])
    with contextlib.suppress(OSError), importlib.import_module("h5py").File(path) as file:
        found = file.attrs.get("keras_version", "")
        return found.decode() if isinstance(found, bytes) else str(found)
    return ""


def load(job: Job, threads: int, cache: str | None) -> tuple[Callable[..., Any], list[Any]]:
    # Keras 3 cannot read many of Keras 2's files, and changes the meaning of others.
    old = _release(job["path"]).startswith("2.")
    legacy = old and importlib.util.find_spec("tf_keras")
    keras = importlib.import_module("tf_keras" if legacy else "keras")
    if old and not keras.__version__.startswith("2."):
        raise NotImplementedError("a file of Keras 2 needs the package tf-keras")
    _loaded.append(keras)
    try:
        model = keras.models.load_model(job["path"], compile=False)
    except (ValueError, TypeError) as cause:
        reason = str(cause).strip().splitlines()[-1]
        raise NotImplementedError(f"it cannot load this file: {reason}") from None
    tree = importlib.import_module("tensorflow").nest if old else keras.tree
    stateful = [layer for layer in model._flatten_layers() if getattr(layer, "stateful", False)]
    structure = getattr(model, "_nested_inputs" if old else "_inputs_struct", None)

    def call(*args: Any) -> tuple[np.ndarray, ...]:
        for layer in stateful:
            layer.reset_states()
        inputs = args[0] if structure is None else tree.pack_sequence_as(structure, list(args))
        return tuple(tree.flatten(model.predict_on_batch(inputs)))

    return call, job["examples"]
