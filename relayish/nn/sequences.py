"""What surrounds the loop of every recurrent layer: layout, direction and padding.

Inside the loop time is axis 0, in the order of processing. `live` is [steps, ...batch], true at
real steps, or None when all are real.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs

from __future__ import annotations

from relayish import ops, prelude
from relayish.dsl.functions import function
from relayish.ir.lists import Cons, Nil
from relayish.ops.nested import first_tensor, join_shapes, where_rows


@function
def in_order(xs, *, time_major, reverse):
    if not time_major:
        xs = ops.moveaxis(xs, -2, 0)
    return ops.flip(xs, 0) if reverse else xs


@function
def live_steps(steps, lengths, mask, *, time_major, reverse):
    """`steps` is the result of `in_order`; `mask` is laid out as the input was."""
    shape = steps.shape[:-1]
    if lengths is not None:
        fit = (lengths >= 0) & (lengths <= len(steps))
        assert ops.all(fit), "a length is negative, or greater than the number of steps"
        live = ops.moveaxis(ops.arange(len(steps)) < lengths[..., None], -1, 0)
        live = ops.broadcast_to(live, shape)
    if mask is not None:
        # One axis too few would broadcast, along the wrong axis wherever steps equal batch.
        assert mask.ndim == steps.ndim - 1, "a mask needs every axis of the input but the last"
        marked = ops.broadcast_to(mask if time_major else ops.moveaxis(mask, -1, 0), shape)
        live = marked if lengths is None else live & marked
    return ops.flip(live, 0) if reverse else live


@function
def zero_state(steps, size):
    return ops.zeros(join_shapes(steps.shape[1:-1], (size,)), steps.dtype)


@function
def sequence(ys, last, steps, live, *, time_major, reverse, fill):
    """The layer's output from the list of its outputs, last first. Each is shaped like `last`."""
    # The reshape tells inference the length, and gives an empty sequence its other sizes.
    ys = ops.reshape(ops.stack(prelude.reverse(ys)), join_shapes((len(steps),), last.shape))
    if live is not None:
        shown = live if fill == "zero" else ops.cumsum(live, 0) > 0
        ys = where_rows(shown, ys, ops.zeros_like(ys))
    if reverse:
        ys = ops.flip(ys, 0)
    return ys if time_major else ops.moveaxis(ys, 0, -2)


@function
def run_cell(
    cell, xs, w, state, lengths, mask, *,
    return_sequences=True, time_major=True, reverse=False, fill="zero",
):  # fmt: skip
    steps = in_order(xs, time_major=time_major, reverse=reverse)
    live = None
    if lengths is not None or mask is not None:
        live = live_steps(steps, lengths, mask, time_major=time_major, reverse=reverse)
    ys = Nil()
    for t, x in enumerate(steps):
        new = cell(x, state, w)
        state = new if live is None else where_rows(live[t], new, state)
        if return_sequences:
            ys = Cons(first_tensor(state), ys)
    last = first_tensor(state)
    if not return_sequences:
        return last, state
    return sequence(ys, last, steps, live, time_major=time_major, reverse=reverse, fill=fill), state
