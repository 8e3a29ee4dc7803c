"""Workloads that run along a given sequence. Sequences are [steps, batch, input]."""

from __future__ import annotations

from relayish.ir.data import Record
from relayish.workloads import models
from relayish.workloads.weights import Weights
from relayish.workloads.workload import Workload, checked, factory, whole_number


@factory
def lstm(
    *, steps: int = 43, batch: int = 16, input: int = 256, hidden: int = 64, outputs: int = 1,
    seed: int = 0,
) -> Workload:  # fmt: skip
    """An LSTM, then a dense layer on its last step. Gives [batch, outputs]."""
    random = Weights(seed)
    params = {"cell": random.cell(4, input, hidden), "head": random.dense(hidden, outputs)}
    return checked(models.lstm, params, (random.normal(steps, batch, input),))


@factory
def gru(
    *, steps: int = 43, batch: int = 1, input: int = 256, hidden: int = 64, outputs: int = 1,
    seed: int = 0,
) -> Workload:  # fmt: skip
    """A GRU, then a dense layer on its last step. Gives [batch, outputs]."""
    random = Weights(seed)
    params = {"cell": random.cell(3, input, hidden), "head": random.dense(hidden, outputs)}
    return checked(models.gru, params, (random.normal(steps, batch, input),))


@factory
def bilstm(
    *, steps: int = 100, batch: int = 1, input: int = 128, hidden: int = 128, seed: int = 0
) -> Workload:
    """An LSTM in each direction. Gives [steps, batch, 2 * hidden]."""
    random = Weights(seed)
    params = {"cells": random.bilstm(input, hidden)}
    return checked(models.bilstm, params, (random.normal(steps, batch, input),))


@factory
def layernorm_lstm(
    *, steps: int = 100, batch: int = 1, input: int = 128, hidden: int = 128, seed: int = 0
) -> Workload:
    """An LSTM with layer norm on both products and on the cell. Gives [steps, batch, hidden]."""
    random = Weights(seed)
    # A small gain on the recurrent product keeps rounding errors from growing along a sequence.
    damped = Record(
        weight=random.uniform((4 * hidden,), 0.1, 0.3), bias=random.uniform((4 * hidden,), 0.1)
    )
    cell = Record(
        weight_ih=random.uniform((4 * hidden, input), hidden**-0.5),
        weight_hh=random.uniform((4 * hidden, hidden), hidden**-0.5),
        norm_ih=random.layer_norm(4 * hidden),
        norm_hh=damped,
        norm_c=random.layer_norm(hidden),
    )
    return checked(models.layernorm_lstm, {"cell": cell}, (random.normal(steps, batch, input),))


@factory
def crnn(
    *, steps: int = 25, batch: int = 1, height: int = 32, channels: int = 32, hidden: int = 128,
    classes: int = 37, seed: int = 0,
) -> Workload:  # fmt: skip
    """Reads text from [batch, 1, height, 4 * steps]: three convolutions, two BiLSTMs, CTC.

    Gives the logits [steps, batch, classes], the labels [batch, steps] and their counts [batch].
    """
    rows = whole_number("height", height, least=8) // 8
    random, widths = Weights(seed), (1, channels, 2 * channels, 4 * channels)
    params = {
        "convs": tuple(random.conv(a, b, 3) for a, b in zip(widths, widths[1:], strict=False)),
        "lstms": (random.bilstm(widths[-1] * rows, hidden), random.bilstm(2 * hidden, hidden)),
        "head": random.dense(2 * hidden, classes, gain=8),
    }
    return checked(models.crnn, params, (random.normal(batch, 1, height, 4 * steps),))
