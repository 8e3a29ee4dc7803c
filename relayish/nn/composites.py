"""The composites: one direction of one recurrent layer, and layer norm, on plain tensors.

Importers, exporters and `recognise` work with these. A tensor that is left out becomes an
attribute that is None, as every keyword-only option becomes an attribute. Layouts and gate orders
are PyTorch's, and docs/nn.md defines the options. A recurrent composite gives `(output, state)`.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

from typing import Any

from relayish import ops
from relayish.dsl.functions import composite, function
from relayish.dsl.statics import at_read_time
from relayish.ir.lists import Cons, Nil
from relayish.nn.activations import activate
from relayish.nn.sequences import in_order, live_steps, sequence, zero_state
from relayish.ops.nested import where_rows

GATE_NORM_EPS = 1e-8  # TFLite's, which is the format that has this option


@at_read_time
def clipped(x: Any, limit: float | None) -> Any:
    return x if limit is None else ops.clip(x, -limit, limit)


@composite("layer_norm")
def layer_norm(x, weight=None, bias=None, *, axis=-1, eps=1e-5):
    """Zero mean and unit variance over an axis or a tuple of axes; then a scale and a shift."""
    centred = x - ops.mean(x, axis, keepdims=True)
    y = centred / ops.sqrt(ops.mean(centred * centred, axis, keepdims=True) + eps)
    if weight is not None:
        y = y * weight
    return y if bias is None else y + bias


@at_read_time
def _gate(total: Any, number: int, gain: Any, *biases: Any) -> Any:
    """With `gain`, each gate is normalised by itself, and its biases are added only then."""
    if gain is None:
        return total
    total = layer_norm(total, ops.split(gain, 4)[number], eps=GATE_NORM_EPS)
    return sum((ops.split(bias, 4)[number] for bias in biases if bias is not None), total)


@function
def lstm_step(
    x, h, c, w_ih, w_hh, b_ih=None, b_hh=None, w_hr=None, b_hr=None, peephole=None, gain=None, *,
    activation="tanh", recurrent_activation="sigmoid", output_activation=None,
    clip=None, cell_clip=None, projection_clip=None, coupled=None,
):  # fmt: skip
    if gain is None:
        gates = ops.dense(x, w_ih, b_ih) + ops.dense(h, w_hh, b_hh)
    else:
        gates = ops.dense(x, w_ih) + ops.dense(h, w_hh)
    i, f, g, o = ops.split(gates, 4, axis=-1)
    if peephole is not None:
        peep_i, peep_f, peep_o = ops.split(peephole, 3)
        i, f = i + peep_i * c, f + peep_f * c
    if coupled != "i=1-f":
        i = activate(clipped(_gate(i, 0, gain, b_ih, b_hh), clip), recurrent_activation)
    if coupled == "f=1-i":
        f = 1 - i
    else:
        f = activate(clipped(_gate(f, 1, gain, b_ih, b_hh), clip), recurrent_activation)
    if coupled == "i=1-f":
        i = 1 - f
    g = activate(clipped(_gate(g, 2, gain, b_ih, b_hh), clip), activation)
    c = clipped(f * c + i * g, cell_clip)
    if peephole is not None:
        o = o + peep_o * c
    o = activate(clipped(_gate(o, 3, gain, b_ih, b_hh), clip), recurrent_activation)
    h = o * activate(c, output_activation or activation)
    if w_hr is not None:
        h = clipped(ops.dense(h, w_hr, b_hr), projection_clip)
    return h, c


@composite("lstm")
def lstm(
    xs, w_ih, w_hh, b_ih=None, b_hh=None, h=None, c=None, lengths=None, mask=None,
    w_hr=None, b_hr=None, peephole=None, gain=None, *,
    return_sequences=True, time_major=True, reverse=False, fill="zero",
    activation="tanh", recurrent_activation="sigmoid", output_activation=None,
    clip=None, cell_clip=None, projection_clip=None, coupled=None,
):  # fmt: skip
    """Gates i, f, g, o. `w_hr` [P, H] and `b_hr` [P] project h; `peephole` [3H] is i, f, o.

    `gain` [4H] turns on TFLite's layer norm of each gate. The state is `(h, c)`.
    """
    steps = in_order(xs, time_major=time_major, reverse=reverse)
    live = None
    if lengths is not None or mask is not None:
        live = live_steps(steps, lengths, mask, time_major=time_major, reverse=reverse)
    if h is None:
        h = zero_state(steps, w_hh.shape[1])
    if c is None:
        c = zero_state(steps, w_hh.shape[0] // 4)
    ys = Nil()
    for t, x in enumerate(steps):
        new_h, new_c = lstm_step(
            x, h, c, w_ih, w_hh, b_ih, b_hh, w_hr, b_hr, peephole, gain,
            activation=activation, recurrent_activation=recurrent_activation,
            output_activation=output_activation, clip=clip, cell_clip=cell_clip,
            projection_clip=projection_clip, coupled=coupled,
        )  # fmt: skip
        h = new_h if live is None else where_rows(live[t], new_h, h)
        c = new_c if live is None else where_rows(live[t], new_c, c)
        if return_sequences:
            ys = Cons(h, ys)
    if not return_sequences:
        return h, (h, c)
    return sequence(ys, h, steps, live, time_major=time_major, reverse=reverse, fill=fill), (h, c)


@function
def gru_step(
    x, h, w_ih, w_hh, b_ih=None, b_hh=None, *,
    activation="tanh", recurrent_activation="sigmoid", clip=None, reset_after=True,
):  # fmt: skip
    x_r, x_z, x_n = ops.split(ops.dense(x, w_ih, b_ih), 3, axis=-1)
    if reset_after:
        h_r, h_z, h_n = ops.split(ops.dense(h, w_hh, b_hh), 3, axis=-1)
    else:
        cut = 2 * h.shape[-1]
        both = ops.dense(h, w_hh[:cut], None if b_hh is None else b_hh[:cut])
        h_r, h_z = ops.split(both, 2, axis=-1)
    r = activate(clipped(x_r + h_r, clip), recurrent_activation)
    z = activate(clipped(x_z + h_z, clip), recurrent_activation)
    if reset_after:
        h_n = r * h_n
    else:
        h_n = ops.dense(r * h, w_hh[cut:], None if b_hh is None else b_hh[cut:])
    n = activate(clipped(x_n + h_n, clip), activation)
    return z * h + (1 - z) * n


@composite("gru")
def gru(
    xs, w_ih, w_hh, b_ih=None, b_hh=None, h=None, lengths=None, mask=None, *,
    return_sequences=True, time_major=True, reverse=False, fill="zero",
    activation="tanh", recurrent_activation="sigmoid", clip=None, reset_after=True,
):  # fmt: skip
    """Gates r, z, n. The state is `h`."""
    steps = in_order(xs, time_major=time_major, reverse=reverse)
    live = None
    if lengths is not None or mask is not None:
        live = live_steps(steps, lengths, mask, time_major=time_major, reverse=reverse)
    if h is None:
        h = zero_state(steps, w_hh.shape[1])
    ys = Nil()
    for t, x in enumerate(steps):
        new_h = gru_step(
            x, h, w_ih, w_hh, b_ih, b_hh, activation=activation,
            recurrent_activation=recurrent_activation, clip=clip, reset_after=reset_after,
        )  # fmt: skip
        h = new_h if live is None else where_rows(live[t], new_h, h)
        if return_sequences:
            ys = Cons(h, ys)
    if not return_sequences:
        return h, h
    return sequence(ys, h, steps, live, time_major=time_major, reverse=reverse, fill=fill), h


@function
def rnn_step(x, h, w_ih, w_hh, b_ih=None, b_hh=None, *, activation="tanh", clip=None):
    return activate(clipped(ops.dense(x, w_ih, b_ih) + ops.dense(h, w_hh, b_hh), clip), activation)


@composite("rnn")
def rnn(
    xs, w_ih, w_hh, b_ih=None, b_hh=None, h=None, lengths=None, mask=None, *,
    return_sequences=True, time_major=True, reverse=False, fill="zero",
    activation="tanh", clip=None,
):  # fmt: skip
    """The state is `h`."""
    steps = in_order(xs, time_major=time_major, reverse=reverse)
    live = None
    if lengths is not None or mask is not None:
        live = live_steps(steps, lengths, mask, time_major=time_major, reverse=reverse)
    if h is None:
        h = zero_state(steps, w_hh.shape[1])
    ys = Nil()
    for t, x in enumerate(steps):
        new_h = rnn_step(x, h, w_ih, w_hh, b_ih, b_hh, activation=activation, clip=clip)
        h = new_h if live is None else where_rows(live[t], new_h, h)
        if return_sequences:
            ys = Cons(h, ys)
    if not return_sequences:
        return h, h
    return sequence(ys, h, steps, live, time_major=time_major, reverse=reverse, fill=fill), h
