"""Plain NumPy: recursion over a tree."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from . import Job, choose

Model = Callable[..., Any]


def version() -> str:
    return np.__version__


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def tree_lstm(w: Any) -> Model:
    leaf, branch, head = w["cell"]["leaf"], w["cell"]["branch"], w["head"]
    n = head["weight"].shape[1]

    def state(tree: Any) -> tuple[np.ndarray, np.ndarray]:
        """One sigmoid over all the gates costs less than a call for each."""
        if len(tree) == 1:
            gates = leaf["weight"] @ tree[0] + leaf["bias"]
            s = _sigmoid(gates)
            c = s[:n] * np.tanh(gates[n : 2 * n])
        else:
            (left_h, left_c), (right_h, right_c) = state(tree[0]), state(tree[1])
            gates = branch["weight"] @ np.concatenate([left_h, right_h]) + branch["bias"]
            s = _sigmoid(gates)
            c = s[:n] * np.tanh(gates[3 * n : 4 * n])
            c += s[n : 2 * n] * left_c + s[2 * n : 3 * n] * right_c
        return s[-n:] * np.tanh(c), c

    return lambda tree: head["weight"] @ state(tree)[0] + head["bias"]


def load(job: Job, threads: int, cache: str | None) -> tuple[Model, list[Any]]:
    model = choose({"tree_lstm": tree_lstm}, job)
    return model(job["weights"]), job["examples"]
