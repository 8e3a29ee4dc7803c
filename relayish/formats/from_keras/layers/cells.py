"""One cell along one direction of a sequence: a composite where one fits, and else a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_keras.description import flatten
from relayish.formats.from_keras.layers import activations
from relayish.formats.from_keras.layers.convolution import filters_first, inward, outward
from relayish.formats.from_keras.rules import Call
from relayish.nn import composites
from relayish.ops.nested import where_rows

_GATES = {"lstm": (0, 1, 2, 3), "gru": (1, 0, 2), "rnn": (0,)}
"""Where Keras has each of the composite's gates."""
Step = Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Sweep:
    """The options of a composite that do not belong to its cell."""

    return_sequences: bool
    time_major: bool
    reverse: bool
    fill: str


def family(kind: str) -> str:
    return "lstm" if "LSTM" in kind else "gru" if "GRU" in kind else "rnn"


def state_count(kind: str) -> int:
    return 2 if family(kind) == "lstm" else 1


def run(call: Call, x: Any, first: Sequence[Any], mask: Any, sweep: Sweep) -> tuple[Any, list[Any]]:
    """The output, aligned with the input, and the last states. `first` may be empty."""
    options, name = call.layer.options, family(call.layer.kind)
    x = call.floats(x)
    if call.layer.kind.startswith("Conv"):
        return _convolutional(call, x, first, mask, sweep)
    if x.rank != 3:
        raise call.b.error("rank-mismatch", f"this layer takes [batch, steps, size], not {x.type}")
    weights = _weights(call, name)
    wanted = ["activation"] if name == "rnn" else ["activation", "recurrent_activation"]
    cell = {key: activations.named(options[key], call.version) for key in wanted}
    if None in cell.values():
        zeros = ops.zeros([x.shape[int(sweep.time_major)], options["units"]], call.dtype)
        first = first or [zeros] * state_count(name.upper())
        return _loop(call, _step(call, name, *weights), x, first, mask, sweep)
    if name == "gru":
        cell["reset_after"] = bool(options.get("reset_after"))
    states = dict(zip("hc", first, strict=False))
    made = getattr(composites, name)(x, *weights, **states, mask=mask, **vars(sweep), **cell)
    y, last = call.b.values(made)
    return y, flatten(last)


def _weights(call: Call, name: str) -> list[Any]:
    """In PyTorch's layout and gate order: both matrices, and both biases or None."""
    units, order = call.layer.options["units"], _GATES[name]
    width = units * len(order)

    def arranged(slot: str, array: np.ndarray) -> Any:
        gates = np.split(array.T, len(order))
        return call.constant(slot, np.concatenate([gates[i] for i in order]))

    made = [
        arranged("kernel", call.array("kernel", None, width)),
        arranged("recurrent_kernel", call.array("recurrent_kernel", units, width)),
    ]
    if "bias" not in call.layer.weights:
        return [*made, None, None]
    if name == "gru" and call.layer.options.get("reset_after"):
        return [*made, *map(arranged, ("bias", "recurrent_bias"), call.array("bias", 2, width))]
    return [*made, arranged("bias", call.array("bias", width)), None]


def _activations(call: Call) -> list[Callable[[Any], Any]]:
    chosen = map(call.layer.options.get, ("activation", "recurrent_activation"))
    return [functools.partial(activations.activate, call, activation=one) for one in chosen]


def _lstm_state(call: Call, gates: Any, c: Any) -> list[Any]:
    act, gate = _activations(call)
    i, f, g, o = call.b.values(ops.split(gates, 4, axis=1))
    c = call.b.value(gate(f) * c + gate(i) * act(g))
    return [gate(o) * act(c), c]


def _step(call: Call, name: str, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Step:
    """A cell with an activation that no composite can name."""
    act, gate = _activations(call)

    def step(x: Any, h: Any, *c: Any) -> list[Any]:
        given, held = ops.dense(x, w_ih, b_ih), ops.dense(h, w_hh, b_hh)
        if name != "gru":
            return _lstm_state(call, given + held, *c) if c else [act(given + held)]
        (x_r, x_z, x_n), (h_r, h_z, h_n) = (
            call.b.values(ops.split(part, 3, axis=1)) for part in (given, held)
        )
        r, z = gate(x_r + h_r), gate(x_z + h_z)
        if call.layer.options.get("reset_after"):
            candidate = act(x_n + r * h_n)
        else:
            candidate = act(x_n + ops.dense(r * h, w_hh[2 * call.layer.options["units"] :]))
        return [z * h + (1 - z) * candidate]

    return step


def _convolutional(
    call: Call, x: Any, first: Sequence[Any], mask: Any, sweep: Sweep
) -> tuple[Any, list[Any]]:
    """ConvLSTM. The input's convolution is done for all steps at once."""
    options, b = call.layer.options, call.b
    layout, size, filters = options.get("data_format"), options["kernel_size"], options["filters"]
    kernel, recurrent = (
        call.constant(slot, filters_first(call.array(slot, *size, None, 4 * filters)))
        for slot in ("kernel", "recurrent_kernel")
    )
    frames = b.value(inward(x, layout, 2))
    batch, steps, *frame = b.sizes(frames)
    given = ops.conv(
        ops.reshape(frames, [batch * steps, *frame]), kernel, call.weight("bias", 4 * filters),
        tuple(options["strides"]), options["padding"], tuple(options["dilation_rate"]),
    )  # fmt: skip
    _, gates, *image = b.sizes(given := b.value(given))
    given = b.value(ops.reshape(given, [batch, steps, gates, *image]))
    zeros = ops.zeros([batch, filters, *image], call.dtype)
    first = [inward(state, layout) for state in first] or [zeros, zeros]

    def step(x: Any, h: Any, c: Any) -> list[Any]:
        return _lstm_state(call, x + ops.conv(h, recurrent, padding="same"), c)

    y, last = _loop(call, step, given, first, mask, sweep)
    return outward(y, layout, 1 + sweep.return_sequences), [outward(s, layout) for s in last]


def _loop(
    call: Call, step: Step, x: Any, first: Sequence[Any], mask: Any, sweep: Sweep
) -> tuple[Any, list[Any]]:
    b = call.b

    def ordered(value: Any) -> Any:
        value = value if sweep.time_major else ops.swapaxes(value, 0, 1)
        return b.value(ops.flip(value, 0) if sweep.reverse else value)

    steps, live = ordered(x), None if mask is None else ordered(mask)
    length = b.sizes(steps)[0]

    def body(t: Any, *old: Any) -> list[Any]:
        new = [b.value(state) for state in step(b.value(steps[t]), *old)]
        if live is not None:
            new = [b.value(where_rows(live[t], *pair)) for pair in zip(new, old, strict=True)]
        return [t + 1, *new, *new[:1] * sweep.return_sequences]

    _, *results = b.loop([np.int64(0), *first], lambda t, *_: t < length, body, length)
    if not sweep.return_sequences:
        return results[0], results
    *last, ys = results
    if live is not None:
        shown = live if sweep.fill == "zero" else ops.cumsum(live, 0) > 0
        ys = where_rows(shown, ys, ops.zeros_like(ys))
    ys = ops.flip(ys, 0) if sweep.reverse else ys
    return ys if sweep.time_major else ops.swapaxes(ys, 0, 1), last
