"""torch, eager, forward and backward: the models of `on_torch`, on weights that take gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from . import Job, choose, on_torch
from .numerics import map_leaves

Model = Callable[..., Any]
_NAMES = ("lstm", "gru", "bilstm", "layernorm_lstm", "tree_lstm", "mlp", "child_sum_forest")
MODELS = {name: on_torch.MODELS[name] for name in _NAMES}
version = on_torch.version


def load(
    job: Job, threads: int, cache: str | None, models: Mapping[str, Any] = MODELS
) -> tuple[Model, list[Any]]:
    if "train" not in job:  # The machine's peak is measured in this process too.
        return on_torch.load(job, threads, cache)
    torch.set_num_threads(threads)
    leaves: list[Any] = []

    def parameter(array: np.ndarray) -> Any:
        leaves.append(torch.nn.Parameter(torch.from_numpy(np.array(array))))
        return leaves[-1]

    model = choose(models, job)(map_leaves(parameter, job["weights"]), job["options"])

    def call(*args: Any) -> tuple[np.ndarray, ...]:
        (output,) = model(*[torch.from_numpy(a) if type(a) is np.ndarray else a for a in args])
        loss = output.square().sum()
        gradient = torch.autograd.grad(loss, leaves, materialize_grads=True)
        return loss.detach().numpy(), *[part.numpy() for part in gradient]

    return call, job["examples"]
