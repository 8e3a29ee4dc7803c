"""Greedy decoding in Python, around the graphs of `decoder_graphs`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from . import Job

Graph = Callable[..., Any]


def _gpt2(job: Job, step: Graph) -> Graph:
    def generate(token: np.ndarray, cache: Any) -> Any:
        past, made = [x for layer in cache["layers"] for x in layer.values()], []
        for _ in range(job["count"]):
            logits, *past = step(token, *past)
            made.append(token := logits.argmax(-1)[None])
        return (np.concatenate(made).ravel(),)

    return generate


def _whisper(job: Job, encode: Graph, step: Graph) -> Graph:
    def transcribe(samples: np.ndarray) -> Any:
        padded = np.pad(np.pad(samples, (0, job["samples"] - len(samples))), 200, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[::160][:-1] * job["window"]
        power = np.abs(np.fft.rfft(frames)) ** 2
        levels = np.log10(np.maximum(power @ job["filters"], 1e-10)).T[None]
        heard = encode((np.maximum(levels, levels.max() - 8) + 4) / 4)
        tokens, past, made = job["prompt"], [x[:, :, :0] for x in heard], list[int]()
        while len(made) < job["count"]:
            logits, *past = step(tokens, *heard, *past)
            tokens = (logits + job["bias"][min(len(made), 1)]).argmax(-1)[None]
            if tokens[0, 0] == job["end"]:
                break
            made.append(tokens[0, 0])
        return (np.array(made, np.int64),)

    return transcribe


LOOPS: dict[str, Callable[..., Graph]] = {"gpt2": _gpt2, "whisper": _whisper}
