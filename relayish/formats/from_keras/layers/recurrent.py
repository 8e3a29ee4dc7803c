"""Recurrent layers: their cells, states, masks and directions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relayish import ops
from relayish.formats.from_keras.description import Layer, flatten
from relayish.formats.from_keras.layers import cells
from relayish.formats.from_keras.layers.shapes import FORMATS
from relayish.formats.from_keras.rules import RULES, Call, ranked, rule, with_bias
from relayish.ops.nested import where_rows

_PLAIN = ("LSTM", "GRU", "SimpleRNN")
_CONVOLUTIONAL = ranked("ConvLSTM{}")
_CELLS = tuple(f"{kind}Cell" for kind in _PLAIN)
_SLOTS = with_bias("kernel", "recurrent_kernel")
# The options that this module and `cells` read from a layer.
_OF_CELL = {"units", "activation", "recurrent_activation", "use_bias", "reset_after"}
_OF_CONVOLUTION = {"filters", "kernel_size", "strides", "padding", "data_format", "dilation_rate"}
_OF_SWEEP = {
    "return_sequences", "return_state", "go_backwards", "stateful", "time_major",
    "zero_output_for_mask",
}  # fmt: skip
_MERGES: dict[str | None, Callable[[Any, Any], list[Any]]] = {
    "concat": lambda a, b: [ops.concatenate([a, b], -1)],
    "sum": lambda a, b: [a + b],
    "mul": lambda a, b: [a * b],
    "ave": lambda a, b: [(a + b) / 2],
    None: lambda a, b: [a, b],
}


def _cells(layer: Layer) -> list[Layer]:
    found = [part for part in layer.walk() if not part.parts]
    for cell in found:
        if cell.kind not in (*_PLAIN, *_CONVOLUTIONAL, *_CELLS):
            raise ValueError(f"`{cell.path}` is a {cell.kind}, which is not recurrent")
    return found


def _state_count(layer: Layer) -> int:
    return sum(cells.state_count(cell.kind) for cell in _cells(layer))


def _inputs(call: Call, x: Any, state: Any, mask: Any, count: int) -> tuple[Any, list[Any], Any]:
    """Keras 2 lists the initial states after the sequence."""
    x, *first = flatten(x)
    mask = flatten(mask)[0]
    # Keras 3 looks for a mask only if the sequence is the call's one tensor argument.
    if call.version == 2 or state is None:
        mask = call.mask(x, mask)
    first = first or ([] if state is None else flatten(state))
    if first and len(first) != count:
        raise ValueError(f"it has {count} states, but is given {len(first)}")
    return x, [call.floats(one) for one in first], call.mask(None, mask)


def _direction(
    call: Call, x: Any, first: Sequence[Any], mask: Any, *, zeros: bool, turned: bool = False
) -> tuple[Any, list[Any]]:
    """The output in the order of processing, or if `turned` the opposite one; and the states.

    With `zeros` the output at a masked step is 0, and otherwise the one before.
    """
    options, stack = call.layer.options, _cells(call.layer)
    whole, backwards, major = (
        bool(options.get(key)) for key in ("return_sequences", "go_backwards", "time_major")
    )
    fill = "zero" if zeros or mask is None else "repeat"
    y, time = x, int(not major)
    last: list[Any] = []
    keys = [
        (call.layer.path, i)
        for i in range(_state_count(call.layer) * bool(options.get("stateful")))
    ]
    first = first or [call.state.values[key] for key in keys if key in call.state.values]
    for cell in stack:
        sweep = cells.Sweep(whole or cell is not stack[-1], major, backwards, fill)
        own = first[len(last) : len(last) + cells.state_count(cell.kind)]
        y, states = cells.run(call.of(cell), y, own, mask, sweep)
        last += states
    for key, value in zip(keys, map(call.b.value, last), strict=False):
        zero = np.zeros([size.value or 1 for size in value.dims], value.element)
        call.state.found(key, f"{call.layer.name}_{key[1]}", zero)
        if key in call.state.values:
            call.state.values[key] = value
    if whole:
        return ops.flip(y, time) if backwards != turned else y, last
    if mask is not None and (zeros or first):
        # Keras gives the last step's output, which is then not always the state.
        shown = ops.take(mask, 0 if backwards else -1, time) if zeros else ops.any(mask, time)
        y = where_rows(shown, y, ops.zeros_like(y))
    return y, last


def _results(call: Call, layer: Layer, ys: list[Any], states: list[Any], mask: Any) -> Any:
    kept = mask if layer.options.get("return_sequences") and call.hands_masks_on else None
    found = [call.masked(y, kept) for y in ys] + states * bool(layer.options.get("return_state"))
    return found if found[1:] else found[0]


def _recurrent(
    call: Call, sequences: Any, initial_state: Any = None, mask: Any = None, **_: Any
) -> Any:
    x, first, mask = _inputs(call, sequences, initial_state, mask, _state_count(call.layer))
    zeros = bool(call.layer.options.get("zero_output_for_mask"))
    y, last = _direction(call, x, first, mask, zeros=zeros)
    return _results(call, call.layer, [y], last, mask)


@rule("Bidirectional", masks="own", merge_mode=list(_MERGES))
def _bidirectional(
    call: Call, sequences: Any, initial_state: Any = None, mask: Any = None, *,
    merge_mode: str | None = "concat",
) -> Any:  # fmt: skip
    forward, backward = call.layer.parts
    half = _state_count(forward)
    x, first, mask = _inputs(call, sequences, initial_state, mask, half + _state_count(backward))
    zeros = bool(forward.options.get("return_sequences"))
    ahead, states = _direction(call.of(forward), x, first[:half], mask, zeros=zeros)
    back, more = _direction(call.of(backward), x, first[half:], mask, zeros=zeros, turned=True)
    return _results(call, forward, _MERGES[merge_mode](ahead, back), states + more, mask)


def _one_step(call: Call, x: Any, states: Any, **_: Any) -> Any:
    """A cell that a model calls by itself."""
    sweep = cells.Sweep(return_sequences=False, time_major=True, reverse=False, fill="zero")
    first = [call.floats(state) for state in flatten(states)]
    last: list[Any] = []
    for cell in _cells(call.layer):
        own = first[len(last) : len(last) + cells.state_count(cell.kind)]
        x, after = cells.run(call.of(cell), ops.expand_dims(x, 0), own, None, sweep)
        last += after
    return [x, *last]


def _register(kinds: Sequence[str], function: Any, options: set[str], **more: Any) -> None:
    rule(*kinds, masks="own", **more)(function)
    for kind in kinds:
        RULES[kind] = replace(RULES[kind], takes=RULES[kind].takes | options)


_register(_PLAIN, _recurrent, _OF_CELL | _OF_SWEEP, slots=_SLOTS)
_register(["RNN"], _recurrent, _OF_SWEEP)
_register(_CELLS, _one_step, _OF_CELL, slots=_SLOTS)
_register(["StackedRNNCells"], _one_step, set())
_register(
    _CONVOLUTIONAL, _recurrent, _OF_CELL | _OF_CONVOLUTION | _OF_SWEEP, slots=_SLOTS,
    padding=["valid", "same"], data_format=FORMATS, time_major=[False],
)  # fmt: skip
