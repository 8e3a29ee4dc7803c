"""Keras itself, on the backend that the user has set up. It runs only Keras's files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from . import Job


def version() -> str:
    return str(keras.__version__)


def load(job: Job, threads: int, cache: str | None) -> tuple[Callable[..., Any], list[Any]]:
    try:
        model = keras.models.load_model(job["path"], compile=False, safe_mode=True)
    except (ValueError, TypeError) as cause:
        # Keras 3 does not read many of Keras 2's files.
        reason = str(cause).strip().splitlines()[-1]
        raise NotImplementedError(f"it cannot load this file: {reason}") from None
    stateful = [layer for layer in model._flatten_layers() if getattr(layer, "stateful", False)]

    def call(*args: Any) -> tuple[np.ndarray, ...]:
        for layer in stateful:
            layer.reset_states()
        inputs = args[0] if len(args) == 1 else list(args)
        if isinstance(getattr(model, "_inputs_struct", None), dict):
            inputs = keras.tree.pack_sequence_as(model._inputs_struct, list(args))
        return tuple(keras.tree.flatten(model.predict_on_batch(inputs)))

    return call, job["examples"]
