"""The NumPy that several peers share: preparing weights, and finishing decoded sequences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from . import Job

START, END = 0, 1
EPSILON = 1e-5


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """The same dicts and tuples, with `change` of each array, in their own order."""
    if isinstance(value, dict):
        return {name: map_leaves(change, field) for name, field in value.items()}
    if isinstance(value, tuple):
        return tuple(map_leaves(change, field) for field in value)
    return change(value)


def folded(unit: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The weight and bias of one convolution that equals a convolution and its batch norm."""
    conv, norm = unit["conv"], unit["norm"]
    scale = norm["weight"] / np.sqrt(norm["running_var"] + EPSILON)
    bias = (conv["bias"] - norm["running_mean"]) * scale + norm["bias"]
    return conv["weight"] * scale[:, None, None, None], bias


def as_cell(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The recursive LSTM's `w`, `u` and `b` in PyTorch's names and layout."""
    w, u, b = weights["w"], weights["u"], weights["b"]
    return {"weight_ih": w.T.copy(), "weight_hh": u.T.copy(), "bias_ih": b, "bias_hh": 0 * b}


def _ctc(logits: np.ndarray) -> tuple[np.ndarray, ...]:
    best = logits.argmax(-1).T
    kept = best != 0
    kept[:, 1:] &= best[:, 1:] != best[:, :-1]
    counts, labels = kept.sum(-1), np.full_like(best, -1)
    labels[np.arange(best.shape[1]) < counts[:, None]] = best[kept]
    return logits, labels, counts


def _beams(history: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, ...]:
    lengths = (history != END).sum(-1)
    return history[:, : lengths.max()], lengths, scores


def _frame_by_frame(call: Callable[..., Any], carried: int) -> Callable[..., Any]:
    """A step takes a frame, its states and constants, and gives an output and its states."""

    def clip(frames: np.ndarray, *rest: Any) -> tuple[np.ndarray, ...]:
        states, constants, outputs = rest[:carried], rest[carried:], []
        for frame in frames:
            result = call(frame, *states, *constants)
            outputs.append(result[0])
            states = result[1:]
        return np.array(outputs), *states

    return clip


def padded(sequences: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """As [steps, sequences, width], and their lengths."""
    lengths = np.array([len(xs) for xs in sequences])
    whole = np.zeros((lengths.max(), len(lengths), sequences[0].shape[1]), np.float32)
    for i, xs in enumerate(sequences):
        whole[: len(xs), i] = xs
    return whole, lengths


def with_labels(job: Job, call: Callable[..., Any], pads: bool = True) -> Callable[..., Any]:
    """Adds the last step of CTC or beam decoding, whose sizes depend on the data, to a model.

    For a streamed file it adds the loop over the frames, and for unequal sequences the padding.
    """
    if "carried" in job:
        return _frame_by_frame(call, job["carried"])
    if job["model"] == "ragged_lstm" and pads:
        return lambda sequences: call(*padded(sequences))
    if job["model"] == "crnn":
        return lambda *args: _ctc(*call(*args))
    if job["model"] == "seq2seq":
        return lambda *args: _beams(*call(*args))
    return call
